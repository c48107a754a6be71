//! TTL coverage as the server confirms it, and the rankings by bytes.

use serde_json::Value;

use super::{CACHE, api};
use crate::support::*;

fn coverage(proxy: &Proxy, shape: &str) -> Value {
    let traffic = api(proxy, "/api/traffic");
    let row = traffic["shapes"].as_array().unwrap().iter().find(|row| row["shape"] == shape);
    row.map_or(Value::Null, |row| row["ttl"].clone())
}

fn wait_for_check(proxy: &Proxy, shape: &str) {
    eventually("the server is asked", || coverage(proxy, shape)["checked"].as_u64() > Some(0));
}

#[test]
fn coverage_is_what_the_server_says_and_survives_a_change_of_mode() {
    let (server, proxy) = start_with_http(&format!("mode = 'observe'\n{CACHE}"));
    server.call("SET rate:1 0 EX 600");
    let mut client = proxy.connect();
    for line in ["INCR rate:1", "HSET cache:1 f v", "SADD tags:1 a", "EXPIRE tags:1 600"] {
        client.call(line);
    }
    client.call("SADD tags:2 a");
    eventually("both tag sets are checked", || coverage(&proxy, "tags:{id}")["checked"] == 2);
    ["rate:{id}", "cache:{id}"].iter().for_each(|shape| wait_for_check(&proxy, shape));
    proxy.reload(CACHE);

    let none = ["rate:{id}", "cache:{id}", "tags:{id}"]
        .map(|shape| (coverage(&proxy, shape)["none"].as_f64().unwrap() * 10.0).round());
    assert_eq!(none, [0.0, 10.0, 5.0]);
    assert!(!proxy.get("/").contains("by policy"));
}

#[test]
fn a_user_who_may_not_read_ttls_gets_an_upper_bound_and_others_a_check() {
    let server = Server::start(&["user writer on >pw ~* +incr"]);
    let proxy = Proxy::start(&server, "", &["--http", "127.0.0.1:0"]);
    assert_eq!(proxy.connect().pipeline(&["AUTH writer pw", "INCR hidden:1"])[1], ":1¶");
    eventually("the server refuses the check", || server.call("ACL LOG").contains("pttl"));
    proxy.call("INCR open:1");
    wait_for_check(&proxy, "open:{id}");

    assert_eq!(coverage(&proxy, "hidden:{id}")["checked"], 0);
    let page = proxy.get("/");
    assert!(page.contains("Up to 100% without TTL") && !page.contains("All clear"), "{page}");
}

#[test]
fn the_sender_that_writes_most_bytes_is_named_though_it_sends_few_commands() {
    let (_server, proxy) = start_with_http("");
    let (mut export, mut web) = (proxy.connect(), proxy.connect());
    export.call("CLIENT SETNAME export");
    web.call("CLIENT SETNAME web");
    export.call(&format!("SET dump:1 {} EX 60", "x".repeat(500_000)));
    web.call("GET dump:1");
    web.pipeline(&["SET page:1 v EX 60"; 50]);

    let traffic = api(&proxy, "/api/traffic");
    assert_eq!(traffic["clients"][0]["name"], "web");
    for (list, sender) in [("bytes_written", "export"), ("bytes_read", "web")] {
        let (client, shape) = (&traffic[list]["clients"][0], &traffic[list]["shapes"][0]);
        assert_eq!((&client["name"], &shape["shape"]), (&sender.into(), &"dump:{id}".into()));
        assert!((490_000..501_000).contains(&shape["total"].as_u64().unwrap()), "{shape}");
    }
}

#[test]
fn a_hot_key_is_named_only_while_the_file_says_so() {
    let (_server, proxy) = start_with_http("");
    for (keys, is_named) in [("shape", false), ("full", true), ("shape", false)] {
        proxy.reload(&format!("[http]\nkeys = '{keys}'"));
        proxy.connect().pipeline(&["GET café:90210"; 10]);
        let hot = api(&proxy, "/api/traffic")["hot_keys"][0].take();
        assert!(hot["shape"].is_string(), "{hot}");
        assert_eq!(hot["key"], if is_named { "café:90210".into() } else { Value::Null });
        assert_eq!(proxy.get("/").contains("café:90210"), is_named);
    }
}

#[test]
fn many_reads_do_not_crowd_a_few_writes_out_of_the_sample() {
    let (_server, proxy) = start_with_http("");
    let (mut reader, mut writer) = (proxy.connect(), proxy.connect());
    writer.call("CLIENT SETNAME export");
    for length in 1..=20 {
        reader.pipeline(&["GET page:1"; 2000]);
        writer.call(&format!("SET {}1 {}", "ab:".repeat(length), "x".repeat(10_000)));
    }
    let traffic = || api(&proxy, "/api/traffic");
    eventually("all are listed", || traffic()["shapes_without_expiry"] == 20);
    let first = traffic()["bytes_written"]["clients"][0].take();
    assert_eq!(first["name"], "export");
    assert!((200_000..203_000).contains(&first["total"].as_u64().unwrap()), "{first}");
}
