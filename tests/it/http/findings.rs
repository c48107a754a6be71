//! Findings as the API, the log and the metrics give them.

use serde_json::{Value, json};

use super::{CACHE, api};
use crate::support::*;

const SHOP: [&str; 1] = ["user shop on >pw ~* +@all"];
const CHECKOUT: &str = "[[service]]\nname = 'checkout'\nuser = 'shop'\n";

#[test]
fn the_instances_of_a_service_share_one_finding_in_every_output() {
    let server = Server::start(&SHOP);
    let proxy = Proxy::start(&server, CHECKOUT, &["--http", "127.0.0.1:0"]);
    let series = r#"respguard_verdicts_total{rule="flush",action="block",enforced="true",service="checkout"}"#;
    assert_eq!(proxy.metric(series), 0.0);
    for instance in 0..30 {
        let mut client = proxy.connect();
        client.pipeline(&["AUTH shop pw", &format!("CLIENT SETNAME web-{instance}")]);
        client.call("FLUSHALL");
    }
    proxy.call("FLUSHALL");

    let findings = api(&proxy, "/api/findings?service=checkout&rule=flush");
    let [finding] = &findings.as_array().unwrap()[..] else { panic!("{findings}") };
    assert_eq!((&finding["count"], &finding["addresses"]), (&json!(30), &json!(["127.0.0.1"])));
    assert_eq!(finding["client_names"].as_array().unwrap().len(), 5);
    assert_eq!(proxy.metric(series), 30.0);
    let logged: Value = serde_json::from_str(&proxy.finding("flush")).unwrap();
    assert_eq!((&logged["service"], &logged["allow"]), (&json!("checkout"), &finding["allow"]));
}

