//! `respguard restore`, from folders that the tests write through the store's own interface.

mod listing;
pub mod task;
mod through_proxy;
mod topologies;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc,
    time::{Duration, SystemTime},
};

use respguard::{
    audit::unix_millis,
    config::UndoConfig,
    undo::{self, Record, Store},
};
use tempfile::TempDir;

use self::task::Finished;
use crate::support::*;

const MINUTE: i64 = 60_000;

#[test]
fn it_lists_then_restores_and_can_be_run_twice() {
    needs_all_rights();
    let (server, now) = (Server::start(&[]), now());
    let payload = dump(&server, "saved");
    let copy = |key| Record { command: b"DEL", user: b"app", ..copy_of(key, &payload) };
    let folder = folder_with(&[
        Record { name: b"web\x1b[31m", address: b"10.0.0.7:5000", ..copy(b"session:\xff\r\n") },
        Record { db: 3, expires_at: Some(now + 10 * MINUTE), ..copy(b"session:2") },
        Record { expires_at: Some(now - 1), ..copy(b"session:expired") },
        copy(b"session:new"),
        copy(b"other"),
    ]);
    server.call("SET session:new written-since");
    let run = |args: &[&str]| restore(&folder, &server, &[&["--key", "session:*"], args].concat());

    run(&[])
        .says(0, &["restore  \"session:\\xff\\r\\n\"  db 0  DEL at 2", "from 10.0.0.7"])
        .says(0, &["exists   session:new", "expired  session:expired", "Would restore 2 keys"])
        .omits("\x1b")
        .omits("saved");
    run(&["--limit", "1"]).says(0, &["and 3 more"]).omits("session:new");
    assert_eq!(server.call("DBSIZE"), ":1¶");

    run(&["--apply"]).says(0, &["Restored 2 keys", "left alone: 1 key", "expired by now: 1 key"]);
    run(&["--apply"]).says(0, &["Restored 0 keys", "left alone: 3 keys"]);
    let mut client = server.connect();
    assert_eq!(client.call(r#"GET "session:\xff\r\n""#), "$5¶saved¶");
    assert_eq!(client.call(r#"TTL "session:\xff\r\n""#), ":-1¶");
    assert_eq!(client.call("GET session:new"), "$13¶written-since¶");
    assert_eq!(client.call("EXISTS other session:expired session:2"), ":0¶");
    client.call("SELECT 3");
    let (before, ttl) = (self::now(), client.integer("PTTL session:2"));
    assert!((before + ttl..=self::now() + ttl).contains(&(now + 10 * MINUTE)), "{ttl}");

    server.call("SET session:expired written-since");
    run(&["--replace"]).says(0, &["replace  session:new", "Would overwrite 3 keys"]);
    run(&["--replace", "--apply"]).says(0, &["Restored 3 keys"]);
    assert_eq!(server.call("MGET session:new session:expired"), "*2¶$5¶saved¶$13¶written-since¶");
}

#[test]
fn the_first_copy_since_a_time_wins_whichever_proxy_made_it() {
    needs_all_rights();
    let server = Server::start(&[]);
    let payloads = ["yesterday", "good", "empty", "last"].map(|value| dump(&server, value));
    let copy = |version: usize, minutes_ago| Record {
        time: now() - minutes_ago * MINUTE,
        ..copy_of(b"cart", &payloads[version])
    };
    let last = copy(3, 1);
    let one = folder_with(&[copy(0, 600), Record { time: last.time, ..copy(2, 1) }, last]);
    let other = folder_with(&[copy(1, 5)]);
    for (args, expected) in [
        (&["--since", "10m"][..], "good"),
        (&["--since", "10m", "--copy", "newest"], "last"),
        (&["--since", "3m"], "empty"),
        (&["--until", "3m"], "good"),
        (&[], "last"),
        (&["--copy", "oldest"], "yesterday"),
    ] {
        let args = [args, &[other.path().to_str().unwrap(), "--apply", "--replace"]].concat();
        restore(&one, &server, &args).says(0, &["Restored 1 key.", "more than once: 1 key"]);
        assert_eq!(payload(&server.call("GET cart")), expected, "{args:?}");
    }
    let twice = [other.path().to_str().unwrap()];
    restore(&other, &server, &twice).says(0, &["left alone: 1 key"]).omits("more than once");
}

#[test]
fn one_copy_of_each_key_is_chosen_across_partitions() {
    needs_all_rights();
    let server = Server::start(&[]);
    let (old, new, filler) = (dump(&server, "old"), dump(&server, "new"), vec![0; 1 << 20]);
    let keys: Vec<_> = (0..3000).map(|n| format!("key:{n}")).collect();
    let mut records: Vec<_> = keys.iter().map(|key| copy_of(key.as_bytes(), &old)).collect();
    records.extend([copy_of(b"filler", &filler); 40]);
    records.extend(keys.iter().map(|key| copy_of(key.as_bytes(), &new)));
    restore(&folder_with(&records), &server, &["--key", "key:*", "--apply"])
        .says(0, &["Restored 3,000 keys", "more than once: 3,000 keys"]);
    let values = server.call(&format!("MGET {}", keys.join(" ")));
    assert_eq!(values.matches("¶new").count(), 3000);
}

#[test]
fn copies_are_selected_by_sender_database_and_endpoint() {
    needs_all_rights();
    let server = Server::start(&[]);
    let payload = dump(&server, "v");
    let copy = |key| copy_of(key, &payload);
    let folder = folder_with(&[
        Record { user: b"ann", ..copy(b"by-user") },
        Record { name: b"cleaner-7", ..copy(b"by-client") },
        Record { address: b"[::ffff:10.0.0.7]:5000", ..copy(b"by-address") },
        Record { service: b"web", ..copy(b"by-service") },
        Record { db: 2, ..copy(b"by-db") },
        Record { endpoint: b"jobs", ..copy(b"by-endpoint") },
    ]);
    for (args, key) in [
        (["--user", "ann"], "by-user"),
        (["--client", "clean*"], "by-client"),
        (["--addr", "10.0.0.0/24"], "by-address"),
        (["--service", "web"], "by-service"),
        (["--db", "2"], "by-db"),
        (["--endpoint", "jobs"], "by-endpoint"),
    ] {
        restore(&folder, &server, &args).says(0, &[key, "Would restore 1 key."]);
    }
    restore(&folder, &server, &[]).says(0, &["Would restore 5 keys", "Use --endpoint jobs"]);

    let jobs = Server::start(&[]);
    let endpoint = |name: &str, server: &Server| {
        let upstream = server.address();
        format!("[[endpoint]]\nname = '{name}'\nlisten = '127.0.0.1:0'\nupstream = '{upstream}'\n")
    };
    let config = endpoint("cache", &server) + &endpoint("jobs", &jobs);
    let run = |args: &[&str]| Finished::run(command(folder.path()).args(args), &config);
    run(&["--apply"]).says(2, &["choose one with --endpoint"]);
    run(&["--apply", "--endpoint", "jobs"]).says(0, &["Restored 1 key."]);
    assert_eq!([server.call("DBSIZE"), jobs.call("KEYS *")], [":0¶", "*1¶$11¶by-endpoint¶"]);
}

#[test]
fn torn_and_damaged_records_are_named_and_skipped() {
    needs_all_rights();
    let server = Server::start(&[]);
    let payload = dump(&server, "v");
    let keys: [&[u8]; 4] = [b"first", b"damaged", b"third", b"torn"];
    let folder = folder_with(&keys.map(|key| copy_of(key, &payload)));
    let file = undo::files_in(folder.path()).unwrap().remove(0);
    let (name, mut bytes) = (file.to_str().unwrap(), fs::read(&file).unwrap());
    bytes.pop();
    fs::write(&file, &bytes).unwrap();
    restore(&folder, &server, &[]).says(0, &[name, "is torn", "Would restore 3 keys"]);

    let at = memchr::memmem::find(&bytes, b"damaged").unwrap();
    bytes[at] = b'D';
    fs::write(&file, &bytes).unwrap();
    restore(&folder, &server, &["--apply"]).says(1, &[name, "are damaged", "Restored 2 keys"]);
    assert_eq!([server.call("EXISTS first third"), server.call("DBSIZE")], [":2¶", ":2¶"]);
}

#[test]
fn a_file_of_format_version_1_is_restored() {
    needs_all_rights();
    let server = Server::start(&[]);
    let file = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/undo-v1.undo");
    let args = ["--upstream", &server.address(), "--apply"];
    Finished::run(command(&file).args(args), "").says(0, &["Restored 1 key."]);
    assert_eq!(server.call("GET config:site"), "$5¶hello¶");
}

#[test]
fn a_key_that_fails_is_named_and_the_others_are_restored() {
    needs_all_rights();
    let server = Server::start(&["user rescue on >p@ss ~mine:* +restore +select"]);
    let payload = dump(&server, "v");
    let folder = folder_with(&[
        copy_of(b"theirs:1", &payload),
        copy_of(b"mine:garbled", b"not a payload"),
        Record { db: 99, ..copy_of(b"mine:elsewhere", &payload) },
        copy_of(b"mine:1", &payload),
    ]);
    let url = format!("redis://rescue:p%40ss@{}", server.address());
    Finished::run(command(folder.path()).args(["--upstream", &url, "--apply"]), "")
        .says(1, &["failed   theirs:1  db 0  NOPERM", "mine:garbled  db 0  ERR DUMP payload"])
        .says(1, &["mine:elsewhere  db 99  ERR DB index", "Restored 1 key.", "Failed: 3 keys"]);
    assert_eq!(server.call("KEYS *"), "*1¶$6¶mine:1¶");
}

#[test]
fn a_server_that_takes_no_writes_stops_it_and_no_value_is_shown() {
    needs_all_rights();
    let server = Server::start(&["rename-command RESTORE ''"]);
    let folder = folder_with(&[copy_of(b"key", b"top-secret")]);
    restore(&folder, &server, &["--apply"]).says(1, &["unknown command"]).omits("top-secret");

    let full = Server::start(&["maxmemory 1"]);
    restore(&folder, &full, &["--apply"]).says(1, &["Restored 0 keys", "stopped at", "OOM"]);
}

#[test]
fn the_login_comes_from_the_url_or_from_variables() {
    let server = Server::start(&["requirepass hunter2", "user rescue on >other ~* +@all"]);
    let folder = folder_with(&[copy_of(b"key", b"")]);
    let run = |login: &str, variables: &[(&str, &str)]| {
        let url = format!("redis://{login}{}", server.address());
        Finished::run(
            command(folder.path()).args(["--upstream", &url]).envs(variables.to_vec()),
            "",
        )
    };
    run("", &[]).says(1, &["needs a login; set RESPGUARD_PASSWORD"]);
    run(":hunter3@", &[]).says(1, &["cannot log in", "WRONGPASS"]).omits("hunter3");
    run(":hunter2@", &[]).says(0, &["Would restore 1 key"]);
    run("", &[("RESPGUARD_PASSWORD", "hunter2")]).says(0, &["Would restore 1 key"]);
    run("", &[("RESPGUARD_USER", "rescue"), ("RESPGUARD_PASSWORD", "other")]).says(0, &["1 key"]);
}

#[test]
fn a_wrong_folder_or_period_is_explained() {
    let (server, empty) = (Server::start(&[]), TempDir::new().unwrap());
    restore(&empty, &server, &[]).says(1, &["holds no undo files"]);
    restore(&empty, &server, &["--since", "1m", "--until", "2m"]).says(2, &["later than --until"]);
    restore(&folder_with(&[]), &server, &[]).says(0, &["No copy passes the filters"]);
}

fn now() -> i64 {
    unix_millis(SystemTime::now())
}

/// The server's DUMP of a string.
fn dump(server: &Server, value: &str) -> Vec<u8> {
    let mut client = server.connect();
    client.call(&format!("SET scratch {value}"));
    let dump = dump_of(client.send(&["DUMP scratch"]));
    client.call("DEL scratch");
    dump
}

/// Reads the reply to a DUMP.
fn dump_of(client: &mut Wire) -> Vec<u8> {
    respguard::resp::Reply::new(&client.frame().unwrap()).bulk().unwrap().to_vec()
}

fn copy_of<'a>(key: &'a [u8], payload: &'a [u8]) -> Record<'a> {
    Record { time: now(), key, payload, ..Record::default() }
}

fn folder_with(records: &[Record]) -> TempDir {
    let (folder, mut batch) = (TempDir::new().unwrap(), Vec::new());
    records.iter().for_each(|record| record.encode(&mut batch));
    let (path, keep) = (folder.path().into(), Duration::from_secs(3600));
    let (keys, changes) = Default::default();
    let config = UndoConfig { path, keys, changes, keep, max_size: 1 << 30, max_key: 1 << 20 };
    let (done, result) = mpsc::channel();
    Store::open(&config).unwrap().append(batch, move |result| done.send(result).unwrap());
    result.recv().unwrap().unwrap();
    folder
}

fn command(folder: &Path) -> Command {
    let mut command = respguard();
    command.arg("restore").arg(folder);
    command
}

fn restore(folder: &TempDir, server: &Server, args: &[&str]) -> Finished {
    Finished::run(command(folder.path()).args(["--upstream", &server.address()]).args(args), "")
}
