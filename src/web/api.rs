//! The data behind the dashboard, as `/api/` serves it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use serde::Serialize;

use super::Sources;
use crate::{
    config::units::{MODES, SHARES},
    guard::{Action, ActiveRule, Policy, TtlPolicy},
    observe::{Finding, traffic::Overview},
};

#[derive(Serialize)]
pub struct Snapshot {
    pub status: Status,
    pub findings: Vec<Finding>,
    pub traffic: Overview,
    pub policy: PolicyView,
}

/// The counts are since the start.
#[derive(Serialize)]
pub struct Status {
    pub version: &'static str,
    pub listen: String,
    pub upstream: String,
    pub upstream_up: bool,
    pub draining: bool,
    pub connections: u64,
    pub commands: u64,
    pub ttls_attached: u64,
    pub audit_lost: u64,
}

#[derive(Serialize)]
pub struct PolicyView {
    pub mode: &'static str,
    pub share: &'static str,
    pub rules: Vec<RuleView>,
    pub ttls: Vec<TtlView>,
}

#[derive(Serialize)]
pub struct RuleView {
    pub id: Arc<str>,
    pub action: Action,
    pub harm: Arc<str>,
    /// The reason of each `[[allow]]` entry.
    pub exceptions: Vec<String>,
}

#[derive(Serialize)]
pub struct TtlView {
    pub prefix: String,
    /// `None` exempts the prefix.
    pub ttl_seconds: Option<f64>,
    pub jitter_seconds: f64,
    pub db: Option<u32>,
}

impl Snapshot {
    pub fn of(sources: &Sources, time: SystemTime) -> Self {
        let in_force = sources.endpoints[0].policy.load();
        Self {
            status: status(sources),
            findings: sources.telemetry.findings.snapshot(),
            traffic: sources.telemetry.traffic.overview(time),
            policy: policy(&in_force),
        }
    }
}

pub fn status(sources: &Sources) -> Status {
    let totals = sources.telemetry.traffic.totals();
    Status {
        version: env!("CARGO_PKG_VERSION"),
        listen: sources.endpoints[0].listen.clone(),
        upstream: sources.endpoints[0].upstream.clone(),
        upstream_up: sources.endpoints[0].upstream_up.load(Relaxed),
        draining: sources.telemetry.health.draining.load(Relaxed),
        connections: sources.telemetry.health.clients.load(Relaxed),
        commands: totals.commands.iter().sum(),
        ttls_attached: totals.ttls_attached,
        audit_lost: sources.audit_lost(),
    }
}

pub fn policy(policy: &Policy) -> PolicyView {
    PolicyView {
        mode: MODES.name(policy.mode),
        share: SHARES.name(policy.share),
        rules: policy.rules().iter().map(rule).collect(),
        ttls: policy.ttls.all().iter().map(ttl).collect(),
    }
}

fn rule(rule: &ActiveRule) -> RuleView {
    RuleView {
        id: rule.info.id.clone(),
        action: rule.action,
        harm: rule.info.harm.clone(),
        exceptions: rule.exceptions.iter().map(|exception| exception.reason.clone()).collect(),
    }
}

fn ttl(policy: &TtlPolicy) -> TtlView {
    TtlView {
        prefix: policy.prefix.escape_ascii().to_string(),
        ttl_seconds: policy.ttl.map(|ttl| ttl.as_secs_f64()),
        jitter_seconds: policy.jitter.as_secs_f64(),
        db: policy.db,
    }
}
