//! Names who fills a server's memory or holds its connections, on this proxy or in the fleet.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{
    connections::OpenConnections,
    writers::{Writer, WriterId, Writers},
};
use crate::guard::{Tallies, Tally, TallyRow, tables::OtherTallies};

const WRITTEN: &str = "written";
const WITHOUT_EXPIRY: &str = "written without an expiry";
const LATELY: &str = "written lately";
const CONNECTIONS: &str = "connections";

/// A full server causes a flood of findings, so a description is used for this long.
const REUSE_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Culprits {
    pub writers: Mutex<Writers>,
    pub connections: Mutex<OpenConnections<()>>,
    pub others: OtherTallies,
    writers_text: ReusedText,
    holder_text: ReusedText,
}

#[derive(Default)]
struct ReusedText(Mutex<Option<(Instant, String)>>);

impl Culprits {
    /// This proxy's own figures.
    pub fn tallies(&self, now: Instant) -> Tallies {
        let measures = [WRITTEN, WITHOUT_EXPIRY, LATELY, CONNECTIONS];
        measures.map(|measure| (measure.into(), self.own(measure, now))).into()
    }

    /// Names the largest writer, and the largest one of keys that cannot be evicted.
    pub fn largest_writers(&self, now: Instant) -> Option<String> {
        self.writers_text.get(now, || {
            let (written, lasting) = (self.sum(WRITTEN, now), self.sum(WITHOUT_EXPIRY, now));
            let mut text = self.through(describe(written.largest()?, "", written.total));
            if let Some(row) = lasting.largest() {
                text += &format!("; {}", describe(row, " without an expiry", written.total));
            }
            Some(text)
        })
    }

    /// Describes the writer if none has written more lately. `None` also if it is the only one
    /// ever, since it then competes with nobody.
    pub fn writer_if_busiest(&self, id: &WriterId, now: Instant) -> Option<String> {
        let (lately, own) = (self.sum(LATELY, now), self.writers.lock().row(id, 0));
        let row =
            lately.largest().filter(|it| (&it.sender, &it.shape) == (&own.sender, &own.shape))?;
        let has_rival = self.sum(WRITTEN, now).rows().len() > 1;
        has_rival.then(|| self.through(describe(row, " lately", lately.total)))
    }

    pub fn largest_holder(&self, now: Instant) -> Option<String> {
        self.holder_text.get(now, || {
            let (connections, proxies) = (self.sum(CONNECTIONS, now), self.others.proxies());
            let TallyRow { sender, amount, .. } = connections.largest()?;
            Some(format!(
                "{sender} holds {amount} of the {} connections to {proxies}",
                connections.total
            ))
        })
    }

    fn through(&self, description: String) -> String {
        format!("through {}, {description}", self.others.proxies())
    }

    fn sum(&self, measure: &str, now: Instant) -> Tally {
        self.others.add_to(self.own(measure, now), measure)
    }

    fn own(&self, measure: &str, now: Instant) -> Tally {
        let writers = |bytes: &dyn Fn(&mut Writer) -> u64| self.writers.lock().tally(bytes);
        match measure {
            WRITTEN => writers(&|it| it.bytes),
            WITHOUT_EXPIRY => writers(&|it| if it.expires_later { 0 } else { it.lasting_bytes }),
            LATELY => writers(&|it| it.recent_bytes(now)),
            _ => Tally::of(
                self.connections
                    .lock()
                    .counts()
                    .map(|(origin, count)| TallyRow::new(origin, count)),
            ),
        }
    }
}

impl ReusedText {
    fn get(&self, now: Instant, write: impl FnOnce() -> Option<String>) -> Option<String> {
        let mut known = self.0.lock();
        if known.as_ref().is_none_or(|(until, _)| now >= *until) {
            *known = write().map(|text| (now + REUSE_FOR, text));
        }
        known.as_ref().map(|(_, text)| text.clone())
    }
}

fn describe(
    TallyRow { sender, client_name, shape, amount }: &TallyRow,
    what: &str,
    total: u64,
) -> String {
    let name = client_name.as_ref().map(|name| format!(" (client {name})")).unwrap_or_default();
    let shape = shape.as_deref().unwrap_or_default();
    let percent = (amount / (total / 100).max(1)).min(100);
    format!("{sender}{name} wrote the most{what}, to {shape} ({percent}% of all bytes)")
}
