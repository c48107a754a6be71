//! The subcommands that need no server: `check`, `explain`, `rules` and `completions`.

use std::fs;

use assert_cmd::{Command, cargo::cargo_bin_cmd};
use respguard::{config::split_login, guard::rules};
use secrecy::ExposeSecret;

#[test]
fn check_prints_the_effective_policy() {
    let config = r#"
        rules.keys = { action = "BLOCK", timeout = "90s" }
        ttl = [{ prefix = "cache:", ttl = 300, jitter = "20%", db = 2 }]
        allow = [{ rule = "slow", addr = "10.0.0.0/8", reason = "the nightly job" }]
        rule = [{ id = "slow", action = "warn", command = "scan", rate = "10/s", message = "x" }]
        http = { listen = "0.0.0.0:9380" }
    "#;
    assert_says(
        &output(respguard("check -c /dev/stdin").write_stdin(config)),
        &[
            "listen 127.0.0.1:6380",
            "http 0.0.0.0:9380, health checks only",
            "keys block timeout 1m 30s,",
            "flush block",
            "slow warn command SCAN, more than 10 in 1s for each address",
            r#""cache:" 5m to 6m in db 2"#,
            "slow addr 10.0.0.0/8: the nightly job",
        ],
    );
}

#[test]
fn check_and_explain_show_endpoints_services_and_ended_exceptions() {
    let config = "[[endpoint]]\nname = 'cache'\nlisten = 1\nupstream = 2\n\
        [[service]]\nname = 'checkout'\nuser = 'shop'\nmode = 'observe'\n\
        [[allow]]\nrule = 'flush'\nservice = 'chekout'\nuntil = 2020-01-01T00:00:00Z\nreason = 'x'\n\
        [undo]\npath = 'undo'\nkeys = 'session:*'\n";
    let run = |line: &str| output(respguard(line).write_stdin(config));
    let shown = [
        "Endpoint cache listen 127.0.0.1:1",
        "checkout user shop, mode observe",
        "until 2020-01-01T00:00:00Z: x (it has ended)",
        "keys session:*",
        "No [[service]] is called chekout",
    ];
    assert_says(&run("check -c /dev/stdin"), &shown);
    let explained = ["only observes", "endpoint cache", "service checkout, in observe mode"];
    assert_says(&run("explain -c /dev/stdin --user shop FLUSHALL"), &explained);
}

#[test]
fn a_flag_overrides_its_variable_which_overrides_the_file() {
    let config = "listen = 1\nupstream = 1\nworkers = 7\nmode = 'observe'\nhttp.listen = 1";
    let mut check = respguard("check --listen 3 --reuse-port");
    check.write_stdin(config).envs([
        ("RESPGUARD_CONFIG", "/dev/stdin"),
        ("RESPGUARD_LISTEN", "2"),
        ("RESPGUARD_UPSTREAM", "2"),
        ("RESPGUARD_OBSERVE", "false"),
        ("RESPGUARD_PROTECTED_MODE", "no"),
        ("RESPGUARD_HTTP_TOKEN", "word"),
    ]);
    assert_says(
        &output(&mut check),
        &[
            "listen 127.0.0.1:3 upstream 127.0.0.1:2",
            "mode enforce workers 7",
            "protected_mode off",
            "reuse_port on",
            "http 127.0.0.1:1, with a token",
        ],
    );
}

#[test]
fn bad_usage_and_bad_configuration_exit_with_2() {
    for (arguments, cause) in [
        ("check --config absent.toml", "cannot read absent.toml"),
        ("check --config Cargo.toml", "unknown field `package`"),
        ("check --workers 0", "from 1 to 1024"),
        ("check --upstream redis://:hunter2@host", "must not hold a user or a password"),
        ("rules flsh", "did you mean `flush`?"),
        ("explain", "<COMMAND>"),
    ] {
        let failure = respguard(arguments).assert().code(2).stdout("");
        let stderr = String::from_utf8_lossy(&failure.get_output().stderr);
        assert!(stderr.contains(cause) && !stderr.contains("hunter2"), "{arguments}: {stderr}");
    }
}

