//! What a report says around its findings. Every format takes its headline and its lists from here,
//! and decides only how they look.

use humantime::format_rfc3339_seconds;
use serde::Serialize;

use super::{
    Draft, NamedCount, Report, Totals,
    page::format::{bytes, cut, latency, percent},
    style::{counted, grouped},
};
use crate::observe::Finding;

/// How many rows a list has at most, where JSON has them all.
const ROWS: usize = 100;

#[derive(Debug, Serialize)]
pub struct Conclusion {
    pub headline: String,
    pub explanation: String,
    /// There was traffic to judge, and nothing in it needs attention.
    #[serde(skip)]
    pub is_good: bool,
}

/// A list under a title. Its texts are not yet escaped.
pub struct Section {
    pub id: &'static str,
    pub title: &'static str,
    pub kind: Kind,
    /// A sentence before the rows.
    pub intro: String,
    pub rows: Vec<Row>,
    /// Says that the list is cut, or what it cannot show.
    pub note: String,
    /// `[[ttl]]` blocks to paste.
    pub ttl_config: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It goes before everything else.
    Lead,
    List,
    /// A ranking by the number of commands.
    Busiest,
    /// A ranking by another amount.
    Amounts,
    /// It goes after the findings.
    Closing,
}

pub struct Row {
    pub text: String,
    /// Empty in a list without counts.
    pub figure: String,
    pub count: u64,
}

impl Report {
    pub fn conclusion(&self) -> Conclusion {
        let mut conclusion = self.conclusion_from_findings();
        if let Some(comparison) = &self.baseline {
            if conclusion.is_good || !self.findings.is_empty() {
                conclusion.explanation.clear();
            }
            let explanation = format!("{} {}.", conclusion.explanation, comparison.summary);
            conclusion.explanation = explanation.trim_start().into();
        }
        if let Some(draft) = self.draft.as_ref().filter(|draft| draft.changed > 0) {
            let (verb, count) = match draft.blocked {
                0 => ("change", draft.changed),
                blocked => ("block", blocked),
            };
            let commands = counted(count, "command");
            conclusion.headline = format!("The configuration would {verb} {commands}");
            conclusion.is_good = false;
        }
        conclusion
    }

    /// What was run or read, such as `12 commands from ... to ..., 2 connections`.
    pub fn scope(&self) -> Option<String> {
        let traffic = self.traffic.as_ref().filter(|_| !self.is_search())?;
        let mut scope = String::new();
        if let Some(run) = &self.run {
            scope += &format!("`{}` ended with exit code {}. ", run.command, run.exit_code);
        }
        scope += &counted(traffic.commands, "command");
        scope.extend(traffic.period.map(|period| format!(" {period}")));
        let Totals { connections, errors, failed_logins, .. } = *traffic;
        for (count, noun) in
            [(connections, "connection"), (errors, "error"), (failed_logins, "failed login")]
        {
            scope.extend((count > 0).then(|| format!(", {}", counted(count, noun))));
        }
        Some(scope)
    }

    /// The lists that have something to say, in order.
    pub fn sections(&self) -> Vec<Section> {
        let mut sections = Vec::from_iter(self.draft.as_ref().map(draft));
        if let Some(traffic) = &self.traffic {
            sections.extend(setting(traffic).into_iter().filter(|_| !self.is_search()));
            let used = &traffic.exceptions_used;
            sections.push(Section::counts("exceptions", "Exceptions used", used, grouped));
            sections.extend(rankings(traffic));
        }
        let unused = self.unused_exceptions.iter().cloned();
        let mut closing =
            vec![Section::list("unused-exceptions", "Exceptions that matched nothing", unused)];
        if let Some(comparison) = &self.baseline {
            let [fixed, unchecked] =
                [&comparison.fixed, &comparison.unchecked].map(|list| list.iter().map(describe));
            closing.push(Section::list("fixed", "Fixed since the baseline", fixed));
            closing.push(Section::list("unchecked", "In the baseline, and not checked", unchecked));
        }
        sections.extend(closing.into_iter().map(|list| Section { kind: Kind::Closing, ..list }));
        sections.retain(|section| !section.rows.is_empty() || section.kind == Kind::Lead);
        sections
    }

    fn conclusion_from_findings(&self) -> Conclusion {
        let good = |headline: &str, explanation: &str| Conclusion {
            headline: headline.into(),
            explanation: explanation.into(),
            is_good: true,
        };
        let bad = |headline: &str, why: &str| Conclusion { is_good: false, ..good(headline, why) };
        if !self.findings.is_empty() {
            let rules = self.by_rule().len() as u64;
            bad(&format!("{} to fix", counted(rules, "problem")), &tally(&self.findings, rules))
        } else if self.saw_no_client() {
            let advice = "This run proves nothing. Have the command read REDIS_URL, or REDIS_HOST \
                          and REDIS_PORT.";
            bad("No client connected", advice)
        } else if self.command_failed() {
            bad("The command failed", "It may have stopped early, so this run proves little.")
        } else if !self.saw_traffic() && self.filter.is_some() {
            bad("Nothing matches", "No command or finding passes the filter.")
        } else if !self.saw_traffic() && self.notices.is_empty() {
            bad("No traffic", "With no commands to judge, this proves nothing.")
        } else if self.baseline.is_some() {
            good("No new findings", "")
        } else if self.filter.is_some() || !self.notices.is_empty() {
            good("No findings", "No rule acted in the part of the traffic that this report covers.")
        } else {
            good("All clear", "No findings.")
        }
    }

    /// A search lists its commands, and has no rankings.
    fn is_search(&self) -> bool {
        self.matches.is_some() && self.traffic.iter().all(|it| it.busiest_commands.is_empty())
    }
}

