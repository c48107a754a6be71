//! Whose expiry a key has, when another proxy may have set it. In doubt the key is kept.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use super::{POLICY, POLICYS, ttl};
use crate::support::*;

fn two_proxies() -> (Server, Proxy, Proxy) {
    let (server, first) = start(POLICY);
    let second = Proxy::start(&server, POLICY, &[]);
    (server, first, second)
}

#[test]
fn a_condition_is_overridden_only_while_the_expiry_is_the_one_that_was_attached() {
    let (server, first, second) = two_proxies();
    if !server.is_at_least(7, 0) {
        return assert!(first.call("EXPIRE c:k 60 NX").starts_with("-ERR wrong number"));
    }
    for (by_second, by_first, reply, seconds) in [
        ("EXPIRE c:k 2592000", "EXPIRE c:k 60 NX", ":0¶", 2_592_000),
        ("EXPIRE c:k 60", "EXPIRE c:k 1800 XX", ":1¶", 1800),
        ("EXPIRE c:k 60", "PERSIST c:k", ":1¶", -1),
        ("PING", "EXPIRE c:k 60 NX", ":1¶", 60),
    ] {
        for lines in [&[by_first][..], &["MULTI", by_first, "EXEC"]] {
            first.connect().pipeline(&["DEL c:k", "HSET c:k f v"]);
            second.call(by_second);
            assert!(first.connect().pipeline(lines).pop().unwrap().ends_with(reply), "{lines:?}");
            assert!((seconds - 30..=seconds).contains(&ttl(&server, "c:k")), "{lines:?}");
        }
    }
}

#[test]
fn a_policys_ttl_never_leaves_its_prefix() {
    let (server, first, second) = two_proxies();
    let script = "\"return redis.call('RENAME', KEYS[1], KEYS[2])\"";
    let unseen = server.call("SCRIPT LOAD \"redis.call('COPY', KEYS[1], KEYS[2]) return 1\"");
    for lines in [
        &["RENAME c:d kept"][..],
        &["COPY c:d kept"],
        &["MULTI", "RENAME c:d between", "RENAME between kept", "EXEC"],
        &[&format!("EVAL {script} 2 c:d kept")],
        &["MULTI", "RENAME c:d between", &format!("EVAL {script} 2 between kept"), "EXEC"],
        &[&format!("EVALSHA {} 2 c:d kept", payload(&unseen))],
    ] {
        for proxy in [&first, &second] {
            first.connect().pipeline(&["DEL kept", "SET c:d v"]);
            proxy.connect().pipeline(lines);
            assert_eq!(ttl(&server, "kept"), -1, "{lines:?}");
        }
    }
    assert!(second.finding("ttl-escaped").contains("so that was dropped"));
}

#[test]
fn a_condition_behind_a_rename_in_a_transaction_does_not_see_the_policys_ttl() {
    let (server, proxy) = start(POLICY);
    let conditions = [("EXPIRE kept 90 NX", ":1¶", 90), ("EXPIRE kept 90 XX", ":0¶", -1)];
    let conditions = conditions.into_iter().filter(|_| server.is_at_least(7, 0));
    for (line, reply, seconds) in conditions.chain([("PERSIST kept", ":0¶", -1)]) {
        proxy.connect().pipeline(&["DEL kept", "SET c:d v"]);
        let lines = ["MULTI", "RENAME c:d between", "RENAME between kept", line, "EXEC"];
        assert!(proxy.connect().pipeline(&lines)[4].ends_with(reply), "{line}");
        assert!((seconds - 30..=seconds).contains(&ttl(&server, "kept")), "{line}");
    }
}

#[test]
fn an_expiry_that_is_known_to_be_the_apps_goes_along() {
    let (server, first, second) = two_proxies();
    let renamed = |proxy: &Proxy, key: &str| {
        proxy.call(&format!("RENAME {key} kept"));
        ttl(&server, "kept")
    };
    first.call("SET c:long v EX 90000");
    assert!(renamed(&second, "c:long") > 89_000);
    first.call("SET c:seen v EX 600");
    assert!(renamed(&first, "c:seen") > 500);
    first
        .connect()
        .pipeline(&(0..30).map(|n| format!("SET c:otp:{n} v EX 600")).collect::<Vec<_>>());
    second.call("SET c:otp:99 v EX 600");
    assert!(renamed(&first, "c:otp:99") > 500);
    // What this proxy saw is no longer so.
    first.call("SET c:changed v EX 600");
    second.call("SET c:changed v");
    assert_eq!(renamed(&first, "c:changed"), -1);
    // A script's other keys keep their own.
    first.connect().pipeline(&["SET c:d v", "SET other v EX 600"]);
    second.call("EVAL \"redis.call('RENAME', KEYS[1], KEYS[2])\" 3 c:d kept other");
    assert!(ttl(&server, "kept") == -1 && ttl(&server, "other") > 500);
}

#[test]
fn a_transaction_that_its_client_abandons_changes_no_expiry() {
    let (server, mut proxy) = start(POLICY);
    server.connect().pipeline(&["SET c:d v", "SET kept v EX 600", "HSET c:permanent f v"]);
    proxy.connect().pipeline(&["MULTI", "RENAME c:d kept", "HSET c:permanent f w"]);
    // A stop waits for every TTL that is due.
    proxy.stop(rustix::process::Signal::TERM);
    assert!(ttl(&server, "kept") > 500 && ttl(&server, "c:permanent") == -1);
}

#[test]
fn a_key_that_moves_to_another_policy_gets_that_ones_ttl() {
    let (server, proxy) = start(&format!("{POLICY}[[ttl]]\nprefix = 'short:'\nttl = '1m'"));
    proxy.connect().pipeline(&["SET short:k v", "RENAME short:k c:k"]);
    assert!(POLICYS.contains(&ttl(&server, "c:k")));
}

#[test]
fn archives_of_a_busy_key_are_permanent() {
    let ((server, first, second), over) = (two_proxies(), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = SetOnDrop(&over);
        let writes = ["HINCRBY c:views f 1", "HSET c:views g 1"];
        for (proxy, write) in
            [&first, &second].into_iter().flat_map(|proxy| writes.map(|write| (proxy, write)))
        {
            let (mut client, over) = (proxy.connect(), &over);
            scope.spawn(move || {
                while !over.load(Relaxed) {
                    client.call(write);
                }
            });
        }
        let mut archiver = first.connect();
        for number in 0..300 {
            eventually("there is a key to rename", || {
                archiver.call(&format!("RENAME c:views archive:{number}")) == "+OK¶"
            });
        }
    });
    let mut wire = server.connect();
    assert!((0..300).all(|number| wire.integer(&format!("TTL archive:{number}")) == -1));
}

#[test]
fn a_lock_under_a_policy_is_still_reported() {
    let (_server, proxy) = start("[[ttl]]\nprefix = ':1:'\nttl = '1h'");
    proxy.connect().pipeline(&["SET :1:page:home x NX", "SET :1:lock:nightly x NX"]);
    assert!(proxy.finding("nx-without-expiry").contains("lock:nightly"));
}
