//! Who uses the server's time.
//!
//! Each sampled command gets an estimate of its cost. Every two seconds the estimates for a server
//! are corrected by its INFO commandstats, if a client has the right to that, and are then ranked.

mod cost;
mod interval;
mod stats;

pub use cost::{Cost, CostModel, Work};

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use self::{
    interval::{Heaviest, Interval, Row},
    stats::CommandStats,
};
use super::{ByServerTime, Ranking, SentCommand, pacing};
use crate::{
    command::Command,
    guard::{Action, Client, RecentMap, ServerLoad, ShapeFolder, fingerprint_of},
    observe::Sender,
    session::Exchange,
};

const INTERVAL: Duration = Duration::from_secs(2);
/// How long after its time an interval still waits for INFO, which queues behind slow commands too.
const INFO_PATIENCE: Duration = Duration::from_secs(10);
/// A server is forgotten after this long without traffic, since a cluster's nodes come and go.
const IDLE_LIMIT: Duration = Duration::from_mins(10);
/// Where nobody reads the ranking, INFO is sent only while a sender takes this part of the server's
/// time or the others wait this long.
const NOTABLE_LOAD: f64 = 0.1;
const NOTABLE_WAIT: Duration = Duration::from_millis(10);

pub struct ServerTime {
    /// The ranking is served over HTTP, so it is worth an INFO for each interval.
    pub is_shown: bool,
    model: CostModel,
    epoch: Option<Instant>,
    servers: HashMap<u64, Server>,
    /// Logins without the right to INFO, for which each try would add to the server's ACL LOG.
    refused: RecentMap<()>,
    /// The weights of these three are microseconds.
    senders: Ranking<Sender>,
    commands: Ranking<SentCommand>,
    by_roughness: Ranking<bool>,
    by_service: BTreeMap<Option<Arc<str>>, f64>,
}

/// Asks for the server's figures at the end of an interval.
pub struct InfoCheck {
    pub(super) due: Instant,
    server: u64,
    login: u64,
}

#[derive(Default)]
struct Server {
    open: Option<Interval>,
    last_end: Option<Instant>,
    stats: CommandStats,
    /// That of the last interval, until a rule takes it.
    heaviest: Option<Heaviest>,
    is_contended: bool,
}

impl ServerTime {
    /// `shape` is that of the first key.
    pub fn add(
        &mut self,
        exchange: &Exchange,
        sender: &Sender,
        shape: Option<&str>,
        weight: f64,
        now: Instant,
    ) -> Option<InfoCheck> {
        let Exchange { command, client, latency, .. } = *exchange;
        let done = exchange.verdict.filter(|verdict| verdict.enforced).map(|it| it.action);
        let reply = exchange.reply.filter(|_| done != Some(Action::Block))?;
        let (spec, server_id) = (command.spec, server_of(client));
        let operation = operation_of(&command);
        let work = Work {
            spec,
            bytes: (exchange.size + reply.size) as u64,
            latency: (!command.may_block()).then_some(latency),
            // The offset leaves room before the first reply for the time that it took.
            ended: now.saturating_duration_since(*self.epoch.get_or_insert(now)) + IDLE_LIMIT,
            weight,
            server: server_id,
            kind: fingerprint_of((server_id, sender, operation, shape)),
        };
        let cost = self.model.estimate(&work);

        let server = self.servers.entry(server_id).or_default();
        let interval = server.open.get_or_insert_with(|| {
            let sent = now.checked_sub(work.latency.unwrap_or_default()).unwrap_or(now);
            let start = server.last_end.map_or(sent, |end| end.max(sent));
            Interval { start, due: now + INTERVAL, awaits_info: false, rows: Ranking::default() }
        });
        let row = interval.rows.add(work.kind, cost.seconds(), || {
            let (sender, shape) = (sender.clone(), shape.map(Into::into));
            let sent = SentCommand { sender, command: spec.name.into(), shape };
            let is_unsized = self.model.is_unsized(spec);
            Row { sent, spec, operation, is_unsized, calls: 0.0, cost: Cost::default() }
        });
        row.calls += weight;
        row.cost.running += cost.running;
        row.cost.transfer += cost.transfer;
        row.cost.waiting += cost.waiting;

        let login = || pacing::login(client);
        let should_ask = !interval.awaits_info
            && (self.is_shown || server.is_contended)
            && !reply.is_error()
            && client.db.is_some()
            && self.refused.get(login(), now).is_none();
        interval.awaits_info |= should_ask;
        should_ask.then(|| InfoCheck { due: interval.due, server: server_id, login: login() })
    }

