//! What the traffic looks like: exact totals, the last minutes, and who and what is busiest.

mod coverage;
mod history;
mod ranking;
mod samples;

pub use coverage::Coverage;
pub use history::{Point, SPAN, STEP};
pub use samples::{HotKey, KeyShape};

use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use serde::Serialize;

use self::{history::History, ranking::Ranking, samples::Samples};
use super::Sender;
use crate::{
    command::COMMANDS,
    guard::Policy,
    session::{Counters, Exchange},
};

/// Shared by all workers. It holds about a megabyte at most, whatever the traffic.
#[derive(Default)]
pub struct Traffic {
    counts: Mutex<Counts>,
    samples: Mutex<Samples>,
}

/// Recent traffic. The lists are about the last minute, the busiest first.
#[derive(Debug, Serialize)]
pub struct Overview {
    pub history: Vec<Point>,
    pub commands: Vec<Ranked<CommandName>>,
    pub clients: Vec<Ranked<Sender>>,
    pub hot_keys: Vec<Ranked<HotKey>>,
    pub shapes: Vec<Ranked<KeyShape>>,
}

#[derive(Debug, Serialize)]
pub struct Ranked<T> {
    #[serde(flatten)]
    pub item: T,
    pub per_second: f64,
    /// Of everything that the list ranks, from 0 to 1.
    pub share: f64,
}

#[derive(Debug, Serialize)]
pub struct CommandName {
    pub command: &'static str,
}

/// How many entries each list of an [`Overview`] has at most.
const LISTED: usize = 10;

impl Traffic {
    /// Adds a worker's tally to the totals and the history, and zeroes it.
    pub fn publish(&self, counters: &mut Counters, time: SystemTime) {
        let counters = std::mem::take(counters);
        let second = self.advance(time);
        let Counts { totals, history, commands } = &mut *self.counts.lock();
        history.add(second, &counters);
        for (spec, &count) in
            COMMANDS.iter().zip(&counters.commands).filter(|(_, count)| **count > 0)
        {
            commands.add(spec.id as u64, count as f64, || spec.name);
        }
        add(totals, &counters);
    }

    /// Notes a command that stands for `weight` commands.
    pub fn sample(&self, exchange: &Exchange, weight: u32) {
        self.samples.lock().add(exchange, weight.into());
    }

    /// Everything that was published since the start.
    pub fn totals(&self) -> Counters {
        self.counts.lock().totals.clone()
    }

    pub fn overview(&self, policy: &Policy, time: SystemTime) -> Overview {
        let second = self.advance(time);
        let (history, commands) = {
            let counts = self.counts.lock();
            let commands = counts.commands.top(0.0, |&command| CommandName { command });
            (counts.history.points(second), commands)
        };
        let samples = self.samples.lock();
        Overview {
            history,
            commands,
            clients: samples.clients(),
            hot_keys: samples.hot_keys(),
            shapes: samples.shapes(policy),
        }
    }

    /// Lets the rankings fade until `time`, and returns it in seconds since the epoch.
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
    history: History,
    commands: Ranking<&'static str>,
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
    totals.walks_finished += counters.walks_finished;
    totals.walks_failed += counters.walks_failed;
}

fn add_each(sums: &mut [u64], counts: &[u64]) {
    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
}

#[cfg(test)]
mod tests;
