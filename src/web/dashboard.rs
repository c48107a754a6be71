//! The dashboard. It is rendered here, and the page's script fetches it again to keep it current.

use std::{sync::LazyLock, time::SystemTime};

use askama::Template;
use foldhash::{HashMap, HashSet};

use super::{
    api::{PolicyView, RuleView, Snapshot, StatusView, TtlView},
    chart::Chart,
    filter::{Form, Selection},
    modes,
    notices::{Notice, notices},
    rankings,
    shapes::ShapeCard,
    sources::Sources,
};
use crate::{
    audit::unix_millis,
    guard::{Action, Policy},
    observe::{Finding, FindingKey},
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
    notices: Vec<Notice>,
    /// Absent while there is nothing to filter.
    form: Option<Form<'a>>,
    findings: FindingList<'a>,
    shapes: ShapeCard<'a>,
    charts: [Chart; 2],
    by_server_time: [BarList; 2],
    by_commands: [BarList; 3],
    by_bytes: [BarList; 4],
}

impl<'a> Dashboard<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        selection: &'a Selection,
        sources: &Sources,
        now: SystemTime,
    ) -> Self {
        let (Snapshot { status, findings, traffic, policy }, filter) = (snapshot, selection.filter);
        // The page is sent every two seconds, so it holds all findings of only one rule at a time.
        let (open_rows, rows) = match (filter.is_empty(), filter.rule.is_empty()) {
            (true, _) => (3, 25),
            (false, true) => (100, 100),
            (false, false) => (usize::MAX, usize::MAX),
        };
        let style = ListStyle { now: Some(now), open_rows, rows };
        let covered = covered(findings, &sources.endpoints[0].policy.load(), now);
        let notices = notices(status);
        Self {
            now,
            status,
            policy,
            summary: summary(snapshot, covered.len(), &notices),
            notices,
            form: (!findings.is_empty() || !filter.is_empty())
                .then(|| selection.form(findings, &sources.telemetry.findings)),
            findings: FindingList::new("findings", &selection.findings, style)
                .with_covered(covered),
            shapes: ShapeCard::new(traffic),
            charts: [Chart::throughput(&traffic.history), Chart::latency(&traffic.history)],
            by_server_time: rankings::by_server_time(&traffic.server_time),
            by_commands: rankings::by_commands(traffic),
            by_bytes: rankings::by_bytes(traffic),
        }
    }

    fn title(&self) -> String {
        let badges = self.notices.iter().map(|notice| &*notice.badge);
        badges.chain([&*self.summary.headline]).collect::<Vec<_>>().join(" · ")
    }

    /// Differs in each process, so that an open page notices a restart.
    fn process(&self) -> u64 {
        static PROCESS: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
        *PROCESS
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
        [Action::Block, Action::Rewrite, Action::Delay, Action::Warn, Action::Drill, Action::Off]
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

fn summary(snapshot: &Snapshot, covered: usize, notices: &[Notice]) -> Summary {
    let Snapshot { status, findings, traffic, policy } = snapshot;
    let others = status.fleet.as_ref().map(|fleet| fleet.load_of_others()).unwrap_or_default();
    let (commands, connections) =
        (status.commands.saturating_add(others.0), status.connections.saturating_add(others.1));
    let mut summary = Summary::new(findings, Some(commands), policy.mode == "enforce");
    summary.tiles.push(("plain", "Connections", format::count(connections)));
    let remarks = [
        (covered, "Exceptions now cover ", "finding", "."),
        (traffic.shapes_without_expiry, "Writes without expiry go to ", "key shape", "."),
        (traffic.shapes_unchecked, "The expiry of ", "key shape", " has not been checked."),
    ];
    for (count, before, noun, after) in remarks.into_iter().filter(|remark| remark.0 > 0) {
        summary.explanation += &format!(" {before}{}{after}", format::plural(count as u64, noun));
    }
    let has_doubts = remarks.iter().any(|remark| remark.0 > 0) || !notices.is_empty();
    if summary.saw_nothing {
        summary.headline = "Waiting for traffic".into();
    } else if findings.is_empty() && has_doubts {
        summary.headline = "No findings".into();
    }
    summary
}

/// The findings that an exception in force would now prevent.
fn covered(findings: &[Finding], policy: &Policy, now: SystemTime) -> HashSet<FindingKey> {
    let rules: HashMap<_, _> =
        policy.rules().iter().map(|it| (&it.info.id, &it.exceptions)).collect();
    let is_covered = |finding: &&Finding| {
        let mut exceptions = rules.get(&finding.rule).into_iter().flat_map(|all| all.iter());
        exceptions.any(|it| !it.has_ended(|| unix_millis(now)) && finding.is_covered_by(it))
    };
    findings.iter().filter(is_covered).map(Finding::key).collect()
}
