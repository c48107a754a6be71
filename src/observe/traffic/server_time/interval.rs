//! Shares out a few seconds of one server's time among the commands that it answered.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{
    cost::Cost,
    stats::{Calls, CommandStats},
};
use crate::{
    command::{Role, Spec},
    guard::ServerLoad,
    observe::traffic::{Ranking, SentCommand},
};

/// The server's figure for a command includes the calls of other proxies, which may be far more
/// costly. So it can raise an estimate only by this factor.
const MAX_CORRECTION: f64 = 10.0;
/// With this share of a command's calls, this proxy is taken to have sent them all.
const NEARLY_ALL: f64 = 0.9;

pub struct Interval {
    pub start: Instant,
    /// When it should end.
    pub due: Instant,
    pub awaits_info: bool,
    pub rows: Ranking<Row>,
}

/// The commands of one kind.
pub struct Row {
    pub sent: SentCommand,
    pub spec: &'static Spec,
    /// The same for the same command, and for one that runs a script, the same script.
    pub operation: u64,
    /// Its estimate is from timing, and may date from when the command was still quick.
    pub is_unsized: bool,
    pub calls: f64,
    pub cost: Cost,
}

/// The sender that took the most time, and the operation on which it spent the most.
pub struct Heaviest {
    pub app_id: u64,
    pub operation: u64,
    pub load: ServerLoad,
}

/// Replaces the estimates by the server's own figures, divided in the estimates' proportions.
pub fn correct(rows: &mut [Row], stats: &CommandStats, earlier: &CommandStats) {
    let mut own = HashMap::<usize, Calls>::default();
    for row in rows.iter() {
        let sum = own.entry(row.spec.id).or_default();
        sum.count += row.calls;
        sum.seconds += row.cost.running;
    }
    for row in rows {
        let Some(all) = stats.since(earlier, row.spec) else { continue };
        let own = own[&row.spec.id];
        let part = (own.count / all.count).min(1.0);
        let measured = all.seconds * part * row.cost.running / own.seconds;
        let waited = if row.is_unsized && part >= NEARLY_ALL { row.cost.waiting } else { 0.0 };
        row.cost.running = measured.min(waited.max(row.cost.running * MAX_CORRECTION));
    }
}

/// Scales the costs down if together they exceed the time that has passed.
pub fn fit(rows: &mut [Row], elapsed: Duration) {
    let total: f64 = rows.iter().map(|row| row.cost.seconds()).sum();
    let factor = (elapsed.as_secs_f64() / total).min(1.0);
    for Row { cost, .. } in rows {
        cost.running *= factor;
        cost.transfer *= factor;
    }
}

/// `None` unless there are several senders.
pub fn heaviest(rows: &[Row], period: Duration, is_rough: bool) -> Option<Heaviest> {
    let app_id = costliest(rows.iter(), |row| row.sent.sender.app_id())?;
    let (own, mut others): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| row.sent.sender.app_id() == app_id);
    // A client that has yet to name itself may belong to the same app.
    others.retain(|row| row.spec.role != Role::Select && !row.spec.name.starts_with("CLIENT"));
    let operation = costliest(own.iter().copied(), |row| row.operation)?;
    let costly: Vec<_> = own.iter().copied().filter(|row| row.operation == operation).collect();
    let sum = |rows: &[&Row], part: fn(&Row) -> f64| rows.iter().copied().map(part).sum::<f64>();
    let seconds = |rows: &[&Row]| sum(rows, |row| row.cost.seconds());
    let wait = sum(&others, |row| row.cost.waiting) / sum(&others, |row| row.calls);
    let load = ServerLoad {
        period,
        seconds: seconds(&own),
        others_seconds: seconds(&others),
        // Without other senders the wait is not a number.
        others_wait: Duration::try_from_secs_f64(wait).ok()?,
        calls: sum(&costly, |row| row.calls),
        shape: costliest(costly.iter().copied(), |row| &row.sent.shape)?.clone(),
        is_rough,
    };
    Some(Heaviest { app_id, operation, load })
}

/// The group of rows that took the most time.
fn costliest<'a, K: Eq + std::hash::Hash>(
    rows: impl Iterator<Item = &'a Row>,
    group: impl Fn(&'a Row) -> K,
) -> Option<K> {
    let mut sums = HashMap::<K, f64>::default();
    rows.for_each(|row| *sums.entry(group(row)).or_default() += row.cost.seconds());
    sums.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(group, _)| group)
}
