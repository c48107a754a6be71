//! Counters, and writes under a policy with `grace`, wait for the app's own expiry.

use std::thread;

use rustix::process::Signal;

use super::{POLICY, POLICYS, gets_policys_ttl, ttl};
use crate::support::*;

/// Longer than any test, so that nothing depends on how quickly the app follows up.
const PATIENT: &str = "[[ttl]]\nprefix = 'c:'\nttl = '1h'\ngrace = '1m'\n";

const COUNTERS: [&str; 7] = [
    "INCR K",
    "DECRBY K 0",
    "INCRBYFLOAT K 1.5",
    "HINCRBY K f 1",
    "HINCRBYFLOAT K f 1",
    "ZINCRBY K 1 m",
    "EVAL \"return redis.call('incr',KEYS[1])\" 1 K",
];

#[test]
fn a_counter_has_no_ttl_at_first_and_then_the_policys() {
    let (server, proxy) = start(POLICY);
    let (mut client, mut keys) = (proxy.connect(), Vec::new());
    for (number, counter) in COUNTERS.iter().enumerate() {
        let [alone, queued, left] = ["a", "q", "l"].map(|way| format!("c:{way}{number}"));
        let line = |key: &str| counter.replace(" K", &format!(" {key}"));
        assert_eq!(client.pipeline(&[line(&alone), format!("TTL {alone}")])[1], ":-1¶");
        client.pipeline(&["MULTI", &line(&queued), "EXEC"]);
        proxy.connect().pipeline(&["CLIENT SETNAME gone", &line(&left)]);
        keys.extend([alone, queued, left]);
    }
    client.send(&["BLPOP jobs 0"]);
    keys.iter().for_each(|key| gets_policys_ttl(&server, key));
}

#[test]
fn a_rate_limiter_gets_its_own_expiry_through_either_proxy() {
    let (server, first) = start(PATIENT);
    let second = Proxy::start(&server, PATIENT, &[]);
    let in_lua = "EVAL \"if redis.call('ttl', KEYS[1]) == -1 then redis.call('expire', KEYS[1], 60) end\" 1 c:lua";
    for proxy in [&first, &second] {
        server.call("DEL c:app c:lua c:set c:nx");
        first.connect().pipeline(&["INCR c:app", "INCR c:lua", "SET c:set 1", "INCR c:nx"]);
        first.reload(PATIENT);
        assert_eq!(
            proxy.connect().pipeline(&["TTL c:app", "EXPIRE c:app 60", "TTL c:set"]),
            [":-1¶", ":1¶", ":-1¶"]
        );
        proxy.call(in_lua);
        if server.is_at_least(7, 0) {
            assert_eq!(proxy.call("EXPIRE c:nx 60 NX"), ":1¶");
        }
        assert!(["c:app", "c:lua"].iter().all(|key| (1..=60).contains(&ttl(&server, key))));
    }
}

#[test]
fn of_four_clients_that_count_the_first_sets_the_expiry() {
    let (server, first) = start(POLICY);
    let second = Proxy::start(&server, POLICY, &[]);
    let condition = if server.is_at_least(7, 0) { " NX" } else { "" };
    thread::scope(|scope| {
        for mut client in [&first, &second, &first, &second].map(Proxy::connect) {
            scope.spawn(move || {
                for key in (0..500).map(|number| format!("c:{number}")) {
                    if client.integer(&format!("INCR {key}")) == 1 {
                        assert_eq!(client.call(&format!("EXPIRE {key} 600{condition}")), ":1¶");
                    }
                }
            });
        }
    });
    // A stop waits for every grace period.
    [first, second].iter_mut().for_each(|proxy| assert!(proxy.stop(Signal::TERM).success()));
    let mut wire = server.connect();
    assert!((0..500).all(|number| (1..=600).contains(&wire.integer(&format!("TTL c:{number}")))));
}

