//! `respguard report` on audit logs and on captures of MONITOR.

use std::{fs, io::Write, process::Output};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use crate::support::{Server, needs_all_rights, respguard};

/// Every later release must read this file as this one does. Never change it.
const LOG: &str = include_str!("../fixtures/audit-v1.jsonl");
const CAPTURE: &str = include_str!("../fixtures/monitor.txt");

#[test]
fn a_log_of_format_version_1_stays_readable() {
    let output = run(LOG, &[]);
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b""[..]));
    insta::assert_snapshot!(String::from_utf8(output.stdout).unwrap());
}

#[test]
fn it_tells_who_deleted_a_key() {
    assert_eq!(
        listed(LOG, &["--key", "cart:42", "--command", "@delete"]),
        ["FLUSHALL cleanup blocked by flush", "UNLINK cleanup ok", "DEL checkout no change"]
    );
}

#[test]
fn filters_combine() {
    for (filter, expected) in [
        (&["--user", "shop", "--command", "hget,del"][..], &["HGET", "DEL"][..]),
        (
            &[
                "--since",
                "2027-01-02 09:10",
                "--until",
                "2027-01-02T10:10:02+01:00",
                "--limit",
                "9",
            ],
            &["FLUSHALL", "UNLINK"],
        ),
        (&["--key", "k:?*", "--command", "@read"], &["HGET"]),
        (&["--key", "lock:17"], &["FLUSHALL", "SETNX"]),
        (&["--user", "nobody"], &[]),
        (&["--client", "clean*", "--rule", "flush"], &["FLUSHALL"]),
        (&["--addr", "10.0.0.0/24", "--command", "@delete"], &["DEL"]),
        (&["--addr", "2001:db8::9", "--command", "unlink"], &["UNLINK"]),
        (&["--db", "3"], &["FLUSHALL", "SETNX"]),
    ] {
        let listed = listed(LOG, filter);
        let commands: Vec<_> = listed.iter().map(|line| line.split(' ').next().unwrap()).collect();
        assert_eq!(commands, expected, "{filter:?}");
    }
}

#[test]
fn reads_of_a_busy_key_do_not_push_out_its_deletion() {
    let line = |second, command| format!("{second}.000000 [0 10.0.0.1:1] \"{command}\" \"k\"\n");
    let capture =
        line(1, "getdel") + &(2..100).map(|second| line(second, "get")).collect::<String>();
    let matches = &report(capture, &["--key", "k", "--limit", "2"])["matches"];
    assert_eq!(matches["total"], 99);
    assert_eq!(column(&matches["listed"], "command"), ["GETDEL", "GET"]);
}

#[test]
fn gzip_windows_text_and_stdin_give_the_same_report() {
    for text in [LOG, CAPTURE] {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(text.as_bytes()).unwrap();
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for variant in [gzip.finish().unwrap(), windows.into_bytes(), utf16] {
            assert_eq!(report(variant, &[]), report(text, &[]));
        }
        let piped = assert_cmd::Command::from(respguard()).arg("report").write_stdin(text).output();
        assert_eq!(piped.unwrap().stdout, run(text, &[]).stdout);
    }
}

