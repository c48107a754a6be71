//! The fleet's findings: a record for each process, and one for those that ended a while ago.
//!
//! The store has a record under `ID:REVISION`, and never changes such a field. Every proxy keeps the
//! newest revision of each, and writes whatever the store lacks. So a store that comes back empty
//! gets all of them again.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{random_id, store::WEEK};
use crate::observe::{Finding, FindingKey};

/// The id of the record into which those of ended processes are merged.
const PAST: &str = "past";
/// A record has this many findings at most. The least recent ones count as `(others)`.
const MAX_FINDINGS: usize = 2000;
/// An ended process keeps its own record for this long, or until this many later ones have ended.
const MERGE_AFTER: Duration = Duration::from_hours(1);
const MAX_ENDED: usize = 32;
/// How many merged records the past names, so that nobody counts them again.
const MAX_INCLUDED: usize = 1024;

#[derive(Clone)]
pub struct History {
    replica: String,
    /// That of this proxy's record.
    id: String,
    records: BTreeMap<String, Arc<Record>>,
    /// This proxy's revision before the newest, which may be the last that reached the store.
    previous: Option<Arc<Record>>,
    /// This proxy's counts that the others merged into the past while it was cut off.
    in_past: Arc<BTreeMap<FindingKey, u64>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    id: String,
    revision: u64,
    replica: String,
    /// When it was made, by the store's clock.
    time: Duration,
    findings: Vec<Finding>,
    /// The id and revision of each record that was merged into this one, the oldest first.
    includes: Vec<(String, u64)>,
}

/// The fields that the store has.
pub struct Listing {
    fields: Vec<(String, u64)>,
    newest: BTreeMap<String, u64>,
}

impl History {
    pub fn new(replica: String) -> Self {
        let (records, in_past) = Default::default();
        Self { id: replica.clone(), replica, records, previous: None, in_past }
    }

    pub fn replica(&self) -> &str {
        &self.replica
    }

    /// The fleet's findings of the last week, given this proxy's as they are now.
    pub fn sum(&self, own: Vec<Finding>, time: SystemTime) -> Vec<Finding> {
        let others = self.records.values().filter(|record| record.id != self.id);
        let others = others.flat_map(|record| record.findings.iter().cloned());
        let mut findings = merge(self.not_in_past(own).into_iter().chain(others));
        findings.retain(|finding| is_recent(finding, time));
        Finding::sort(&mut findings);
        findings
    }

    /// The fields that are newer than what this proxy has.
    pub fn unread(&self, listing: &Listing) -> Vec<String> {
        let is_newer = |(id, revision): &(&String, &u64)| {
            self.records.get(*id).is_none_or(|known| known.revision < **revision)
                && self.included(id).is_none()
        };
        listing.newest.iter().filter(is_newer).map(|(id, &revision)| field(id, revision)).collect()
    }

    /// Takes a record that was read from the store.
    pub fn add(&mut self, record: Record) {
        self.records.insert(record.id.clone(), Arc::new(record));
        if let Some(revision) = self.included(&self.id) {
            let own = self.records.get(&self.id).into_iter().chain(&self.previous);
            let merged = own.rev().find(|own| own.revision >= revision).cloned();
            for finding in merged.iter().flat_map(|record| &record.findings) {
                *Arc::make_mut(&mut self.in_past).entry(finding.key()).or_default() +=
                    finding.count;
            }
            (self.id, self.previous) = (random_id(), None);
        }
        if let Some(past) = self.records.get(PAST).cloned() {
            past.includes.iter().for_each(|(id, _)| _ = self.records.remove(id));
        }
    }

    /// Makes a new revision of this proxy's record, if its findings have changed.
    pub fn set_own(&mut self, own: Vec<Finding>, time: Duration) {
        let (findings, known) = (bounded(self.not_in_past(own)), self.records.get(&self.id));
        if known.map_or(&[][..], |known| &known.findings) != findings {
            let (id, replica) = (self.id.clone(), self.replica.clone());
            let revision = known.map_or(1, |known| known.revision.saturating_add(1));
            let record = Record { id, revision, replica, time, findings, includes: Vec::new() };
            self.previous = self.records.insert(self.id.clone(), Arc::new(record));
        }
    }

    /// The records that the store lacks.
    pub fn unwritten(&self, listing: &Listing) -> Vec<Arc<Record>> {
        self.records.values().filter(|record| !listing.has(record)).cloned().collect()
    }

    /// The fields whose findings the store also has in a newer one.
    pub fn outdated(&self, listing: &Listing) -> Vec<String> {
        let has_past = self.records.get(PAST).is_some_and(|past| listing.has(past));
        let is_outdated = |(id, revision): &&(String, u64)| {
            listing.newest.get(id) > Some(revision) || (has_past && self.included(id).is_some())
        };
        listing.fields.iter().filter(is_outdated).map(|(id, at)| field(id, *at)).collect()
    }

