//! Input to `report` that is unusual, or comes by an unusual way.

use std::process::{Output, Stdio};

use super::*;

const LOG: &str = include_str!("../../fixtures/audit-v1.jsonl");

/// Runs `respguard report` in a folder that holds these files.
fn run(files: &[(&str, &str)], args: &[&str], stdin: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let mut command = respguard();
    command.current_dir(&folder).arg("report").args(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn a_record_whose_time_cannot_be_shown_is_a_damaged_line() {
    for time in ["1969-12-31T23:59:59+00:00", "9999-12-31T23:59:59-05:00"] {
        let log = LOG.replacen("2027-01-02T09:00:02.000Z", time, 1);
        let output = run(&[("log", &log)], &["log"], "");
        let warning = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && warning.contains("log:5: `time`"), "{warning}");
    }
}

#[test]
fn a_filter_may_name_any_time() {
    for filter in [
        ["--since", "100years"],
        ["--since", "1960-01-01"],
        ["--until", "9999-12-31T23:59:59-05:00"],
    ] {
        let output = run(&[("log", LOG)], &[&["log"], &filter[..]].concat(), "");
        assert!(String::from_utf8(output.stdout).unwrap().contains("9 commands"), "{filter:?}");
    }
}

#[test]
fn the_highest_part_number_is_read() {
    let part = |event: &str| {
        let record = json!({"v": 1, "time": "2027-01-02T09:00:00Z", "event": event, "cmd": "DEL",
            "keys": ["k"], "part": u64::MAX, "more": true});
        format!("{record}\n")
    };
    let output = run(&[("log", &(part("command") + &part("continued")))], &["log"], "");
    assert_eq!(output.status.code(), Some(0), "{output:?}");
}

#[test]
fn a_draft_may_come_from_a_pipe() {
    let draft = "[rules.flush]\naction = 'off'";
    let output = run(&[("log", LOG)], &["log", "--config", "/dev/stdin"], draft);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("blocked[flush] → allowed"), "{text}");
}

#[test]
fn files_with_a_header_before_each_line_are_verified_in_any_order() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.call("SET k v");
    proxy.stop(Signal::TERM);
    let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
    let lines = Vec::from_iter(log.lines().map(|line| format!("host respguard: {line}\n")));
    let (old, new) = lines.split_at(lines.len() / 2);
    let files = [("old", &*old.concat()), ("new", &*new.concat())];
    let output = run(&files, &["--verify", "new", "old"], "");
    assert!(output.status.success(), "{output:?}");
}
