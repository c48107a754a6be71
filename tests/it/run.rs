//! `respguard run` as a CI job meets it.

use std::{fs, path::Path, process::Command};

use rustix::process::Signal;

use crate::support::*;

/// In the script, `redis COMMAND` sends a command through the proxy and prints its reply's first line.
fn job(flags: &[&str], script: &str) -> Process {
    const PRELUDE: &str = r#"redis() {
        exec 3<>"/dev/tcp/$REDIS_HOST/$REDIS_PORT"
        printf '%s\r\n' "$@" >&3
        head -n $# <&3
    }"#;
    let (mut command, folder) = (respguard(), tempfile::tempdir().unwrap());
    command.env("TMPDIR", folder.path()).arg("run").args(flags);
    Process::spawn(command.args(["--", "bash", "-c", &format!("{PRELUDE}\n{script}")]), folder)
}

fn exit_code(flags: &[&str], script: &str) -> i32 {
    job(&[&["--sandbox"], flags].concat(), script).wait().code().unwrap()
}

/// A zombie counts as gone: who reaps an orphan is not up to the proxy.
fn is_running(id: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", id]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&state| state != b'Z')
}

fn has_sandbox(folder: &Path) -> bool {
    let mut names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.any(|name| name.to_string_lossy().starts_with("respguard-"))
}

#[test]
fn the_command_is_told_where_the_proxy_is_and_how_to_log_in() {
    let server = Server::start(&["requirepass p@ss/word"]);
    let upstream = format!("redis://default:p%40ss%2Fword@{}/3", server.address());
    let script = r#"echo "$REDIS_URL $REDIS_HOST $REDIS_PORT" > variables; redis 'AUTH p@ss/word' 'SET a 1'"#;
    let mut job = job(&["--upstream", &upstream], script);
    assert!(job.wait().success());
    let variables = fs::read_to_string(job.path("variables")).unwrap();
    let port = variables.split_whitespace().last().unwrap();
    assert_eq!(
        variables,
        format!("redis://default:p%40ss%2Fword@127.0.0.1:{port}/3 127.0.0.1 {port}\n")
    );
    assert_eq!(server.connect().pipeline(&["AUTH p@ss/word", "GET a"])[1], "$1¶1¶");
    assert!(port != server.port.to_string() && !job.log().contains("word"));
}

#[test]
fn a_sandbox_replaces_every_server_that_the_settings_name() {
    needs_all_rights();
    let real = Server::start(&[]);
    let config = real.path("sentinel.toml");
    fs::write(&config, format!("[sentinel]\nprimary = 'main'\nsentinels = ['{}']", real.address()))
        .unwrap();
    let upstream = format!("redis://app:secret@{}/2", real.address());
    let flags = ["--sandbox", "--upstream", &upstream, "--config", config.to_str().unwrap()];
    let mut job = job(&flags, "echo $REDIS_URL; redis 'SET a 1'");
    assert!(job.wait().success());
    let url = job.logged("redis://");
    assert!(url.starts_with("redis://127.0.0.1:") && url.ends_with("/2"), "{url}");
    job.logged("+OK");
    assert_eq!(real.info("total_connections_received"), "1");
}

#[test]
fn findings_fail_the_run_from_the_chosen_action_up() {
    for (command, by_default, on_warn) in
        [("GET a", 0, 0), ("SETNX a 1", 0, 1), ("KEYS *", 0, 1), ("FLUSHALL", 1, 1)]
    {
        let script = format!("redis '{command}'");
        let codes = (exit_code(&[], &script), exit_code(&["--fail-on", "warn"], &script));
        assert_eq!(codes, (by_default, on_warn), "{command}");
    }
    assert_eq!(exit_code(&["--observe"], "redis FLUSHALL | grep +OK"), 1);
}

