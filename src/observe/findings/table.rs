//! The table that workers count findings in.

use std::{cmp::Reverse, sync::Arc, time::SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    counted::{CountedFinding, Others, db_of, script_of},
    finding::{Finding, OTHERS},
    instances,
};
use crate::{
    guard::{Action, Occurrence, ShapeFolder, fingerprint_of, with_shape},
    observe::Sender,
};

/// With this many findings of one rule, older ones are counted as `(others)` to make room.
pub(super) const MAX_PER_RULE: usize = 500;
/// The table has room for this many full rules. Past that, the rule with the most findings makes
/// room.
pub(super) const FULL_RULES: usize = 40;
/// Each reload may bring new rules. Past this many, the least recent is counted as `(others)`.
pub(super) const MAX_RULES: usize = 2000;

#[derive(Debug, Default)]
pub struct Findings {
    table: Mutex<FindingTable>,
}

/// What the verdicts are counted by. The configuration bounds the number of kinds.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VerdictKind {
    pub rule: Arc<str>,
    pub action: Action,
    pub enforced: bool,
    pub service: Option<Arc<str>>,
    pub endpoint: Option<Arc<str>>,
}

#[derive(Debug, Default)]
struct FindingTable {
    rules: HashMap<Arc<str>, RuleTable>,
    /// The findings of evicted rules.
    other_rules: Others,
    /// Evicted findings, with the counts that [`Findings::take_added`] has yet to return.
    untaken: Vec<(Finding, u64)>,
    /// Applies in place of [`MAX_PER_RULE`] if it is higher.
    raised_limit: usize,
    /// At least as many as the findings have instances.
    instances: usize,
    folder: ShapeFolder,
}

#[derive(Debug, Default)]
struct RuleTable {
    entries: HashMap<u64, CountedFinding>,
    others: Others,
    /// The counts of evicted findings, which keep [`Findings::verdicts`] from going down.
    evicted: HashMap<VerdictKind, u64>,
    last: Option<SystemTime>,
}

impl Findings {
    /// Keeps this many findings of each rule, for a short run that must list them all.
    pub fn raise_limit(&self, per_rule: usize) {
        self.table.lock().raised_limit = per_rule;
    }

    /// Counts an occurrence, and passes its finding to `updated`.
    pub fn record(
        &self,
        occurrence: &Occurrence,
        time: SystemTime,
        updated: impl FnOnce(&Finding),
    ) {
        let Occurrence { rule, action, enforced, command, client, .. } = *occurrence;
        let subject = (command, db_of(occurrence), script_of(occurrence));
        let base = fingerprint_of((action, enforced, subject, Sender::group_of(client)));
        with_shape(occurrence.key.unwrap_or_default(), |shape, shape_id| {
            let id = id_of(base, shape_id);
            let table = &mut *self.table.lock();
            // A shape that has a finding is already folded, so most occurrences skip the folder.
            let known = table.rules.get_mut(&rule.id).and_then(|rule| {
                rule.last = Some(time);
                rule.entries.get_mut(&id)
            });
            let entry = match known {
                Some(entry) => entry,
                None => {
                    let shape = table.fold(shape);
                    let id = id_of(base, fingerprint_of(shape.as_str()));
                    table.make_room(&rule.id, id);
                    let rule = table.rules.entry(rule.id.clone()).or_default();
                    rule.last = Some(time);
                    let new = || CountedFinding::new(base, occurrence, &shape, time);
                    rule.entries.entry(id).or_insert_with(new)
                }
            };
            entry.count(occurrence, time, &table.folder);
            updated(&entry.finding);
            if client.service.is_some() && entry.instances.count(client, time) {
                table.count_new_instance();
            }
        });
    }

    /// Every finding, in the order of [`Finding::sort`].
    pub fn snapshot(&self) -> Vec<Finding> {
        let mut findings: Vec<_> =
            self.table.lock().entries().map(|entry| entry.finding.clone()).collect();
        Finding::sort(&mut findings);
        findings
    }

    /// The part of each service's findings that came from this client name or address.
    pub fn of_instance(&self, client: &str) -> Vec<Finding> {
        let narrow = |entry: &mut CountedFinding| entry.instances.narrow(&entry.finding, client);
        self.table.lock().entries().filter_map(narrow).collect()
    }

    /// The names or addresses of the services' instances that have findings, the latest first.
    pub fn instance_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.table.lock().entries().for_each(|entry| names.extend(entry.instances.names()));
        names.sort_unstable();
        names.into_iter().rev().map(|(_, name)| name).collect()
    }

    /// The findings that occurred since the last call, each with how often. Over all calls, every
    /// occurrence is returned exactly once, even if its finding was evicted.
    pub fn take_added(&self) -> Vec<(Finding, u64)> {
        let mut table = self.table.lock();
        let mut added = std::mem::take(&mut table.untaken);
        added.extend(table.entries().filter_map(CountedFinding::take_added));
        added
    }

    /// How often each rule has acted. No count goes down, unless its whole rule is evicted.
    pub fn verdicts(&self) -> HashMap<VerdictKind, u64> {
        let mut verdicts = HashMap::default();
        for rule in self.table.lock().rules.values() {
            verdicts.extend(rule.evicted.clone());
            for CountedFinding { finding, .. } in rule.entries.values() {
                *verdicts.entry(VerdictKind::of(finding)).or_default() += finding.count;
            }
        }
        verdicts
    }
}

