//! Counts a log's findings from the commands that pass the filter.
//!
//! A command record names the rule that acted on it, and so gives an exact count under any filter.
//! A finding record has the texts, and sums up a second of occurrences by shape and sender. It is
//! the only trace of an occurrence that a rule confirmed later, or that a stronger verdict hid.

mod commands;

use std::time::SystemTime;

use foldhash::HashMap;

use self::commands::{CommandGroups, Commands, Group};
use super::{Filter, Period, described::DescribedCommand, filter::Passing, style::counted};
use crate::{
    guard::{Action, ShapeFolder, rules},
    observe::{Finding, FindingKey},
};

/// More than a proxy keeps at one time. Past it, findings are counted together.
const MAX_FINDINGS: usize = 30_000;

#[derive(Default)]
pub struct FindingTally {
    recorded: HashMap<FindingKey, Recorded>,
    commands: CommandGroups,
    /// The proxy merges findings when a position of their shape folds, but it has recorded some
    /// before.
    folder: ShapeFolder,
}

/// What the finding records say about one finding.
struct Recorded {
    /// Its count is the sum of all records, whatever the filter.
    finding: Finding,
    /// What the first record added. Its commands may be in an earlier file.
    first_added: u64,
    /// What the records in the filter's time added, and when.
    in_time: u64,
    period: Option<Period>,
}

impl FindingTally {
    pub fn add_command(&mut self, command: &DescribedCommand, passes: bool, filter: &Filter) {
        self.commands.add(command, passes, filter, &mut self.folder);
    }

    /// The count of `finding` is what its record added. Returns false if there is no room for it.
    pub fn add_finding(&mut self, mut finding: Finding, filter: &Filter) -> bool {
        if self.recorded.len() >= MAX_FINDINGS && !self.recorded.contains_key(&finding.key()) {
            finding = finding.for_all_others();
        }
        // No proxy has this many rules.
        if self.recorded.len() >= 2 * MAX_FINDINGS && !self.recorded.contains_key(&finding.key()) {
            return false;
        }
        finding.shape.iter().for_each(|shape| _ = self.folder.learn(shape));
        let mut period = None;
        let times = [finding.last, finding.first].into_iter();
        for time in times.take_while(|&time| filter.passes_time(time)) {
            Period::extend(&mut period, time);
        }
        let in_time = period.map_or(0, |_| finding.count);
        self.insert(Recorded { first_added: finding.count, in_time, period, finding });
        true
    }

    /// `start` is the time of the log's first record. Also returns a notice if a count is not exact.
    pub fn finish(
        mut self,
        filter: &Filter,
        start: Option<SystemTime>,
    ) -> (Vec<Finding>, Option<String>) {
        for mut recorded in sorted(std::mem::take(&mut self.recorded)) {
            recorded.finding.refold(&self.folder);
            self.insert(recorded);
        }
        let mut sources = HashMap::<_, (Vec<_>, Vec<_>)>::default();
        for recorded in sorted(self.recorded) {
            let Finding { command, sender, .. } = &recorded.finding;
            sources.entry((command.clone(), sender.clone())).or_default().0.push(recorded);
        }
        for (group, commands) in self.commands.finish(&self.folder) {
            let source = (group.command.clone(), group.sender.clone());
            sources.entry(source).or_default().1.push((group, commands));
        }

        let (mut findings, mut inexact) = (Vec::new(), 0);
        // The proxy counts what does not fit its table as `(others)`, but the commands have names.
        let mut surplus = HashMap::<_, u64>::default();
        for (mut recorded, groups) in sources.into_values() {
            let judged = assign(&mut recorded, &groups);
            for (recorded, judged) in recorded.into_iter().zip(judged) {
                let Finding { rule, action, enforced, count, .. } = &recorded.finding;
                if filter.passes_rule(Some(rule)) {
                    *surplus.entry((rule.clone(), *action, *enforced)).or_default() +=
                        judged.all.saturating_sub(*count);
                    let (finding, is_exact) = recorded.narrow(judged, &groups, filter, start);
                    inexact += u64::from(!is_exact && finding.count > 0);
                    findings.push(finding);
                }
            }
        }
        for others in findings.iter_mut().filter(|finding| finding.is_for_all_others()) {
            let named = surplus.get(&(others.rule.clone(), others.action, others.enforced));
            others.count = others.count.saturating_sub(named.copied().unwrap_or(0));
        }
        findings.retain(|finding| finding.count > 0);
        let notice = (inexact > 0).then(|| {
            format!(
                "The log does not tell which commands gave {} below. The count is the most that \
                 can pass the filter.",
                counted(inexact, "finding")
            )
        });
        (findings, notice)
    }

