//! Finds who else has written a key since its copy was made, as far as the folders tell.

use std::collections::{BTreeMap, HashMap};

use super::{Chosen, sender::RecordedSender};
use crate::undo::{Entry, Kind, Reader, Record};

const MAX_WRITERS: usize = 5;

pub struct LaterWriters {
    pub sender: RecordedSender,
    copied_at: (i64, u16),
    /// Each with whether that is certain. An earlier record may stand for later writes too.
    pub writers: BTreeMap<RecordedSender, bool>,
    pub has_more: bool,
}

impl LaterWriters {
    /// Returns one for each copy. No two of the copies may be of the same key.
    pub fn find(copies: &[Record], chosen: &Chosen) -> anyhow::Result<Vec<Self>> {
        let mut found: Vec<_> = copies.iter().map(Self::new).collect();
        let positions: HashMap<_, _> =
            copies.iter().map(|copy| (copy.endpoint, copy.db, copy.key)).zip(0..).collect();
        for file in chosen.files.iter().filter(|_| !copies.is_empty()) {
            let mut reader = Reader::open(&file.path, file.length)?;
            while let Some(entry) = reader.next_entry()? {
                if let Entry::Record(record) = entry
                    && !matches!(record.kind, Kind::PrefixGap | Kind::Outage)
                    && let Some(&at) = positions.get(&(record.endpoint, record.db, record.key))
                {
                    Self::add(&mut found[at], &record);
                }
            }
        }
        Ok(found)
    }

    fn new(copy: &Record) -> Self {
        let (sender, copied_at) = (RecordedSender::of(copy), (copy.time, copy.micros));
        Self { sender, copied_at, writers: BTreeMap::new(), has_more: false }
    }

    fn add(&mut self, record: &Record) {
        let is_certain = (record.time, record.micros) > self.copied_at;
        let sender = RecordedSender::of(record);
        if sender == self.sender || !(is_certain || record.until > self.copied_at.0) {
            return;
        }
        if self.writers.len() < MAX_WRITERS || self.writers.contains_key(&sender) {
            *self.writers.entry(sender).or_default() |= is_certain;
        } else {
            self.has_more = true;
        }
    }
}
