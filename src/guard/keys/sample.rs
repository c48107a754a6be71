//! Which keys the rules follow from one command to the next.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use crate::guard::fingerprint_of;

/// From this weight of a sampled command, traffic is heavy.
const HEAVY: u32 = 32;
const PARTS: u64 = 8;
const SECONDS_PER_PART: u64 = 10;

/// Holds every key while traffic is light, and otherwise an eighth of them, each eighth in turn.
#[derive(Debug, Default)]
pub struct KeySample {
    start: OnceLock<Instant>,
    /// Counted from 1. With 0 it holds every key.
    part: AtomicU64,
}

impl KeySample {
    #[inline]
    pub fn includes(&self, key: &[u8]) -> bool {
        let part = self.part.load(Relaxed);
        part == 0 || part == fingerprint_of(key) % PARTS + 1
    }

    /// `weight` is that of a sampled command.
    pub(in crate::guard) fn follow_traffic(&self, weight: u32, now: Instant) {
        let seconds = now.saturating_duration_since(*self.start.get_or_init(|| now)).as_secs();
        let part = if weight < HEAVY { 0 } else { seconds / SECONDS_PER_PART % PARTS + 1 };
        // Other workers keep their cached copy as long as nothing is stored.
        if self.part.load(Relaxed) != part {
            self.part.store(part, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guard::testing::start_of_time;

    #[test]
    fn under_load_each_key_has_one_turn_in_eight() {
        let (sample, mut turns) = (KeySample::default(), [0; 100]);
        for turn in 0..PARTS {
            sample.follow_traffic(
                HEAVY,
                start_of_time() + Duration::from_secs(turn * SECONDS_PER_PART),
            );
            (0..100u8).for_each(|key| turns[usize::from(key)] += u8::from(sample.includes(&[key])));
        }
        assert_eq!(turns, [1; 100]);
        sample.follow_traffic(1, start_of_time());
        assert!((0..100).all(|key| sample.includes(&[key])));
    }
}
