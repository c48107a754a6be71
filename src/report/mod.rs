//! Findings and traffic for people and for CI, from a live proxy or from its logs.

mod baseline;
mod coverage;
mod digest;
mod draft;
mod expiry;
mod filter;
mod html;
mod input;
mod junit;
mod listing;
mod monitor;
pub mod page;
pub mod scan;
mod sections;
pub mod style;
pub mod suggest;
pub mod table;
pub mod text;
mod traffic;
mod verify;

pub use baseline::Baseline;
pub use digest::Digest;
pub use filter::{CommandFilter, Filter, Pattern};
pub use input::{Damage, LogReader, Place, sort_oldest_first};
pub use sections::{
    Comparison, Count, Deleted, Distinct, Draft, Match, Matches, Period, PolicyChange, Server,
    Totals,
};
pub use verify::{Verification, Verifier};

use std::{
    io::{self, Write},
    path::Path,
};

use serde::Serialize;

#[cfg(test)]
use crate::observe::Sender;
use crate::{
    guard::Action,
    observe::{Finding, printable::escape_json},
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
    pub baseline: Option<Comparison>,
    /// Present if audit records were judged under another policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<Draft>,
    /// The `[[allow]]` entries that matched nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unused_exceptions: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Junit,
    Html,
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