impl Section {
    fn new(
        id: &'static str,
        title: &'static str,
        rows: impl ExactSizeIterator<Item = Row>,
    ) -> Self {
        let note = cut(ROWS, rows.len());
        let rows = rows.take(ROWS).collect();
        let (intro, ttl_config) = Default::default();
        Self { id, title, kind: Kind::List, intro, rows, note, ttl_config }
    }

    fn list(
        id: &'static str,
        title: &'static str,
        texts: impl ExactSizeIterator<Item = String>,
    ) -> Self {
        Self::new(id, title, texts.map(|text| Row { text, figure: String::new(), count: 0 }))
    }

    fn counts(
        id: &'static str,
        title: &'static str,
        rows: &[NamedCount],
        show: impl Fn(u64) -> String,
    ) -> Self {
        let row = |&NamedCount { ref name, count }| Row {
            text: name.clone(),
            figure: show(count),
            count,
        };
        Self::new(id, title, rows.iter().map(row))
    }

    /// For a list that was cut before it reached the report.
    fn cut_from(self, all: u64) -> Self {
        Self { note: cut(self.rows.len(), all as usize), ..self }
    }
}

fn draft(draft: &Draft) -> Section {
    let section = Section::counts("draft", "Under the configuration", &draft.changes, grouped);
    let intro = match draft.changed {
        0 => "The configuration would change nothing that this log can show.".into(),
        count => {
            format!("The configuration would treat {} differently.", counted(count, "command"))
        }
    };
    let limits = format!(
        "A log holds no values, options, scripts or replies. So it cannot show what a script \
         calls, or any case of these rules that was not a finding at the time: {}.",
        draft.not_judged.join(", ")
    );
    let note = format!("{} {limits}", section.note).trim_start().into();
    Section { kind: Kind::Lead, intro, note, ..section }
}

/// Where the traffic went, and under which policies.
fn setting(traffic: &Totals) -> [Section; 2] {
    let servers = traffic.servers.iter().map(|server| {
        let endpoint = server.endpoint.iter().map(|name| format!(" ({name})")).collect::<String>();
        format!("{} → {}{endpoint}", server.instance, server.upstream)
    });
    let changes = traffic.policy_changes.iter().map(|change| {
        let instance = change.instance.as_deref().unwrap_or_default();
        format!("{}  {instance}  {change}", format_rfc3339_seconds(change.time))
    });
    let changes = Section::list("policy-changes", "Policy changes", changes);
    let mut changes = changes.cut_from(traffic.distinct.policy_changes);
    changes.note = changes.note.replace("first", "latest");
    [Section::list("servers", "Proxies and servers", servers), changes]
}

fn rankings(traffic: &Totals) -> Vec<Section> {
    let busiest = |id, title, rows, all| Section {
        kind: Kind::Busiest,
        ..Section::counts(id, title, rows, grouped).cut_from(all)
    };
    let by_bytes = |id, title, rows, all| Section {
        kind: Kind::Amounts,
        ..Section::counts(id, title, rows, bytes).cut_from(all)
    };
    let time = |micros: u64| {
        let share = percent(micros as f64 / traffic.server_micros.max(micros) as f64);
        format!("{} {share:>4}", latency(micros as f64 / 1e6))
    };
    let by_time = |id, title, rows, all| Section {
        kind: Kind::Amounts,
        ..Section::counts(id, title, rows, time).cut_from(all)
    };
    let (it, all) = (traffic, &traffic.distinct);
    let untimed =
        Section::counts("without-expiry", "Written without expiry", &it.without_expiry, grouped);
    vec![
        busiest("commands", "Busiest commands", &it.busiest_commands, all.commands),
        busiest("endpoints", "Busiest endpoints", &it.busiest_endpoints, all.endpoints),
        busiest("services", "Busiest services", &it.busiest_services, all.services),
        busiest("clients", "Busiest clients", &it.busiest_clients, all.clients),
        busiest("shapes", "Busiest key shapes", &it.busiest_shapes, all.shapes),
        by_time(
            "time-by",
            "Clients by server time, roughly",
            &it.clients_by_server_micros,
            all.timed_clients,
        ),
        by_time(
            "time-for",
            "Commands by server time, roughly",
            &it.commands_by_server_micros,
            all.timed_commands,
        ),
        by_bytes(
            "written-by",
            "Clients by bytes written",
            &it.clients_by_bytes_written,
            all.writers,
        ),
        by_bytes(
            "written-to",
            "Key shapes by bytes written",
            &it.shapes_by_bytes_written,
            all.shapes_written,
        ),
        by_bytes("read-by", "Clients by bytes read", &it.clients_by_bytes_read, all.readers),
        by_bytes(
            "read-from",
            "Key shapes by bytes read",
            &it.shapes_by_bytes_read,
            all.shapes_read,
        ),
        Section {
            ttl_config: it.ttl_config.clone(),
            ..untimed.cut_from(all.shapes_without_expiry)
        },
    ]
}

/// `3 findings from 2 rules: 1 block, 2 warn.` The findings are sorted by action.
fn tally(findings: &[Finding], rules: u64) -> String {
    let by_action = findings.chunk_by(|a, b| a.action == b.action);
    let parts: Vec<_> =
        by_action.map(|same| format!("{} {}", same.len(), same[0].action)).collect();
    let (findings, rules) = (counted(findings.len() as u64, "finding"), counted(rules, "rule"));
    format!("{findings} from {rules}: {}.", parts.join(", "))
}

fn describe(finding: &Finding) -> String {
    format!("{}: {}  by {}", finding.rule, finding.subject(), finding.sender)
}
