//! Ranks the items of a stream by weight, in fixed space.

use std::collections::hash_map;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// How many entries a list of the heaviest has at most.
pub const LISTED: usize = 10;
const DEFAULT_CAPACITY: usize = 512;
/// The window moves in this many steps, so it covers up to a sixtieth more than its length.
const STEPS: u64 = 60;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ranked<T> {
    #[serde(flatten)]
    pub item: T,
    /// The commands, bytes or microseconds in the time that the list covers.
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

/// Sums the weights of the last `WINDOW` seconds, or all of them if it is never advanced. A full
/// table drops its lighter half, so a weight can be too low but never too high.
pub struct Ranking<T, const WINDOW: u64 = 60> {
    entries: HashMap<u64, (T, Weights)>,
    capacity: usize,
    total: Weights,
    /// The seconds that have passed. It goes on counting when the clock is set back.
    age: u64,
    now: Option<u64>,
}

/// What was added in each step of the window that had anything.
#[derive(Default)]
struct Weights(Vec<Step>);

struct Step {
    number: u64,
    weight: f64,
    samples: f64,
}

impl<T, const WINDOW: u64> Ranking<T, WINDOW> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { entries: HashMap::default(), capacity, total: Weights::default(), age: 0, now: None }
    }

    pub fn add(&mut self, id: u64, weight: f64, new: impl FnOnce() -> T) -> &mut T {
        if self.entries.len() >= self.capacity && !self.entries.contains_key(&id) {
            self.drop_lighter_half();
        }
        let number = self.step();
        let (item, weights) = self.entries.entry(id).or_insert_with(|| (new(), Weights::default()));
        weights.add(Step { number, weight, samples: 1.0 });
        self.total.add(Step { number, weight, samples: 1.0 });
        item
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.entries.get_mut(&id).map(|(item, _)| item)
    }

    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|(item, _)| item)
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.entries.into_values().map(|(item, _)| item)
    }

    /// Moves the window's end to `second`, and returns how many seconds that was.
    pub fn advance(&mut self, second: u64) -> u64 {
        let now = self.now.get_or_insert(second);
        // Workers read the clock at slightly different times; more than that is a clock set back.
        if (second..=second + 1).contains(now) {
            return 0;
        }
        let elapsed = second.saturating_sub(std::mem::replace(now, second));
        self.age += elapsed;
        let oldest = self.step().saturating_sub(STEPS);
        self.total.0.retain(|step| step.number >= oldest);
        self.entries.retain(|_, (_, weights)| {
            weights.0.retain(|step| step.number >= oldest);
            !weights.0.is_empty()
        });
        elapsed
    }

    /// Gives each item the id that `rename` returns, and merges those that then have the same.
    pub fn regroup(&mut self, rename: impl Fn(&mut T) -> u64, merge: impl Fn(&mut T, T)) {
        for (mut item, weights) in std::mem::take(&mut self.entries).into_values() {
            match self.entries.entry(rename(&mut item)) {
                hash_map::Entry::Vacant(place) => _ = place.insert((item, weights)),
                hash_map::Entry::Occupied(known) => {
                    let (known, known_weights) = known.into_mut();
                    weights.0.into_iter().for_each(|step| known_weights.add(step));
                    merge(known, item);
                }
            }
        }
    }

    /// The items that were sampled more than `least_samples` times, the heaviest first.
    pub fn ranked(&self, least_samples: f64) -> impl Iterator<Item = Ranked<&T>> {
        let mut entries: Vec<_> = (self.entries.iter())
            .filter(|(_, (_, weights))| weights.samples() > least_samples)
            .map(|(id, (item, weights))| (weights.sum(), id, item))
            .collect();
        entries.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        let (all, seconds) = (self.total.sum().max(f64::MIN_POSITIVE), self.age.clamp(1, WINDOW));
        entries.into_iter().map(move |(weight, _, item)| Ranked {
            item,
            total: weight.round() as u64,
            per_second: weight / seconds as f64,
            share: weight / all,
        })
    }

    fn step(&self) -> u64 {
        self.age * STEPS / WINDOW
    }

    fn drop_lighter_half(&mut self) {
        let mut entries: Vec<_> =
            self.entries.drain().map(|(id, entry)| (entry.1.sum(), id, entry)).collect();
        let kept = self.capacity / 2;
        entries.select_nth_unstable_by(kept, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        self.entries.extend(entries.into_iter().take(kept).map(|(_, id, entry)| (id, entry)));
    }
}

impl<T: Clone, const WINDOW: u64> Ranking<T, WINDOW> {
    /// The heaviest few.
    pub fn top(&self) -> Vec<Ranked<T>> {
        self.ranked(0.0).take(LISTED).map(|ranked| ranked.map(T::clone)).collect()
    }
}

impl<T, const WINDOW: u64> Default for Ranking<T, WINDOW> {
    fn default() -> Self {
        Self::with_capacity(DEFAULT_CAPACITY)
    }
}

impl Weights {
    fn add(&mut self, step: Step) {
        match self.0.binary_search_by_key(&step.number, |known| known.number) {
            Ok(at) => {
                self.0[at].weight += step.weight;
                self.0[at].samples += step.samples;
            }
            Err(at) => self.0.insert(at, step),
        }
    }

    fn sum(&self) -> f64 {
        self.0.iter().map(|step| step.weight).sum()
    }

    fn samples(&self) -> f64 {
        self.0.iter().map(|step| step.samples).sum()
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
            assert!(ranking.len() <= DEFAULT_CAPACITY);
        }
        let top: Vec<_> = ranking.ranked(2.0).collect();
        assert_eq!(top.iter().map(|ranked| *ranked.item).collect::<Vec<_>>(), [0]);
        assert!((0.0098..=0.01).contains(&top[0].share), "{}", top[0].share);
    }

    #[test]
    fn a_steady_rate_is_right_from_the_start_and_after_the_clock_is_set_back() {
        let mut ranking = Ranking::<()>::default();
        ranking.advance(1000);
        for second in (1001..1200).chain(500..700) {
            ranking.add(1, 100.0, || ());
            ranking.advance(second);
            let rate = ranking.top()[0].per_second;
            assert!((98.0..102.0).contains(&rate), "{rate} at {second}");
        }
    }

    #[test]
    fn a_weight_counts_in_full_until_it_leaves_the_window() {
        let mut ranking = Ranking::<(), 3600>::default();
        ranking.advance(0);
        ranking.add(1, 1000.0, || ());
        ranking.advance(1800);
        ranking.add(1, 7.0, || ());
        let totals = [1801, 3600, 3660, 5460].map(|second| {
            ranking.advance(second);
            ranking.top().first().map(|ranked| ranked.total)
        });
        assert_eq!(totals, [Some(1007), Some(1007), Some(7), None]);
    }
}
