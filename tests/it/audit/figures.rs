//! The report and the dashboard give the same figures.

use super::*;
use crate::support::start_with_http;

#[test]
fn both_count_only_the_bytes_that_store_or_return_data() {
    let (_server, mut proxy) = start_with_http(AUDIT);
    let (value, long) = ("x".repeat(2000), "k".repeat(900));
    let stores = [format!("SET page:1 {value}"), format!("RPUSH list:1 {value}")];
    let others = [
        format!("DEL {long}"),
        format!("EXPIRE {long} 60"),
        format!("LREM list:1 0 {long}"),
        format!("LPUSH page:1 {long}"),
        format!("ECHO {long}"),
        format!("GET {long}"),
        "GET page:1".into(),
        "LPOP list:1".into(),
    ];
    let mut client = proxy.connect();
    stores.iter().chain(&others).for_each(|line| _ = client.call(line));
    let response = proxy.get("/api/traffic");
    let live: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    drop(client);
    proxy.stop(Signal::TERM);

    let recorded = &report(&proxy)["traffic"];
    let (written, read) = (encode(&stores).len(), 2 * format!("$2000\r\n{value}\r\n").len());
    for (list, bytes) in [("bytes_written", written), ("bytes_read", read)] {
        assert_eq!(recorded[format!("clients_by_{list}")][0]["count"], bytes, "{list}");
        // The dashboard's figure fades by about 1% in the longest time that a test may wait.
        let shown = live[list]["clients"][0]["total"].as_u64().unwrap() as usize;
        assert!((bytes * 98 / 100..=bytes).contains(&shown), "{list}: {shown} of {bytes}");
    }
}

#[test]
fn a_database_has_only_its_own_findings() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&[
        "SETNX lock:1 a",
        "SETNX lock:2 a",
        "SETNX mutex:1 a",
        "SELECT 4",
        "SETNX lock:3 a",
        "SET lock:4 a NX EX 9",
        "SELECT 0",
        "SET lock:5 a NX",
        "SELECT 5",
        "SET lock:6 a",
    ]);
    proxy.stop(Signal::TERM);
    let found = |db: &str| {
        let report = search(&proxy, &["--db", db]);
        let row = |found: &Value| json!([found["command"], found["shape"], found["count"]]);
        report["findings"].as_array().unwrap().iter().map(row).collect::<Value>()
    };
    assert_eq!(found("4"), json!([["SETNX", "lock:{id}", 1]]));
    assert_eq!(
        found("0"),
        json!([["SETNX", "lock:{id}", 2], ["SET", "lock:{id}", 1], ["SETNX", "mutex:{id}", 1]])
    );
    assert_eq!(run_report(&proxy, &["--db", "5"]).0, 0);
}

#[test]
fn an_expiry_covers_the_updates_of_its_own_key_only() {
    let (_server, mut proxy) = start(AUDIT);
    let mut commands = Vec::new();
    for number in 0..340 {
        commands.extend(["cart", "user"].map(|name| format!("HSET {name}:{number} a 1")));
        commands.extend((number % 85 == 0).then(|| format!("EXPIRE cart:{number} 900")));
        commands.push(format!("EXPIRE user:{number} 900"));
        commands.push(format!("HSET user:{number} b 1"));
    }
    commands.extend(["HSET user:999 a 1", "DEL user:999"].map(String::from));
    proxy.connect().pipeline(&commands);
    proxy.stop(Signal::TERM);
    let traffic = &report(&proxy)["traffic"];
    assert_eq!(traffic["without_expiry"], json!([{"name": "cart:{id}", "count": 336}]));
    assert!(traffic["ttl_config"].as_str().unwrap().contains("prefix = \"cart:\"\nttl = \"15m\""));
}

#[test]
fn the_sender_of_a_few_heavy_commands_ranks_first_by_server_time() {
    let (server, mut proxy) = start(AUDIT);
    let fields = String::from_iter((0..5000).map(|n| format!(" field-{n} {}", "v".repeat(40))));
    server.connect().pipeline(&[format!("HSET big:1{fields}"), "HSET small:1 a 1".into()]);
    for (name, command, count) in [("web", "HGETALL small:1", 500), ("export", "HGETALL big:1", 5)]
    {
        let mut wire = proxy.connect();
        wire.call(&format!("CLIENT SETNAME {name}"));
        wire.pipeline(&vec![command; count]);
    }
    proxy.stop(Signal::TERM);

    let traffic = &report(&proxy)["traffic"];
    assert_eq!(traffic["busiest_clients"][0]["name"], "web from 127.0.0.1");
    assert_eq!(traffic["clients_by_server_micros"][0]["name"], "export from 127.0.0.1");
    let first = &traffic["commands_by_server_micros"][0];
    assert_eq!(first["name"], "HGETALL big:{id} by export from 127.0.0.1");
    assert!(first["count"].as_f64().unwrap() > 0.7 * traffic["server_micros"].as_f64().unwrap());
}
