//! The `mass-delete` rule, and scripts that delete by pattern.

use std::thread;

use super::gate::{Gate, play};
use crate::support::*;

const WARN: &str = "[rules.mass-delete]\nmax_keys = \"100/min\"";
const BLOCK: &str = "[rules.mass-delete]\naction = \"block\"\nmax_keys = \"100/h\"";
const REFUSAL: &str = "-NOPERM respguard[mass-delete]: ";

/// Writes `prefix1` and so on, directly to the server.
fn fill(server: &Server, prefix: &str, count: usize) {
    let script = "for n = 1, ARGV[2] do redis.call('SET', ARGV[1] .. n, 'v') end";
    assert_eq!(server.call(&format!("EVAL \"{script}\" 0 {prefix} {count}")), "$-1¶");
}

fn size(server: &Server) -> i64 {
    server.connect().integer("DBSIZE")
}

/// The keys in a reply to KEYS or SCAN.
fn keys_in(reply: &str) -> Vec<&str> {
    reply.split('¶').filter(|line| line.contains(':')).collect()
}

#[test]
fn each_way_to_empty_a_database_is_reported_with_its_total() {
    let xargs = |gate: &Gate| {
        for keys in keys_in(&gate.connect().call("SCAN 0 COUNT 9999")).chunks(500) {
            gate.connect().call(&format!("del {}", keys.join(" ")));
        }
    };
    let scan_loop = |gate: &Gate| {
        let (mut client, mut cursor) = (gate.connect(), "0".to_owned());
        loop {
            let reply = client.call(&format!("SCAN {cursor} MATCH * COUNT 500"));
            client.pipeline(
                &keys_in(&reply).iter().map(|key| format!("UNLINK {key}")).collect::<Vec<_>>(),
            );
            cursor = reply.split('¶').nth(2).unwrap().to_owned();
            if cursor == "0" {
                break;
            }
        }
    };
    let one_del = |gate: &Gate| {
        let mut client = gate.connect();
        let keys = client.call("KEYS *");
        client.pipeline(&["MULTI", &format!("DEL {}", keys_in(&keys).join(" ")), "EXEC"]);
    };
    let expiries = |gate: &Gate| {
        gate.connect()
            .pipeline(&(1..=2000).map(|n| format!("EXPIRE session:{n} 0")).collect::<Vec<_>>());
    };
    let without_replies = |gate: &Gate| {
        let (mut client, keys) = (gate.connect(), (1..=2000).map(|n| format!("DEL session:{n}")));
        client.send(&["CLIENT REPLY OFF"]).send(&keys.collect::<Vec<_>>()).call("CLIENT REPLY ON");
    };
    thread::scope(|scope| {
        for delete in [xargs, scan_loop, one_del, expiries, without_replies] {
            scope.spawn(move || {
                needs_all_rights();
                let (server, gate) = Gate::start(WARN);
                fill(&server, "session:", 2000);
                delete(&gate);
                assert_eq!(
                    gate.details("mass-delete"),
                    ["session:{id}: the sender deleted 2000 keys through this proxy, and the database shrank by 100%, to 0 keys"]
                );
            });
        }
    });
}

#[test]
fn a_small_cache_a_queue_and_missing_keys_are_quiet() {
    let (server, gate) = Gate::start(WARN);
    fill(&server, "user:", 20_000);
    fill(&server, "page:", 600);
    fill(&server, "bull:mail:", 5000);
    play("600 times: DEL page:{n}\n9000 times: DEL absent:{n}", &server, &gate);
    assert_eq!(gate.details("mass-delete"), [""; 0]);

    let gate = Gate::before(&server, WARN);
    play("5000 times: DEL bull:mail:{n}", &server, &gate);
    assert_eq!((gate.details("mass-delete"), size(&server)), (Vec::new(), 20_000));
}

