//! One client's conversation, as a state machine with no sockets and no clock.

mod limits;
mod observer;

pub use limits::Limits;
pub use observer::{AuditLevel, Exchange, Observer, Tally};
