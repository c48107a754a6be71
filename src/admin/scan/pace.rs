//! Chooses COUNT from how long the steps take.

use std::time::Duration;

/// How long one step should hold the server.
const STEP_TIME: Duration = Duration::from_micros(900);
const MIN_COUNT: u32 = 100;
const MAX_COUNT: u32 = 10_000;

pub struct Pace {
    count: u32,
    /// The quickest step so far, which is taken as the network's share of each.
    round_trip: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { count: MIN_COUNT, round_trip: Duration::MAX }
    }
}

impl Pace {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn record(&mut self, count: u32, took: Duration) {
        self.round_trip = self.round_trip.min(took);
        let factor = STEP_TIME.div_duration_f64(took - self.round_trip).clamp(0.5, 1.25);
        self.count = ((f64::from(count) * factor) as u32).clamp(MIN_COUNT, MAX_COUNT);
    }
}
