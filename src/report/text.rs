//! The report for a terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use humantime::format_rfc3339_millis;

use super::{
    Matches, Report,
    outline::{Conclusion, Kind, Section},
    style::*,
};
use crate::{
    guard::Action,
    observe::{Finding, printable},
};

const WIDTH: usize = 100;
const SHOWN_PER_RULE: usize = 20;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    write_around(report, out, |out| {
        report.by_rule().iter().try_for_each(|findings| write_rule(findings, out))
    })
}

/// Writes everything but the findings, and lets `findings` write in their place.
pub fn write_around(
    report: &Report,
    out: &mut dyn Write,
    findings: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    for notice in &report.notices {
        writeln!(out, "{CAUTION}Incomplete:{CAUTION:#} {}", printable(notice))?;
    }
    if !report.notices.is_empty() {
        writeln!(out)?;
    }
    let sections = report.sections();
    let write_sections = |kinds: &[Kind], out: &mut dyn Write| {
        let mut chosen = sections.iter().filter(|section| kinds.contains(&section.kind));
        chosen.try_for_each(|section| write_section(section, out))
    };
    write_sections(&[Kind::Lead], out)?;
    if let Some(matches) = &report.matches {
        write_matches(matches, out)?;
    }
    if let Some(scope) = report.scope() {
        writeln!(out, "{BOLD}{}{BOLD:#}\n", printable(&scope))?;
    }
    write_sections(&[Kind::List, Kind::Busiest, Kind::Amounts], out)?;
    findings(out)?;
    write_sections(&[Kind::Closing], out)?;

    let Conclusion { headline, explanation, is_good } = report.conclusion();
    let otherwise = if is_good { GOOD } else { CAUTION };
    let style = report.findings.first().map_or(otherwise, |worst| colour(worst.action));
    writeln!(out, "{style}{headline}{style:#}\n{explanation}")
}

fn write_section(section: &Section, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{LABEL}{}{LABEL:#}", section.title)?;
    if !section.intro.is_empty() {
        writeln!(out, "  {BOLD}{}{BOLD:#}", section.intro)?;
    }
    let width = section.rows.iter().map(|row| row.figure.chars().count()).max().unwrap_or(0);
    let gap = if width == 0 { "" } else { "  " };
    for row in &section.rows {
        writeln!(out, "  {:>width$}{gap}{}", row.figure, printable(&row.text))?;
    }
    if !section.note.is_empty() {
        let options = textwrap::Options::new(WIDTH)
            .initial_indent("  ")
            .subsequent_indent("  ")
            .word_separator(textwrap::WordSeparator::AsciiSpace)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        let note = textwrap::fill(&printable(&section.note).to_string(), options);
        writeln!(out, "{DIM}{note}{DIM:#}")?;
    }
    writeln!(out)?;
    write_ttl_config(&section.ttl_config, out)
}

/// Writes the findings of one rule, of which there is at least one.
fn write_rule(findings: &[&Finding], out: &mut dyn Write) -> io::Result<()> {
    let first = findings[0];
    let style = colour(first.action);
    let (rule, detail) = (printable(&first.rule), printable(&first.detail));
    writeln!(out, "{style}{}[{rule}]{style:#}{BOLD}: {detail}{BOLD:#}", first.done().tag)?;

    let shown = &findings[..findings.len().min(SHOWN_PER_RULE)];
    let width = shown.iter().map(|finding| grouped(finding.count).len()).max().unwrap_or(0);
    for finding in shown {
        let (count, subject) = (grouped(finding.count), finding.subject());
        let subject = printable(&subject);
        writeln!(out, "  {count:>width$} × {BOLD}{subject}{BOLD:#}  by {}", finding.origin())?;
        if (finding.done().tag, &finding.detail) != (first.done().tag, &first.detail) {
            let (verdict, detail) = (finding.done().tag, printable(&finding.detail));
            writeln!(out, "  {:width$}   {DIM}{verdict}: {detail}{DIM:#}", "")?;
        }
    }
    if findings.len() > shown.len() {
        writeln!(out, "  {DIM}and {} more, which JSON lists{DIM:#}", findings.len() - shown.len())?;
    }
    for (label, text) in [("harm", &first.harm), (" fix", &first.fix)] {
        if !text.is_empty() {
            let text = textwrap::fill(&printable(text).to_string(), WIDTH - 8);
            writeln!(out, "  {LABEL}{label}:{LABEL:#} {}", text.replace('\n', "\n        "))?;
        }
    }
    let which = if findings.len() > 1 { "the first" } else { "it" };
    for (purpose, block) in [
        (format!("To slow {which} down"), first.limit()),
        (format!("To allow {which} instead"), first.allow()),
    ] {
        let Some(block) = block else { continue };
        let lines: Vec<_> = block.lines().map(|line| printable(line).to_string()).collect();
        writeln!(out, "  {DIM}{purpose}:\n    {}{DIM:#}", lines.join("\n    "))?;
    }
    writeln!(out)
}

fn write_matches(matches: &Matches, out: &mut dyn Write) -> io::Result<()> {
    for listed in &matches.listed {
        write!(out, "{DIM}{}{DIM:#}  {BOLD}", format_rfc3339_millis(listed.time))?;
        write!(out, "{}", printable(&listed.command))?;
        listed.keys.iter().chain(&listed.args).try_for_each(|key| write!(out, " {key}"))?;
        write!(out, "{BOLD:#}")?;
        if listed.more_keys > 0 {
            write!(out, " and {}", counted(listed.more_keys as u64, "other key"))?;
        }
        if let Some(db) = listed.db {
            write!(out, "  db {db}")?;
        }
        if let Some(outcome) = &listed.outcome {
            let style = if outcome == "ok" { GOOD } else { CAUTION };
            write!(out, "  {style}{}{style:#}", printable(outcome))?;
        }
        if let Some(exception) = &listed.exception {
            write!(out, "  {CAUTION}excepted from {}{CAUTION:#}", printable(exception))?;
        }
        writeln!(out, "  by {}  {DIM}{}{DIM:#}", listed.sender, printable(&listed.source))?;
    }
    write!(out, "{BOLD}{}{BOLD:#}", counted(matches.total, "matching command"))?;
    if matches.total > matches.listed.len() as u64 {
        let shown = grouped(matches.listed.len() as u64);
        write!(out, "; the latest {shown} are shown, writes before reads (see --limit)")?;
    }
    if let Some(deleted) = matches.deleted {
        write!(out, ". {deleted}")?;
    }
    writeln!(out, ".\n")
}

fn colour(action: Action) -> Style {
    match action {
        Action::Block => BAD,
        Action::Rewrite => AnsiColor::Magenta.on_default().bold(),
        Action::Delay | Action::Warn | Action::Drill | Action::Off => CAUTION,
    }
}
