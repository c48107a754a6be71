//! A map of recent entries that has a fixed size, and that all workers share.

use std::{
    hash::{BuildHasher, Hash},
    sync::OnceLock,
    time::{Duration, Instant},
};

use foldhash::{HashMap, quality::SeedableRandomState};
use parking_lot::Mutex;

/// A hash of a key. Storing it takes 8 bytes, and does not reveal the key.
pub fn fingerprint(db: Option<u32>, key: &[u8]) -> u64 {
    fingerprint_of((db, key))
}

pub fn fingerprint_of(value: impl Hash) -> u64 {
    HASHER.get_or_init(SeedableRandomState::random).hash_one(value)
}

/// Makes fingerprints the same in every process, so that a simulation can be repeated. Call it
/// before any is taken. Otherwise they are seeded at random, so that no client can plan a collision.
pub fn use_fixed_fingerprints() {
    HASHER.get_or_init(SeedableRandomState::fixed);
}

static HASHER: OnceLock<SeedableRandomState> = OnceLock::new();

/// Maps fingerprints to values. An entry stays for at least `lifetime`, or until about `capacity`
/// newer ones have come, and for at most twice as long. It holds at most twice `capacity` entries.
#[derive(Debug)]
pub struct RecentMap<V> {
    shards: [Mutex<Generations<V>>; SHARDS],
    shard_capacity: usize,
    lifetime: Duration,
}

const SHARDS: usize = 16;

/// Each access to a large table misses the CPU's cache. In a row of this many, the misses overlap.
const ACCESSES_AT_ONCE: usize = 64;

#[derive(Debug)]
struct Generations<V> {
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
    /// These go into `young` before the shard is next read.
    queued: Vec<(u64, V)>,
    /// These are about to be read, and are brought into the CPU's cache together.
    expected: Vec<u64>,
    /// When the young entries become the old ones.
    turns_at: Option<Instant>,
}

impl<V> RecentMap<V> {
    pub fn new(capacity: usize, lifetime: Duration) -> Self {
        let empty = |_| {
            let (young, old, queued, expected) = Default::default();
            Generations { young, old, queued, expected, turns_at: None }
        };
        let shards = std::array::from_fn(empty).map(Mutex::new);
        Self { shards, shard_capacity: capacity.div_ceil(SHARDS), lifetime }
    }

    pub fn insert(&self, key: u64, value: V, now: Instant) {
        let shard = &mut *self.shards[key as usize % SHARDS].lock();
        let room = self.shard_capacity.saturating_sub(shard.young.len()).min(ACCESSES_AT_ONCE);
        if shard.queued.len() >= room || shard.turns_at.is_none_or(|at| now >= at) {
            self.bring_up_to_date(shard, now);
        }
        shard.queued.push((key, value));
    }

    /// Says that the key will be read soon. That is faster if many are expected at a time.
    pub fn expect(&self, key: u64) {
        let expected = &mut self.shards[key as usize % SHARDS].lock().expected;
        if expected.len() < ACCESSES_AT_ONCE {
            expected.push(key);
        }
    }

    /// Inserts unless the key is there, and says whether it did. Being found does not renew an entry.
    pub fn insert_new(&self, key: u64, value: V, now: Instant) -> bool {
        self.with_shard(key, now, |shard| {
            let new = !shard.young.contains_key(&key) && !shard.old.contains_key(&key);
            new && shard.young.insert(key, value).is_none()
        })
    }

    pub fn get(&self, key: u64, now: Instant) -> Option<V>
    where
        V: Clone,
    {
        self.with_shard(key, now, |shard| {
            shard.young.get(&key).or_else(|| shard.old.get(&key)).cloned()
        })
    }

    pub fn remove(&self, key: u64, now: Instant) -> Option<V> {
        self.with_shard(key, now, |shard| shard.take(key))
    }

