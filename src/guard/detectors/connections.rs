//! Counts the open connections of each origin.

use foldhash::HashMap;

use crate::guard::{Client, ConnectionEvent, Origin};

/// Connections beyond this many are not counted.
const MAX_CONNECTIONS: usize = 100_000;

/// Holds a `T` for each origin while that has a connection open.
#[derive(Default)]
pub struct OpenConnections<T> {
    /// A client that logs in again stays with the origin that it was counted under.
    origins: HashMap<u64, Origin>,
    counts: HashMap<Origin, (u64, T)>,
}

impl<T: Default> OpenConnections<T> {
    /// Returns how many connections the origin has now, and its `T`, if the event changed that.
    pub fn record(
        &mut self,
        client: &Client,
        origin: fn(&Client) -> Origin,
        event: ConnectionEvent,
    ) -> Option<(u64, &mut T)> {
        let (count, value) = match event {
            ConnectionEvent::Established if self.origins.len() < MAX_CONNECTIONS => {
                let origin = self.origins.entry(client.id).or_insert(origin(client));
                let entry = self.counts.entry(origin.clone()).or_default();
                entry.0 += 1;
                entry
            }
            ConnectionEvent::Closed { .. } => {
                let origin = self.origins.remove(&client.id)?;
                let entry = self.counts.remove(&origin).filter(|(count, _)| *count > 1)?;
                self.counts.entry(origin).or_insert((entry.0 - 1, entry.1))
            }
            _ => return None,
        };
        Some((*count, value))
    }

    /// Each origin, and the number of its connections.
    pub fn counts(&self) -> impl Iterator<Item = (&Origin, u64)> {
        self.counts.iter().map(|(origin, (count, _))| (origin, *count))
    }
}