    /// `reply` is `None` if the server could not be asked.
    pub fn add_info(&mut self, check: &InfoCheck, reply: Option<&OwnedFrame>, now: Instant) {
        let stats = match reply {
            Some(OwnedFrame::Error(error)) => {
                if error.starts_with("NOPERM") || error.starts_with("ERR") {
                    self.refused.insert(check.login, (), now);
                }
                None
            }
            _ => reply.and_then(OwnedFrame::as_bytes).and_then(CommandStats::parse),
        };
        let open = self.servers.get(&check.server).and_then(|server| server.open.as_ref());
        if open.is_some_and(|interval| interval.due == check.due) {
            self.end_interval(check.server, stats, now.max(check.due));
        }
    }

    /// The load of the last interval, once, if this client's app took the most time in it, and
    /// mostly by this command.
    pub fn take_load(&mut self, client: &Client, command: &Command) -> Option<ServerLoad> {
        let is_meant = |it: &mut Heaviest| {
            it.operation == operation_of(command) && it.app_id == Sender::from(client).app_id()
        };
        Some(self.servers.get_mut(&server_of(client))?.heaviest.take_if(is_meant)?.load)
    }

    pub fn advance(&mut self, second: u64, now: Instant) {
        self.senders.advance(second);
        self.commands.advance(second);
        self.by_roughness.advance(second);
        let is_over = |it: &Interval| now >= it.due + INFO_PATIENCE * u32::from(it.awaits_info);
        let over = self.servers.iter().filter(|(_, it)| it.open.as_ref().is_some_and(is_over));
        for server in over.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_interval(server, None, now);
        }
        self.servers.retain(|_, server| {
            server.open.is_some() || server.last_end.is_some_and(|end| now < end + IDLE_LIMIT)
        });
    }

    pub fn ranked(&self) -> ByServerTime {
        let rough = self.by_roughness.ranked(0.0).next().is_some_and(|most| *most.item);
        ByServerTime { clients: self.senders.top(), commands: self.commands.top(), rough }
    }

    /// The seconds since the start.
    pub fn by_service(&self) -> BTreeMap<Option<Arc<str>>, f64> {
        self.by_service.clone()
    }

    pub fn refold(&mut self, folder: &ShapeFolder) {
        let refold = |sent: &mut SentCommand| {
            sent.shape = sent.shape.as_deref().map(|shape| folder.refold(shape));
            sent.id()
        };
        self.commands.regroup(refold, |_, _| {});
        let open = self.servers.values_mut().filter_map(|server| server.open.as_mut());
        open.flat_map(|it| it.rows.items_mut()).for_each(|row| _ = refold(&mut row.sent));
    }

    fn end_interval(&mut self, server: u64, stats: Option<CommandStats>, now: Instant) {
        let Some(server) = self.servers.get_mut(&server) else { return };
        let Some(Interval { start, rows, .. }) = server.open.take() else { return };
        let (mut rows, is_rough) = (Vec::from_iter(rows.into_items()), stats.is_none());
        if let Some(stats) = stats {
            interval::correct(&mut rows, &stats, &server.stats);
            server.stats = stats;
        }
        let period = now.saturating_duration_since(start);
        interval::fit(&mut rows, period);
        server.last_end = Some(now);
        server.heaviest = interval::heaviest(&rows, period, is_rough);
        server.is_contended = server.heaviest.as_ref().is_some_and(|Heaviest { load, .. }| {
            load.part_of_time() >= NOTABLE_LOAD || load.others_wait >= NOTABLE_WAIT
        });
        for Row { sent, cost, .. } in rows {
            let micros = cost.seconds() * 1e6;
            *self.by_service.entry(sent.sender.service.clone()).or_default() += cost.seconds();
            self.senders.add_sender(&sent.sender, micros);
            self.by_roughness.add(is_rough.into(), micros, || is_rough);
            self.commands.add(sent.id(), micros, || sent.clone()).sender.keep_common(&sent.sender);
        }
    }
}

impl Default for ServerTime {
    fn default() -> Self {
        Self {
            is_shown: false,
            model: CostModel::default(),
            epoch: None,
            servers: HashMap::default(),
            refused: RecentMap::new(1024, pacing::PAUSE),
            senders: Ranking::default(),
            commands: Ranking::default(),
            by_roughness: Ranking::default(),
            by_service: BTreeMap::new(),
        }
    }
}

fn operation_of(command: &Command) -> u64 {
    fingerprint_of((command.spec.id, command.arg(1).filter(|_| cost::runs_script(command.spec))))
}

fn server_of(client: &Client) -> u64 {
    fingerprint_of((&client.endpoint, client.node))
}

#[cfg(test)]
mod tests;
