//! Runs every rule's documented examples, and the cases that need a real server.

mod cluster;
mod connections;
mod deletion;
mod field_expiry;
mod gate;
mod incidents;
mod limits;

use std::thread;

use gate::{Gate, play};
use respguard::{
    guard::{Rule, rules},
    observe::Finding,
};

use crate::support::*;

#[test]
fn every_bad_example_fires_its_rule_and_the_offered_exceptions_silence_it() {
    needs_all_rights();
    for_every_rule(|rule| {
        let findings_with = |exceptions: &str| {
            let config = format!("{}\n{exceptions}", rule.example_config);
            let findings = findings_of(rule, rule.bad, &config);
            Vec::from_iter(findings.into_iter().filter(|it| *it.rule == *rule.id))
        };
        let offered = String::from_iter(findings_with("").iter().map(|it| it.allow().unwrap()));
        match findings_with(&offered) {
            _ if offered.is_empty() => Err("it did not fire".into()),
            left if left.is_empty() => Ok(()),
            left => Err(format!("{offered} leaves {left:#?}")),
        }
    });
}

#[test]
fn every_good_example_is_quiet() {
    needs_all_rights();
    for_every_rule(|rule| match findings_of(rule, rule.good, rule.example_config) {
        findings if findings.is_empty() => Ok(()),
        findings => Err(format!("{findings:#?}")),
    });
}

#[test]
fn ordinary_traffic_makes_the_proxy_ask_the_server_nothing() {
    // A reply that a busy machine delays would be a reason to read SLOWLOG.
    let (server, gate) = Gate::start("[rules.slow-command]\nmax_time = '30s'");
    let traffic = "\
        300 times: SET page:{n} html EX 60\n\
        300 times: GET page:{1..600}\n\
        300 times: XADD events * n {n}\n\
        300 times: LPUSH jobs {n}\n\
        300 times: DEL page:{n}\n\
        300 times: INCR total";
    play(traffic, &server, &gate);
    assert_eq!(gate.findings(), []);
    assert_eq!(
        ["pttl", "xlen", "llen", "dbsize", "slowlog", "slowlog|get"].map(|name| server.calls(name)),
        [0; 6]
    );
}

/// Restores the server's default, which the tests otherwise raise.
const LOG_SLOW_COMMANDS: &str = "CONFIG SET slowlog-log-slower-than 10000";

/// Holds the server for 300 ms, however fast the machine is.
const SLOW_SCRIPT: &str = "EVAL \"\
    local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end \
    local stop = now() + 3e5 while now() < stop do end\" 1 report:7 hunter2";

#[test]
fn a_slow_command_is_reported_and_those_that_waited_for_it_are_not() {
    needs_all_rights();
    let (server, gate) = Gate::start("");
    server.call(LOG_SLOW_COMMANDS);
    let (mut slow, mut other) = (gate.connect(), gate.connect());
    slow.call("CLIENT SETNAME reports");
    other.call("CLIENT SETNAME shop");
    slow.send(&["SMEMBERS before", SLOW_SCRIPT, "SMEMBERS after"]);
    other.pipeline(&["HGETALL cart:1", "DEL cart:1"]);
    slow.replies(3);
    drop((slow, other));

    let [finding] = &gate.findings()[..] else { panic!("one finding was expected") };
    assert_eq!((&*finding.rule, &*finding.command), ("slow-command", "EVAL"));
    assert_eq!(finding.sender.name.as_deref(), Some("reports"));
    assert_eq!(finding.shape.as_deref(), Some("report:{id}"));
    assert!(!format!("{finding:?}").contains("hunter2"));
}

#[test]
fn without_the_right_to_read_slowlog_nobody_is_reported() {
    let (server, gate) = Gate::start("");
    server.connect().pipeline(&[LOG_SLOW_COMMANDS, "ACL SETUSER app on >secret ~* +@all -slowlog"]);
    assert_eq!(gate.connect().pipeline(&["AUTH app secret", SLOW_SCRIPT]), ["+OK¶", "$-1¶"]);
    assert_eq!(gate.findings(), []);
    assert!(server.call("ACL LOG").contains("slowlog"));
}

#[test]
fn a_lock_that_is_released_under_watch_is_safe() {
    let (_server, gate) = Gate::start("");
    let mut client = gate.connect();
    for line in ["SET lock:1 t NX PX 9000", "WATCH lock:1", "GET lock:1", "MULTI", "DEL lock:1"] {
        client.call(line);
    }
    assert_eq!(client.call("EXEC"), "*1¶:1¶");
    client.pipeline(&["SET mutex:1 t NX PX 9000", "MULTI", "DEL mutex:1", "EXEC"]);
    drop(client);
    let shapes: Vec<_> = gate.findings().into_iter().map(|it| it.shape.unwrap()).collect();
    assert_eq!(shapes, ["mutex:{id}"]);
}

#[test]
fn a_big_reply_inside_a_transaction_names_its_own_command() {
    let (server, gate) = Gate::start("");
    play("12000 times: SADD fans {n}\nMULTI\nSCARD fans\nSMEMBERS fans\nEXEC", &server, &gate);
    let found: Vec<_> = gate.findings().into_iter().map(|it| (it.command, it.detail)).collect();
    assert_eq!(found, [("SMEMBERS".into(), "the reply has 12000 elements".into())]);
}

