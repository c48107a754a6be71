//! The Prometheus metrics.
//!
//! Workers count in plain integers, which keeps atomic operations off the forwarding path. A scrape
//! copies the totals into the recorder, which lives as long as the HTTP endpoint.

mod services;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use metrics::{Key, Label, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, PrometheusRecorder, formatting};

use super::sources::{Endpoint, Sources};
use crate::{command::COMMANDS, guard::Mode, observe::Health, session::Counters};

/// Label values come from the command table and the configuration, never from traffic.
pub struct Metrics {
    recorder: PrometheusRecorder,
}

/// A metric's name, its help text, and how to read its value.
type Metric<T> = (&'static str, &'static str, fn(&Counters, &Health) -> T);

#[rustfmt::skip]
const COUNTERS: &[Metric<u64>] = &[
    ("respguard_shared_commands_total", "Commands that were sent on a shared lane.",
        |totals, _| totals.shared_commands),
    ("respguard_error_replies_total", "Replies that were errors.",
        |totals, _| totals.error_replies),
    ("respguard_protocol_errors_total", "Requests that were not valid RESP.",
        |totals, _| totals.protocol_errors),
    ("respguard_received_bytes_total", "Bytes read from clients.",
        |totals, _| totals.bytes_in),
    ("respguard_sent_bytes_total", "Bytes written to clients.",
        |totals, _| totals.bytes_out),
    ("respguard_connections_accepted_total", "Client connections accepted.",
        |_, health| health.connections_accepted.load(Relaxed)),
    ("respguard_connections_refused_total", "Connections refused or closed because of a limit.",
        |_, health| health.connections_refused.load(Relaxed)),
    ("respguard_upstream_connections_opened_total", "Connections opened to the servers.",
        |_, health| health.upstream_connections_opened.load(Relaxed)),
    ("respguard_upstream_connections_reclaimed_total", "Connections taken from idle clients.",
        |totals, _| totals.connections_reclaimed),
    ("respguard_undo_saved_keys_total", "Keys that were copied to the undo store.",
        |totals, _| totals.keys_saved),
    ("respguard_undo_failures_total", "Keys of which no copy could be made.",
        |totals, _| totals.copies_failed),
    ("respguard_upstream_errors_total", "Upstream connections that failed or broke.",
        |_, health| health.upstream_errors.load(Relaxed)),
    ("respguard_dropped_log_lines_total", "Log lines dropped because stderr was not being read.",
        |_, health| health.dropped_log_lines.load(Relaxed)),
];

/// Each has the outcomes `ok` and `failed`.
#[rustfmt::skip]
const OUTCOMES: &[Metric<[u64; 2]>] = &[
    ("respguard_ttl_attachments_total", "TTLs that a policy attached, or failed to.",
        |totals, _| [totals.ttls_attached, totals.ttls_failed]),
    ("respguard_walks_total", "KEYS commands served by a SCAN walk.",
        |totals, _| [totals.walks_finished, totals.walks_failed]),
    ("respguard_reloads_total", "Reloads of the configuration.",
        |_, health| [health.reloads.load(Relaxed), health.failed_reloads.load(Relaxed)]),
];

#[rustfmt::skip]
const GAUGES: &[Metric<u64>] = &[
    ("respguard_connections", "Open client connections.",
        |_, health| health.clients.load(Relaxed)),
    ("respguard_upstream_connections", "Open connections to the servers, lanes included.",
        |_, health| health.upstream_connections.load(Relaxed)),
    ("respguard_lanes", "Open shared lanes.",
        |_, health| health.lanes.load(Relaxed)),
    ("respguard_buffered_bytes", "Bytes buffered for clients.",
        |_, health| health.buffered_bytes.load(Relaxed)),
    ("respguard_undo_bytes", "The size of the undo store.",
        |_, health| health.undo_bytes.load(Relaxed)),
    ("respguard_undo_max_bytes", "The limit on the size of the undo store, or 0 without a store.",
        |_, health| health.undo_max_bytes.load(Relaxed)),
    ("respguard_config_rejected", "1 while the configuration file has a mistake and is not in force.",
        |_, health| health.rejected_config.lock().is_some().into()),
    ("respguard_draining", "1 while the proxy shuts down.",
        |_, health| health.draining.load(Relaxed).into()),
];

