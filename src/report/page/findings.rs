//! Findings, grouped by rule, and the headline that sums them up.

use std::{cmp::Reverse, collections::BTreeMap, time::SystemTime};

use askama::Template;
use foldhash::HashSet;

use super::format;
use crate::{
    guard::Action,
    observe::{Finding, wording::Done},
};

#[derive(Template)]
#[template(path = "summary.html")]
pub struct Summary {
    pub headline: String,
    pub explanation: String,
    pub saw_nothing: bool,
    /// Each with its class, its label and its figure.
    pub tiles: Vec<(&'static str, &'static str, String)>,
}

#[derive(Template)]
#[template(path = "findings.html")]
pub struct FindingList<'a> {
    groups: Vec<Group<'a>>,
}

struct Group<'a> {
    /// Stands for the rule and the action.
    first: &'a Finding,
    label: &'static str,
    count: u64,
    last: String,
    open: Vec<Row>,
    folded: Vec<Row>,
    omitted: usize,
}

struct Row {
    example: String,
    detail: String,
    sender: (String, String),
    count: String,
}

/// How many of a rule's findings show without a click.
const OPEN_ROWS: usize = 3;
/// A live page is sent again and again, so it lists only so many findings of a rule.
const LIVE_ROWS: usize = 25;

impl Summary {
    pub fn new(findings: &[Finding], commands: Option<u64>, enforced: bool) -> Self {
        let rules: HashSet<_> = findings.iter().map(|finding| &finding.rule).collect();
        let senders: HashSet<_> = findings.iter().map(|finding| &finding.sender).collect();
        let saw_nothing = findings.is_empty() && commands == Some(0);
        let scope = commands.map(|commands| format!(" in {}", format::plural(commands, "command")));
        let scope = scope.unwrap_or_default();
        let (headline, explanation) = match rules.len() {
            0 if saw_nothing => ("No traffic".into(), "No client has sent a command.".into()),
            0 => ("All clear".into(), format!("No findings{scope}.")),
            rules => (
                format!("{} to fix", format::plural(rules as u64, "problem")),
                format!(
                    "{} from {}{scope}.",
                    format::plural(findings.len() as u64, "finding"),
                    format::plural(senders.len() as u64, "client"),
                ),
            ),
        };
        let tile = |action: Action| {
            let counted = |finding: &&Finding| {
                finding.action == action && (finding.enforced == enforced || action == Action::Warn)
            };
            let count = findings.iter().filter(counted).map(|finding| finding.count).sum();
            let class = if count == 0 { "off" } else { action.as_str() };
            (class, Done::of(action, enforced).label, format::count(count))
        };
        let tiles = [Action::Block, Action::Rewrite, Action::Warn].map(tile).into();
        Self { headline, explanation, saw_nothing, tiles }
    }
}

impl<'a> FindingList<'a> {
    /// With the latest findings' age.
    pub fn live(findings: &'a [Finding], now: SystemTime) -> Self {
        Self::new(findings, LIVE_ROWS, |time| format::ago(time, now))
    }

    /// With every finding, and with dates.
    pub fn complete(findings: &'a [Finding]) -> Self {
        Self::new(findings, usize::MAX, |time| format!("last at {}", format::utc(time)))
    }

    /// Groups are ordered by force and name, so that they keep their place while the counts grow.
    fn new(findings: &'a [Finding], limit: usize, when: impl Fn(SystemTime) -> String) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for finding in findings {
            let group = (Reverse(finding.action), &finding.rule, finding.enforced);
            groups.entry(group).or_default().push(finding);
        }
        let group = |members: Vec<&'a Finding>| {
            let first = members[0];
            let mut rows = members.iter().take(limit).map(|finding| Row::new(finding));
            Group {
                first,
                label: first.done().label,
                count: members.iter().map(|finding| finding.count).sum(),
                last: when(members.iter().fold(first.last, |last, finding| last.max(finding.last))),
                open: rows.by_ref().take(OPEN_ROWS).collect(),
                folded: rows.collect(),
                omitted: members.len().saturating_sub(limit),
            }
        };
        Self { groups: groups.into_values().map(group).collect() }
    }
}

impl Group<'_> {
    fn times(&self) -> String {
        if self.count == 1 { "once".into() } else { format::plural(self.count, "time") }
    }
}

impl Row {
    fn new(finding: &Finding) -> Self {
        Self {
            example: format::visible(&finding.subject()),
            detail: format::visible(&finding.detail),
            sender: format::sender(&finding.sender),
            count: format::count(finding.count),
        }
    }
}