#[test]
fn a_log_reads_the_same_when_it_comes_back_from_a_log_stack() {
    let each_line = |change: &dyn Fn(&str) -> String| {
        LOG.lines().map(|line| change(line) + "\n").collect::<String>()
    };
    let stderr = "2027-01-02T09:00:00Z  INFO listening on 0.0.0.0:6380\n{\"level\":\"INFO\",\"message\":\"hello\"}";
    for variant in [
        each_line(&|line| format!("{stderr}\n{line}")),
        each_line(&|line| format!("Jan  2 09:00:00 web-1 respguard[7]: {line}")),
        each_line(&|line| json!({"log": format!("{line}\n"), "stream": "stdout"}).to_string()),
        each_line(&|line| serde_json::from_str::<Value>(line).unwrap().to_string()),
        LOG.replace("T09:", "T10:").replace("Z\"", "000000+01:00\""),
        LOG.replace("T09:", "t09:").replace(".000Z\"", "z\""),
        LOG.lines().rev().map(|line| format!("{line}\n")).collect(),
    ] {
        assert_eq!(String::from_utf8(run(&variant, &[]).stderr).unwrap(), "");
        let (found, expected) = (report(&variant, &[]), report(LOG, &[]));
        assert_eq!(
            [&found["traffic"], &found["findings"]],
            [&expected["traffic"], &expected["findings"]],
            "{variant}"
        );
    }
    let renamed = String::from_utf8(run(LOG.replace("\"time\"", "\"ts\""), &[]).stderr).unwrap();
    assert!(renamed.ends_with("cannot read input: line 1: no `time` field\n"), "{renamed}");
}

#[test]
fn a_time_filter_alone_gives_the_summary() {
    let output = String::from_utf8(
        run(LOG, &["--since", "2027-01-02 09:05", "--until", "2027-01-02 09:11"]).stdout,
    )
    .unwrap();
    assert!(output.contains("3 commands from") && !output.contains("matching"), "{output}");
}

#[test]
fn it_says_first_when_the_log_cannot_answer() {
    let without_third: String =
        LOG.split_inclusive('\n').filter(|line| !line.contains("\"seq\":3,")).collect();
    let from_fifth: String = LOG.split_inclusive('\n').skip(4).collect();
    for (log, args, notice) in [
        (
            LOG,
            &["--key", "k", "--until", "2026-01-01"][..],
            "The log cannot answer for that time: it runs from 2027-01-02T09:00:00Z",
        ),
        (
            LOG,
            &["--since", "2026-01-01"],
            "The log cannot answer for the time before 2027-01-02T09:00:00Z",
        ),
        (
            LOG,
            &["--command", "@read"],
            "The log cannot answer for reads: it has level \"writes\" from 2027-01-02T09:31",
        ),
        (&without_third, &["--command", "DEL"], "Record 3 is missing before input:3."),
        (&from_fifth, &["--command", "DEL"], "The log begins at record 5"),
    ] {
        let output = String::from_utf8(run(log, args).stdout).unwrap();
        assert!(output.starts_with(&format!("Incomplete: {notice}")), "{output}");
    }
}

#[test]
fn a_name_that_is_neither_built_in_nor_in_the_log_is_pointed_out() {
    let log = LOG.replace("HGET", "JSON.GET").replace("nx-without-expiry", "our-rule");
    let typos = |args: &[&str]| {
        let output = String::from_utf8(run(&log, args).stdout).unwrap();
        let prefix = "Incomplete: No record has the unknown ";
        output.lines().filter_map(|line| line.strip_prefix(prefix)).collect::<String>()
    };
    assert_eq!(typos(&["--rule", "flsh"]), "rule `flsh`; did you mean `flush`?");
    assert_eq!(typos(&["--command", "get,dell"]), "command `DELL`; did you mean `DEL`?");
    assert_eq!(typos(&["--command", "json.get,acl,lpush", "--rule", "our-rule,keys"]), "");
}

#[test]
fn the_proxys_own_log_is_said_to_hold_no_records() {
    let output = run("2027-01-02T09:00:00Z  INFO listening on 0.0.0.0:6380\n", &[]);
    assert!(String::from_utf8(output.stderr).unwrap().contains("it holds no audit record"));
}