#[test]
fn help_does_not_show_the_upstream_variable() {
    let help = output(respguard("--help").env("RESPGUARD_UPSTREAM", "redis://:hunter2@host"));
    assert!(help.contains("RESPGUARD_UPSTREAM") && !help.contains("hunter2"));
}

#[test]
fn a_urls_login_is_split_off_and_decoded() {
    for (url, server, user, password, db) in [
        ("rediss://app:p%40ss@host:1/3", "rediss://host:1", Some("app"), Some("p@ss"), Some(3)),
        ("redis://:a/b@c@host", "redis://host", None, Some("a/b@c"), None),
        ("unix:///run/r.sock?db=2&password=x", "unix:///run/r.sock", None, Some("x"), Some(2)),
        ("host:1", "host:1", None, None, None),
    ] {
        let (rest, login) = split_login(url);
        let found = login.password.as_ref().map(ExposeSecret::expose_secret);
        assert_eq!((&*rest, login.user.as_deref(), found, login.db), (server, user, password, db));
    }
}

#[test]
fn explain_gives_the_verdict_and_its_reasons() {
    let cache = "ttl = [{ prefix = 'cache:', ttl = '5m' }]";
    let warning = format!("{cache}\nrules.missing-ttl.action = 'warn'");
    let cases: &[(&str, &str, &[&str])] = &[
        ("", "GET k", &["verdict forwarded unchanged Rules"]),
        ("", "-- SET k v NX", &["with a warning", "nx-without-expiry: warn why", "harm", "fix"]),
        ("", "flushall", &["verdict refused", "-NOPERM respguard[flush]: FLUSHALL would"]),
        ("", "--in-multi FLUSHALL", &["aborts the transaction"]),
        ("", "--observe FLUSHALL", &["only observes", "flush: block"]),
        ("", "KEYS user:*", &["verdict rewritten sent SCAN 0 MATCH user:* COUNT"]),
        ("", "--in-multi KEYS *", &["with a warning"]),
        ("", "--in-multi --db-size 60000 KEYS *", &["verdict refused"]),
        ("", "GETT k", &["asks the server about this command"]),
        ("rules.blocking-del.action = 'rewrite'", "DEL a b", &["sent UNLINK a b"]),
        (cache, "SET cache:a -1", &["sent SET cache:a -1 PX 300000"]),
        (cache, "MSET a 1 cache:b 2", &["followed by a TTL ttl cache:b gets 5m"]),
        (&warning, "INCR cache:a", &["asks `PTTL cache:a`"]),
    ];
    for (config, arguments, phrases) in cases {
        assert_says(&explain(config, arguments), phrases);
    }
}

#[test]
fn explain_shows_an_exception_only_where_it_made_the_difference() {
    let config = r#"
        [[allow]]
        rule = "flush"
        db = 3
        user = "cache"
        client = "web-*"
        addr = "10.0.0.0/8"
        reason = "only pages live there"
    "#;
    let sender = "--user cache --client web-1 --addr 10.1.2.3";
    let explain = |rest| explain(config, &format!("{sender} {rest}"));
    assert_says(&explain("--db 3 FLUSHDB"), &["forwarded unchanged", "only pages live there"]);
    assert_says(&explain("--db 3 EVAL redis.call('flushdb') 0"), &["only pages live there"]);
    assert_says(&explain("--db 4 FLUSHDB"), &["verdict refused"]);
    assert!(!explain("--db 3 GET k").contains("exception"));
}

