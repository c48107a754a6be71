//! The report for a terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use humantime::{format_rfc3339_millis, format_rfc3339_seconds};

use super::{BaselineComparison, Draft, Matches, Report, Totals, style::*};
use crate::{
    guard::Action,
    observe::{Finding, printable},
};

const WIDTH: usize = 100;
const SHOWN_PER_RULE: usize = 20;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for notice in &report.notices {
        writeln!(out, "{CAUTION}Incomplete:{CAUTION:#} {}", printable(notice))?;
    }
    if !report.notices.is_empty() {
        writeln!(out)?;
    }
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
    if let Some(draft) = &report.draft {
        write_draft(draft, out)?;
    }
    write_list("Exceptions that matched nothing", &report.unused_exceptions, out)?;
    match &report.baseline {
        Some(comparison) => write_comparison(comparison, &report.findings, out),
        None => write_summary(&report.findings, rules.len(), out),
    }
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
    if let Some(block) = first.allow() {
        let lines: Vec<_> = block.lines().map(|line| printable(line).to_string()).collect();
        let which = if findings.len() > 1 { "the first" } else { "it" };
        writeln!(out, "  {DIM}To allow {which} instead:\n    {}{DIM:#}", lines.join("\n    "))?;
    }
    writeln!(out)
}

fn write_comparison(
    comparison: &BaselineComparison,
    new: &[Finding],
    out: &mut dyn Write,
) -> io::Result<()> {
    let describe = |finding: &Finding| {
        format!("{}: {}  by {}", finding.rule, finding.subject(), finding.sender)
    };
    let fixed: Vec<_> = comparison.fixed.iter().take(SHOWN_PER_RULE).map(describe).collect();
    write_list("In the baseline, and not seen again", &fixed, out)?;
    let style = new.first().map_or(GOOD, |worst| colour(worst.action));
    writeln!(out, "{style}{}{style:#}.", comparison.summary)
}

fn write_draft(draft: &Draft, out: &mut dyn Write) -> io::Result<()> {
    let title =
        format!("The configuration would treat {} differently", counted(draft.changed, "command"));
    match draft.changed {
        0 => writeln!(
            out,
            "{GOOD}The configuration would change nothing that this log can show.{GOOD:#}\n"
        )?,
        _ => write_counts(&title, &draft.changes, grouped, out)?,
    }
    let limits = format!(
        "A log holds no values, options, scripts or replies. So it cannot show what a script calls, or any \
         case of these rules that was not a finding at the time: {}.",
        draft.not_judged.join(", ")
    );
    writeln!(
        out,
        "{}\n",
        textwrap::fill(
            &limits,
            textwrap::Options::new(WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation)
        )
    )
}

fn write_list(title: &str, rows: &[String], out: &mut dyn Write) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "{LABEL}{title}{LABEL:#}")?;
    rows.iter().try_for_each(|row| writeln!(out, "  {}", printable(row)))?;
    writeln!(out)
}

fn write_summary(findings: &[Finding], rules: usize, out: &mut dyn Write) -> io::Result<()> {
    let Some(worst) = findings.first() else { return writeln!(out, "{GOOD}No findings.{GOOD:#}") };
    let by_action = [Action::Block, Action::Rewrite, Action::Delay, Action::Warn]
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
    if let Some(period) = traffic.period {
        write!(out, " {period}")?;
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
    let servers = traffic.servers.iter().take(SHOWN_PER_RULE).map(|server| {
        let endpoint = server.endpoint.iter().map(|name| format!(" ({name})")).collect::<String>();
        format!("{} → {}{endpoint}", server.instance, server.upstream)
    });
    write_list("Proxies and servers", &servers.collect::<Vec<_>>(), out)?;
    let changes = traffic.policy_changes.iter().map(|change| {
        format!(
            "{}  {}  {change}",
            format_rfc3339_seconds(change.time),
            change.instance.as_deref().unwrap_or_default()
        )
    });
    write_list("Policy changes", &changes.collect::<Vec<_>>(), out)?;
    for (title, counts, show) in [
        ("Exceptions used", &traffic.exceptions_used, grouped as fn(u64) -> String),
        ("Busiest commands", &traffic.busiest_commands, grouped),
        ("Busiest endpoints", &traffic.busiest_endpoints, grouped),
        ("Busiest clients", &traffic.busiest_clients, grouped),
        ("Clients by bytes written", &traffic.clients_by_bytes_written, size),
        ("Clients by bytes read", &traffic.clients_by_bytes_read, size),
        ("Busiest key shapes", &traffic.busiest_shapes, grouped),
        ("Key shapes by bytes written", &traffic.shapes_by_bytes_written, size),
        ("Key shapes by bytes read", &traffic.shapes_by_bytes_read, size),
        ("Written without expiry", &traffic.without_expiry, grouped),
    ] {
        write_counts(title, counts, show, out)?;
    }
    write_ttl_config(&traffic.ttl_config, out)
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
