//! What the traffic looks like: exact totals, the last minutes, and who and what is busiest.

mod breakdown;
mod coverage;
mod history;
mod overview;
mod pacing;
mod ranking;
mod samples;
mod server_time;

pub use breakdown::{Breakdown, EndpointShape};
pub use coverage::TtlCoverage;
pub use history::{Point, SPAN, STEP};
pub use overview::{
    ByBytes, ByServerTime, CommandName, HotKeyRow, Overview, SentCommand, ShapeCoverage,
};
pub use ranking::{Ranked, Ranking};
pub use samples::Check;
pub use server_time::{Cost, CostModel, Work};

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis_protocol::resp2::types::OwnedFrame;

use self::{
    history::{TrafficHistory, add_each},
    samples::Samples,
};
use crate::{
    command::{COMMANDS, Command},
    guard::{Client, Policy, ServerLoad},
    session::{Counters, Exchange},
};

/// Shared by all workers. It holds a few megabytes at most, whatever the traffic.
#[derive(Default)]
pub struct Traffic {
    counts: Mutex<Counts>,
    samples: Mutex<Samples>,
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
            commands
                .add(spec.id as u64, count as f64, || CommandName { command: spec.name.into() });
        }
        add(totals, &counters);
    }

    /// Notes a command that stands for `weight` commands. The caller runs the checks that this
    /// returns, and passes their replies to [`add_check`](Self::add_check).
    pub fn sample(&self, exchange: &Exchange, weight: u32, now: Instant) -> Vec<Check> {
        self.samples.lock().add(exchange, weight.into(), now)
    }

    /// From now on, [`sample`](Self::sample) asks for checks. Pass each endpoint's policy.
    pub fn enable_checks(&self, policies: Vec<Arc<ArcSwap<Policy>>>) {
        let mut samples = self.samples.lock();
        (samples.pacing.policies, samples.server_time.is_shown) = (policies, true);
    }

    /// Whether hot keys are listed with their names.
    pub fn name_keys(&self, names_keys: bool) {
        self.samples.lock().name_keys(names_keys);
    }

    pub fn add_check(&self, check: Check, reply: Option<&OwnedFrame>, now: Instant) {
        self.samples.lock().add_check(check, reply, now);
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
        Overview { history, commands, ..self.samples.lock().overview() }
    }

    /// The seconds of the servers' time that each service has taken since the start.
    pub fn server_seconds(&self) -> BTreeMap<Option<Arc<str>>, f64> {
        self.advance(SystemTime::now());
        self.samples.lock().server_time.by_service()
    }

    /// See [`FindingSink::take_server_load`](crate::guard::FindingSink::take_server_load).
    pub fn take_server_load(&self, client: &Client, command: &Command) -> Option<ServerLoad> {
        self.samples.lock().server_time.take_load(client, command)
    }

    /// Moves the rankings' windows up to `time`, and returns it in seconds since the epoch.
    fn advance(&self, time: SystemTime) -> u64 {
        let second = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.counts.lock().commands.advance(second);
        self.samples.lock().advance(second, Instant::now());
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
