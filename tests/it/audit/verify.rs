//! `respguard report --verify` on the logs of the serving binary.

use super::*;

/// A stopped proxy whose log has several files, each with several batches.
fn rotated_log(settings: &str) -> Proxy {
    let (_server, mut proxy) =
        start(&format!("{AUDIT}max_size = '200kb'\ncompress = false\n{settings}"));
    proxy.connect().pipeline(&["SET k v"; 4000]);
    proxy.stop(Signal::TERM);
    proxy
}

#[test]
fn an_edit_a_removal_and_a_reordering_are_named_with_their_place() {
    let proxy = rotated_log("");
    let (code, output) = run_report(&proxy, &["--verify"]);
    assert!(code == 0 && output.contains("without a key") && !output.contains("note"), "{output}");

    let path = proxy.path("audit.jsonl.2");
    let text = fs::read_to_string(&path).unwrap();
    let verify_after = |change: &dyn Fn(&mut Vec<String>)| {
        let mut lines: Vec<_> = text.split_inclusive('\n').map(String::from).collect();
        change(&mut lines);
        fs::write(&path, lines.concat()).unwrap();
        let (code, output) = run_report(&proxy, &["--verify"]);
        assert_eq!(code, 1, "{output}");
        output
    };

    let output = verify_after(&|lines| lines[299] = lines[299].replace("default", "alice"));
    let place = output.split_once("audit.jsonl.2:").unwrap().1.split_once(" was edited").unwrap().0;
    let (first, last) = place.split_once('-').unwrap();
    assert!((first.parse().unwrap()..=last.parse().unwrap()).contains(&300), "{output}");

    assert!(
        verify_after(&|lines| lines.swap(100, 101))
            .contains("at audit.jsonl.2:102 is out of order")
    );
    let removed = "301 records are missing before audit.jsonl.2:101";
    let output = verify_after(&|lines| _ = lines.drain(100..401));
    assert!(output.starts_with(&format!("Problem: {removed}")), "{output}");
    assert!(run_report(&proxy, &[]).1.starts_with(&format!("Incomplete: {removed}")));
    assert!(verify_after(&Vec::clear).contains("records are missing before audit.jsonl.1:1:"));
}

#[test]
fn a_keyed_log_needs_its_key_and_a_key_needs_a_keyed_log() {
    let keys = tempfile::tempdir().unwrap();
    let [right, wrong] = ["right", "wrong"].map(|name| {
        fs::write(keys.path().join(name), format!("the {name} secret of some length\n")).unwrap();
        keys.path().join(name).display().to_string()
    });
    let proxy = rotated_log(&format!("key_file = '{right}'"));
    for (args, code, text) in [
        (&["--key-file", &right][..], 0, "Nobody without the key"),
        (&["--config", "respguard.toml"], 0, "Nobody without the key"),
        (&["--key-file", &wrong], 1, "need the key with id"),
        (&[], 1, "need the key with id"),
        (&["--key-file", "missing"], 2, ""),
    ] {
        let found = run_report(&proxy, &[&["--verify"], args].concat());
        assert!(found.0 == code && found.1.contains(text), "{args:?}: {found:?}");
    }
    let (code, output) = run_report(&rotated_log(""), &["--verify", "--key-file", &right]);
    assert!(code == 1 && output.contains("the seals have no key"), "{output}");
}

#[test]
fn a_killed_proxy_is_a_crash_and_the_next_run_continues_its_chain() {
    let (server, mut killed) = start(AUDIT);
    killed.call("SET before 1");
    wait_for(&killed, "command");
    killed.stop(Signal::KILL);
    let (code, output) = run_report(&killed, &["--verify"]);
    assert!(code == 0 && output.contains("without a stop record"), "{output}");

    let path = killed.path("audit.jsonl");
    Proxy::start(&server, "", &["--audit", path.to_str().unwrap()]).stop(Signal::TERM);
    let (code, output) = run_report(&killed, &["--verify"]);
    assert!(code == 0 && output.contains("crashed before"), "{output}");
    assert_eq!(output.matches("last seal").count(), 1);
}

#[test]
fn stdout_mixed_with_stderr_is_verified() {
    let server = Server::start(&[]);
    let mut proxy = Proxy::start(&server, "", &["--audit", "-"]);
    proxy.connect().pipeline(&["SETNX lock:1 a", "FLUSHALL"]);
    proxy.stop(Signal::TERM);
    assert_eq!(run_report(&proxy, &["output.log", "--verify"]).0, 0);
    let report = search(&proxy, &["output.log"]);
    assert_eq!([&report["traffic"]["commands"], &report["traffic"]["damaged_lines"]], [2, 0]);
}

#[test]
fn a_log_without_seals_is_not_called_verified() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/audit-v1.jsonl");
    let output = respguard().args(["report", "--verify", fixture]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("have no seal. Release 0.1.0 wrote none.")
    );
}