#[test]
fn a_queue_on_a_server_that_evicts_any_key_is_reported() {
    needs_all_rights();
    let (server, gate) = Gate::start("");
    let traffic = "\
        on the server: CONFIG SET maxmemory 1gb\n\
        on the server: CONFIG SET maxmemory-policy allkeys-lru\n\
        3000 times: LPUSH jobs {n}\n\
        3000 times: BRPOP jobs 1";
    play(traffic, &server, &gate);
    let rules: Vec<_> = gate.findings().into_iter().map(|it| it.rule).collect();
    assert_eq!(rules, [std::sync::Arc::<str>::from("eviction-policy")]);
}

#[test]
fn del_reaches_the_server_as_unlink() {
    let (server, proxy) = start("[rules.blocking-del]\naction = \"rewrite\"");
    let replies = proxy.connect().pipeline(&["MSET a 1 b 2", "del a x", "MULTI", "DEL b", "EXEC"]);
    assert_eq!(replies, ["+OK¶", ":1¶", "+OK¶", "+QUEUED¶", "*1¶:1¶"]);
    assert_eq!((server.calls("del"), server.calls("unlink")), (0, 2));
}

#[test]
fn a_team_makes_an_endpoint_read_only() {
    let (server, proxy) = start(&team_rule("block", "command = \"@write\""));
    server.call("SET k 1");
    let mut client = proxy.connect();
    let mut by_sha = |source: &str| {
        let loaded = client.call(&format!("SCRIPT LOAD \"{source}\""));
        format!("EVALSHA {} 1 k", payload(&loaded))
    };
    let reading = by_sha("return redis.call('GET', KEYS[1])");
    let writing = by_sha("local call = redis.call return call('INCR', KEYS[1])");
    let unseen = server.call("SCRIPT LOAD \"return redis.call('DEL', KEYS[1])\"");
    let unseen = format!("EVALSHA {} 1 k", payload(&unseen));
    let by_argument = "EVAL \"return redis.call(ARGV[1], KEYS[1])\" 1 k";

    for line in ["DEL k", &writing, &unseen, &format!("{by_argument} INCR")] {
        assert!(is_refused(&client.call(line)), "{line}");
    }
    for line in ["GET k", &reading, &format!("{by_argument} GET")] {
        assert_eq!(client.call(line), "$1¶1¶", "{line}");
    }
}

#[test]
fn a_team_is_warned_of_keys_outside_its_naming_scheme() {
    let (_server, gate) =
        Gate::start(&team_rule("warn", "key_must_match = [\"shop:*\", \"job:*\"]"));
    let replies = gate.connect().pipeline(&["SET shop:1 v", "PING", "MSET job:1 v temp7 v"]);
    assert_eq!(replies, ["+OK¶", "+PONG¶", "+OK¶"]);
    let [finding] = &gate.findings()[..] else { panic!("one finding was expected") };
    assert_eq!((finding.shape.as_deref(), &*finding.fix), (Some("temp{id}"), "Ask the team."));
}

#[test]
fn a_team_limits_a_rate_across_the_connections_of_each_user() {
    let (server, proxy) =
        start(&team_rule("block", "command = \"INCR\"\nrate = \"3/h\"\nper = \"user\""));
    server.call("ACL SETUSER jobs on >secret ~* +@all");
    let refused = [(); 5].map(|()| is_refused(&proxy.call("INCR n")));
    assert_eq!(refused, [false, false, false, true, true]);
    assert_eq!(proxy.connect().pipeline(&["AUTH jobs secret", "INCR n"]), ["+OK¶", ":4¶"]);
}

fn team_rule(action: &str, fields: &str) -> String {
    format!("[[rule]]\nid = \"ours\"\naction = \"{action}\"\nmessage = \"Ask the team.\"\n{fields}")
}

fn is_refused(reply: &str) -> bool {
    reply.starts_with("-NOPERM respguard[ours]: ") && reply.ends_with(". Ask the team.¶")
}

/// Runs the examples in parallel, since most of the time is spent waiting for deferred checks. Some
/// rules measure time, so an example that fails while thirty servers share the machine runs again alone.
fn for_every_rule(check: fn(&Rule) -> Result<(), String>) {
    let start = |&rule: &&'static Rule| {
        let thread = thread::Builder::new().name(rule.id.into());
        let run = move || {
            needs_all_rights();
            check(rule).map_err(|_| rule)
        };
        thread.spawn(run).unwrap()
    };
    let threads: Vec<_> = rules::ALL.iter().map(start).collect();
    let failed: Vec<_> = threads.into_iter().filter_map(|it| it.join().unwrap().err()).collect();
    for rule in failed {
        check(rule).unwrap_or_else(|fault| panic!("{}: {fault}", rule.id));
    }
}

fn findings_of(rule: &Rule, example: &str, config: &str) -> Vec<Finding> {
    let (server, gate) = Gate::start(config);
    if rule.id == "slow-command" {
        server.call(LOG_SLOW_COMMANDS);
    }
    play(example, &server, &gate);
    gate.findings()
}