#[test]
fn invalidation_that_new_keys_make_up_for_is_quiet() {
    let (server, proxy) = start(WARN);
    let round: Vec<_> =
        (0..20).flat_map(|n| [format!("SET page:{n} v"), format!("DEL page:{n}")]).collect();
    let mut client = proxy.connect();
    eventually("a check has ended and the next has begun", || {
        client.pipeline(&round);
        server.calls("dbsize") >= 3
    });
    assert!(proxy.findings().is_empty(), "{:?}", proxy.findings());
}

#[test]
fn without_the_right_to_dbsize_a_deletion_is_not_taken_as_harmless() {
    let (server, gate) = Gate::start(WARN);
    server.call("ACL SETUSER app on >secret ~* +del");
    fill(&server, "page:", 20_000);
    play("AUTH app secret\n200 times: DEL page:{n}", &server, &gate);
    let [detail] = &gate.details("mass-delete")[..] else { panic!("one finding was expected") };
    assert!(detail.contains("deleted 200 keys through this proxy, and DBSIZE failed"), "{detail}");
}

#[test]
fn many_clients_of_one_sender_lose_at_most_the_limit_in_each_proxy() {
    let server = Server::start(&[]);
    let proxies = [(); 2].map(|()| Proxy::start(&server, BLOCK, &["--workers", "2"]));
    fill(&server, "session:", 2000);
    thread::scope(|scope| {
        for client in 0..20 {
            let lines: Vec<_> =
                (1..=100).map(|n| format!("DEL session:{}", client * 100 + n)).collect();
            let proxy = &proxies[client % 2];
            scope.spawn(move || proxy.connect().pipeline(&lines));
        }
    });
    assert_eq!(size(&server), 1800);

    proxies[0].reload(&format!("{BLOCK}\n[rules.hot-key]\naction = \"off\""));
    for line in [
        "GETDEL session:2000",
        "PEXPIREAT session:2000 1",
        "EVAL \"redis.call('UNLINK', KEYS[1])\" 1 session:2000",
    ] {
        let reply = proxies[0].call(line);
        assert!(reply.starts_with(REFUSAL) && reply.contains("raise max_keys"), "{reply}");
    }
}

#[test]
fn exempt_keys_and_missing_keys_use_no_budget() {
    let allow = "[[allow]]\nrule = \"mass-delete\"\nkey = \"cache:*\"\nreason = \"a cache\"";
    let (server, proxy) = start(&format!("{BLOCK}\n{allow}"));
    fill(&server, "cache:", 300);
    fill(&server, "user:", 101);
    let mut client = proxy.connect();
    for n in 1..=300 {
        assert_eq!(
            client.pipeline(&[format!("DEL cache:{n}"), format!("DEL absent:{n}")]),
            [":1¶", ":0¶"]
        );
    }
    let users = |count| (1..=count).map(|n| format!(" user:{n}")).collect::<String>();
    assert!(client.call(&format!("DEL cache:1{}", users(101))).starts_with(REFUSAL));
    assert_eq!(client.integer(&format!("DEL{}", users(100))), 100);
}

#[test]
fn a_client_that_is_not_logged_in_uses_nobodys_budget() {
    let server = Server::start(&[]);
    fill(&server, "user:", 101);
    server.call("CONFIG SET requirepass secret");
    let proxy = Proxy::start(&server, BLOCK, &[]);
    let deletes: Vec<_> = (1..=100).map(|n| format!("DEL user:{n}")).collect();
    assert!(proxy.connect().pipeline(&deletes).iter().all(|reply| reply.starts_with("-NOAUTH")));
    let mut client = proxy.connect();
    client.call("AUTH secret");
    assert_eq!(client.pipeline(&deletes), [":1¶"; 100]);
    assert!(client.call("DEL user:101").starts_with(REFUSAL));
}

