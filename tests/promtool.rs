//! Holds the metrics and the alert rules against Prometheus's own checker.

#[path = "it/support/mod.rs"]
pub mod support;

use assert_cmd::Command;
use support::{eventually, start_with_http};

#[test]
fn the_metrics_are_well_formed() {
    let (_server, proxy) = start_with_http("");
    proxy.connect().pipeline(&["SETNX lock 1", "FLUSHALL", "KEYS *", "CONFIG GET port"]);
    eventually("the commands are counted", || proxy.get("/metrics").contains("CONFIG GET"));
    let response = proxy.get("/metrics");
    let (_, metrics) = response.split_once("\r\n\r\n").unwrap();
    promtool(&["check", "metrics"]).write_stdin(metrics).assert().success();
}

#[test]
fn the_alerts_fire_on_trouble_and_only_then() {
    promtool(&["check", "rules", "config/alerts.yml"]).assert().success();
    promtool(&["test", "rules", "tests/fixtures/alerts.test.yml"]).assert().success();
}

#[test]
fn the_grafana_queries_are_valid() {
    let grafana = include_str!("../config/grafana.json");
    let grafana = grafana.replace("$__rate_interval", "1m").replace("$__range", "1h");
    let grafana: serde_json::Value = serde_json::from_str(&grafana).unwrap();
    let panels = grafana["panels"].as_array().unwrap().iter();
    let rules: Vec<_> = (panels.flat_map(|panel| panel["targets"].as_array().unwrap()).enumerate())
        .map(|(n, target)| serde_json::json!({ "record": format!("q{n}"), "expr": target["expr"] }))
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    let groups = serde_json::json!({ "groups": [{ "name": "grafana", "rules": rules }] });
    serde_json::to_writer(&file, &groups).unwrap();
    promtool(&["check", "rules"]).arg(file.path()).assert().success();
}

fn promtool(args: &[&str]) -> Command {
    let mut command = Command::new("promtool");
    command.args(args);
    command
}
