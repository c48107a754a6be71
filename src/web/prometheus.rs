//! The Prometheus exposition. Workers count in their own tallies; a scrape reads the totals.

use std::sync::atomic::Ordering::Relaxed;

use metrics::{Key, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, formatting};

use super::Sources;
use crate::{
    command::COMMANDS,
    guard::{Action, Mode, Policy},
    observe::{Finding, Health},
    session::Counters,
};

/// Label values come from the command table and the configuration, never from traffic.
pub fn render(sources: &Sources) -> String {
    let totals = sources.telemetry.traffic.totals();
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        record_traffic(&totals);
        record_verdicts(
            &sources.endpoints[0].policy.load(),
            &sources.telemetry.findings.snapshot(),
        );
        record_health(&sources.telemetry.health, sources.endpoints[0].upstream_up.load(Relaxed));
        let audit_lost = sources.audit_lost();
        count("audit_lost_records", "Audit records that could not be written.", audit_lost);
        describe_gauge!("respguard_build_info", "Always 1; the label is the version.");
        gauge!("respguard_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    });
    let mut text = recorder.handle().render();
    write_latencies(&mut text, &totals);
    text
}

fn record_traffic(totals: &Counters) {
    describe_counter!("respguard_commands_total", "Commands taken from clients.");
    for (spec, &taken) in COMMANDS.iter().zip(&totals.commands).filter(|(_, taken)| **taken > 0) {
        counter!("respguard_commands_total", "command" => spec.name).absolute(taken);
    }
    count("shared_commands", "Commands that travelled on a shared lane.", totals.shared_commands);
    count("error_replies", "Replies that were errors.", totals.error_replies);
    count("protocol_errors", "Requests that were not valid RESP.", totals.protocol_errors);
    count("received_bytes", "Bytes read from clients.", totals.bytes_in);
    count("sent_bytes", "Bytes written to clients.", totals.bytes_out);
    count_outcomes(
        "ttl_attachments",
        "TTLs that a policy attached, or failed to.",
        totals.ttls_attached,
        totals.ttls_failed,
    );
    count_outcomes(
        "walks",
        "KEYS commands served by a SCAN walk.",
        totals.walks_finished,
        totals.walks_failed,
    );
}

fn record_verdicts(policy: &Policy, findings: &[Finding]) {
    describe_counter!("respguard_verdicts_total", "Times that a rule acted, or would have.");
    let verdicts = |rule: &str, action: Action, enforced: bool| {
        counter!(
            "respguard_verdicts_total",
            "rule" => rule.to_owned(),
            "action" => action.as_str(),
            "enforced" => enforced.to_string(),
        )
    };
    // `increase` misses a rule's first verdict unless the series was there before, at 0.
    for rule in policy.rules().iter().filter(|rule| rule.action != Action::Off) {
        verdicts(&rule.info.id, rule.action, policy.mode == Mode::Enforce).increment(0);
    }
    for finding in findings {
        verdicts(&finding.rule, finding.action, finding.enforced).increment(finding.count);
    }
    let enforcing = policy.mode == Mode::Enforce;
    measure("enforcing", "1 in enforce mode, 0 in observe mode.", enforcing.into());
}

fn record_health(health: &Health, up: bool) {
    measure("connections", "Open client connections.", health.clients.load(Relaxed));
    measure("lanes", "Open shared lanes.", health.lanes.load(Relaxed));
    measure("buffered_bytes", "Bytes buffered for clients.", health.buffered_bytes.load(Relaxed));
    measure("upstream_up", "1 if the upstream answered when it was last asked.", up.into());
    measure("draining", "1 while the proxy shuts down.", health.draining.load(Relaxed).into());
    for (name, help, value) in [
        ("connections_accepted", "Client connections accepted.", &health.connections_accepted),
        ("connections_refused", "Connections that a limit ended.", &health.connections_refused),
        ("upstream_errors", "Upstream connections that failed or broke.", &health.upstream_errors),
    ] {
        count(name, help, value.load(Relaxed));
    }
    count_outcomes(
        "reloads",
        "Reloads of the configuration.",
        health.reloads.load(Relaxed),
        health.failed_reloads.load(Relaxed),
    );
}

/// A `metrics` histogram takes samples one by one. Ours is in buckets already, so it goes straight
/// to the exporter's formatter.
fn write_latencies(text: &mut String, totals: &Counters) {
    const NAME: &str = "respguard_command_duration_seconds";
    /// From 16 µs to 17 s.
    const BUCKETS: std::ops::RangeInclusive<usize> = 4..=24;

    let help = "Time from a request to its reply, without commands that may block.";
    formatting::write_help_line(text, NAME, None, None, help);
    formatting::write_type_line(text, NAME, None, None, "histogram");
    let labels = LabelSet::from_key_and_global(&Key::from_static_name(NAME), &Default::default());
    let mut line = |suffix, limit: Option<String>, value: f64| {
        let limit = limit.map(|limit| ("le", limit));
        formatting::write_metric_line(text, NAME, Some(suffix), &labels, limit, value, None);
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

fn count(name: &str, help: &'static str, value: u64) {
    counter!(describe_total(name, help)).absolute(value);
}

fn count_outcomes(name: &str, help: &'static str, ok: u64, failed: u64) {
    let name = describe_total(name, help);
    counter!(name.clone(), "outcome" => "ok").absolute(ok);
    counter!(name, "outcome" => "failed").absolute(failed);
}

/// Returns the counter's full name.
fn describe_total(name: &str, help: &'static str) -> String {
    let name = format!("respguard_{name}_total");
    describe_counter!(name.clone(), help);
    name
}

fn measure(name: &str, help: &'static str, value: u64) {
    let name = format!("respguard_{name}");
    describe_gauge!(name.clone(), help);
    gauge!(name).set(value as f64);
}
