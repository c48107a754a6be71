//! The queue between the workers and the writer.

use std::{
    collections::BTreeMap,
    mem,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::*},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::line::count_lines;
use crate::observe::{Finding, FindingKey};

/// A producer hands its buffer over at this size: seldom enough to make waking the writer cheap,
/// and soon enough for the writer to find the bytes in the cache.
pub const BUFFER_BYTES: usize = 256 << 10;
/// Workers pause while more than this is unwritten.
const MAX_BACKLOG: usize = 8 << 20;
/// While the disk fails, findings past this many are counted together by rule.
const MAX_WAITING_FINDINGS: usize = 10_000;
const MAX_SPARE_BUFFERS: usize = 8;

#[derive(Debug, Default)]
pub struct Queue {
    pub lost: AtomicU64,
    pub failing: AtomicBool,
    behind: AtomicBool,
    state: Mutex<State>,
    has_work: Condvar,
    has_progressed: Condvar,
    has_room: Notify,
}

#[derive(Debug, Default)]
pub struct Work {
    /// Whole records that still have to be numbered and sealed.
    pub buffers: Vec<Vec<u8>>,
    /// The fields of `endpoint` records.
    pub endpoints: Vec<Vec<u8>>,
    pub reopen: bool,
    pub is_last: bool,
}

#[derive(Debug, Default)]
struct State {
    work: Work,
    /// Findings that wait to be recorded, each with how often it occurred since its last record.
    findings: BTreeMap<FindingKey, (Finding, u64)>,
    backlog: usize,
    spare_buffers: Vec<Vec<u8>>,
    closed: bool,
    /// The writer has written its last record.
    finished: bool,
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
        let buffer = mem::replace(records, state.spare_buffers.pop().unwrap_or_default());
        state.work.buffers.push(buffer);
        drop(state);
        self.has_work.notify_one();
    }

    pub fn add_work(&self, add: impl FnOnce(&mut Work)) {
        add(&mut self.state.lock().work);
        self.has_work.notify_one();
    }

    /// The writer collects findings on its next turn, which comes at least five times a second.
    pub fn add_findings(&self, added: Vec<(Finding, u64)>) {
        let waiting = &mut self.state.lock().findings;
        for (mut finding, mut count) in added {
            if waiting.len() >= MAX_WAITING_FINDINGS && !waiting.contains_key(&finding.key()) {
                finding = finding.for_all_others();
            }
            count += waiting.get(&finding.key()).map_or(0, |(_, earlier)| *earlier);
            waiting.insert(finding.key(), (finding, count));
        }
    }

    pub fn take_findings(&self) -> Vec<(Finding, u64)> {
        mem::take(&mut self.state.lock().findings).into_values().collect()
    }

    /// Waits until everything is written. Returns false if the writer
    /// makes no progress for as long as `timeout`.
    pub fn close(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        state.closed = true;
        self.has_work.notify_one();
        while !state.finished {
            if self.has_progressed.wait_for(&mut state, timeout).timed_out() {
                return false;
            }
        }
        true
    }

    pub fn mark_finished(&self) {
        self.state.lock().finished = true;
        self.has_progressed.notify_all();
    }

    /// Takes all waiting work. If there is none, it waits up to `timeout` for some.
    pub fn take(&self, timeout: Duration) -> Work {
        let mut state = self.state.lock();
        let is_idle = |State { work, closed, .. }: &mut State| {
            work.buffers.is_empty() && work.endpoints.is_empty() && !work.reopen && !*closed
        };
        self.has_work.wait_while_for(&mut state, is_idle, timeout);
        Work { is_last: state.closed, ..mem::take(&mut state.work) }
    }

    /// Takes back a buffer that the writer has dealt with.
    pub fn recycle(&self, mut buffer: Vec<u8>) {
        let mut state = self.state.lock();
        state.backlog -= buffer.len();
        self.has_progressed.notify_all();
        if state.backlog <= MAX_BACKLOG && self.behind.swap(false, SeqCst) {
            self.has_room.notify_waiters();
        }
        if state.spare_buffers.len() < MAX_SPARE_BUFFERS && buffer.capacity() <= 4 * BUFFER_BYTES {
            buffer.clear();
            state.spare_buffers.push(buffer);
        }
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.behind.load(SeqCst)
    }

    pub async fn caught_up(&self) {
        // The future is created before the check, so that a wake-up between the two is not lost.
        let room = self.has_room.notified();
        if self.is_behind() {
            room.await;
        }
    }
}
