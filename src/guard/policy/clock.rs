//! Turns the instants that the guard is given into Unix time.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Instant,
};

/// Reads no clock itself. Until it has been set, every instant is the epoch.
#[derive(Debug, Default)]
pub struct WallClock {
    origin: OnceLock<Instant>,
    origin_millis: AtomicI64,
}

impl WallClock {
    /// Says that `now` is this Unix time. Call it again now and then, to follow the system's clock.
    pub fn set(&self, now: Instant, unix_millis: i64) {
        let origin = *self.origin.get_or_init(|| now);
        self.origin_millis.store(unix_millis - millis_between(origin, now), Relaxed);
    }

    pub fn unix_millis(&self, now: Instant) -> i64 {
        let since_origin = self.origin.get().map_or(0, |&origin| millis_between(origin, now));
        self.origin_millis.load(Relaxed) + since_origin
    }
}

fn millis_between(from: Instant, to: Instant) -> i64 {
    match to.checked_duration_since(from) {
        Some(later) => later.as_millis() as i64,
        None => -((from - to).as_millis() as i64),
    }
}
