//! Finds the key shapes that are written without expiry.

use std::time::{Duration, SystemTime};

use super::{input::Record, suggest::ShapeFacts};
use crate::{
    command::{Effect, Elements, Role, Spec},
    guard::{Action, fingerprint, rules},
};

/// What was done to the keys of one shape.
#[derive(Debug, Default)]
pub struct ShapeUse {
    /// Writes that left the key with no expiry, such as a plain SET.
    replacements: u64,
    /// Writes that kept whatever expiry the key had, such as HSET.
    updates: u64,
    /// Commands such as EXPIRE, each of which may follow a replacement.
    later_expiries: u64,
    has_expiries: bool,
    longest_ttl_ms: i64,
    /// Used as a queue, or written by a script that may be one.
    pub must_stay: bool,
    /// The app asked for a key's TTL right after writing it.
    pub needs_grace: bool,
    is_scripted: bool,
}

impl ShapeUse {
    /// Counts a command that has a key of this shape at `position` among its keys.
    pub fn note(&mut self, record: &Record, spec: &Spec, position: usize) {
        self.must_stay |= serves_a_queue(spec);
        if record.failed() || record.noop {
            return;
        }
        if let Some(ttl) = record.ttl_ms {
            self.has_expiries = true;
            self.longest_ttl_ms = self.longest_ttl_ms.max(ttl);
            let is_later = matches!(spec.effect, Effect::Expires | Effect::MayExpire);
            self.later_expiries += u64::from(is_later);
        } else if record.rule_that(Action::Rewrite) == Some(rules::MISSING_TTL.id) {
            self.has_expiries = true;
        } else {
            match (spec.effect, position) {
                (Effect::Sets, _) if record.keepttl => self.updates += 1,
                (Effect::Sets, _)
                | (Effect::Replaces | Effect::Restores, 0)
                | (Effect::Stores, 1) => {
                    self.replacements += 1;
                }
                (Effect::Updates(_), 0) if !spec.removes_elements() => self.updates += 1,
                (Effect::Opaque, _) => (self.must_stay, self.is_scripted) = (true, true),
                _ => {}
            }
        }
    }

    /// An app that ever sets an expiry may set it once for many updates, and a script may set any.
    pub fn without_expiry(&self) -> u64 {
        let updates = if self.has_expiries || self.is_scripted { 0 } else { self.updates };
        self.replacements.saturating_sub(self.later_expiries) + updates
    }

    pub fn facts(&self, shape: String) -> ShapeFacts {
        let Self { must_stay, longest_ttl_ms, needs_grace, .. } = *self;
        let lacks_expiry = self.without_expiry() > 0;
        ShapeFacts { shape, lacks_expiry, must_stay, longest_ttl_ms, needs_grace }
    }

    pub fn merge(&mut self, other: &Self) {
        self.replacements += other.replacements;
        self.updates += other.updates;
        self.later_expiries += other.later_expiries;
        self.has_expiries |= other.has_expiries;
        self.longest_ttl_ms = self.longest_ttl_ms.max(other.longest_ttl_ms);
        self.must_stay |= other.must_stay;
        self.needs_grace |= other.needs_grace;
        self.is_scripted |= other.is_scripted;
    }
}

/// The latest writes that a policy would give a TTL at once: a key's fingerprint, and the time.
pub struct RecentWrites(Vec<Option<(u64, SystemTime)>>);

impl RecentWrites {
    /// Remembers a write, or tells whether a TTL or PTTL follows one within a second.
    pub fn is_ttl_query_after_write(&mut self, record: &Record, spec: &Spec, key: &[u8]) -> bool {
        let is_query = matches!(spec.name, "TTL" | "PTTL");
        if !is_query && (spec.effect == Effect::None || record.failed()) {
            return false;
        }
        let (key, slots) = (fingerprint(record.db, key), self.0.len());
        let slot = &mut self.0[key as usize % slots];
        if is_query {
            let is_recent = |time| {
                record.time().duration_since(time).is_ok_and(|age| age <= Duration::from_secs(1))
            };
            return slot.is_some_and(|(written, time)| written == key && is_recent(time));
        }
        // Counters always get a grace period.
        let gets_ttl = record.ttl_ms.is_none()
            && !spec.is_counter()
            && !matches!(spec.effect, Effect::Deletes(_) | Effect::Persists);
        *slot = gets_ttl.then_some((key, record.time()));
        false
    }
}

impl Default for RecentWrites {
    fn default() -> Self {
        Self(vec![None; 1 << 14])
    }
}

/// A log may show only a queue's producers, so pushing counts as much as popping.
fn serves_a_queue(spec: &Spec) -> bool {
    matches!(spec.role, Role::Blocking | Role::StreamRead)
        || spec.elements() == Elements::Pops
        || matches!(spec.name, "LPUSH" | "RPUSH" | "XADD" | "XACK" | "XCLAIM" | "XAUTOCLAIM")
}
