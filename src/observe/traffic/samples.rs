//! Ranks senders, keys and key shapes from a sample of the commands.

use std::{hash::BuildHasher, sync::Arc, time::Instant};

use foldhash::{HashMap, quality::RandomState};
use redis_protocol::resp2::types::OwnedFrame;
use serde::Serialize;

use super::{
    coverage::{TtlCoverage, WriteKind, WriteWeights},
    pacing::{self, Pacing},
    ranking::{LISTED, Ranked, Ranking},
};
use crate::{
    command::Role,
    guard::{Client, ShapeFolder},
    observe::{Sender, payload::Payload},
    session::Exchange,
};

/// A key shape on one endpoint.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct EndpointShape {
    pub shape: String,
    pub endpoint: Option<Arc<str>>,
}

/// One key, without its name.
#[derive(Debug, Clone, Serialize)]
pub struct HotKeyRow {
    #[serde(flatten)]
    pub shape: EndpointShape,
    /// Tells keys of one shape apart. It is part of a hash whose seed never leaves the process, so
    /// a guess at the key cannot be checked against it.
    pub tag: String,
    pub db: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct ShapeCoverage {
    #[serde(flatten)]
    pub shape: EndpointShape,
    /// About how many writes the last ten minutes had.
    pub writes: u64,
    /// `None` if nothing was written, or if the keys were gone when they were checked.
    pub ttl: Option<TtlCoverage>,
}

/// Senders and key shapes, ranked by their bytes in about the last hour.
#[derive(Debug, Serialize)]
pub struct ByBytes {
    pub clients: Vec<Ranked<Sender>>,
    pub shapes: Vec<Ranked<EndpointShape>>,
}

/// A request to ask the server for the TTL of a key that was just written.
pub struct TtlCheck {
    pub due: Instant,
    pub key: Vec<u8>,
    shape_id: u64,
    login: u64,
    write: WriteKind,
    weight: f64,
}

/// Bounds the cost of a huge MGET.
const KEYS_PER_COMMAND: usize = 16;
/// Bounds the memory of checks that wait.
const MAX_CHECKED_KEY: usize = 4096;
/// A key that was sampled no more often than this may have been sampled by chance.
const CHANCE_SAMPLES: f64 = 3.0;
/// The least share of all key accesses that makes a key hot.
const HOT_SHARE: f64 = 0.01;
/// How many shapes that are written without expiry are listed ahead of the busiest.
const LISTED_WITHOUT_EXPIRY: usize = 50;

#[derive(Default)]
pub struct Samples {
    pub pacing: Pacing,
    hasher: RandomState,
    folder: ShapeFolder,
    clients: Ranking<Sender>,
    keys: Ranking<HotKeyRow>,
    shapes: Ranking<EndpointShape>,
    /// Keys without expiry stay in Redis after their writer has stopped, so this decays slowly.
    writes: Ranking<(EndpointShape, WriteWeights), 600>,
    written: ByteRankings,
    read: ByteRankings,
}

#[derive(Default)]
struct ByteRankings {
    clients: Ranking<Sender, 3600>,
    shapes: Ranking<EndpointShape, 3600>,
}

impl Samples {
    pub fn add(&mut self, exchange: &Exchange, weight: f64, now: Instant) -> Vec<TtlCheck> {
        let Exchange { command, client, .. } = *exchange;
        let folds = self.folder.folds();
        let reply = exchange.reply.filter(|reply| !reply.is_error());
        let Payload { written, read } = reply
            .map(|reply| Payload::of(command.spec, exchange.size as u64, reply.size as u64))
            .unwrap_or_default();
        let (written, read) = (written as f64 * weight, read as f64 * weight);

        let id = self.hasher.hash_one(Sender::group_of(client));
        let sender = || Sender::from(client).grouped();
        // During its handshake a client is only partly known, and would show as another sender.
        if !matches!(command.spec.role, Role::Auth | Role::Hello | Role::SetName | Role::SetInfo) {
            self.clients.add(id, weight, sender);
        }
        for (ranking, bytes) in [(&mut self.written, written), (&mut self.read, read)] {
            if bytes > 0.0 {
                ranking.clients.add(id, bytes, sender);
            }
        }

        let keys = command.keys().take(KEYS_PER_COMMAND).count() as f64;
        let mut shape = EndpointShape { shape: String::new(), endpoint: client.endpoint.clone() };
        for key in command.keys().take(KEYS_PER_COMMAND) {
            self.folder.write_shape(key, &mut shape.shape);
            let id = self.hasher.hash_one((&client.endpoint, client.db, key));
            self.keys.add(id, weight, || HotKeyRow {
                shape: shape.clone(),
                tag: format!("{:04x}", id as u16),
                db: client.db,
            });
            let id = self.hasher.hash_one(&shape);
            self.shapes.add(id, weight, || shape.clone());
            for (ranking, bytes) in [(&mut self.written, written), (&mut self.read, read)] {
                if bytes > 0.0 {
                    ranking.shapes.add(id, bytes / keys, || shape.clone());
                }
            }
        }

        let (mut budget, mut checks) = (0..KEYS_PER_COMMAND, Vec::new());
        command.for_each_change(exchange.reply.as_ref(), |key, change| {
            if let Some(write) = budget.next().and_then(|_| WriteKind::of(exchange, change)) {
                self.folder.write_shape(key, &mut shape.shape);
                checks.extend(self.add_write(client, key, &shape, write, weight, now));
            }
        });
        if self.folder.folds() != folds {
            self.refold();
        }
        checks
    }

