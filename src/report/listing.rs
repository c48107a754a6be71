//! Lists the commands that passed the filter, and totals the keys that they deleted.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use super::{
    DeletedKeys, Filter, Match, Matches,
    input::{AuditRecord, Event},
    style::quoted,
};
use crate::{
    command::{Effect, Spec},
    guard::Action,
};

const SHOWN_KEYS: usize = 5;
const SHOWN_ARGS: usize = 200;

pub struct MatchCollector {
    limit: usize,
    total: u64,
    deleted: Option<DeletedKeys>,
    /// In the order in which they are dropped. Reads go first, so that a hot key's do not displace
    /// a write.
    kept: BTreeMap<(bool, SystemTime, u64), Match>,
}

impl MatchCollector {
    pub fn new(limit: usize) -> Self {
        Self { limit, total: 0, deleted: None, kept: BTreeMap::new() }
    }

    pub fn add(
        &mut self,
        record: &AuditRecord,
        spec: &Spec,
        filter: &Filter,
        source: impl fmt::Display,
    ) {
        self.total += 1;
        if filter.asks_for_deletes() {
            count_deleted(self.deleted.get_or_insert_default(), record, spec, filter);
        }
        let rank = (spec.writes(), record.time(), self.total);
        if self.kept.len() >= self.limit {
            match self.kept.first_entry() {
                Some(least) if *least.key() < rank => least.remove(),
                _ => return,
            };
        }
        let keys: Vec<_> = filter.wanted_keys(record).take(SHOWN_KEYS).map(quoted).collect();
        let args = record.args.iter().take(SHOWN_ARGS).map(|word| quoted(word));
        let patterns = record.prefixes.iter().map(|prefix| quoted(&[prefix, &b"*"[..]].concat()));
        let found = Match {
            time: record.time(),
            source: source.to_string(),
            sender: record.sender(),
            connection: record.conn,
            db: record.db,
            command: record.command().into(),
            more_keys: record.keys_or_shapes().len() - keys.len(),
            keys,
            args: args.chain(patterns).collect(),
            outcome: outcome(record),
            exception: record
                .exception
                .as_ref()
                .map(|used| format!("{}: {}", used.rule, used.reason)),
            instance: record.instance.as_deref().map(Into::into),
        };
        self.kept.insert(rank, found);
    }

    pub fn finish(self) -> Matches {
        let mut kept: Vec<_> = self.kept.into_iter().collect();
        kept.sort_by_key(|&((_, time, arrival), _)| (time, arrival));
        Matches {
            total: self.total,
            deleted: self.deleted,
            listed: kept.into_iter().map(|(_, found)| found).collect(),
        }
    }
}

fn count_deleted(total: &mut DeletedKeys, record: &AuditRecord, spec: &Spec, filter: &Filter) {
    if record.failed() || record.noop || record.event == Event::Waiting {
        return;
    } else if !matches!(spec.effect, Effect::Deletes(_)) {
        total.other_commands +=
            u64::from(spec.may_delete() || record.ttl_ms.is_some_and(|ttl| ttl <= 0));
        return;
    }
    // The reply says how many keys were deleted, but not which.
    let named = (record.keys_or_shapes().len() as u64).saturating_add(record.keys_omitted);
    let wanted = filter.wanted_keys(record).count() as u64;
    let (least, most) = match (record.deleted, record.outcome.as_deref()) {
        (Some(deleted), _) => (deleted, deleted),
        (None, Some("ok")) => (1, named),
        (None, _) => (0, named),
    };
    total.at_least += least.saturating_sub(named - wanted).min(wanted);
    total.at_most += most.min(wanted);
}

fn outcome(record: &AuditRecord) -> Option<String> {
    match record.rule_that(Action::Block) {
        Some(rule) => Some(format!("blocked by {rule}")),
        None if record.event == Event::Waiting => Some("still waiting".into()),
        None if record.noop => Some("no change".into()),
        None => record.outcome.as_deref().map(Into::into),
    }
}
