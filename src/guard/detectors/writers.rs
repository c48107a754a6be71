//! Estimates who fills a server's memory, from a sample of the writes.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use crate::guard::{Client, Origin, ShapeFolder, tables::Window};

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
    bytes: u64,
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

    /// Describes the writer if none has written more lately. `None` also if it is the only one
    /// ever, since it then competes with nobody.
    pub fn describe_if_busiest(&mut self, id: &WriterId, now: Instant) -> Option<String> {
        let recent = |writer: &mut Writer| writer.recent_bytes.total(Self::RECENT, now);
        let own = recent(self.table.get_mut(id)?);
        let all: Vec<_> = self.table.values_mut().map(recent).collect();
        let is_busiest = all.len() > 1 && all.iter().all(|&bytes| bytes <= own);
        is_busiest.then(|| self.describe(id, " lately", own, all.iter().sum()))
    }

    /// Names the largest writer, and the largest one of keys that cannot be evicted.
    pub fn describe_largest(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total = self.table.values().map(|writer| writer.bytes).sum();
        let mut name_largest = |what: &str, bytes: fn(&Writer) -> u64| {
            let largest = self.table.iter().map(|(id, it)| (id, bytes(it))).max_by_key(|it| it.1);
            let Some((id, bytes @ 1..)) = largest else { return Ok(()) };
            write!(f, "; {}", self.describe(id, what, bytes, total))
        };
        name_largest("", |writer| writer.bytes)?;
        name_largest(" without an expiry", |it| if it.expires_later { 0 } else { it.lasting_bytes })
    }

    fn describe(&self, id: &WriterId, what: &str, bytes: u64, total: u64) -> String {
        let (origin, shape) = (&id.0, self.folder.refold(&id.1));
        let percent = (bytes / (total / 100).max(1)).min(100);
        let name = match (origin, self.table.get(id).and_then(|it| it.client_name.as_ref())) {
            (Origin::Host(..), Some(name)) => format!(" (client {})", name.escape_debug()),
            _ => String::new(),
        };
        format!("{origin}{name} wrote the most{what}, to {shape} ({percent}% of all bytes)")
    }
}
