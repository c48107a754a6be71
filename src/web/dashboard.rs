//! The dashboard. It is rendered here, and the page's script fetches it again to keep it current.

use std::time::SystemTime;

use askama::Template;

use super::{
    api::{EndpointView, PolicyView, RuleView, Snapshot, StatusView, TtlView},
    chart::Chart,
    filter::{FindingFilter, Form},
    rankings,
    shapes::ShapeCard,
};
use crate::{
    guard::Action,
    report::page::{self, BarList, FindingList, ListStyle, Summary, format},
};

pub const SCRIPT: &str = include_str!("../../templates/live.js");

#[derive(Template)]
#[template(path = "dashboard.html")]
pub struct Dashboard<'a> {
    now: SystemTime,
    status: &'a StatusView,
    policy: &'a PolicyView,
    summary: Summary,
    /// Absent while there is nothing to filter.
    form: Option<Form<'a>>,
    findings: FindingList<'a>,
    shapes: ShapeCard<'a>,
    charts: [Chart; 2],
    by_commands: [BarList; 3],
    by_bytes: [BarList; 4],
}

impl<'a> Dashboard<'a> {
    pub fn new(snapshot: &'a Snapshot, filter: &'a FindingFilter, now: SystemTime) -> Self {
        let Snapshot { status, findings, traffic, policy } = snapshot;
        // The page is sent every two seconds, so it holds all findings of only one rule at a time.
        let (open_rows, rows) = match (filter.is_empty(), filter.rule.is_empty()) {
            (true, _) => (3, 25),
            (false, true) => (100, 100),
            (false, false) => (usize::MAX, usize::MAX),
        };
        let passing = findings.iter().filter(|finding| filter.passes(finding));
        Self {
            now,
            status,
            policy,
            summary: summary(snapshot),
            form: (!findings.is_empty() || !filter.is_empty()).then(|| filter.form(findings)),
            findings: FindingList::new(
                "findings",
                passing,
                ListStyle { now: Some(now), open_rows, rows },
            ),
            shapes: ShapeCard::new(traffic),
            charts: [Chart::throughput(&traffic.history), Chart::latency(&traffic.history)],
            by_commands: rankings::by_commands(traffic),
            by_bytes: rankings::by_bytes(traffic),
        }
    }

    fn title(&self) -> String {
        let problems = problems(self.status).into_iter().map(|(_, problem)| problem);
        problems.chain([self.summary.headline.clone()]).collect::<Vec<_>>().join(" · ")
    }

    /// The class and the text of the badge that gives the mode.
    fn mode(&self) -> (&'static str, String) {
        let PolicyView { mode, services, .. } = self.policy;
        let others = services.iter().filter(|service| service.mode != *mode).count() as u64;
        let services = format::plural(others, "service");
        match (*mode == "enforce", others) {
            (true, 0) => ("off", "Enforcing".into()),
            (true, _) => ("off", format!("Enforcing, but observing {services}")),
            (false, 0) => ("warn", "Observing only".into()),
            (false, _) => ("warn", format!("Observing, but enforcing {services}")),
        }
    }

    fn redis_cli(&self) -> String {
        let listen = &self.status.listen;
        match (listen.strip_prefix("unix://"), listen.rsplit_once(':')) {
            (Some(path), _) => format!("redis-cli -s {path}"),
            (_, Some(("127.0.0.1" | "0.0.0.0" | "[::]", port))) => format!("redis-cli -p {port}"),
            _ => format!("redis-cli -u redis://{listen}"),
        }
    }

    fn rules_by_action(&self) -> Vec<(Action, Vec<&RuleView>)> {
        let rules = |action| self.policy.rules.iter().filter(move |rule| rule.action == action);
        [Action::Block, Action::Rewrite, Action::Warn, Action::Off]
            .into_iter()
            .map(|action| (action, rules(action).collect::<Vec<_>>()))
            .filter(|(_, rules)| !rules.is_empty())
            .collect()
    }
}

impl TtlView {
    fn describe(&self) -> String {
        let mut text = self.ttl_seconds.map_or("never expires".into(), format::duration);
        if self.jitter_seconds > 0.0 {
            text += &format!(", plus up to {}", format::duration(self.jitter_seconds));
        }
        text.extend(self.db.map(|db| format!(", in db {db}")));
        text.extend(self.endpoint.as_ref().map(|endpoint| format!(", on {endpoint}")));
        text
    }
}

fn summary(Snapshot { status, findings, traffic, policy }: &Snapshot) -> Summary {
    let mut summary = Summary::new(findings, Some(status.commands), policy.mode == "enforce");
    summary.tiles.push(("plain", "Connections", format::count(status.connections)));
    let without_expiry = traffic.shapes_without_expiry as u64;
    if without_expiry > 0 {
        let shapes = format::plural(without_expiry, "key shape");
        summary.explanation += &format!(" Writes without expiry go to {shapes}.");
    }
    if summary.saw_nothing {
        summary.headline = "Waiting for traffic".into();
    } else if findings.is_empty()
        && (without_expiry > 0 || traffic.shapes_unchecked > 0 || !problems(status).is_empty())
    {
        summary.headline = "No findings".into();
    }
    summary
}

/// What is wrong with the proxy itself, each with its class, for the header and the title.
fn problems(status: &StatusView) -> Vec<(&'static str, String)> {
    let down = |endpoint: &EndpointView| match &endpoint.name {
        Some(name) => ("block", format!("Redis is down on {name}")),
        None => ("block", "Redis is down".into()),
    };
    let others = [
        (status.rejected_config.is_some(), "warn", "Config rejected"),
        (status.audit_lost > 0, "block", "Audit records lost"),
        (status.draining, "warn", "Shutting down"),
    ];
    let others = others.into_iter().filter(|it| it.0).map(|(_, class, text)| (class, text.into()));
    status.endpoints.iter().filter(|it| !it.upstream_up).map(down).chain(others).collect()
}
