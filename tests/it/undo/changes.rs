//! Copies of keys that are overwritten, or that lose elements.

use rustix::process::Signal;

use super::{named, restore_from};
use crate::support::*;

const CHANGES: &str = "[undo]\npath = 'undo'\nkeys = 's:*'\nchanges = 'c:*'\n";
const JOB: &str = "--since 10m --client job --replace --apply";

#[test]
fn of_fifty_damaged_keys_forty_return_and_the_rest_are_named() {
    needs_all_rights();
    let (server, mut proxy) = start(CHANGES);
    let (mut app, mut job) = (named(&proxy, "app"), named(&proxy, "job"));
    for n in 0..10 {
        app.pipeline(&[
            format!("MSET s:del:{n} v s:declared:{n} v s:computed:{n} v c:set:{n} old"),
            format!("SET c:set:{n} v"),
            format!("HSET c:hash:{n} f v g w"),
        ]);
        job.pipeline(&[
            format!("DEL s:del:{n}"),
            format!("EVAL \"redis.call('del', KEYS[1])\" 1 s:declared:{n}"),
            format!("SET c:set:{n} wrong"),
            format!("HDEL c:hash:{n} f"),
            format!("SET c:set:{n} worse"),
        ]);
    }
    job.call("EVAL \"for i = 0, 9 do redis.call('del', 's:computed:' .. i) end\" 0");
    proxy.stop(Signal::KILL);

    restore_from(&[&proxy], &server, "--since 10m --client job")
        .says(1, &["Now missing: 20. Changed: 20. The same: 0."]);
    restore_from(&[&proxy], &server, JOB)
        .says(1, &["Restored 40 keys", "keys that start with s:computed:  EVAL by"])
        .says(1, &["client job", "computes the names"]);
    restore_from(&[&proxy], &server, "--since 10m --client app").says(0, &[]);
    for n in 0..10 {
        let values = server.call(&format!("MGET s:del:{n} s:declared:{n} c:set:{n}"));
        assert_eq!(values, "*3¶$1¶v¶$1¶v¶$1¶v¶");
        assert_eq!(server.call(&format!("HMGET c:hash:{n} f g")), "*2¶$1¶v¶$1¶w¶");
    }
}

#[test]
fn every_way_to_change_a_key_leaves_a_copy_and_the_same_replies() {
    needs_all_rights();
    let (direct, (server, proxy)) = (Server::start(&[]), start(CHANGES));
    let ways: [(&str, &[&str]); 14] = [
        ("SET KEY v", &["SET KEY new", "DEL KEY"]),
        ("SET KEY v", &["MSET other 1 KEY new"]),
        ("SET KEY 1", &["INCR KEY", "GET KEY"]),
        ("SET KEY v", &["EXPIRE KEY 5"]),
        ("SET KEY v", &["UNLINK KEY", "SET KEY new", "APPEND KEY er"]),
        ("SET KEY v", &["RENAME KEY other"]),
        ("HSET KEY f v", &["HSET KEY f new"]),
        ("SADD KEY m", &["SREM KEY m"]),
        ("RPUSH KEY a b c", &["LTRIM KEY 0 0"]),
        ("RPUSH KEY a b c", &["BLPOP none KEY 0"]),
        ("ZADD KEY 1 a 2 b", &["MULTI", "ZREMRANGEBYSCORE KEY 0 1", "EXEC"]),
        ("SET KEY v", &["SELECT 1", "SET other new", "COPY other KEY DB 0 REPLACE"]),
        ("HSET KEY f v g w", &["EVAL \"return redis.call('hdel', KEYS[1], 'f')\" 1 KEY"]),
        ("SET KEY v", &["CLIENT REPLY SKIP", "SET KEY new", "CLIENT REPLY ON"]),
    ];
    for (number, (create, lines)) in ways.into_iter().enumerate() {
        let fill = |line: &str| {
            line.replace("KEYS", "\0").replace("KEY", &format!("c:{number}")).replace('\0', "KEYS")
        };
        let lines: Vec<_> = lines.iter().map(|line| fill(line)).collect();
        let replies = if lines[0] == "CLIENT REPLY SKIP" { 1 } else { lines.len() };
        for server in [&direct, &server] {
            server.call(&fill(create));
        }
        assert_eq!(
            named(&proxy, "job").send(&lines).replies(replies),
            direct.connect().send(&lines).replies(replies)
        );
        direct.connect().pipeline(&[fill("DEL KEY"), fill(create)]);
    }
    restore_from(&[&proxy], &server, JOB).says(0, &["Restored 14 keys"]);
    for key in (0..ways.len()).map(|number| format!("c:{number}")) {
        let state = [format!("DUMP {key}"), format!("TTL {key}")];
        assert_eq!(server.connect().pipeline(&state), direct.connect().pipeline(&state), "{key}");
    }
}

#[test]
fn a_busy_key_is_copied_once_in_a_period_and_other_keys_never() {
    let (server, proxy) = start(CHANGES);
    server.call("MSET c:busy 0 s:kept 0 other 0");
    let started = std::time::Instant::now();
    for _ in 0..4 {
        let lines = ["INCR c:busy", "INCR s:kept", "INCR other", "GET c:busy"].repeat(200);
        proxy.connect().pipeline(&lines);
    }
    let periods = started.elapsed().as_secs() / 10 + 2;
    assert!((1..=periods).contains(&server.calls("dump")), "{}", server.calls("dump"));
    assert_eq!(server.call("GET c:busy"), "$3¶800¶");
}