impl FindingTable {
    fn entries(&mut self) -> impl Iterator<Item = &mut CountedFinding> {
        let rules = self.rules.values_mut();
        let entries = rules.flat_map(|it| it.entries.values_mut().chain(it.others.values_mut()));
        entries.chain(self.other_rules.values_mut())
    }

    fn count_new_instance(&mut self) {
        self.instances += 1;
        if self.instances > instances::MAX_IN_TABLE {
            let count =
                |table: &mut Self| table.entries().map(|it| it.instances.len()).sum::<usize>();
            if count(self) > instances::MAX_IN_TABLE / 2 {
                instances::forget_older_half(self.entries().map(|it| &mut it.instances).collect());
            }
            self.instances = count(self);
        }
    }

    /// Makes room for a finding of `rule`, unless it is there already.
    fn make_room(&mut self, rule: &str, id: u64) {
        let per_rule = MAX_PER_RULE.max(self.raised_limit);
        match self.rules.get_mut(rule) {
            Some(rule) if rule.entries.contains_key(&id) => return,
            Some(rule) if rule.entries.len() >= per_rule => rule.evict_some(&mut self.untaken),
            Some(_) => {}
            None => self.make_room_for_rule(),
        }
        let total: usize = self.rules.values().map(|rule| rule.entries.len()).sum();
        if total >= per_rule * FULL_RULES
            && let Some(largest) =
                self.rules.values_mut().max_by_key(|rule| (rule.entries.len(), Reverse(rule.last)))
        {
            largest.evict_some(&mut self.untaken);
        }
    }

    fn make_room_for_rule(&mut self) {
        if self.rules.len() < MAX_RULES {
            return;
        }
        let oldest = self.rules.iter().min_by_key(|(_, rule)| rule.last).map(|(id, _)| id.clone());
        let Some(rule) = oldest.and_then(|id| self.rules.remove(&id)) else { return };
        for mut entry in rule.entries.into_values().chain(rule.others.into_values()) {
            entry.keep_added(&mut self.untaken);
            entry.finding.rule = OTHERS.into();
            entry.count_as_others(&mut self.other_rules);
        }
    }

    /// Learns from the shape and returns it folded. A new fold also applies to earlier findings.
    fn fold(&mut self, shape: &str) -> String {
        let folds = self.folder.folds();
        let folded = self.folder.learn(shape);
        if self.folder.folds() != folds {
            self.rules.values_mut().for_each(|rule| rule.refold(&self.folder));
        }
        folded
    }
}

impl RuleTable {
    /// Evicts the least recent findings of the senders that have the most. A sender that floods
    /// the table therefore displaces only its own findings.
    fn evict_some(&mut self, untaken: &mut Vec<(Finding, u64)>) {
        let mut by_recency: Vec<_> = self.entries.iter().collect();
        by_recency.sort_unstable_by_key(|(_, entry)| Reverse(entry.finding.last));
        let mut per_sender = HashMap::<&Sender, usize>::default();
        let mut candidates = Vec::new();
        for (&id, CountedFinding { finding, .. }) in by_recency {
            let more_recent = per_sender.entry(&finding.sender).or_default();
            candidates.push((Reverse(*more_recent), finding.last, id));
            *more_recent += 1;
        }
        candidates.sort_unstable();
        // Evicting a tenth at once spreads the cost of the sorting.
        candidates.truncate(candidates.len().div_ceil(10));
        for (_, _, id) in candidates {
            if let Some(mut entry) = self.entries.remove(&id) {
                let kind = VerdictKind::of(&entry.finding);
                *self.evicted.entry(kind).or_default() += entry.finding.count;
                entry.keep_added(untaken);
                entry.count_as_others(&mut self.others);
            }
        }
    }

    /// Merges the findings whose shapes differ only at a position that has just been folded.
    fn refold(&mut self, folder: &ShapeFolder) {
        let is_stale = |entry: &CountedFinding| {
            entry.finding.shape.as_ref().is_some_and(|shape| folder.refold(shape) != *shape)
        };
        let stale: Vec<_> = self.entries.extract_if(|_, entry| is_stale(entry)).collect();
        for (_, mut entry) in stale {
            entry.finding.refold(folder);
            let id =
                id_of(entry.base, fingerprint_of(entry.finding.shape.as_deref().unwrap_or("")));
            entry.add_to(&mut self.entries, id);
        }
    }
}

/// Both are hashes already.
fn id_of(base: u64, shape: u64) -> u64 {
    base ^ shape
}

impl VerdictKind {
    fn of(finding: &Finding) -> Self {
        Self {
            rule: finding.rule.clone(),
            action: finding.action,
            enforced: finding.enforced,
            service: finding.sender.service.clone(),
            endpoint: finding.sender.endpoint.clone(),
        }
    }
}
