//! The heaviest items of a stream, in fixed space, with old weight fading away.

use foldhash::HashMap;

use super::{LISTED, Ranked};

const CAPACITY: usize = 512;
/// Weight falls to 1/e in this many seconds.
const MEMORY: f64 = 60.0;
/// An item that was drawn once is forgotten after three minutes.
const FORGOTTEN: f64 = 0.05;

/// A full table drops its lighter half, so a weight can be too low but never too high.
pub struct Ranking<T> {
    entries: HashMap<u64, Entry<T>>,
    total: f64,
    /// The time that has passed, faded like the weights, so that their ratio is a rate.
    seconds: f64,
    now: Option<u64>,
}

struct Entry<T> {
    item: T,
    weight: f64,
    draws: f64,
}

impl<T> Ranking<T> {
    pub fn add(&mut self, id: u64, weight: f64, new: impl FnOnce() -> T) -> &mut T {
        if self.entries.len() >= CAPACITY && !self.entries.contains_key(&id) {
            self.drop_lighter_half();
        }
        let entry = self.entries.entry(id).or_insert_with(|| Entry {
            item: new(),
            weight: 0.0,
            draws: 0.0,
        });
        entry.weight += weight;
        entry.draws += 1.0;
        self.total += weight;
        &mut entry.item
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.entries.get_mut(&id).map(|entry| &mut entry.item)
    }

    /// Fades the weights until `second`, and lets `fade` apply the same factor to each item.
    pub fn advance(&mut self, second: u64, fade: impl Fn(&mut T, f64)) {
        let now = self.now.get_or_insert(second);
        // Workers read the clock at slightly different times; more than that is a clock set back.
        if (second..=second + 1).contains(now) {
            return;
        }
        let elapsed = second.saturating_sub(std::mem::replace(now, second));
        let factor = (-(elapsed as f64) / MEMORY).exp();
        self.total *= factor;
        self.seconds = self.seconds * factor + MEMORY * (1.0 - factor);
        self.entries.retain(|_, entry| {
            entry.weight *= factor;
            entry.draws *= factor;
            fade(&mut entry.item, factor);
            entry.draws >= FORGOTTEN
        });
    }

    /// The heaviest items among those that were lately drawn more than `chance` times.
    pub fn top<U>(&self, chance: f64, show: impl Fn(&T) -> U) -> Vec<Ranked<U>> {
        let mut entries: Vec<_> = self.entries.iter().filter(|(_, e)| e.draws > chance).collect();
        entries.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight).then(a.0.cmp(b.0)));
        let rank = |(_, entry): (_, &Entry<T>)| Ranked {
            item: show(&entry.item),
            per_second: entry.weight / self.seconds.max(1.0),
            share: entry.weight / self.total,
        };
        entries.into_iter().take(LISTED).map(rank).collect()
    }

    fn drop_lighter_half(&mut self) {
        let mut entries: Vec<_> = self.entries.drain().collect();
        entries.select_nth_unstable_by(CAPACITY / 2, |a, b| b.1.weight.total_cmp(&a.1.weight));
        self.entries.extend(entries.into_iter().take(CAPACITY / 2));
    }
}

impl<T> Default for Ranking<T> {
    fn default() -> Self {
        Self { entries: HashMap::default(), total: 0.0, seconds: 0.0, now: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latecomer_stands_out_from_endless_noise_in_fixed_space() {
        let mut ranking = Ranking::default();
        for draw in 1..=100_000 {
            let id = if draw > 50_000 && draw % 50 == 0 { 0 } else { draw };
            ranking.add(id, 1.0, || id);
            assert!(ranking.entries.len() <= CAPACITY);
        }
        let top = ranking.top(2.0, |&id| id);
        assert_eq!(top.iter().map(|ranked| ranked.item).collect::<Vec<_>>(), [0]);
        assert!((0.0098..=0.01).contains(&top[0].share), "{}", top[0].share);
    }

    #[test]
    fn a_steady_rate_is_right_from_the_start_and_after_the_clock_is_set_back() {
        let mut ranking = Ranking::default();
        ranking.advance(1000, |_, _| {});
        for second in (1001..1200).chain(500..700) {
            ranking.add(1, 100.0, || ());
            ranking.advance(second, |_, _| {});
            let rate = ranking.top(0.0, |()| ())[0].per_second;
            assert!((98.0..102.0).contains(&rate), "{rate} at {second}");
        }
    }
}
