//! A team's own rules: the `[[rule]]` entries of the configuration.

mod delay;
mod drill;
mod flag;
mod limiter;
mod miss;
mod rule;

pub use drill::{Drill, Fault, Injection, ServerError};
pub use limiter::{RateLimit, RateScope, RateUnit};
pub use rule::TeamRule;