#[test]
fn the_commands_own_failure_keeps_its_exit_code() {
    assert_eq!(exit_code(&[], "redis FLUSHALL; exit 7"), 7);
    assert_eq!(exit_code(&[], "kill -9 $$"), 137);
    assert_eq!(exit_code(&["--report", "nowhere/report.json"], "exit 7"), 7);
    assert_eq!(exit_code(&["--report", "nowhere/report.json"], "redis PING"), 1);
    assert_eq!(exit_code(&["--report", "report.pdf"], "true"), 2);
}

#[test]
fn a_command_that_cannot_start_is_named() {
    let mut command = respguard();
    command.args(["run", "--sandbox", "--", "./missing"]);
    let mut job = Process::spawn(&mut command, tempfile::tempdir().unwrap());
    assert_eq!(job.wait().code(), Some(1));
    job.logged("cannot run ./missing");
}

#[test]
fn the_report_gives_client_shape_and_fix_in_each_format() {
    for (file, start) in
        [("r.txt", ""), ("r.json", "{"), ("r.xml", "<?xml"), ("r.html", "<!doctype html")]
    {
        let script = "redis 'CLIENT SETNAME mailer' 'SETNX lock:41 hush' 'SETNX lock:42 hush'";
        let mut job = job(&["--sandbox", "--report", file], script);
        assert!(job.wait().success());
        let saved = fs::read_to_string(job.path(file)).unwrap();
        assert!(saved.to_lowercase().starts_with(start), "{saved}");
        for report in [saved, job.log()] {
            let parts = ["nx-without-expiry", "mailer", "lock:{", "fix"];
            assert!(parts.iter().all(|part| report.to_lowercase().contains(part)), "{report}");
            assert!(!report.contains("hush") && !report.contains('\x1b'), "{report}");
        }
    }
}

#[test]
fn a_baseline_fails_the_run_only_on_what_is_new() {
    let folder = tempfile::tempdir().unwrap();
    let known = folder.path().join("known.json").display().to_string();
    let old = "redis 'CLIENT SETNAME test_old' 'SETNX lock:1 a' 'KEYS *' FLUSHALL";
    assert_eq!(exit_code(&["--report", &known], old), 1);
    for (script, code, summary) in [
        (
            "redis 'CLIENT SETNAME test_renamed' 'SETNX lock:2 a' 'KEYS *' FLUSHALL",
            0,
            "0 new, 3 known, 0 fixed",
        ),
        ("redis 'KEYS *'; exit 4", 4, "0 new, 1 known, 0 fixed, 2 not checked"),
        ("true", 1, "0 new, 0 known, 0 fixed, 3 not checked"),
        ("redis 'SETNX lock:3 a' 'SETNX mutex:3 a'", 1, "1 new, 1 known, 2 fixed"),
        ("redis 'SETNX lock:4 a' 'SETNX mutex:4 a'", 0, "0 new, 2 known, 0 fixed"),
    ] {
        let mut job = job(
            &["--sandbox", "--fail-on", "warn", "--baseline", &known, "--report", &known],
            script,
        );
        assert_eq!(job.wait().code(), Some(code));
        job.logged(summary);
    }
}

/// Release 0.2.0 wrote this file. Never change it.
#[test]
fn the_baseline_of_an_earlier_release_stays_readable() {
    let known = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/baseline-0.2.json");
    let mut job = job(&["--sandbox", "--baseline", known], "redis FLUSHDB 'SETNX lock:7 a'");
    assert!(job.wait().success());
    job.logged("0 new, 2 known, 0 fixed");
}

#[test]
fn exceptions_are_listed_by_whether_they_matched() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let allow = |rule: &str| format!("[[allow]]\nrule = '{rule}'\nreason = 'spares {rule}'\n");
    fs::write(&config, allow("flush") + &allow("keys")).unwrap();
    let mut job = job(&["--sandbox", "--config", config.path().to_str().unwrap()], "redis FLUSHDB");
    assert!(job.wait().success());
    let log = job.log();
    assert!(log.contains("Exceptions used\n  1  flush, always: spares flush\n\n"), "{log}");
    assert!(log.contains("matched nothing\n  keys, always: spares keys\n\n"), "{log}");
}

