//! Findings and traffic for people and for CI, from a live proxy or from its logs.

mod digest;
mod expiry;
mod filter;
mod html;
mod junit;
mod lines;
mod listing;
mod monitor;
pub mod page;
mod record;
pub mod scan;
pub mod style;
pub mod suggest;
pub mod table;
pub mod text;
mod traffic;

pub use digest::{Damage, Digest, Place};
pub use filter::{CommandFilter, Filter, KeyFilter};

use std::{
    io::{self, Write},
    path::Path,
    time::SystemTime,
};

use serde::Serialize;

use crate::{
    guard::Action,
    observe::{Finding, Sender, printable::escape_json, rfc3339},
};

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// The most forceful and then the most frequent first.
    pub findings: Vec<Finding>,
    /// The least action with which a finding fails a build.
    #[serde(skip)]
    pub fail_on: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Totals>,
    /// Present if a filter was given.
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
    pub baseline: Option<Comparison>,
    /// Present if audit records were judged under another policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<Draft>,
    /// The `[[allow]]` entries that matched nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unused_exceptions: Vec<String>,
}

/// How the findings compare with those of an earlier report.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Comparison {
    /// Such as `1 new, 40 known, 2 fixed`.
    pub summary: String,
    pub known: Vec<Finding>,
    /// The earlier report's findings that did not come again.
    pub fixed: Vec<Finding>,
}

/// What another policy would have done to the recorded traffic.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Draft {
    /// How many commands it would treat differently.
    pub changed: u64,
    /// Such as `allowed → blocked by flush: FLUSHDB by cron`, the most frequent first.
    pub changes: Vec<Count>,
    /// The rules that need more than a log holds.
    pub not_judged: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Junit,
    Html,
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
    pub damaged_lines: u64,
    /// Records of events that this release does not know.
    pub unknown_records: u64,
    pub period: Option<Period>,
    pub busiest_commands: Vec<Count>,
    pub busiest_clients: Vec<Count>,
    pub busiest_shapes: Vec<Count>,
    pub busiest_services: Vec<Count>,
    pub busiest_endpoints: Vec<Count>,
    /// By the bytes of their writes.
    pub clients_by_bytes_written: Vec<Count>,
    /// By the bytes of the replies that they got.
    pub clients_by_bytes_read: Vec<Count>,
    pub shapes_by_bytes_written: Vec<Count>,
    pub shapes_by_bytes_read: Vec<Count>,
    /// How many there are in all. Each ranking lists only the first ten.
    pub distinct: Distinct,
    /// Key shapes, each with its writes that no expiry went with.
    pub without_expiry: Vec<Count>,
    /// `[[ttl]]` blocks for those shapes, ready to paste. Empty if none is safe.
    pub ttl_config: String,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Distinct {
    pub commands: u64,
    pub clients: u64,
    pub services: u64,
    pub endpoints: u64,
    pub shapes: u64,
    pub shapes_without_expiry: u64,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Period {
    #[serde(with = "rfc3339")]
    pub first: SystemTime,
    #[serde(with = "rfc3339")]
    pub last: SystemTime,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Count {
    pub name: String,
    pub count: u64,
}

/// The commands that passed the filters.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Matches {
    pub total: u64,
    /// In order of time. Of too many, the latest are kept, and writes rather than reads.
    pub listed: Vec<Match>,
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
}

impl Match {
    /// A command about which nothing else is known.
    pub fn new(time: SystemTime, command: &str) -> Self {
        Self {
            time,
            source: String::new(),
            sender: Sender::default(),
            connection: None,
            db: None,
            command: command.into(),
            keys: Vec::new(),
            more_keys: 0,
            outcome: None,
        }
    }
}

impl Report {
    pub fn from_findings(mut findings: Vec<Finding>) -> Self {
        Finding::sort(&mut findings);
        Self {
            findings,
            fail_on: Action::Warn,
            traffic: None,
            matches: None,
            filter: None,
            notices: Vec::new(),
            baseline: None,
            draft: None,
            unused_exceptions: Vec::new(),
        }
    }

    /// Whether any finding reaches [`fail_on`](Self::fail_on).
    pub fn fails(&self) -> bool {
        self.findings.iter().any(|finding| finding.action >= self.fail_on)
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

    /// Text has colours, so give it an `anstream` stream, which strips them off a terminal.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Text => text::write(self, out),
            Format::Json => write_json(self, out),
            Format::Junit => junit::write(self, out),
            Format::Html => html::write(self, out),
        }
    }
}

impl Format {
    pub fn from_extension(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "txt" => Some(Self::Text),
            "json" => Some(Self::Json),
            "xml" => Some(Self::Junit),
            "html" | "htm" => Some(Self::Html),
            _ => None,
        }
    }
}

/// Writes indented JSON that is safe to print.
pub fn write_json(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}", escape_json(&serde_json::to_string_pretty(value)?))
}