#[test]
fn explain_names_an_exception_that_has_ended() {
    let config =
        "[[allow]]\nrule = 'flush'\ndb = 3\nuntil = 2020-01-01T00:00:00Z\nreason = 'a move'";
    assert_says(&explain(config, "--db 3 FLUSHDB"), &["verdict refused", "has ended", "a move"]);
    for other in ["--db 4 FLUSHDB", "--db 3 GET k"] {
        assert!(!explain(config, other).contains("has ended"), "{other}");
    }
}

#[test]
fn explain_marks_the_line_of_a_script() {
    let line = r#"EVAL "local n = 0\n  while true do\n n = n + 1 end" 0"#;
    let text = output(respguard("explain").arg(line));
    assert!(text.contains("2 |   while true do\n    |   ^^^^^^^^^^^^^\n"), "{text}");
}

#[test]
fn the_manuals_read_only_endpoint_refuses_writes_and_scripts_that_write() {
    let mut examples = include_str!("../../docs/configuration.md").split("```");
    let config = examples.find(|text| text.contains(r#"id = "read-only""#)).unwrap();
    for (command, refused) in [
        ("SET k v", true),
        ("JSON.SET k $ 1", true),
        ("EVAL redis.call('del',KEYS[1]) 1 k", true),
        ("EVAL redis.call('get',KEYS[1]) 1 k", false),
        ("GET k", false),
        ("PING", false),
    ] {
        let text = explain(config.trim_start_matches("toml"), command);
        assert_eq!(text.contains("-NOPERM respguard[read-only]"), refused, "{text}");
    }
}

#[test]
fn the_shipped_configurations_do_what_they_say() {
    for (file, command, phrase) in [
        ("respguard", "SET session:1 v", "PX 86400000"),
        (
            "respguard",
            "INCR ratelimit:1",
            "gets 1h by the policy for \"ratelimit:\", after a second",
        ),
        ("respguard", "SET feature:x on", "forwarded unchanged"),
        ("respguard", "SET cache:pinned:1 v", "verdict forwarded unchanged"),
        ("staging", "KEYS *", "respguard[keys]"),
        ("staging", "SETNX lock:1 v", "respguard[nx-without-expiry]"),
        ("staging", "SET cache:1 v", "respguard[missing-ttl]"),
        ("staging", "SET loose v", "key-without-namespace: warn"),
        ("production", "FLUSHDB", "respguard[flush]"),
        ("production", "KEYS *", "verdict rewritten"),
        ("production", "SET cache:1 v", "forwarded unchanged, with a warning"),
    ] {
        let arguments = format!("explain --config config/{file}.toml -- {command}");
        assert_says(&output(&mut respguard(&arguments)), &[phrase]);
    }
}

#[test]
fn rules_lists_and_explains_every_rule() {
    let list = output(&mut respguard("rules"));
    for rule in rules::ALL {
        assert_says(&list, &[&format!("{} {} {}", rule.id, rule.default, rule.summary)]);
        assert_says(&output(respguard("rules").arg(rule.id)), &[rule.harm, rule.fix]);
    }
}

#[test]
fn the_rule_reference_is_current() {
    let generated = output(&mut respguard("rules --markdown"));
    let committed = fs::read_to_string("docs/rules.md").unwrap();
    assert!(generated == committed, "docs/rules.md is stale: run `make docs`");
}

#[test]
fn completions_know_the_subcommands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_says(&output(respguard("completions").arg(shell)), &["explain", "in-multi"]);
    }
}

fn respguard(arguments: &str) -> Command {
    let mut command = cargo_bin_cmd!("respguard");
    command.env_clear().args(arguments.split(' '));
    command
}

fn explain(config: &str, arguments: &str) -> String {
    output(respguard(&format!("explain -c /dev/stdin {arguments}")).write_stdin(config))
}

fn output(command: &mut Command) -> String {
    String::from_utf8(command.assert().success().get_output().stdout.clone()).unwrap()
}

/// Ignores how the text is padded and wrapped.
#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(flowing.contains(phrase), "`{phrase}` is not in:\n{text}");
    }
}
