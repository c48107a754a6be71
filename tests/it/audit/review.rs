//! The questions that a security review asks of the log.

use super::*;
use crate::support::needs_all_rights;

#[test]
fn it_tells_who_changed_the_server_and_to_what() {
    let (_server, mut proxy) =
        start(&format!("[rules.server-admin]\naction = 'off'\n{AUDIT}level = 'writes'"));
    proxy.connect().pipeline(&[
        "CONFIG SET maxmemory 1gb",
        "ACL SETUSER app on >hunter2 ~app:* +@read",
        "CONFIG SET masterauth hunter2",
    ]);
    proxy.stop(Signal::TERM);
    let (_, output) = run_report(&proxy, &["--command", "CONFIG SET,ACL"]);
    for line in [
        "CONFIG SET maxmemory 1gb ",
        "ACL SETUSER app on >? ~app:* +@read ",
        "CONFIG SET masterauth ? ",
    ] {
        assert!(output.contains(line), "{output}");
    }
    assert!(!fs::read_to_string(proxy.path("audit.jsonl")).unwrap().contains("hunter2"));
}

#[test]
fn the_rights_in_a_long_request_are_recorded_and_a_cut_is_marked() {
    needs_all_rights();
    let (_server, mut proxy) = start(&format!("[rules.server-admin]\naction = 'off'\n{AUDIT}"));
    let patterns: String = (0..1500).map(|number| format!(" ~app:{number}:*")).collect();
    assert_eq!(
        proxy.call(&format!("ACL SETUSER app ~{}{patterns} >hunter2", "k".repeat(100))),
        "+OK¶"
    );
    proxy.stop(Signal::TERM);
    let records = records(&proxy);
    let args: Vec<_> =
        records.iter().filter_map(|record| record["args"].as_array()).flatten().collect();
    assert_eq!((args.len(), args[1501], args[1502]), (1503, &json!("~app:1499:*"), &json!(">?")));
    assert_eq!(*args[1], format!("~{}...", "k".repeat(63)));
}

#[test]
fn the_use_of_an_exception_is_recorded_at_the_lowest_level() {
    needs_all_rights();
    let allow = "[[allow]]\nrule = 'flush'\ncommand = 'FLUSHDB'\nreason = 'ticket 12'";
    let (_server, mut proxy) = start(&format!("{AUDIT}level = 'findings'\n{allow}"));
    proxy.connect().pipeline(&["SET k v", "FLUSHDB"]);
    proxy.stop(Signal::TERM);
    let used = json!([["FLUSHDB", "ok", {"rule": "flush", "reason": "ticket 12"}]]);
    assert_eq!(pick(&records(&proxy), "command", &["cmd", "outcome", "exception"]), used);
    assert!(run_report(&proxy, &["--rule", "flush"]).1.contains("excepted from flush: ticket 12"));
}

#[test]
fn it_tells_who_read_a_key() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&[
        "SET k v",
        "GETEX k",
        "EVAL \"return redis.call('get', KEYS[1])\" 1 k",
        "SET k w GET",
        "EXPIRE k 60",
        "GETDEL k",
        "GET other",
    ]);
    proxy.stop(Signal::TERM);
    assert_eq!(
        commands_found(&proxy, &["--key", "k", "--command", "@read"]),
        ["GETEX", "EVAL", "SET", "GETDEL"]
    );
}

#[test]
fn it_finds_reads_of_keys_that_a_command_does_not_declare() {
    for keys in ["full", "shape"] {
        let (server, mut proxy) = start(&format!("{AUDIT}keys = '{keys}'"));
        server.connect().pipeline(&["SET card:1 v", "RPUSH l 1"]);
        proxy.connect().pipeline(&[
            "EVAL \"return redis.call('get', ARGV[1])\" 1 other card:1 hunter",
            "EVAL \"return redis.call('get', 'card:1')\" 0",
            "EVAL \"return redis.call('get', KEYS[1])\" 1 other card:1",
            "SORT l GET card:* STORE to",
            "SORT l BY weight:77:*",
        ]);
        proxy.stop(Signal::TERM);
        let reads = ["--key", "card:1", "--command", "@read"];
        assert_eq!(commands_found(&proxy, &reads), ["EVAL", "EVAL", "SORT"]);
        assert_eq!(
            commands_found(&proxy, &["--key", "card:1", "--command", "@delete"]),
            ["EVAL"; 2]
        );
        let (_, output) = run_report(&proxy, &reads);
        assert!(
            output.contains("SORT card:*") && !output.contains("without declaring"),
            "{output}"
        );
        let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
        assert_eq!((log.contains("hunter"), log.contains("weight:77")), (false, keys == "full"));
    }
}

