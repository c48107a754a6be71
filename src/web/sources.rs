//! What the HTTP endpoint shows.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;

use crate::{
    audit::Audit,
    fleet::Fleet,
    guard::Policy,
    observe::{Finding, Telemetry, needs::Refusals, traffic::Overview},
};

pub struct Sources {
    pub telemetry: Telemetry,
    pub audit: Option<Arc<Audit>>,
    pub fleet: Option<Arc<Fleet>>,
    /// At least one.
    pub endpoints: Vec<Endpoint>,
}

/// One listening address and the server behind it.
pub struct Endpoint {
    pub name: Option<Arc<str>>,
    pub listen: String,
    pub upstream: String,
    pub policy: Arc<ArcSwap<Policy>>,
    /// The upstream answered when it was last asked.
    pub upstream_up: Arc<AtomicBool>,
    pub refusals: Arc<Refusals>,
}

impl Sources {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let own = self.telemetry.findings.snapshot();
        match &self.fleet {
            Some(fleet) => fleet.findings(own, SystemTime::now()),
            None => own,
        }
    }

    pub(super) fn traffic(&self, time: SystemTime) -> Overview {
        let own = self.telemetry.traffic.overview(time);
        match &self.fleet {
            Some(fleet) => fleet.traffic(own),
            None => own,
        }
    }

    /// How many audit records could not be written.
    pub(super) fn audit_lost(&self) -> u64 {
        self.audit.as_ref().map_or(0, |audit| audit.lost())
    }
}

impl Endpoint {
    pub(super) fn is_up(&self) -> bool {
        self.upstream_up.load(Relaxed)
    }
}
