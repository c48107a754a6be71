//! Estimates who fills a server's memory, from a sample of the writes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use crate::guard::{Client, Origin, ShapeFolder, Tally, TallyRow, tables::Window};

/// The bytes that each origin has written to each key shape.
#[derive(Default)]
pub struct Writers {
    folder: ShapeFolder,
    table: HashMap<WriterId, Writer>,
    halved: Option<Instant>,
}

/// An origin and a key shape.
pub type WriterId = (Origin, String);

#[derive(Default)]
pub struct Writer {
    /// The client name, if all these writes came with the same one.
    client_name: Option<Arc<str>>,
    pub bytes: u64,
    recent_bytes: Window,
    /// Those that were written with no expiry.
    pub lasting_bytes: u64,
    /// It also sends EXPIRE for keys of this shape.
    pub expires_later: bool,
    /// What `bytes` has grown by since the server was last asked about evictions, and when that was due.
    pub unchecked_bytes: u64,
    pub checked: Option<Instant>,
}

impl Writers {
    const MAX_ENTRIES: usize = 512;
    /// Older writes count for less, since their keys may be gone.
    const HALF_LIFE: Duration = Duration::from_hours(1);
    const RECENT: Duration = Duration::from_mins(5);

    pub fn id(&mut self, client: &Client, key: &[u8]) -> WriterId {
        (Origin::of(client), self.folder.shape(key))
    }

    pub fn add(&mut self, id: WriterId, client: &Client, bytes: u64, now: Instant) -> &mut Writer {
        if now.saturating_duration_since(*self.halved.get_or_insert(now)) >= Self::HALF_LIFE {
            self.halved = Some(now);
            for writer in self.table.values_mut() {
                (writer.bytes, writer.lasting_bytes) = (writer.bytes / 2, writer.lasting_bytes / 2);
            }
        }
        if self.table.len() >= Self::MAX_ENTRIES {
            let mut entries: Vec<_> = self.table.drain().collect();
            entries.sort_unstable_by_key(|(_, writer)| writer.bytes);
            self.table.extend(entries.into_iter().skip(Self::MAX_ENTRIES / 2));
        }
        let writer = self.table.entry(id).or_default();
        if writer.bytes == 0 || writer.client_name != client.name {
            writer.client_name = client.name.clone().filter(|_| writer.bytes == 0);
        }
        writer.bytes += bytes;
        writer.unchecked_bytes += bytes;
        writer.recent_bytes.add(bytes, Self::RECENT, now);
        writer
    }

    pub fn tally(&mut self, bytes: impl Fn(&mut Writer) -> u64) -> Tally {
        let amounts: Vec<_> =
            self.table.iter_mut().map(|(id, it)| (id.clone(), bytes(it))).collect();
        Tally::of(amounts.iter().map(|(id, amount)| self.row(id, *amount)))
    }

    pub fn row(&self, id @ (origin, shape): &WriterId, amount: u64) -> TallyRow {
        let writer = self.table.get(id).filter(|_| matches!(origin, Origin::Host(..)));
        TallyRow {
            client_name: writer
                .and_then(|it| Some(it.client_name.as_ref()?.escape_debug().to_string())),
            shape: Some(self.folder.refold(shape)),
            ..TallyRow::new(origin, amount)
        }
    }
}

impl Writer {
    pub fn recent_bytes(&mut self, now: Instant) -> u64 {
        self.recent_bytes.total(Writers::RECENT, now)
    }
}
