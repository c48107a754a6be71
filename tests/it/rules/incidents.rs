//! Sequences from real incidents, made smaller by the rules' settings.

use std::time::{SystemTime, UNIX_EPOCH};

use super::gate::{Gate, play};
use crate::support::*;

#[test]
fn an_expiry_in_the_wrong_unit_can_be_refused() {
    let (server, proxy) = start("[rules.expiry-unit]\naction = \"block\"");
    let later = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 8 * 3600;
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("SET k v EXAT {later}")), "+OK¶");
    for line in [&format!("SETEX k {later} v"), "EXPIREAT k 3600", &format!("PEXPIREAT k {later}")]
    {
        assert!(client.call(line).starts_with("-NOPERM respguard[expiry-unit]: "), "{line}");
    }
    assert!((1..=8 * 3600).contains(&server.connect().integer("TTL k")));
}

#[test]
fn only_collections_that_nothing_bounds_are_reported() {
    let config = "[rules.growing-collection]\nmax_length = 1000";
    let (server, gate) = Gate::start(config);
    let traffic = "\
        2500 times: LPUSH mail {n}\n\
        1500 times: SADD tag:7 page:{n}\n\
        1500 times: SADD visitors {n}\n\
        1500 times: RPUSH jobs {n}\n\
        BLPOP jobs 1";
    server.call("SADD visitors 0");
    server.call("EXPIRE visitors 600");
    play(traffic, &server, &gate);
    let mut shapes: Vec<_> = gate.findings().into_iter().map(|it| it.shape.unwrap()).collect();
    shapes.sort();
    assert_eq!(shapes, ["mail", "tag:{id}"]);
}

#[test]
fn a_collection_that_another_proxys_clients_drain_is_quiet() {
    let config = "[rules.growing-collection]\nmax_length = 1000";
    let (server, producers) = Gate::start(config);
    let consumers = Gate::before(&server, config);
    for _ in 0..30 {
        play("100 times: LPUSH mail {n}", &server, &producers);
        play("100 times: RPOP mail", &server, &consumers);
    }
    assert_eq!([producers.findings(), consumers.findings()].concat(), []);
    assert!(server.calls("llen") > 0);
}

#[test]
fn only_the_group_that_never_acknowledges_is_reported() {
    let (server, gate) = Gate::start("[rules.unacked-messages]\nmax_pending = 1000");
    let traffic = "\
        HELLO 3\n\
        1500 times: XADD orders {n}-0 id {n}\n\
        3 times: XGROUP CREATE orders group{n} 0\n\
        XREADGROUP GROUP group1 worker STREAMS orders >\n\
        XREADGROUP GROUP group2 worker NOACK STREAMS orders >\n\
        XREADGROUP GROUP group3 worker STREAMS orders >\n\
        XACK orders group3 1-0";
    play(traffic, &server, &gate);
    let [finding] = &gate.findings()[..] else { panic!("one finding was expected") };
    assert_eq!(finding.detail, "a consumer group has 1500 pending entries, and acknowledges none");
    assert_eq!(finding.count, 1);
}

#[test]
fn a_full_server_names_who_writes_keys_that_cannot_be_evicted() {
    let (server, gate) = Gate::start("");
    server.call("ACL SETUSER tags on >secret ~* +sadd");
    let limit = server.info("used_memory").parse::<u64>().unwrap() + (2 << 20);
    server.call(&format!("CONFIG SET maxmemory {limit}"));
    server.call("CONFIG SET maxmemory-policy volatile-lru");
    play("100 times: SET page:{n} {1kb} EX {300..399}", &server, &gate);
    for batch in 0..8 {
        play(
            &format!("AUTH tags secret\n500 times: SADD tag:{batch} {{n}}{{1kb}}"),
            &server,
            &gate,
        );
    }
    let [detail] = &gate.details("server-full")[..] else { panic!("one finding was expected") };
    assert!(
        detail.contains("127.0.0.1 as tags wrote the most without an expiry, to tag:{id}"),
        "{detail}"
    );
}

#[test]
fn large_values_count_with_their_whole_size() {
    let (server, gate) = Gate::start("");
    server.call("CONFIG SET maxmemory 6mb");
    play("100 times: SET small:{n} {1kb}\n50 times: SET large:{n} {200kb}", &server, &gate);
    assert!(gate.details("server-full")[0].contains("wrote the most, to large:{id}"));
}

#[test]
fn a_holder_that_finds_its_lock_taken_is_reported_and_the_next_is_not() {
    let (server, gate) = Gate::start("");
    let release = "EVAL \"if redis.call('GET', KEYS[1]) == ARGV[1] then \
        return redis.call('DEL', KEYS[1]) else return 0 end\" 1 lock:7";
    let (mut first, mut second) = (gate.connect(), gate.connect());
    first.pipeline(&["CLIENT SETNAME first", "SET lock:7 hunter2 NX PX 1"]);
    // The proxy times a lock from the reply, which comes after the server has started its clock.
    std::thread::sleep(std::time::Duration::from_millis(2));
    eventually("the lock is free", || second.call("SET lock:7 other NX PX 60000") == "+OK¶");
    assert_eq!(first.integer(&format!("{release} hunter2")), 0);
    assert_eq!([(); 2].map(|()| second.integer(&format!("{release} other"))), [1, 0]);
    drop((first, second, server));

    let [finding] = &gate.findings()[..] else { panic!("one finding was expected") };
    assert_eq!((&*finding.rule, finding.sender.name.as_deref()), ("lock-expired", Some("first")));
    assert!(!format!("{finding:?}").contains("hunter2"));
}