    /// `reply` is `None` if the server could not be asked.
    pub fn add_check(&mut self, check: &TtlCheck, reply: Option<&OwnedFrame>) {
        match (reply, self.writes.get_mut(check.shape_id)) {
            (Some(&OwnedFrame::Integer(pttl)), Some((_, writes))) => {
                writes.add_check(check.write, check.weight, pttl);
            }
            (Some(OwnedFrame::Error(error)), _) if error.starts_with("NOPERM") => {
                self.pacing.pause(check.login, check.due);
            }
            _ => {}
        }
    }

    pub fn advance(&mut self, second: u64) {
        self.clients.advance(second, |_, _| {});
        self.keys.advance(second, |_, _| {});
        self.shapes.advance(second, |_, _| {});
        self.writes.advance(second, |(_, writes), factor| writes.decay(factor));
        for bytes in [&mut self.written, &mut self.read] {
            bytes.clients.advance(second, |_, _| {});
            bytes.shapes.advance(second, |_, _| {});
        }
    }

    pub fn clients(&self) -> Vec<Ranked<Sender>> {
        self.clients.top()
    }

    pub fn hot_keys(&self) -> Vec<Ranked<HotKeyRow>> {
        let hot = self.keys.ranked(CHANCE_SAMPLES).take_while(|key| key.share >= HOT_SHARE);
        hot.take(LISTED).map(|key| key.map(HotKeyRow::clone)).collect()
    }

    /// The bytes that were written, and those that were read.
    pub fn by_bytes(&self) -> [ByBytes; 2] {
        [&self.written, &self.read]
            .map(|bytes| ByBytes { clients: bytes.clients.top(), shapes: bytes.shapes.top() })
    }

    /// The shapes with the most writes without expiry, and then the busiest of the others. The
    /// number is that of all shapes that are written without expiry.
    pub fn shapes(&self) -> (Vec<Ranked<ShapeCoverage>>, usize) {
        let mut all = HashMap::<&EndpointShape, Ranked<ShapeCoverage>>::default();
        let unwritten =
            |shape: &EndpointShape| ShapeCoverage { shape: shape.clone(), writes: 0, ttl: None };
        all.extend(self.shapes.ranked(0.0).map(|used| (used.item, used.map(unwritten))));
        for Ranked { item: (shape, writes), total, .. } in self.writes.ranked(0.0) {
            let idle = || Ranked { item: unwritten(shape), total: 0, per_second: 0.0, share: 0.0 };
            let row = &mut all.entry(shape).or_insert_with(idle).item;
            (row.writes, row.ttl) = (total.max(1), writes.coverage());
        }

        let mut rows: Vec<_> = all.into_values().collect();
        rows.sort_by(|a, b| {
            (b.item.writes_without_expiry().total_cmp(&a.item.writes_without_expiry()))
                .then(b.per_second.total_cmp(&a.per_second))
                .then_with(|| a.item.shape.shape.cmp(&b.item.shape.shape))
        });
        let without_expiry = rows.partition_point(|row| row.item.writes_without_expiry() > 0.0);
        rows.truncate(without_expiry + LISTED);
        rows.drain(without_expiry.min(LISTED_WITHOUT_EXPIRY)..without_expiry);
        (rows, without_expiry)
    }

    fn add_write(
        &mut self,
        client: &Client,
        key: &[u8],
        shape: &EndpointShape,
        write: WriteKind,
        weight: f64,
        now: Instant,
    ) -> Option<TtlCheck> {
        let is_checkable = key.len() <= MAX_CHECKED_KEY
            && !(write == WriteKind::UnderPolicy && self.pacing.is_too_early_for(client, key));
        let density = if is_checkable { self.pacing.density(client, now) } else { 0.0 };
        let shape_id = self.hasher.hash_one(shape);
        let (_, writes) =
            self.writes.add(shape_id, weight, || (shape.clone(), WriteWeights::default()));
        let weight = writes.add(write, weight, density)?;
        let (due, login) = (self.pacing.reserve(now), pacing::login(client));
        Some(TtlCheck { due, key: key.into(), shape_id, login, write, weight })
    }

    /// Merges the rows whose shapes differ only at a position that has just been folded.
    fn refold(&mut self) {
        let (folder, hasher) = (&self.folder, &self.hasher);
        let rename = |shape: &mut EndpointShape| {
            shape.shape = folder.refold(&shape.shape);
            hasher.hash_one(shape)
        };
        self.shapes.regroup(rename, |_, _| {});
        self.written.shapes.regroup(rename, |_, _| {});
        self.read.shapes.regroup(rename, |_, _| {});
        self.writes.regroup(|(shape, _)| rename(shape), |known, (_, writes)| known.1.merge(writes));
        self.keys.items_mut().for_each(|key| _ = rename(&mut key.shape));
    }
}

impl ShapeCoverage {
    pub fn writes_without_expiry(&self) -> f64 {
        self.ttl.map_or(0.0, |ttl| ttl.none * self.writes as f64)
    }
}
