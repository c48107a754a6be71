//! Chooses the COUNT of SCAN steps, so that each holds the server for about a millisecond.

use std::time::Duration;

const STEP_TIME: Duration = Duration::from_micros(900);
/// The first step is short, so that its time is all the network's.
const FIRST_COUNT: u32 = 50;
const LEAST_COUNT: u32 = 400;
const MOST_COUNT: u32 = 10_000;

/// Jitter only ever adds to a step's time, so the cheapest of many steps shows the server's.
const WINDOW: usize = 24;

#[derive(Debug)]
pub struct Pace {
    count: u32,
    /// The quickest step so far, which stands for the network's share of each.
    round_trip: Duration,
    /// The seconds that the latest steps took for each unit of COUNT, beyond the round trip.
    costs: [f64; WINDOW],
    steps: usize,
}

impl Pace {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Takes in how long a step with this COUNT took, from request to reply.
    pub fn record(&mut self, count: u32, took: Duration) {
        match took.checked_sub(self.round_trip) {
            Some(extra) => self.costs[self.steps % WINDOW] = extra.as_secs_f64() / f64::from(count),
            None => self.round_trip = took,
        }
        self.steps += 1;
        let cost = self.costs.into_iter().fold(f64::INFINITY, f64::min);
        let affordable = if cost.is_finite() { STEP_TIME.as_secs_f64() / cost } else { f64::MAX };
        // It grows slowly, since quick steps may only have met a sparse stretch of the table.
        let grown = affordable.min(f64::from(self.count) * 1.25);
        self.count = (grown as u32).clamp(LEAST_COUNT, MOST_COUNT);
    }
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            count: FIRST_COUNT,
            round_trip: Duration::MAX,
            costs: [f64::INFINITY; WINDOW],
            steps: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_is_not_taken_for_the_servers_time() {
        for (delay, nanos_per_key) in
            [(50..51, 400), (2000..2001, 400), (1000..3000, 400), (1000..3000, 150)]
        {
            let (mut pace, mut rng, mut held) =
                (Pace::default(), fastrand::Rng::with_seed(1), Vec::new());
            for _ in 0..500 {
                let on_server = Duration::from_nanos(nanos_per_key) * pace.count();
                pace.record(
                    pace.count(),
                    on_server + Duration::from_micros(rng.u64(delay.clone())),
                );
                held.push(on_server.as_micros());
            }
            held.sort();
            assert!(
                held[250] > 600 && held[499] < 2000,
                "{delay:?}: {} to {}",
                held[250],
                held[499]
            );
        }
    }
}
