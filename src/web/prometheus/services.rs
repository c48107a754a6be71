//! The metrics that name a service, and with it the owner that alerts are routed by.
//!
//! They are written directly, because a recorder never forgets a series. It would keep those of
//! every rule, service and owner that it has seen.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use metrics::Label;

use super::{label, write_header, write_sample};
use crate::{
    guard::{Action, Mode, Service},
    observe::{Finding, VerdictKind},
    session::Traffic,
    web::sources::{Endpoint, Sources},
};

/// A metric's name, its help text, and how to read its value.
type Counter = (&'static str, &'static str, fn(Traffic) -> u64);

#[rustfmt::skip]
const TRAFFIC: &[Counter] = &[
    ("respguard_service_commands_total", "Commands taken from a service's clients.",
        |traffic| traffic.commands),
    ("respguard_service_error_replies_total", "Replies to a service that were errors.",
        |traffic| traffic.errors),
    ("respguard_service_received_bytes_total", "Bytes read from a service's clients.",
        |traffic| traffic.bytes_in),
    ("respguard_service_sent_bytes_total", "Bytes written to a service's clients.",
        |traffic| traffic.bytes_out),
];

pub fn write(text: &mut String, sources: &Sources) {
    let policy = sources.endpoints[0].policy.load();
    write_verdicts(text, sources, policy.services());
    write_newest_findings(text, sources, policy.services());
    write_server_seconds(text, sources, policy.services());
    write_traffic(text, sources, policy.services());
}

fn write_verdicts(text: &mut String, sources: &Sources, services: &[Service]) {
    const NAME: &str = "respguard_verdicts_total";
    let mut verdicts = BTreeMap::from_iter(sources.telemetry.findings.verdicts());
    // `increase` misses a first verdict unless its series was there before, at 0.
    for kind in sources.endpoints.iter().flat_map(expected_verdicts) {
        verdicts.entry(kind).or_default();
    }
    write_header(text, NAME, "counter", "Times that a rule acted, or would have.");
    for (kind, count) in verdicts {
        let mut labels = vec![
            Label::new("rule", kind.rule),
            Label::new("action", kind.action.as_str()),
            Label::new("enforced", kind.enforced.to_string()),
        ];
        labels.extend(service_labels(&kind.service, services));
        labels.extend(label("endpoint", &kind.endpoint));
        write_sample(text, NAME, None, labels, count as f64);
    }
}

/// For services it has only the rules that block, since rules times services would be thousands.
fn expected_verdicts(endpoint: &Endpoint) -> Vec<VerdictKind> {
    let (policy, mut kinds) = (endpoint.policy.load(), Vec::new());
    let services = policy.services().iter().map(|service| (Some(&service.name), service.mode));
    for (service, mode) in services.chain([(None, None)]) {
        let least = if service.is_some() { Action::Block } else { Action::Warn };
        let rules = policy.rules().iter().filter(|rule| rule.action >= least);
        kinds.extend(rules.map(|rule| VerdictKind {
            rule: rule.info.id.clone(),
            action: rule.action,
            enforced: rule.mode.or(mode).unwrap_or(policy.mode) == Mode::Enforce,
            service: service.cloned(),
            endpoint: endpoint.name.clone(),
        }));
    }
    kinds
}

/// It covers the findings that this proxy has made, but asks the fleet when they were first made.
/// So a restart, or a second proxy, does not make a finding new.
fn write_newest_findings(text: &mut String, sources: &Sources, services: &[Service]) {
    const NAME: &str = "respguard_newest_finding_timestamp_seconds";
    let mut findings = sources.telemetry.findings.snapshot();
    if let Some(fleet) = &sources.fleet {
        let own: BTreeSet<_> = findings.iter().map(Finding::key).collect();
        findings = fleet.findings(findings, SystemTime::now());
        findings.retain(|finding| own.contains(&finding.key()));
    }
    let mut newest = BTreeMap::<_, u64>::new();
    for Finding { rule, sender, first, .. } in findings {
        let first = first.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let known = newest.entry((rule, sender.service)).or_default();
        *known = first.as_secs().max(*known);
    }
    write_header(text, NAME, "gauge", "When the rule's newest finding was first made.");
    for ((rule, service), time) in newest {
        let labels =
            [Label::new("rule", rule)].into_iter().chain(service_labels(&service, services));
        write_sample(text, NAME, None, labels.collect(), time as f64);
    }
}

fn write_server_seconds(text: &mut String, sources: &Sources, services: &[Service]) {
    const NAME: &str = "respguard_server_seconds_total";
    let mut seconds = sources.telemetry.traffic.server_seconds();
    for service in services.iter().map(|it| Some(it.name.clone())).chain([None]) {
        seconds.entry(service).or_default();
    }
    write_header(text, NAME, "counter", "The servers' time that a service has taken, estimated.");
    for (service, seconds) in seconds {
        write_sample(text, NAME, None, service_labels(&service, services), seconds);
    }
}

fn write_traffic(text: &mut String, sources: &Sources, services: &[Service]) {
    let totals = &sources.telemetry.services;
    let names: BTreeSet<_> = services.iter().map(|service| &service.name).collect();
    for &(metric, help, read) in TRAFFIC {
        write_header(text, metric, "counter", help);
        for &name in &names {
            let labels = service_labels(&Some(name.clone()), services);
            write_sample(text, metric, None, labels, read(totals.of(name)) as f64);
        }
    }
}

fn service_labels(service: &Option<Arc<str>>, services: &[Service]) -> Vec<Label> {
    let owner = service.as_ref().and_then(|name| Service::owner_of(name, services));
    label("service", service).chain(label("owner", &owner)).collect()
}
