//! Counts commands and bytes by command, sender and key shape.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use super::{
    Period, PolicyChange, ProxiedServer, Totals,
    counts::{self, Names, RANKED, of_names, of_ranking, sorted, top},
    described::DescribedCommand,
    expiry::ExpiryTracker,
    input::AuditRecord,
    memo::Memo,
    server_time::ServerTimeTally,
    shapes::Shapes,
    suggest::suggest,
};
use crate::{
    guard::TtlPolicies,
    observe::{
        Sender,
        payload::Payload,
        traffic::{Breakdown, EndpointShape, Ranking},
    },
};

/// The latest this many are listed.
const POLICY_CHANGES: usize = 50;
const SERVERS: usize = 1_000;

pub struct TrafficTally {
    pub totals: Totals,
    commands: Names,
    endpoints: Names,
    exceptions: Names,
    senders: Ranking<Sender>,
    written: Breakdown,
    read: Breakdown,
    server_time: ServerTimeTally,
    shapes: Shapes,
    /// What each shape folds to.
    folded: Memo<String>,
    /// The folded shapes of one command, kept to spare an allocation for each key.
    scratch: Vec<EndpointShape>,
    expiries: ExpiryTracker,
    servers: BTreeSet<ProxiedServer>,
    /// False for a log of level `findings`, which lacks the EXPIRE that may have followed a write.
    has_plain_commands: bool,
}

impl TrafficTally {
    pub fn new() -> Self {
        let breakdown = || Breakdown { clients: counts::large(), shapes: counts::large() };
        Self {
            totals: Totals::default(),
            commands: counts::large(),
            endpoints: counts::large(),
            exceptions: counts::large(),
            senders: counts::large(),
            written: breakdown(),
            read: breakdown(),
            server_time: ServerTimeTally::new(),
            shapes: Shapes::new(),
            folded: Memo::default(),
            scratch: Vec::new(),
            expiries: ExpiryTracker::default(),
            servers: BTreeSet::new(),
            has_plain_commands: false,
        }
    }

    pub fn count(&mut self, command: &DescribedCommand) {
        let &DescribedCommand { record, spec, sender, .. } = command;
        self.totals.commands += 1;
        self.totals.errors += u64::from(record.failed());
        Period::extend(&mut self.totals.period, record.time());
        self.has_plain_commands |= record.verdict.is_none() && record.exception.is_none();
        let name = record.command();
        counts::add(&mut self.commands, name, 1);
        sender.endpoint.iter().for_each(|name| *counts::add(&mut self.endpoints, name, 1));
        self.senders.add_sender(sender, 1.0);
        if let Some(used) = &record.exception {
            let row = format!("{}: {name} by {sender} ({})", used.rule, used.reason);
            counts::add(&mut self.exceptions, &row, 1);
        }

        let shapes = &mut self.scratch;
        shapes.resize(command.shapes.len(), EndpointShape { shape: String::new(), endpoint: None });
        for (position, unfolded) in command.shapes.iter().enumerate() {
            let folder = &mut self.shapes.folder;
            let shape = self.folded.get((unfolded, folder.folds()), || folder.learn(unfolded));
            self.shapes.add(shape, &self.expiries.follow(record, spec, position), None);
            shapes[position].shape.clone_from(shape);
        }
        self.server_time.add(record, spec, sender, shapes.first().map(|first| &*first.shape));
        if !record.failed() {
            let Payload { written, read } = Payload::of(spec, record.size_in, record.size_out);
            self.written.add(sender, shapes, written as f64);
            self.read.add(sender, shapes, read as f64);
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
        let mut totals = self.totals;
        totals.servers = self.servers.into_iter().collect();
        totals.exceptions_used = of_names(&self.exceptions);
        if !with_rankings {
            return totals;
        }
        self.server_time.finish(&mut totals, &self.shapes.folder);
        self.written.refold(&self.shapes.folder);
        self.read.refold(&self.shapes.folder);
        let (shapes, _) = self.shapes.finish();

        let clients = |ranking| top(of_ranking(ranking, Sender::to_string));
        let by_shape = |ranking| top(of_ranking(ranking, |it: &EndpointShape| it.shape.clone()));
        let services = (self.senders.ranked(0.0))
            .filter_map(|ranked| Some((ranked.item.service.as_deref()?.into(), ranked.total)));
        let uses = shapes.iter().map(|(shape, used)| (shape.clone(), used.usage.keys));
        let all = &mut totals.distinct;
        (totals.busiest_commands, all.commands) = top(of_names(&self.commands));
        (totals.busiest_endpoints, all.endpoints) = top(of_names(&self.endpoints));
        (totals.busiest_services, all.services) = top(sorted(services));
        (totals.busiest_clients, all.clients) = clients(&self.senders);
        (totals.busiest_shapes, all.shapes) = top(sorted(uses));
        (totals.clients_by_bytes_written, all.writers) = clients(&self.written.clients);
        (totals.clients_by_bytes_read, all.readers) = clients(&self.read.clients);
        (totals.shapes_by_bytes_written, all.shapes_written) = by_shape(&self.written.shapes);
        (totals.shapes_by_bytes_read, all.shapes_read) = by_shape(&self.read.shapes);
        if self.has_plain_commands {
            let untimed = shapes.iter().map(|(shape, used)| (shape.clone(), used.without_expiry()));
            (totals.without_expiry, all.shapes_without_expiry) = top(sorted(untimed));
            totals.ttl_config = suggest(&shapes, policies, RANKED).0;
        }
        totals
    }
}
