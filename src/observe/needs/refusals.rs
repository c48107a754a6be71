//! The internal commands that a running proxy has seen refused.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{Impairment, InternalCommand, Refusal, Setup};
use crate::guard::Policy;

/// Past this many pairs of a user and a command, further refusals are not shown.
const MAX_ENTRIES: usize = 256;
/// A user that has not been refused for this long may no longer exist.
const LIFETIME: Duration = Duration::from_hours(24);

/// One endpoint's refusals. Each lasts until the same command succeeds for the same user.
pub struct Refusals {
    policy: Arc<ArcSwap<Policy>>,
    setup: Setup,
    entries: Mutex<Entries>,
    /// Spares a success the lock while nothing has been refused.
    has_entries: AtomicBool,
}

/// By user and command, the latest refusal and its time.
type Entries = BTreeMap<(Arc<str>, &'static str), (Refusal, Instant)>;

impl Refusals {
    pub fn new(policy: Arc<ArcSwap<Policy>>, setup: Setup) -> Self {
        Self { policy, setup, entries: Mutex::default(), has_entries: AtomicBool::new(false) }
    }

    /// Takes the outcome of an internal command: the text of its error, or `None` for a success.
    pub fn record(&self, user: &Arc<str>, command: &'static str, error: Option<&str>) {
        match error.map(Refusal::of) {
            None if self.has_entries.load(Relaxed) => {
                self.entries.lock().remove(&(user.clone(), command));
            }
            Some(Some(refusal)) if InternalCommand::find(command).is_some() => {
                self.add(user, command, refusal);
            }
            _ => {}
        }
    }

    /// The rules and features in use that do not fully work.
    pub fn impairments(&self) -> Vec<Impairment> {
        let mut entries = self.entries.lock();
        entries.retain(|_, (_, time)| time.elapsed() < LIFETIME);
        let users: BTreeSet<_> = entries.keys().map(|(user, _)| user).collect();
        users.into_iter().flat_map(|user| self.impairments_of(user, &entries)).collect()
    }

    /// Logs one line if the refusal is new and impairs anything.
    pub fn add(&self, user: &Arc<str>, command: &'static str, refusal: Refusal) {
        let (mut entries, key) = (self.entries.lock(), (user.clone(), command));
        if let Some(entry) = entries.get_mut(&key) {
            *entry = (refusal, Instant::now());
            return;
        }
        entries.retain(|_, (_, time)| time.elapsed() < LIFETIME);
        if entries.len() >= MAX_ENTRIES {
            return;
        }
        let describe = |entries: &Entries| super::summarize(&self.impairments_of(user, entries));
        let known = describe(&entries);
        entries.insert(key, (refusal, Instant::now()));
        self.has_entries.store(true, Relaxed);
        let mut news = describe(&entries);
        news.retain(|text| !known.contains(text));
        if !news.is_empty() {
            tracing::warn!("{}", news.join(" "));
        }
    }

    fn impairments_of(&self, user: &Arc<str>, entries: &Entries) -> Vec<Impairment> {
        let policy = self.policy.load();
        let refusal = |command: &InternalCommand| {
            entries.get(&(user.clone(), command.name)).map(|&(refusal, _)| refusal)
        };
        let mut impairments = super::impairments(&policy, user, refusal);
        impairments.retain_mut(|impairment| {
            impairment.features.retain(|feature| self.setup.uses(&policy, feature));
            !impairment.features.is_empty()
        });
        impairments
    }
}
