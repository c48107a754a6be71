//! One entry of the table of findings.

use std::{
    fmt::Write,
    hash::Hash,
    time::{SystemTime, UNIX_EPOCH},
};

use foldhash::HashMap;

use super::{
    finding::{Finding, MAX_EXAMPLES, add_example, refold_example},
    instances::Instances,
};
use crate::{
    guard::{Action, Occurrence, Sha, ShapeFolder},
    observe::{Sender, sender::ip},
};

/// How many evicted findings wait for `Findings::take_added`. The rest count as `(others)` there
/// too.
const MAX_UNTAKEN: usize = 2000;
/// A finding's texts are formatted for at most this many occurrences in a second.
pub(super) const REFRESHES_PER_SECOND: u32 = 32;

/// Findings that are counted together, by their action and whether it was enforced.
pub(super) type Others = HashMap<(Action, bool), CountedFinding>;

#[derive(Debug)]
pub(super) struct CountedFinding {
    pub finding: Finding,
    /// The hash of the finding's key without its shape, which changes when a position is folded.
    pub base: u64,
    /// The occurrences since the last `Findings::take_added`.
    added: u64,
    /// How often the texts were formatted in the second of `finding.last`.
    refreshes: u32,
    /// Empty unless the sender is a service.
    pub instances: Instances,
}

impl CountedFinding {
    pub fn new(base: u64, occurrence: &Occurrence, shape: &str, time: SystemTime) -> Self {
        let finding = Finding {
            rule: occurrence.rule.id.clone(),
            action: occurrence.action,
            enforced: occurrence.enforced,
            command: occurrence.command.into(),
            shape: occurrence.key.map(|_| shape.into()),
            db: db_of(occurrence),
            script: script_of(occurrence).map(hex::encode),
            sender: Sender::from(occurrence.client).grouped(),
            addresses: Vec::new(),
            client_names: Vec::new(),
            count: 0,
            first: time,
            last: time,
            detail: String::new(),
            example: String::new(),
            harm: occurrence.rule.harm.clone(),
            fix: occurrence.rule.fix.clone(),
        };
        Self { finding, base, added: 0, refreshes: 0, instances: Instances::default() }
    }

    pub fn take_added(&mut self) -> Option<(Finding, u64)> {
        (self.added > 0).then(|| (self.finding.clone(), std::mem::take(&mut self.added)))
    }

    /// Lets `Findings::take_added` return this finding once more after its eviction.
    pub fn keep_added(&mut self, untaken: &mut Vec<(Finding, u64)>) {
        if untaken.len() < MAX_UNTAKEN {
            untaken.extend(self.take_added());
        }
    }

    pub fn count_as_others(self, others: &mut Others) {
        let kind = (self.finding.action, self.finding.enforced);
        let (finding, instances) = (self.finding.for_all_others(), Instances::default());
        Self { finding, instances, ..self }.add_to(others, kind);
    }

    pub fn add_to<K: Eq + Hash>(self, entries: &mut HashMap<K, Self>, key: K) {
        match entries.get_mut(&key) {
            Some(known) => {
                known.finding.merge(self.finding);
                known.added += self.added;
                known.instances.merge(self.instances);
            }
            None => _ = entries.insert(key, self),
        }
    }

    pub fn count(&mut self, occurrence: &Occurrence, time: SystemTime, folder: &ShapeFolder) {
        let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).map_or(0, |t| t.as_secs());
        let (finding, client) = (&mut self.finding, occurrence.client);
        // The commands of one batch have the same time, which spares most of them the conversion.
        let (before, now) =
            if finding.last == time { (0, 0) } else { (seconds(finding.last), seconds(time)) };
        finding.count += 1;
        finding.last = time;
        self.added += 1;
        if client.service.is_some() {
            let is_new_minute = before / 60 != now / 60;
            note_example(&mut finding.addresses, ip(client).as_ref(), is_new_minute);
            note_example(&mut finding.client_names, client.name.as_ref(), is_new_minute);
        }
        if before != now {
            self.refreshes = 0;
        }
        if self.refreshes < REFRESHES_PER_SECOND {
            self.refreshes += 1;
            finding.detail.clear();
            _ = write!(finding.detail, "{}", occurrence.detail);
            finding.example = refold_example(&occurrence.example.to_string(), folder);
            finding.harm.clone_from(&occurrence.rule.harm);
            finding.fix.clone_from(&occurrence.rule.fix);
        }
    }
}

/// Replaces the oldest example now and then, because instances come and go.
fn note_example<T: PartialEq + Clone>(examples: &mut Vec<T>, seen: Option<&T>, may_replace: bool) {
    let Some(seen) = seen else { return };
    if may_replace && examples.len() == MAX_EXAMPLES && !examples.contains(seen) {
        examples.remove(0);
    }
    add_example(examples, seen);
}

/// For other commands, the same mistake in two databases is one finding.
pub(super) fn db_of(occurrence: &Occurrence) -> Option<u32> {
    occurrence.client.db.filter(|_| occurrence.command == "FLUSHDB")
}

/// Two rules are about all of a client's scripts, and would otherwise have a finding for each.
pub(super) fn script_of(occurrence: &Occurrence) -> Option<Sha> {
    let is_about_all = matches!(&*occurrence.rule.id, "script-churn" | "unchecked-script");
    occurrence.script.filter(|_| !is_about_all)
}
