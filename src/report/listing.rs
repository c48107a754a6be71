//! Keeps the most telling of the commands that passed the filter.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use super::{
    Filter, Match, Matches,
    filter::writes,
    record::{Event, Record},
    style::quoted,
};
use crate::{command::Spec, guard::Action};

const SHOWN_KEYS: usize = 5;

pub struct Listing {
    limit: usize,
    total: u64,
    /// The first to go is first: a hot key's reads must not push out the write that is sought.
    kept: BTreeMap<(bool, SystemTime, u64), Match>,
}

impl Listing {
    pub fn new(limit: usize) -> Self {
        Self { limit, total: 0, kept: BTreeMap::new() }
    }

    pub fn add(
        &mut self,
        record: &Record,
        spec: &Spec,
        filter: &Filter,
        source: impl fmt::Display,
    ) {
        self.total += 1;
        let rank = (writes(spec), record.time, self.total);
        if self.kept.len() >= self.limit {
            match self.kept.first_entry() {
                Some(least) if *least.key() < rank => least.remove(),
                _ => return,
            };
        }
        let keys: Vec<_> = filter.wanted_keys(record).take(SHOWN_KEYS).map(quoted).collect();
        let found = Match {
            time: record.time,
            source: source.to_string(),
            sender: record.sender(),
            connection: record.conn,
            db: record.db,
            command: record.command().into(),
            more_keys: record.keys_or_shapes().len() - keys.len(),
            keys,
            outcome: outcome(record),
        };
        self.kept.insert(rank, found);
    }

    pub fn finish(self) -> Matches {
        let mut kept: Vec<_> = self.kept.into_iter().collect();
        kept.sort_by_key(|&((_, time, arrival), _)| (time, arrival));
        Matches { total: self.total, listed: kept.into_iter().map(|(_, found)| found).collect() }
    }
}

fn outcome(record: &Record) -> Option<String> {
    match record.rule_that(Action::Block) {
        Some(rule) => Some(format!("blocked by {rule}")),
        None if record.event == Event::Waiting => Some("still waiting".into()),
        None if record.noop => Some("no change".into()),
        None => record.outcome.as_deref().map(Into::into),
    }
}
