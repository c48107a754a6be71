//! Gives keys under a policy their TTL, without changing what the app sees.
//!
//! The reply to a write shows the [`TtlTracker`] which keys may now lack a TTL. Replies are held back
//! until a [`PendingTtl`](pending::PendingTtl) for each has attached it. A counter's TTL is delayed
//! instead, so that the app can set its own first, and so is that of a write whose reply is never seen.
//! Where it is not known whose expiry a key has, the key is kept.

mod memory;
mod note;
mod pending;
mod tracker;
mod written;

pub use memory::{Deadline, Owner, RIGHT_AFTER_MILLIS, Status, TtlMemory};
pub use note::{Claim, TtlNote};
pub use tracker::{Change, TtlTracker};

use crate::guard::TtlPolicy;

/// The longest TTL that a policy gives, in milliseconds.
pub fn longest(policy: &TtlPolicy) -> i64 {
    (policy.ttl.unwrap_or_default() + policy.jitter).as_millis() as i64
}
