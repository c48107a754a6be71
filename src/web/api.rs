//! The data behind the dashboard, as `/api/` serves it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use serde::Serialize;

use super::{
    modes::{self, ServiceView},
    sources::{Endpoint, Sources},
};
use crate::{
    audit::unix_millis,
    config::units::{MODES, SHARES},
    fleet,
    guard::{Action, ActiveRule, Exception, TtlPolicy},
    observe::{Finding, needs::Impairment, traffic::Overview},
};

#[derive(Serialize)]
pub struct Snapshot {
    pub status: StatusView,
    pub findings: Vec<Finding>,
    pub traffic: Overview,
    pub policy: PolicyView,
}

/// The counts are this process's, since its start.
#[derive(Serialize)]
pub struct StatusView {
    pub version: &'static str,
    /// Like `upstream`, it is that of the first endpoint.
    pub listen: String,
    pub upstream: String,
    /// Whether the upstreams of all endpoints answer.
    pub upstream_up: bool,
    pub endpoints: Vec<EndpointView>,
    pub fleet: Option<fleet::Status>,
    pub draining: bool,
    /// The faults that the drills in the policy have injected. `None` without `--drills`.
    pub drill_faults: Option<u64>,
    /// Why the configuration file, as it is now, is not in force.
    pub rejected_config: Option<String>,
    /// The settings that have changed in the file, and take effect only with a restart.
    pub awaiting_restart: Vec<&'static str>,
    pub connections: u64,
    pub commands: u64,
    pub ttls_attached: u64,
    pub audit_lost: u64,
    /// The time of the audit log's oldest record.
    #[serde(serialize_with = "crate::observe::rfc3339::serialize_option")]
    pub audit_since: Option<SystemTime>,
}

#[derive(Serialize)]
pub struct EndpointView {
    pub name: Option<Arc<str>>,
    pub listen: String,
    pub upstream: String,
    pub upstream_up: bool,
    pub policy_hash: String,
    /// The rules and features that the server keeps from working.
    pub impairments: Vec<Impairment>,
}

/// The endpoints' policies differ only in their TTLs, and so in their hashes.
#[derive(Serialize)]
pub struct PolicyView {
    /// That of the first endpoint.
    pub hash: String,
    pub mode: &'static str,
    pub share: &'static str,
    pub services: Vec<ServiceView>,
    pub rules: Vec<RuleView>,
    pub ttls: Vec<TtlView>,
}

#[derive(Serialize)]
pub struct RuleView {
    pub id: Arc<str>,
    pub action: Action,
    /// Its own mode, if it has one.
    pub mode: Option<&'static str>,
    pub harm: Arc<str>,
    /// The reason of each `[[allow]]` entry that is in force.
    pub exceptions: Vec<String>,
    /// The same entries with their conditions, for the dashboard.
    #[serde(skip)]
    pub exceptions_in_full: Vec<String>,
}

#[derive(Serialize)]
pub struct TtlView {
    pub prefix: String,
    /// `None` exempts the prefix.
    pub ttl_seconds: Option<f64>,
    pub jitter_seconds: f64,
    pub db: Option<u32>,
    /// `None` if it holds on all endpoints, or on the one without a name.
    pub endpoint: Option<Arc<str>>,
}

impl Snapshot {
    pub fn of(sources: &Sources, time: SystemTime) -> Self {
        Self {
            status: status(sources),
            findings: sources.findings(),
            traffic: sources.traffic(time),
            policy: policy(sources, time),
        }
    }
}

pub fn status(sources: &Sources) -> StatusView {
    let (totals, health) = (sources.telemetry.traffic.totals(), &sources.telemetry.health);
    StatusView {
        version: env!("CARGO_PKG_VERSION"),
        listen: sources.endpoints[0].listen.clone(),
        upstream: sources.endpoints[0].upstream.clone(),
        upstream_up: sources.endpoints.iter().all(Endpoint::is_up),
        endpoints: sources.endpoints.iter().map(endpoint).collect(),
        fleet: sources.fleet.as_ref().map(|fleet| fleet.status()),
        draining: health.draining.load(Relaxed),
        drill_faults: sources.endpoints.iter().map(drill_faults).sum(),
        rejected_config: health.rejected_config.lock().clone(),
        awaiting_restart: health.awaiting_restart.lock().clone(),
        connections: health.clients.load(Relaxed),
        commands: totals.commands.iter().sum(),
        ttls_attached: totals.ttls_attached,
        audit_lost: sources.audit_lost(),
        audit_since: sources.audit.as_ref().and_then(|audit| audit.oldest_record()),
    }
}

pub fn policy(sources: &Sources, time: SystemTime) -> PolicyView {
    let policy = sources.endpoints[0].policy.load();
    PolicyView {
        hash: policy.hash.clone(),
        mode: MODES.name(policy.mode),
        share: SHARES.name(policy.share),
        services: modes::services(&policy),
        rules: policy.rules().iter().map(|it| rule(it, time)).collect(),
        ttls: ttls(&sources.endpoints),
    }
}

fn endpoint(endpoint: &Endpoint) -> EndpointView {
    EndpointView {
        name: endpoint.name.clone(),
        listen: endpoint.listen.clone(),
        upstream: endpoint.upstream.clone(),
        upstream_up: endpoint.is_up(),
        policy_hash: endpoint.policy.load().hash.clone(),
        impairments: endpoint.refusals.impairments(),
    }
}

fn drill_faults(endpoint: &Endpoint) -> Option<u64> {
    let policy = endpoint.policy.load();
    policy.drill_seed.map(|_| policy.drills().map(|drill| drill.injected.load(Relaxed)).sum())
}

fn rule(rule: &ActiveRule, time: SystemTime) -> RuleView {
    let in_force = || rule.exceptions.iter().filter(|it| !it.has_ended(|| unix_millis(time)));
    RuleView {
        id: rule.info.id.clone(),
        action: rule.action,
        mode: rule.mode.map(|mode| MODES.name(mode)),
        harm: rule.info.harm.clone(),
        exceptions: in_force().map(|exception| exception.reason.clone()).collect(),
        exceptions_in_full: in_force().map(Exception::to_string).collect(),
    }
}

/// A TTL policy that all endpoints have is listed once.
fn ttls(endpoints: &[Endpoint]) -> Vec<TtlView> {
    let policies: Vec<_> = endpoints.iter().map(|endpoint| endpoint.policy.load_full()).collect();
    let mut views = Vec::new();
    for (index, (endpoint, policy)) in endpoints.iter().zip(&policies).enumerate() {
        for entry in policy.ttls.all() {
            if policies.len() > 1 && !policies.iter().all(|it| it.ttls.all().contains(entry)) {
                views.push(ttl(entry, endpoint.name.clone()));
            } else if index == 0 {
                views.push(ttl(entry, None));
            }
        }
    }
    views
}

fn ttl(policy: &TtlPolicy, endpoint: Option<Arc<str>>) -> TtlView {
    TtlView {
        prefix: policy.prefix.escape_ascii().to_string(),
        ttl_seconds: policy.ttl.map(|ttl| ttl.as_secs_f64()),
        jitter_seconds: policy.jitter.as_secs_f64(),
        db: policy.db,
        endpoint,
    }
}
