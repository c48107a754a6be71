//! Tells deletions that empty a database from those that new keys make up for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use super::{Origin, RecentMap, RuleContext, fingerprint_of, window::Window};

/// The time between the two readings of DBSIZE.
pub const CHECK_TIME: Duration = Duration::from_secs(3);
/// Keys that were deleted this shortly before the first reading count as lost, like those after it.
const LEAD_TIME: Duration = Duration::from_secs(1);

/// Reads DBSIZE twice whenever an origin has deleted another `max_keys` within `period`.
pub struct Shrinkage {
    limits: Limits,
    states: Arc<RecentMap<Nodes>>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_keys: u64,
    pub period: Duration,
    /// The percentage of the database that must be lost.
    pub min_share: u64,
}

/// Keys that a command deleted.
#[derive(Clone, Copy)]
pub struct Deleted {
    pub keys: u64,
    /// False if the command only may have deleted them.
    pub is_certain: bool,
}

/// One origin's deletions in one database, on each node where it has lately deleted keys.
#[derive(Default)]
struct Nodes(Vec<State>);

/// The deletions on one node.
#[derive(Default)]
struct State {
    node: u64,
    last_deletion: Option<Instant>,
    /// The deletions that no check has covered yet.
    unchecked: Window,
    /// Those of them that are certain, and at most [`LEAD_TIME`] old.
    latest: Window,
    check: Option<Check>,
    /// What earlier checks found, while the database keeps shrinking.
    loss: Option<Loss>,
}

struct Check {
    /// By then the check has been dropped under load, if it has not ended.
    deadline: Instant,
    /// The deletions from [`LEAD_TIME`] before the check on, and the certain ones among them.
    deleted: u64,
    certain: u64,
    /// The deletions before those.
    earlier: u64,
    /// The first reading, plus the keys that had gone by then.
    size_before: Option<u64>,
}

struct Loss {
    largest_size: u64,
    deleted: u64,
    until: Instant,
}

impl Shrinkage {
    pub fn new(limits: Limits) -> Self {
        Self { limits, states: Arc::new(RecentMap::new(4096, limits.memory())) }
    }

    pub fn add(&self, cx: &mut RuleContext, key: &[u8], deleted: Deleted) {
        let (client, limits, now) = (cx.client, self.limits, cx.now);
        let (id, node) = (fingerprint_of((Origin::fingerprint(client), client.db)), client.node);
        let begins = self.states.upsert(id, now, |nodes| {
            let (state, limits) = nodes.get(node, limits, now);
            state.add(deleted, limits, now)
        });
        if !begins {
            return;
        }
        let states = self.states.clone();
        cx.confirm_later(Some(key), Duration::ZERO, &[b"DBSIZE"], move |reply, _| {
            states.modify(id, now, |nodes| {
                if let Some(check) = &mut nodes.get(node, limits, now).0.check {
                    check.size_before = size(reply).map(|size| size + check.certain);
                }
            });
            None
        });
        let (states, end) = (self.states.clone(), now + CHECK_TIME);
        cx.confirm_later(Some(key), CHECK_TIME, &[b"DBSIZE"], move |reply, _| {
            states.upsert(id, end, |nodes| {
                let (state, limits) = nodes.get(node, limits, end);
                state.conclude(size(reply), limits, end)
            })
        });
    }
}

impl Limits {
    /// How long deletions are remembered.
    fn memory(self) -> Duration {
        self.period.max(CHECK_TIME * 10)
    }
}

impl Nodes {
    /// The node's state and its part of the limits. A cluster spreads keys evenly, so each node
    /// gets an equal part of `max_keys`.
    #[inline]
    fn get(&mut self, node: u64, mut limits: Limits, now: Instant) -> (&mut State, Limits) {
        let is_recent = |last| now < last + limits.memory();
        self.0.retain(|state| state.node == node || state.last_deletion.is_some_and(is_recent));
        let at = self.0.iter().position(|state| state.node == node).unwrap_or_else(|| {
            self.0.reserve_exact(1);
            self.0.push(State { node, ..State::default() });
            self.0.len() - 1
        });
        limits.max_keys /= self.0.len() as u64;
        (&mut self.0[at], limits)
    }
}

impl State {
    /// Returns whether a check begins.
    #[inline]
    fn add(&mut self, deleted: Deleted, limits: Limits, now: Instant) -> bool {
        self.last_deletion = Some(now);
        let certain = if deleted.is_certain { deleted.keys } else { 0 };
        if let Some(check) = self.check.as_mut().filter(|check| now < check.deadline) {
            check.deleted += deleted.keys;
            check.certain += certain;
            return false;
        }
        let unchecked = self.unchecked.add(deleted.keys, limits.period, now);
        let certain = self.latest.add(certain, LEAD_TIME, now).min(unchecked);
        let begins = unchecked > limits.max_keys;
        if begins {
            let (deadline, earlier) = (now + CHECK_TIME * 5, unchecked - certain);
            self.check =
                Some(Check { deadline, deleted: certain, certain, earlier, size_before: None });
            self.unchecked = Window::default();
        }
        begins
    }

    /// Takes the second reading, and returns the detail of a finding if there is one.
    fn conclude(&mut self, size: Option<u64>, limits: Limits, now: Instant) -> Option<String> {
        let check = self.check.take()?;
        let loss = self.loss.take().filter(|loss| now < loss.until);
        let deleted = check.earlier + check.deleted + loss.as_ref().map_or(0, |loss| loss.deleted);
        let Some(size) = size else {
            return Some(format!(
                "the sender deleted {deleted} keys, and DBSIZE failed, so they may have been most of the database"
            ));
        };
        let size_before = check.size_before.unwrap_or(size + check.deleted);
        if size_before.saturating_sub(size) <= check.deleted / 2 {
            return None;
        }
        let largest_size = size_before.max(loss.map_or(0, |loss| loss.largest_size));
        let lost = (largest_size - size).min(deleted);
        let share = lost * 100 / (size + lost).max(1);
        if lost > limits.max_keys && share >= limits.min_share {
            return Some(format!(
                "the sender deleted {deleted} keys, and the database shrank by {share}%, to {size} keys"
            ));
        }
        self.loss = Some(Loss { largest_size, deleted, until: now + limits.period + CHECK_TIME });
        None
    }
}

fn size(reply: Option<&OwnedFrame>) -> Option<u64> {
    let &OwnedFrame::Integer(size) = reply? else { return None };
    // No database is this large, and the bound keeps the sums above from overflowing.
    u64::try_from(size).ok().filter(|&size| size < 1 << 48)
}
