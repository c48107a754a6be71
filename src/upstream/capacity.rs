//! How many connections the routers of all workers may have to one server, and who is next.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use slab::Slab;

/// How long a limit that was learned from the server holds. Other clients come and go.
const LEARNED_FOR: Duration = Duration::from_secs(30);

/// How long no connection is opened after the server has refused one.
const BACK_OFF: Duration = Duration::from_millis(250);

/// A router gives way to another whose client has waited this much longer than its own.
const FAIRNESS: Duration = Duration::from_millis(30);

/// The server is asked how full it is each time that this many more connections are open.
const SURVEY_STEP: usize = 16;

pub struct Capacity {
    /// `limits.upstream_connections`.
    limit: usize,
    workers: usize,
    state: Mutex<State>,
    /// Goes up when the server may have restarted.
    epoch: AtomicU32,
    keepalive_millis: AtomicU64,
}

struct State {
    /// Connections that are open or being opened.
    open: usize,
    /// Those of them that the server has answered.
    accepted: usize,
    /// What leaves the server some room under its `maxclients`, and until when that holds.
    learned: Option<(usize, Instant)>,
    /// When the server last refused a connection beside others that it had accepted.
    refused_at: Option<Instant>,
    full_until: Option<Instant>,
    /// How many connections were accepted when the server was last asked how full it is, and when.
    surveyed: (usize, Option<Instant>),
    no_survey_until: Option<Instant>,
    /// For each router, since when its first client has waited. A worker has several for a server
    /// that more than one port leads to.
    waiting_since: Slab<Option<Instant>>,
}

/// How much a connection is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Nobody waits for it yet.
    Spare,
    /// A client has waited since then.
    Waiting(Instant),
    /// Likewise, and no connection comes free, so the room that was left on the server is used too.
    Stuck(Instant),
}

impl Capacity {
    pub fn new(limit: Option<usize>, workers: usize) -> Self {
        let state = State {
            open: 0,
            accepted: 0,
            learned: None,
            refused_at: None,
            full_until: None,
            surveyed: (0, None),
            no_survey_until: None,
            waiting_since: Slab::new(),
        };
        Self {
            limit: limit.unwrap_or(usize::MAX),
            workers,
            state: Mutex::new(state),
            epoch: AtomicU32::new(0),
            keepalive_millis: AtomicU64::new(30_000),
        }
    }

    /// Whether further clients would mostly share the connections that there are.
    pub fn is_nearly_full(&self, now: Instant) -> bool {
        let state = &*self.state.lock();
        state.open >= self.room(state, now) / 4 * 3
    }

    /// Returns the number by which the router is known until it is removed.
    pub(super) fn add_router(&self) -> usize {
        self.state.lock().waiting_since.insert(None)
    }

    pub(super) fn remove_router(&self, router: usize) {
        self.state.lock().waiting_since.remove(router);
    }

    /// Counts a new connection, if there is room for it.
    pub(super) fn try_open(&self, router: usize, need: Need, now: Instant) -> bool {
        let state = &mut *self.state.lock();
        let (room, since) = match need {
            Need::Spare => (self.room(state, now) * 3 / 4, now),
            Need::Waiting(since) => (self.room(state, now), since),
            Need::Stuck(since) => (self.limit, since),
        };
        let may_open = state.open < room
            && state.full_until.is_none_or(|until| now >= until)
            && !state.has_older_waiter(router, since);
        state.open += usize::from(may_open);
        may_open
    }

    pub(super) fn handle_accepted(&self) {
        self.state.lock().accepted += 1;
    }

    /// With `is_lost`, the server closed the connection or could not be reached.
    pub(super) fn handle_closed(&self, was_accepted: bool, is_lost: bool) {
        let state = &mut *self.state.lock();
        (state.open, state.accepted) = (state.open - 1, state.accepted - usize::from(was_accepted));
        state.surveyed.0 = state.surveyed.0.min(state.accepted);
        if is_lost && state.accepted == 0 {
            // A server that is going down hangs up on new connections too, and is not full.
            (state.learned, state.refused_at, state.full_until) = (None, None, None);
            self.epoch.fetch_add(1, Relaxed);
        }
    }