#[test]
fn only_a_command_that_used_the_proxy_and_succeeded_is_all_clear() {
    for (script, code, headline, scope) in [
        ("redis PING PING", 0, "All clear", "exit code 0. 2 commands from 2"),
        ("redis PING; exit 3", 3, "The command failed", "exit code 3. 1 command from 2"),
        ("true", 1, "No client connected", "exit code 0. 0 commands from 2"),
    ] {
        for file in ["r.html", "r.xml"] {
            let mut job = job(&["--sandbox", "--report", file], script);
            assert_eq!(job.wait().code(), Some(code));
            let saved = fs::read_to_string(job.path(file)).unwrap();
            assert_eq!(saved.contains("<failure"), file == "r.xml" && code != 0, "{saved}");
            for report in [saved, job.log()] {
                assert!([headline, scope, "bash"].iter().all(|it| report.contains(it)), "{report}");
                assert_eq!(report.contains("All clear"), code == 0, "{report}");
            }
        }
    }
    assert_eq!(exit_code(&["--fail-on", "never"], "true"), 0);
}

#[test]
fn raise_answers_only_new_findings_with_an_error() {
    let (server, folder) = (Server::start(&[]), tempfile::tempdir().unwrap());
    let known = folder.path().join("known.json").display().to_string();
    assert_eq!(exit_code(&["--report", &known], "redis 'SETNX lock:1 a'"), 0);
    let flags = ["--upstream", &server.address(), "--raise", "--baseline", &known];
    let script =
        "redis 'SETNX lock:2 a' 'SETNX mutex:1 a' 'SETNX mutex:2 a' 'KEYS *' PING > replies";
    let mut job = job(&flags, script);
    assert_eq!(job.wait().code(), Some(1));
    job.logged("2 new, 1 known, 0 fixed");
    let replies = fs::read_to_string(job.path("replies")).unwrap();
    let starts = replies.lines().map(|reply| reply.split(": ").next().unwrap());
    let raised = "-ERR respguard[nx-without-expiry]";
    assert_eq!(Vec::from_iter(starts), [":1", raised, raised, "-ERR respguard[keys]", "+PONG"]);
    assert_eq!(server.call("KEYS *"), "*1¶$6¶lock:2¶");
}

#[test]
fn rules_that_need_a_few_seconds_get_them() {
    let mut job =
        job(&["--sandbox", "--fail-on", "warn"], "redis 'INCR logins:'{1..200} > /dev/null");
    assert_eq!(job.wait().code(), Some(1));
    job.logged("counter-without-expiry");
}

#[test]
fn signals_reach_the_command_while_the_proxy_still_serves() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        let script =
            format!("trap 'redis PING; exit 9' {name}; echo started; while :; do sleep 0.05; done");
        let mut job = job(&["--sandbox"], &script);
        job.logged("started");
        assert_eq!(job.stop(signal).code(), Some(9));
        job.logged("+PONG");
    }
}

#[test]
fn nothing_is_left_running_however_the_run_ends() {
    const SCRIPT: &str = r#"sleep 600 &
        exec 3<>"/dev/tcp/$REDIS_HOST/$REDIS_PORT"; printf 'INFO server\r\n' >&3
        echo "started $$ $! $(grep -m1 process_id <&3 | tr -dc 0-9)"
        until [ -e finish ]; do sleep 0.05; done"#;
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let mut job = job(&["--sandbox"], SCRIPT);
        let started = job.logged("started");
        let ids: Vec<_> = started.split(' ').skip(1).collect();
        assert!(
            ids.len() == 3 && ids.iter().all(|id| is_running(id)) && has_sandbox(&job.path(""))
        );
        match signal {
            Some(signal) => job.signal(signal),
            None => fs::write(job.path("finish"), "").unwrap(),
        }
        job.wait();
        eventually("all have ended", || !ids.iter().any(|id| is_running(id)));
        eventually("the sandbox is removed", || !has_sandbox(&job.path("")));
    }
}
