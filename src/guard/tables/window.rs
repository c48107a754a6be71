//! A count over a sliding period.

use std::time::{Duration, Instant};

const SLOTS: usize = 12;

/// Counts events for at least one period, and at most a twelfth longer. Unlike a token bucket, it
/// gives nothing back during a burst, so a limit on it holds for every stretch of one period.
#[derive(Debug, Default)]
pub struct Window {
    /// The newest comes first.
    slots: [u64; SLOTS + 1],
    total: u64,
    newest_ends: Option<Instant>,
}

impl Window {
    /// Forgets what is older than `period`, and returns the count of the rest.
    #[inline]
    pub fn total(&mut self, period: Duration, now: Instant) -> u64 {
        while self.newest_ends.is_none_or(|end| now >= end) {
            self.slots.rotate_right(1);
            self.total -= std::mem::take(&mut self.slots[0]);
            let start = self.newest_ends.filter(|_| self.total > 0).unwrap_or(now);
            self.newest_ends = Some(start + (period / SLOTS as u32).max(Duration::from_nanos(1)));
        }
        self.total
    }

    /// Returns the new total.
    #[inline]
    pub fn add(&mut self, count: u64, period: Duration, now: Instant) -> u64 {
        self.total = self.total(period, now) + count;
        self.slots[0] += count;
        self.total
    }

    /// Takes back events that were added a moment ago.
    pub fn subtract(&mut self, mut count: u64) {
        for slot in &mut self.slots {
            let taken = count.min(*slot);
            (*slot, self.total, count) = (*slot - taken, self.total - taken, count - taken);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::start_of_time;

    #[test]
    fn events_count_for_a_whole_period() {
        let (mut window, period) = (Window::default(), Duration::from_secs(60));
        let at = |seconds| start_of_time() + Duration::from_secs(seconds);
        window.add(1, period, at(0));
        window.add(10, period, at(4));
        window.add(100, period, at(30));
        assert_eq!([64, 65, 90, 95].map(|time| window.total(period, at(time))), [111, 100, 100, 0]);
        assert_eq!(window.add(5, period, at(1_000_000)), 5);
        window.subtract(9);
        assert_eq!(window.total(period, at(1_000_001)), 0);
    }
}
