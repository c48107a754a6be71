//! TTL policies, case by case.

mod grace;
mod ownership;
mod unanswered;

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use rustix::process::Signal;

use crate::support::*;

const POLICY: &str =
    "[[ttl]]\nprefix = 'c:'\nttl = '1h'\n[[ttl]]\nprefix = 'c:pinned:'\nttl = 'none'\n";
const POLICYS: std::ops::RangeInclusive<i64> = 3500..=3600;

fn ttl(server: &Server, key: &str) -> i64 {
    server.connect().integer(&format!("TTL {key}"))
}

/// Waits out a counter's grace period.
#[track_caller]
fn gets_policys_ttl(server: &Server, key: &str) {
    eventually(&format!("{key} has the policy's TTL"), || POLICYS.contains(&ttl(server, key)));
}

/// Each writes `c:k`, from the keys of [`SOURCES`].
const WRITES: &[&str] = &[
    "SET c:k v",
    "SET c:k v KEEPTTL",
    "SET c:k v GET",
    "SETNX c:k v",
    "GETSET c:k v",
    "MSET a 1 c:k v",
    "MSETNX c:k v",
    "APPEND c:k v",
    "SETRANGE c:k 1 v",
    "SETBIT c:k 1 0",
    "BITFIELD c:k SET u8 0 1",
    "BITOP NOT c:k s",
    "HSET c:k f v",
    "HMSET c:k f v",
    "HSETNX c:k f v",
    "LPUSH c:k v",
    "LMOVE l c:k LEFT LEFT",
    "BLMOVE l c:k LEFT LEFT 1",
    "BRPOPLPUSH l c:k 1",
    "SORT l STORE c:k",
    "SADD c:k m",
    "SMOVE set c:k m",
    "SUNIONSTORE c:k set",
    "ZADD c:k 1 m",
    "ZADD c:k INCR 1 m",
    "ZUNIONSTORE c:k 1 z",
    "ZRANGESTORE c:k z 0 -1",
    "GEOADD c:k 1 1 m",
    "GEORADIUS z 1 1 9 km STORE c:k",
    "GEOSEARCHSTORE c:k z FROMMEMBER m BYRADIUS 1 km",
    "PFADD c:k m",
    "PFMERGE c:k",
    "XADD c:k * f v",
    "XGROUP CREATE c:k g $ MKSTREAM",
    "COPY s c:k",
    "RENAME s c:k",
    "RENAMENX s c:k",
    r#"RESTORE c:k 0 "\x00\xc0\n\t\x00\xbem\x06\x89Z(\x00\n""#,
    "EVAL \"redis.call('lpush', KEYS[1], 1)\" 1 c:k",
    "EVAL \"redis.call('lpush', KEYS[1], 1) error('late')\" 1 c:k",
    // Only newer servers know these.
    "MSETEX 1 c:k v",
    "SET c:k v IFNE x",
    "HSETEX c:k EX 9999 FIELDS 1 f v",
    "ARSET c:k 0 v",
    "ARINSERT c:k v",
    "ARRING c:k 3 v",
    "VADD c:k VALUES 2 1 1 e",
];
const SOURCES: &[&str] = &["FLUSHALL", "SET s v", "RPUSH l 1", "SADD set m", "GEOADD z 1 1 m"];

#[test]
fn every_write_leaves_an_expiry_alone_pipelined_and_in_a_transaction() {
    needs_all_rights();
    let (server, proxy) = start(POLICY);
    for (number, &write) in WRITES.iter().enumerate() {
        for (protocol, lines) in [
            (2, &[write][..]),
            (3, &["PING", write, "PING"]),
            (2 + number % 2, &["MULTI", write, "EXEC"]),
        ] {
            let run = |mut wire: Wire| {
                server.connect().pipeline(SOURCES);
                wire.call(&format!("HELLO {protocol}"));
                (wire.pipeline(lines), ttl(&server, "c:k"))
            };
            let ((direct, direct_ttl), (proxied, proxied_ttl)) =
                (run(server.connect()), run(proxy.connect()));
            assert!(direct == proxied || write.starts_with("XADD"), "{lines:?}: {proxied:?}");
            let is_unknown_here = direct_ttl == -2 && number >= WRITES.len() - 7;
            assert!(
                POLICYS.contains(&proxied_ttl) || is_unknown_here,
                "{lines:?} left TTL {proxied_ttl}"
            );
        }
    }
}

#[test]
fn a_write_that_failed_or_changed_nothing_starts_no_clock() {
    let (server, proxy) = start(POLICY);
    server.connect().pipeline(&["SADD c:k m", "SET s v"]);
    let attempts = [
        "SADD c:k m",
        "SREM c:k x",
        "INCR c:k",
        "SET c:k v NX",
        "SETNX c:k v",
        "COPY s c:k",
        "SET c:k v BOGUS",
    ];
    proxy.connect().pipeline(&attempts);
    proxy.connect().pipeline(
        &[&["MULTI"], &attempts[..], &["EXEC", "MULTI", "SADD c:k new", "DISCARD"]].concat(),
    );
    assert_eq!(ttl(&server, "c:k"), -1);
}

