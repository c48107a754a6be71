//! A rate for each hour holds a command for longer than any test lasts, so none depends on speed.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::{audited, named, search_service};
use crate::support::*;

/// The service `search` is only observed, and limited all the same.
fn limit(rate: &str, fields: &str) -> String {
    format!(
        "mode = 'observe'\n{}[[rule]]\nid = 'slow-down'\naction = 'delay'\nservice = 'search'\n\
         rate = '{rate}'\nper = 'service'\nmode = 'enforce'\nmessage = 'Search is limited.'\n{fields}\n",
        search_service("")
    )
}

fn wait_until_held(proxy: &Proxy, commands: u64) {
    let delayed = || {
        let response = proxy.get("/api/findings");
        let body = response.split_once("\r\n\r\n").unwrap().1;
        let findings: Vec<serde_json::Value> = serde_json::from_str(body).unwrap();
        let delays = findings.iter().filter(|finding| finding["action"] == "delay");
        delays.map(|finding| finding["count"].as_u64().unwrap()).sum::<u64>()
    };
    eventually("the commands are held", || delayed() == commands);
}

#[test]
fn a_limited_pipeline_is_answered_whole_in_order_and_no_sooner_than_the_rate_allows() {
    let (_server, mut proxy) = start_with(&limit("10/100ms", ""), &["--audit", "audit.jsonl"]);
    let (mut client, start) = (named(&proxy, "search"), Instant::now());
    let expected = Vec::from_iter((1..=60).map(|count| format!(":{count}¶")));
    assert_eq!(client.pipeline(&["INCR n"; 60]), expected);
    assert!(start.elapsed() >= Duration::from_millis(490));
    assert!(proxy.finding("slow-down").contains("delayed `INCR n`"));
    proxy.stop(Signal::TERM);
    assert_eq!(audited(&proxy, "verdict")[0]["verdict"], "delay");
}

#[test]
fn under_a_cap_a_held_wait_keeps_the_connection_that_carried_its_writes() {
    let cap = "[limits]\nupstream_connections = 2\n";
    let (_server, proxy) = start_with_http(&(limit("1/h", "") + cap));
    let mut held = named(&proxy, "search");
    assert_eq!(held.send(&["SET k v", "WAIT 0 0"]).reply(), "+OK¶");
    wait_until_held(&proxy, 1);
    let _others = [(); 4].map(|()| named(&proxy, "shop"));
    proxy.reload(cap);
    assert_eq!(held.reply(), ":0¶");
}

#[test]
fn others_pass_a_held_client_and_removing_the_rule_frees_it() {
    let (server, proxy) = start_with_http(&limit("2/h", ""));
    let mut held = named(&proxy, "search");
    assert_eq!(held.send(&["INCR n"; 4]).replies(2), [":1¶", ":2¶"]);
    wait_until_held(&proxy, 1);
    assert_eq!(named(&proxy, "shop").pipeline(&["GET n"; 50]), ["$1¶2¶"; 50]);
    assert_eq!(server.calls("incr"), 2);
    proxy.reload(&search_service(""));
    assert_eq!(held.replies(2), [":3¶", ":4¶"]);
}

#[test]
fn the_commands_of_a_client_that_left_are_dropped() {
    // The longer pipeline is more than the proxy reads of a held client.
    for length in [2, 15_000] {
        let (server, proxy) = start_with_http(&limit("1/h", ""));
        let mut leaving = named(&proxy, "search");
        assert_eq!(leaving.send(&vec!["INCR n"; length]).reply(), ":1¶");
        wait_until_held(&proxy, 1);
        drop(leaving);
        eventually("the client is gone", || proxy.metric("respguard_connections") == 0.0);
        proxy.reload(&search_service(""));
        assert_eq!((proxy.call("GET n"), server.calls("incr")), ("$1¶1¶".into(), 1));
    }
}

#[test]
fn a_client_is_limited_from_the_pipeline_in_which_it_names_itself() {
    let (server, proxy) = start_with_http(&limit("1/h", ""));
    let mut client = proxy.connect();
    client.send(&["CLIENT SETNAME search", "INCR n", "INCR n"]).replies(2);
    wait_until_held(&proxy, 1);
    assert_eq!(server.calls("incr"), 1);
}