impl Metrics {
    pub fn new() -> Self {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            COUNTERS.iter().for_each(|&(name, help, _)| describe_counter!(name, help));
            OUTCOMES.iter().for_each(|&(name, help, _)| describe_counter!(name, help));
            GAUGES.iter().for_each(|&(name, help, _)| describe_gauge!(name, help));
            describe_counter!("respguard_commands_total", "Commands taken from clients.");
            describe_counter!("respguard_audit_lost_records_total", "Audit records not written.");
            describe_gauge!("respguard_upstream_up", "1 if the upstream answered the last PING.");
            describe_gauge!("respguard_enforcing", "1 in enforce mode, 0 in observe mode.");
            describe_gauge!("respguard_build_info", "Always 1; the label is the version.");
            gauge!("respguard_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        });
        Self { recorder }
    }

    pub fn render(&self, sources: &Sources) -> String {
        let totals = sources.telemetry.traffic.totals();
        metrics::with_local_recorder(&self.recorder, || {
            record_totals(&totals, &sources.telemetry.health);
            for endpoint in &sources.endpoints {
                let labels: Vec<_> = label("endpoint", &endpoint.name).collect();
                gauge!("respguard_upstream_up", labels).set(u8::from(endpoint.is_up()));
            }
            counter!("respguard_audit_lost_records_total").absolute(sources.audit_lost());
            let enforcing = sources.endpoints[0].policy.load().mode == Mode::Enforce;
            gauge!("respguard_enforcing").set(u8::from(enforcing));
        });
        let mut text = self.recorder.handle().render();
        services::write(&mut text, sources);
        write_store_state(&mut text, sources);
        write_policy_hashes(&mut text, &sources.endpoints);
        write_impairments(&mut text, &sources.endpoints);
        write_latencies(&mut text, &totals);
        text
    }
}

fn record_totals(totals: &Counters, health: &Health) {
    for (spec, &taken) in COMMANDS.iter().zip(&totals.commands).filter(|(_, taken)| **taken > 0) {
        counter!("respguard_commands_total", "command" => spec.name).absolute(taken);
    }
    for &(name, _, read) in COUNTERS {
        counter!(name).absolute(read(totals, health));
    }
    for &(name, _, read) in OUTCOMES {
        for (outcome, count) in ["ok", "failed"].into_iter().zip(read(totals, health)) {
            counter!(name, "outcome" => outcome).absolute(count);
        }
    }
    for &(name, _, read) in GAUGES {
        gauge!(name).set(read(totals, health) as f64);
    }
}

fn label(name: &'static str, value: &Option<Arc<str>>) -> impl Iterator<Item = Label> {
    value.clone().map(|value| Label::new(name, value)).into_iter()
}

fn write_store_state(text: &mut String, sources: &Sources) {
    const NAME: &str = "respguard_fleet_store_up";
    write_header(text, NAME, "gauge", "0 if the last exchange with the fleet's store failed.");
    if let Some(fleet) = &sources.fleet {
        write_sample(text, NAME, None, Vec::new(), fleet.status().error.is_none().into());
    }
}

/// A recorder never forgets a series, so it would go on showing the hashes of earlier policies.
fn write_policy_hashes(text: &mut String, endpoints: &[Endpoint]) {
    const NAME: &str = "respguard_policy_info";
    write_header(text, NAME, "gauge", "Always 1; the label is the hash of the policy in force.");
    for endpoint in endpoints {
        let hash = Label::new("hash", endpoint.policy.load().hash.clone());
        let labels = [hash].into_iter().chain(label("endpoint", &endpoint.name)).collect();
        write_sample(text, NAME, None, labels, 1.0);
    }
}

/// A series lasts only as long as its cause, and has the worst state that any user has.
fn write_impairments(text: &mut String, endpoints: &[Endpoint]) {
    const NAME: &str = "respguard_impaired";
    write_header(text, NAME, "gauge", "1 for a rule or feature whose commands the server refuses.");
    for endpoint in endpoints {
        let mut states = BTreeMap::new();
        for impairment in endpoint.refusals.impairments() {
            for feature in impairment.features {
                let state = states.entry(feature).or_insert(impairment.state);
                *state = impairment.state.max(*state);
            }
        }
        for (feature, state) in states {
            let labels = [Label::new("feature", feature), Label::new("state", state.to_string())];
            let labels = labels.into_iter().chain(label("endpoint", &endpoint.name)).collect();
            write_sample(text, NAME, None, labels, 1.0);
        }
    }
}

/// A `metrics` histogram takes samples one by one, while the workers have counted into buckets.
fn write_latencies(text: &mut String, totals: &Counters) {
    const NAME: &str = "respguard_command_duration_seconds";
    /// From 16 µs to 17 s.
    const BUCKETS: std::ops::RangeInclusive<usize> = 4..=24;

    let help = "Time from a request to its reply, without commands that may block.";
    write_header(text, NAME, "histogram", help);
    let mut line = |suffix, limit: Option<String>, value: f64| {
        let labels = limit.map(|limit| Label::new("le", limit)).into_iter().collect();
        write_sample(text, NAME, Some(suffix), labels, value);
    };
    let sum = |buckets: &[u64]| buckets.iter().sum::<u64>() as f64;
    for bucket in BUCKETS {
        let limit = (1u64 << bucket) as f64 / 1e6;
        line("bucket", Some(limit.to_string()), sum(&totals.latencies[..=bucket]));
    }
    line("bucket", Some("+Inf".into()), sum(&totals.latencies));
    line("sum", None, totals.latency_sum.as_secs_f64());
    line("count", None, sum(&totals.latencies));
}

fn write_header(text: &mut String, name: &str, kind: &str, help: &str) {
    formatting::write_help_line(text, name, None, None, help);
    formatting::write_type_line(text, name, None, None, kind);
}

fn write_sample(
    text: &mut String,
    name: &'static str,
    suffix: Option<&'static str>,
    labels: Vec<Label>,
    value: f64,
) {
    let labels = LabelSet::from_key_and_global(&Key::from_parts(name, labels), &Default::default());
    formatting::write_metric_line::<&str, f64>(text, name, suffix, &labels, None, value, None);
}