#[test]
fn the_ttl_arrives_though_the_client_has_left_its_password_has_changed_and_the_proxy_stops() {
    let server = Server::start(&["user app on >old ~* +@all"]);
    let (mut proxy, mut admin) = (Proxy::start(&server, POLICY, &[]), server.connect());
    proxy.connect().pipeline(&[
        "AUTH app old",
        "SELECT 1",
        "INCR c:left",
        "INCR c:kept",
        "PERSIST c:kept",
    ]);
    admin.pipeline(&["ACL SETUSER app resetpass >new", "SELECT 1"]);
    assert!(proxy.stop(Signal::TERM).success());
    assert!(POLICYS.contains(&admin.integer("TTL c:left")));
    assert_eq!(admin.integer("TTL c:kept"), -1);
}

#[test]
fn a_stop_cuts_short_a_grace_period_that_outlasts_the_drain() {
    let (server, mut proxy) = start(&format!("{PATIENT}[limits]\ndrain_timeout = '6s'"));
    proxy.call("INCR c:k");
    assert!(proxy.stop(Signal::TERM).success());
    assert!(POLICYS.contains(&ttl(&server, "c:k")));
}

#[test]
fn a_delayed_ttl_that_the_user_may_not_set_is_a_finding() {
    let server = Server::start(&["user narrow on >n ~* +incr"]);
    let proxy = Proxy::start(&server, POLICY, &[]);
    proxy.connect().pipeline(&["AUTH narrow n", "INCR c:k"]);
    proxy.logged("could not be attached: the server answered NOPERM");
}

#[test]
fn an_app_that_asks_for_the_ttl_after_a_write_is_told_of_grace() {
    let (_server, proxy) = start(POLICY);
    let mut client = proxy.connect();
    client.call("INCR c:counter");
    eventually("the counter has its TTL", || client.integer("TTL c:counter") > 0);
    client.call("FLUSHALL");
    proxy.logged("FLUSHALL");
    assert!(!proxy.log().contains("give the policy a `grace`"));
    eventually("the finding names the setting", || {
        for line in ["DEL c:k", "HSET c:k f v", "TTL c:k"] {
            client.call(line);
        }
        proxy.log().contains("give the policy a `grace`")
    });
}

#[test]
fn a_key_that_is_known_to_have_a_ttl_needs_no_internal_command() {
    let (server, proxy) = start(POLICY);
    let mut client = proxy.connect();
    (0..100).for_each(|_| _ = client.call("HSET c:k f v"));
    assert!(server.calls("pexpire") + server.calls("eval") <= 2);
    // The reply shows that the key is new, however it went away.
    server.call("DEL c:k");
    client.call("HSET c:k f v");
    assert!(POLICYS.contains(&ttl(&server, "c:k")));
}

#[test]
fn large_replies_behind_a_write_pass_no_limit() {
    let (server, proxy) = start(&format!("{POLICY}[limits]\nclient_buffer = '8mb'"));
    server.call("SETRANGE big 999999 x");
    let mut client = proxy.connect();
    assert_eq!(client.send(&[&["HSET c:k f v"][..], &["GET big"; 20]].concat()).reply(), ":1¶");
    assert!((0..20).all(|_| client.frame().unwrap().len() > 1_000_000));
    gets_policys_ttl(&server, "c:k");
}

#[test]
fn a_counter_gets_its_ttl_though_an_earlier_delete_is_answered_later() {
    let (server, proxy) = start(POLICY);
    server.connect().pipeline(&["SETRANGE big 999999 x", "SET c:n 5"]);
    let mut slow = proxy.connect();
    slow.call("PING");
    slow.send(&[&["GET big"; 30][..], &["DEL c:n"]].concat());
    eventually("the counter is deleted", || server.call("EXISTS c:n") == ":0¶");
    assert_eq!(proxy.call("INCR c:n"), ":1¶");
    assert!((0..31).all(|_| slow.frame().is_some()));
    super::gets_policys_ttl(&server, "c:n");
}
