//! What the traffic looks like: exact totals, the last minutes, and who and what is busiest.

mod coverage;
mod history;
mod pacing;
mod ranking;
mod samples;

pub use coverage::TtlCoverage;
pub use history::{Point, SPAN, STEP};
pub use ranking::Ranked;
pub use samples::{ByBytes, EndpointShape, HotKeyRow, ShapeCoverage, TtlCheck};

use std::{
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis_protocol::resp2::types::OwnedFrame;
use serde::Serialize;

use self::{
    history::{TrafficHistory, add_each},
    ranking::Ranking,
    samples::Samples,
};
use super::Sender;
use crate::{
    command::COMMANDS,
    guard::Policy,
    session::{Counters, Exchange},
};

/// Shared by all workers. It holds a few megabytes at most, whatever the traffic.
#[derive(Default)]
pub struct Traffic {
    counts: Mutex<Counts>,
    samples: Mutex<Samples>,
}

/// Recent traffic. Unless they say otherwise, the lists cover about the last minute, busiest first.
#[derive(Debug, Serialize)]
pub struct Overview {
    pub history: Vec<Point>,
    pub commands: Vec<Ranked<CommandName>>,
    pub clients: Vec<Ranked<Sender>>,
    pub hot_keys: Vec<Ranked<HotKeyRow>>,
    /// Those that are written without expiry come first.
    pub shapes: Vec<Ranked<ShapeCoverage>>,
    /// How many shapes are written without expiry. `shapes` may list fewer.
    pub shapes_without_expiry: usize,
    pub bytes_written: ByBytes,
    pub bytes_read: ByBytes,
}

#[derive(Debug, Clone, Serialize)]
pub struct CommandName {
    pub command: &'static str,
}

impl Traffic {
    /// Adds a worker's counters to the totals and the history, and zeroes them.
    pub fn publish(&self, counters: &mut Counters, time: SystemTime) {
        let counters = std::mem::take(counters);
        let second = self.advance(time);
        let Counts { totals, history, commands } = &mut *self.counts.lock();
        history.add(second, &counters);
        for (spec, &count) in
            COMMANDS.iter().zip(&counters.commands).filter(|(_, count)| **count > 0)
        {
            commands.add(spec.id as u64, count as f64, || CommandName { command: spec.name });
        }
        add(totals, &counters);
    }

    /// Notes a command that stands for `weight` commands. The caller runs the checks that this
    /// returns, and passes their replies to [`add_check`](Self::add_check).
    pub fn sample(&self, exchange: &Exchange, weight: u32, now: Instant) -> Vec<TtlCheck> {
        self.samples.lock().add(exchange, weight.into(), now)
    }

    /// From now on, [`sample`](Self::sample) asks for checks. Pass each endpoint's policy.
    pub fn enable_checks(&self, policies: Vec<Arc<ArcSwap<Policy>>>) {
        self.samples.lock().pacing.policies = policies;
    }

    pub fn add_check(&self, check: &TtlCheck, reply: Option<&OwnedFrame>) {
        self.samples.lock().add_check(check, reply);
    }

    /// Everything that was published since the start.
    pub fn totals(&self) -> Counters {
        self.counts.lock().totals.clone()
    }

    pub fn overview(&self, time: SystemTime) -> Overview {
        let second = self.advance(time);
        let (history, commands) = {
            let counts = self.counts.lock();
            (counts.history.points(second), counts.commands.top())
        };
        let samples = self.samples.lock();
        let (shapes, shapes_without_expiry) = samples.shapes();
        let [bytes_written, bytes_read] = samples.by_bytes();
        Overview {
            history,
            commands,
            clients: samples.clients(),
            hot_keys: samples.hot_keys(),
            shapes,
            shapes_without_expiry,
            bytes_written,
            bytes_read,
        }
    }

    /// Decays the rankings up to `time`, and returns it in seconds since the epoch.
    fn advance(&self, time: SystemTime) -> u64 {
        let second = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.counts.lock().commands.advance(second, |_, _| {});
        self.samples.lock().advance(second);
        second
    }
}

#[derive(Default)]
struct Counts {
    totals: Counters,
    history: TrafficHistory,
    commands: Ranking<CommandName>,
}

fn add(totals: &mut Counters, counters: &Counters) {
    add_each(&mut totals.commands, &counters.commands);
    add_each(&mut totals.latencies, &counters.latencies);
    totals.latency_sum += counters.latency_sum;
    totals.error_replies += counters.error_replies;
    totals.protocol_errors += counters.protocol_errors;
    totals.bytes_in += counters.bytes_in;
    totals.bytes_out += counters.bytes_out;
    totals.shared_commands += counters.shared_commands;
    totals.ttls_attached += counters.ttls_attached;
    totals.ttls_failed += counters.ttls_failed;
    totals.connections_reclaimed += counters.connections_reclaimed;
    totals.keys_saved += counters.keys_saved;
    totals.copies_failed += counters.copies_failed;
    totals.walks_finished += counters.walks_finished;
    totals.walks_failed += counters.walks_failed;
}

#[cfg(test)]
mod tests;
