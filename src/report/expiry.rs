//! Works out what each command of a log does to the expiry of its keys.

use std::time::{Duration, SystemTime};

use foldhash::HashMap;

use super::{
    input::AuditRecord,
    shapes::{ShapeTotals, Usage},
};
use crate::{
    command::{Effect, Elements, Role, Spec},
    guard::{Action, fingerprint, rules},
};

#[derive(Default)]
pub struct ExpiryTracker {
    keys: KeyExpiries,
    recent_writes: RecentWrites,
}

impl ExpiryTracker {
    /// What the command adds to the shape of the key at `position` among its keys.
    pub fn follow(&mut self, record: &AuditRecord, spec: &Spec, position: usize) -> ShapeTotals {
        let key = fingerprint(record.db, &record.keys_or_shapes()[position]);
        let mut used = ShapeTotals {
            usage: Usage { keys: 1, ..Usage::default() },
            must_stay: serves_a_queue(spec),
            needs_grace: self.recent_writes.is_ttl_query_after_write(record, spec, key),
            ..ShapeTotals::default()
        };
        let gets_policy = record.rule_that(Action::Rewrite) == Some(rules::MISSING_TTL.id);
        let is_update = match (spec.effect, position) {
            (Effect::Sets, _) => record.keepttl,
            (Effect::Updates(_), 0) => !spec.removes_elements(),
            _ => false,
        };
        match (spec.effect, position) {
            _ if record.failed() => {}
            // EXPIRE with NX changes nothing if the key has an expiry already.
            _ if record.noop => {
                used.covered_updates = record.ttl_ms.map_or(0, |_| self.keys.forget(key));
            }
            (effect, _) if record.ttl_ms.is_some() || gets_policy => {
                (used.has_expiries, used.covered_updates) = (true, self.keys.expire(key));
                used.longest_ttl_ms = record.ttl_ms.unwrap_or(0).max(0) as u64;
                used.later_expiries = matches!(effect, Effect::Expires | Effect::MayExpire).into();
            }
            _ if is_update => (used.updates, used.early_updates) = (1, self.keys.update(key)),
            (Effect::Sets, _) | (Effect::Replaces | Effect::Restores, 0) | (Effect::Stores, 1) => {
                used.untimed = 1;
            }
            // A shape stands for many keys, of which only one is gone.
            (Effect::Deletes(_), _) if record.shapes.is_empty() => {
                used.covered_updates = self.keys.forget(key);
            }
            // A script may be a queue.
            (Effect::Opaque, _) => (used.must_stay, used.is_scripted) = (true, true),
            _ => {}
        }
        used
    }
}

/// Which keys have been given an expiry, by fingerprint. When it is full it keeps half of the keys,
/// and each then counts twice as much.
#[derive(Default)]
struct KeyExpiries {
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
struct RecentWrites(Vec<Option<(u64, SystemTime)>>);

impl RecentWrites {
    /// Remembers a write, or tells whether a TTL or PTTL follows one within a second.
    fn is_ttl_query_after_write(&mut self, record: &AuditRecord, spec: &Spec, key: u64) -> bool {
        let is_query = matches!(spec.name, "TTL" | "PTTL");
        if !is_query && (spec.effect == Effect::None || record.failed()) {
            return false;
        }
        let slots = self.0.len();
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
