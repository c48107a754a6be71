use std::{
    fs,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::audited;
use crate::support::*;

fn drill(fields: &str) -> String {
    format!("[[rule]]\nid = 'drill'\n{fields}\n")
}

fn drilling(server: &Server, fields: &str) -> Proxy {
    Proxy::start(server, &drill(fields), &["--drills"])
}

#[test]
fn a_file_with_a_drill_needs_the_flag() {
    let (_server, proxy) = start("");
    let file = proxy.path("respguard.toml");
    fs::write(&file, drill("action = 'disconnect'")).unwrap();
    proxy.signal(Signal::HUP);
    assert!(proxy.logged("keeping the old policy").contains("needs --drills"));
    assert_eq!(proxy.call("PING"), "+PONG¶");

    let exit_code = |before: &[&str], after: &[&str]| {
        let output = respguard().args(before).arg("--config").arg(&file).args(after).output();
        output.unwrap().status.code().unwrap()
    };
    assert_eq!(exit_code(&["--listen", "0"], &[]), 2);
    assert_eq!(exit_code(&["check"], &[]), 2);
    assert_eq!(exit_code(&["run", "--sandbox"], &["--", "true"]), 2);
    assert_eq!(exit_code(&["check", "--drills"], &[]), 0);
    assert_eq!(exit_code(&["explain"], &["GET k"]), 0);
}

#[test]
fn a_miss_gets_what_a_server_without_those_keys_sends() {
    let user = "user app on >secret ~cache:*:v ~kept +@all";
    let (warm, cold) = (Server::start(&[user]), Server::start(&[user]));
    let filling = [
        "SET cache:s:v text EX 900",
        "HSET cache:h:v a 1",
        "RPUSH cache:l:v 2 1",
        "SADD cache:e:v a",
        "ZADD cache:z:v 1 a",
        "XADD cache:x:v 1 a 1",
    ];
    warm.connect().pipeline(&filling);
    [&warm, &cold].iter().for_each(|server| _ = server.call("SET kept 1"));
    let proxy = drilling(&warm, "action = 'miss'\nkey = 'cache:*'");
    let reads = [
        "GET cache:s:v",
        "GETEX cache:s:v PERSIST",
        "MGET cache:s:v kept",
        "EXISTS kept cache:s:v",
        "TTL cache:s:v",
        "TYPE cache:h:v",
        "GET cache:h:v",
        "HGETALL cache:h:v",
        "HMGET cache:h:v a b",
        "LRANGE cache:l:v 0 -1",
        "SORT cache:l:v",
        "SSCAN cache:e:v 0",
        "SMEMBERS cache:e:v",
        "ZSCORE cache:z:v a",
        "XREAD STREAMS cache:x:v 0",
        "XINFO STREAM cache:x:v",
        "OBJECT ENCODING cache:s:v",
        "EVAL \"return redis.call('GET', KEYS[1])\" 1 cache:s:v",
        "GET cache:forbidden",
        "GET cache:s:v extra",
    ];
    for protocol in [2, 3] {
        let [through_proxy, direct] = [proxy.connect(), cold.connect()].map(|mut client| {
            client.call(&format!("HELLO {protocol} AUTH app secret"));
            let mut replies = client.pipeline(&reads);
            replies.extend(client.pipeline(&["MULTI", "GET cache:s:v", "GET kept", "EXEC"]));
            replies
        });
        assert_eq!(through_proxy, direct);
    }
    assert_eq!(proxy.call("APPEND cache:s:v s"), ":5¶");
    assert!(warm.call("DBSIZE") == ":7¶" && warm.connect().integer("TTL cache:s:v") > 0);
    assert_eq!(proxy.findings().len(), 0);
}

#[test]
fn a_miss_stays_in_its_cluster_slot() {
    let cluster = Cluster::start(1, &[]);
    let config =
        format!("[cluster]\nports = '{}'\n{}", free_ports(4), drill("action = 'miss'\nkey = '*a'"));
    let proxy = Proxy::start(&cluster.nodes[0], &config, &["--drills"]);
    // The key `a` has no tag, and shares its slot with `{a}b`.
    let replies = proxy.connect().pipeline(&["MSET a 1 {a}a 2 {a}b 3", "MGET a {a}a {a}b"]);
    assert_eq!(replies, ["+OK¶", "*3¶$-1¶$-1¶$1¶3¶"]);
}

#[test]
fn a_full_or_read_only_server_is_imitated_command_by_command() {
    needs_all_rights();
    let lines = [
        "GET k",
        "PING",
        "SET k 1",
        "INCR n",
        "HSET h a 1",
        "SORT l STORE m",
        "LMOVE l m LEFT LEFT",
        "XADD x * a 1",
        "DEL k",
        "EXPIRE k 5",
        "HDEL h a",
        "LPOP l",
        "SMOVE s t a",
        "PUBLISH channel a",
    ];
    let healthy = Server::start(&[]);
    let no_primary = format!("replicaof 127.0.0.1 {}", free_port());
    for (error, state) in [("OOM", "maxmemory 1"), ("READONLY", &no_primary)] {
        let proxy = drilling(&healthy, &format!("action = 'fail'\nerror = '{error}'"));
        let real = Server::start(&[state]);
        let transaction = ["MULTI", "SET k 1", "EXEC"];
        for lines in [&lines[..], &transaction] {
            assert_eq!(proxy.connect().pipeline(lines), real.connect().pipeline(lines));
        }
    }
    assert_eq!(healthy.call("DBSIZE"), ":0¶");
}

#[test]
fn a_busy_server_is_imitated_and_a_drill_ends_by_itself() {
    let (server, busy) = (Server::start(&[]), Server::start(&["lua-time-limit 1"]));
    let mut runner = busy.connect();
    runner.send(&["EVAL \"while true do end\" 0"]);
    eventually("the server is busy", || busy.call("GET k").starts_with("-BUSY"));
    let real = busy.call("GET k").replace("Valkey", "Redis");
    busy.call("SCRIPT KILL");
    let fields = "action = 'fail'\nerror = 'busy'\nuntil = ";
    assert_eq!(drilling(&server, &format!("{fields}2999-01-01T00:00:00Z")).call("GET k"), real);
    assert_eq!(drilling(&server, &format!("{fields}2020-01-01T00:00:00Z")).call("GET k"), "$-1¶");
}

#[test]
fn a_disconnect_comes_after_the_earlier_replies_and_before_the_command() {
    let server = Server::start(&[]);
    let proxy = drilling(&server, "action = 'disconnect'\nkey = 'cut'");
    assert_eq!(proxy.connect().send(&["INCR n", "INCR cut", "INCR n"]).rest(), ":1¶");
    let transaction = ["MULTI", "INCR n", "INCR cut", "EXEC"];
    assert_eq!(proxy.connect().send(&transaction).rest(), "+OK¶+QUEUED¶");
    assert_eq!(proxy.call("MGET n other"), "*2¶$1¶1¶$-1¶");
    assert_eq!(server.calls("incr"), 1);
}

#[test]
fn a_slow_server_is_imitated_and_no_rule_blames_the_app() {
    let config = drill("action = 'delay'\ndelay = '300ms'\ncommand = 'INCR'");
    let (server, proxy) = start_with(&config, &["--drills"]);
    let start = Instant::now();
    assert_eq!(proxy.connect().pipeline(&["INCR n", "GET n"]), [":1¶", "$1¶1¶"]);
    assert!(start.elapsed() >= Duration::from_millis(300));
    assert_eq!((proxy.findings().len(), server.calls("incr")), (0, 1));
}

#[test]
fn the_header_the_log_and_the_audit_log_show_drills() {
    let config =
        format!("[audit]\npath = 'audit.jsonl'\nlevel = 'findings'\n{}", drill("action = 'miss'"));
    let (_server, mut proxy) = start_with(&config, &["--drills", "--http", "127.0.0.1:0"]);
    proxy.logged("drills are on");
    proxy.call("GET cart:17");
    let page = proxy.get("/");
    assert!(page.contains(">Drills on<") && page.contains("1 fault"));
    proxy.stop(Signal::TERM);
    assert!(audited(&proxy, "hash")[0]["changes"].to_string().contains("rule drill: drill, miss"));
    let [record] = &audited(&proxy, "fault")[..] else { panic!("one record was expected") };
    let fields = ["event", "rule", "fault", "cmd", "shape"].map(|name| record[name].as_str());
    assert_eq!(fields, ["drill", "drill", "miss", "GET", "cart:{id}"].map(Some));

    let report = respguard().arg("report").arg(proxy.path("audit.jsonl")).output().unwrap();
    let text = String::from_utf8_lossy(&report.stdout);
    assert!(report.status.success() && !text.contains("skipped"), "{text}");
}

#[test]
fn run_counts_the_faults_repeats_them_from_a_seed_and_does_not_fail_for_them() {
    const SCRIPT: &str = r#"exec 3<>"/dev/tcp/$REDIS_HOST/$REDIS_PORT"
        for n in {1..100}; do printf 'INCR n\r\n'; done >&3; head -n 100 <&3 > replies"#;
    let run = |seed: &str| {
        let folder = tempfile::tempdir().unwrap();
        let config = drill("action = 'fail'\nerror = 'LOADING'\nchance = '30%'");
        fs::write(folder.path().join("drills.toml"), config).unwrap();
        let mut command = respguard();
        command.args(["run", "--sandbox", "--drills", "--seed", seed, "--fail-on", "warn"]);
        command.args(["--config", "drills.toml", "--", "bash", "-c", SCRIPT]);
        let mut job = Process::spawn(&mut command, folder);
        assert!(job.wait().success());
        let replies = fs::read_to_string(job.path("replies")).unwrap();
        let faults = replies.matches("-LOADING Redis is loading the dataset in memory\r\n").count();
        assert!((15..45).contains(&faults) && replies.contains(&format!(":{}\r", 100 - faults)));
        job.logged(&format!("Drills injected {faults} faults, with --seed {seed}"));
        replies
    };
    let first = run("7");
    assert!(first == run("7") && first != run("8"));
}

#[test]
fn the_servers_timeout_does_not_close_a_client_that_is_made_to_wait() {
    let server = Server::start(&["timeout 1"]);
    let proxy = drilling(&server, "action = 'delay'\ndelay = '4s'\nkey = 'slow'");
    let replies = proxy.connect().pipeline(&["EVAL \"return 7\" 0", "INCR slow"]);
    assert_eq!(replies, [":7¶", ":1¶"]);
}
