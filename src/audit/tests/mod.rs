mod contents;
mod keeping;

use std::{
    fs,
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    time::{Duration, Instant, UNIX_EPOCH},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::{
    command::CommandBuf,
    guard::{Action, Client, Occurrence, Policy, RuleInfo},
    observe::Findings,
    report::{Digest, Filter, LogReader, Report},
    resp::Reply,
    session::Exchange,
};

#[test]
fn a_record_tells_who_ran_what() {
    let (_folder, config) = scratch();
    let audit = Audit::open(&config).unwrap();
    let mut producer = audit.producer();
    producer.set_time(UNIX_EPOCH + Duration::from_millis(1_500));
    let mut client = Client::new(7, "[::ffff:10.0.0.7]:5000".parse().ok());
    send(&mut producer, &client, &["DEL", "a", "b"], Some(":0\r\n"));
    (client.name, client.db, client.revision) = (Some("web".into()), Some(3), 1);
    send(&mut producer, &client, &["SET", "a", "v", "PXAT", "61500"], None);
    drop((producer, audit));

    let text = fs::read_to_string(&config.path).unwrap();
    let instance = &records(&config.path)[0]["instance"];
    let start = r#""time":"1970-01-01T00:00:01.500Z","event":"command","conn":7,"addr":"10.0.0.7:5000","user":"default""#;
    let start = format!(r#""instance":{instance},{start}"#);
    let without_seal = |line: &str| {
        line.split_once(r#","seal":"#).map_or(line.into(), |(rest, _)| format!("{rest}}}"))
    };
    assert_eq!(
        text.lines().skip(1).take(2).map(without_seal).collect::<Vec<_>>(),
        [
            format!(
                r#"{{"v":1,"seq":2,{start},"db":0,"cmd":"DEL","keys":["a","b"],"in":27,"out":4,"outcome":"ok","noop":true,"us":90}}"#
            ),
            format!(
                r#"{{"v":1,"seq":3,{start},"name":"web","db":3,"cmd":"SET","keys":["a"],"ttl_ms":60000,"in":48,"outcome":"unknown","us":90}}"#
            ),
        ]
    );
    assert_eq!(fs::metadata(&config.path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn any_key_comes_back_exactly_and_stays_text() {
    let mut random = fastrand::Rng::with_seed(5);
    let pieces: [&[u8]; 10] = [
        b"k",
        b"\"",
        b"\\",
        b"\n",
        b"\x1b[2J",
        b"\x7f",
        b"\xff",
        b"\xc2\x9b",
        b"\xe2\x80\xae",
        "é😀".as_bytes(),
    ];
    let keys: Vec<Vec<u8>> = (0..500)
        .map(|_| (0..random.usize(..5)).flat_map(|_| pieces[random.usize(..10)]).copied().collect())
        .collect();
    let (_folder, config) = scratch();
    write_log(&config, |producer, client| {
        keys.iter().for_each(|key| send(producer, client, &[b"GET", &key[..]], Some("$-1\r\n")));
    });

    let read_back = commands(&config.path).into_iter().map(|record| key_bytes(&record["keys"][0]));
    assert_eq!(read_back.collect::<Vec<_>>(), keys);
    let text = fs::read_to_string(&config.path).unwrap();
    assert!(!text.contains(['\x1b', '\x7f', '\u{9b}', '\u{202e}']));
}

#[test]
fn a_name_or_code_is_recorded_only_when_it_cannot_be_a_secret() {
    let cases = [
        ("json.set k . v", Some("+OK\r\n"), "JSON.SET", "ok"),
        ("hunter2 x", Some("-ERR unknown command 'hunter2'\r\n"), "UNKNOWN", "ERR"),
        ("hunter2", Some("-NOAUTH Authentication required.\r\n"), "UNKNOWN", "NOAUTH"),
        ("hunter2", None, "UNKNOWN", "unknown"),
        ("CONFIG hunter2", Some("-ERR unknown subcommand\r\n"), "CONFIG", "ERR"),
        ("EVAL s 0", Some("-HUNTER\r\n"), "EVAL", "error"),
        ("EVAL s 0", Some("-NOSCRIPT none\r\n"), "EVAL", "NOSCRIPT"),
        ("GET k", Some("-hunter2 is wrong\r\n"), "GET", "error"),
    ];
    let (_folder, config) = scratch();
    write_log(&config, |producer, client| {
        for (line, reply, ..) in cases {
            send(producer, client, &line.split(' ').collect::<Vec<_>>(), reply);
        }
    });
    let pick = |record: &Value| json!([record["cmd"], record["outcome"]]);
    assert_eq!(
        commands(&config.path).iter().map(pick).collect::<Vec<_>>(),
        cases.map(|(.., name, outcome)| json!([name, outcome]))
    );
}

#[test]
fn shapes_can_stand_in_for_keys() {
    let (_folder, config) = scratch();
    let config = AuditConfig { key_shapes: true, ..config };
    write_log(&config, |producer, client| send(producer, client, &["GET", "token:9f3a77c1"], None));
    let record = &commands(&config.path)[0];
    assert_eq!((&record["keys"], &record["shapes"]), (&Value::Null, &json!(["token:{id}"])));
}

#[test]
fn rotation_under_load_loses_nothing_and_keeps_the_limit() {
    let (folder, config) = scratch();
    let config = AuditConfig { max_size: 100_000, compress: false, ..config };
    let audit = Audit::open(&config).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| pings(&mut audit.producer(), 5_000));
        }
    });
    audit.close();

    let files = fs::read_dir(&folder).unwrap().count();
    let oldest_first =
        (1..files).rev().map(|age| config.path.with_added_extension(age.to_string()));
    let paths: Vec<_> = oldest_first.chain([config.path.clone()]).collect();
    assert!(paths.iter().all(|path| fs::metadata(path).unwrap().len() <= 100_000));
    let all: Vec<_> = paths.iter().flat_map(|path| numbers(path)).collect();
    assert_eq!(all, (1..=20_002).collect::<Vec<_>>());
}

#[test]
fn only_so_many_old_files_are_kept() {
    for keep in [1, 3] {
        let (folder, config) = scratch();
        let config = AuditConfig { max_size: 1000, keep, max_total: None, ..config };
        write_log(&config, |producer, _| pings(producer, 100));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), keep + 1);
        assert_eq!(numbers(&config.path).last(), Some(&102));
    }
}

