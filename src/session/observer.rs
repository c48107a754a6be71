//! What a session tells the rest of the proxy about the traffic.

use std::time::Duration;

use crate::{
    command::{Access, COMMANDS, Command},
    guard::{Client, FindingSink, Script, UsedException, Verdict},
    resp::Reply,
};

pub trait Observer: FindingSink {
    /// A command has ended, answered or not. Called once for each command that the
    /// [`AuditLevel`] covers.
    fn command(&mut self, exchange: &Exchange);

    /// A command that the [`AuditLevel`] covers has waited long for its reply, and still does.
    fn waiting(&mut self, exchange: &Exchange);

    /// An answered command that was drawn at random, and stands for `weight` commands.
    fn sample(&mut self, exchange: &Exchange, weight: u32);

    /// Redis has answered a login as `user`. `client` is the client afterwards.
    fn login(&mut self, client: &Client, user: &[u8], accepted: bool);

    /// The undo store has no copy of a key that this client is deleting. `cause` names no key.
    fn copy_failed(&mut self, client: &Client, cause: &str);
}

/// A command and what came of it.
#[derive(Debug, Clone, Copy)]
pub struct Exchange<'a> {
    /// As the client sent it. Keys are whole; long values have been cut short.
    pub command: Command<'a>,
    /// The script that it runs or loads, if a rule needed to know.
    pub script: Option<&'a Script>,
    pub client: &'a Client,
    /// The request's length in bytes.
    pub size: usize,
    pub verdict: Option<&'a Verdict>,
    pub exception: Option<&'a UsedException>,
    /// `None` if the outcome is unknown. A queued command has the reply that EXEC gave it, or else
    /// the error `EXECABORT` or `DISCARDED`.
    pub reply: Option<Reply<'a>>,
    pub latency: Duration,
}

impl Exchange<'_> {
    pub(super) fn is_audited(&self, level: AuditLevel) -> bool {
        level.covers(self.command.spec.access, self.verdict.is_some() || self.exception.is_some())
    }
}

/// Which commands [`Observer::command`] hears of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AuditLevel {
    Off,
    /// Those on which a rule acted.
    Findings,
    /// Those too that change data or the server, or may.
    Writes,
    All,
}

impl AuditLevel {
    #[inline]
    pub(super) fn covers(self, access: Access, has_verdict: bool) -> bool {
        match self {
            Self::Off => false,
            Self::Findings => has_verdict,
            Self::Writes => has_verdict || matches!(access, Access::Write | Access::Admin),
            Self::All => true,
        }
    }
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
    /// Commands for which that failed.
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
    pub(super) fn count_latency(&mut self, latency: Duration, replies: u32) {
        let micros = latency.as_secs() * 1_000_000 + u64::from(latency.subsec_micros());
        self.latencies[(u64::BITS - micros.leading_zeros()).min(31) as usize] += u64::from(replies);
        self.latency_sum += latency * replies;
    }
}
