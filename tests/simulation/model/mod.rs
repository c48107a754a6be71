//! A model of a Redis server, with no sockets and no clock. `conformance` holds it against real ones.
//!
//! It is also a witness: it panics on a request that is not canonical or that the proxy must refuse,
//! and it keeps a [`Record`] of what each client's commands did.

mod commands;
mod connection;
mod data;
mod dispatch;
mod operator;
mod record;
mod resp;
pub mod scripts;
mod setup;
mod state;

pub use commands::{Spec, is_forbidden};
pub use connection::Connection;
pub use data::Keyspace;
pub use operator::Pause;
pub use record::{APP_TTL, Cause, Record, Write, owner_of, sender_of, summary};
pub use resp::{encode, parse};
pub use setup::{Access, Product, Setup, User};

use std::{collections::BTreeMap, time::Duration};

use self::{connection::Blocked, resp::Reply};

pub const DATABASES: usize = 2;

pub struct Server {
    pub setup: Setup,
    pub connections: Vec<Connection>,
    pub keyspace: Keyspace,
    pub records: Vec<Record>,
    /// Every command that has run or been refused, with its connection, if a test wants to know.
    pub log: Option<Vec<(usize, String)>>,
    /// The connections that have new output, or have closed.
    pub changed: Vec<usize>,
    /// The id of the first connection. All ids have four digits, so replies have one length.
    pub first_id: usize,
    /// What WAIT answers once the replicas have a connection's writes.
    pub replicas: i64,
    /// How many writes the replicas have, while they lag.
    pub lags_at: Option<u64>,
    pub pause: Option<Pause>,
    /// A script has run for so long that other commands are refused.
    pub is_busy: bool,
    /// An error that Lua raises keeps its line breaks, and so becomes several replies.
    pub splits_errors: bool,
    pub app_password: String,
    now: Duration,
    scripts: BTreeMap<String, String>,
    timeout: Option<Duration>,
    output_limit: Option<usize>,
    max_clients: usize,
}

impl Server {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            connections: Vec::new(),
            keyspace: Keyspace::default(),
            records: Vec::new(),
            log: None,
            changed: Vec::new(),
            first_id: 1000,
            replicas: 1,
            lags_at: None,
            pause: None,
            is_busy: false,
            splits_errors: !matches!(setup.product, Product::Redis6 | Product::Valkey),
            app_password: User::App.first_password().into(),
            now: Duration::ZERO,
            scripts: BTreeMap::new(),
            timeout: None,
            output_limit: None,
            max_clients: 10_000,
        }
    }

    /// Returns the position of the new connection.
    pub fn accept(&mut self) -> usize {
        let (at, is_full) = (self.connections.len(), self.open().count() >= self.max_clients);
        self.connections.push(Connection::new(self.setup.access, self.now));
        if is_full {
            self.say(at, Reply::error("ERR max number of clients reached"));
            self.close(at, Cause::Full);
        }
        at
    }

    pub fn receive(&mut self, at: usize, bytes: &[u8]) {
        let connection = &mut self.connections[at];
        if connection.closed.is_none() {
            connection.input.extend_from_slice(bytes);
            connection.used_at = self.now;
            self.serve(at);
        }
    }

    /// Commands that are held or blocked never run.
    pub fn close(&mut self, at: usize, cause: Cause) {
        let connection = &mut self.connections[at];
        if connection.closed.is_some() {
            return;
        }
        (connection.closed, connection.blocked) = (Some(cause), None);
        connection.input.clear();
        if !matches!(cause, Cause::HungUp | Cause::Full) {
            connection.output.clear();
        }
        self.changed.push(at);
    }

    pub fn open(&self) -> impl Iterator<Item = usize> {
        (0..self.connections.len()).filter(|&at| self.connections[at].closed.is_none())
    }

    /// How many writes the replicas have.
    pub fn replicated(&self) -> u64 {
        self.lags_at.unwrap_or(self.keyspace.offset)
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn set_time(&mut self, now: Duration) {
        (self.now, self.keyspace.now) = (now, now);
    }

    /// Does what depends on the time, and goes on with commands that were held or blocked.
    pub fn tick(&mut self) {
        for at in 0..self.connections.len() {
            let connection = &self.connections[at];
            if connection.blocked.is_some() {
                self.unblock(at);
            } else if connection.channels.is_empty()
                && self.timeout.is_some_and(|timeout| self.now > connection.used_at + timeout)
            {
                self.close(at, Cause::Timeout);
            }
        }
    }

    fn unblock(&mut self, at: usize) {
        let (db, offset) = (self.connections[at].db, self.connections[at].offset);
        let reply = match self.connections[at].blocked.clone() {
            Some(Blocked::Paused) if self.pause.is_none() => Reply::Nothing,
            Some(Blocked::Pop(key)) if self.keyspace.get(db, &key).is_some() => {
                self.run(at, &["BLPOP", &key, "0"])
            }
            Some(Blocked::Wait(_)) if offset <= self.replicated() => Reply::Integer(self.replicas),
            Some(Blocked::Wait(Some(until))) if self.now >= until => Reply::Integer(0),
            _ => return,
        };
        self.say(at, reply);
        let connection = &mut self.connections[at];
        if connection.blocked.take() != Some(Blocked::Paused) {
            connection.end_command();
        }
        connection.used_at = self.now;
        self.serve(at);
    }

    fn serve(&mut self, at: usize) {
        let (mut input, mut taken) = (std::mem::take(&mut self.connections[at].input), 0);
        while self.connections[at].is_ready()
            && let Some((words, length)) = parse(&input[taken..])
        {
            self.dispatch(at, words);
            if self.connections[at].blocked != Some(Blocked::Paused) {
                taken += length;
            }
        }
        if self.connections[at].closed.is_none() {
            input.drain(..taken);
            self.connections[at].input = input;
        }
    }

    fn say(&mut self, at: usize, reply: Reply) {
        if !self.connections[at].is_silent() {
            self.push(at, reply);
        }
    }

    /// Like [`say`](Self::say), whether replies are on or not.
    fn push(&mut self, at: usize, reply: Reply) {
        let connection = &mut self.connections[at];
        if connection.closed.is_some() {
            return;
        }
        reply.encode(connection.is_resp3, &mut connection.output);
        if self.output_limit.is_some_and(|limit| connection.output.len() > limit) {
            self.close(at, Cause::OutputLimit);
        } else if self.changed.last() != Some(&at) {
            self.changed.push(at);
        }
    }
}
