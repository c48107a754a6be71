//! Throughput and latency over the last minutes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::session::Counters;

/// The seconds that one point covers.
pub const STEP: u64 = 2;
/// The seconds that the history covers at most.
pub const SPAN: u64 = 300;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The start of the step, in seconds since the Unix epoch.
    pub time: u64,
    pub commands_per_second: f64,
    pub errors_per_second: f64,
    /// `None` if nothing was answered.
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
}

/// Steps by their start.
#[derive(Default)]
pub struct TrafficHistory(BTreeMap<u64, Interval>);

#[derive(Default)]
struct Interval {
    commands: u64,
    errors: u64,
    latencies: [u64; 32],
}

impl TrafficHistory {
    pub fn add(&mut self, second: u64, counters: &Counters) {
        let start = start_of_step(second);
        if !self.0.contains_key(&start) {
            self.0.retain(|&other, _| other.abs_diff(start) <= SPAN);
        }
        let step = self.0.entry(start).or_default();
        step.commands += counters.commands.iter().sum::<u64>();
        step.errors += counters.error_replies;
        add_each(&mut step.latencies, &counters.latencies);
    }

    /// Each step that has ended by `second`, the oldest first.
    pub fn points(&self, second: u64) -> Vec<Point> {
        let end = start_of_step(second);
        let first = self.0.keys().next().map_or(end, |&first| first.max(end.saturating_sub(SPAN)));
        let idle = Interval::default();
        let point = |time| self.0.get(&time).unwrap_or(&idle).point(time);
        (first..end).step_by(STEP as usize).map(point).collect()
    }
}

impl Interval {
    fn point(&self, time: u64) -> Point {
        Point {
            time,
            commands_per_second: self.commands as f64 / STEP as f64,
            errors_per_second: self.errors as f64 / STEP as f64,
            p50_seconds: self.quantile(0.5),
            p99_seconds: self.quantile(0.99),
        }
    }

    /// Interpolates within the bucket, as Prometheus does.
    fn quantile(&self, quantile: f64) -> Option<f64> {
        let mut rank = quantile * self.latencies.iter().sum::<u64>() as f64;
        for (bucket, &count) in self.latencies.iter().enumerate().filter(|(_, count)| **count > 0) {
            if rank <= count as f64 {
                let upper = (1u64 << bucket) as f64 / 1e6;
                return Some(upper / 2.0 * (1.0 + rank / count as f64));
            }
            rank -= count as f64;
        }
        None
    }
}

fn start_of_step(second: u64) -> u64 {
    second - second % STEP
}

pub fn add_each(sums: &mut [u64], counts: &[u64]) {
    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
}
