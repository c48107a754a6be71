use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{
    table::{MAX_PER_RULE, REFRESHES_PER_SECOND},
    *,
};
use crate::guard::{Action, Client, Occurrence, RuleInfo, Sha, shape};

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(second)
}

fn named(name: &str) -> Client {
    Client { name: Some(name.into()), ..Client::new(1, None) }
}

/// What a test changes about an occurrence.
#[derive(Default)]
struct Seen<'a> {
    rule: &'a str,
    command: &'static str,
    key: Option<&'a str>,
    script: Option<Sha>,
    detail: Option<&'a dyn std::fmt::Display>,
    second: u64,
}

fn record(findings: &Findings, client: &Client, seen: Seen) {
    let occurrence = Occurrence {
        rule: &RuleInfo { id: seen.rule.into(), harm: "".into(), fix: "".into() },
        action: Action::Warn,
        enforced: true,
        command: seen.command,
        key: seen.key.map(str::as_bytes),
        client,
        script: seen.script,
        detail: seen.detail.unwrap_or(&""),
        example: &format!("{} {}", seen.command, shape(seen.key.unwrap_or("").as_bytes())),
    };
    findings.record(&occurrence, at(seen.second), |_| {});
}

#[test]
fn a_service_on_many_addresses_has_one_finding_with_recent_examples() {
    let findings = Findings::default();
    let instance = |number: u8| Client {
        service: Some("checkout".into()),
        address: Some(([10, 0, 0, number], 5000).into()),
        ..named(&format!("web-{number}"))
    };
    (1..=30).for_each(|number| record(&findings, &instance(number), Seen::default()));
    record(&findings, &instance(99), Seen { second: 60, ..Seen::default() });

    let [finding] = &findings.snapshot()[..] else { panic!("{findings:?}") };
    assert_eq!((finding.count, finding.sender.to_string()), (31, "checkout".into()));
    assert_eq!(
        finding.origin().to_string(),
        "checkout (web-2, web-3, web-4, web-5, web-99, \
         10.0.0.2, 10.0.0.3, 10.0.0.4, 10.0.0.5, 10.0.0.99)"
    );
}

#[test]
fn scripts_and_databases_tell_findings_apart_where_they_matter() {
    for (rule, command, expected) in [
        ("flush", "FLUSHDB", 4),
        ("flush", "EVAL", 2),
        ("script-churn", "EVAL", 1),
        ("unchecked-script", "EVALSHA", 1),
    ] {
        let findings = Findings::default();
        for (db, script) in [(0, 1), (0, 2), (3, 1), (3, 2)] {
            let client = Client { db: Some(db), ..named("app") };
            let script = Some([script; 20]);
            record(&findings, &client, Seen { rule, command, script, ..Seen::default() });
        }
        assert_eq!(findings.snapshot().len(), expected, "{rule} {command}");
    }
}

#[test]
fn the_detail_follows_the_latest_occurrence_and_is_seldom_formatted() {
    let (findings, formatted) = (Findings::default(), std::cell::Cell::new(0));
    let record = |size: u32, second| {
        let detail = std::fmt::from_fn(|f| {
            formatted.set(formatted.get() + 1);
            write!(f, "{size} MB")
        });
        record(&findings, &named("app"), Seen { detail: Some(&detail), second, ..Seen::default() });
        findings.snapshot().remove(0).detail
    };
    assert_eq!([record(1, 0), record(30, 0)], ["1 MB", "30 MB"]);
    (0..1000).for_each(|_| _ = record(2, 0));
    assert_eq!(formatted.get(), REFRESHES_PER_SECOND);
    assert_eq!(record(7, 1), "7 MB");
}

#[test]
fn a_flood_displaces_only_its_own_findings_and_no_count_is_lost() {
    let findings = Findings::default();
    let (mut taken, mut verdicts) = (0, 0);
    record(&findings, &named("early"), Seen::default());
    for second in 1..=3000 {
        // Each script is a finding of its own.
        let mut script = [0; 20];
        script[..8].copy_from_slice(&u64::to_le_bytes(second));
        let seen = Seen { script: Some(script), second, ..Seen::default() };
        record(&findings, &named("flood"), seen);
        if matches!(second, 100 | 2500) {
            taken += findings.take_added().iter().map(|(_, added)| added).sum::<u64>();
        }
        if second % 100 == 0 {
            let before = std::mem::replace(&mut verdicts, findings.verdicts().values().sum());
            assert!(before < verdicts);
        }
    }
    record(&findings, &named("late"), Seen { second: 3001, ..Seen::default() });

    let all = findings.snapshot();
    assert!(all.len() <= MAX_PER_RULE + 1);
    for name in ["early", "late", "(others)"] {
        assert!(all.iter().any(|finding| finding.sender.name.as_deref() == Some(name)), "{name}");
    }
    taken += findings.take_added().iter().map(|(_, added)| added).sum::<u64>();
    let counted = all.iter().map(|finding| finding.count).sum();
    assert_eq!([counted, taken, findings.verdicts().values().sum()], [3002; 3]);
    assert_eq!(findings.take_added(), []);
}

#[test]
fn a_finding_of_the_first_release_is_read_and_gains_an_allow_block() {
    let old = r#"{"rule":"nx-without-expiry","action":"warn","enforced":true,"command":"SETNX",
        "shape":"lock:{id}","sender":{"user":"shop","name":null,"library":null,"ip":"10.0.0.7"},
        "count":2,"first":"2027-01-02T09:00:00.000Z","last":"2027-01-02T09:00:01.000Z",
        "detail":"d","example":"SETNX lock:{id} ?","harm":"h","fix":"f"}"#;
    let finding: Finding = serde_json::from_str(old).unwrap();
    let json = serde_json::to_value(&finding).unwrap();
    assert_eq!(
        json["allow"],
        "[[allow]]\nrule = \"nx-without-expiry\"\ncommand = \"SETNX\"\nkey = \"lock:*\"\n\
         user = \"shop\"\nreason = \"TODO: say why this is safe\"\n"
    );
    assert_eq!(serde_json::from_str::<Finding>(&json.to_string()).unwrap(), finding);
}

#[test]
fn findings_merge_once_their_keys_turn_out_to_hold_names() {
    let findings = Findings::default();
    for name in crate::observe::test_names() {
        let key = format!("user:{name}");
        let seen = Seen { command: "SET", key: Some(&key), ..Seen::default() };
        record(&findings, &named("app"), seen);
    }
    let [(finding, 100)] = &findings.take_added()[..] else { panic!("{findings:?}") };
    assert_eq!((finding.count, finding.subject()), (100, "SET user:{id}".into()));
}
