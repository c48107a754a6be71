//! What is counted of every command.

use std::time::Duration;

use crate::command::COMMANDS;

/// One client's counts since they were last reported.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    pub commands: u64,
    pub errors: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// A worker's counts since they were last published.
#[derive(Debug, Clone)]
pub struct Counters {
    /// Commands taken, by their position in [`COMMANDS`].
    pub commands: Vec<u64>,
    /// Bucket `n` counts replies that took under `2^n` microseconds, and no lower bucket does.
    /// Commands that may block are left out.
    pub latencies: [u64; 32],
    pub latency_sum: Duration,
    pub error_replies: u64,
    pub protocol_errors: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// Commands that travelled on a shared lane.
    pub shared_commands: u64,
    /// Connections that were taken from idle clients.
    pub connections_reclaimed: u64,
    /// Keys that were copied to the undo store.
    pub keys_saved: u64,
    /// Keys for which that failed.
    pub copies_failed: u64,
    pub ttls_attached: u64,
    pub ttls_failed: u64,
    pub walks_finished: u64,
    pub walks_failed: u64,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            commands: vec![0; COMMANDS.len()],
            latencies: [0; 32],
            latency_sum: Duration::ZERO,
            error_replies: 0,
            protocol_errors: 0,
            bytes_in: 0,
            bytes_out: 0,
            shared_commands: 0,
            connections_reclaimed: 0,
            keys_saved: 0,
            copies_failed: 0,
            ttls_attached: 0,
            ttls_failed: 0,
            walks_finished: 0,
            walks_failed: 0,
        }
    }
}

impl Counters {
    #[inline]
    pub(crate) fn count_latency(&mut self, latency: Duration, replies: u32) {
        let micros = latency.as_secs() * 1_000_000 + u64::from(latency.subsec_micros());
        self.latencies[(u64::BITS - micros.leading_zeros()).min(31) as usize] += u64::from(replies);
        self.latency_sum += latency * replies;
    }
}
