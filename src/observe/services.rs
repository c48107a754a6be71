//! Exact counts of each service's traffic.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::session::Traffic;

/// Each reload may bring new services. Those beyond this many are not counted.
const MAX_SERVICES: usize = 10_000;

/// One lock is enough, since a client reports about once a second.
#[derive(Debug, Default)]
pub struct ServiceTotals(Mutex<HashMap<Arc<str>, Traffic>>);

impl ServiceTotals {
    pub fn add(&self, service: &Arc<str>, traffic: Traffic) {
        let mut totals = self.0.lock();
        if let Some(total) = totals.get_mut(service) {
            total.commands += traffic.commands;
            total.errors += traffic.errors;
            total.bytes_in += traffic.bytes_in;
            total.bytes_out += traffic.bytes_out;
        } else if totals.len() < MAX_SERVICES {
            totals.insert(service.clone(), traffic);
        }
    }

    pub fn of(&self, service: &str) -> Traffic {
        self.0.lock().get(service).copied().unwrap_or_default()
    }
}