#[test]
fn a_plain_set_that_removes_expiries_is_reported_unless_expire_follows() {
    let (server, gate) = Gate::start("");
    let traffic = "\
        50 times: SET session:{n} new EX {300..360}\n\
        50 times: SET session:{n} changed\n\
        50 times: SET cart:{n} new EX {300..360}\n\
        50 times: SET cart:{n} changed\n\
        50 times: EXPIRE cart:{n} {300..360}";
    play(traffic, &server, &gate);
    assert_eq!(
        gate.details("ttl-removed"),
        ["session:{id}: a plain write removed the expiry of 20 or more keys of this shape"]
    );
}

#[test]
fn a_counted_loop_runs_and_a_search_through_every_key_does_not() {
    let (_server, proxy) = start("[rules.unbounded-script]\naction = \"block\"");
    let counted = "local t=redis.call('LRANGE',KEYS[1],0,9) local n=1 \
        while n<=#t do redis.call('LREM',KEYS[1],0,t[n]) n=n+1 end";
    let search = "local cursor, hit = '0' repeat local r = redis.call('SCAN', cursor) cursor = r[1] \
        for _, k in ipairs(r[2]) do if string.find(k, 'x') then hit = true end end until hit or cursor=='0'";
    assert_eq!(proxy.call(&format!("EVAL \"{counted}\" 1 list")), "$-1¶");
    assert!(
        proxy.call(&format!("EVAL \"{search}\" 0")).contains("until the SCAN cursor returns to 0")
    );
}

#[test]
fn a_secret_in_a_key_reaches_no_finding() {
    let (_server, gate) = Gate::start("");
    gate.connect()
        .pipeline(&["SET lock:/in?password=sesame t NX PX 9000", "DEL lock:/in?password=sesame"]);
    let findings = gate.findings();
    assert!(!findings.is_empty() && !format!("{findings:?}").contains("sesame"), "{findings:?}");
}

#[test]
fn words_in_any_alphabet_tell_findings_apart() {
    let (server, gate) = Gate::start("");
    play("SETNX блок:lock:7 a\nSETNX menü:lock:7 a", &server, &gate);
    let blocks = Vec::from_iter(gate.findings().iter().filter_map(|finding| finding.allow()));
    for key in ["key = \"блок:lock:*\"", "key = \"menü:lock:*\""] {
        assert!(blocks.iter().any(|block| block.contains(key)), "{blocks:?}");
    }
}

#[test]
fn a_time_in_the_wrong_unit_is_shown_as_it_was_sent() {
    let (server, gate) = Gate::start("");
    play("SET page:1 v EXAT 1798913345000", &server, &gate);
    let finding = gate.findings().into_iter().find(|it| *it.rule == *"expiry-unit").unwrap();
    assert_eq!(finding.example, "SET page:{id} ? EXAT 1798913345000");
}

#[test]
fn a_full_server_names_the_client_that_wrote_the_most() {
    let (server, gate) = Gate::start("");
    play("CLIENT SETNAME tagger\n2000 times: SET tag:{n} {1kb}", &server, &gate);
    server.call("CONFIG SET maxmemory 1");
    play("CLIENT SETNAME web\nSET page:1 v", &server, &gate);
    let details = gate.details("server-full");
    assert!(details[0].contains("127.0.0.1 (client tagger) wrote the most"), "{details:?}");
}

#[test]
fn evictions_are_blamed_on_the_sender_that_writes_the_most() {
    needs_all_rights();
    let (server, gate) = Gate::start("");
    let limit = server.info("used_memory").parse::<u64>().unwrap() + (6 << 20);
    server.call(&format!("CONFIG SET maxmemory {limit}"));
    server.call("CONFIG SET maxmemory-policy allkeys-lru");
    play("CLIENT SETNAME shop\n200 times: SET session:{n} {6kb}", &server, &gate);
    play("CLIENT SETNAME crawler\n300 times: SET page:{n} {40kb}", &server, &gate);
    let [detail] = &gate.details("server-full")[..] else { panic!("one finding was expected") };
    assert!(detail.starts_with("page:{id}: Redis is out of memory and evicts keys"), "{detail}");
    assert!(detail.contains("(client crawler) wrote the most lately"), "{detail}");
}

#[test]
fn a_huge_transaction_is_reported_although_slowlog_omits_it() {
    let (server, gate) = Gate::start("[rules.slow-command]\nmax_time = '1ms'");
    play("MULTI\n20000 times: SET item:{n} v\nEXEC", &server, &gate);
    let [detail] = &gate.details("slow-command")[..] else { panic!("one finding was expected") };
    assert!(detail.contains("EXEC held the server for 20000 commands"), "{detail}");
}
