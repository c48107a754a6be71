//! The colours, numbers and lists that every text report uses.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::counts::NamedCount;
use crate::observe::{printable, wording};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const LABEL: Style = AnsiColor::Cyan.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Writes a titled list, with each number as `show` gives it. An empty list is left out.
pub fn write_counts(
    title: &str,
    counts: &[NamedCount],
    show: fn(u64) -> String,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some(width) = counts.iter().map(|row| show(row.count).len()).max() else { return Ok(()) };
    writeln!(out, "{LABEL}{title}{LABEL:#}")?;
    for NamedCount { name, count } in counts {
        writeln!(out, "  {:>width$}  {}", show(*count), printable(name))?;
    }
    writeln!(out)
}

/// Writes suggested `[[ttl]]` blocks under their heading, if there are any.
pub fn write_ttl_config(config: &str, out: &mut dyn Write) -> io::Result<()> {
    if config.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "{LABEL}Where those keys are a cache, paste this into the configuration{LABEL:#}"
    )?;
    writeln!(out, "{}", textwrap::indent(config, "  "))
}

/// `1 key`, `12,000 keys`.
pub fn counted(count: u64, noun: &str) -> String {
    wording::counted(count, noun, grouped)
}

/// `12,000`.
pub fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `1.50 MiB`.
pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// A key as `redis-cli` reads it, in quotes if it needs them. A long one is cut.
pub fn quoted(key: &[u8]) -> String {
    const SHOWN_KEY_BYTES: usize = 512;
    let shown = key[..key.len().min(SHOWN_KEY_BYTES)].escape_ascii().to_string();
    let is_bare = !key.is_empty() && !shown.contains([' ', '\\']);
    let rest = if key.len() > SHOWN_KEY_BYTES { "..." } else { "" };
    if is_bare { shown + rest } else { format!("\"{shown}\"{rest}") }
}