#[test]
fn a_script_that_only_reads_leaves_the_policys_ttl_as_it_is() {
    let (server, proxy) = start(POLICY);
    let (mut client, reads) = (proxy.connect(), "EVAL \"return redis.call('get', KEYS[1])\" 1 c:k");
    for lines in [&["MULTI", "APPEND c:k 1", reads, "EXEC"][..], &["APPEND c:k 1", reads]] {
        client.pipeline(lines);
        assert!(POLICYS.contains(&ttl(&server, "c:k")), "{lines:?}");
        client.pipeline(&[reads, "RENAME c:k kept"]);
        assert_eq!(ttl(&server, "kept"), -1);
    }
}

#[test]
fn the_apps_intent_comes_first() {
    let (server, proxy) = start(POLICY);
    let mut cases = vec![
        (&["HSET c:k f v", "EXPIRE c:k 60", "HSET c:k g v"][..], ":1¶", "c:k", 60),
        (&["SET c:k v", "PERSIST c:k"], ":0¶", "c:k", -1),
        (&["APPEND c:k 1", "PERSIST c:k"], ":0¶", "c:k", -1),
        (&["SET c:k v", "RENAME c:k kept"], "+OK¶", "kept", -1),
        (&["APPEND c:k 1", "COPY c:k c:pinned:k"], ":1¶", "c:pinned:k", -1),
        (
            &["APPEND c:k 1", "RENAME c:k c:j", "RENAME c:j kept", "EXPIRE kept 60"],
            ":1¶",
            "kept",
            60,
        ),
        (&["APPEND c:k 1", "EXPIRE c:k 60", "RENAME c:k kept"], "+OK¶", "kept", 60),
    ];
    if server.is_at_least(7, 0) {
        cases.extend([
            (&["APPEND c:k 1", "EXPIRE c:k 60 NX"][..], ":1¶", "c:k", 60),
            (&["SET c:k 1", "EXPIRE c:k 9000 LT"], ":1¶", "c:k", 9000),
            (&["SET c:k 1", "EXPIRE c:k 60 XX"], ":0¶", "c:k", 3600),
            (
                &["APPEND c:k 1", "EXPIRE c:k 60 NX", "APPEND c:k 1", "EXPIRE c:k 900 NX"],
                ":0¶",
                "c:k",
                60,
            ),
        ]);
    }
    for (lines, last_reply, key, seconds) in cases {
        let pipelined = || proxy.connect().pipeline(lines).pop().unwrap();
        let pooled = || lines.iter().map(|line| proxy.call(line)).collect::<String>();
        let transacted =
            || proxy.connect().pipeline(&[&["MULTI"], lines, &["EXEC"]].concat()).pop().unwrap();
        for (way, run) in [
            ("pipelined", &pipelined as &dyn Fn() -> String),
            ("pooled", &pooled),
            ("in MULTI", &transacted),
        ] {
            proxy.call("DEL c:k c:j c:pinned:k kept");
            assert!(run().ends_with(last_reply), "{lines:?} {way}");
            let found = ttl(&server, key);
            assert!(
                found == seconds || (found > 0 && (seconds - 30..seconds).contains(&found)),
                "{lines:?} {way}: {found}"
            );
        }
    }
}

#[test]
fn each_key_gets_the_policy_of_its_own_database_with_jitter() {
    let (server, proxy) = start("[[ttl]]\nprefix = 'c:'\nttl = '1000s'\njitter = '100%'\ndb = 1");
    let mut client = proxy.connect();
    client.pipeline(&[
        "APPEND c:0 1",
        "APPEND c:1 1",
        "MOVE c:1 1",
        "COPY c:0 c:2 DB 1",
        "MULTI",
        "SELECT 1",
        "SET c:3 v",
        "SELECT 0",
        "APPEND c:4 1",
        "EXEC",
    ]);
    assert_eq!(client.pipeline(&["TTL c:0", "TTL c:4"]), [":-1¶"; 2]);
    client.call("SELECT 1");
    client.pipeline(&(4..30).map(|n| format!("SET c:{n} v")).collect::<Vec<_>>());
    let ttls: Vec<_> = (1..30).map(|n| client.integer(&format!("TTL c:{n}"))).collect();
    assert!(
        ttls.iter().all(|ttl| (900..=2000).contains(ttl)) && ttls.iter().any(|&ttl| ttl > 1200),
        "{ttls:?}"
    );
    client.call("MOVE c:9 0");
    assert_eq!(ttl(&server, "c:9"), -1);
}

