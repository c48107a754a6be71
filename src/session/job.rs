//! Internal commands that are due later.

use std::time::Instant;

use super::ttl::PendingTtl;
use crate::guard::{Client, DeferredCheck};

/// An internal command for later. It is sent with its client's rights, by that client's session if
/// possible, and otherwise by [one on its behalf](super::Session::on_behalf_of).
pub struct Job {
    pub due: Instant,
    pub(super) work: Work,
}

pub(super) enum Work {
    Check(Box<DeferredCheck>),
    Ttl(PendingTtl),
}

impl Job {
    pub fn check(check: DeferredCheck) -> Self {
        Self { due: check.due, work: Work::Check(Box::new(check)) }
    }

    pub fn client(&self) -> &Client {
        match &self.work {
            Work::Check(check) => &check.pending.client,
            Work::Ttl(ttl) => &ttl.client,
        }
    }

    /// The database that a session on the client's behalf should select.
    pub fn db(&self) -> Option<u32> {
        // A TTL names its own database, and can be attached from any.
        self.client().db.or(self.is_required().then_some(0))
    }

    /// Whether a key would be left without its TTL if the job were dropped.
    pub fn is_required(&self) -> bool {
        matches!(self.work, Work::Ttl(_))
    }

    /// Checks are bounded by their number instead.
    pub(super) fn bytes(&self) -> usize {
        match &self.work {
            Work::Check(_) => 0,
            Work::Ttl(ttl) => size_of::<Self>() + ttl.key.len(),
        }
    }
}