    /// The next revision of the past, if one is due. Another proxy may write that revision first,
    /// so it counts only once it has been read back.
    pub fn next_past(&self, running: &[String], now: Duration, time: SystemTime) -> Option<Record> {
        let is_old = |record: &Record| now.saturating_sub(record.time) > MERGE_AFTER;
        let has_ended = |record: &&Arc<Record>| {
            record.id != PAST && record.id != self.id && !running.contains(&record.replica)
        };
        let mut ended: Vec<_> = self.records.values().filter(has_ended).collect();
        ended.sort_by_key(|record| Reverse(record.time));
        ended.drain(..ended.partition_point(|record| !is_old(record)).min(MAX_ENDED));
        let past = self.records.get(PAST);
        if ended.is_empty() && !past.is_some_and(|it| is_old(it) && !it.findings.is_empty()) {
            return None;
        }

        let all = self.records.values().flat_map(|record| &record.findings);
        let recent: BTreeSet<_> = all.filter(|it| is_recent(it, time)).map(Finding::key).collect();
        ended.truncate(MAX_INCLUDED);
        let findings = ended.iter().copied().chain(past).flat_map(|record| &record.findings);
        let findings = merge(findings.filter(|it| recent.contains(&it.key())).cloned());
        let mut includes = past.map_or_else(Vec::new, |past| past.includes.clone());
        includes.extend(ended.iter().map(|record| (record.id.clone(), record.revision)));
        includes.drain(..includes.len().saturating_sub(MAX_INCLUDED));
        Some(Record {
            id: PAST.into(),
            revision: past.map_or(1, |past| past.revision.saturating_add(1)),
            replica: String::new(),
            time: now,
            findings: bounded(findings),
            includes,
        })
    }

    /// The revision of this record that the past includes.
    fn included(&self, id: &str) -> Option<u64> {
        let includes = &self.records.get(PAST)?.includes;
        includes.iter().find(|(included, _)| included == id).map(|&(_, revision)| revision)
    }

    fn not_in_past(&self, mut own: Vec<Finding>) -> Vec<Finding> {
        own.retain_mut(|finding| {
            let in_past = self.in_past.get(&finding.key()).copied().unwrap_or(0);
            finding.count = finding.count.saturating_sub(in_past);
            finding.count > 0
        });
        own
    }
}

impl Record {
    pub fn field(&self) -> String {
        field(&self.id, self.revision)
    }
}

impl Listing {
    pub fn new(fields: &[String]) -> Self {
        let parse = |field: &String| {
            let (id, revision) = field.split_once(':')?;
            Some((id.to_owned(), revision.parse().ok()?))
        };
        let mut fields: Vec<_> = fields.iter().filter_map(parse).collect();
        fields.sort();
        Self { newest: fields.iter().cloned().collect(), fields }
    }

    fn has(&self, record: &Record) -> bool {
        self.newest.get(&record.id).is_some_and(|&newest| newest >= record.revision)
    }
}

fn field(id: &str, revision: u64) -> String {
    format!("{id}:{revision}")
}

fn is_recent(finding: &Finding, time: SystemTime) -> bool {
    time.duration_since(finding.last).unwrap_or_default() < WEEK
}

fn merge(findings: impl Iterator<Item = Finding>) -> Vec<Finding> {
    let mut merged = BTreeMap::new();
    for finding in findings {
        match merged.entry(finding.key()) {
            Entry::Vacant(place) => _ = place.insert(finding),
            Entry::Occupied(known) => known.into_mut().merge(finding),
        }
    }
    merged.into_values().collect()
}

/// Each rule keeps its most recent findings, so one that floods displaces only its own.
fn bounded(mut findings: Vec<Finding>) -> Vec<Finding> {
    if findings.len() <= MAX_FINDINGS {
        return findings;
    }
    findings.sort_by_key(|finding| Reverse(finding.last));
    let mut per_rule = BTreeMap::<_, usize>::new();
    let mut ranked = Vec::new();
    for finding in findings {
        let more_recent = per_rule.entry(finding.rule.clone()).or_default();
        ranked.push((*more_recent, finding));
        *more_recent += 1;
    }
    ranked.sort_by_key(|(more_recent, _)| *more_recent);
    let mut findings: Vec<_> = ranked.into_iter().map(|(_, finding)| finding).collect();
    let others = findings.split_off(MAX_FINDINGS).into_iter().map(Finding::for_all_others);
    merge(findings.into_iter().chain(others))
}

#[cfg(test)]
mod tests;
