//! Ranks senders, keys and key shapes from a sample of the commands.

use std::time::Instant;

use foldhash::HashMap;
use redis_protocol::resp2::types::OwnedFrame;

use super::{
    Breakdown, ByBytes, EndpointShape, HotKeyRow, Overview, ShapeCoverage,
    coverage::{WriteKind, WriteWeights},
    pacing::{self, Pacing},
    ranking::{LISTED, Ranked, Ranking},
    server_time::{InfoCheck, ServerTime},
};
use crate::{
    command::Role,
    guard::{Client, ShapeFolder, fingerprint_of},
    observe::{Sender, payload::Payload},
    session::Exchange,
};

/// A request to send the server a command with the rights of the client that was sampled.
pub enum Check {
    Ttl(TtlCheck),
    Info(InfoCheck),
}

/// Asks for the TTL of a key that was just written.
pub struct TtlCheck {
    due: Instant,
    key: Vec<u8>,
    /// It may have been folded by the time of the answer.
    shape: EndpointShape,
    login: u64,
    write: WriteKind,
    weight: f64,
}

/// Bounds the cost of a huge MGET.
const KEYS_PER_COMMAND: usize = 16;
/// Bounds the memory of checks that wait.
const MAX_CHECKED_KEY: usize = 4096;
const MAX_NAMED_KEY: usize = 256;
/// A key that was sampled no more often than this may have been sampled by chance.
const CHANCE_SAMPLES: f64 = 3.0;
/// The least share of all key accesses that makes a key hot.
const HOT_SHARE: f64 = 0.01;
/// Keys without expiry stay in Redis after their writer has stopped, so writes count for longer.
const WRITES_WINDOW: u64 = 600;

#[derive(Default)]
pub struct Samples {
    pub pacing: Pacing,
    pub server_time: ServerTime,
    names_keys: bool,
    folder: ShapeFolder,
    uses: Breakdown,
    keys: Ranking<HotKeyRow>,
    writes: Ranking<(EndpointShape, WriteWeights), WRITES_WINDOW>,
    written: Breakdown<3600>,
    read: Breakdown<3600>,
}

impl Check {
    pub fn due(&self) -> Instant {
        match self {
            Self::Ttl(check) => check.due,
            Self::Info(check) => check.due,
        }
    }

    pub fn command(&self) -> Vec<Vec<u8>> {
        match self {
            Self::Ttl(check) => vec![b"PTTL".into(), check.key.clone()],
            Self::Info(_) => vec![b"INFO".into(), b"commandstats".into()],
        }
    }
}

impl Samples {
    pub fn add(&mut self, exchange: &Exchange, weight: f64, now: Instant) -> Vec<Check> {
        let Exchange { command, client, .. } = *exchange;
        // During its handshake a client is only partly known, and would show as another sender.
        if matches!(command.spec.role, Role::Auth | Role::Hello | Role::SetName | Role::SetInfo) {
            return Vec::new();
        }
        let (folds, sender) = (self.folder.folds(), Sender::from(client).grouped());
        let keys = || command.keys().take(KEYS_PER_COMMAND);
        let shapes: Vec<_> = keys().map(|key| self.shape_of(client, key)).collect();
        self.uses.clients.add_sender(&sender, weight);
        for (key, shape) in keys().zip(&shapes) {
            self.uses.shapes.add_shape(shape, weight);
            self.add_key(client, key, shape, weight);
        }
        if let Some(reply) = exchange.reply.filter(|reply| !reply.is_error()) {
            let bytes = Payload::of(command.spec, exchange.size as u64, reply.size as u64);
            self.written.add(&sender, &shapes, bytes.written as f64 * weight);
            self.read.add(&sender, &shapes, bytes.read as f64 * weight);
        }

        let shape = shapes.first().map(|first| &*first.shape);
        let info = self.server_time.add(exchange, &sender, shape, weight, now);
        let (mut budget, mut checks) = (0..KEYS_PER_COMMAND, Vec::from_iter(info.map(Check::Info)));
        command.for_each_change(exchange.reply.as_ref(), |key, change| {
            if let Some(write) = budget.next().and_then(|_| WriteKind::of(exchange, change)) {
                checks.extend(self.add_write(client, key, write, weight, now).map(Check::Ttl));
            }
        });
        if self.folder.folds() != folds {
            self.refold();
        }
        checks
    }

    /// `reply` is `None` if the server could not be asked.
    pub fn add_check(&mut self, check: Check, reply: Option<&OwnedFrame>, now: Instant) {
        let mut check = match check {
            Check::Ttl(check) => check,
            Check::Info(check) => return self.server_time.add_info(&check, reply, now),
        };
        let pttl = match reply {
            Some(&OwnedFrame::Integer(pttl)) => Some(pttl),
            Some(OwnedFrame::Error(error)) if error.starts_with("NOPERM") => {
                self.pacing.pause(check.login, now);
                None
            }
            _ => None,
        };
        if let Some((_, writes)) = self.writes.get_mut(check.shape.refold(&self.folder)) {
            writes.add_check(check.write, check.weight, pttl);
        }
    }

