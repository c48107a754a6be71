//! A session's scheduled procedures: those that sleep, and those that await replies.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use super::Context;
use crate::procedure::Scheduled;

/// Procedures go between a client's commands at most this often, and so in few, larger batches.
const SPACING: Duration = Duration::from_millis(25);

/// So that a burst of procedures does not hold up the worker's other clients.
const MAX_ASKING: usize = 4096;

#[derive(Default)]
pub struct Schedule {
    /// By when they are due, and then in the order in which they came.
    sleeping: BTreeMap<(Instant, u64), Scheduled>,
    /// Each with the number of replies that it still awaits, in the order of their commands.
    asking: VecDeque<(Scheduled, usize)>,
    added: u64,
    required: usize,
    not_before: Option<Instant>,
}

/// The most important kind of procedure that a session still has to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    None,
    Checks,
    Required,
}

impl Schedule {
    pub fn push_sleeping(&mut self, scheduled: Scheduled, cx: &mut Context) {
        cx.worker.sleeping_bytes += scheduled.bytes();
        self.required += usize::from(scheduled.is_required);
        self.added += 1;
        self.sleeping.insert((scheduled.due, self.added), scheduled);
    }

    pub fn pop_sleeping(&mut self, cx: &mut Context) -> Option<Scheduled> {
        let (_, scheduled) = self.sleeping.pop_first()?;
        cx.worker.sleeping_bytes -= scheduled.bytes();
        self.required -= usize::from(scheduled.is_required);
        Some(scheduled)
    }

    pub fn push_asking(&mut self, scheduled: Scheduled, replies: usize) {
        self.required += usize::from(scheduled.is_required);
        self.asking.push_back((scheduled, replies));
    }

    pub fn first_asking(&mut self) -> Option<&mut (Scheduled, usize)> {
        self.asking.front_mut()
    }

    pub fn pop_asking(&mut self) -> Option<Scheduled> {
        let (scheduled, _) = self.asking.pop_front()?;
        self.required -= usize::from(scheduled.is_required);
        Some(scheduled)
    }

    /// When the next may be woken.
    pub fn next_due(&self) -> Option<Instant> {
        let (&(due, _), _) = self.sleeping.first_key_value()?;
        (self.asking.len() < MAX_ASKING).then(|| self.not_before.map_or(due, |at| due.max(at)))
    }

    /// Some have just been woken.
    pub fn space_from(&mut self, now: Instant) {
        self.not_before = Some(now + SPACING);
    }

    pub fn backlog(&self) -> Backlog {
        if self.required == 0 { Backlog::Checks } else { Backlog::Required }
    }

    pub fn is_empty(&self) -> bool {
        self.sleeping.is_empty() && self.asking.is_empty()
    }
}