#[test]
fn held_clients_leave_the_servers_connections_to_others() {
    let config = format!("{}[limits]\nupstream_connections = 4", limit("1/h", ""));
    let (_server, proxy) = start_with_http(&config);
    named(&proxy, "search").call("INCR n");
    let mut held = [(); 12].map(|()| named(&proxy, "search"));
    held.iter_mut().for_each(|client| _ = client.send(&["INCR n"]));
    wait_until_held(&proxy, 12);
    assert_eq!(named(&proxy, "shop").pipeline(&["MULTI", "GET n", "EXEC"])[2], "*1¶$1¶1¶");
}

#[test]
fn a_held_client_is_not_read() {
    let (_server, proxy) = start_with_http(&limit("1/h", ""));
    let mut held = named(&proxy, "search");
    held.send(&["GET k", "GET k"]).reply();
    wait_until_held(&proxy, 1);
    held.socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let megabyte = encode(&[format!("SET k {}", "x".repeat(1000))]).repeat(1000);
    let written = (0..200).take_while(|_| held.socket.write_all(&megabyte).is_ok()).count();
    assert!(written < 50, "{written} MB were taken");
    assert!(proxy.metric("respguard_buffered_bytes") < 4e6);
}

#[test]
fn a_transaction_runs_whole_and_the_next_waits_before_it_starts() {
    for opening in [&["MULTI"][..], &["WATCH n", "GET n", "MULTI"]] {
        let (server, proxy) = start_with_http(&limit("1/h", "command = ['GET', 'INCR']"));
        let transaction = [opening, &["INCR n", "INCR n", "INCR n", "EXEC"]].concat();
        let mut client = named(&proxy, "search");
        assert_eq!(client.pipeline(&transaction).last().unwrap(), "*3¶:1¶:2¶:3¶");
        client.send(&transaction);
        wait_until_held(&proxy, 1);
        assert_eq!(server.calls("multi"), 1);
        // This would abort a transaction whose WATCH had gone ahead.
        server.call("SET n 10");
        proxy.reload(&search_service(""));
        assert_eq!(client.replies(transaction.len()).last().unwrap(), "*3¶:11¶:12¶:13¶");
    }
}

#[test]
fn a_client_is_served_in_turn_beside_another_with_a_deep_pipeline() {
    let (_server, proxy) = start(&limit("1/50ms", ""));
    let (mut deep, mut modest) = (named(&proxy, "search"), named(&proxy, "search"));
    deep.send(&["INCR deep"; 2000]).reply();
    let seen = modest.pipeline(&["GET deep"; 5]);
    let counts = Vec::from_iter(seen.iter().map(|reply| payload(reply).parse::<u32>().unwrap()));
    assert!(counts[0] < counts[4] && counts[4] < 1000, "{counts:?}");
}

#[test]
fn a_rate_of_bytes_counts_the_replies() {
    let (server, proxy) = start_with_http(&limit("100kb/h", ""));
    server.call("SETRANGE big 60000 x");
    let mut client = named(&proxy, "search");
    assert_eq!(client.pipeline(&["GET small"; 100]), ["$-1¶"; 100]);
    [(); 2].map(|()| client.call("GET big")).iter().for_each(|reply| assert!(reply.len() > 60_000));
    client.send(&["GET big"]);
    wait_until_held(&proxy, 1);
    assert_eq!(server.calls("get"), 102);
}

#[test]
fn a_limit_needs_no_right_and_counts_no_command_before_a_login() {
    let server = Server::start(&["user default off", "user app on >secret ~* +get"]);
    let rule = "[[rule]]\nid = 'ours'\naction = 'delay'\nrate = '3/h'\nper = 'all'\nmessage = 'x'";
    let proxy = Proxy::start(&server, rule, &[]);
    let refusals = proxy.connect().pipeline(&["GET k"; 10]);
    assert!(refusals.iter().all(|reply| reply.starts_with("-NOAUTH")));
    let replies = proxy.connect().pipeline(&["AUTH app secret", "GET k", "GET k", "GET k"]);
    assert_eq!(replies, ["+OK¶", "$-1¶", "$-1¶", "$-1¶"]);
}

#[test]
fn a_held_command_does_not_hold_up_a_shutdown() {
    let config = format!("{}[limits]\ndrain_timeout = '5m'", limit("1/h", ""));
    let (_server, mut proxy) = start_with_http(&config);
    let mut held = named(&proxy, "search");
    held.send(&["INCR n", "INCR n"]).reply();
    wait_until_held(&proxy, 1);
    assert!(proxy.stop(Signal::TERM).success());
    assert_eq!(held.rest(), ":2¶");
}
