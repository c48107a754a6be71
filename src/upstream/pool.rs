//! The connections that departed clients have left, and under a cap, the clients that wait for one.
//!
//! A connection is used again only if no client has seen its id, and the server has shown that RESET
//! left it as it was when new. That takes a command on each new connection, which is sent only while
//! clients come and go.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    ClientId, ConnectionId,
    connection::{Connection, Holder},
    connections::Connections,
    setup::{Baseline, Step},
};
use crate::{guard::Share, session::Context};

/// How long a connection stays in the pool.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// An older connection is not used again, so that new clients follow a change of address.
const MAX_AGE: Duration = Duration::from_secs(30);

/// Another worker may free a connection at any time, so those who wait try this often.
const RETRY_PERIOD: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Pool {
    /// The one that was given back last is at the end.
    idle: VecDeque<ConnectionId>,
    /// How many connections are being reset.
    resetting: usize,
    /// Until then new connections are asked for their baseline.
    expects_reuse_until: Option<Instant>,
    /// Connections from before then may lead to a server that is no longer the primary.
    stale_before: Option<Instant>,
    /// Each with the time that tells whether it still waits.
    pub waiters: VecDeque<(ClientId, Instant)>,
    /// Clients that have been idle, the longest first. They may have become busy since.
    pub reclaimable: VecDeque<ClientId>,
    /// How many connections are to be closed for another worker's sake.
    pub surplus: usize,
}

impl Pool {
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        (!self.waiters.is_empty()).then(|| now + RETRY_PERIOD)
    }

    /// Whether those who wait need more connections than are about to come free.
    pub fn is_short(&self) -> bool {
        self.waiters.len() > self.resetting
    }

    /// A connection for somebody who has waited `since` then: one that is idle, or else a new one.
    pub fn take(
        &mut self,
        holder: Holder,
        since: Instant,
        connections: &mut Connections,
        cx: &Context,
    ) -> Option<ConnectionId> {
        while let Some(id) = self.idle.pop_back() {
            if self.surplus == 0 && self.may_reuse(&connections[id], cx) {
                connections[id].leave_pool(holder, cx.now);
                return Some(id);
            }
            self.close(id, connections);
        }
        let id = connections.open(holder, since, cx)?;
        if self.expects_reuse_until.is_some_and(|until| cx.now < until) {
            connections[id].ask(Step::Baseline, &[b"CLIENT", b"INFO"]);
        }
        Some(id)
    }

    /// Takes a connection on which nothing is in flight, and whose profile is up to date.
    pub fn give_back(&mut self, id: ConnectionId, connections: &mut Connections, cx: &Context) {
        let (is_stopped, connection) = (connections.is_stopped(), &mut connections[id]);
        if cx.policy.share != Share::Off && !connection.is_single_use {
            self.expects_reuse_until = Some(cx.now + MAX_AGE);
        }
        let is_known = matches!(connection.baseline, Baseline::NeedsLogin | Baseline::Open(_));
        let is_wanted = self.surplus == 0 && !is_stopped;
        if !(is_known && is_wanted && connection.is_ready() && self.may_reuse(connection, cx)) {
            return self.close(id, connections);
        }
        (connection.holder, connection.used_at) = (Holder::Pool, cx.now);
        connection.reset();
        self.resetting += 1;
        connections.flush(id);
    }

    /// The server has shown that the connection is as it was when new.
    pub fn handle_verified(&mut self, id: ConnectionId) {
        self.resetting -= 1;
        self.idle.push_back(id);
    }

    /// One of the pool's connections is about to be closed.
    pub fn forget(&mut self, id: ConnectionId) {
        match self.idle.iter().position(|&idle| idle == id) {
            Some(position) => _ = self.idle.remove(position),
            None => self.resetting -= 1,
        }
    }

    /// A client that meets a replica connects again, and expects the name to be looked up afresh.
    pub fn stop_reusing_present_connections(&mut self, now: Instant) {
        self.stale_before = Some(now);
    }

    /// Closes the surplus, and those that have been idle for long, but leaves `kept` connections open.
    pub fn expire(&mut self, kept: usize, connections: &mut Connections, now: Instant) {
        while let Some(id) = self.idle.pop_front_if(|&mut id| {
            let is_old = now > connections[id].used_at + IDLE_TIMEOUT;
            self.surplus > 0 || (is_old && connections.len() > kept)
        }) {
            self.close(id, connections);
        }
    }

    pub fn len(&self) -> usize {
        self.idle.len() + self.resetting
    }

    fn close(&mut self, id: ConnectionId, connections: &mut Connections) {
        self.surplus = self.surplus.saturating_sub(1);
        connections.close(id);
    }

    pub fn may_reuse(&self, connection: &Connection, cx: &Context) -> bool {
        cx.policy.share != Share::Off
            && !connection.is_single_use
            && connection.client_lists == cx.shared.client_lists.load(Relaxed)
            && cx.now < connection.opened_at + MAX_AGE
            && Some(connection.opened_at) > self.stale_before
    }
}
