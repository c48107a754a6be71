//! Findings, grouped by rule.

use std::{cmp::Reverse, collections::BTreeMap, time::SystemTime};

use askama::Template;
use foldhash::HashSet;

use super::format;
use crate::observe::{Finding, FindingKey};

#[derive(Template)]
#[template(path = "findings.html")]
pub struct FindingList<'a> {
    id: &'static str,
    groups: Vec<Group<'a>>,
    view: ListStyle,
    covered: HashSet<FindingKey>,
}

/// How a page lists findings.
#[derive(Clone, Copy)]
pub struct ListStyle {
    /// The present time on a live page, whose names link to filters. A report shows dates instead.
    pub now: Option<SystemTime>,
    /// How many of a rule's findings show without a click.
    pub open_rows: usize,
    /// How many of them the page holds.
    pub rows: usize,
}

struct Group<'a> {
    /// Stands for the rule and the action.
    first: &'a Finding,
    count: u64,
    last: SystemTime,
    listed: Vec<&'a Finding>,
    omitted: usize,
}

impl ListStyle {
    pub const REPORT: Self = Self { now: None, open_rows: 5, rows: usize::MAX };
}

impl<'a> FindingList<'a> {
    /// Groups are ordered by action and name, so that they keep their place while the counts grow.
    pub fn new(
        id: &'static str,
        findings: impl IntoIterator<Item = &'a Finding>,
        view: ListStyle,
    ) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for finding in findings {
            let group = (Reverse(finding.action), &finding.rule, finding.done().label);
            groups.entry(group).or_default().push(finding);
        }
        let group = |mut listed: Vec<&'a Finding>| {
            let first = listed[0];
            let count = listed.iter().fold(0u64, |sum, finding| sum.saturating_add(finding.count));
            let last = listed.iter().fold(first.last, |last, finding| last.max(finding.last));
            let omitted = listed.len().saturating_sub(view.rows);
            listed.truncate(view.rows);
            Group { first, count, last, listed, omitted }
        };
        Self {
            id,
            groups: groups.into_values().map(group).collect(),
            view,
            covered: HashSet::default(),
        }
    }

    /// Marks the findings that an exception now covers.
    pub fn with_covered(self, covered: HashSet<FindingKey>) -> Self {
        Self { covered, ..self }
    }

    fn is_covered(&self, finding: &Finding) -> bool {
        self.covered.contains(&finding.key())
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    fn when(&self, time: &SystemTime) -> String {
        self.view.now.map_or_else(|| format::utc(*time), |now| format::ago(*time, now))
    }

    fn sender_link(&self, finding: &Finding) -> Option<String> {
        self.view.now.and_then(|_| format::sender_link(&finding.sender))
    }

    fn rule_link(&self, group: &Group) -> Option<String> {
        self.view.now.map(|_| format::link("rule", &group.first.rule))
    }
}

impl Group<'_> {
    fn times(&self) -> String {
        if self.count == 1 { "once".into() } else { format::plural(self.count, "time") }
    }
}

/// The sender's name, and the rest of what is known about it, with a service's examples.
pub fn sender_of(finding: &Finding) -> (String, String) {
    let (name, note) = format::sender(&finding.sender);
    let names = finding.client_names.iter().map(|name| format::visible(name));
    let addresses = finding.addresses.iter().map(ToString::to_string);
    let mut parts = vec![note, first_two(names), first_two(addresses)];
    parts.retain(|part| !part.is_empty());
    (name, parts.join(" · "))
}

fn first_two(mut examples: impl Iterator<Item = String>) -> String {
    let shown: Vec<_> = examples.by_ref().take(2).collect();
    shown.join(", ") + if examples.next().is_some() { ", …" } else { "" }
}
