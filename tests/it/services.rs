//! Services, endpoints and exceptions, as a team with several servers uses them.

use std::{fs, thread};

use crate::support::*;

const USERS: [&str; 2] = ["user shop on >pw ~* +@all", "user jobs on >pw ~* +@all"];

#[test]
fn a_service_has_its_own_mode_and_a_name_alone_never_relaxes_it() {
    needs_all_rights();
    let server = Server::start(&USERS);
    let services = "[[service]]\nname = 'named'\nclient = 'tool*'\n\
        [[service]]\nname = 'checkout'\nuser = 'shop'\nmode = 'enforce'\n";
    let proxy = Proxy::start(&server, &format!("mode = 'observe'\n{services}"), &[]);
    let flush = |login: &[&str]| proxy.connect().pipeline(&[login, &["FLUSHALL"]].concat()).pop();
    assert_eq!(flush(&["AUTH jobs pw"]).unwrap(), "+OK¶");
    assert!(is_refused(&flush(&["AUTH shop pw"]).unwrap()));
    assert!(is_refused(&flush(&["AUTH shop pw", "CLIENT SETNAME tool-1"]).unwrap()));
    assert_eq!(server.calls("flushall"), 1);
    assert!(proxy.logged("checkout").contains("flush"));
}

#[test]
fn a_reload_moves_an_open_connection_to_another_mode() {
    needs_all_rights();
    let server = Server::start(&USERS);
    let config = |mode| format!("[[service]]\nname = 'checkout'\nuser = 'shop'\nmode = '{mode}'\n");
    let proxy = Proxy::start(&server, &config("observe"), &[]);
    let mut client = proxy.connect();
    assert_eq!(client.pipeline(&["AUTH shop pw", "FLUSHALL"]), ["+OK¶", "+OK¶"]);
    assert!(is_refused(&client.pipeline(&["AUTH jobs pw", "FLUSHALL"])[1]));
    assert_eq!(client.pipeline(&["AUTH shop pw", "FLUSHALL"]), ["+OK¶", "+OK¶"]);
    proxy.reload(&config("enforce"));
    assert!(is_refused(&client.call("FLUSHALL")));
}

#[test]
fn an_observed_service_gets_no_rewrite() {
    let server = Server::start(&USERS);
    let config = "[[service]]\nname = 'checkout'\nuser = 'shop'\nmode = 'observe'\n\
        [[ttl]]\nprefix = 'cache:'\nttl = '5m'\n";
    let proxy = Proxy::start(&server, config, &[]);
    let lines = ["AUTH shop pw", "SET cache:a 1", "HSET cache:b f 1", "KEYS *", "TTL cache:b"];
    assert_eq!(proxy.connect().pipeline(&lines)[4], ":-1¶");
    assert_eq!((server.call("TTL cache:a"), server.calls("scan")), (":-1¶".into(), 0));
}

#[test]
fn a_sidecar_names_every_client() {
    needs_all_rights();
    let config = "[[allow]]\nrule = 'flush'\nservice = 'tests'\nreason = 'its own server'\n";
    let server = Server::start(&[]);
    let sidecar = |name| Proxy::start(&server, config, &["--service", name]).call("FLUSHALL");
    assert!(is_refused(&sidecar("checkout")));
    assert_eq!(sidecar("tests"), "+OK¶");
}

#[test]
fn each_endpoint_has_its_own_server_rules_and_ttls() {
    needs_all_rights();
    let servers = [Server::start(&[]), Server::start(&[])];
    let (proxy, [mut cache, mut queue]) = two_endpoints(
        &servers,
        "[[ttl]]\nprefix = 'k:'\nttl = '100s'\nendpoint = 'cache'\n\
         [[allow]]\nrule = 'flush'\nendpoint = 'cache'\nreason = 'only a cache'\n\
         [[rule]]\nid = 'no-del'\naction = 'block'\ncommand = '@delete'\nendpoint = 'queue'\n\
         message = 'Keep jobs.'\n",
    );
    cache.call("SET k:1 cache");
    assert!(cache.integer("TTL k:1") > 0);
    assert_eq!(queue.pipeline(&["SET k:1 queue", "TTL k:1"])[1], ":-1¶");
    assert_eq!(payload(&servers[1].call("GET k:1")), "queue");
    assert_eq!(cache.pipeline(&["DEL k:1", "FLUSHALL"]), [":1¶", "+OK¶"]);
    assert!(queue.pipeline(&["DEL k:1", "FLUSHALL"]).iter().all(|reply| is_refused(reply)));

    fs::write(proxy.path("respguard.toml"), "mode = 'observe'\n").unwrap();
    proxy.signal(rustix::process::Signal::HUP);
    assert!(proxy.logged("keeping the old policy").contains("no longer in the file"));
    assert!(is_refused(&queue.call("FLUSHALL")));
}

#[test]
fn a_function_is_judged_by_the_code_on_its_own_server() {
    let servers = [Server::start(&[]), Server::start(&[])];
    for (server, command) in servers.iter().zip(["ping", "flushall"]) {
        let code =
            format!("redis.register_function('job', function() redis.call('{command}') end)");
        let loaded = server.call(&format!("FUNCTION LOAD \"#!lua name=lib\\n{code}\""));
        assert_eq!(loaded == "$3¶lib¶", server.is_at_least(7, 0));
    }
    let (_proxy, [mut cache, mut queue]) = two_endpoints(&servers, "");
    assert!(!is_refused(&cache.call("FCALL job 0")));
    queue.call("FCALL job 0");
    assert_eq!(servers[1].calls("flushall"), 0);
}

