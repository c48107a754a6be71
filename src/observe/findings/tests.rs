use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{
    counted::REFRESHES_PER_SECOND,
    table::{FULL_RULES, MAX_PER_RULE, MAX_RULES},
    *,
};
use crate::guard::{Action, Client, Occurrence, RuleInfo, Sha, shape};

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(second)
}

fn named(name: &str) -> Client {
    Client { name: Some(name.into()), ..Client::new(1, None) }
}

/// Each script has a finding of its own.
fn script(number: u64) -> Option<Sha> {
    let mut sha = [0; 20];
    sha[..8].copy_from_slice(&number.to_le_bytes());
    Some(sha)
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
        let seen = Seen { script: script(second), second, ..Seen::default() };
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

/// Checks that the findings and `take_added` both have all `occurrences`, and returns the findings.
#[track_caller]
fn all_counted(findings: &Findings, occurrences: u64) -> Vec<Finding> {
    let all = findings.snapshot();
    assert_eq!(all.iter().map(|finding| finding.count).sum::<u64>(), occurrences);
    assert_eq!(findings.take_added().iter().map(|(_, added)| added).sum::<u64>(), occurrences);
    all
}

#[test]
fn in_a_full_table_the_rules_with_the_most_findings_make_room() {
    let (findings, client, mut second) = (Findings::default(), named("app"), 0);
    let mut add = |rule: &str, count: usize| {
        for _ in 0..count {
            second += 1;
            let seen = Seen { rule, script: script(second), second, ..Seen::default() };
            record(&findings, &client, seen);
        }
    };
    add("quiet", 100);
    (0..FULL_RULES + 10).for_each(|number| add(&format!("noisy-{number}"), MAX_PER_RULE));
    add("late", 100);

    let mut all = all_counted(&findings, second);
    all.retain(|finding| !finding.is_for_all_others());
    assert!(all.len() <= FULL_RULES * MAX_PER_RULE, "{}", all.len());
    for rule in ["quiet", "late"] {
        assert_eq!(all.iter().filter(|finding| *finding.rule == *rule).count(), 100, "{rule}");
    }
    assert_eq!(findings.verdicts().values().sum::<u64>(), second);
}

#[test]
fn rules_that_come_and_go_are_counted_together_in_the_end() {
    let (findings, client) = (Findings::default(), named("app"));
    let reloads = 2 * MAX_RULES as u64 + 100;
    for second in 0..reloads {
        for rule in ["kept", &format!("removed-{second}")] {
            record(&findings, &client, Seen { rule, second, ..Seen::default() });
        }
    }
    let all = all_counted(&findings, 2 * reloads);
    assert_eq!((all.len(), findings.verdicts().len()), (MAX_RULES + 1, MAX_RULES));
    assert_eq!((&*all[0].rule, all[0].count), ("kept", reloads));
    assert_eq!((&*all[1].rule, all[1].allow()), ("(others)", None));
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