    /// The server has refused a connection. Returns whether waiting for one makes sense, which it
    /// does if the proxy holds any, or lately did.
    pub(super) fn handle_full(&self, now: Instant) -> bool {
        let state = &mut *self.state.lock();
        if state.accepted > 0 {
            state.learned = Some(((state.accepted * 9 / 10).max(1), now + LEARNED_FOR));
            state.refused_at = Some(now);
        }
        let was_full = state.refused_at.is_some_and(|at| now < at + LEARNED_FOR);
        state.full_until = was_full.then_some(now + BACK_OFF);
        was_full
    }

    /// Whether the caller should ask the server how full it is.
    pub(super) fn take_survey(&self, now: Instant) -> bool {
        let state = &mut *self.state.lock();
        // A limit that binds is renewed before it lapses, or the server would fill up again.
        let lapses = state
            .learned
            .is_some_and(|(room, until)| state.open >= room && now + LEARNED_FOR / 2 > until);
        let is_due = state.accepted >= state.surveyed.0 + SURVEY_STEP
            || (lapses && state.surveyed.1.is_none_or(|at| now > at + LEARNED_FOR / 4));
        let is_due = is_due && state.no_survey_until.is_none_or(|until| now >= until);
        if is_due {
            state.surveyed = (state.accepted, Some(now));
        }
        is_due
    }

    pub(super) fn handle_survey(&self, clients: usize, maxclients: usize, now: Instant) {
        let state = &mut *self.state.lock();
        let room = (state.accepted + maxclients * 9 / 10).saturating_sub(clients);
        state.learned = Some((room.max(state.accepted * 9 / 10).max(1), now + LEARNED_FOR));
    }

    /// Asking again soon would only fill the server's ACL LOG.
    pub(super) fn handle_failed_survey(&self, now: Instant) {
        self.state.lock().no_survey_until = Some(now + LEARNED_FOR);
    }

    /// Publishes since when this router's first client has waited. Returns how many of its
    /// connections it should close, for the server's sake or for another router's.
    pub(super) fn surplus(
        &self,
        router: usize,
        since: Option<Instant>,
        held: usize,
        now: Instant,
    ) -> usize {
        let state = &mut *self.state.lock();
        state.waiting_since[router] = since;
        let is_full = state.open >= self.room(state, now);
        let gives_way = is_full && state.has_older_waiter(router, since.unwrap_or(now + FAIRNESS));
        let excess = state.accepted.saturating_sub(self.room(state, now));
        excess.div_ceil(self.workers).max(if gives_way { held.div_ceil(8) } else { 0 })
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        let state = &*self.state.lock();
        state.open < self.room(state, now)
    }

    /// How many lanes a worker may have. Most connections are kept for clients that need their own.
    pub(super) fn share_for_lanes(&self, now: Instant) -> usize {
        let state = &*self.state.lock();
        self.room(state, now) / 4 / self.workers
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }

    /// How often a connection must be used, so that the server's `timeout` does not close it.
    #[inline]
    pub(super) fn keepalive(&self) -> Duration {
        Duration::from_millis(self.keepalive_millis.load(Relaxed))
    }

    /// The server's `timeout` has closed a connection that was idle for this long.
    pub(super) fn handle_timeout(&self, idle: Duration) {
        self.keepalive_millis.fetch_min((idle.as_millis() as u64 / 4).max(250), Relaxed);
    }

    fn room(&self, state: &State, now: Instant) -> usize {
        let learned = state.learned.filter(|&(_, until)| now < until);
        learned.map_or(usize::MAX / 4, |(room, _)| room).min(self.limit)
    }
}

impl State {
    fn has_older_waiter(&self, router: usize, since: Instant) -> bool {
        let others = self.waiting_since.iter().filter(|&(other, _)| other != router);
        others.filter_map(|(_, since)| *since).any(|other| other + FAIRNESS < since)
    }
}
