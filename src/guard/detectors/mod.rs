//! Follows traffic from one command to the next, for the rules that need its history.

pub(super) mod connections;
pub(super) mod culprits;
pub(super) mod growth;
pub(super) mod info;
pub(super) mod shrinkage;
mod slow_log;
pub(super) mod writers;

pub use slow_log::{LANE_NAME, SlowLog};
