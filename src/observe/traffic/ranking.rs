//! Ranks the items of a stream by weight, in fixed space. Weights decay exponentially.

use std::collections::hash_map;

use foldhash::HashMap;
use serde::Serialize;

/// How many entries a list of the heaviest has at most.
pub const LISTED: usize = 10;
const CAPACITY: usize = 512;
/// An item that was sampled once is forgotten after three times the ranking's window.
const MIN_SAMPLES: f64 = 0.05;

#[derive(Debug, Serialize)]
pub struct Ranked<T> {
    #[serde(flatten)]
    pub item: T,
    /// The commands or bytes in about the time that the list covers.
    pub total: u64,
    pub per_second: f64,
    /// Of everything that the list ranks, from 0 to 1.
    pub share: f64,
}

impl<T> Ranked<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Ranked<U> {
        let Self { item, total, per_second, share } = self;
        Ranked { item: change(item), total, per_second, share }
    }
}

/// Weight falls to 1/e in `WINDOW` seconds. A full table drops its lighter half, so a weight can be
/// too low but never too high.
pub struct Ranking<T, const WINDOW: u32 = 60> {
    entries: HashMap<u64, Weighted<T>>,
    total: f64,
    /// The time that has passed, decayed like the weights, so that their ratio is a rate.
    seconds: f64,
    now: Option<u64>,
}

struct Weighted<T> {
    item: T,
    weight: f64,
    samples: f64,
}

impl<T, const WINDOW: u32> Ranking<T, WINDOW> {
    pub fn add(&mut self, id: u64, weight: f64, new: impl FnOnce() -> T) -> &mut T {
        if self.entries.len() >= CAPACITY && !self.entries.contains_key(&id) {
            self.drop_lighter_half();
        }
        let entry = self.entries.entry(id).or_insert_with(|| Weighted {
            item: new(),
            weight: 0.0,
            samples: 0.0,
        });
        entry.weight += weight;
        entry.samples += 1.0;
        self.total += weight;
        &mut entry.item
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.entries.get_mut(&id).map(|entry| &mut entry.item)
    }

    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|entry| &mut entry.item)
    }

    /// Decays the weights up to `second`, and lets `decay` apply the same factor to each item.
    pub fn advance(&mut self, second: u64, decay: impl Fn(&mut T, f64)) {
        let now = self.now.get_or_insert(second);
        // Workers read the clock at slightly different times; more than that is a clock set back.
        if (second..=second + 1).contains(now) {
            return;
        }
        let elapsed = second.saturating_sub(std::mem::replace(now, second));
        let factor = (-(elapsed as f64) / f64::from(WINDOW)).exp();
        self.total *= factor;
        self.seconds = self.seconds * factor + f64::from(WINDOW) * (1.0 - factor);
        self.entries.retain(|_, entry| {
            entry.weight *= factor;
            entry.samples *= factor;
            decay(&mut entry.item, factor);
            entry.samples >= MIN_SAMPLES
        });
    }

    /// Gives each item the id that `rename` returns, and merges those that then have the same.
    pub fn regroup(&mut self, rename: impl Fn(&mut T) -> u64, merge: impl Fn(&mut T, T)) {
        for (_, mut entry) in std::mem::take(&mut self.entries) {
            match self.entries.entry(rename(&mut entry.item)) {
                hash_map::Entry::Vacant(place) => _ = place.insert(entry),
                hash_map::Entry::Occupied(known) => {
                    let known = known.into_mut();
                    known.weight += entry.weight;
                    known.samples += entry.samples;
                    merge(&mut known.item, entry.item);
                }
            }
        }
    }

    /// The items that were lately sampled more than `least_samples` times, the heaviest first.
    pub fn ranked(&self, least_samples: f64) -> impl Iterator<Item = Ranked<&T>> {
        let mut entries: Vec<_> =
            self.entries.iter().filter(|(_, entry)| entry.samples > least_samples).collect();
        entries.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight).then(a.0.cmp(b.0)));
        entries.into_iter().map(|(_, entry)| Ranked {
            item: &entry.item,
            total: entry.weight.round() as u64,
            per_second: entry.weight / self.seconds.max(1.0),
            share: entry.weight / self.total,
        })
    }

    fn drop_lighter_half(&mut self) {
        let mut entries: Vec<_> = self.entries.drain().collect();
        entries.select_nth_unstable_by(CAPACITY / 2, |a, b| b.1.weight.total_cmp(&a.1.weight));
        self.entries.extend(entries.into_iter().take(CAPACITY / 2));
    }
}

impl<T: Clone, const WINDOW: u32> Ranking<T, WINDOW> {
    /// The heaviest few.
    pub fn top(&self) -> Vec<Ranked<T>> {
        self.ranked(0.0).take(LISTED).map(|ranked| ranked.map(T::clone)).collect()
    }
}

impl<T, const WINDOW: u32> Default for Ranking<T, WINDOW> {
    fn default() -> Self {
        Self { entries: HashMap::default(), total: 0.0, seconds: 0.0, now: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_item_stands_out_from_endless_noise_in_fixed_space() {
        let mut ranking = Ranking::<u64>::default();
        for sample in 1..=100_000 {
            let id = if sample > 50_000 && sample % 50 == 0 { 0 } else { sample };
            ranking.add(id, 1.0, || id);
            assert!(ranking.entries.len() <= CAPACITY);
        }
        let top: Vec<_> = ranking.ranked(2.0).collect();
        assert_eq!(top.iter().map(|ranked| *ranked.item).collect::<Vec<_>>(), [0]);
        assert!((0.0098..=0.01).contains(&top[0].share), "{}", top[0].share);
    }

    #[test]
    fn a_steady_rate_is_right_from_the_start_and_after_the_clock_is_set_back() {
        let mut ranking = Ranking::<()>::default();
        ranking.advance(1000, |_, _| {});
        for second in (1001..1200).chain(500..700) {
            ranking.add(1, 100.0, || ());
            ranking.advance(second, |_, _| {});
            let rate = ranking.top()[0].per_second;
            assert!((98.0..102.0).contains(&rate), "{rate} at {second}");
        }
    }
}
