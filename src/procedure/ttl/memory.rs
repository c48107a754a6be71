//! What this proxy has lately seen of the expiries of keys under a policy.
//!
//! Other proxies and direct clients change keys unseen. So nothing here is reason enough to shorten
//! a key's life: an expiry counts as the policy's or the app's only if the server shows the same time.

use std::time::{Duration, Instant};

use crate::guard::{RecentMap, shape_fingerprint};

/// An app that asks for a TTL this soon after a write is about to set its own.
pub const RIGHT_AFTER_MILLIS: i64 = 1000;

/// An app has to set this many expiries on keys of a shape before the shape counts as its own.
const ENOUGH_FOR_A_SHAPE: u32 = 20;

/// Allows for rounding, and for the time between a reply's arrival and the reading of the clock.
const SLACK_MILLIS: i64 = 20;

/// At most about 30 MB.
pub struct TtlMemory {
    pub keys: RecentMap<Known>,
    shapes: RecentMap<Expiries>,
}

/// Who has set the expiries of the keys of one shape.
#[derive(Default, Clone, Copy)]
struct Expiries {
    by_app: u32,
    any_by_policy: bool,
}

/// Times are in milliseconds since the Unix epoch.
#[derive(Debug, Default, Clone, Copy)]
pub struct Known {
    pub expiry: Option<(Owner, Deadline)>,
    pub status: Status,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Policy,
    App,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    #[default]
    Unknown,
    /// The key had an expiry at this time.
    Expires(i64),
    /// The key gets the policy's TTL at this time, unless it has one by then.
    Due(i64),
    /// The same, while PTTL is under way and the key has not been written since that was sent.
    Checking(i64),
    /// The key may be gone. Another client's later write may have been answered first, so a TTL
    /// that is due is not dropped without asking the server.
    Unsure,
    /// The app has made the key permanent.
    Permanent,
}

/// When a key expires. The server reads its clock somewhere between a request and its reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    pub earliest: i64,
    pub latest: i64,
}

impl Deadline {
    /// For a TTL that a command set or read between these two times.
    pub fn after(millis: i64, (sent, answered): (i64, i64)) -> Self {
        Self { earliest: sent.saturating_add(millis), latest: answered.saturating_add(millis) }
    }

    pub fn may_equal(self, other: Self) -> bool {
        self.earliest <= other.latest.saturating_add(SLACK_MILLIS)
            && other.earliest <= self.latest.saturating_add(SLACK_MILLIS)
    }
}

impl Known {
    pub fn expiring(owner: Owner, deadline: Deadline, now: i64) -> Self {
        Self { expiry: Some((owner, deadline)), status: Status::Expires(now) }
    }

    pub fn deadline_set_by(self, owner: Owner) -> Option<Deadline> {
        self.expiry.filter(|&(found, _)| found == owner).map(|(_, deadline)| deadline)
    }
}

impl TtlMemory {
    #[inline]
    pub fn get(&self, id: u64, now: Instant) -> Known {
        self.keys.get(id, now).unwrap_or_default()
    }

    pub fn update<R>(&self, id: u64, now: Instant, change: impl FnOnce(&mut Known) -> R) -> R {
        self.keys.upsert(id, now, change)
    }

    pub fn count_expiry(&self, owner: Owner, db: u32, key: &[u8], now: Instant) {
        self.shapes.upsert(shape_fingerprint(Some(db), key), now, |expiries| match owner {
            Owner::App => expiries.by_app = expiries.by_app.saturating_add(1),
            Owner::Policy => expiries.any_by_policy = true,
        });
    }

    /// Whether keys like this one always get their expiry from the app.
    pub fn is_apps_shape(&self, db: u32, key: &[u8], now: Instant) -> bool {
        let expiries = self.shapes.get(shape_fingerprint(Some(db), key), now);
        expiries.is_some_and(|it| it.by_app >= ENOUGH_FOR_A_SHAPE && !it.any_by_policy)
    }
}

impl Default for TtlMemory {
    fn default() -> Self {
        Self {
            // A key must be remembered for the longest grace period.
            keys: RecentMap::new(200_000, Duration::from_secs(60)),
            shapes: RecentMap::new(4096, Duration::from_hours(24)),
        }
    }
}
