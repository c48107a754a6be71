//! The configuration file: what it means, what its mistakes say, and when it reloads.

mod teams;

use std::{fs, path::Path, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use respguard::{
    command::{Access, COMMANDS},
    config::{Config, Source, Topology, Watcher, units::show_value},
    guard::{Action, Mode, rules},
};
use secrecy::ExposeSecret;
use tempfile::TempDir;

use crate::support;

const MANUAL: &str = include_str!("../../docs/configuration.md");
const EXAMPLE: &str = include_str!("../../config/respguard.toml");

#[test]
fn every_section_reaches_its_setting() {
    let server = load(
        r#"
        listen = "unix://guard.sock"
        upstream = "rediss://Redis.Example.com"
        workers = 3
        protected_mode = false
        proxy_protocol = true
        reuse_port = true
        audit = { path = "log/audit.jsonl", keys = "shape", required = true, max_size = "1m", keep = 2 }
        http = { listen = "0.0.0.0:9380", token = "word" }
        limits = { clients = 7, request = "1.5kb", arguments = 9, drain_timeout = "1min 1s" }
        tls = { cert = "a.crt", key = "/keys/a.key", upstream_ca = "ca.crt" }
        sentinel = { primary = "main", sentinels = ["a", "[::1]:5"], password = "pw" }
        "#,
    )
    .server;
    let endpoint = server.endpoints[0].clone();
    assert_eq!(endpoint.listen.to_string(), "unix:///etc/guard/guard.sock");
    assert_eq!(endpoint.upstream.address.to_string(), "redis.example.com:6379");
    assert!(endpoint.upstream.tls && endpoint.proxy_protocol && server.reuse_port);
    assert_eq!((server.workers, endpoint.protected_mode), (3, false));
    let audit = server.audit.unwrap();
    assert_eq!(audit.path, Path::new("/etc/guard/log/audit.jsonl"));
    assert_eq!((audit.key_shapes, audit.required), (true, true));
    assert_eq!((audit.max_size, audit.keep), (1_000_000, 2));
    assert_eq!(server.http.unwrap().token.unwrap().expose_secret(), "word");
    let (limits, request) = (server.limits, server.limits.session.request);
    assert_eq!((limits.clients, request.bytes, request.args), (7, 1536, 9));
    assert_eq!(limits.drain_timeout, Duration::from_secs(61));
    let identity = endpoint.tls.identity.unwrap();
    assert_eq!([identity.cert, identity.key], ["/etc/guard/a.crt", "/keys/a.key"].map(Path::new));
    let Topology::Sentinel(sentinel) = endpoint.topology else { panic!("no Sentinel") };
    let addresses: Vec<_> = sentinel.sentinels.iter().map(|s| s.address.to_string()).collect();
    assert_eq!(addresses, ["a:26379", "[::1]:5"]);
    assert_eq!(&*sentinel.login.unwrap().user, b"default");
}

#[test]
fn every_setting_of_every_rule_can_be_written_as_it_is_shown() {
    for (index, rule) in rules::ALL.iter().enumerate() {
        load(rule.example_config);
        let mut text = format!("[rules.{}]\naction = 'off'\n", rule.id);
        for setting in rule.settings {
            text += &format!("{} = '{}'\n", setting.name, show_value(setting.default));
        }
        let config = load(&text);
        let active = &config.policy.rules()[index];
        let defaults: Vec<_> = rule.settings.iter().map(|s| (s.name, s.default)).collect();
        assert_eq!((active.action, &active.settings.0), (Action::Off, &defaults), "{text}");
    }
}

#[test]
fn the_manuals_examples_load_and_its_limits_are_the_defaults() {
    let pages = [
        MANUAL,
        include_str!("../../docs/alerts.md"),
        include_str!("../../docs/audit.md"),
        include_str!("../../docs/ci.md"),
        include_str!("../../docs/fleet.md"),
        include_str!("../../docs/limits.md"),
        include_str!("../../docs/monitoring.md"),
        include_str!("../../docs/topologies.md"),
    ];
    let examples: Vec<_> = pages.iter().flat_map(|page| page.split("```toml\n").skip(1)).collect();
    assert!(examples.len() >= 10);
    for example in examples.iter().filter_map(|rest| rest.split("```").next()) {
        assert_eq!(load(example).server.limits, load("").server.limits, "{example}");
    }
    let uncommented = EXAMPLE.lines().map(|line| match line.strip_prefix("# ") {
        Some(rest) if rest.starts_with('[') || rest.contains(" = ") => rest,
        _ => line,
    });
    let config = load(&uncommented.collect::<Vec<_>>().join("\n"));
    assert_eq!(
        (config.policy.rules().len() - rules::ALL.len(), config.server.http.is_some()),
        (1, true)
    );
}

#[test]
fn the_manuals_acl_line_forbids_what_the_default_rules_block() {
    support::needs_all_rights();
    let server = support::Server::start(&[]);
    let line = MANUAL.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    let mut admin = server.connect();
    if !server.is_at_least(7, 0) {
        return assert!(
            admin.call(line).starts_with("-ERR"),
            "the manual says that 6.2 rejects it"
        );
    }
    assert_eq!(admin.call(line), "+OK¶");
    admin.call("ACL SETUSER app -trimslots");
    let mut ask = |command: &str| admin.call(&format!("ACL DRYRUN app {command}"));
    for command in ["SET k v", "KEYS *", "INFO", "CONFIG GET save", "CLIENT LIST", "CLUSTER SLOTS"]
    {
        assert_eq!(ask(command), "+OK¶", "{command}");
    }
    let admin_commands = COMMANDS.iter().filter(|spec| spec.access == Access::Admin);
    let flushes = ["FLUSHALL", "FLUSHDB", "SWAPDB", "CLUSTER FLUSHSLOT"];
    for name in admin_commands.map(|spec| spec.name).chain(flushes) {
        // The server checks the number of arguments first, so try each.
        let answers: Vec<_> = (0..6).map(|n| ask(&format!("{name}{}", " 0".repeat(n)))).collect();
        assert!(answers.iter().all(|answer| answer != "+OK¶"), "{name}");
        let settles = |answer: &String| answer.contains("no permi") || answer.contains("not found");
        assert!(answers.iter().any(settles), "{name}: {answers:?}");
    }
}

#[test]
fn times_are_read_as_people_write_them() {
    for (fields, seconds, jitter) in [
        ("ttl = 300", 300, 0),
        ("ttl = '300'", 300, 0),
        ("ttl = '5 min', jitter = '20 %'", 300, 60),
        ("ttl = '5 Minutes', jitter = '30S'", 300, 30),
        ("ttl = '1.5h', jitter = 0", 5400, 0),
        ("ttl = 86_400, jitter = 'none'", 86_400, 0),
    ] {
        let config = load(&format!("ttl = [{{ prefix = 'cache:', {fields} }}]"));
        let policy = &config.policy.ttls.all()[0];
        assert_eq!((policy.ttl.unwrap().as_secs(), policy.jitter.as_secs()), (seconds, jitter));
    }
}

#[test]
fn addresses_are_read_as_people_write_them() {
    for (written, read) in [
        ("7000", "127.0.0.1:7000"),
        ("'localhost:6379'", "localhost:6379"),
        ("' REDIS://my_redis:7000/0 '", "my_redis:7000"),
        ("'redis://10.0.0.1/'", "10.0.0.1:6379"),
        ("'[::1]'", "[::1]:6379"),
        ("'/run/redis@main.sock'", "unix:///run/redis@main.sock"),
        ("'unix:/run/redis.sock'", "unix:///run/redis.sock"),
    ] {
        assert_eq!(
            load(&format!("upstream = {written}")).server.endpoints[0].upstream.address.to_string(),
            read
        );
    }
    for host in ["10.1", "010.0.0.1", "0x7f000001", "a b", "[10.0.0.1]"] {
        assert!(mistake(&format!("upstream = '{host}:1'")).contains("expected a host name"));
    }
    assert_eq!(load("listen = 0").server.endpoints[0].listen.to_string(), "127.0.0.1:0");
}

#[test]
fn a_file_from_windows_means_the_same() {
    let saved = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n").replace("rewrite", "Rewrite"));
    let (saved, plain) = (load(&saved), load(EXAMPLE));
    assert_eq!((saved.server, saved.policy.hash), (plain.server, plain.policy.hash));
    assert!(mistake("\u{feff}\r\n\r\nmod = 1\r\n").contains("respguard.toml:3:1"));
}

#[test]
fn a_mistake_shows_its_line_and_the_nearest_word() {
    assert_eq!(
        mistake("[rules.keys]\n\naction = \"blok\"\n"),
        r#"error: unknown action `blok`
 --> /etc/guard/respguard.toml:3:10
  |
3 | action = "blok"
  |          ^^^^^^
  |
  = help: did you mean `block`?"#
    );
}

#[test]
fn every_mistake_names_its_cause() {
    let ttl = |fields: &str| format!("ttl = [{{ {fields} }}]");
    let allow = |fields: &str| format!("allow = [{{ rule = 'flush', reason = 'x', {fields} }}]");
    let rule = |fields: &str| format!("rule = [{{ action = 'warn', message = 'x', {fields} }}]");
    let ours = |fields: &str| format!("rule = [{{ id = 'ours', message = 'x', {fields} }}]");
    let capped = |most: u32| format!("{{ name = 'a', user = 'u{most}', max_clients = {most} }}");
    let cases: &[(&str, &str)] = &[
        ("lisen = 1", "did you mean `listen`?"),
        ("Mode = 'observe'", "did you mean `mode`?"),
        ("mode = observe", "not valid TOML"),
        ("mode\u{a0}= 'observe'", "U+00A0"),
        ("mode = “observe”", "U+201C"),
        ("workers = 0", "from 1 to 1024"),
        ("workers = [1]", "takes text or a number"),
        ("listen = ':6380'", "0.0.0.0 is every interface"),
        ("listen = '0.0.0.0:6379'", "the proxy itself"),
        ("upstream = '::1:6379'", "in brackets"),
        ("upstream = 'host:70000'", "a port from 0 to 65535"),
        ("upstream = '10.0.1:6379'", "a host name or an IP address"),
        ("upstream = 'http://host'", "redis://, rediss:// or unix://"),
        ("upstream = 'redis://host/3'", "must not name a database"),
        ("[rules.flsh]", "did you mean `flush`?"),
        ("[rules]\nkeys = 'block'", "under [rules.keys]"),
        ("[rules.flush]\naction = 'rewrite'", "this rule cannot rewrite"),
        ("[rules.keys]\ntimeout = 30", "needs a unit"),
        ("[rules.keys]\nmax_result = '1 elephant'", "expected a size"),
        ("[rules.keys]\nshare = 'off'", "above the first [table]"),
        ("[ttl]\nprefix = 'a:'", "double brackets"),
        (&ttl("prefx = 'a:', ttl = 1"), "did you mean `prefix`?"),
        (&ttl("prefix = 'a:'"), "`ttl` is missing"),
        (&ttl("prefix = 'a:', ttl = 0"), "above zero"),
        (&ttl("prefix = 'a:', ttl = '10us'"), "from 1ms"),
        (&ttl("prefix = 'a:', ttl = 9223372036854775807"), "to 100years"),
        (&ttl("prefix = 'a:', ttl = '1M'"), "minutes or months"),
        (&ttl("prefix = 'a:', ttl = 1, jitter = 20"), "jitter needs a unit"),
        (&ttl("prefix = 'a:', ttl = 'none', jitter = '1s'"), "nothing to add to"),
        (&ttl("prefix = 'a:*', ttl = 1"), "plain text"),
        (&ttl("prefix = '', ttl = 1"), "every key expire"),
        (&ttl("prefix = 'bull:', ttl = 1"), "BullMQ"),
        (&ttl("prefix = 'a:', ttl = 1 }, { prefix = 'a:', ttl = 2"), "the same prefix"),
        ("[[allow]]\nrule = 'flush'", "`reason` is missing"),
        ("[[allow]]\nrule = 'flsuh'", "did you mean `flush`?"),
        (&allow("command = 'FLUSHBD'"), "did you mean `FLUSHDB`?"),
        (&allow("command = 'CONFIG STE'"), "did you mean `CONFIG SET`?"),
        (&allow("command = '@writes'"), "did you mean `@write`?"),
        (&allow("command = 'DEL, UNLINK'"), "as a list"),
        (&allow("db = []"), "an empty list"),
        (&allow("addr = '10.0.0.0/33'"), "an IP address or a network"),
        (&allow("script = 'abc'"), "40 hex digits"),
        (&rule("id = 'mine'"), "no condition"),
        (&rule("id = 'mine', comand = 'GET'"), "did you mean `command`?"),
        (&rule("id = 'flush', db = 1"), "a built-in rule"),
        (&rule("id = 'my rule', db = 1"), "letters, digits"),
        (&rule("id = 'mine', rate = 10"), "expected a rate"),
        (&rule("id = 'mine', per = 'user'"), "`rate` is missing"),
        (&rule("id = 'mine', rate = '5mb/s'"), "only a delay can limit bytes"),
        (&rule("id = 'mine', db = 1, chance = '5%'"), "`chance` goes only with a drill"),
        (&ours("action = 'delay', db = 1"), "a delay needs `rate` or `delay`"),
        (&ours("action = 'delay', rate = '0mb/s'"), "expected a size from 1b"),
        (&ours("action = 'delay', rate = '1/s', delay = '1s'"), "a drill takes no rate"),
        (&ours("action = 'delay', delay = 200"), "needs a unit"),
        (&ours("action = 'miss', chance = 0.5"), "expected a percentage"),
        (&ours("action = 'miss', chance = '101%'"), "expected a percentage"),
        (&ours("action = 'miss', error = 'OOM'"), "`error` goes only with"),
        (&ours("action = 'fail'"), "write error = "),
        (&ours("action = 'fail', error = 'READ_ONLY'"), "did you mean `READONLY`?"),
        (&format!("service = [{}, {}]", capped(1), capped(2)), "another max_clients"),
        (&format!("service = [{}]", capped(0)), "from 1 to"),
        ("[audit]\nlevel = 'all'", "`path` is missing"),
        ("[limits]\nrequest = '4gb'", "to 4095mb"),
        ("[tls]\ncert = 'a'", "`key` is missing"),
        ("[tls]\nclient_ca = 'a'", "needs `cert` and `key`"),
        ("[tls]\nupstream_ca = 'a'", "the upstream is not TLS"),
        ("[cluster]\nports = '7999-7100'", "a range of ports"),
        ("[cluster]\n[sentinel]\nprimary = 'a'\nsentinels = 'b'", "exclude each other"),
    ];
    for (text, cause) in cases {
        let diagnostic = mistake(text);
        assert!(diagnostic.contains(cause), "{text}\n{diagnostic}");
    }
}

#[test]
fn a_risky_prefix_is_accepted_when_forced_or_exempt() {
    let config =
        load("ttl = [{prefix = '', ttl = 1, force = true}, {prefix = 'bull:', ttl = 'none'}]");
    assert!(config.policy.ttls.covering(Some(0), b"anything").is_some());
    assert!(config.policy.ttls.covering(Some(0), b"bull:mail").is_none());
}

#[test]
fn no_diagnostic_shows_a_secret() {
    for text in [
        "upstream = 'redis://:hunter2@host'",
        "upstream = 'redis://hunter2@host'",
        "upstream = 'hunter2@host:6379'",
        "upstream = 'app:hunter2@host'",
        "upstream = 'redis://app:a/b#c@hunter2@host'",
        "upstream = 'redis://host?password=hunter2'",
        "upstream = 'host:6379,password=hunter2'",
        "upstream = redis://:hunter2@host",
        "upstream = \"redis://:hunter2",
        "upstream = 'redis://:hunter2-password@host'",
        "upstream = 'redis://host:1:hunter2'",
        "password = 'hunter2'",
        "requirepass hunter2",
        "[cluster]\npasword = 'hunter2'",
        "[cluster]\nlogin = 'hunter2'",
        "[cluster]\npassword = 'hunter2'\npassword = 'hunter2'",
        "[cluster]\npassword = 'hunter2'\nports = 1\nuser = 'x'",
        "[cluster]\npassword = ['hunter2']",
        "[cluster]\npassword = \"\"\"\nhunter2\\q\n\"\"\"",
        "[http]\ntoken = hunter2",
        "[http]\ntoken = 'hunter2'",
        "[http]\ntokne = 'hunter2'\nlisten = 1",
        "http = { token = 'hunter2', listen = 'nowhere' }",
        "[sentinel]\nprimary = 'a'\nsentinels = [\n'redis://:hunter2@a',\n]",
    ] {
        let diagnostic = mistake(text);
        assert!(!diagnostic.contains("hunter2"), "{diagnostic}");
    }
    let config = load("cluster.password = 'hunter2'\nhttp = { listen = 1, token = 'hunter2' }");
    assert!(!format!("{config:?}").contains("hunter2"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_loads_or_gets_a_diagnostic(
        at in 0..EXAMPLE.len(),
        lost in 0..40usize,
        noise in "[\"'=\\[\\]\r\n:@#é€ a0]{0,4}",
    ) {
        let text = [&EXAMPLE[..at], &noise, EXAMPLE.get(at + lost..).unwrap_or("")].concat();
        match source().parse(&text) {
            Ok(config) => prop_assert_eq!(config.policy.rules().len(), rules::ALL.len()),
            Err(error) => prop_assert!(error.to_string().starts_with("error: ")),
        }
    }
}

#[test]
fn settings_that_need_a_restart_are_named() {
    let changed = |text| load("").server.changed_settings(&load(text).server);
    assert_eq!(
        changed("listen = 1\nlimits.clients = 1\n[cluster]"),
        ["listen", "[cluster]", "[limits]"]
    );
    assert!(changed("mode = 'observe'\nrules.keys.action = 'off'").is_empty());
}

#[test]
fn a_change_is_loaded_once_after_two_polls_agree() {
    let mut file = Watched::new("mode = 'enforce'\n");
    assert_eq!(file.polls(2), "..");
    file.write("mode = 'obs");
    assert_eq!(file.polls(1), ".");
    file.write("mode = 'observe'\n");
    assert_eq!(file.polls(4), ".O..");
}

#[test]
fn a_bad_empty_or_missing_file_is_reported_once() {
    let mut file = Watched::new("mode = 'enforce'\n");
    file.write("mode = 'obsrve'\n");
    assert_eq!(file.polls(4), ".!..");
    file.write("");
    assert_eq!(file.polls(8), ".....!..");
    assert!(file.watcher.poll(true).unwrap().is_err());
    fs::remove_file(file.folder.path().join("respguard.toml")).unwrap();
    assert_eq!(file.polls(4), ".!..");
    file.write("mode = 'enforce'\n");
    assert_eq!(file.polls(3), ".E.");
}

#[test]
fn a_truncated_file_that_is_still_valid_is_distrusted() {
    let mut file = Watched::new("share = 'off'\nmode = 'observe'\nworkers = 12\n");
    file.write("share = 'off'\nmode = 'observe'\nworkers = 1");
    assert_eq!(file.polls(8), ".....!..");
    assert_eq!(file.watcher.poll(true).unwrap().unwrap().server.workers, 1);
    file.write("share = 'off'\n");
    assert_eq!(file.polls(7), ".....E.");
}

#[test]
fn a_swapped_symlink_is_a_change() {
    let mut file = Watched::new("mode = 'enforce'\n");
    let path = |name| file.folder.path().join(name);
    fs::write(path("v2.toml"), "mode = 'observe'\n").unwrap();
    std::os::unix::fs::symlink("v2.toml", path("next")).unwrap();
    fs::rename(path("next"), path("respguard.toml")).unwrap();
    assert_eq!(file.polls(3), ".O.");
}

fn source() -> Source {
    Source { file: Some("/etc/guard/respguard.toml".into()), ..Source::default() }
}

fn load(text: &str) -> Config {
    source().parse(text).unwrap_or_else(|error| panic!("{error}"))
}

fn mistake(text: &str) -> String {
    source().parse(text).err().unwrap_or_else(|| panic!("this was accepted: {text}")).to_string()
}

struct Watched {
    folder: TempDir,
    watcher: Watcher,
}

impl Watched {
    fn new(text: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("respguard.toml");
        fs::write(&file, text).unwrap();
        Self { folder, watcher: Watcher::new(Source { file: Some(file), ..Source::default() }) }
    }

    fn write(&self, text: &str) {
        fs::write(self.folder.path().join("respguard.toml"), text).unwrap();
    }

    /// A character a poll: `.` for nothing, `!` for an error, and else the initial of the new mode.
    fn polls(&mut self, count: usize) -> String {
        let poll = |_| match self.watcher.poll(false) {
            None => '.',
            Some(Err(_)) => '!',
            Some(Ok(config)) if config.policy.mode == Mode::Observe => 'O',
            Some(Ok(_)) => 'E',
        };
        (0..count).map(poll).collect()
    }
}