    fn insert(&mut self, new: Recorded) {
        let Some(known) = self.recorded.get_mut(&new.finding.key()) else {
            self.recorded.insert(new.finding.key(), new);
            return;
        };
        known.finding.merge(new.finding);
        known.in_time = known.in_time.saturating_add(new.in_time);
        known.period = Period::join(known.period, new.period);
    }
}

impl Recorded {
    /// The part of the finding that passes the filter, and whether its count is exact. `judged` are
    /// the commands whose verdict is this finding, and `groups` all of that name and sender.
    fn narrow(
        self,
        judged: Commands,
        groups: &[(Group, Commands)],
        filter: &Filter,
        start: Option<SystemTime>,
    ) -> (Finding, bool) {
        let Self { mut finding, first_added, in_time, period } = self;
        let began_earlier = judged.all > 0 && start.is_some_and(|start| finding.first < start);
        let explained = judged.all.saturating_add(if began_earlier { first_added } else { 0 });
        let unexplained =
            finding.count.saturating_sub(explained).min(in_time.saturating_sub(judged.in_time));

        let mut possible = Commands::default();
        if unexplained > 0 {
            let groups = groups.iter().filter(|(group, _)| group.may_have_caused(&finding));
            groups.for_each(|(_, commands)| possible.merge(commands));
        }
        let (rest, is_exact) = match (filter.passing(&finding), possible.passed) {
            (Passing::None, _) => (0, true),
            (Passing::All, _) => (unexplained, true),
            (Passing::Some, _) if possible.in_time == 0 => (unexplained, false),
            (_, 0) => (0, true),
            (_, passed) if passed == possible.in_time => (unexplained, true),
            (_, passed) => (unexplained.min(passed.saturating_sub(judged.passed)), false),
        };

        let count = judged.passed.saturating_add(rest);
        if count != finding.count {
            let period = Period::join(judged.period, period.filter(|_| rest > 0));
            period.inspect(|period| (finding.first, finding.last) = (period.first, period.last));
            let senders = if rest > 0 { possible } else { judged };
            if senders.passed > 0 {
                (finding.client_names, finding.addresses) = (senders.names, senders.addresses);
            }
        }
        (Finding { count, ..finding }, is_exact || rest == 0)
    }
}

/// Returns the commands behind each finding, and adds the findings that have no record, as after a
/// crash. Commands that fit several findings are left out.
fn assign(recorded: &mut Vec<Recorded>, groups: &[(Group, Commands)]) -> Vec<Commands> {
    let groups: Vec<_> = groups.iter().filter(|(group, _)| group.verdict.is_some()).collect();
    // The shape of a finding on KEYS or on a script's pattern is not that of any recorded key.
    let has_keys = |Recorded { finding, .. }: &Recorded| {
        groups.iter().any(|(group, _)| group.has_verdict_of(finding) && group.has_key_of(finding))
    };
    let mut has_keys: Vec<_> = recorded.iter().map(has_keys).collect();
    let mut judged = vec![Commands::default(); recorded.len()];
    for (group, commands) in groups {
        let find = |fits: &dyn Fn(usize, &Finding) -> bool| {
            let all = recorded.iter().map(|recorded| &recorded.finding).enumerate();
            let fitting = all.filter(|&(at, it)| group.has_verdict_of(it) && fits(at, it));
            Some(fitting.map(|(at, _)| at).collect::<Vec<_>>()).filter(|found| !found.is_empty())
        };
        let found = find(&|_, it| it.shape.as_ref().is_some_and(|it| group.shapes.contains(it)))
            .or_else(|| find(&|_, finding| group.has_key_of(finding)))
            .or_else(|| find(&|at, _| !has_keys[at]));
        match found.as_deref() {
            Some(&[at]) => judged[at].merge(commands),
            Some(_) => {}
            None => {
                let Some(finding) = group.finding() else { continue };
                recorded.push(Recorded { finding, first_added: 0, in_time: 0, period: None });
                has_keys.push(!group.shapes.is_empty());
                judged.push(commands.clone());
            }
        }
    }
    // A write under a TTL policy has this verdict even if its key turns out to have an expiry.
    for (Recorded { finding, .. }, judged) in recorded.iter().zip(&mut judged) {
        let is_ttl = *finding.rule == *rules::MISSING_TTL.id && finding.action == Action::Rewrite;
        if is_ttl && judged.all > finding.count {
            *judged = Commands::default();
        }
    }
    judged
}

/// A fixed order, so that the same log always gives the same report.
fn sorted(recorded: HashMap<FindingKey, Recorded>) -> impl Iterator<Item = Recorded> {
    std::collections::BTreeMap::from_iter(recorded).into_values()
}
