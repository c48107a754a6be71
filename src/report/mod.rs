//! Findings and traffic for people and for CI, from a live proxy or from its logs.

mod baseline;
mod completeness;
mod counts;
mod described;
mod digest;
mod draft;
mod expiry;
mod filter;
mod findings;
mod html;
mod input;
mod junit;
mod listing;
mod memo;
mod monitor;
mod outline;
pub mod page;
pub mod scan;
mod sections;
mod server_time;
mod shapes;
pub mod style;
mod suggest;
mod text;
mod traffic;
mod verify;

pub use baseline::Baseline;
pub use counts::NamedCount;
pub use digest::Digest;
pub use filter::Filter;
pub use input::{DamagedLine, LogReader, sort_oldest_first};
pub use sections::{
    BaselineComparison, DeletedKeys, Draft, FailOn, Match, Matches, Period, PolicyChange,
    ProxiedServer, Report, Run, Totals,
};
#[cfg(test)]
pub use verify::Verification;
pub use verify::Verifier;

use std::{
    io::{self, Write},
    path::Path,
};

use serde::Serialize;

use crate::observe::printable::escape_json;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ReportFormat {
    Text,
    Json,
    Junit,
    Html,
}

#[derive(Serialize)]
struct JsonReport<'a> {
    #[serde(flatten)]
    conclusion: outline::Conclusion,
    #[serde(flatten)]
    report: &'a Report,
}

impl Report {
    /// Text has colours, so give it an `anstream` stream, which removes them where there is no
    /// terminal.
    pub fn write(&self, format: ReportFormat, out: &mut dyn Write) -> io::Result<()> {
        match format {
            ReportFormat::Text => text::write(self, out),
            ReportFormat::Json => {
                write_json(&JsonReport { conclusion: self.conclusion(), report: self }, out)
            }
            ReportFormat::Junit => junit::write(self, out),
            ReportFormat::Html => html::write(self, out),
        }
    }
}

impl ReportFormat {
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
