//! A report and its sections, as JSON shows them.

use std::{fmt, time::SystemTime};

use serde::Serialize;

use super::{
    counts::NamedCount,
    style::{counted, grouped},
};
use crate::{
    guard::Action,
    observe::{Finding, Sender, rfc3339},
};

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// In the order of [`Finding::sort`].
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub fail_on: FailOn,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Totals>,
    /// Present in the report of `respguard run`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// Present if commands were sought.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matches: Option<Matches>,
    /// The filters as one would type them, such as `--key cart:42 --command @delete`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Sentences that say what the input cannot answer. Every format shows them first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
    /// Present if a baseline was given. `findings` then holds only the new ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineComparison>,
    /// Present if audit records were judged under another policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<Draft>,
    /// The `[[allow]]` entries that matched nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unused_exceptions: Vec<String>,
}

/// The command that ran through the proxy.
#[derive(Debug, Clone, Serialize)]
pub struct Run {
    /// Only its start, since an argument may be a password or a value.
    pub command: String,
    pub exit_code: u8,
}

/// The mildest finding that fails a build.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FailOn {
    Warn,
    Block,
    Never,
}

/// How the findings compare with those of an earlier report.
#[derive(Debug, Default, Clone, Serialize)]
pub struct BaselineComparison {
    /// Such as `1 new, 40 known, 2 fixed`.
    pub summary: String,
    pub known: Vec<Finding>,
    /// The earlier report's findings that did not come again.
    pub fixed: Vec<Finding>,
    /// Takes the place of `fixed` if the report covers only a part of the traffic.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchecked: Vec<Finding>,
}

/// What another policy would have done to the recorded traffic.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Draft {
    /// How many commands it would treat differently.
    pub changed: u64,
    /// How many of those it would block.
    pub blocked: u64,
    /// Such as `allowed → blocked[flush]: FLUSHDB by cron`, the most frequent first.
    pub changes: Vec<NamedCount>,
    /// The rules that need more than a log holds.
    pub not_judged: Vec<String>,
}

#[derive(Debug, Default, Clone, Serialize)]
pub struct Totals {
    pub commands: u64,
    /// Commands that were answered with an error.
    pub errors: u64,
    pub connections: u64,
    pub failed_logins: u64,
    /// Records that the proxy could not write, according to gap records.
    pub lost_records: u64,
    /// Sequence numbers that no record has, and no gap record accounts for.
    pub missing_records: u64,
    pub damaged_lines: u64,
    /// Records of events that this release does not know.
    pub unknown_records: u64,
    pub period: Option<Period>,
    pub busiest_commands: Vec<NamedCount>,
    pub busiest_clients: Vec<NamedCount>,
    pub busiest_shapes: Vec<NamedCount>,
    pub busiest_services: Vec<NamedCount>,
    pub busiest_endpoints: Vec<NamedCount>,
    /// By the bytes of their writes.
    pub clients_by_bytes_written: Vec<NamedCount>,
    /// By the bytes of the replies that they got.
    pub clients_by_bytes_read: Vec<NamedCount>,
    pub shapes_by_bytes_written: Vec<NamedCount>,
    pub shapes_by_bytes_read: Vec<NamedCount>,
    /// An estimate of the time that the server spent on the commands.
    pub server_micros: u64,
    pub clients_by_server_micros: Vec<NamedCount>,
    /// Such as `SORT_RO feed:{id} by search`.
    pub commands_by_server_micros: Vec<NamedCount>,
    /// How many there are in all. Each ranking lists only the first ten.
    pub distinct: Distinct,
    /// Key shapes, each with its writes that no expiry went with.
    pub without_expiry: Vec<NamedCount>,
    /// `[[ttl]]` blocks for those shapes, ready to paste. Empty if none is safe.
    pub ttl_config: String,
    /// Such as `flush: FLUSHDB by tests (the suite empties its database)`.
    pub exceptions_used: Vec<NamedCount>,
    /// The latest ones, oldest first.
    pub policy_changes: Vec<PolicyChange>,
    pub servers: Vec<ProxiedServer>,
}

/// A policy that came into force, or an edit that was rejected.
#[derive(Debug, Clone, Serialize)]
pub struct PolicyChange {
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    pub instance: Option<String>,
    pub endpoint: Option<String>,
    pub hash: Option<String>,
    /// Empty for the policy with which the proxy started.
    pub changes: Vec<String>,
    /// Why the edit was rejected.
    pub rejected: Option<String>,
}

/// The server behind one endpoint of one proxy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ProxiedServer {
    pub instance: String,
    pub endpoint: Option<String>,
    pub upstream: String,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Distinct {
    pub commands: u64,
    pub clients: u64,
    pub services: u64,
    pub endpoints: u64,
    pub shapes: u64,
    pub shapes_without_expiry: u64,
    /// The clients that wrote any bytes.
    pub writers: u64,
    pub readers: u64,
    pub shapes_written: u64,
    pub shapes_read: u64,
    pub timed_clients: u64,
    pub timed_commands: u64,
    pub policy_changes: u64,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Period {
    #[serde(with = "rfc3339")]
    pub first: SystemTime,
    #[serde(with = "rfc3339")]
    pub last: SystemTime,
}

/// The commands that passed the filters.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Matches {
    pub total: u64,
    /// In order of time. Of too many, the latest are kept, and writes rather than reads.
    pub listed: Vec<Match>,
    /// Present if deletes were sought and any command matched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<DeletedKeys>,
}