    /// Whether hot keys are listed with their names. Turning that off forgets those that are known.
    pub fn name_keys(&mut self, names_keys: bool) {
        self.names_keys = names_keys;
        self.keys.items_mut().filter(|_| !names_keys).for_each(|row| row.key = None);
    }

    pub fn advance(&mut self, second: u64, now: Instant) {
        self.server_time.advance(second, now);
        self.uses.advance(second);
        self.keys.advance(second);
        self.written.advance(second);
        self.read.advance(second);
        let elapsed = self.writes.advance(second);
        if elapsed > 0 {
            let factor = (-(elapsed as f64) / WRITES_WINDOW as f64).exp();
            self.writes.items_mut().for_each(|(_, writes)| writes.decay(factor));
        }
    }

    /// It lacks the parts that are counted exactly.
    pub fn overview(&self) -> Overview {
        let hot = self.keys.ranked(CHANCE_SAMPLES).take_while(|key| key.share >= HOT_SHARE);
        let [bytes_written, bytes_read] = [&self.written, &self.read]
            .map(|bytes| ByBytes { clients: bytes.clients.top(), shapes: bytes.shapes.top() });
        let mut overview = Overview {
            server_time: self.server_time.ranked(),
            clients: self.uses.clients.top(),
            hot_keys: hot.take(LISTED).map(|key| key.map(HotKeyRow::clone)).collect(),
            bytes_written,
            bytes_read,
            ..Overview::default()
        };
        overview.list_shapes(self.shapes());
        overview
    }

    fn shapes(&self) -> Vec<Ranked<ShapeCoverage>> {
        let mut all = HashMap::<&EndpointShape, Ranked<ShapeCoverage>>::default();
        let unwritten =
            |shape: &EndpointShape| ShapeCoverage { shape: shape.clone(), writes: 0, ttl: None };
        all.extend(self.uses.shapes.ranked(0.0).map(|used| (used.item, used.map(unwritten))));
        for Ranked { item: (shape, writes), total, .. } in self.writes.ranked(0.0) {
            let idle = || Ranked { item: unwritten(shape), total: 0, per_second: 0.0, share: 0.0 };
            let row = &mut all.entry(shape).or_insert_with(idle).item;
            (row.writes, row.ttl) = (total, writes.coverage());
        }
        all.into_values().collect()
    }

    fn shape_of(&mut self, client: &Client, key: &[u8]) -> EndpointShape {
        EndpointShape { shape: self.folder.shape(key), endpoint: client.endpoint.clone() }
    }

    fn add_key(&mut self, client: &Client, key: &[u8], shape: &EndpointShape, weight: f64) {
        let id = fingerprint_of((&client.endpoint, client.db, key));
        let row = self.keys.add(id, weight, || HotKeyRow {
            shape: shape.clone(),
            tag: format!("{:04x}", id as u16),
            db: client.db,
            key: None,
        });
        if self.names_keys && row.key.is_none() {
            let (start, rest) = key.split_at(key.len().min(MAX_NAMED_KEY));
            let text =
                str::from_utf8(start).map_or_else(|_| start.escape_ascii().to_string(), Into::into);
            row.key = Some(text + if rest.is_empty() { "" } else { "..." });
        }
    }

    fn add_write(
        &mut self,
        client: &Client,
        key: &[u8],
        write: WriteKind,
        weight: f64,
        now: Instant,
    ) -> Option<TtlCheck> {
        let is_checkable = key.len() <= MAX_CHECKED_KEY
            && !(write == WriteKind::UnderPolicy && self.pacing.is_too_early_for(client, key));
        let density = self.pacing.density(client, now).filter(|_| is_checkable);
        let shape = self.shape_of(client, key);
        let new = || (shape.clone(), WriteWeights::default());
        let (_, writes) = self.writes.add(fingerprint_of(&shape), weight, new);
        let weight = writes.add(write, weight, density)?;
        let (due, login) = (self.pacing.reserve(now), pacing::login(client));
        Some(TtlCheck { due, key: key.into(), shape, login, write, weight })
    }

    /// Merges the rows whose shapes differ only at a position that has just been folded.
    fn refold(&mut self) {
        let folder = &self.folder;
        self.uses.refold(folder);
        self.written.refold(folder);
        self.read.refold(folder);
        self.server_time.refold(folder);
        self.writes.regroup(|it| it.0.refold(folder), |known, (_, writes)| known.1.merge(writes));
        self.keys.items_mut().for_each(|key| _ = key.shape.refold(folder));
    }
}
