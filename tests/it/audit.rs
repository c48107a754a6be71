//! The audit log of the serving binary.

mod draft;
mod figures;
mod filtered;
mod formats;
mod input;
mod review;
mod verify;

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::Command,
    thread,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Process, Proxy, Server, Wire, encode, eventually, free_port, respguard, start,
};

const AUDIT: &str = "[audit]\npath = 'audit.jsonl'\n";

#[test]
fn a_million_commands_from_fifty_clients_give_a_million_records_across_rotations() {
    let (server, config) =
        (Server::start(&[]), format!("{AUDIT}max_size = '8mb'\nkeep = 100\ncompress = false"));
    let mut proxy = Proxy::start(&server, &config, &["--workers", "2"]);
    thread::scope(|scope| {
        for client in 0..50 {
            let mut wire = proxy.connect();
            scope.spawn(move || {
                let pair = [format!("SET k:{client} v"), format!("GET k:{client}")];
                for batch in [encode(&pair).repeat(50), encode(&pair[1..]).repeat(100)] {
                    (0..100).for_each(|_| _ = wire.write(&batch).replies(100));
                }
            });
        }
    });
    assert!(proxy.stop(Signal::TERM).success());

    let files = files_oldest_first(&proxy);
    let lines = files.iter().flat_map(|path| BufReader::new(File::open(path).unwrap()).lines());
    let mut commands = 0;
    for (number, line) in (1..).zip(lines) {
        let line = line.unwrap();
        assert!(line.starts_with(&format!("{{\"v\":1,\"seq\":{number},")), "{number}: {line}");
        commands += u32::from(line.contains(r#""event":"command""#) && line.ends_with('}'));
    }
    assert_eq!(commands, 1_000_000);
    assert!(files.len() > 10);
}

#[test]
fn a_conversation_is_recorded_from_connect_to_disconnect() {
    let server = Server::start(&["user shop on >pw ~* +@all"]);
    let mut proxy = Proxy::start(&server, AUDIT, &[]);
    let mut wire = proxy.connect();
    for line in [
        "AUTH pw shop",
        "AUTH shop pw",
        "AUTH shop no",
        "CLIENT SETNAME web",
        "SELECT 2",
        "SET k v",
        "LPOP k",
        "FLUSHALL",
    ] {
        wire.call(line);
    }
    drop(wire);
    wait_for(&proxy, "disconnect");
    proxy.stop(Signal::TERM);

    let records = records(&proxy);
    assert_eq!(
        pick(&records, "login", &["as", "outcome"]),
        json!([[null, "refused"], ["shop", "ok"], ["shop", "refused"]])
    );
    let commands =
        pick(&records, "command", &["user", "name", "db", "cmd", "keys", "outcome", "rule"]);
    assert_eq!(
        commands.as_array().unwrap()[5..],
        [
            json!(["shop", "web", 2, "SET", ["k"], "ok", null]),
            json!(["shop", "web", 2, "LPOP", ["k"], "WRONGTYPE", null]),
            json!(["shop", "web", 2, "FLUSHALL", null, "NOPERM", "flush"]),
        ]
    );
    assert_eq!(pick(&records, "command", &["in", "out"])[5], json!([27, 5]));
    let of_client: Vec<_> = records.iter().filter(|record| record["conn"].is_u64()).collect();
    assert_eq!([&of_client[0]["event"], &records.last().unwrap()["event"]], ["connect", "stop"]);
}

#[test]
fn each_level_adds_to_the_one_below() {
    for (level, expected) in [
        ("findings", json!([["FLUSHALL"]])),
        ("writes", json!([["SET"], ["FLUSHALL"]])),
        ("all", json!([["GET"], ["SET"], ["FLUSHALL"]])),
    ] {
        let (_server, mut proxy) = start(&format!("{AUDIT}level = '{level}'"));
        proxy.connect().pipeline(&["GET k", "SET k v", "FLUSHALL"]);
        proxy.stop(Signal::TERM);
        assert_eq!(pick(&records(&proxy), "command", &["cmd"]), expected, "{level}");
    }
}

#[test]
fn no_secret_reaches_the_log_wherever_it_stands() {
    for mode in ["enforce", "observe"] {
        let (server, mut proxy) = start(&format!("mode = '{mode}'\n{AUDIT}"));
        let migrate = format!("MIGRATE 127.0.0.1 {}", server.port);
        let lines = [
            "AUTH SECRET",
            "AUTH app SECRET",
            "AUTH SECRET app",
            "HELLO 2 AUTH app SECRET",
            "HELLO 2 SETNAME web AUTH app SECRET",
            "HELLO SECRET",
            "ACL SETUSER app on >SECRET",
            "ACL SECRET",
            "CONFIG SET masterauth SECRET",
            &format!("{migrate} absent 0 100 AUTH SECRET"),
            &format!("{migrate} '' 0 100 AUTH2 KEYS SECRET KEYS absent"),
            "SECRET",
            "NOSUCH SECRET SECRET",
            "SETNX k SECRET",
            "SET k SECRET SECRET",
            "MSET a SECRET b SECRET",
            "HSET h SECRET SECRET",
            "GET k",
            "ECHO SECRET",
            "PUBLISH news SECRET",
            "EVAL 'return redis.error_reply(ARGV[1])' 0 SECRET",
            "EVAL 'return {err=\"SECRET leaks\"}' 0",
            "EVAL 'return 1' 9 SECRET",
            "MULTI",
            "SET k SECRET",
            "SECRET SECRET",
            "EXEC",
        ];
        let mut wire = proxy.connect();
        lines.iter().for_each(|line| _ = wire.call(line));
        drop(wire);
        proxy.stop(Signal::TERM);

        assert_eq!(pick(&records(&proxy), "command", &[]).as_array().unwrap().len(), lines.len());
        let written = fs::read_to_string(proxy.path("audit.jsonl")).unwrap() + &proxy.log();
        assert_eq!(written.lines().find(|line| line.to_uppercase().contains("SECRET")), None);
    }
}

#[test]
fn a_command_that_never_gets_its_reply_is_recorded() {
    let (mut server, mut proxy) = start(AUDIT);
    let mut wire = proxy.connect();
    wire.send(&["BLPOP jobs 0"]);
    wait_for(&proxy, "waiting");
    server.stop(Signal::KILL);
    wire.rest();
    proxy.stop(Signal::TERM);
    let ended = pick(&records(&proxy), "command", &["cmd", "keys", "outcome"]);
    assert_eq!(ended, json!([["BLPOP", ["jobs"], "unknown"]]));
}

#[test]
fn after_sigkill_the_next_run_goes_on_in_the_same_file() {
    let (server, mut killed) = start(AUDIT);
    killed.call("SET before 1");
    wait_for(&killed, "command");
    killed.stop(Signal::KILL);
    let path = killed.path("audit.jsonl");
    File::options().append(true).open(&path).unwrap().write_all(br#"{"v":1,"se"#).unwrap();

    let mut next = Proxy::start(&server, "", &["--audit", path.to_str().unwrap()]);
    next.call("SET after 1");
    next.stop(Signal::TERM);
    let records = records(&killed);
    assert_eq!(pick(&records, "command", &["keys"]), json!([[["before"]], [["after"]]]));
    assert_numbered(&records);
}

#[test]
fn sighup_reopens_the_file_for_logrotate() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.call("SET old 1");
    wait_for(&proxy, "command");
    rotate_by_hand(&proxy);
    proxy.call("SET new 1");
    proxy.stop(Signal::TERM);

    assert_numbered(&records(&proxy));
    let fresh = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
    assert!(fresh.contains(r#"["new"]"#) && !fresh.contains(r#"["old"]"#));
}

#[test]
fn on_a_full_disk_traffic_goes_on_and_the_gap_is_declared() {
    let server = Server::start(&[]);
    let mut proxy = start_on_a_small_disk(&server, AUDIT);
    let mut wire = proxy.connect();
    assert_eq!(wire.pipeline(&["INCR n"; 1000])[999], ":1000¶");
    proxy.logged("cannot write the audit log");
    let mut sent = 1000;
    eventually("commands are recorded again", || {
        wire.call("PING");
        sent += 1;
        rotate_by_hand(&proxy);
        records(&proxy).iter().any(|record| record["cmd"] == "PING")
    });
    rotate_by_hand(&proxy);
    drop(wire);
    proxy.stop(Signal::TERM);

    let records = records(&proxy);
    assert_numbered(&records);
    let traffic = &report(&proxy)["traffic"];
    let [kept, lost, damaged] =
        ["commands", "lost_records", "damaged_lines"].map(|field| traffic[field].as_u64().unwrap());
    assert!(kept > 0 && lost > 0);
    assert!(kept + lost >= sent && damaged == 0);
    assert_eq!(run_report(&proxy, &["--verify"]).0, 0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_required_log_stops_commands_until_the_disk_has_room() {
    let server = Server::start(&[]);
    let mut proxy = start_on_a_small_disk(&server, &format!("{AUDIT}required = true"));
    let (mut wire, mut transaction) = (proxy.connect(), proxy.connect());
    assert_eq!(transaction.pipeline(&["MULTI", "SET refused 1"])[1], "+QUEUED¶");
    eventually("commands are refused", || wire.pipeline(&["INCR n"; 5])[4].starts_with('-'));
    assert!(wire.call("SET refused 1").contains("audit"));
    assert!(transaction.call("EXEC").contains("audit"));
    assert_eq!(server.call("EXISTS refused"), ":0¶");

    proxy.limit(rustix::process::Resource::Fsize, 1 << 30);
    eventually("commands run again", || wire.call("PING") == "+PONG¶");
    assert_eq!(transaction.call("GET refused"), "$-1¶", "a refused EXEC ends the transaction");
    drop((wire, transaction));
    proxy.stop(Signal::TERM);
    let records = records(&proxy);
    assert_numbered(&records);
    let ran = records.iter().filter(|record| record["cmd"] == "INCR" && record["outcome"] == "ok");
    assert_eq!(ran.count() as i64, server.connect().integer("INCRBY n 0"));
}

#[test]
fn stopping_does_not_wait_for_ever_for_a_stalled_stdout() {
    let server = Server::start(&[]);
    let mut command = Command::new("sh");
    // The shell holds the pipe open for reading, and nothing reads it.
    command
        .args(["-c", r#"mkfifo pipe; exec "$@" 3<>pipe >pipe"#, "sh"])
        .arg(respguard().get_program());
    let mut proxy =
        Proxy::launch_with(command, "", &["--upstream", &server.address(), "--audit", "-"]);
    proxy.connect().pipeline(&["PING"; 2000]);
    proxy.stop(Signal::TERM);
    proxy.logged("the audit log accepts no data");
}

#[test]
fn a_report_has_the_findings_and_counts_of_the_live_proxy() {
    let (_server, mut proxy) =
        start(&format!("{AUDIT}level = 'findings'\nmax_size = '1mb'\ncompress = false"));
    let mut wire = proxy.connect();
    wire.pipeline(&["SETNX lock:1 a", "FLUSHALL", "KEYS *"]);
    wait_for(&proxy, "finding");
    wire.pipeline(&["SETNX lock:2 a"; 8000]);
    drop(wire);
    proxy.stop(Signal::TERM);

    assert!(files_oldest_first(&proxy).len() > 1);
    let findings = report(&proxy)["findings"].as_array().unwrap().clone();
    let counts = findings.iter().map(|finding| json!([finding["rule"], finding["count"]]));
    assert_eq!(
        counts.collect::<Value>(),
        json!([["flush", 1], ["keys", 1], ["nx-without-expiry", 8001]])
    );
}

/// A limit on the size of files makes a write stop halfway, as a full disk does.
fn start_on_a_small_disk(server: &Server, config: &str) -> Proxy {
    let mut command = Command::new("sh");
    let script = r#"ulimit -Sf 64; exec "$@""#;
    command.args(["-c", script, "sh"]).arg(respguard().get_program());
    Proxy::launch_with(command, config, &["--upstream", &server.address()])
}

/// Does what logrotate does.
fn rotate_by_hand(proxy: &Proxy) {
    let files = files_oldest_first(proxy);
    for (file, age) in files.iter().zip((1..=files.len()).rev()) {
        fs::rename(file, proxy.path(format!("audit.jsonl.{age}"))).unwrap();
    }
    proxy.signal(Signal::HUP);
    eventually("the log is reopened", || proxy.path("audit.jsonl").exists());
}

fn files_oldest_first(proxy: &Proxy) -> Vec<PathBuf> {
    let rotated = (1..).map(|age| proxy.path(format!("audit.jsonl.{age}")));
    let mut files = vec![proxy.path("audit.jsonl")];
    files.extend(rotated.take_while(|path| path.exists()));
    files.reverse();
    files
}

/// Leaves out a torn line.
fn records(proxy: &Proxy) -> Vec<Value> {
    let files = files_oldest_first(proxy);
    let text: String = files.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn wait_for(proxy: &Proxy, event: &str) {
    let is_recorded = || records(proxy).iter().any(|record| record["event"] == event);
    eventually(&format!("a {event} record is written"), is_recorded);
}

/// These fields of each record of this event.
fn pick(records: &[Value], event: &str, fields: &[&str]) -> Value {
    let row = |record: &Value| fields.iter().map(|&field| record[field].clone()).collect::<Value>();
    records.iter().filter(|record| record["event"] == event).map(row).collect()
}

#[track_caller]
fn assert_numbered(records: &[Value]) {
    let mut expected = 0;
    for record in records {
        expected += 1 + record["lost"].as_u64().unwrap_or(0);
        assert_eq!(record["seq"], expected, "{record}");
    }
}

fn report(proxy: &Proxy) -> Value {
    search(proxy, &[])
}

fn search(proxy: &Process, args: &[&str]) -> Value {
    serde_json::from_str(&run_report(proxy, &[&["--format", "json"], args].concat()).1).unwrap()
}

/// The exit code and output of `respguard report audit.jsonl*` in the proxy's folder.
fn run_report(proxy: &Process, args: &[&str]) -> (i32, String) {
    let names = fs::read_dir(proxy.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    let logs = names.filter(|name| name.to_string_lossy().starts_with("audit.jsonl"));
    let output = respguard()
        .current_dir(proxy.path(""))
        .arg("report")
        .args(logs)
        .args(args)
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}