/// How many of the keys that were sought the matching commands deleted.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct DeletedKeys {
    pub at_least: u64,
    pub at_most: u64,
    /// Commands such as flushes, scripts and pops, whose replies do not count deleted keys.
    pub other_commands: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Match {
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// The file and line.
    pub source: String,
    pub sender: Sender,
    pub connection: Option<u64>,
    pub db: Option<u32>,
    pub command: String,
    /// The first few, or those that `--key` asked for, quoted as `redis-cli` reads them if need be.
    pub keys: Vec<String>,
    pub more_keys: usize,
    /// Such as `ok`, `no change`, `WRONGTYPE` or `blocked by flush`. MONITOR shows none.
    pub outcome: Option<String>,
    /// For a command that changes the server, quoted like the keys. A hidden one is `?`.
    pub args: Vec<String>,
    /// The rule and the reason of the exception that let the command through.
    pub exception: Option<String>,
    pub instance: Option<String>,
}

impl Report {
    pub fn from_findings(mut findings: Vec<Finding>) -> Self {
        Finding::sort(&mut findings);
        Self {
            findings,
            fail_on: FailOn::Warn,
            traffic: None,
            run: None,
            matches: None,
            filter: None,
            notices: Vec::new(),
            baseline: None,
            draft: None,
            unused_exceptions: Vec::new(),
        }
    }

    /// Whether any finding reaches [`fail_on`](Self::fail_on), or a run had nothing to judge.
    pub fn fails(&self) -> bool {
        let reaches = |finding: &Finding| finding.action >= self.fail_on.least_action();
        self.fail_on != FailOn::Never && (self.saw_no_client() || self.findings.iter().any(reaches))
    }

    pub fn saw_no_client(&self) -> bool {
        self.run.is_some() && self.traffic.iter().all(|traffic| traffic.connections == 0)
    }

    pub(super) fn command_failed(&self) -> bool {
        self.run.iter().any(|run| run.exit_code != 0)
    }

    pub(super) fn saw_traffic(&self) -> bool {
        !self.findings.is_empty()
            || self.baseline.iter().any(|comparison| !comparison.known.is_empty())
            || self.matches.iter().any(|matches| matches.total > 0)
            || self.traffic.iter().any(|traffic| traffic.commands > 0)
    }

    /// The findings of each rule, in the order of each rule's first.
    pub fn by_rule(&self) -> Vec<Vec<&Finding>> {
        let mut groups: Vec<Vec<&Finding>> = Vec::new();
        for finding in &self.findings {
            match groups.iter_mut().find(|group| group[0].rule == finding.rule) {
                Some(group) => group.push(finding),
                None => groups.push(vec![finding]),
            }
        }
        groups
    }
}

impl FailOn {
    /// `Never` only changes the exit code, so JUnit still shows a refused command as a failure.
    pub(super) fn least_action(self) -> Action {
        if self == Self::Warn { Action::Warn } else { Action::Block }
    }
}

impl Period {
    pub fn including(self, time: SystemTime) -> Self {
        Self { first: self.first.min(time), last: self.last.max(time) }
    }

    pub fn join(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).reduce(|a, b| a.including(b.first).including(b.last))
    }

    /// Widens a period to include `time`, or starts one there.
    pub fn extend(period: &mut Option<Self>, time: SystemTime) {
        *period = Some(period.unwrap_or(Self { first: time, last: time }).including(time));
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [first, last] = [self.first, self.last].map(humantime::format_rfc3339_seconds);
        write!(f, "from {first} to {last}")
    }
}

/// Displays as `120 keys deleted`, `Between 1 and 5 keys deleted` and so on, with no final stop.
impl fmt::Display for DeletedKeys {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.at_least < self.at_most {
            write!(f, "Between {} and ", grouped(self.at_least))?;
        }
        write!(f, "{} deleted", counted(self.at_most, "key"))?;
        match self.other_commands {
            0 => Ok(()),
            others => write!(
                f,
                " by name, and {} may have deleted more",
                counted(others, "other command")
            ),
        }
    }
}

/// Displays what happened, without the time and the instance.
impl fmt::Display for PolicyChange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hash = self.hash.as_deref().unwrap_or_default();
        match &self.rejected {
            Some(reason) => write!(f, "edit rejected: {reason}")?,
            None if self.changes.is_empty() => write!(f, "policy {hash} loaded")?,
            None => write!(f, "policy {hash}: {}", self.changes.join("; "))?,
        }
        self.endpoint.iter().try_for_each(|endpoint| write!(f, " (on {endpoint})"))
    }
}
