//! What the router keeps for each session, and the table of them.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    ops::{Index, IndexMut},
    time::Instant,
};

use foldhash::HashMap;
use slab::Slab;

use super::{ConnectionId, lanes::LaneId, setup::Identity};
use crate::session::{Request, Session};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub usize);

/// A session, and how its commands travel.
pub struct ClientSlot {
    pub session: Session,
    pub kind: Kind,
    pub own: Own,
    /// It has been active since its own connection was last used, which the server cannot know.
    pub is_ahead_of_own: bool,
    pub has_written_on_own: bool,
    /// That of its own connection, or of the last that it had.
    pub identity: Identity,
    /// The lane that carries its batch at the moment.
    pub lane: Option<LaneId>,
    /// Its client has given up. It stays only for that batch's replies, which may call for TTLs.
    pub ends_after_lane: bool,
    /// The lane that WAIT has to ask about its writes.
    pub write_lane: Option<LaneId>,
    /// Reads that a lane has given up. They go before the session's next request.
    pub retry: Option<Box<Request>>,
    /// It has had a large reply, so until then its reads would only hold up a lane.
    pub reads_alone_until: Instant,
    pub hold: Hold,
    /// It is among [`Pool::reclaimable`](super::pool::Pool).
    pub is_reclaimable: bool,
    /// Its requests that its own connection has not written yet.
    pub unsent: usize,
    pub buffered: usize,
    pub joined_at: Instant,
    pub waits_to_read_client: bool,
    pub waits_to_read_server: bool,
    /// Its session has ended, and the client last took some of its output at this time.
    pub flushed_at: Option<Instant>,
    timer: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Client,
    /// A client from another host, in protected mode, until the server has asked it for a password.
    Remote,
    /// A client to which nothing more can be written. Its commands are still seen through.
    Gone,
    Background,
}

/// A session's hold on a connection of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Own {
    None,
    /// It lost its connection to another client, in this [`Capacity::epoch`](super::Capacity).
    Reclaimed(u32),
    Waiting(Instant),
    Held(ConnectionId),
}

/// Under a cap, whether a session may keep its connection for any length of time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    No,
    Waiting(Instant),
    Yes,
}

#[derive(Default)]
pub struct Clients {
    /// Boxed, so that a burst of clients leaves no large table behind.
    table: Slab<Box<ClientSlot>>,
    /// Those that have a client, by [`Client::id`](crate::guard::Client).
    by_number: HashMap<u64, ClientId>,
    /// Those that something other than their own input has changed.
    changed: VecDeque<ClientId>,
    /// An entry counts only while its slot has the same time.
    timers: BinaryHeap<Reverse<(Instant, ClientId)>>,
    /// The sum of the slots' own figures.
    pub buffered: usize,
}

impl ClientSlot {
    pub fn has_client(&self) -> bool {
        self.kind != Kind::Background
    }

    /// Returns the time by which the pool knows that it still waits.
    pub fn wait(&mut self, now: Instant) -> Instant {
        self.own = Own::Waiting(now);
        now
    }

    #[inline]
    pub fn connection(&self) -> Option<ConnectionId> {
        if let Own::Held(connection) = self.own { Some(connection) } else { None }
    }
}

impl Clients {
    pub fn insert(&mut self, session: Session, kind: Kind, now: Instant) -> ClientId {
        let id = ClientId(self.table.vacant_key());
        if kind != Kind::Background {
            self.by_number.insert(session.state().client.id, id);
        }
        self.table.insert(Box::new(ClientSlot {
            session,
            kind,
            own: Own::None,
            is_ahead_of_own: false,
            has_written_on_own: false,
            identity: Identity::NotAsked,
            lane: None,
            ends_after_lane: false,
            write_lane: None,
            retry: None,
            reads_alone_until: now,
            hold: Hold::No,
            is_reclaimable: false,
            unsent: 0,
            buffered: 0,
            joined_at: now,
            waits_to_read_client: false,
            waits_to_read_server: false,
            flushed_at: None,
            timer: None,
        }));
        id
    }

    pub fn remove(&mut self, id: ClientId) -> Box<ClientSlot> {
        let slot = self.table.remove(id.0);
        if slot.has_client() {
            self.by_number.remove(&slot.session.state().client.id);
        }
        self.buffered -= slot.buffered;
        slot
    }

    pub fn find(&self, number: u64) -> Option<ClientId> {
        self.by_number.get(&number).copied()
    }

    #[inline]
    pub fn get_mut(&mut self, id: ClientId) -> Option<&mut ClientSlot> {
        self.table.get_mut(id.0).map(Box::as_mut)
    }

    /// Has the session updated before the router is next idle.
    pub fn mark_changed(&mut self, id: ClientId) {
        if self.changed.back() != Some(&id) {
            self.changed.push_back(id);
        }
    }

    #[inline]
    pub fn poll_changed(&mut self) -> Option<ClientId> {
        self.changed.pop_front()
    }

    /// Has the session updated at this time, or earlier.
    #[inline]
    pub fn set_timer(&mut self, id: ClientId, at: Instant) {
        if self[id].timer.is_none_or(|set| at < set) {
            self[id].timer = Some(at);
            self.timers.push(Reverse((at, id)));
        }
    }

    pub fn fire_timers(&mut self, now: Instant) {
        while let Some(&Reverse((at, id))) = self.timers.peek().filter(|next| next.0.0 <= now) {
            self.timers.pop();
            if self.get_mut(id).is_some_and(|slot| slot.timer.take_if(|set| *set == at).is_some()) {
                self.changed.push_back(id);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.peek().map(|next| next.0.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &ClientSlot)> {
        self.table.iter().map(|(id, slot)| (ClientId(id), &**slot))
    }

    pub fn ids(&self) -> Vec<ClientId> {
        self.iter().map(|(id, _)| id).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

impl Index<ClientId> for Clients {
    type Output = ClientSlot;

    #[inline]
    fn index(&self, id: ClientId) -> &ClientSlot {
        &self.table[id.0]
    }
}

impl IndexMut<ClientId> for Clients {
    #[inline]
    fn index_mut(&mut self, id: ClientId) -> &mut ClientSlot {
        &mut self.table[id.0]
    }
}