#[test]
fn an_exception_ends_by_itself_and_its_use_is_audited() {
    needs_all_rights();
    let allow = |command, until| {
        format!(
            "[[allow]]\nrule = 'flush'\ncommand = '{command}'\nuntil = {until}\nreason = 'incident'\n"
        )
    };
    let config = allow("FLUSHDB", "2999-01-01T00:00:00Z")
        + &allow("FLUSHALL", "2020-01-01 12:00:00+01:00")
        + "[audit]\npath = 'audit.jsonl'\nlevel = 'findings'\n";
    let (_server, proxy) = start(&config);
    assert_eq!(proxy.call("FLUSHDB"), "+OK¶");
    assert!(is_refused(&proxy.call("FLUSHALL")));
    eventually("the exception is audited", || {
        let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
        log.lines().any(|line| line.contains("FLUSHDB") && line.contains("incident"))
    });
}

#[test]
fn an_exception_can_silence_a_finding_and_keep_the_rewrite() {
    needs_all_rights();
    let (server, proxy) = start(
        "[[allow]]\nrule = ['keys', 'missing-ttl']\nkeep_rewrite = true\nreason = 'known'\n\
         [[ttl]]\nprefix = 'cache:'\nttl = '100s'\n",
    );
    let replies = proxy.connect().pipeline(&["SET cache:a 1", "KEYS *", "HSET cache:b f 1"]);
    assert_eq!(replies[1], "*1¶$7¶cache:a¶");
    for key in ["cache:a", "cache:b"] {
        assert!(server.connect().integer(&format!("TTL {key}")) > 0, "{key}");
    }
    assert!(server.calls("scan") > 0);
    proxy.call("FLUSHALL");
    proxy.finding("flush");
    assert_eq!(proxy.findings().len(), 1, "{}", proxy.log());
}

#[test]
fn a_rate_counts_only_logged_in_commands_and_survives_a_reload() {
    let server = Server::start(&["requirepass pw"]);
    let rule = "[[rule]]\nid = 'slow-down'\naction = 'block'\ncommand = 'GET'\nrate = '5/h'\n\
        per = 'user'\nmessage = 'Wait.'\n";
    let proxy = Proxy::start(&server, rule, &[]);
    let early = proxy.connect().pipeline(&["GET k"; 9]);
    assert!(early.iter().all(|reply| reply.starts_with("-NOAUTH")), "{early:?}");
    let get = || proxy.connect().pipeline(&["AUTH pw", "GET k"])[1] == "$-1¶";
    let admitted = thread::scope(|scope| {
        let clients = [(); 20].map(|()| scope.spawn(get));
        clients.into_iter().filter_map(|client| client.join().unwrap().then_some(())).count()
    });
    assert_eq!(admitted, 5);
    proxy.reload(&format!("{rule}[rules.monitor]\naction = 'block'\n"));
    assert!(!get());
    proxy.reload(&rule.replace("5/h", "6/h"));
    assert!(get());
}

#[test]
fn a_rate_counts_the_first_pipeline_on_a_server_without_a_password() {
    let (server, proxy) = start(
        "[[rule]]\nid = 'slow-down'\naction = 'block'\ncommand = 'GET'\nrate = '5/h'\nmessage = 'Wait.'\n",
    );
    proxy.connect().pipeline(&["GET k"; 20]);
    // No internal command can go between ASKING and the next command.
    proxy.connect().pipeline(&["RESET", "ASKING", "GET k"].repeat(20));
    assert_eq!(server.calls("get"), 5);
}

#[test]
fn policy_changes_and_rejected_edits_are_audited() {
    const AUDIT: &str = "[audit]\npath = 'audit.jsonl'\nlevel = 'findings'\n";
    let (_server, proxy) = start(&format!("mode = 'observe'\n{AUDIT}"));
    proxy.reload(AUDIT);
    fs::write(proxy.path("respguard.toml"), "[rules.flsh]\n").unwrap();
    proxy.signal(rustix::process::Signal::HUP);
    let expected = ["- mode observe", "+ mode enforce", "respguard.toml:1:8: unknown rule `flsh`"];
    eventually("both edits are audited", || {
        let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
        expected.iter().all(|text| log.contains(text))
    });
}

fn is_refused(reply: &str) -> bool {
    reply.starts_with("-NOPERM respguard[")
}

/// A proxy with the endpoints `cache` and `queue`, and a client of each.
fn two_endpoints(servers: &[Server; 2], policy: &str) -> (Proxy, [Wire; 2]) {
    let (names, mut config) = (["cache", "queue"], String::new());
    for (name, server) in names.iter().zip(servers) {
        let upstream = server.address();
        config += &format!("[[endpoint]]\nname = '{name}'\nlisten = 0\nupstream = '{upstream}'\n");
    }
    let proxy = Proxy::launch(&(config + policy), &[]);
    let clients = names.map(|name| {
        let line = proxy.logged(&format!("\"endpoint\":\"{name}\""));
        Wire::connect(line.split("listening on ").nth(1).unwrap().split('"').next().unwrap())
    });
    (proxy, clients)
}