#[test]
fn the_first_pipeline_of_a_connection_uses_the_senders_budget() {
    let (server, proxy) = start(BLOCK);
    fill(&server, "user:", 400);
    for keys in [1..=200, 201..=400] {
        proxy.connect().pipeline(&Vec::from_iter(keys.map(|n| format!("SET user:{n} x PXAT 5"))));
    }
    assert!(proxy.call("DEL user:400").starts_with(REFUSAL));
    assert_eq!(keys_in(&server.call("KEYS *")).len(), 300);
}

#[test]
fn the_total_covers_a_deletion_that_outlasts_a_check() {
    let (server, gate) = Gate::start(WARN);
    fill(&server, "session:", 1000);
    let delete = |keys: std::ops::RangeInclusive<usize>| {
        gate.connect().call(&keys.fold("DEL".to_owned(), |line, n| format!("{line} session:{n}")))
    };
    delete(1..=990);
    eventually("the first check has ended", || server.calls("dbsize") >= 2);
    delete(991..=1000);
    let [detail] = &gate.details("mass-delete")[..] else { panic!("one finding was expected") };
    assert!(
        detail.contains("deleted 1000 keys through this proxy, and the database shrank"),
        "{detail}"
    );
}

const SCAN_PAGE: &str = "local r = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 20) \
    for _, k in ipairs(r[2]) do redis.call('DEL', k) end return r[1]";

/// Calls a script with each cursor in place of `#`, until the scan ends or is refused.
fn scan_with(client: &mut Wire, line: &str) -> String {
    let mut reply = client.call(&line.replace('#', "0"));
    while !reply.starts_with('-') && payload(&reply) != "0" {
        reply = client.call(&line.replace('#', payload(&reply)));
    }
    reply
}

#[test]
fn a_script_that_deletes_pages_of_scan_is_counted() {
    let (server, gate) = Gate::start(WARN);
    fill(&server, "session:", 1000);
    let line = |pattern| format!("EVAL \"{SCAN_PAGE}\" 0 # {pattern}");
    scan_with(&mut gate.connect(), &line("session:*"));
    let [detail] = &gate.details("mass-delete")[..] else { panic!("one finding was expected") };
    assert!(detail.starts_with("session:*: the sender deleted up to "), "{detail}");

    let allow = "[[allow]]\nrule = 'mass-delete'\nkey = 'cache:*'\nreason = 'a cache'";
    let proxy = Proxy::start(&server, &format!("{BLOCK}\n{allow}"), &[]);
    fill(&server, "session:", 1000);
    fill(&server, "cache:", 1000);
    assert_eq!(scan_with(&mut proxy.connect(), &line("cache:*")), "$1¶0¶");
    assert!(scan_with(&mut proxy.connect(), &line("*")).starts_with(REFUSAL));
    // SCAN finishes the bucket that it is in, so a page can exceed its COUNT.
    assert!((850..=900).contains(&size(&server)), "{}", size(&server));

    let computed = SCAN_PAGE.replace("20", "ARGV[3] * 2");
    assert!(
        proxy.call(&format!("EVAL \"{computed}\" 0 0 * 1")).contains("number of keys is unknown")
    );
}

#[test]
fn a_queue_that_scans_for_its_own_jobs_is_quiet() {
    let (server, proxy) = start(BLOCK);
    fill(&server, "app:mail:", 500);
    let script = "local r = redis.call('SCAN', ARGV[3], 'MATCH', ARGV[1] .. ARGV[2]) \
        for _, k in ipairs(r[2]) do redis.call('ZREM', KEYS[3], k) redis.call('DEL', k) end return r[1]";
    let line =
        format!("EVAL \"{script}\" 3 app:mail:wait app:mail:paused app:mail:done app:mail: * #");
    assert_eq!((scan_with(&mut proxy.connect(), &line), size(&server)), ("$1¶0¶".into(), 0));
}

