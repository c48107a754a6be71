//! The report for a terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use humantime::{format_rfc3339_millis, format_rfc3339_seconds};

use super::{Matches, Period, Report, Totals, style::*};
use crate::{
    guard::Action,
    observe::{Finding, printable},
};

const WIDTH: usize = 100;
const SHOWN_PER_RULE: usize = 20;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    if let Some(matches) = &report.matches {
        write_matches(matches, out)?;
    }
    if let Some(traffic) = &report.traffic
        && (report.matches.is_none() || !traffic.busiest_commands.is_empty())
    {
        write_traffic(traffic, out)?;
    }
    let rules = report.by_rule();
    for findings in &rules {
        write_rule(findings, out)?;
    }
    if let Some(traffic) = &report.traffic {
        write_caveats(traffic, out)?;
    }
    write_summary(&report.findings, rules.len(), out)
}

/// Writes the findings of one rule, of which there is at least one.
pub fn write_rule(findings: &[&Finding], out: &mut dyn Write) -> io::Result<()> {
    let first = findings[0];
    let style = colour(first.action);
    let (rule, detail) = (printable(&first.rule), printable(&first.detail));
    writeln!(out, "{style}{}[{rule}]{style:#}{BOLD}: {detail}{BOLD:#}", first.done().tag)?;

    let shown = &findings[..findings.len().min(SHOWN_PER_RULE)];
    let width = shown.iter().map(|finding| grouped(finding.count).len()).max().unwrap_or(0);
    for finding in shown {
        let (count, subject) = (grouped(finding.count), finding.subject());
        let subject = printable(&subject);
        writeln!(out, "  {count:>width$} × {BOLD}{subject}{BOLD:#}  by {}", finding.sender)?;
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
    writeln!(out)
}

fn write_summary(findings: &[Finding], rules: usize, out: &mut dyn Write) -> io::Result<()> {
    let Some(worst) = findings.first() else { return writeln!(out, "{GOOD}No findings.{GOOD:#}") };
    let by_action = [Action::Block, Action::Rewrite, Action::Warn]
        .map(|action| (action, findings.iter().filter(|finding| finding.action == action).count()));
    let parts: Vec<_> = by_action
        .iter()
        .filter(|(_, count)| *count > 0)
        .map(|(action, count)| format!("{count} {action}"))
        .collect();
    let style = colour(worst.action);
    let (findings, rules) =
        (counted(findings.len() as u64, "finding"), counted(rules as u64, "rule"));
    writeln!(out, "{style}{findings}{style:#} from {rules}: {}.", parts.join(", "))
}

fn write_traffic(traffic: &Totals, out: &mut dyn Write) -> io::Result<()> {
    write!(out, "{BOLD}{}{BOLD:#}", counted(traffic.commands, "command"))?;
    if let Some(Period { first, last }) = traffic.period {
        write!(out, " from {} to {}", format_rfc3339_seconds(first), format_rfc3339_seconds(last))?;
    }
    let Totals { connections, errors, failed_logins, .. } = *traffic;
    for (count, noun) in
        [(connections, "connection"), (errors, "error"), (failed_logins, "failed login")]
    {
        if count > 0 {
            write!(out, ", {}", counted(count, noun))?;
        }
    }
    writeln!(out, "\n")?;
    write_counts("Busiest commands", &traffic.busiest_commands, grouped, out)?;
    write_counts("Busiest clients", &traffic.busiest_clients, grouped, out)?;
    write_counts("Busiest key shapes", &traffic.busiest_shapes, grouped, out)?;
    write_counts("Written without expiry", &traffic.without_expiry, grouped, out)?;
    write_ttl_config(&traffic.ttl_config, out)
}

fn write_matches(matches: &Matches, out: &mut dyn Write) -> io::Result<()> {
    for listed in &matches.listed {
        write!(out, "{DIM}{}{DIM:#}  {BOLD}", format_rfc3339_millis(listed.time))?;
        write!(out, "{}", printable(&listed.command))?;
        listed.keys.iter().try_for_each(|key| write!(out, " {key}"))?;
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
        writeln!(out, "  by {}  {DIM}{}{DIM:#}", listed.sender, printable(&listed.source))?;
    }
    write!(out, "{BOLD}{}{BOLD:#}", counted(matches.total, "matching command"))?;
    if matches.total > matches.listed.len() as u64 {
        let shown = grouped(matches.listed.len() as u64);
        write!(out, "; the latest {shown} are shown, writes before reads (see --limit)")?;
    }
    writeln!(out, ".\n")
}

fn write_caveats(traffic: &Totals, out: &mut dyn Write) -> io::Result<()> {
    for (count, noun, fate) in [
        (traffic.lost_records, "record", "lost while the log could not be written"),
        (traffic.damaged_lines, "damaged line", "skipped"),
        (traffic.unknown_records, "record", "of an unknown event skipped"),
    ] {
        if count > 0 {
            writeln!(out, "{CAUTION}Incomplete:{CAUTION:#} {} {fate}.", counted(count, noun))?;
        }
    }
    Ok(())
}

fn colour(action: Action) -> Style {
    match action {
        Action::Block => BAD,
        Action::Rewrite => AnsiColor::Magenta.on_default().bold(),
        Action::Warn | Action::Off => CAUTION,
    }
}
