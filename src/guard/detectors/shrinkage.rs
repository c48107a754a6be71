//! Tells deletions that empty a database from those that new keys make up for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::guard::{
    Budget, Origin, RecentMap, RuleContext, Spender, fingerprint_of, shape, tables::Window,
};

/// The time between the two readings of DBSIZE.
pub const CHECK_TIME: Duration = Duration::from_secs(3);
/// Keys that were deleted this shortly before the first reading count as lost, like those after it.
const LEAD_TIME: Duration = Duration::from_secs(1);
/// No database is this large, and the bound keeps sums of sizes from overflowing.
const LARGEST_SIZE: u64 = 1 << 48;

/// Reads DBSIZE twice whenever an origin has deleted another `max_keys` within `period`.
pub struct Shrinkage {
    limits: Limits,
    states: Arc<RecentMap<Nodes>>,
    /// Tells how much the origin deletes through other proxies.
    budget: Arc<Budget<Window>>,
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
    pub certainty: Certainty,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Certainty {
    Certain,
    /// The command only may have deleted them.
    Possible,
    /// It deleted any number of keys up to this one. They count as gone until DBSIZE can tell.
    AtMost,
}

/// One origin's deletions in one database, on each node where it has lately deleted keys.
#[derive(Default)]
struct Nodes {
    states: Vec<State>,
    /// The shape of the latest finding, and until when more deletions of it add to that finding.
    reported: Option<(Option<String>, Instant)>,
    /// Until then the total includes an upper bound.
    is_bound_until: Option<Instant>,
}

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
    /// Those among them that are only an upper bound.
    at_most: u64,
    /// The deletions before those.
    earlier: u64,
    /// The first reading, and the keys that had gone by then.
    before: Option<(u64, u64)>,
}

/// The second reading of DBSIZE.
#[derive(Clone, Copy)]
struct Reading {
    size: Option<u64>,
    /// With a store, how many keys the origin deletes in the fleet for each on this proxy.
    fleet_factor: Option<f64>,
}

struct Loss {
    largest_size: u64,
    deleted: u64,
    until: Instant,
}

impl Shrinkage {
    pub fn new(limits: Limits, budget: Arc<Budget<Window>>) -> Self {
        Self { limits, states: Arc::new(RecentMap::new(4096, limits.memory())), budget }
    }

    pub fn add(&self, cx: &mut RuleContext, key: Option<&[u8]>, deleted: Deleted) {
        let (client, mut limits, now) = (cx.client, self.limits, cx.now);
        let (id, node) = (fingerprint_of((Origin::fingerprint(client), client.db)), client.node);
        let is_shared = self.budget.is_shared();
        if is_shared {
            let count = |spent: &mut Window, _| spent.add(deleted.keys, limits.period, now);
            self.budget.spend(Spender::origin_of(client), deleted.keys, now, count);
        }
        let begins = self.states.upsert(id, now, |nodes| {
            // However few keys follow a finding, they are checked, so that its total is complete.
            if nodes.reported.as_ref().is_some_and(|it| now < it.1 && it.0 == key.map(shape)) {
                limits.max_keys = 0;
            }
            if deleted.certainty == Certainty::AtMost {
                nodes.is_bound_until = Some(now + limits.memory());
            }
            // If the fleet goes over `max_keys`, one of its proxies goes over an equal share.
            let max_keys = limits.max_keys.min(self.budget.equal_share().into());
            let (state, limits) = nodes.get(node, Limits { max_keys, ..limits }, now);
            state.add(deleted, limits, now)
        });
        if !begins {
            return;
        }
        let states = self.states.clone();
        cx.confirm_later(key, Duration::ZERO, &[b"DBSIZE"], move |reply, _| {
            states.modify(id, now, |nodes| {
                if let Some(check) = &mut nodes.get(node, limits, now).0.check {
                    check.before = size(reply).map(|size| (size, check.certain));
                }
            });
            None
        });
        let (states, budget, end) = (self.states.clone(), self.budget.clone(), now + CHECK_TIME);
        cx.confirm_later(key, CHECK_TIME, &[b"DBSIZE"], move |reply, finding| {
            let shape = finding.key.as_deref().map(shape);
            let fleet_factor =
                is_shared.then(|| budget.fleet_factor(Spender::origin_of(&finding.client)));
            let reading = Reading { size: size(reply), fleet_factor };
            states.upsert(id, end, |nodes| nodes.conclude(node, reading, shape, limits, end))
        });
    }
}

impl Limits {
    /// How long deletions are remembered.
    fn memory(self) -> Duration {
        self.period.max(CHECK_TIME * 10)
    }
}

impl Reading {
    /// An estimate of the fleet's deletions, from those on this proxy.
    fn in_fleet(self, keys: u64) -> u64 {
        self.fleet_factor
            .map_or(keys, |factor| ((keys as f64 * factor).round() as u64).min(LARGEST_SIZE))
    }
}

