//! Counts commands and bytes by command, sender and key shape.

use std::collections::{BTreeMap, BTreeSet};

use bstr::ByteSlice;

use super::{
    Period, PolicyChange, ProxiedServer, Totals,
    counts::{BoundedMap, largest, ranked},
    expiry::{KeyExpiries, RecentWrites, ShapeUse},
    input::AuditRecord,
    suggest,
};
use crate::{
    command::Spec,
    guard::{ShapeFolder, TtlPolicies},
    observe::{Sender, payload::Payload},
};

/// The latest this many are listed.
const POLICY_CHANGES: usize = 50;
const SERVERS: usize = 1_000;

pub struct TrafficTally {
    pub totals: Totals,
    commands: BoundedMap<u64>,
    senders: BoundedMap<(Sender, Volume)>,
    shapes: BoundedMap<(ShapeUse, Volume)>,
    exceptions: BoundedMap<u64>,
    servers: BTreeSet<ProxiedServer>,
    folder: ShapeFolder,
    recent_writes: RecentWrites,
    key_expiries: KeyExpiries,
    /// False for a log of level `findings`, which lacks the EXPIRE that may have followed a write.
    has_plain_commands: bool,
    shape: String,
    identity: Vec<u8>,
}

#[derive(Debug, Default, Clone, Copy)]
struct Volume {
    commands: u64,
    bytes_written: u64,
    bytes_read: u64,
}

impl TrafficTally {
    pub fn new() -> Self {
        Self {
            totals: Totals::default(),
            commands: BoundedMap::new(|&count| count),
            senders: BoundedMap::new(|(_, volume)| volume.weight()),
            // Queues are evicted last, since a TTL could be suggested for a queue that is not in
            // the table.
            shapes: BoundedMap::new(
                |(used, volume)| if used.must_stay { u64::MAX } else { volume.weight() },
            ),
            exceptions: BoundedMap::new(|&count| count),
            servers: BTreeSet::new(),
            folder: ShapeFolder::default(),
            recent_writes: RecentWrites::default(),
            key_expiries: KeyExpiries::default(),
            has_plain_commands: false,
            shape: String::new(),
            identity: Vec::new(),
        }
    }

    pub fn count(&mut self, record: &AuditRecord, spec: &Spec) {
        self.totals.commands += 1;
        self.totals.errors += u64::from(record.failed());
        Period::extend(&mut self.totals.period, record.time());
        self.has_plain_commands |= record.verdict.is_none() && record.exception.is_none();
        *self.commands.entry(record.command().as_bytes(), || 0) += 1;
        if let Some(used) = &record.exception {
            let (name, sender) = (record.command(), record.sender().grouped());
            let row = format!("{}: {name} by {sender} ({})", &*used.rule, &*used.reason);
            *self.exceptions.entry(row.as_bytes(), || 0) += 1;
        }

        let Payload { written, read } = match record.failed() {
            true => Payload::default(),
            false => Payload::of(spec, record.size_in, record.size_out),
        };
        let volume = Volume { commands: 1, bytes_written: written, bytes_read: read };
        self.count_sender(record, volume);

        let keys = record.keys_or_shapes();
        let share = |bytes: u64| bytes / keys.len() as u64;
        for (position, key) in keys.iter().enumerate() {
            if record.shapes.is_empty() {
                self.folder.write_shape(key, &mut self.shape);
            } else {
                self.shape = self.folder.learn(&key.to_str_lossy());
            }
            let (used, total) = self.shapes.entry(self.shape.as_bytes(), Default::default);
            used.note(record, spec, position, &mut self.key_expiries);
            used.needs_grace |= self.recent_writes.is_ttl_query_after_write(record, spec, key);
            total.add(Volume {
                commands: 1,
                bytes_written: share(written),
                bytes_read: share(read),
            });
        }
    }

    pub fn add_policy(&mut self, record: &AuditRecord) {
        self.totals.distinct.policy_changes += 1;
        let changes = &mut self.totals.policy_changes;
        let change = PolicyChange {
            time: record.time(),
            instance: record.instance.as_deref().map(Into::into),
            endpoint: record.endpoint.as_deref().map(Into::into),
            hash: record.hash.as_deref().map(Into::into),
            changes: record.changes.iter().map(|change| change.to_str_lossy().into()).collect(),
            rejected: record.reason.as_deref().map(Into::into),
        };
        changes.insert(changes.partition_point(|earlier| earlier.time <= change.time), change);
        changes.drain(..changes.len().saturating_sub(POLICY_CHANGES));
    }

    pub fn add_endpoint(&mut self, record: &AuditRecord) {
        if self.servers.len() < SERVERS {
            let [instance, upstream] = [&record.instance, &record.upstream]
                .map(|text| text.as_deref().unwrap_or_default().into());
            self.servers.insert(ProxiedServer {
                instance,
                endpoint: record.endpoint.as_deref().map(Into::into),
                upstream,
            });
        }
    }

