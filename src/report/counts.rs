//! Rankings, and a map of bounded size in which a log of any length can be summed up.

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use serde::Serialize;

/// How many entries a ranking lists.
pub const RANKED: usize = 10;
const CAPACITY: usize = 50_000;
const MAX_KEY: usize = 1024;

/// One row of a ranking.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NamedCount {
    pub name: String,
    pub count: u64,
}

/// When full, it drops the half of its entries that weigh least.
pub struct BoundedMap<V> {
    entries: HashMap<Vec<u8>, V, RandomState>,
    weight: fn(&V) -> u64,
}

impl<V> BoundedMap<V> {
    pub fn new(weight: fn(&V) -> u64) -> Self {
        Self { entries: HashMap::default(), weight }
    }

    pub fn entry(&mut self, key: &[u8], new: impl FnOnce() -> V) -> &mut V {
        if self.entries.len() >= CAPACITY {
            let mut entries: Vec<_> = self.entries.drain().collect();
            entries.select_nth_unstable_by_key(CAPACITY / 2, |(_, value)| (self.weight)(value));
            self.entries.extend(entries.drain(CAPACITY / 2..));
        }
        self.entries.entry_ref(&key[..key.len().min(MAX_KEY)]).or_insert_with(new)
    }

    /// Each key as text, with the number that `count` takes from its value.
    pub fn counts(&self, count: fn(&V) -> u64) -> impl Iterator<Item = (String, u64)> {
        self.iter().map(move |(key, value)| (String::from_utf8_lossy(key).into(), count(value)))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &V)> {
        self.entries.iter().map(|(key, value)| (&key[..], value))
    }
}

/// The [`RANKED`] largest counts that are above 0, the largest first.
pub fn ranked(counts: impl Iterator<Item = (String, u64)>) -> Vec<NamedCount> {
    largest(counts, RANKED)
}

pub fn largest(counts: impl Iterator<Item = (String, u64)>, limit: usize) -> Vec<NamedCount> {
    let mut counts: Vec<_> = counts
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| NamedCount { name, count })
        .collect();
    counts.sort_unstable_by(|a, b| b.count.cmp(&a.count).then_with(|| a.name.cmp(&b.name)));
    counts.truncate(limit);
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heavy_entries_outlast_any_number_of_light_ones() {
        let mut table = BoundedMap::<u64>::new(|&count| count);
        for light in 0..3 * CAPACITY {
            *table.entry(&light.to_le_bytes(), || 0) += 1;
            *table.entry(b"heavy", || 0) += u64::from(light % 100 == 0);
        }
        assert!(table.iter().count() <= CAPACITY);
        assert_eq!(*table.entry(b"heavy", || 0), 3 * CAPACITY as u64 / 100);
    }
}
