//! Puts deleted and changed keys back from undo folders.
//!
//! The files are read twice. [`choose`] finds the one copy to use for each key, and [`restore`]
//! sends those copies to the servers in batches.

mod choose;
mod destination;
mod field_expiry;
mod filter;
mod gaps;
mod later_writers;
mod pending;
mod sender;

pub use choose::{Chosen, Prefer, choose};
pub use filter::CopyFilter;
pub use gaps::Gaps;
pub use later_writers::LaterWriters;
pub use pending::{Outcome, Present, RestoreMode};

use std::time::SystemTime;

use anyhow::Context;
use indicatif::ProgressBar;

use self::{destination::Destination, pending::PendingKey};
use super::Servers;
use crate::{
    audit::unix_millis,
    undo::{Entry, Reader, Record},
};

const BATCH_KEYS: usize = 500;
const BATCH_BYTES: usize = 1 << 20;

/// Restores the chosen copies, and tells `report` what became of each, in the order of the files.
pub async fn restore(
    chosen: &Chosen,
    servers: Servers,
    mode: RestoreMode,
    progress: &ProgressBar,
    mut report: impl FnMut(&Record, &Outcome, Option<Present>),
) -> anyhow::Result<()> {
    let mut destination = Destination::new(servers);
    let mut send = async |batch: &mut Vec<u8>| {
        let now = unix_millis(SystemTime::now());
        let mut copies: Vec<_> =
            Record::decode_batch(batch).map(|record| PendingKey::new(record, mode, now)).collect();
        let result = destination.send(&mut copies).await;
        for PendingKey { record, outcome, present, .. } in &copies {
            if let Some(outcome) = outcome {
                report(record, outcome, *present);
            }
        }
        progress.inc(copies.len() as u64);
        batch.clear();
        result
    };
    let (mut batch, mut keys) = (Vec::new(), 0);
    for file in chosen.files.iter().filter(|file| file.has_chosen()) {
        let cannot_read = || format!("cannot read {}", file.path.display());
        let mut reader = Reader::open(&file.path, file.length).with_context(cannot_read)?;
        let mut index = 0;
        while let Some(entry) = reader.next_entry().with_context(cannot_read)? {
            let Entry::Record(record) = entry else { continue };
            if file.is_chosen(index) {
                record.encode(&mut batch);
                keys += 1;
            }
            index += 1;
            if keys == BATCH_KEYS || batch.len() >= BATCH_BYTES {
                send(&mut batch).await?;
                keys = 0;
            }
        }
    }
    send(&mut batch).await
}
