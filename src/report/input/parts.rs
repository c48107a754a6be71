//! Joins a long record with the `continued` records that hold the rest of its list.

use std::collections::VecDeque;

use super::{AuditRecord, Event, Place};

/// One proxy writes a record's parts together, so only the logs of several can interleave them.
const MAX_OPEN: usize = 64;
/// A longer command is passed on in several pieces.
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct RecordJoiner {
    open: VecDeque<OpenRecord>,
}

struct OpenRecord {
    /// The log's id and the connection.
    writer: (String, Option<u64>),
    file: String,
    line: u64,
    last_part: u64,
    texts: Vec<Vec<u8>>,
    bytes: usize,
}

impl RecordJoiner {
    /// Calls `whole` for each record that this one completes. Parts whose neighbours are missing
    /// are passed on as they are, so that no key is overlooked.
    pub fn add(
        &mut self,
        record: &AuditRecord,
        text: &[u8],
        place: Place,
        mut whole: impl FnMut(&AuditRecord, Place),
    ) {
        let Some(part) = record.part else { return whole(record, place) };
        let writer = (record.log_id().to_owned(), record.conn);
        let earlier = self.open.iter().position(|open| open.writer == writer);
        let mut open = match earlier.and_then(|at| self.open.remove(at)) {
            Some(open)
                if record.event == Event::Continued
                    && open.last_part.checked_add(1) == Some(part) =>
            {
                open
            }
            unrelated => {
                if let Some(open) = unrelated {
                    open.join(&mut whole);
                }
                let (file, line) = (place.file.into(), place.line);
                OpenRecord { writer, file, line, last_part: 0, texts: Vec::new(), bytes: 0 }
            }
        };
        (open.last_part, open.bytes) = (part, open.bytes + text.len());
        open.texts.push(text.to_vec());
        if !record.more || (open.bytes > MAX_BYTES && !record.split) || open.bytes > 2 * MAX_BYTES {
            return open.join(&mut whole);
        }
        if self.open.len() == MAX_OPEN
            && let Some(oldest) = self.open.pop_front()
        {
            oldest.join(&mut whole);
        }
        self.open.push_back(open);
    }

    /// Passes on the records whose last parts never came.
    pub fn finish(self, mut whole: impl FnMut(&AuditRecord, Place)) {
        self.open.iter().for_each(|open| open.join(&mut whole));
    }
}

impl OpenRecord {
    fn join(&self, whole: &mut impl FnMut(&AuditRecord, Place)) {
        let parts = self.texts.iter().filter_map(|text| AuditRecord::parse(text).ok());
        if let Some(record) = parts.reduce(AuditRecord::continued_by) {
            whole(&record, Place { file: &self.file, line: self.line });
        }
    }
}
