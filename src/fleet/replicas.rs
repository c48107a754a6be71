//! The other proxies: which of them run, and what they hold of each budget.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::shares::{Claim, Others};
use crate::observe::rfc3339;

/// A proxy that has written nothing for this long counts as stopped.
pub const MAX_SILENCE: Duration = Duration::from_secs(5);
/// What this many stopped proxies have used of a budget still counts.
const MAX_STOPPED: usize = 64;

/// What a proxy writes about itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replica {
    pub description: Description,
    /// When it was written, by the store's clock.
    pub time: Duration,
    pub has_stopped: bool,
    /// The claims on each budget that has any, by the budget's name.
    pub claims: BTreeMap<String, Vec<Claim>>,
    /// The longest period of those budgets.
    pub period: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Description {
    pub host: String,
    /// Like `policy_hash`, it is that of the first endpoint.
    pub listen: String,
    pub version: String,
    pub policy_hash: String,
    #[serde(with = "rfc3339")]
    pub started: SystemTime,
    /// Since it started.
    pub commands: u64,
    pub connections: u64,
}

/// It keeps what it has read, so a store that comes back empty does not make a proxy think that it
/// is alone.
#[derive(Default)]
pub struct Replicas {
    by_id: BTreeMap<String, Replica>,
    /// The store's time at the last reading.
    pub now: Duration,
}

impl Replicas {
    /// The others could not write during an outage either, so their silence is counted from `now`.
    pub fn resume(&mut self, now: Duration) {
        let running = self.by_id.values_mut().filter(|replica| replica.runs(self.now));
        running.for_each(|replica| replica.time = now);
    }

    /// Takes a reading. Returns the ids in it that no longer matter, for removal from the store.
    pub fn update(&mut self, now: Duration, stored: Vec<(String, Replica)>) -> Vec<String> {
        self.now = now;
        let mut ids: Vec<_> = stored.iter().map(|(id, _)| id.clone()).collect();
        for (id, mut replica) in stored {
            let known = self.by_id.get(&id).map(|known| known.time);
            // The store's clock may have been set back.
            replica.time = replica.time.max(known.unwrap_or_default()).min(now);
            self.by_id.insert(id, replica);
        }
        self.by_id.retain(|_, replica| replica.runs(now) || replica.age(now) <= replica.period);

        let stopped = self.by_id.iter().filter(|(_, replica)| !replica.runs(now));
        let mut stopped: Vec<_> = stopped.map(|(id, it)| (Reverse(it.time), id.clone())).collect();
        stopped.sort();
        stopped.iter().skip(MAX_STOPPED).for_each(|(_, id)| _ = self.by_id.remove(id));
        ids.retain(|id| !self.by_id.contains_key(id));
        ids
    }

    pub fn running(&self) -> impl Iterator<Item = (&String, &Replica)> {
        self.by_id.iter().filter(|(_, replica)| replica.runs(self.now))
    }

    /// The claims on one budget, which counts over `period`.
    pub fn claims(&self, budget: &str, period: Duration) -> Others<'_> {
        let mut others = Others::default();
        for replica in self.by_id.values() {
            let claims = replica.claims.get(budget).map_or(&[][..], Vec::as_slice);
            if replica.runs(self.now) {
                others.running.push(claims);
            } else if replica.age(self.now) <= period {
                others.stopped.push(claims);
            }
        }
        others
    }
}

impl Replica {
    pub fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(self.time)
    }

    fn runs(&self, now: Duration) -> bool {
        !self.has_stopped && self.age(now) < MAX_SILENCE
    }
}
