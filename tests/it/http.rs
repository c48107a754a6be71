//! The HTTP endpoint: metrics, health checks, the JSON API and who may see them.

mod findings;
mod server_time;
mod status;
mod traffic;

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Proxy, Server, Wire, eventually, needs_all_rights, start_with, start_with_http,
};

const CACHE: &str = "[[ttl]]\nprefix = 'cache:'\nttl = '5m'";
const TOKEN: &str = "correct:horse-battery-staple";
const GUARDED: [&str; 6] = ["/", "/metrics", "/api/", "/api/findings", "/live.js", "/unknown"];

#[test]
fn metrics_count_what_happened() {
    needs_all_rights();
    let (_server, proxy) = start_with_http(CACHE);
    let flushes = r#"respguard_verdicts_total{rule="flush",action="block",enforced="true"}"#;
    assert_eq!(proxy.metric(flushes), 0.0);

    let mut client = proxy.connect();
    client.pipeline(&["GET a", "GET b", "HSET cache:1 f v", "KEYS *", "FLUSHALL", "FLUSHDB"]);
    for (series, expected) in [
        (r#"respguard_commands_total{command="GET"}"#, 2.0),
        (r#"respguard_commands_total{command="FLUSHDB"}"#, 1.0),
        (flushes, 2.0),
        (r#"respguard_verdicts_total{rule="keys",action="rewrite",enforced="true"}"#, 1.0),
        (r#"respguard_ttl_attachments_total{outcome="ok"}"#, 1.0),
        (r#"respguard_walks_total{outcome="ok"}"#, 1.0),
        ("respguard_connections", 1.0),
        ("respguard_upstream_up", 1.0),
        ("respguard_audit_lost_records_total", 0.0),
    ] {
        eventually(series, || proxy.metric(series) == expected);
    }
}

#[test]
fn latencies_form_a_cumulative_histogram() {
    let (_server, proxy) = start_with_http("");
    proxy.connect().pipeline(&["GET a"; 100]);
    let count = "respguard_command_duration_seconds_count";
    eventually("all are counted", || proxy.metric(count) == 100.0);

    let text = proxy.get("/metrics");
    let buckets: Vec<(f64, f64)> = (text.lines())
        .filter_map(|line| line.split_once("_bucket{le=\"")?.1.split_once("\"} "))
        .map(|(limit, count)| (limit.parse().unwrap(), count.parse().unwrap()))
        .collect();
    assert!(buckets.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1), "{buckets:?}");
    assert_eq!(buckets.last(), Some(&(f64::INFINITY, 100.0)));
    let mean = proxy.metric("respguard_command_duration_seconds_sum") / 100.0;
    let slowest = buckets.iter().find(|bucket| bucket.1 == 100.0).unwrap().0;
    assert!(0.0 < mean && mean <= slowest, "{mean} {buckets:?}");
}

#[test]
fn traffic_adds_no_label() {
    let (_server, proxy) = start_with_http("mode = 'observe'");
    let mut client = proxy.connect();
    for number in 0..300 {
        let name = format!("CLIENT SETNAME stranger{number}");
        client.pipeline(&[&name, "FLUSHALL", &format!("stranger{number}"), "GET stranger"]);
    }
    let flushes = r#"respguard_verdicts_total{rule="flush",action="block",enforced="false"}"#;
    let unknown = r#"respguard_commands_total{command="UNKNOWN"}"#;
    eventually("all are counted", || proxy.metric(unknown) == 300.0);
    assert_eq!(proxy.metric(flushes), 300.0);
    assert!(!proxy.get("/metrics").to_lowercase().contains("stranger"));
    assert!(proxy.get("/").contains("Would block"));
}

#[test]
fn alerts_grafana_and_the_manual_name_only_real_metrics() {
    let (_server, proxy) =
        start_with_http("[[service]]\nname = 'new'\nuser = 'new'\nmode = 'observe'");
    proxy.call("PING");
    eventually("a command is counted", || proxy.get("/metrics").contains("command=\"PING\""));
    let output = proxy.get("/metrics");
    let real = metric_names(&output);
    let manual = include_str!("../../docs/monitoring.md");
    let grafana: Value = serde_json::from_str(include_str!("../../config/grafana.json")).unwrap();
    let grafana = grafana.to_string().replace("\\\"", "\"");

    for text in [include_str!("../../config/alerts.yml"), &grafana, manual] {
        let named = metric_names(text);
        assert!(named.len() > 5 && named.is_subset(&real), "{:?}", &named - &real);
        for selector in text.split("respguard_").skip(1) {
            let Some((name, rest)) = selector.split_once('{') else { continue };
            let series = format!("respguard_{name}");
            let labels = rest.split('}').next().unwrap().split(", ");
            let labels: Vec<_> = labels
                .filter(|label| !label.starts_with("instance") && !label.ends_with("%q"))
                .collect();
            let matches = |line: &str| {
                line.starts_with(&series) && labels.iter().all(|label| line.contains(label))
            };
            assert!(!real.contains(&*series) || output.lines().any(matches), "{series} {labels:?}");
        }
    }
    for line in output.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        let name = line.split(' ').next().unwrap();
        assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
    }
}

#[test]
fn readiness_follows_the_upstream_and_liveness_does_not() {
    let (mut server, proxy) = start_with_http("");
    let status = |path| status(&proxy.get(path));
    eventually("the proxy is ready", || status("/readyz") == 200);
    server.stop(Signal::KILL);
    eventually("the proxy is not ready", || status("/readyz") == 503);
    assert_eq!(status("/healthz"), 200);
    assert!(proxy.get("/").contains("The upstream does not answer"));
    let _server = Server::start_on(server.port, &[]);
    eventually("the proxy is ready again", || status("/readyz") == 200);
}

#[test]
fn the_api_gives_findings_traffic_and_policy_but_no_secret() {
    let (_server, proxy) = start_with_http(CACHE);
    let mut client = proxy.connect();
    client.pipeline(&["CLIENT SETNAME shop", "AUTH hunter2"]);
    for _ in 0..10 {
        client.call("SET cache:9f86d081884c7d65 hunter2");
    }
    let api = |path| api(&proxy, path);
    eventually("all are counted", || api("/api/status")["commands"] == 12);

    let all = api("/api/");
    for (pointer, expected) in [
        ("/findings/0/rule", json!("missing-ttl")),
        ("/findings/0/count", json!(10)),
        ("/findings/0/sender/name", json!("shop")),
        ("/traffic/commands/0/command", json!("SET")),
        ("/traffic/clients/0/name", json!("shop")),
        ("/traffic/hot_keys/0/shape", json!("cache:{id}")),
        ("/traffic/shapes/0/ttl/policy", json!(1.0)),
        ("/policy/ttls/0/ttl_seconds", json!(300.0)),
    ] {
        assert_eq!(all.pointer(pointer), Some(&expected), "{pointer} in {all}");
    }
    assert_eq!(api("/api/findings"), all["findings"]);
    assert_eq!(api("/api/traffic")["shapes"][0]["shape"], "cache:{id}");
    for page in ["/", "/api/", "/metrics"].map(|path| proxy.get(path)) {
        assert!(!page.contains("hunter2") && !page.contains("9f86d081"), "{page}");
    }

    proxy.reload("mode = 'observe'");
    assert_eq!(api("/api/policy")["mode"], "observe");
}

#[test]
fn on_loopback_only_a_local_host_name_is_served() {
    let (_server, proxy) = start_with_http("");
    let status = |path, host| status(&request(&proxy, "GET", path, &format!("Host: {host}")));
    for host in ["localhost", "LocalHost:1", "127.0.0.1:9380", "[::1]:9380"] {
        assert_eq!(status("/", host), 200, "{host}");
    }
    for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test", "192.0.2.1", ""] {
        assert_eq!(GUARDED.map(|path| status(path, host)), [403; 6], "{host}");
        assert_eq!(status("/healthz", host), 200, "{host}");
    }
}

#[test]
fn elsewhere_and_without_a_token_only_health_checks_are_served() {
    let (_server, proxy) = start_with("", &["--http", "0.0.0.0:0"]);
    for path in GUARDED {
        let response = request(&proxy, "GET", path, "Host: localhost");
        assert!(
            status(&response) == 403 && response.contains("RESPGUARD_HTTP_TOKEN"),
            "{response}"
        );
    }
    eventually("it is ready", || status(&request(&proxy, "GET", "/readyz", "Host: pod")) == 200);
}

#[test]
fn a_token_is_needed_wherever_it_is_set() {
    let basic = |login: &str| format!("Basic {}", BASE64_STANDARD.encode(login));
    for listen in ["0.0.0.0:0", "127.0.0.1:0"] {
        let (_server, proxy) =
            start_with(&format!("[http]\ntoken = '{TOKEN}'"), &["--http", listen]);
        let get = |path, authorization: &str| {
            request(&proxy, "GET", path, &format!("Host: pod\r\nAuthorization: {authorization}"))
        };
        for right in [format!("Bearer {TOKEN}"), basic(&format!("anyone:{TOKEN}"))] {
            assert_eq!(
                GUARDED.map(|path| status(&get(path, &right))),
                [200, 200, 200, 200, 200, 404]
            );
            assert!(!get("/api/", &right).contains(TOKEN));
        }
        let longer = format!("Bearer {TOKEN}s");
        for wrong in ["", "Bearer ", "Bearer correct", &longer, TOKEN, "Basic !", &basic(TOKEN)] {
            assert_eq!(GUARDED.map(|path| status(&get(path, wrong))), [401; 6], "{wrong}");
        }
        assert!(request(&proxy, "GET", "/", "Host: localhost").contains("www-authenticate: Basic"));
        assert_eq!(status(&get("/healthz", "")), 200);
    }
}

#[test]
fn the_token_follows_the_file() {
    let (_server, proxy) = start_with_http("");
    let statuses = || {
        ["", "first-token", "second-token"].map(|token| {
            let headers = format!("Host: localhost\r\nAuthorization: Bearer {token}");
            status(&request(&proxy, "GET", "/", &headers))
        })
    };
    for (config, expected) in [
        ("[http]\ntoken = 'first-token'", [401, 200, 401]),
        ("[http]\ntoken = 'second-token'", [401, 401, 200]),
        ("mode = 'enforce'", [200, 200, 200]),
    ] {
        proxy.reload(config);
        assert_eq!(statuses(), expected, "{config}");
    }
    assert!(!proxy.log().contains("only with a restart"));
}

#[test]
fn pages_are_read_only_and_carry_a_strict_content_policy() {
    let (_server, proxy) = start_with_http("");
    assert_eq!(status(&request(&proxy, "POST", "/api/policy", "Host: localhost")), 405);
    for response in GUARDED.map(|path| proxy.get(path)) {
        assert!(response.contains("content-security-policy: default-src 'none';"), "{response}");
        assert!(!response.contains("'unsafe-"), "{response}");
    }
}

#[test]
fn idle_connections_are_closed_and_never_keep_a_health_check_out() {
    let (_server, proxy) = start_with_http("");
    let address = proxy.http_address();
    let mut idle: Vec<_> = (0..100).map(|_| Wire::connect(&address)).collect();
    idle[99].write(b"GET / HTTP/1.1\r\n");
    assert_eq!(status(&proxy.get("/healthz")), 200);
    assert_eq!(idle[0].rest(), "", "the oldest makes room");
    assert_eq!(idle[99].rest(), "", "the newest runs out of time");
}

fn api(proxy: &Proxy, path: &str) -> Value {
    serde_json::from_str(proxy.get(path).split_once("\r\n\r\n").unwrap().1).unwrap()
}

fn request(proxy: &Proxy, method: &str, path: &str, headers: &str) -> String {
    let mut wire = Wire::connect(&proxy.http_address().replace("0.0.0.0", "127.0.0.1"));
    wire.write(format!("{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).rest()
}

fn status(response: &str) -> u16 {
    response.split(' ').nth(1).unwrap().parse().unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("respguard_")).collect()
}