#[test]
fn each_offered_exception_loads_and_silences_its_finding() {
    let long_key = format!("SETNX {}7 1", "order:item:".repeat(20));
    let many_keys = format!("MSETNX {} other:1 v", "lock:1 v ".repeat(5));
    let mistakes = [
        "FLUSHALL",
        "SELECT 3; FLUSHDB",
        "SETNX lock:thumb:17 1",
        "SETNX [a*]?:{7}:ann@example.com 1",
        &long_key,
        "SET lock:9 t NX PX 9000; DEL lock:9",
        "SET lock:9 t NX PX 9000; DEL lock:9 other",
        "KEYS session:1*",
        "SET cache:7 v",
        &many_keys,
        "CONFIG SET maxmemory 0",
        "EVAL \"return redis.call('flushdb')\" 0",
        "EVAL \"return loadstring(ARGV[1])()\" 0 \"return 1\"",
    ];
    let logins = ["PING", r#"CLIENT SETNAME "job[1]*'\\\"""#, "AUTH jobs pw", "AUTH shop pw"];
    let server = Server::start(&[SHOP[0], "user jobs on >pw ~* +@all"]);
    let config = format!("{CHECKOUT}{CACHE}\n");
    let findings_under = |config: &str| {
        let proxy = Proxy::start(&server, config, &["--http", "127.0.0.1:0"]);
        for (login, mistake) in logins.iter().flat_map(|login| mistakes.map(|it| (login, it))) {
            server.call("FLUSHALL");
            let mut client = proxy.connect();
            assert!(client.call(login).starts_with('+'), "{login}");
            mistake.split("; ").for_each(|line| _ = client.call(line));
        }
        let mut findings = api(&proxy, "/api/findings").as_array().unwrap().clone();
        findings.retain(|finding| finding["rule"] != "connection-churn");
        findings
    };

    // The two DELs are one finding, whose block must cover the latest of them.
    let findings = findings_under(&config);
    assert!(findings.len() >= logins.len() * (mistakes.len() - 1), "{findings:#?}");
    let blocks: String = findings.iter().map(|it| it["allow"].as_str().unwrap()).collect();
    assert_eq!(findings_under(&(config + &blocks)), [Value::Null; 0], "{blocks}");
}

#[test]
fn an_offered_exception_covers_no_other_database_script_key_or_client() {
    needs_all_rights();
    let (_server, proxy) = start_with_http("");
    let run = |name: &str, line: &str| {
        let mut client = proxy.connect();
        client.pipeline(&[&format!("CLIENT SETNAME {name}"), "SELECT 3"]);
        line.split("; ").map(|line| client.call(line)).last().unwrap()
    };
    let script = "EVAL \"redis.call('flushall')\" 0";
    for line in ["FLUSHDB", script, "SETNX lock:a:1 1"] {
        run("cron", line);
    }
    let findings = api(&proxy, "/api/findings");
    let blocks = findings.as_array().unwrap().iter().map(|it| it["allow"].as_str().unwrap());
    proxy.reload(&format!(
        "[rules.nx-without-expiry]\naction = 'block'\n{}",
        String::from_iter(blocks)
    ));

    assert_eq!(proxy.get("/").matches(">Allowed<").count(), 3);
    for (name, line, is_refused) in [
        ("cron", "FLUSHDB", false),
        ("cron", script, false),
        ("cron", "SETNX lock:a:2 1", false),
        ("cron", "SELECT 0; FLUSHDB", true),
        ("cron", "EVAL \"redis.call('FLUSHALL')\" 0", true),
        ("cron", "SETNX lock:b:2 1", true),
        ("web", "FLUSHDB", true),
    ] {
        assert_eq!(run(name, line).starts_with("-NOPERM"), is_refused, "{name}: {line}");
    }
    assert_eq!(proxy.get("/").matches(">Allowed<").count(), 3);
}

#[test]
fn a_filter_by_client_counts_what_that_instance_of_a_service_sent() {
    let (_server, proxy) = start_with_http("[[service]]\nname = 'jobs'\nclient = 'worker-*'");
    for worker in 0..8 {
        let mut client = proxy.connect();
        client.call(&format!("CLIENT SETNAME worker-{worker}"));
        client.pipeline(&vec!["SETNX lock:1 1"; 10 + worker]);
    }
    let count =
        |client| api(&proxy, &format!("/api/findings?client={client}"))[0]["count"].as_u64();
    let counts = ["worker-7", "worker-2", "127.0.0.1", "worker-9"].map(count);
    assert_eq!(counts, [Some(17), Some(12), Some(108), None]);
    assert_eq!(proxy.get("/").matches("<option value=\"worker-").count(), 8);
}

#[test]
fn a_search_finds_parts_of_names_but_only_the_starts_of_other_words() {
    let (_server, proxy) = start_with_http("");
    proxy.connect().pipeline(&["FLUSHALL", "SETNX joblock:1 1"]);
    for (words, rule) in [("lock", "nx-without-expiry"), ("blocked", "flush"), ("LUSH", "flush")] {
        let found = api(&proxy, &format!("/api/findings?q={words}"));
        let rules: Vec<_> = found.as_array().unwrap().iter().map(|it| &it["rule"]).collect();
        assert_eq!(rules, [rule], "{words}");
    }
}

#[test]
fn a_flood_of_findings_hides_no_new_sender_and_lowers_no_counter() {
    let (_server, proxy) = start_with_http("");
    let series = r#"respguard_verdicts_total{rule="flush",action="block",enforced="true"}"#;
    let mut flood = proxy.connect();
    for round in 1..=3 {
        let script = |number| format!("EVAL \"redis.call('flushall')--{round}.{number}\" 0");
        flood.pipeline(&Vec::from_iter((0..250).map(script)));
        assert_eq!(proxy.metric(series), f64::from(round * 250));
    }
    let mut late = proxy.connect();
    late.call("CLIENT SETNAME latecomer");
    late.call("FLUSHALL");

    assert_eq!(api(&proxy, "/api/findings?client=latecomer")[0]["count"], 1);
    assert!(api(&proxy, "/api/findings?rule=flush").as_array().unwrap().len() <= 501);
    proxy.logged("latecomer");
    assert_eq!(proxy.findings().iter().filter(|line| line["rule"] == "flush").count(), 201);
    assert!(!proxy.get("/metrics").contains("latecomer"));
}

#[test]
fn the_detail_follows_a_changed_policy() {
    let (_server, proxy) = start_with_http(CACHE);
    proxy.call("SET cache:1 v");
    proxy.reload(&CACHE.replace("5m", "9m"));
    proxy.call("SET cache:2 v");
    let finding = &api(&proxy, "/api/findings")[0];
    assert_eq!(finding["count"], 2);
    assert!(finding["detail"].as_str().unwrap().contains("9m"), "{finding}");
}