#[test]
fn a_policy_never_touches_a_watch_or_waits_for_a_blocked_command() {
    let (server, proxy) = start(POLICY);
    let mut client = proxy.connect();
    assert_eq!(
        client.pipeline(&[
            "APPEND c:k 1",
            "WATCH c:k",
            "APPEND c:j 1",
            "MULTI",
            "APPEND c:k 1",
            "EXEC"
        ])[5],
        "*1¶:2¶"
    );
    client.pipeline(&["WATCH w", "APPEND c:k 1"]);
    server.call("SET w 1");
    assert_eq!(client.pipeline(&["APPEND c:j 1", "MULTI", "EXEC"])[2], "*-1¶");
    assert_eq!(client.send(&["APPEND c:new 1", "BLMOVE jobs c:taken LEFT LEFT 0"]).reply(), ":1¶");
    server.call("RPUSH jobs j");
    assert_eq!(client.reply(), "$1¶j¶");
    assert!(POLICYS.contains(&ttl(&server, "c:new")) && POLICYS.contains(&ttl(&server, "c:taken")));
}

#[test]
fn a_client_that_leaves_at_once_still_leaves_expiries() {
    let (server, proxy) = start(POLICY);
    proxy.connect().send(&(0..500).map(|n| format!("INCR c:{n}")).collect::<Vec<_>>());
    eventually("every key has its TTL", || server.info("db0").starts_with("keys=500,expires=500"));
}

#[test]
fn a_ttl_that_cannot_be_attached_is_a_finding_and_the_write_stands() {
    let server = Server::start(&["user narrow on >n ~* +append +set"]);
    let proxy = Proxy::start(&server, POLICY, &[]);
    assert_eq!(
        proxy.connect().pipeline(&["AUTH narrow n", "APPEND c:k 1", "SET c:s v"]),
        ["+OK¶", ":1¶", "+OK¶"]
    );
    proxy.logged("could not be attached: the server answered NOPERM");
    let unseen_select = ["REPLCONF ACK 0", "SELECT 0", "APPEND c:j 1", "SET c:t v"];
    proxy.connect().send(&unseen_select).replies(3);
    proxy.logged("user or database is not known");
    assert_eq!(
        ["c:k", "c:s", "c:j", "c:t"].map(|key| ttl(&server, key) > 0),
        [false, true, false, true]
    );
}

#[test]
fn the_server_says_where_the_keys_of_an_unknown_command_are() {
    let server = Server::start(&["rename-command HSET HS.PUT", "user narrow on >n ~* +get"]);
    let proxy = Proxy::start(&server, POLICY, &[]);
    // That one user may not ask must not cost the others their TTLs.
    proxy.connect().pipeline(&["AUTH narrow n", "HS.PUT c:k f v"]);
    assert_eq!(proxy.connect().pipeline(&["HS.PUT c:k c:f v", "hs.put c:j f v"]), [":1¶"; 2]);
    assert!(POLICYS.contains(&ttl(&server, "c:k")) && POLICYS.contains(&ttl(&server, "c:j")));
}

#[test]
fn an_exception_switches_the_policy_off() {
    let (server, proxy) = start(&format!(
        "{POLICY}[[allow]]\nrule = 'missing-ttl'\nkey = 'c:seed:*'\nreason = 'fixtures'"
    ));
    proxy.connect().pipeline(&["SET c:seed:1 v", "APPEND c:seed:2 1"]);
    assert_eq!(
        (ttl(&server, "c:seed:1"), ttl(&server, "c:seed:2"), proxy.findings().len()),
        (-1, -1, 0)
    );
}

#[test]
fn no_acknowledged_write_lacks_its_ttl_after_sigkill() {
    let server = Server::start(&[]);
    let next = AtomicU32::new(0);
    for round in 0..20 {
        let proxy = Proxy::start(&server, POLICY, &[]);
        let write_until_cut_off = |mut wire: Wire| {
            let mut acknowledged = Vec::new();
            loop {
                let first = next.fetch_add(8, Relaxed);
                let lines: Vec<_> = (first..first + 8)
                    .map(|n| WRITES[n as usize % 15].replace("c:k", &format!("c:{n}")))
                    .collect();
                _ = std::io::Write::write_all(&mut wire.socket, &encode(&lines));
                for n in first..first + 8 {
                    let Some(_) = wire.frame() else { return acknowledged };
                    acknowledged.push(format!("TTL c:{n}"));
                }
            }
        };
        server.call("SET s v");
        let questions = thread::scope(|scope| {
            let writers = [(); 4]
                .map(|()| proxy.connect())
                .map(|wire| scope.spawn(|| write_until_cut_off(wire)));
            let enough = next.load(Relaxed) + 300 + round * 20;
            eventually("the load is under way", || next.load(Relaxed) > enough);
            proxy.signal(Signal::KILL);
            writers.map(|writer| writer.join().unwrap()).concat()
        });
        let ttls = server.connect().pipeline(&questions);
        assert!(ttls.len() > 200 && ttls.iter().all(|ttl| !ttl.starts_with(":-")), "round {round}");
    }
}