#[test]
fn scripts_that_delete_by_argument_or_by_expiry_are_counted() {
    let names = |prefix: &str| String::from_iter((1..=150).map(|n| format!(" {prefix}{n}")));
    let (keys, ids) = (names("session:"), names(""));
    let each_key = |call: &str, arguments: &str| {
        format!("EVAL \"for _, k in ipairs(KEYS) do {call} end\" 150{keys} {arguments}")
    };
    let deleting = [
        format!("EVAL \"return redis.call('del', unpack(ARGV))\" 0{keys}"),
        format!("EVAL \"return redis.call(unpack(ARGV))\" 0 UNLINK{keys}"),
        format!("EVAL \"for i = 1, #ARGV do redis.call('del', ARGV[i]) end\" 1 other{keys}"),
        format!(
            "EVAL \"for _, n in ipairs(ARGV) do redis.call('del', 'session:' .. n) end\" 0{ids}"
        ),
        each_key("redis.call('expire', k, 0)", ""),
        each_key("redis.call('pexpireat', k, ARGV[1])", "5"),
        each_key("redis.call('getex', k, 'EXAT', 1)", ""),
    ];
    let (server, proxy) = start(BLOCK);
    fill(&server, "session:", 150);
    for line in &deleting {
        assert!(proxy.call(line).starts_with(REFUSAL), "{line}");
    }
    assert!(
        proxy.call(&each_key("redis.call('expire', k, ARGV[1] - 9)", "9")).starts_with(REFUSAL)
    );
    assert_eq!(proxy.call(&each_key("redis.call('expire', k, ARGV[1])", "600")), "$-1¶");
    let passed = |script: &str| {
        let lines = (1..=150).map(|n| format!("EVAL \"{script}\" 0 session:{n} 0"));
        let replies = proxy.connect().pipeline(&Vec::from_iter(lines));
        replies.iter().filter(|reply| !reply.starts_with(REFUSAL)).count()
    };
    assert_eq!(passed("if ARGV[2] ~= '0' then redis.call('expire', ARGV[1], ARGV[2]) end"), 150);
    assert_eq!((passed("redis.call('del', ARGV[1])"), size(&server)), (100, 50));

    thread::scope(|scope| {
        for line in [&deleting[0], &deleting[4]] {
            scope.spawn(move || {
                let (server, gate) = Gate::start(WARN);
                fill(&server, "session:", 150);
                gate.connect().call(line);
                assert_eq!(
                    gate.details("mass-delete"),
                    ["session:{id}: the sender deleted 150 keys through this proxy, and the database shrank by 100%, to 0 keys"]
                );
            });
        }
    });
}

#[test]
fn a_script_that_deletes_every_key_is_a_flush() {
    needs_all_rights();
    let (server, proxy) = start("");
    fill(&server, "session:", 3);
    fill(&server, "user:", 3);
    let script = |pattern| {
        format!("\"for _, k in ipairs(redis.call('KEYS', {pattern})) do redis.call('DEL', k) end\"")
    };
    let loaded = proxy.call(&format!("SCRIPT LOAD {}", script("ARGV[1]")));
    let sha = payload(&loaded);
    for line in [
        format!("EVAL {} 0", script("'*'")),
        format!("EVALSHA {sha} 0 *"),
        format!("EVAL {} 0 \"\"", script("ARGV[1] .. '*'")),
        format!("EVAL {} 0", script("'*'").replace("'DEL', k", "'EXPIRE', k, 0")),
    ] {
        assert!(
            proxy.call(&line).starts_with("-NOPERM respguard[flush]: line 1 of script"),
            "{line}"
        );
    }
    assert_eq!(proxy.call(&format!("EVALSHA {sha} 0 session:*")), "$-1¶");
    assert!(proxy.finding("mass-delete").contains("deletes every key that matches a pattern"));

    proxy.reload(BLOCK);
    assert!(proxy.call(&format!("EVALSHA {sha} 0 user:*")).starts_with(REFUSAL));
    assert_eq!(size(&server), 3);
}
