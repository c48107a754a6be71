//! A router's connections, and what the worker has to do for them.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use slab::Slab;

use super::{
    Action, Capacity, Peer,
    connection::{Connection, Holder, State},
};
use crate::session::Context;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub usize);

pub struct Connections {
    /// Boxed, so that a burst of clients leaves no large table behind.
    table: Slab<Box<Connection>>,
    pub capacity: Arc<Capacity>,
    /// What the [`Capacity`] knows this router by.
    router: usize,
    actions: VecDeque<Action>,
    is_stopped: bool,
}

impl Connections {
    pub fn new(capacity: Arc<Capacity>) -> Self {
        let (table, router, actions) = (Slab::new(), capacity.add_router(), VecDeque::new());
        Self { table, capacity, router, actions, is_stopped: false }
    }

    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Dials for somebody who has waited `since` then, unless the cap forbids it.
    pub fn open(&mut self, holder: Holder, since: Instant, cx: &Context) -> Option<ConnectionId> {
        if self.is_stopped || !self.capacity.try_open(self.router, since) {
            return None;
        }
        let connection = Connection::new(holder, cx.shared.client_lists.load(Relaxed), cx.now);
        let id = ConnectionId(self.table.insert(Box::new(connection)));
        self.actions.push_back(Action::Connect(id));
        Some(id)
    }

    /// Has what is due written.
    #[inline]
    pub fn flush(&mut self, id: ConnectionId) {
        if self[id].has_output() && self[id].state != State::Dialing {
            self.actions.push_back(Action::Write(Peer::Server(id)));
        }
    }

    pub fn half_close(&mut self, id: ConnectionId) {
        self[id].state = State::HalfClosed;
        self.actions.push_back(Action::HalfClose(id));
    }

    /// One that is being dialled is closed when the dial ends.
    pub fn close(&mut self, id: ConnectionId) {
        match self[id].state {
            State::Dialing => self[id].holder = Holder::Nobody,
            _ => {
                self.forget(id);
                self.actions.push_back(Action::Close(Peer::Server(id)));
            }
        }
    }

    /// For one whose dial has failed.
    pub fn forget(&mut self, id: ConnectionId) {
        self.table.remove(id.0);
        self.capacity.handle_closed();
    }

    pub fn must_give_way(&self, waiting_since: Option<Instant>, now: Instant) -> bool {
        self.capacity.must_give_way(self.router, waiting_since, now)
    }

    pub fn stop_opening(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.table.get(id.0).map(Box::as_ref)
    }

    pub fn ids(&self) -> Vec<ConnectionId> {
        self.table.iter().map(|(id, _)| ConnectionId(id)).collect()
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.table[id.0]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.table[id.0]
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        self.capacity.remove_router(self.router);
    }
}
