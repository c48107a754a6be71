//! `respguard scan` against real servers.

use std::{collections::BTreeSet, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    restore::task::{Finished, fill},
    sentinel,
    support::*,
    tls::{Authority, tls_server},
};

const POLICY: &str = "[[ttl]]\nprefix = 'cache:'\nttl = '1h'\n";

#[test]
fn shapes_are_ranked_by_memory_in_every_database() {
    let server = filled_server(&[]);
    let changes = server.info("rdb_changes_since_last_save");
    let report = json_of(&scan(&server, "", &["--format", "json"]));
    assert_eq!(server.info("rdb_changes_since_last_save"), changes);

    assert_eq!([&report["keys"], &report["without_expiry"]], [1304, 553]);
    assert_eq!(column(&report["databases"], "db"), json!([0, 5]));
    let shapes = &report["shapes"];
    assert_eq!(
        column(shapes, "shape").as_array().unwrap()[..3],
        ["blob", "cache:{id}", "user:{id}"]
    );
    assert_eq!([&shapes[1]["keys"], &shapes[1]["without_expiry"]], [1000, 250]);
    assert_eq!([&shapes[1]["types"], &shapes[2]["types"]], [&json!(["string"]), &json!(["hash"])]);
    let bytes = server.connect().integer("MEMORY USAGE blob");
    let blob = json!({"key": "blob", "db": 0, "type": "string", "bytes": bytes, "expires": false});
    assert_eq!(report["biggest_keys"][0], blob);
    assert_eq!(column(&report["locks_without_expiry"], "key"), json!(["lock:stuck"]));
    assert_eq!(column(&report["warnings"], "name"), json!(["no-policy", "lock-without-expiry"]));

    scan(&server, "", &[])
        .says(0, &["1,304 keys", "42% without expiry", "25%  string  cache:{id}"]);
    scan(&server, "", &["--db", "5"]).says(0, &["300 keys", "Only database 5"]).omits("blob");
    scan(&server, "", &["--db", "99"]).says(1, &["cannot select database 99"]);
    scan(&Server::start(&[]), "", &[]).says(0, &["0 keys on", "No warnings"]).omits("%");
}

#[test]
fn suggestions_avoid_queues_and_locks_and_can_be_pasted() {
    let server = Server::start(&[]);
    let commands = |n: u32| {
        [
            format!("SET page:{n} v"),
            format!("SET name:{} v", word(n)),
            format!("SET :1:product:{n} v"),
            format!("HSET bull:mail:{n} f v"),
            format!("HSET job:{n} f v"),
            format!("SET order:{n} v"),
            format!("SET room:{n} v"),
            format!("SET fresh:{n} v EX 600"),
        ]
    };
    let others = [
        "RPUSH order:1:events e",
        "SET room:1:lock me EX 600",
        "SET page:0 v EX 172000",
        "SET page:x7Lock9qZ2Job4k v",
    ];
    fill(&mut server.connect(), (0..200).flat_map(commands).chain(others.map(String::from)));
    let report = json_of(&scan(&server, "", &["--format", "json"]));
    let config = report["ttl_config"].as_str().unwrap();
    let prefixes: BTreeSet<_> =
        config.lines().filter_map(|l| l.strip_prefix("prefix = ")).collect();
    assert_eq!(prefixes, BTreeSet::from(["\":1:product:\"", "\"name:\"", "\"page:\""]));
    assert!(config.contains("prefix = \"page:\"\nttl = \"48h\""), "{config}");

    scan(&server, config, &["--apply", "--fail-on", "warn"])
        .says(0, &["200 keys under \"page:\" got"]);
    assert_eq!(server.call("TTL order:1:events"), ":-1¶");
}