    /// `policies` are those that the configuration has already.
    pub fn finish(mut self, policies: &TtlPolicies, with_rankings: bool) -> Totals {
        let mut totals = std::mem::take(&mut self.totals);
        totals.servers = std::mem::take(&mut self.servers).into_iter().collect();
        totals.exceptions_used = largest(self.exceptions.counts(|&count| count), usize::MAX);
        if with_rankings {
            totals.busiest_commands = ranked(self.commands.counts(|&count| count));
            totals.distinct.commands = self.commands.iter().count() as u64;
            self.rank_senders(&mut totals);
            self.rank_shapes(&mut totals, policies);
        }
        totals
    }

    /// The instances of one service count as one sender.
    fn count_sender(&mut self, record: &AuditRecord, volume: Volume) {
        let host = record.addr.as_deref().and_then(|address| Some(address.rsplit_once(':')?.0));
        let group = [&record.service, &record.endpoint, &record.user].map(|part| part.as_deref());
        let instance = [host, record.name.as_deref(), record.lib.as_deref()];
        self.identity.clear();
        for part in group.iter().chain(instance.iter().filter(|_| record.service.is_none())) {
            self.identity.extend_from_slice(part.unwrap_or_default().as_bytes());
            self.identity.push(0xff);
        }
        self.senders
            .entry(&self.identity, || (record.sender().grouped(), Volume::default()))
            .1
            .add(volume);
    }

    fn rank_senders(&self, totals: &mut Totals) {
        let senders = || self.senders.iter().map(|(_, entry)| entry);
        let by = |count: fn(&Volume) -> u64| {
            ranked(senders().map(|(sender, volume)| (sender.to_string(), count(volume))))
        };
        totals.busiest_clients = by(|volume| volume.commands);
        totals.clients_by_bytes_written = by(|volume| volume.bytes_written);
        totals.clients_by_bytes_read = by(|volume| volume.bytes_read);
        totals.distinct.clients = senders().count() as u64;
        totals.distinct.writers = senders().filter(|it| it.1.bytes_written > 0).count() as u64;
        totals.distinct.readers = senders().filter(|it| it.1.bytes_read > 0).count() as u64;

        let summed_by = |name: fn(&Sender) -> Option<&str>| {
            let mut sums = BTreeMap::<String, u64>::new();
            for (name, volume) in
                senders().filter_map(|(sender, volume)| Some((name(sender)?, volume)))
            {
                *sums.entry(name.into()).or_default() += volume.commands;
            }
            (sums.len() as u64, ranked(sums.into_iter()))
        };
        (totals.distinct.services, totals.busiest_services) =
            summed_by(|sender| sender.service.as_deref());
        (totals.distinct.endpoints, totals.busiest_endpoints) =
            summed_by(|sender| sender.endpoint.as_deref());
    }

    fn rank_shapes(&self, totals: &mut Totals, policies: &TtlPolicies) {
        // A shape that was counted before one of its positions folded belongs to the folded shape.
        let mut shapes = BTreeMap::<String, (ShapeUse, Volume)>::new();
        for (shape, (used, volume)) in self.shapes.iter() {
            let merged = shapes.entry(self.folder.refold(&shape.to_str_lossy())).or_default();
            merged.0.merge(used);
            merged.1.add(*volume);
        }
        let by = |count: fn(&(ShapeUse, Volume)) -> u64| {
            ranked(shapes.iter().map(|(shape, entry)| (shape.clone(), count(entry))))
        };
        totals.busiest_shapes = by(|(_, volume)| volume.commands);
        totals.shapes_by_bytes_written = by(|(_, volume)| volume.bytes_written);
        totals.shapes_by_bytes_read = by(|(_, volume)| volume.bytes_read);
        totals.distinct.shapes = shapes.len() as u64;
        let volumes = || shapes.values().map(|(_, volume)| volume);
        totals.distinct.shapes_written = volumes().filter(|it| it.bytes_written > 0).count() as u64;
        totals.distinct.shapes_read = volumes().filter(|it| it.bytes_read > 0).count() as u64;
        if self.has_plain_commands {
            let facts: Vec<_> =
                shapes.iter().map(|(shape, (used, _))| used.facts(shape.clone())).collect();
            totals.without_expiry = by(|(used, _)| used.without_expiry());
            totals.distinct.shapes_without_expiry =
                facts.iter().filter(|facts| facts.lacks_expiry).count() as u64;
            totals.ttl_config = suggest::ttl_config(&totals.without_expiry, &facts, policies);
        }
    }
}

impl Volume {
    fn add(&mut self, other: Self) {
        self.commands += other.commands;
        self.bytes_written = self.bytes_written.saturating_add(other.bytes_written);
        self.bytes_read = self.bytes_read.saturating_add(other.bytes_read);
    }

    /// A kilobyte weighs as much as a command, so that a rare large write is not dropped first.
    fn weight(&self) -> u64 {
        self.commands + self.bytes_written / 1024 + self.bytes_read / 1024
    }
}