impl Nodes {
    /// The node's state and its part of the limits. A cluster spreads keys evenly, so each node
    /// gets an equal part of `max_keys`.
    #[inline]
    fn get(&mut self, node: u64, mut limits: Limits, now: Instant) -> (&mut State, Limits) {
        let is_recent = |last| now < last + limits.memory();
        self.states
            .retain(|state| state.node == node || state.last_deletion.is_some_and(is_recent));
        let at = self.states.iter().position(|state| state.node == node).unwrap_or_else(|| {
            self.states.reserve_exact(1);
            self.states.push(State { node, ..State::default() });
            self.states.len() - 1
        });
        limits.max_keys /= self.states.len() as u64;
        (&mut self.states[at], limits)
    }

    /// Takes a node's second reading, and returns the detail of a finding if there is one.
    fn conclude(
        &mut self,
        node: u64,
        reading: Reading,
        shape: Option<String>,
        limits: Limits,
        now: Instant,
    ) -> Option<String> {
        let deleted: u64 = self.states.iter_mut().map(|state| state.total(limits, now)).sum();
        let (state, limits) = self.get(node, limits, now);
        let check = state.check.take()?;
        let share = state.conclude(&check, reading, limits, now);
        self.reported = share.map(|_| (shape, now + limits.period));

        let (up_to, shrank) = match self.is_bound_until.is_some_and(|until| now < until) {
            true => ("up to ", "may have shrunk"),
            false => ("", "shrank"),
        };
        let (nodes, which) = match self.states.len() {
            1 => (String::new(), "the database"),
            count => (format!(" on {count} nodes"), "one of them"),
        };
        let outcome = match reading.size {
            Some(size) => format!("{which} {shrank} by {}%, to {size} keys", share?),
            None => "DBSIZE failed, so they may have been most of the database".into(),
        };
        let proxies = if reading.fleet_factor.is_some() { "the fleet" } else { "this proxy" };
        let deleted = reading.in_fleet(deleted);
        Some(format!(
            "the sender deleted {up_to}{deleted} keys{nodes} through {proxies}, and {outcome}"
        ))
    }
}

impl State {
    /// Returns whether a check begins.
    #[inline]
    fn add(&mut self, deleted: Deleted, limits: Limits, now: Instant) -> bool {
        self.last_deletion = Some(now);
        let certain = if deleted.certainty == Certainty::Possible { 0 } else { deleted.keys };
        let is_bound = deleted.certainty == Certainty::AtMost;
        if let Some(check) = self.check.as_mut().filter(|check| now < check.deadline) {
            check.deleted += deleted.keys;
            check.certain += certain;
            check.at_most += if is_bound { deleted.keys } else { 0 };
            return false;
        }
        let unchecked = self.unchecked.add(deleted.keys, limits.period, now);
        let certain = self.latest.add(certain, LEAD_TIME, now).min(unchecked);
        let begins = unchecked > limits.max_keys;
        if begins {
            let (deadline, earlier) = (now + CHECK_TIME * 5, unchecked - certain);
            let at_most = if is_bound { certain } else { 0 };
            self.check =
                Some(Check { deadline, deleted: certain, certain, at_most, earlier, before: None });
            self.unchecked = Window::default();
        }
        begins
    }

    /// All deletions since the database began to shrink, checked or not.
    fn total(&mut self, limits: Limits, now: Instant) -> u64 {
        let loss = self.loss.as_ref().filter(|loss| now < loss.until);
        loss.map_or(0, |loss| loss.deleted)
            + self.check.as_ref().map_or(0, |check| check.earlier + check.deleted)
            + self.unchecked.total(limits.period, now)
    }

    /// Takes the second reading. Returns the percentage of the keys that was lost, if it is too high.
    fn conclude(
        &mut self,
        check: &Check,
        reading: Reading,
        limits: Limits,
        now: Instant,
    ) -> Option<u64> {
        let loss = self.loss.take().filter(|loss| now < loss.until);
        let (largest_size, earlier) = loss.map_or((0, 0), |it| (it.largest_size, it.deleted));
        let deleted = earlier + check.earlier + check.deleted;
        let until = now + limits.period + CHECK_TIME;
        let Some(size) = reading.size else {
            self.loss = Some(Loss { largest_size, deleted, until });
            return None;
        };
        let (first_size, gone) = check.before.unwrap_or((size, check.deleted));
        let size_before = first_size + reading.in_fleet(gone);
        if size_before.saturating_sub(size) <= reading.in_fleet(check.deleted - check.at_most) / 2 {
            return None;
        }
        let largest_size = size_before.max(largest_size);
        self.loss = Some(Loss { largest_size, deleted, until });
        let lost = (largest_size - size).min(reading.in_fleet(deleted));
        let share = lost * 100 / (size + lost).max(1);
        (lost > limits.max_keys && share >= limits.min_share).then_some(share)
    }
}

fn size(reply: Option<&OwnedFrame>) -> Option<u64> {
    let &OwnedFrame::Integer(size) = reply? else { return None };
    u64::try_from(size).ok().filter(|&size| size < LARGEST_SIZE)
}