#[test]
fn a_write_that_cannot_be_copied_runs_and_leaves_a_gap() {
    let server = Server::start(&["rdbcompression no", "user narrow on >pw ~* +set +del"]);
    let config = format!("{CHANGES}max_size = '16kb'\nmax_key = '64kb'");
    let proxy = Proxy::start(&server, &config, &[]);
    server.connect().pipeline(&["SETRANGE c:big 99999 x", "SETRANGE c:full 30000 x", "SET c:k v"]);
    let listing = |filter| restore_from(&[&proxy], &server, filter);

    let replies = named(&proxy, "one").pipeline(&["DEL c:big", "SET c:big v"]);
    assert!(replies[0].contains("max_key") && replies[1] == "+OK¶", "{replies:?}");
    listing("--client one").says(1, &["c:big  SET by", "max_key"]).omits("DEL");

    let replies = named(&proxy, "two").pipeline(&["DEL c:full", "APPEND c:full x"]);
    assert!(replies[0].contains("max_size") && replies[1] == ":30002¶", "{replies:?}");
    proxy.logged("other writes run without one");
    listing("--client two").says(1, &["any key  APPEND by", "max_size"]).omits("DEL");

    assert_eq!(proxy.connect().pipeline(&["AUTH narrow pw", "SET c:k new"])[1], "+OK¶");
    listing("--user narrow").says(1, &["c:k  SET by user narrow", "may not run"]);
    listing("--client three").says(0, &[]);
}

#[test]
fn what_observe_mode_lets_through_leaves_a_gap() {
    needs_all_rights();
    let (server, proxy) = start(&format!("mode = 'observe'\n{CHANGES}max_key = '1kb'"));
    server.call("SETRANGE s:big 9999 x");
    assert_eq!(proxy.connect().pipeline(&["DEL s:big", "FLUSHDB"]), [":1¶", "+OK¶"]);
    restore_from(&[&proxy], &server, "--db 0").says(1, &["s:big  DEL by", "any key  FLUSHDB by"]);
    restore_from(&[&proxy], &server, "--db 1").says(0, &[]);
}

#[test]
fn a_client_that_is_not_let_in_leaves_nothing_in_the_store() {
    for settings in [&["requirepass pw"][..], &["requirepass pw", "rename-command HELLO ''"]] {
        let server = Server::start(settings);
        let proxy = Proxy::start(&server, &format!("mode = 'observe'\n{CHANGES}"), &[]);
        let script = "EVAL \"redis.call('del', 's:' .. math.random())\" 0";
        let replies = proxy.connect().pipeline(&["SET c:k v", "DEL s:k", "FLUSHALL", script]);
        assert!(replies.iter().all(|reply| reply.starts_with("-NOAUTH")), "{replies:?}");
        let files = respguard::undo::files_in(&proxy.path("undo")).unwrap();
        assert!(files.iter().all(|file| file.metadata().unwrap().len() == 32), "{settings:?}");
    }
}

#[test]
fn a_write_to_another_nodes_key_is_redirected_through_the_proxy() {
    let cluster = Cluster::start(3, &[]);
    let config = format!("{CHANGES}[cluster]\nports = '{}'\n", free_ports(50));
    let proxy = Proxy::start(&cluster.nodes[0], &config, &[]);
    // The tags of these keys belong to the three nodes in turn.
    for (node, key) in cluster.nodes.iter().zip(["c:{b}", "c:{c}", "c:{a}"]) {
        assert_eq!(node.call(&format!("SET {key} old")), "+OK¶");
        let mut reply = proxy.call(&format!("SET {key} new"));
        if let Some(redirection) = reply.clone().strip_prefix("-MOVED ") {
            let address = redirection.trim_end_matches('¶').split(' ').nth(1).unwrap();
            reply = Wire::connect(address).call(&format!("SET {key} new"));
        }
        assert_eq!(reply, "+OK¶");
    }
    restore_from(&[&proxy], &cluster.nodes[0], "--replace").says(0, &["Changed: 3."]);
}

#[test]
fn writes_that_wait_together_keep_their_order_and_their_ttls() {
    let (server, proxy) = start(&format!("[[ttl]]\nprefix = 'c:'\nttl = '1h'\n{CHANGES}"));
    let lines = [
        "SET c:1 v",
        "HSET c:2 f v",
        "EXPIRE c:2 500",
        "RPUSH c:3 v",
        "DEL c:1",
        "SADD c:1 m",
        "EXPIRE c:3 500 NX",
    ];
    let lines = &lines[..if server.is_at_least(7, 0) { 7 } else { 6 }];
    let replies = proxy.connect().pipeline(lines);
    assert_eq!(replies, Server::start(&[]).connect().pipeline(lines));
    eventually("the policy's TTL is attached", || server.connect().integer("TTL c:1") > 3000);
    assert!((1..=500).contains(&server.connect().integer("TTL c:2")));
}

#[test]
fn a_write_in_a_watched_transaction_runs_after_a_change_of_password() {
    let server = Server::start(&["user app on >old ~* +@all"]);
    let proxy = Proxy::start(&server, CHANGES, &[]);
    server.call("MSET c:k v s:k v");
    let mut client = proxy.connect();
    client.call("AUTH app old");
    server.call("ACL SETUSER app resetpass >new");
    let script = "EVAL \"return redis.call('del', KEYS[1])\" 1 s:k";
    let replies = client.pipeline(&["WATCH c:k", "MULTI", "SET c:k new", script, "EXEC"]);
    assert_eq!(replies[4], "*2¶+OK¶:1¶");
    restore_from(&[&proxy], &server, "--user app")
        .says(1, &["restore  s:k", "c:k  SET by", "could not be asked"]);
}
