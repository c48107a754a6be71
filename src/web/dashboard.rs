//! The dashboard. It is rendered here; the page's script only fetches it again.

use std::time::SystemTime;

use askama::Template;

use super::{
    api::{PolicyView, RuleView, Snapshot, Status, TtlView},
    chart::Chart,
};
use crate::{
    guard::Action,
    observe::{
        Sender,
        traffic::{CommandName, HotKey, KeyShape, Overview, Ranked},
    },
    report::page::{self, Bar, BarList, FindingList, ShapeRow, ShapeTable, Summary, format},
};

pub const SCRIPT: &str = include_str!("../../templates/live.js");

#[derive(Template)]
#[template(path = "dashboard.html")]
pub struct Dashboard<'a> {
    status: &'a Status,
    policy: &'a PolicyView,
    enforcing: bool,
    summary: Summary,
    findings: Option<FindingList<'a>>,
    charts: [Chart; 2],
    rankings: [BarList; 3],
    shapes: ShapeTable,
}

impl<'a> Dashboard<'a> {
    pub fn new(snapshot: &'a Snapshot, now: SystemTime) -> Self {
        let Snapshot { status, findings, traffic, policy } = snapshot;
        let enforcing = policy.mode == "enforce";
        let mut summary = Summary::new(findings, Some(status.commands), enforcing);
        summary.tiles.push(("plain", "Connections", format::count(status.connections)));
        if summary.saw_nothing {
            summary.headline = "Waiting for traffic".into();
        } else if findings.is_empty() && (!status.upstream_up || status.audit_lost > 0) {
            summary.headline = "No findings".into();
        }
        Self {
            status,
            policy,
            enforcing,
            summary,
            findings: (!findings.is_empty()).then(|| FindingList::live(findings, now)),
            charts: [Chart::throughput(&traffic.history), Chart::latency(&traffic.history)],
            rankings: rankings(traffic),
            shapes: ShapeTable { rows: traffic.shapes.iter().map(shape).collect() },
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
        text
    }
}

fn rankings(traffic: &Overview) -> [BarList; 3] {
    [
        ranking(
            "clients",
            "Clients",
            "No client has been active lately.",
            &traffic.clients,
            client,
        ),
        ranking("commands", "Commands", "No commands lately.", &traffic.commands, command),
        ranking("hot-keys", "Hot keys", "No single key stands out.", &traffic.hot_keys, hot_key),
    ]
}

fn ranking<T>(
    id: &'static str,
    title: &'static str,
    empty: &'static str,
    list: &[Ranked<T>],
    bar: fn(&Ranked<T>) -> Bar,
) -> BarList {
    BarList { empty, ..BarList::new(id, title, "Per second", list.iter().map(bar).collect()) }
}

fn client(ranked: &Ranked<Sender>) -> Bar {
    let (name, note) = format::sender(&ranked.item);
    Bar::plain(&name, format::rate(ranked.per_second), ranked.share).with_note(note)
}

fn command(ranked: &Ranked<CommandName>) -> Bar {
    Bar::code(ranked.item.command, format::rate(ranked.per_second), ranked.share)
}

fn hot_key(ranked: &Ranked<HotKey>) -> Bar {
    let HotKey { shape, tag, db } = &ranked.item;
    let mut note = format!("#{tag}");
    note.extend(db.filter(|&db| db != 0).map(|db| format!(" · db {db}")));
    note += &format!(" · {}", format::percent(ranked.share));
    Bar::code(&shape.shape, format::rate(ranked.per_second), ranked.share).with_note(note)
}

fn shape(ranked: &Ranked<KeyShape>) -> ShapeRow {
    let KeyShape { shape, ttl, .. } = &ranked.item;
    ShapeRow { shape: shape.shape.clone(), figure: format::rate(ranked.per_second), ttl: *ttl }
}