#[test]
fn a_torn_line_spoils_nothing_and_the_numbers_go_on() {
    for (torn, next) in [(r#"{"v":1,"seq":42,"ti"#, 43), (r#"{"v":1,"seq":4"#, 42)] {
        let (_folder, config) = scratch();
        fs::write(&config.path, format!("{{\"v\":1,\"seq\":41,\"event\":\"stop\"}}\n{torn}"))
            .unwrap();
        write_log(&config, |producer, _| pings(producer, 1));
        assert_eq!(numbers(&config.path), [41, next, next + 1, next + 2]);
    }
}

#[test]
fn a_log_that_was_moved_or_deleted_gets_a_new_file() {
    let (folder, config) = scratch();
    let audit = Audit::open(&config).unwrap();
    fs::rename(&config.path, folder.path().join("moved")).unwrap();
    audit.reopen();
    wait_until(|| config.path.exists());
    fs::remove_file(&config.path).unwrap();
    pings(&mut audit.producer(), 1);
    audit.close();
    assert_eq!(
        (numbers(&folder.path().join("moved")), numbers(&config.path)),
        (vec![1], vec![2, 3])
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_leaves_a_declared_gap_and_no_finding_is_lost() {
    let (_folder, config) = scratch();
    symlink("/dev/full", &config.path).unwrap();
    let (audit, findings) = (Audit::open(&config).unwrap(), Findings::default());
    occur(&findings, "lock:1", 2);
    audit.add_findings(findings.take_added());
    pings(&mut audit.producer(), 10);
    wait_until(|| audit.lost() == 11);
    assert!(!audit.refuses_commands());

    fs::remove_file(&config.path).unwrap();
    audit.close();
    let gap = &records(&config.path)[0];
    assert_eq!(json!([gap["event"], gap["seq"], gap["lost"]]), json!(["gap", 12, 11]));
    let report = report_of(&[&config.path]);
    assert_eq!((report.traffic.unwrap().lost_records, report.findings), (11, findings.snapshot()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_required_log_refuses_until_the_disk_recovers_and_loses_nothing() {
    let (_folder, config) = scratch();
    symlink("/dev/full", &config.path).unwrap();
    let audit = Audit::open(&AuditConfig { required: true, ..config.clone() }).unwrap();
    assert!(audit.refuses_commands());
    pings(&mut audit.producer(), 10);

    fs::remove_file(&config.path).unwrap();
    wait_until(|| !audit.refuses_commands());
    audit.close();
    assert_eq!((audit.lost(), commands(&config.path).len()), (0, 10));
    assert_eq!(numbers(&config.path), (1..=13).collect::<Vec<_>>());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_slow_disk_holds_workers_back_and_drops_nothing() {
    let (_folder, config) = scratch();
    // A child process would briefly hold the locks of the other tests' files.
    rustix::fs::mkfifoat(rustix::fs::CWD, &config.path, rustix::fs::Mode::RWXU).unwrap();
    let path = config.path.clone();
    let reader = thread::spawn(|| fs::File::open(path).unwrap());
    let audit = Audit::open(&config).unwrap();
    let mut pipe = reader.join().unwrap();

    let mut sent = 0;
    while !audit.is_behind() {
        pings(&mut audit.producer(), 10_000);
        sent += 10_000;
    }
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).map(|_| line::count_lines(&bytes))
    });
    audit.caught_up().await;
    assert!(!audit.is_behind());
    audit.close();
    assert_eq!(reader.join().unwrap().unwrap(), sent + 2);
}

#[test]
fn findings_add_up_over_files_and_restarts() {
    let (_folder, config) = scratch();
    let config = AuditConfig { max_size: 1, compress: false, ..config };
    let (both_runs, mut files) = (Findings::default(), Vec::new());
    for counts in [[1, 0, 4], [2, 8, 0]] {
        let (audit, findings) = (Audit::open(&config).unwrap(), Findings::default());
        for count in counts {
            occur(&findings, "lock:1", count);
            occur(&both_runs, "lock:2", count);
            audit.add_findings(findings.take_added());
        }
    }
    files.extend(
        fs::read_dir(config.path.parent().unwrap()).unwrap().map(|file| file.unwrap().path()),
    );
    let files: Vec<_> = files.iter().map(|path| path.as_path()).collect();

    assert_eq!(report_of(&files).findings, both_runs.snapshot());
    let alone = files.iter().flat_map(|&file| report_of(&[file]).findings);
    assert_eq!(alone.map(|finding| finding.count).sum::<u64>(), 15);
}

fn scratch() -> (TempDir, AuditConfig) {
    let folder = TempDir::new().unwrap();
    let config = AuditConfig::new(folder.path().join("audit.jsonl"));
    (folder, config)
}

fn write_log(config: &AuditConfig, traffic: impl FnOnce(&mut Producer, &Client)) {
    let audit = Audit::open(config).unwrap();
    traffic(&mut audit.producer(), &Client::new(1, None));
}

fn send(producer: &mut Producer, client: &Client, words: &[impl AsRef<[u8]>], reply: Option<&str>) {
    producer.command(&exchange(CommandBuf::new(words).command(), client, reply));
}

fn exchange<'a>(
    command: crate::command::Command<'a>,
    client: &'a Client,
    reply: Option<&'a str>,
) -> Exchange<'a> {
    let (size, latency) = (command.bytes().len(), Duration::from_micros(90));
    let reply = reply.map(|reply| Reply::new(reply.as_bytes()));
    Exchange { command, script: None, client, size, verdict: None, exception: None, reply, latency }
}

fn pings(producer: &mut Producer, count: usize) {
    let client = Client::new(1, None);
    (0..count).for_each(|_| send(producer, &client, &["PING"], Some("+PONG\r\n")));
}

fn occur(findings: &Findings, key: &str, times: u64) {
    let occurrence = Occurrence {
        script: None,
        rule: &RuleInfo { id: "rule".into(), harm: "harm".into(), fix: "fix".into() },
        action: Action::Warn,
        enforced: true,
        command: "SETNX",
        key: Some(key.as_bytes()),
        client: &Client::new(1, None),
        detail: &"detail",
        example: &"example",
    };
    (0..times).for_each(|_| findings.record(&occurrence, UNIX_EPOCH, |_| {}));
}

fn key_bytes(key: &Value) -> Vec<u8> {
    match key {
        Value::String(text) => text.clone().into_bytes(),
        binary => hex::decode(binary["hex"].as_str().unwrap()).unwrap(),
    }
}

fn records(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn commands(path: &Path) -> Vec<Value> {
    records(path).into_iter().filter(|record| record["event"] == "command").collect()
}

fn numbers(path: &Path) -> Vec<u64> {
    records(path).iter().map(|record| record["seq"].as_u64().unwrap()).collect()
}

fn report_of(paths: &[&Path]) -> Report {
    let mut digest = Digest::new(Policy::default(), Filter::default(), None);
    for path in paths {
        digest.read("log", fs::File::open(path).unwrap(), |damage| panic!("{damage:?}")).unwrap();
    }
    digest.finish()
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        thread::sleep(Duration::from_millis(5));
    }
}
