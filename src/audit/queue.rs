//! What passes between the workers and the writer.

use std::{
    mem,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::*},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::line::count_lines;
use crate::observe::Finding;

/// A producer hands its buffer over at this size: seldom enough to make waking the writer cheap,
/// and soon enough for the writer to find the bytes in the cache.
pub const BATCH_BYTES: usize = 256 << 10;
/// Workers pause while more than this is unwritten.
const MAX_BACKLOG: usize = 8 << 20;
const MAX_SPARE_BUFFERS: usize = 8;

#[derive(Debug, Default)]
pub struct Queue {
    pub lost: AtomicU64,
    pub failing: AtomicBool,
    behind: AtomicBool,
    state: Mutex<State>,
    has_work: Condvar,
    has_room: Notify,
}

#[derive(Debug, Default)]
pub struct Work {
    /// Whole records that lack only their version and number.
    pub batches: Vec<Vec<u8>>,
    pub findings: Option<Vec<Finding>>,
    pub reopen: bool,
    pub is_last: bool,
}

#[derive(Debug, Default)]
struct State {
    work: Work,
    backlog: usize,
    spare_buffers: Vec<Vec<u8>>,
    closed: bool,
}

impl Queue {
    /// Takes the records, and leaves an empty buffer in their place.
    pub fn hand_over(&self, records: &mut Vec<u8>) {
        let mut state = self.state.lock();
        if state.closed {
            self.lost.fetch_add(count_lines(records), Relaxed);
            return records.clear();
        }
        state.backlog += records.len();
        self.behind.store(state.backlog > MAX_BACKLOG, SeqCst);
        let batch = mem::replace(records, state.spare_buffers.pop().unwrap_or_default());
        state.work.batches.push(batch);
        drop(state);
        self.has_work.notify_one();
    }

    pub fn order(&self, add: impl FnOnce(&mut Work)) {
        add(&mut self.state.lock().work);
        self.has_work.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.has_work.notify_one();
    }

    /// All the work that there is; none if none comes within `patience`.
    pub fn take(&self, patience: Duration) -> Work {
        let mut state = self.state.lock();
        let is_idle = |State { work, closed, .. }: &mut State| {
            work.batches.is_empty() && work.findings.is_none() && !work.reopen && !*closed
        };
        self.has_work.wait_while_for(&mut state, is_idle, patience);
        Work { is_last: state.closed, ..mem::take(&mut state.work) }
    }

    /// Takes back a batch that the writer has dealt with.
    pub fn finish(&self, mut batch: Vec<u8>) {
        let mut state = self.state.lock();
        state.backlog -= batch.len();
        if state.backlog <= MAX_BACKLOG && self.behind.swap(false, SeqCst) {
            self.has_room.notify_waiters();
        }
        if state.spare_buffers.len() < MAX_SPARE_BUFFERS && batch.capacity() <= 4 * BATCH_BYTES {
            batch.clear();
            state.spare_buffers.push(batch);
        }
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.behind.load(SeqCst)
    }

    pub async fn caught_up(&self) {
        // Made before the check, so that no wake-up falls between the two.
        let room = self.has_room.notified();
        if self.is_behind() {
            room.await;
        }
    }
}
