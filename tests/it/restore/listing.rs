//! What `restore` says before it acts, and what it will not overwrite.

use std::path::PathBuf;

use respguard::undo::{ANY_DB, Kind, Record};

use super::{MINUTE, command, copy_of, dump, dump_of, folder_with, now, restore, task::Finished};
use crate::support::*;

#[test]
fn the_listing_compares_each_key_and_names_later_writers() {
    let server = Server::start(&["user blind on >p ~* +exists"]);
    let (payload, time) = (dump(&server, "secret"), now() - 3 * MINUTE);
    let by = |name, key| Record { name, time, command: b"SET", ..copy_of(key, &payload) };
    let folder = folder_with(&[
        Record { time: time - 1, until: time + 1, ..by(b"busy", b"changed") },
        Record { time: time - 1, ..by(b"earlier", b"changed") },
        by(b"job", b"missing"),
        by(b"job", b"changed"),
        by(b"job", b"same"),
        by(b"job", b"expiring"),
        by(b"job", b"grown"),
        Record { micros: 1, ..by(b"app", b"changed") },
    ]);
    server.call("MSET changed other same secret");
    server.connect().pipeline(&["SET expiring secret EX 99", "SETRANGE grown 999999 x"]);
    let dumps = server.calls("dump");
    let listing = restore(&folder, &server, &["--client", "job"]);
    listing.says(0, &["Now missing: 1. Changed: 3. The same: 1.", " (3m"]).omits("secret");
    let lines: Vec<_> = listing.stdout.lines().collect();
    let ends = ["missing", "changed", "written since by client app"];
    let more = ["perhaps written since by client busy", "the same", "changed", "changed"];
    for (line, end) in lines.iter().zip(ends.iter().chain(&more)) {
        assert!(line.ends_with(end), "{lines:#?}");
    }
    assert_eq!(server.calls("dump") - dumps, 3);

    let url = format!("redis://blind:p@{}", server.address());
    Finished::run(command(folder.path()).args(["--upstream", &url]), "")
        .says(0, &["not compared", "left alone: 4 keys"]);
}

#[test]
fn a_gap_is_reported_only_for_its_period_sender_and_keys() {
    let (server, time) = (Server::start(&[]), now() - 5 * MINUTE);
    let gap =
        |kind, key| Record { kind, time, name: b"job", command: b"EVAL", ..copy_of(key, b"why") };
    let folder = folder_with(&[
        Record { until: time + 2 * MINUTE, db: ANY_DB, ..gap(Kind::PrefixGap, b"cart:") },
        Record { command: b"SET", ..gap(Kind::KeyGap, b"big") },
        Record { time: time - 60 * MINUTE, name: b"", ..gap(Kind::Outage, b"") },
    ]);
    let run = |args: &str| restore(&folder, &server, &args.split(' ').collect::<Vec<_>>());
    run("--since 10m --client job --apply")
        .says(1, &["Not covered", "keys that start with cart:  EVAL by client job", ": why"])
        .says(1, &["big  SET by client job"])
        .omits("any sender");
    run("--since 4m --key cart:7 --db 3").says(1, &["cart:"]).omits("big");
    run("--client app --key x --endpoint other").says(1, &["any key  any sender"]).omits("cart:");
    for args in ["--since 2m", "--since 10m --client app", "--since 10m --key config:*"] {
        run(args).says(0, &[]).omits("Not covered");
    }
}

#[test]
fn a_senders_own_work_in_a_key_that_it_created_is_not_restored() {
    needs_all_rights();
    let server = Server::start(&[]);
    let [first, second] = ["first", "second"].map(|value| dump(&server, value));
    let folder = folder_with(&[
        Record { name: b"app", kind: Kind::Absent, ..copy_of(b"k", b"") },
        Record { name: b"app", ..copy_of(b"k", &first) },
        Record { name: b"job", ..copy_of(b"k", &second) },
    ]);
    server.call("SET k live");
    let args = ["--since", "1m", "--replace", "--apply", "--client", "app"];
    restore(&folder, &server, &args).says(0, &["Restored 0 keys", "not deleted: 1 key"]);
    assert_eq!(server.call("GET k"), "$4¶live¶");
    restore(&folder, &server, &args[..4]).says(0, &["Restored 1 key."]);
    assert_eq!(server.call("GET k"), "$6¶second¶");
}

#[test]
fn a_hash_whose_fields_have_all_expired_leaves_the_live_key_alone() {
    needs_all_rights();
    let server = Server::start(&[]);
    let mut client = server.connect();
    if client.call("HPERSIST k FIELDS 1 f").starts_with("-ERR unknown command") {
        return assert!(!server.is_at_least(7, 4));
    }
    // The values choose among the forms of a DUMP: packed, packed and compressed, and a table.
    let values = ["v".into(), "7".into(), "-70000".into(), "x".repeat(60), "x".repeat(20_000)];
    let mut copies = Vec::new();
    for (number, value) in values.iter().enumerate() {
        for (name, last) in [("gone", "500"), ("later", "900000"), ("stays", "")] {
            let key = format!("{name}:{number}");
            client.send(&[
                "MULTI".into(),
                format!("HSET {key} a {value} b {value}"),
                format!("HPEXPIRE {key} 400 FIELDS 1 a"),
                if last.is_empty() {
                    "PING".into()
                } else {
                    format!("HPEXPIRE {key} {last} FIELDS 1 b")
                },
                "EXEC".to_owned(),
            ]);
            client.send(&[format!("DUMP {key}")]).replies(5);
            copies.push((key.clone(), dump_of(&mut client)));
            client.call(&format!("SET {key} live"));
        }
    }
    let records: Vec<_> = copies.iter().map(|(key, dump)| copy_of(key.as_bytes(), dump)).collect();
    restore(&folder_with(&records), &server, &["--replace", "--apply"])
        .says(0, &["Restored 10 keys", "expired by now: 5 keys"]);
    for (key, _) in &copies {
        let expected = if key.starts_with("gone") { "+string¶" } else { "+hash¶" };
        assert_eq!(client.call(&format!("TYPE {key}")), expected, "{key}");
    }
}

/// Release 0.2.0 wrote the folder in two runs, in front of Redis 6.2.
#[test]
fn a_folder_of_release_0_2_is_restored_whole() {
    needs_all_rights();
    let server = Server::start(&[]);
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/undo-0.2");
    let args = ["--upstream", &server.address(), "--apply", "--copy", "oldest", "--client", "job"];
    Finished::run(command(&folder).args(args), "").says(0, &["Restored 7 keys", "once: 1 key"]);
    let mut client = server.connect();
    for (line, expected) in [
        ("GET string", "$5¶first¶"),
        ("HGETALL hash", "*2¶$1¶f¶$1¶v¶"),
        ("LRANGE list 0 -1", "*2¶$1¶a¶$1¶b¶"),
        ("SMEMBERS set", "*1¶$1¶m¶"),
        ("ZSCORE zset m", "$3¶1.5¶"),
        ("XLEN stream", ":1¶"),
        ("SELECT 3", "+OK¶"),
        (r#"GET "\xff\x00""#, "$1¶v¶"),
    ] {
        assert_eq!(client.call(line), expected, "{line}");
    }
    assert!(client.integer(r#"TTL "\xff\x00""#) > 0);
}
