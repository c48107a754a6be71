//! Counts commands by name, client and key shape.

use bstr::ByteSlice;

use super::{
    Period, Totals,
    expiry::ShapeUse,
    record::Record,
    suggest,
    table::{Table, ranked},
};
use crate::{
    command::Spec,
    guard::{TtlPolicies, write_shape},
    observe::Sender,
};

pub struct TrafficTally {
    pub totals: Totals,
    commands: Table<u64>,
    clients: Table<(Sender, u64)>,
    shapes: Table<ShapeUse>,
    /// False for a log of level `findings`, which lacks the EXPIRE that may have followed a write.
    has_plain_commands: bool,
    shape: String,
    identity: Vec<u8>,
}

impl TrafficTally {
    pub fn new() -> Self {
        Self {
            totals: Totals::default(),
            commands: Table::new(|&count| count),
            clients: Table::new(|&(_, count)| count),
            shapes: Table::new(ShapeUse::weight),
            has_plain_commands: false,
            shape: String::new(),
            identity: Vec::new(),
        }
    }

    pub fn count(&mut self, record: &Record, spec: &Spec) {
        let (totals, time) = (&mut self.totals, record.time);
        totals.commands += 1;
        totals.errors += u64::from(record.failed());
        let period = totals.period.get_or_insert(Period { first: time, last: time });
        *period = Period { first: period.first.min(time), last: period.last.max(time) };
        self.has_plain_commands |= record.verdict.is_none();

        *self.commands.entry(record.command().as_bytes(), || 0) += 1;

        let host = record.addr.as_deref().and_then(|address| Some(address.rsplit_once(':')?.0));
        self.identity.clear();
        for part in [host, record.user.as_deref(), record.name.as_deref(), record.lib.as_deref()] {
            self.identity.extend_from_slice(part.unwrap_or_default().as_bytes());
            self.identity.push(0xff);
        }
        self.clients.entry(&self.identity, || (record.sender(), 0)).1 += 1;

        for (position, key) in record.keys_or_shapes().iter().enumerate() {
            let shape = if record.shapes.is_empty() {
                write_shape(key, &mut self.shape);
                self.shape.as_bytes()
            } else {
                key
            };
            self.shapes.entry(shape, ShapeUse::default).note(record, spec, position);
        }
    }

    /// `policies` are those that the configuration has already.
    pub fn finish(self, policies: &TtlPolicies) -> Totals {
        let name = |name: &[u8]| name.to_str_lossy().into_owned();
        let mut shapes: Vec<_> = self.shapes.iter().map(|(key, used)| (name(key), used)).collect();
        shapes.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let by_shape = |count: fn(&ShapeUse) -> u64| {
            ranked(shapes.iter().map(|(shape, used)| (shape.clone(), count(used))))
        };
        let without_expiry =
            if self.has_plain_commands { by_shape(ShapeUse::without_expiry) } else { Vec::new() };
        let facts: Vec<_> = shapes.iter().map(|(shape, used)| used.facts(shape.clone())).collect();
        Totals {
            busiest_commands: ranked(self.commands.iter().map(|(key, &count)| (name(key), count))),
            busiest_clients: ranked(
                self.clients.iter().map(|(_, (sender, count))| (sender.to_string(), *count)),
            ),
            busiest_shapes: by_shape(|used| used.uses),
            ttl_config: suggest::ttl_config(&without_expiry, &facts, policies),
            without_expiry,
            ..self.totals
        }
    }
}
