//! `limits.upstream_connections`, as the routers of all workers share it for one server.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use slab::Slab;

/// A router gives way to another whose client has waited this much longer than its own.
const FAIRNESS: Duration = Duration::from_millis(30);

pub struct Capacity {
    /// Without it, every client keeps a connection of its own, and the server sets the only limit.
    cap: Option<usize>,
    workers: usize,
    state: Mutex<State>,
    /// Goes up when the server may have restarted.
    epoch: AtomicU32,
}

#[derive(Default)]
struct State {
    /// Connections that are open or being opened.
    open: usize,
    /// Those that clients may keep for any length of time.
    held: usize,
    /// For each router, since when its first client has waited. A worker has several for a server
    /// that more than one port leads to.
    waiting_since: Slab<Option<Instant>>,
}

impl Capacity {
    pub fn new(cap: Option<usize>, workers: usize) -> Self {
        Self { cap, workers, state: Mutex::default(), epoch: AtomicU32::new(0) }
    }

    /// Whether further clients would mostly share the connections that there are.
    pub fn is_nearly_full(&self) -> bool {
        self.cap.is_some_and(|cap| self.state.lock().open >= cap / 4 * 3)
    }

    #[inline]
    pub(super) fn has_cap(&self) -> bool {
        self.cap.is_some()
    }

    /// Returns the number by which the router is known until it is removed.
    pub(super) fn add_router(&self) -> usize {
        self.state.lock().waiting_since.insert(None)
    }

    pub(super) fn remove_router(&self, router: usize) {
        self.state.lock().waiting_since.remove(router);
    }

    /// Counts a new connection for somebody who has waited `since` then, if there is room for it.
    pub(super) fn try_open(&self, router: usize, since: Instant) -> bool {
        let state = &mut *self.state.lock();
        let may_open =
            self.cap.is_none_or(|cap| state.open < cap && !state.has_older_waiter(router, since));
        state.open += usize::from(may_open);
        may_open
    }

    pub(super) fn handle_closed(&self) {
        self.state.lock().open -= 1;
    }

    /// The server has closed a connection, which is about to be counted off, or could not be reached.
    pub(super) fn handle_lost(&self) {
        if self.state.lock().open == 1 {
            self.epoch.fetch_add(1, Relaxed);
        }
    }

    /// Counts a client that may keep its connection for any length of time. Others need one only
    /// briefly, so an eighth of the cap is left to them, beside what lanes may take.
    pub(super) fn try_hold(&self) -> bool {
        let state = &mut *self.state.lock();
        let most =
            |cap: usize| (cap - cap.div_ceil(8) - self.lanes_per_worker() * self.workers).max(1);
        let may_hold = self.cap.is_none_or(|cap| state.held < most(cap));
        state.held += usize::from(may_hold);
        may_hold
    }

    pub(super) fn release_hold(&self) {
        self.state.lock().held -= 1;
    }

    /// Publishes since when this router's first client has waited. Returns whether it should close
    /// connections for another router's sake.
    pub(super) fn must_give_way(
        &self,
        router: usize,
        since: Option<Instant>,
        now: Instant,
    ) -> bool {
        let state = &mut *self.state.lock();
        state.waiting_since[router] = since;
        self.cap.is_some_and(|cap| state.open >= cap)
            && state.has_older_waiter(router, since.unwrap_or(now + FAIRNESS))
    }

    pub(super) fn lanes_per_worker(&self) -> usize {
        self.cap.map_or(usize::MAX, |cap| cap / 8 / self.workers)
    }

    #[inline]
    pub(super) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }
}

impl State {
    fn has_older_waiter(&self, router: usize, since: Instant) -> bool {
        let others = self.waiting_since.iter().filter(|&(other, _)| other != router);
        others.filter_map(|(_, since)| *since).any(|other| other + FAIRNESS < since)
    }
}
