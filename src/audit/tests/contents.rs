//! What a record may hold, and how long a line may be.

use super::*;
use crate::guard::{Glob, Matcher};

#[test]
fn server_changes_show_their_arguments_and_never_a_secret() {
    const OK: Option<&str> = Some("+OK\r\n");
    const REJECTED: Option<&str> = Some("-ERR no\r\n");
    let cases = [
        ("CONFIG SET maxmemory 1gb RequirePass pw", OK, "maxmemory 1gb RequirePass ?"),
        ("CONFIG SET module.token pw", OK, "module.token ?"),
        ("CONFIG SET pw pw", REJECTED, "? ?"),
        ("CONFIG SET maxmemory pw", REJECTED, "maxmemory ?"),
        ("CONFIG SET dir /etc", Some("-NOPERM\r\n"), "dir /etc"),
        ("CONFIG SET tls-key-file-pass pw", None, "tls-key-file-pass ?"),
        (
            "ACL SETUSER app on >pw #ab <pw !ab ~app:* %R~x &news +@read -del",
            None,
            "app on >? #? <? !? ~app:* %R~x &news +@read -del",
        ),
        ("ACL SETUSER >pw pw +pw %pw~pw", REJECTED, "? ? ? ?"),
        ("ACL SETUSER app (+get ~a) (>pw", None, "app (+get ~a) (>?"),
        ("ACL DELUSER app", OK, "app"),
        ("REPLICAOF db.internal 6379", OK, "db.internal 6379"),
        ("CLIENT KILL USER app pw", None, "USER app ?"),
        ("MODULE LOAD /m.so pw", OK, "/m.so ?"),
        ("DEBUG pw", OK, ""),
        ("AUTH app pw", OK, ""),
    ];
    let (_folder, config) = scratch();
    write_log(&config, |producer, client| {
        for (line, reply, _) in cases {
            send(producer, client, &line.split(' ').collect::<Vec<_>>(), reply);
        }
    });
    let args = |record: Value| {
        serde_json::from_value::<Vec<String>>(record["args"].clone()).unwrap_or_default().join(" ")
    };
    assert_eq!(
        commands(&config.path).into_iter().map(args).collect::<Vec<_>>(),
        cases.map(|case| case.2)
    );
}

#[test]
fn an_argument_that_lacks_the_form_of_its_position_is_hidden() {
    const BLOCKED: Option<&str> = Some("-NOPERM\r\n");
    let cases = [
        ("ACL|SETUSER|u|~app:* +@read >pw|&* >pw|+get >pw|~a,>pw|~a#b", "u ? ? ? ? ~a#b"),
        ("ACL|SETUSER|app on >pw ~*|~*,#5e884898da28047151d0", "? ?"),
        ("ACL|DELUSER|app pw|u:pw@host|app:read|ann@example.com", "? ? app:read ann@example.com"),
        ("CONFIG|SET|maxmemory|1gb requirepass 1234|masteruser|u pw", "maxmemory ? masteruser ?"),
        ("CONFIG|SET|maxmemory-policy noeviction requirepass pw|x", "? ?"),
        ("CONFIG|SET|save|900 1|bind|* -::1|dir|/data", "save 900 1 bind * -::1 dir /data"),
        ("REPLICAOF|redis://u:pw@host|1", "? 1"),
        ("REPLICAOF|host|6379|1234", "host 6379 ?"),
        ("REPLICAOF|pw", "?"),
        ("FAILOVER|TO|u:pw@host|6379|TIMEOUT|50|1234", "TO ? 6379 TIMEOUT 50 ?"),
        (
            "CLIENT|KILL|USER|app pw|ADDR|pw|LADDR|[::1]:6379|ID|7",
            "USER ? ADDR ? LADDR [::1]:6379 ID 7",
        ),
        ("CLUSTER|FORGET|pw", "?"),
        ("SHUTDOWN|NOSAVE|1234", "NOSAVE ?"),
        ("MODULE|LOAD|/m.so password pw", "?"),
    ];
    for reply in [BLOCKED, Some("+OK\r\n"), None] {
        for (line, expected) in cases {
            assert_eq!(recorded_args(line, reply), expected, "{line} {reply:?}");
        }
    }
    assert_eq!(
        recorded_args("CONFIG|SET|maxmemory|pw|maxmemory|1GB|appendonly|no", BLOCKED),
        "maxmemory ? maxmemory 1GB appendonly no"
    );
}