    /// Lets `change` read, set or clear the entry in one step, and renews it.
    pub fn update<R>(&self, key: u64, now: Instant, change: impl FnOnce(&mut Option<V>) -> R) -> R {
        self.with_shard(key, now, |shard| {
            let mut entry = shard.take(key);
            let result = change(&mut entry);
            shard.young.extend(entry.map(|value| (key, value)));
            result
        })
    }

    /// Lets `change` alter the entry if there is one. That does not renew it.
    pub fn modify(&self, key: u64, now: Instant, change: impl FnOnce(&mut V)) {
        self.with_shard(key, now, |shard| {
            shard.young.get_mut(&key).or_else(|| shard.old.get_mut(&key)).map(change)
        });
    }

    /// Lets `change` alter the entry, which starts as the default, and renews it.
    pub fn upsert<R>(&self, key: u64, now: Instant, change: impl FnOnce(&mut V) -> R) -> R
    where
        V: Default,
    {
        self.with_shard(key, now, |Generations { young, old, .. }| {
            change(young.entry(key).or_insert_with(|| old.remove(&key).unwrap_or_default()))
        })
    }

    fn with_shard<R>(
        &self,
        key: u64,
        now: Instant,
        work: impl FnOnce(&mut Generations<V>) -> R,
    ) -> R {
        let shard = &mut *self.shards[key as usize % SHARDS].lock();
        self.bring_up_to_date(shard, now);
        work(shard)
    }

    fn bring_up_to_date(&self, shard: &mut Generations<V>, now: Instant) {
        for (key, value) in shard.queued.drain(..) {
            shard.young.insert(key, value);
        }
        for key in shard.expected.drain(..) {
            std::hint::black_box(shard.young.contains_key(&key) || shard.old.contains_key(&key));
        }
        let turns_at = *shard.turns_at.get_or_insert_with(|| now + self.lifetime);
        if now >= turns_at {
            let young = std::mem::take(&mut shard.young);
            shard.old = if now >= turns_at + self.lifetime { HashMap::default() } else { young };
            shard.turns_at = Some(now + self.lifetime);
        } else if shard.young.len() >= self.shard_capacity {
            // Under such a load the next generation fills too, so it keeps the old one's memory.
            std::mem::swap(&mut shard.young, &mut shard.old);
            shard.young.clear();
            shard.turns_at = Some(now + self.lifetime);
        }
    }
}

impl<V> Generations<V> {
    fn take(&mut self, key: u64) -> Option<V> {
        let old = self.old.remove(&key);
        self.young.remove(&key).or(old)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::start_of_time;

    #[test]
    fn entries_last_their_lifetime_and_then_go() {
        let (map, start) = (RecentMap::new(100, Duration::from_secs(10)), start_of_time());
        map.insert(1, 'a', start);
        assert!(!map.insert_new(1, 'b', start + Duration::from_secs(9)));
        assert_eq!(map.get(1, start + Duration::from_secs(11)), Some('a'));
        assert_eq!(map.get(1, start + Duration::from_secs(21)), None);
    }

    #[test]
    fn a_read_sees_the_last_of_any_number_of_inserts() {
        let (map, now) = (RecentMap::new(100_000, Duration::from_secs(10)), start_of_time());
        for count in [1, 2, ACCESSES_AT_ONCE, 3 * ACCESSES_AT_ONCE + 1] {
            (1..=count).for_each(|value| map.insert(7, value, now));
            assert_eq!((map.remove(7, now), map.get(7, now)), (Some(count), None));
        }
    }

    #[test]
    fn the_newest_entries_stay_and_the_size_is_bounded() {
        let (map, now) = (RecentMap::new(1600, Duration::from_secs(10)), start_of_time());
        (0..10_000).for_each(|key| map.insert(key, (), now));
        let kept =
            |keys: std::ops::Range<u64>| keys.filter(|&key| map.get(key, now).is_some()).count();
        assert_eq!((kept(0..6800), kept(8400..10_000)), (0, 1600));
    }
}
