//! The connections to one server, and which session uses which. It has no sockets and no clock.
//!
//! ```text
//!                     ┌► its own connection, new or from the pool ──┐
//! client ─► session ──┤                                             ├─► server
//!                     └► a lane, which it shares with other clients ┘
//! ```
//!
//! A [`Router`] belongs to one worker. Input enters by `handle_*`. After each input the worker
//! carries out the [`Action`]s of [`Router::poll_action`]. It calls [`Router::flush_lanes`] once
//! it has read all that was ready, so that one write carries the batches of many clients, and
//! [`Router::handle_tick`] ten times a second and at [`Router::poll_deadline`].

mod background;
mod capacity;
mod clients;
mod connection;
mod connections;
mod invariants;
mod lane;
mod lanes;
mod leasing;
mod pool;
mod routing;
mod servers;
mod setup;
mod slot;

pub use capacity::Capacity;
pub use connections::ConnectionId;
pub use slot::ClientId;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use self::{
    background::Background, connections::Connections, lanes::Lanes, pool::Pool, slot::Clients,
};
use crate::{
    guard::Client,
    session::{Backlog, Context, Event, Task},
};

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub struct Router {
    settings: Settings,
    clients: Clients,
    background: Background,
    connections: Connections,
    pool: Pool,
    lanes: Lanes,
    actions: VecDeque<Action>,
    swept_at: Instant,
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How long a client waits for a connection.
    pub connect_timeout: Duration,
    /// Whether a client is told that the server cannot be reached, or only closed.
    pub explains_outage: bool,
}

/// An id is used again only after [`Action::Close`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Client(ClientId),
    Server(ConnectionId),
}

pub enum Action {
    /// Call [`Router::transmit`].
    Write(Peer),
    /// [`Router::may_read`] has refused, and would not now.
    Read(Peer),
    /// Open this connection, and call [`Router::handle_connected`] or the one for a failure.
    Connect(ConnectionId),
    /// Shut this connection down for writing.
    HalfClose(ConnectionId),
    Close(Peer),
    /// Do this for the client with this [`Client::id`], and call [`Router::handle_task_result`].
    Run(u64, Task),
    /// A client's session has ended, for this reason.
    Ended(Box<Client>, &'static str),
    Notice(Notice),
}

/// What the worker logs and counts.
#[derive(Debug)]
pub enum Notice {
    /// A connection broke with commands unanswered.
    ConnectionBroke,
    /// A client was closed for want of a connection.
    NoConnection(String),
    NoLane {
        user: Arc<str>,
        cause: String,
    },
    OverLimit {
        client: Box<Client>,
        bytes: usize,
        limit: &'static str,
    },
}

impl Router {
    pub fn new(settings: Settings, capacity: Arc<Capacity>, now: Instant) -> Self {
        Self {
            settings,
            clients: Clients::default(),
            background: Background::default(),
            connections: Connections::new(capacity),
            pool: Pool::default(),
            lanes: Lanes::default(),
            actions: VecDeque::new(),
            swept_at: now,
        }
    }

    #[inline]
    pub fn poll_action(&mut self, cx: &mut Context) -> Option<Action> {
        loop {
            if let Some(action) =
                self.connections.poll_action().or_else(|| self.actions.pop_front())
            {
                return Some(action);
            }
            let client = self.clients.poll_changed()?;
            self.update(client, cx);
        }
    }

    /// When the next tick is due, if that is sooner than usual.
    pub fn poll_deadline(&self, now: Instant) -> Option<Instant> {
        let times = [self.clients.deadline(), self.lanes.deadline(now), self.pool.deadline(now)];
        times.into_iter().flatten().min()
    }

    /// Whether to read from the peer now. If not, [`Action::Read`] says when.
    #[inline]
    pub fn may_read(&mut self, peer: Peer, now: Instant) -> bool {
        match peer {
            Peer::Client(client) => self.may_read_client(client, now),
            Peer::Server(connection) => self.may_read_server(connection, now),
        }
    }

    /// Takes what was read from a peer. No bytes mean that it has closed its side.
    #[inline]
    pub fn handle_input(&mut self, peer: Peer, bytes: &[u8], cx: &mut Context) {
        match peer {
            Peer::Client(client) => self.handle_requests(client, bytes, cx),
            Peer::Server(connection) if bytes.is_empty() => self.handle_server_eof(connection, cx),
            Peer::Server(connection) => self.handle_replies(connection, bytes, cx),
        }
    }

    /// Lets `write` send what is due to a peer. It returns how much it sent, or `None` for an error.
    #[inline]
    pub fn transmit(
        &mut self,
        peer: Peer,
        cx: &mut Context,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        match peer {
            Peer::Client(client) => self.transmit_replies(client, cx, write),
            Peer::Server(connection) => self.transmit_requests(connection, write),
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        if cx.now >= self.swept_at + SWEEP_PERIOD {
            self.swept_at = cx.now;
            self.sweep_clients(cx);
        }
        self.clients.fire_timers(cx.now);
        self.tick_lanes(cx);
        self.tick_pool(cx);
    }

    /// Whether no client is left and no TTL is still to be attached. With `checks`, neither is any
    /// finding still to be confirmed.
    pub fn is_finished(&self, checks: bool, now: Instant) -> bool {
        let awaited = if checks { Backlog::Checks } else { Backlog::Required };
        let is_done = |slot: &slot::ClientSlot| {
            !slot.has_client() && slot.session.status(now).backlog < awaited
        };
        !self.background.has_orphans() && self.clients.iter().all(|(_, slot)| is_done(slot))
    }

    /// Whether it has no session and no connection left.
    pub fn is_unused(&self) -> bool {
        !self.background.has_orphans() && self.clients.is_empty() && self.connections.is_empty()
    }

    /// The bytes that are held for all clients.
    pub fn buffered(&self) -> usize {
        self.clients.buffered
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Closes every client and connection at once, and opens no more.
    pub fn close_all(&mut self, reason: &'static str, cx: &mut Context) {
        self.connections.stop_opening();
        for client in self.clients.ids() {
            self.tell(client, Event::Failed { reason, error: None }, cx);
        }
        for connection in self.connections.ids() {
            // Closing one connection may close others.
            if self.connections.get(connection).is_some() {
                self.close_connection(connection, cx);
            }
        }
    }
}
