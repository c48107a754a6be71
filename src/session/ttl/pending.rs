//! A key whose TTL is still to be seen to, and the next step for it.

use std::sync::Arc;

use super::memory::Deadline;
use crate::guard::Client;

pub struct PendingTtl {
    pub client: Arc<Client>,
    pub(super) db: u32,
    pub key: Box<[u8]>,
    /// The command that wrote the key.
    pub(super) cause: &'static str,
    pub(super) is_first_key: bool,
    pub(super) follows_asking: bool,
    /// No exception keeps the key from its own policy's TTL.
    pub(super) attaches: bool,
    /// An exception asks for the TTL without the finding.
    pub(super) is_quiet: bool,
    /// How many more times to look for a key that does not exist.
    pub(super) checks_left: u8,
    pub(super) step: Step,
}

/// A delayed step carries the time at which the TTL is due, which tells it from a later one.
#[derive(Debug, Clone)]
pub(super) enum Step {
    /// PTTL, halfway through the grace period. If the app has set an expiry through another proxy,
    /// the key may have expired and come back by the end, and is then left to its new grace period.
    Check { delayed_to: i64 },
    /// PEXPIRE NX.
    Attach { delayed_to: Option<i64> },
    /// The same once it is sent, with the TTL that was drawn.
    Attaching { millis: u64, delayed_to: Option<i64> },
    /// PTTL, to see whether the key has brought a policy's TTL along.
    Inspect(Inspection),
    /// PERSIST.
    Detach,
}

/// Which expiries may be a policy's.
#[derive(Debug, Clone)]
pub(super) enum Inspection {
    /// Any that is short enough, apart from the one that the app was seen to set.
    Within {
        longest: i64,
        apps: Option<Deadline>,
    },
    Among(Vec<Deadline>),
}

impl Inspection {
    pub fn suspects(&self, millis: i64, deadline: Deadline) -> bool {
        match self {
            Self::Within { longest, apps } => {
                millis <= *longest && !apps.is_some_and(|apps| apps.may_equal(deadline))
            }
            Self::Among(carried) => carried.iter().any(|carried| carried.may_equal(deadline)),
        }
    }
}
