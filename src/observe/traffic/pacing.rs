//! Bounds the load that checking TTLs puts on the server.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;

use crate::guard::{Client, Policy, RecentMap, fingerprint_of};

/// How long an app may take to follow a write with its own EXPIRE.
const GRACE: Duration = Duration::from_secs(2);
/// The least time between two checks.
const INTERVAL: Duration = Duration::from_millis(50);
/// How long a user's keys are not checked after the server has refused a check for that user.
pub const PAUSE: Duration = Duration::from_secs(600);

pub struct Pacing {
    /// The policies of all endpoints. It is empty, and nothing is checked, unless HTTP is served.
    pub policies: Vec<Arc<ArcSwap<Policy>>>,
    last_due: Option<Instant>,
    /// Logins without the right to PTTL, for which each check would add to the server's ACL LOG.
    refused: RecentMap<()>,
}

impl Pacing {
    /// How many of a shape's first writes to check. It falls as checks queue up, so that the first
    /// shape of a burst leaves room for the others. With `None`, not even a new shape is checked.
    pub fn density(&self, client: &Client, now: Instant) -> Option<f64> {
        if self.policies.is_empty()
            || client.db.is_none()
            || self.refused.get(login(client), now).is_some()
        {
            return None;
        }
        match self.next_due(now).duration_since(now + GRACE).as_secs() {
            0..1 => Some(8.0),
            1..4 => Some(3.0),
            4..30 => Some(0.0),
            _ => None,
        }
    }

    /// Whether a `[[ttl]]` policy with a long `grace` may give the key its TTL only after a check.
    pub fn is_too_early_for(&self, client: &Client, key: &[u8]) -> bool {
        self.policies.iter().any(|policy| {
            policy.load().ttls.covering(client.db, key).is_some_and(|ttl| ttl.grace > GRACE / 2)
        })
    }

    /// Reserves the time for a check.
    pub fn reserve(&mut self, now: Instant) -> Instant {
        *self.last_due.insert(self.next_due(now))
    }

    pub fn pause(&self, login: u64, now: Instant) {
        self.refused.insert(login, (), now);
    }

    fn next_due(&self, now: Instant) -> Instant {
        self.last_due.map_or(now, |last| last + INTERVAL).max(now + GRACE)
    }
}

impl Default for Pacing {
    fn default() -> Self {
        Self { policies: Vec::new(), last_due: None, refused: RecentMap::new(1024, PAUSE) }
    }
}

pub fn login(client: &Client) -> u64 {
    fingerprint_of((&client.endpoint, &client.user))
}
