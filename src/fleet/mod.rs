//! Lets several proxies act as one, through a Redis of their own: the store.
//!
//! A proxy writes its whole state under its own id, and reads that of the others. It never adds to
//! a count in the store, so a write that is lost or repeated changes no sum. [`Exchange`] does this
//! in the background, and leaves the results in the rules' tables and in [`Fleet`].

mod exchange;
mod history;
mod member;
mod replicas;
mod shares;
mod store;

pub use exchange::Exchange;
pub use member::Member;
pub use store::{Connection, Request, Store};

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

use self::history::History;
use crate::{
    config::FleetConfig,
    observe::{Finding, rfc3339, traffic::Overview},
};

/// What this proxy knows of the fleet.
pub struct Fleet {
    status: Mutex<Status>,
    history: Mutex<History>,
    /// That of the other proxies. It is empty while the store fails.
    traffic: Mutex<Vec<Overview>>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Status {
    pub name: String,
    pub store: String,
    /// Why the last exchange with the store failed.
    pub error: Option<String>,
    /// When the last one succeeded.
    #[serde(serialize_with = "rfc3339::serialize_option")]
    pub last_exchange: Option<SystemTime>,
    /// Those that ran at that time, this one included.
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ReplicaStatus {
    #[serde(flatten)]
    pub description: replicas::Description,
    /// It is the proxy that answers.
    pub is_this: bool,
}

impl Fleet {
    pub fn new(config: &FleetConfig) -> Arc<Self> {
        let status = Status {
            name: config.name.clone(),
            store: config.url(),
            error: None,
            last_exchange: None,
            replicas: Vec::new(),
        };
        let history = Mutex::new(History::new(random_id()));
        Arc::new(Self { status: Mutex::new(status), history, traffic: Mutex::default() })
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Adds the findings of all other proxies, running or not, to this one's.
    pub fn findings(&self, own: Vec<Finding>, time: SystemTime) -> Vec<Finding> {
        // The copy is cheap, and keeps a large sum from holding up the exchange.
        let history = self.history.lock().clone();
        history.sum(own, time)
    }

    /// Adds the traffic of the other running proxies to this one's.
    pub fn traffic(&self, own: Overview) -> Overview {
        let others = self.traffic.lock().clone();
        if others.is_empty() {
            return own;
        }
        // The others' figures are a moment old, so the charts' last point would be too low.
        let newest = |traffic: &Overview| traffic.history.last().map(|point| point.time);
        let is_complete = others.iter().filter_map(newest).all(|time| Some(time) >= newest(&own));
        let mut merged = Overview::merge([own].into_iter().chain(others));
        if !is_complete {
            merged.history.pop();
        }
        merged
    }
}

impl Status {
    /// The commands and the open connections of the other proxies, unless the store fails.
    pub fn load_of_others(&self) -> (u64, u64) {
        let others = self.replicas.iter().filter(|it| !it.is_this && self.error.is_none());
        others.map(|it| &it.description).fold((0u64, 0u64), |(commands, connections), it| {
            (commands.saturating_add(it.commands), connections.saturating_add(it.connections))
        })
    }
}

fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