#[test]
fn it_says_first_which_scripts_may_have_read_a_key_and_records_no_value_of_theirs() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&[
        "EVAL \"return redis.call('get', 'card:' .. ARGV[1])\" 0 1",
        "EVAL \"return redis.call('mget', KEYS[1], ARGV[1])\" 1 k card:1",
        "EVAL \"return redis.call('set', ARGV[1], ARGV[2])\" 1 k hunter",
        "EVAL \"if #KEYS == 0 then redis.call('get', ARGV[1]) else redis.call('set', KEYS[1], ARGV[1]) end\" 1 k hunter",
        &format!("EVAL \"return redis.call('get', ARGV[1])\" 0 card:{}", "1".repeat(3000)),
    ]);
    proxy.stop(Signal::TERM);
    let (_, output) = run_report(&proxy, &["--key", "card:1", "--command", "@read"]);
    let notices = output.split("\n\n").next().unwrap();
    assert!(notices.contains("5 other commands may have used such a key"), "{output}");
    assert!(!fs::read_to_string(proxy.path("audit.jsonl")).unwrap().contains("hunter"));
}

#[test]
fn a_long_delete_is_found_and_totalled_from_lines_that_rsyslog_keeps_whole() {
    let (server, mut proxy) = start(AUDIT);
    let keys: Vec<_> = (0..8000).map(|number| format!("session:{number}")).collect();
    server.call(&format!("MSET {} 1", keys.join(" 1 ")));
    let mut wire = proxy.connect();
    assert_eq!(
        wire.pipeline(&[format!("DEL {}", keys.join(" ")), "DEL session:1".into()]),
        [":8000¶", ":0¶"]
    );
    drop(wire);
    proxy.stop(Signal::TERM);

    assert!(
        fs::read_to_string(proxy.path("audit.jsonl"))
            .unwrap()
            .lines()
            .all(|line| line.len() < 8000)
    );
    for (key, summary) in [
        ("session:7999", "1 matching command. 1 key deleted."),
        ("*", "2 matching commands. 8,000 keys deleted."),
    ] {
        let (_, output) = run_report(&proxy, &["--key", key, "--command", "@delete"]);
        assert!(output.contains(summary), "{output}");
    }
}

#[test]
fn a_findings_log_says_first_that_it_cannot_tell_who_deleted_a_key() {
    let (_server, mut proxy) =
        start(&format!("{AUDIT}level = 'findings'\nmax_size = '4kb'\nkeep = 1"));
    let mut wire = proxy.connect();
    wire.pipeline(&["SET k v", "DEL k"]);
    wire.pipeline(&["SETNX lock 1"; 100]);
    drop(wire);
    proxy.stop(Signal::TERM);
    let (_, output) = run_report(&proxy, &["--key", "k", "--command", "@delete"]);
    let notices = output.split("\n\n").next().unwrap();
    assert!(notices.contains("level \"findings\"") && notices.contains("Older files"), "{output}");
}

#[test]
fn a_draft_shows_what_it_would_change_in_recorded_traffic() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&[
        "CLIENT SETNAME cron",
        "FLUSHDB",
        "SET page:1 a",
        "SET page:2 a EX 9",
        "DEL order:1",
        "DEL order:2",
        "SETNX lock:1 a",
        "KEYS *",
        "MONITOR x",
    ]);
    proxy.stop(Signal::TERM);
    let draft = "[rules.nx-without-expiry]\naction = 'block'\n\
        [[allow]]\nrule = 'flush'\nclient = 'cron'\nreason = 'nightly'\n\
        [[ttl]]\nprefix = 'page:'\nttl = '5m'\n\
        [[rule]]\nid = 'keep-orders'\naction = 'block'\ncommand = 'DEL'\nkey = 'order:*'\nmessage = 'Archive them.'";
    fs::write(proxy.path("draft.toml"), draft).unwrap();

    assert_eq!(search(&proxy, &["--config", "respguard.toml"])["draft"]["changed"], 0);
    let draft = &search(&proxy, &["--config", "draft.toml"])["draft"];
    let by_cron = |change: &str, count: u64| json!({"name": format!("{change} by cron from 127.0.0.1"), "count": count});
    assert_eq!(
        draft["changes"],
        json!([
            by_cron("allowed → blocked[keep-orders]: DEL order:{id}", 2),
            by_cron("allowed → rewritten[missing-ttl]: SET page:{id}", 1),
            by_cron("blocked[flush] → allowed: FLUSHDB", 1),
            by_cron("warning[nx-without-expiry] → blocked[nx-without-expiry]: SETNX lock:{id}", 1),
        ])
    );
    assert!(draft["not_judged"].as_array().unwrap().contains(&json!("big-value")));
}

