//! Finds the key shapes that are written without expiry.

use std::time::{Duration, SystemTime};

use foldhash::HashMap;

use super::{input::AuditRecord, suggest::ShapeFacts};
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
    /// The updates of keys that had been given no expiry so far, and those of them whose key was
    /// given one or deleted later. Both are estimates once keys are sampled.
    early_updates: u64,
    covered_updates: u64,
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
    pub fn note(
        &mut self,
        record: &AuditRecord,
        spec: &Spec,
        position: usize,
        keys: &mut KeyExpiries,
    ) {
        self.must_stay |= serves_a_queue(spec);
        if record.failed() {
            return;
        }
        let key = fingerprint(record.db, &record.keys_or_shapes()[position]);
        if record.noop {
            // EXPIRE with NX changes nothing if the key has an expiry already.
            self.covered_updates += record.ttl_ms.map_or(0, |_| keys.forget(key));
        } else if let Some(ttl) = record.ttl_ms {
            self.has_expiries = true;
            self.covered_updates += keys.expire(key);
            self.longest_ttl_ms = self.longest_ttl_ms.max(ttl);
            let is_later = matches!(spec.effect, Effect::Expires | Effect::MayExpire);
            self.later_expiries += u64::from(is_later);
        } else if record.rule_that(Action::Rewrite) == Some(rules::MISSING_TTL.id) {
            self.has_expiries = true;
            self.covered_updates += keys.expire(key);
        } else {
            match (spec.effect, position) {
                (Effect::Sets, _) if record.keepttl => self.note_update(key, keys),
                (Effect::Sets, _)
                | (Effect::Replaces | Effect::Restores, 0)
                | (Effect::Stores, 1) => {
                    self.replacements += 1;
                }
                (Effect::Updates(_), 0) if !spec.removes_elements() => self.note_update(key, keys),
                // A shape stands for many keys, of which only one is gone.
                (Effect::Deletes(_), _) if record.shapes.is_empty() => {
                    self.covered_updates += keys.forget(key)
                }
                (Effect::Opaque, _) => (self.must_stay, self.is_scripted) = (true, true),
                _ => {}
            }
        }
    }

    fn note_update(&mut self, key: u64, keys: &mut KeyExpiries) {
        self.updates += 1;
        self.early_updates += keys.update(key);
    }

    /// One expiry covers all the updates of its key, and a script may set any.
    pub fn without_expiry(&self) -> u64 {
        let updates = match (self.is_scripted, self.has_expiries) {
            (true, _) => 0,
            (false, true) => {
                self.early_updates.saturating_sub(self.covered_updates).min(self.updates)
            }
            (false, false) => self.updates,
        };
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
        self.early_updates += other.early_updates;
        self.covered_updates += other.covered_updates;
        self.later_expiries += other.later_expiries;
        self.has_expiries |= other.has_expiries;
        self.longest_ttl_ms = self.longest_ttl_ms.max(other.longest_ttl_ms);
        self.must_stay |= other.must_stay;
        self.needs_grace |= other.needs_grace;
        self.is_scripted |= other.is_scripted;
    }
}

/// Which keys have been given an expiry, by fingerprint. When it is full it keeps half of the keys,
/// and each then counts twice as much.
#[derive(Default)]
pub struct KeyExpiries {
    /// `None` for a key with an expiry, and otherwise its updates so far.
    keys: HashMap<u64, Option<u64>>,
    /// One key in `2^sample_shift` is kept.
    sample_shift: u32,
}

impl KeyExpiries {
    const CAPACITY: usize = 200_000;

    /// Returns how many updates without expiry this one counts as.
    fn update(&mut self, key: u64) -> u64 {
        let weight = 1 << self.sample_shift;
        let Some(Some(updates)) = self.state(key) else { return 0 };
        *updates += weight;
        weight
    }

    /// Returns the updates that the expiry covers.
    fn expire(&mut self, key: u64) -> u64 {
        self.state(key).and_then(Option::take).unwrap_or(0)
    }

    /// Returns the key's updates without expiry.
    fn forget(&mut self, key: u64) -> u64 {
        self.keys.remove(&key).flatten().unwrap_or(0)
    }

    /// `None` for a key that is not in the sample.
    fn state(&mut self, key: u64) -> Option<&mut Option<u64>> {
        if self.keys.len() >= Self::CAPACITY && !self.keys.contains_key(&key) {
            self.sample_shift += 1;
            self.keys.retain(|key, _| key.leading_zeros() >= self.sample_shift);
        }
        (key.leading_zeros() >= self.sample_shift).then(|| self.keys.entry(key).or_insert(Some(0)))
    }
}

/// The latest writes that a policy would give a TTL at once: a key's fingerprint, and the time.
pub struct RecentWrites(Vec<Option<(u64, SystemTime)>>);

impl RecentWrites {
    /// Remembers a write, or tells whether a TTL or PTTL follows one within a second.
    pub fn is_ttl_query_after_write(
        &mut self,
        record: &AuditRecord,
        spec: &Spec,
        key: &[u8],
    ) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_keys_than_fit_are_estimated() {
        let (mut keys, mut uncovered) = (KeyExpiries::default(), 0);
        let mut random = fastrand::Rng::with_seed(7);
        for number in 0..1_000_000 {
            let key = random.u64(..);
            uncovered += keys.update(key);
            uncovered -= if number % 4 == 0 { 0 } else { keys.expire(key) };
        }
        assert!(keys.keys.len() <= KeyExpiries::CAPACITY);
        assert!((245_000..255_000).contains(&uncovered), "{uncovered}");
    }
}
