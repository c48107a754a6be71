//! Writes whose replies the client has turned off, or the proxy cannot count.

use rustix::process::Signal;

use super::{POLICY, POLICYS, ttl};
use crate::support::*;

/// MULTI without a reply makes the connection uncounted.
const WAYS_TO_SILENCE: [&[&str]; 2] =
    [&["CLIENT REPLY OFF"], &["CLIENT REPLY OFF", "MULTI", "EXEC"]];

#[test]
fn every_write_gets_its_ttl_and_the_apps_own_choice_stands() {
    for silence in WAYS_TO_SILENCE {
        let (server, proxy) = start(POLICY);
        let mut client = proxy.connect();
        client.send(silence).send(&[
            "HSET c:kept f v",
            "PERSIST c:kept",
            "HSET c:own f v",
            "EXPIRE c:own 90000",
            "SET c:string v",
            "HSET c:hash f v",
        ]);
        eventually("the hash has its TTL", || POLICYS.contains(&ttl(&server, "c:hash")));
        assert!(POLICYS.contains(&ttl(&server, "c:string")));
        assert!(ttl(&server, "c:kept") == -1 && ttl(&server, "c:own") > 89_000);
    }
}

#[test]
fn a_policys_ttl_never_leaves_its_prefix() {
    let renames = ["RENAME c:a between", "RENAME between kept", "RENAME c:b own", "EXPIRE own 900"];
    for silence in WAYS_TO_SILENCE {
        for leaves in [false, true] {
            let (server, proxy) = start(POLICY);
            let mut client = proxy.connect();
            client.pipeline(&["SET c:a v", "SET c:b v"]);
            client.send(silence).send(&renames);
            let _client = (!leaves).then_some(client);
            eventually("the TTL is dropped", || ttl(&server, "kept") == -1);
            eventually("the app's is set", || (800..=900).contains(&ttl(&server, "own")));
        }
    }
    let (_server, proxy) = start(POLICY);
    for lines in [
        &["CLIENT REPLY SKIP", "RENAME c:a kept", "PING"][..],
        &["CLIENT REPLY OFF", "RENAME c:a kept", "CLIENT REPLY ON"],
    ] {
        proxy.call("SET c:a v");
        assert_eq!(proxy.connect().send(lines).send(&["TTL kept"]).replies(2)[1], ":-1¶");
    }
}

#[test]
fn a_condition_does_not_see_the_policys_ttl() {
    let (server, proxy) = start(POLICY);
    for lines in [
        &["CLIENT REPLY OFF", "SET c:k v", "EXPIRE c:k 90000 NX", "CLIENT REPLY ON"][..],
        &["SET c:k v", "CLIENT REPLY SKIP", "EXPIRE c:k 90000 NX"],
    ] {
        let replies = proxy.connect().send(lines).send(&["ECHO end"]).replies(2);
        assert_eq!(replies, ["+OK¶", "$3¶end¶"]);
        assert!(ttl(&server, "c:k") > 89_000, "{lines:?}");
    }
}

#[test]
fn a_write_that_waits_in_the_server_still_gets_its_ttl() {
    for silence in WAYS_TO_SILENCE {
        let (server, proxy) = start(POLICY);
        let mut client = proxy.connect();
        client.send(silence).send(&[
            "BLPOP none 1.5",
            "HSET c:hash f v",
            "INCR c:count",
            "SET c:count 5 NX",
        ]);
        ["c:hash", "c:count"].iter().for_each(|key| super::gets_policys_ttl(&server, key));
    }
}

#[test]
fn with_replies_off_the_policys_ttl_is_dropped_before_the_next_command() {
    let (server, proxy) = start(POLICY);
    let mut client = proxy.connect();
    client.call("SET c:a v");
    client.send(&["CLIENT REPLY OFF", "RENAME c:a kept", "SET done 1"]);
    eventually("the commands have run", || server.call("EXISTS done") == ":1¶");
    assert_eq!(ttl(&server, "kept"), -1);
}

#[test]
fn a_write_that_never_reached_the_server_needs_no_ttl() {
    let address = format!("127.0.0.1:{}", free_port());
    let mut proxy = Proxy::launch(POLICY, &["--upstream", &address]);
    for writes in [&["HSET c:h f v", "INCR c:n"][..], &["MULTI", "RPUSH c:l v", "EXEC"]] {
        assert!(proxy.connect().send(writes).rest().starts_with("-ERR respguard[upstream]"));
    }
    // A stop waits for the TTLs that are due, or reports them.
    assert!(proxy.stop(Signal::TERM).success());
    assert_eq!(proxy.findings(), [] as [serde_json::Value; 0]);
}