#[test]
fn a_draft_limit_on_deletes_counts_only_keys_that_existed() {
    let (server, mut proxy) = start(AUDIT);
    server.call("MSET a 1 b 1 c 1 d 1");
    proxy.connect().pipeline(&["DEL x y", "DEL x y", "DEL a b", "DEL c d"]);
    proxy.stop(Signal::TERM);
    fs::write(
        proxy.path("draft.toml"),
        "[rules.mass-delete]\naction = 'block'\nmax_keys = '3/min'",
    )
    .unwrap();
    let changes = &search(&proxy, &["--config", "draft.toml"])["draft"]["changes"];
    assert_eq!(
        *changes,
        json!([{"name": "allowed → blocked[mass-delete]: DEL c by a client from 127.0.0.1", "count": 1}])
    );
}

#[test]
fn it_tells_when_the_policy_changed_and_which_server_this_was() {
    let server = Server::start(&[]);
    let mut proxy = Proxy::start(&server, &format!("mode = 'observe'\n{AUDIT}"), &[]);
    proxy.reload(AUDIT);
    fs::write(proxy.path("next.toml"), "mode = 'enfroce'").unwrap();
    fs::rename(proxy.path("next.toml"), proxy.path("respguard.toml")).unwrap();
    proxy.signal(Signal::HUP);
    proxy.logged("keeping the old policy");
    proxy.stop(Signal::TERM);

    let traffic = &report(&proxy)["traffic"];
    let [first, enforced, rejected] = [0, 1, 2].map(|at| &traffic["policy_changes"][at]);
    assert!(first["hash"].is_string() && first["hash"] != enforced["hash"]);
    assert!(enforced["changes"].to_string().contains("enforce"), "{enforced}");
    assert!(rejected["rejected"].as_str().unwrap().contains("mode"), "{rejected}");
    assert!(traffic["servers"][0]["upstream"].as_str().unwrap().contains(&server.address()));
    assert!(
        records(&proxy)
            .iter()
            .all(|record| record["instance"] == traffic["servers"][0]["instance"])
    );
}

#[test]
fn services_and_endpoints_are_recorded_and_can_be_searched() {
    let server = Server::start(&["user shop on >pw ~* +@all"]);
    let config = format!(
        "{AUDIT}[[service]]\nname = 'checkout'\nuser = 'shop'\n\
         [[endpoint]]\nname = 'cache'\nlisten = '127.0.0.1:0'\nupstream = '{}'",
        server.address()
    );
    let mut proxy = Proxy::launch(&config, &["--endpoint", "cache"]);
    proxy.connect().pipeline(&["AUTH shop pw", "SETNX lock:1 a"]);
    proxy.call("SETNX lock:2 a");
    proxy.stop(Signal::TERM);

    let report =
        search(&proxy, &["--service", "checkout", "--endpoint", "cache", "--command", "SETNX"]);
    assert_eq!(report["matches"]["listed"][0]["keys"], json!(["lock:1"]));
    assert_eq!(
        (&report["matches"]["total"], report["findings"].as_array().unwrap().len()),
        (&json!(1), 1)
    );
    assert!(commands_found(&proxy, &["--endpoint", "queue"]).is_empty());
}

#[test]
fn it_ranks_by_bytes_and_suggests_ttls_for_folded_and_django_shapes() {
    let (_server, mut proxy) = start(AUDIT);
    let mut importer = proxy.connect();
    importer.pipeline(&[
        "CLIENT SETNAME importer".into(),
        format!("SET :1:product:7 {}", "x".repeat(90_000)),
    ]);
    let name = |number: u8| {
        format!("user{}{}", char::from(b'a' + number % 26), char::from(b'a' + number / 26))
    };
    let mut web = proxy.connect();
    web.pipeline(
        &(0..250).map(|number| format!("SET profile:{} 1", name(number))).collect::<Vec<_>>(),
    );
    web.pipeline(&[
        "CLIENT SETNAME web",
        "GET :1:product:7",
        "HSET cart:1 a 1",
        "TTL cart:1",
        "INCR hits:1",
        "TTL hits:1",
    ]);
    drop((importer, web));
    proxy.stop(Signal::TERM);

    let traffic = &report(&proxy)["traffic"];
    let first =
        |ranking: &str| traffic[ranking][0]["name"].as_str().unwrap().split(' ').next().unwrap();
    assert_eq!(
        [
            "clients_by_bytes_written",
            "clients_by_bytes_read",
            "shapes_by_bytes_written",
            "busiest_shapes"
        ]
        .map(first),
        ["importer", "web", ":1:product:{id}", "profile:{id}"]
    );
    let policies = toml::from_str::<Value>(traffic["ttl_config"].as_str().unwrap()).unwrap();
    let policies =
        policies["ttl"].as_array().unwrap().iter().map(|ttl| json!([ttl["prefix"], ttl["grace"]]));
    assert_eq!(
        policies.collect::<Value>(),
        json!([["profile:", null], [":1:product:", null], ["cart:", "1s"], ["hits:", null]])
    );
}

fn commands_found(proxy: &Proxy, filter: &[&str]) -> Vec<String> {
    let listed = search(proxy, filter)["matches"]["listed"].take();
    listed
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["command"].as_str().unwrap().into())
        .collect()
}
