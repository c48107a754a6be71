//! The connections to one server, and which session uses which. It has no sockets and no clock.
//!
//! ```text
//!                     ┌► its lease: a connection of its own, taken from the pool ─┐
//! client ─► session ──┤                                                           ├─► server
//!                     └► a lane: a connection that it shares with others ─────────┘
//! ```
//!
//! A [`Router`] belongs to one worker. Input enters by `handle_*`. After each input the worker
//! carries out the [`Action`]s of [`Router::poll_action`]. It calls [`Router::flush_lanes`] once
//! it has read all that was ready, so that one write carries the batches of many clients, and
//! [`Router::handle_tick`] at least as often as [`Router::is_busy`] asks.

mod capacity;
mod clients;
mod connection;
mod jobs;
mod lanes;
mod leases;
mod member;
mod pool;
mod servers;

pub use capacity::Capacity;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use slab::Slab;

use self::{connection::Connection, jobs::Jobs, lanes::Lanes, member::Member, pool::Pool};
use crate::{
    guard::Client,
    session::{Context, Task},
};

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub struct Router {
    settings: Settings,
    capacity: Arc<Capacity>,
    /// What the [`Capacity`] knows this router by.
    number: usize,
    /// Boxed, so that a burst of clients leaves no large table behind.
    members: Slab<Box<Member>>,
    /// The positions of the members that have a client, by [`Client::id`].
    by_client: HashMap<u64, usize>,
    connections: Slab<Box<Connection>>,
    pool: Pool,
    lanes: Lanes,
    jobs: Jobs,
    /// The members that depend on the time.
    ticking: Vec<usize>,
    /// The members that something other than their own input has changed.
    changed: VecDeque<usize>,
    actions: VecDeque<Action>,
    buffered: usize,
    swept_at: Instant,
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How long a client waits for a connection.
    pub connect_timeout: Duration,
    /// Whether a client is told that the server cannot be reached, or only closed.
    pub explains_outage: bool,
}

/// A position is used again only after [`Action::Close`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Client(usize),
    Server(usize),
}

pub enum Action {
    /// Call [`Router::transmit`].
    Write(Peer),
    /// [`Router::may_read`] has refused, and would not now.
    Read(Peer),
    /// Open this connection, and call [`Router::handle_connected`] or the one for a failure.
    Connect(usize),
    /// Shut this connection down for writing.
    HalfClose(usize),
    Close(Peer),
    /// Do this for the client with this id, and call [`Router::handle_task_result`].
    Run(u64, Task),
    /// A session has ended, for this reason.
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
            number: capacity.add_router(),
            capacity,
            members: Slab::new(),
            by_client: HashMap::default(),
            connections: Slab::new(),
            pool: Pool::default(),
            lanes: Lanes::default(),
            jobs: Jobs::default(),
            ticking: Vec::new(),
            changed: VecDeque::new(),
            actions: VecDeque::new(),
            buffered: 0,
            swept_at: now,
        }
    }

    #[inline]
    pub fn poll_action(&mut self, cx: &mut Context) -> Option<Action> {
        while self.actions.is_empty() {
            let member = self.changed.pop_front()?;
            self.update(member, cx);
        }
        self.actions.pop_front()
    }

    /// Whether to read from the peer now. If not, [`Action::Read`] says when.
    #[inline]
    pub fn may_read(&mut self, peer: Peer) -> bool {
        match peer {
            Peer::Client(member) => self.may_read_client(member),
            Peer::Server(connection) => self.may_read_server(connection),
        }
    }

    /// Takes what was read from a peer. No bytes mean that it has closed its side.
    #[inline]
    pub fn handle_input(&mut self, peer: Peer, bytes: &[u8], cx: &mut Context) {
        match peer {
            Peer::Client(member) => self.handle_requests(member, bytes, cx),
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
            Peer::Client(member) => self.transmit_replies(member, cx, write),
            Peer::Server(connection) => self.transmit_requests(connection, write),
        }
    }

    /// Call ten times a second, and every few milliseconds while [`is_busy`](Self::is_busy).
    pub fn handle_tick(&mut self, cx: &mut Context) {
        let sweeps = cx.now >= self.swept_at + SWEEP_PERIOD;
        if sweeps {
            self.swept_at = cx.now;
            self.sweep_members(cx);
        }
        self.tick_members(cx);
        self.tick_lanes(sweeps, cx);
        self.tick_pool(cx);
        self.run_jobs(cx);
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        !self.ticking.is_empty() || self.pool.has_waiters() || self.jobs.has_any_soon(now)
    }

    /// Whether no client is left and no TTL is still to be attached. With `checks`, neither is any
    /// finding still to be confirmed.
    pub fn is_finished(&self, checks: bool) -> bool {
        self.members.is_empty() && !self.jobs.has_any(checks)
    }

    /// Whether it is finished, and has closed every connection too.
    pub fn is_unused(&self) -> bool {
        self.is_finished(true) && self.connections.is_empty()
    }

    /// The bytes that are held for all clients.
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.count()
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Closes every client and connection at once.
    pub fn close_all(&mut self, reason: &'static str, cx: &mut Context) {
        for (position, member) in &mut self.members {
            member.session.end(reason);
            self.changed.push_back(position);
        }
        self.pool.close();
        for connection in self.connections.iter().map(|(position, _)| position).collect::<Vec<_>>()
        {
            self.close_connection(connection, cx);
        }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.capacity.remove_router(self.number);
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests need an instant to start from")]
mod tests;