#[test]
fn apply_gives_spread_ttls_only_to_keys_under_a_policy_that_have_none() {
    let server = Server::start(&[]);
    let others = [
        "SET cache:own v EX 600",
        "RPUSH cache:queue job",
        "SET cache:pinned:1 v",
        "SET cache:allowed v",
        "SET cart:1 v",
        "SELECT 2",
        r#"SET "cart:\xff" v"#,
    ];
    let cached = (0..1000).map(|n| format!("SET cache:{n} v"));
    fill(&mut server.connect(), cached.chain(others.map(String::from)));
    let config = format!(
        "{POLICY}[[ttl]]\nprefix = 'cache:pinned:'\nttl = 'none'\n\
         [[ttl]]\nprefix = 'cart:'\nttl = '2h'\ndb = 2\n\
         [[allow]]\nrule = 'missing-ttl'\nkey = 'cache:allowed'\nreason = 'kept'\n\
         [[allow]]\nrule = 'missing-ttl'\nkey = 'cache:1*'\nuntil = 2020-01-01T00:00:00Z\nreason = 'ended'\n\
         [[allow]]\nrule = 'missing-ttl'\nkey = 'cache:2*'\nkeep_rewrite = true\nreason = 'quiet'\n"
    );
    let gate = ["--fail-on", "missing-ttl"];
    scan(&server, &config, &gate).says(
        1,
        &["1,001 keys under \"cache:\" would get a TTL from 1h to 1h 30m. Caution: 1 key"],
    );
    assert_eq!(server.call("TTL cache:1"), ":-1¶");

    scan(&server, &config, &["--apply"])
        .says(0, &["1,001 keys under", "1 key under \"cart:\" in db 2"]);
    let mut client = server.connect();
    let ttls: BTreeSet<_> = (0..1000).map(|n| client.integer(&format!("TTL cache:{n}"))).collect();
    assert!(ttls.len() > 500 && ttls.iter().all(|ttl| (3500..=5400).contains(ttl)), "{ttls:?}");
    assert!(client.integer("TTL cache:own") <= 600);
    let kept = client.pipeline(&["TTL cache:pinned:1", "TTL cache:allowed", "TTL cart:1"]);
    assert_eq!(kept, [":-1¶"; 3]);
    client.call("SELECT 2");
    assert!(client.integer(r#"TTL "cart:\xff""#) > 7000);

    scan(&server, &config, &["--apply", gate[0], gate[1]]).says(0, &["0 keys needed a TTL"]);
    scan(&server, "share = 'off'", &["--apply"]).says(2, &["needs a [[ttl]] policy"]);
}

#[test]
fn an_interrupted_apply_reports_its_part_and_a_second_run_does_the_rest() {
    let server = Server::start(&[]);
    fill(&mut server.connect(), (0..20_000).map(|n| format!("SET cache:{n} v")));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("policy.toml"), POLICY).unwrap();
    let args =
        ["--upstream", &server.address(), "-c", "policy.toml", "--apply", "--pause", "300ms"];
    let mut process = Process::spawn(command().args(args), folder);
    eventually("some keys have a TTL", || !server.info("db0").contains("expires=0,"));
    assert_eq!(process.stop(Signal::INT).code(), Some(1));
    process.logged("The scan was interrupted");
    assert!(!server.info("db0").contains("expires=20000,"));

    scan(&server, POLICY, &["--apply", "--spread", "1m"]).says(0, &["from 1h to 1h 1m"]);
    assert!(server.info("db0").contains("keys=20000,expires=20000,"));
}

#[test]
fn fail_on_chooses_the_warnings_that_fail() {
    let server = filled_server(&[]);
    for (args, code) in [
        (&[][..], 0),
        (&["--fail-on", "warn"], 1),
        (&["--fail-on", "big-key,missing-ttl"], 0),
        (&["--fail-on", "big-key", "--big-key", "500kb"], 1),
        (&["--fail-on", "lock-without-expiry"], 1),
        (&["--fail-on", "no-policy"], 1),
    ] {
        assert_eq!(scan(&server, "", args).code, code, "{args:?}");
    }
}

#[test]
fn a_user_with_few_rights_is_told_what_is_missing_and_passes_no_check_on_it() {
    let server = filled_server(&[
        "user no-memory on >p ~* +scan +type +pttl +select",
        "user no-select on >p ~* +@read",
        "user cache-only on >p ~cache:* +@all",
        "user no-scan on >p ~* +@all -scan",
    ]);
    let run = |user: &str, args: &[&str]| {
        let url = format!("redis://{user}:p@{}", server.address());
        Finished::run(command().args(["--upstream", &url]).args(args), POLICY)
    };
    run("no-memory", &[]).says(0, &["1,304 keys on", "need MEMORY USAGE", "shapes by count"]);
    run("no-memory", &["--fail-on", "big-key"]).says(1, &[]);
    run("no-memory", &["--apply"]).says(1, &["250 keys could not be given a TTL", "NOPERM"]);
    run("no-select", &[]).says(0, &["1,004 keys", "Other databases were not scanned"]);
    run("cache-only", &[]).says(0, &["25% of those examined without expiry", "  ?  ?  "]);
    run("cache-only", &["--apply"]).says(0, &["304 keys could not be examined", "250 keys under"]);
    run("cache-only", &["--fail-on", "lock-without-expiry"]).says(1, &[]);
    run("no-scan", &[]).says(1, &["error: the scan of", "NOPERM"]);
}

#[test]
fn key_names_stay_text_and_values_stay_out() {
    let server = Server::start(&[]);
    server.call(r#"SET "lock:<img src=x>\x1b[31m\xe2\x80\xae" top-secret"#);
    for format in ["text", "json", "html"] {
        let output = scan(&server, "", &["--format", format]);
        output.says(0, &["img src=x"]).omits("\x1b").omits("\u{202e}").omits("top-secret");
    }
    scan(&server, "", &["--format", "html"]).says(0, &["Locks without expiry"]).omits("<img");
}

#[test]
fn every_primary_of_a_cluster_is_scanned_once_and_a_lost_one_is_named() {
    let mut cluster = Cluster::start(3, &[]);
    let replica = cluster.add_replica(1);
    for node in &cluster.nodes[..3] {
        node.connect().pipeline(&(0..900).map(|n| format!("SET cache:{n} v")).collect::<Vec<_>>());
    }
    scan(&cluster.nodes[replica], POLICY, &["--apply"])
        .says(0, &["900 keys, ", "on 3 primaries", "900 keys under"]);

    cluster.nodes[2].stop(Signal::KILL);
    let lost = format!("cannot reach {}", cluster.nodes[2].address());
    scan(&cluster.nodes[0], "", &[]).says(1, &["Incomplete", &lost, "cache:{id}"]);
}

#[test]
fn a_cluster_has_figures_by_node_and_a_hash_tag_that_holds_the_keys_is_a_warning() {
    let cluster = Cluster::start(3, &[]);
    // Each node refuses the keys of the others.
    let set = |keys: Vec<String>| {
        let commands = Vec::from_iter(keys.iter().map(|key| format!("SET {key} v EX 600")));
        cluster.nodes.iter().for_each(|node| _ = node.connect().pipeline(&commands));
    };
    let by_node = || {
        let report = json_of(&scan(&cluster.nodes[0], "", &["--format", "json"]));
        for node in &cluster.nodes {
            let rows = report["nodes"].as_array().unwrap();
            let row = rows.iter().find(|row| row["address"] == node.address()).unwrap();
            assert_eq!(row["keys"], node.connect().integer("DBSIZE"));
        }
        column(&report["warnings"], "count")
    };
    set((0..150).flat_map(|n| [format!("{{user:{n}}}:cart"), format!("{{}}{{a}}:{n}")]).collect());
    assert_eq!(by_node(), json!([]));
    set((0..900).map(|n| format!("page:{{b}}:{n}")).collect());
    assert_eq!(by_node(), json!([900]));
    let addresses = cluster.nodes.iter().map(Server::address).collect::<Vec<_>>();
    let place = format!("one node, now {}", addresses[0]);
    for format in ["text", "html"] {
        scan(&cluster.nodes[1], "", &["--format", format, "--fail-on", "crowded-hash-tag"])
            .says(1, &["900 keys (75% of all) have the hash tag {b}", &place, &addresses[2]]);
    }
}

#[test]
fn a_cut_list_says_so_and_suggestions_go_by_memory() {
    let server = Server::start(&[]);
    let small = (0..75).map(|n| format!("SET {}:{n} v", word(n % 25)));
    let locks = (0..30).map(|n| format!("SET lock:{n} v"));
    let large = ["SETRANGE café:42 90000 x", "SETRANGE all*:1 80000 x"].map(String::from);
    fill(&mut server.connect(), small.chain(locks).chain(large));

    let notes = ["café:42", "20 of 30", "20 of 107", "# The first 20 of 27.", "27 suggested"];
    for format in ["text", "html"] {
        scan(&server, "", &["--format", format]).says(0, &notes);
    }
    let report = json_of(&scan(&server, "", &["--format", "json"]));
    let config = report["ttl_config"].as_str().unwrap();
    assert!(config.starts_with("[[ttl]]  # covers café:{id}"), "{config}");
    scan(&server, config, &[]).says(0, &["1 key under \"all*:\" would get"]);
}

#[test]
fn it_reaches_a_primary_through_sentinel_and_over_tls() {
    needs_all_rights();
    let ca = Authority::new("ca");
    let (server, port) = tls_server(&ca, &["tls-auth-clients no"]);
    server.call("SET only v");
    let sentinel = sentinel::sentinel(&server, &[]);
    let sentinels = sentinel::config(&[sentinel.address()]);
    Finished::run(&mut command(), &sentinels).says(0, &["1 key, ", &server.address()]);
    scan(&sentinel, "", &[]).says(1, &["is a Sentinel"]);
    let url = format!("rediss://localhost:{port}");
    let over_tls = |config: &str| Finished::run(command().args(["--upstream", &url]), config);
    over_tls("").says(1, &["UnknownIssuer"]);
    over_tls(&format!("[tls]\nupstream_ca = {:?}", ca.path())).says(0, &["1 key, "]);
}

/// 1,004 keys in database 0, and 300 in database 5.
fn filled_server(config: &[&str]) -> Server {
    let server = Server::start(config);
    let expiry = |n: u32| if n.is_multiple_of(4) { "" } else { "EX 600" };
    let cached = (0..1000).map(|n| format!("SET cache:{n} value {}", expiry(n)));
    let others =
        ["SETRANGE blob 600000 x", "SET lock:stuck me", "SET lock:1 me EX 600", "RPUSH mail job"];
    let users = (0..300).map(|n| format!("HSET user:{} f v", word(n)));
    let commands = cached.chain(others.map(String::from)).chain(["SELECT 5".into()]).chain(users);
    fill(&mut server.connect(), commands);
    server
}

/// A different name for each number below 400.
fn word(number: u32) -> String {
    let letter = |index: u32| char::from(b"bcdfghjklmnpqrstvwxz"[index as usize % 20]);
    format!("{}o{}in", letter(number), letter(number / 20))
}

fn command() -> Command {
    let mut command = respguard();
    command.arg("scan");
    command
}

fn scan(server: &Server, config: &str, args: &[&str]) -> Finished {
    Finished::run(command().args(["--upstream", &server.address()]).args(args), config)
}

#[track_caller]
fn json_of(finished: &Finished) -> Value {
    serde_json::from_str(&finished.says(0, &[]).stdout).unwrap()
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}
