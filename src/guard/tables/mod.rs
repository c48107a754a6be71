//! Counters and maps of a fixed size, in which rules keep their state.

mod rate;
mod recent;
mod window;

pub use rate::{Allowance, Rate};
pub use recent::{RecentMap, fingerprint, fingerprint_of};
pub(super) use window::Window;