fn recorded_args(line: &str, reply: Option<&str>) -> String {
    let mut command = CommandBuf::new(&line.split('|').collect::<Vec<_>>());
    arguments::allowed(&exchange(command.command(), &Client::new(1, None), reply), false).join(" ")
}

#[test]
fn no_line_is_too_long_and_no_key_is_lost() {
    let mut random = fastrand::Rng::with_seed(17);
    let pieces: [&[u8]; 5] = [b"k", b"\x01", b"\xff", "é".as_bytes(), "\u{e0001}".as_bytes()];
    let hostile = || Some("\u{e0001}".repeat(500).into());
    for round in 0..12 {
        let mut key = |length: usize| pieces[random.usize(..5)].repeat(random.usize(..length));
        let mut words = vec![b"DEL".to_vec()];
        words.extend((0..60).map(|index| key([10, 600, 12_000][index % 3].min(10 << round))));
        let (_folder, config) = scratch();
        let client = Client {
            name: hostile(),
            library: hostile(),
            user: hostile(),
            service: hostile(),
            endpoint: hostile(),
            ..Client::new(1, None)
        };
        write_log(&config, |producer, _| send(producer, &client, &words, Some(":60\r\n")));

        assert!(
            fs::read(&config.path)
                .unwrap()
                .split_inclusive(|&byte| byte == b'\n')
                .all(|line| line.len() <= MAX_LINE)
        );
        let (mut keys, mut is_split) = (Vec::<Vec<u8>>::new(), false);
        for record in records(&config.path) {
            for key in record["keys"].as_array().into_iter().flatten() {
                let start = std::mem::take(&mut is_split).then(|| keys.pop().unwrap());
                keys.push([start.unwrap_or_default(), key_bytes(key)].concat());
            }
            is_split = record["split"] == true;
        }
        assert!(keys == words[1..], "round {round}");
        assert_eq!(commands(&config.path).len(), 1);
    }
}

#[test]
fn a_report_finds_a_key_that_is_longer_than_a_line() {
    let (_folder, config) = scratch();
    let key = format!("start{}end", "é".repeat(20_000));
    write_log(&config, |producer, client| {
        send(producer, client, &["DEL", "a", &key, "b"], Some(":3\r\n"))
    });
    let matcher = Matcher { keys: vec![Glob::new("start*end")], ..Matcher::default() };
    let filter = Filter { matcher, ..Filter::default() };
    let mut digest = Digest::new(Policy::default(), filter, Some(5));
    digest
        .read("log", fs::File::open(&config.path).unwrap(), |damage| panic!("{damage:?}"))
        .unwrap();
    let matches = digest.finish().matches.unwrap();
    assert_eq!((matches.total, matches.listed[0].more_keys), (1, 2));
}

#[test]
fn long_findings_and_policy_changes_fit_in_lines() {
    let (_folder, config) = scratch();
    let (audit, findings) = (Audit::open(&config).unwrap(), Findings::default());
    occur(&findings, "lock:1", 3);
    let (finding, count) = findings.take_added().remove(0);
    audit.add_findings(vec![(Finding { harm: "\u{1}".repeat(9000).into(), ..finding }, count)]);
    let changes: Vec<_> =
        (0..1000).map(|number| format!("added the exception number {number}")).collect();
    audit.policy_loaded(Some("cache"), "abc", &changes);
    audit.policy_rejected(&"x".repeat(10_000));
    audit.close();

    assert!(fs::read_to_string(&config.path).unwrap().lines().all(|line| line.len() < MAX_LINE));
    let report = report_of(&[&config.path]);
    assert_eq!(report.findings[0].count, 3);
    let policies = report.traffic.unwrap().policy_changes;
    assert_eq!((&policies[0].changes, policies[1].rejected.is_some()), (&changes, true));
}