#[test]
fn a_baseline_hides_only_what_it_knows() {
    let known = tempfile::NamedTempFile::new().unwrap();
    fs::write(&known, run(CAPTURE, &["--format", "json"]).stdout).unwrap();
    let args = ["--baseline", known.path().to_str().unwrap()];
    let elsewhere = CAPTURE
        .replace("10.0.0.7", "10.9.9.9")
        .replace("checkout", "pytest")
        .replace("lock:17", "lock:cafe");
    let changed = CAPTURE.replace("flushdb", "ping").replace("lock:18", "mutex:18");
    let other_db = CAPTURE.replace("[2 unix", "[0 unix");
    for (capture, code, summary) in [
        (elsewhere, 0, "0 new, 6 known, 0 fixed.\n"),
        (other_db, 1, "1 new, 4 known, 1 fixed.\n"),
        (changed, 1, "1 new, 4 known, 1 fixed.\n"),
    ] {
        let output = run(capture, &args);
        assert_eq!(output.status.code(), Some(code));
        assert!(String::from_utf8(output.stdout).unwrap().ends_with(summary));
    }
    fs::write(&known, LOG).unwrap();
    assert_eq!(run(CAPTURE, &args).status.code(), Some(2));
}

#[test]
fn a_damaged_line_is_named_and_the_rest_is_read() {
    let mut lines: Vec<_> = LOG.lines().map(str::to_owned).collect();
    lines[1].truncate(40);
    lines[3] = r#"{"v":2,"time":7}"#.into();
    lines[4].insert_str(0, "{\"v\":1,\"se\0\0");
    lines[5] = lines[5].replace(r#""in""#, r#""added_later":[1],"in""#);
    lines[8] = lines[8].replace(".000Z", " CET");
    lines[18] = lines[18].replace("start", "restart");
    let damaged = lines.join("\n");

    let warnings = String::from_utf8(run(&damaged, &[]).stderr).unwrap();
    let warnings: Vec<_> = warnings.lines().collect();
    assert_eq!(warnings[0], "warning: input:2: the record is cut short");
    assert!(warnings[1].starts_with("warning: input:4: the record has format version 2"));
    assert!(warnings[2].starts_with("warning: input:5: "));
    assert!(warnings[3].starts_with("warning: input:9: `time` is not an RFC 3339 time"));
    let traffic = &report(damaged, &[])["traffic"];
    assert_eq!(["commands", "damaged_lines", "unknown_records"].map(|n| &traffic[n]), [9, 4, 1]);
}

#[test]
fn exit_codes_tell_findings_from_bad_usage() {
    let warning = "1.000000 [0 10.0.0.1:1] \"setnx\" \"lock\" \"1\"\n";
    for (input, args, code) in [
        ("", &[][..], 0),
        (warning, &[], 1),
        (warning, &["--fail-on", "block"], 0),
        (LOG, &["--fail-on", "block"], 1),
        (LOG, &["--fail-on", "never"], 0),
        (LOG, &["no-such-file"], 2),
        (LOG, &["--since", "soon"], 2),
        ("not a log\n", &[], 2),
    ] {
        assert_eq!(run(input, args).status.code(), Some(code), "{input:.20} {args:?}");
    }
}

#[test]
fn a_capture_is_judged_and_none_of_its_values_shows() {
    let findings = &report(CAPTURE, &[])["findings"];
    assert_eq!(
        column(findings, "rule"),
        ["flush", "keys", "nx-without-expiry", "mass-delete", "unbounded-script"]
    );
    assert_eq!(findings[2]["sender"]["name"], "checkout");
    assert_eq!((&findings[2]["count"], &findings[2]["enforced"]), (&json!(2), &json!(false)));
    for format in ["text", "json", "junit", "html"] {
        let output = run(CAPTURE, &["--format", format, "--limit", "50"]).stdout;
        let output = String::from_utf8(output).unwrap();
        assert!(output.contains("lock:") && !output.contains("value-"), "{output}");
    }
}

#[test]
fn a_capture_follows_the_state_of_each_connection() {
    let commands = [
        r#""hello" "3" "auth" "(redacted)" "(redacted)" "setname" "web""#,
        r#""del" "a""#,
        r#""reset""#,
        r#""del" "b""#,
    ];
    let capture = commands.map(|words| format!("1.000000 [0 10.0.0.1:1] {words}\n")).concat();
    assert_eq!(listed(&capture, &["--command", "del"]), ["DEL web -", "DEL - -"]);
}

#[test]
fn a_real_capture_shows_the_client_behind_a_script() {
    needs_all_rights();
    let server = Server::start(&[]);
    let mut monitor = server.connect();
    assert_eq!(monitor.call("MONITOR"), "+OK¶");
    let key = r#""a \"b\"\n\xff""#;
    server.connect().pipeline(&[
        "HELLO 2 SETNAME sweeper".into(),
        format!(r#"EVAL "return redis.call('del', KEYS[1])" 1 {key}"#),
    ]);
    let capture = monitor.replies(3).concat().replace('¶', "\r\n");

    let found = &report(capture, &["--key", "a *", "--command", "del"])["matches"]["listed"][0];
    assert_eq!((&found["keys"], &found["sender"]["name"]), (&json!([key]), &json!("sweeper")));
}

#[test]
fn suggested_ttls_are_a_valid_configuration_and_spare_queues_and_locks() {
    let traffic = &report(CAPTURE, &[])["traffic"];
    assert_eq!(
        column(&traffic["without_expiry"], "name"),
        ["lock:{id}", "bull:mail:{id}", "jobs:{id}:state", "page:{id}"]
    );
    let suggested = traffic["ttl_config"].as_str().unwrap();
    let policies = &toml::from_str::<Value>(suggested).unwrap()["ttl"];
    assert_eq!(*policies, json!([{"prefix": "page:", "ttl": "5m"}]));

    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, suggested).unwrap();
    let with_them = report(CAPTURE, &["--config", config.path().to_str().unwrap()]);
    assert_eq!(with_them["traffic"]["ttl_config"], "");
    assert!(column(&with_them["findings"], "rule").contains(&"missing-ttl"));
}

#[test]
fn hostile_keys_and_names_stay_text_in_every_format() {
    let hostile = r#"\"\n\u001b[2J\u009b\u202e<script>alert(1)</script>]]>"#;
    let log = ["cart:42", "cleanup", "FLUSHALL would", "It erases"]
        .iter()
        .fold(LOG.to_owned(), |log, text| log.replace(text, hostile));
    for format in ["text", "json", "junit", "html"] {
        let output = run(&log, &["--format", format, "--limit", "50"]).stdout;
        let output = String::from_utf8(output).unwrap();
        assert!(output.contains("alert(1)"), "{format}");
        assert!(!output.contains(['\u{9b}', '\u{202e}', '\x1b']), "{format}: {output}");
        // Off a terminal a real escape would be stripped together with the rest of its sequence.
        assert!(output.contains("[2J"), "{format}");
        assert!(
            ["text", "json"].contains(&format) || !output.contains("<script>alert"),
            "{format}"
        );
    }
}

#[test]
fn junit_fails_only_what_fails_the_build() {
    let xml = run(CAPTURE, &["--format", "junit", "--fail-on", "block"]).stdout;
    let xml = String::from_utf8(xml).unwrap();
    assert_eq!((xml.matches("<testcase ").count(), xml.matches("<failure ").count()), (5, 1));
}

fn run(input: impl AsRef<[u8]>, args: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("input"), input).unwrap();
    respguard().current_dir(&folder).args(["report", "input"]).args(args).output().unwrap()
}

fn report(input: impl AsRef<[u8]>, args: &[&str]) -> Value {
    serde_json::from_slice(&run(input, &[&["--format", "json"], args].concat()).stdout).unwrap()
}

/// The command, client name and outcome of each match.
fn listed(input: &str, filter: &[&str]) -> Vec<String> {
    let describe = |found: &Value| {
        let parts = [&found["command"], &found["sender"]["name"], &found["outcome"]];
        parts.map(|part| part.as_str().unwrap_or("-")).join(" ")
    };
    report(input, filter)["matches"]["listed"].as_array().unwrap().iter().map(describe).collect()
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap()).collect()
}
