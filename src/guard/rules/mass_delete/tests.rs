use redis_protocol::resp2::types::OwnedFrame;

use super::*;
use crate::guard::{detectors::shrinkage::CHECK_TIME, testing::Harness};

/// The rule with a limit of 1,000 keys a minute.
fn harness(action: Action) -> Harness {
    let limit = Value::Rate(Rate::new(1000, Duration::from_mins(1)));
    Harness::with(vec![ActiveRule::built_in(&RULE, action, Settings(vec![(MAX_KEYS.name, limit)]))])
}

/// A database of which only the size is known. The harness's checks read it when they are due.
struct Database {
    harness: Harness,
    size: i64,
    /// `false` makes DBSIZE fail.
    answers: bool,
}

impl Database {
    fn of(size: i64) -> Self {
        Self { harness: harness(Action::Warn), size, answers: true }
    }

    fn delete(&mut self, prefix: &str, keys: usize) {
        let line = format!("DEL{}", format!(" {prefix}7").repeat(keys));
        self.harness.exchange(&line, &format!(":{keys}¶"));
        self.size -= keys as i64;
    }

    fn wait(&mut self, time: Duration) {
        let Harness { now, found, .. } = &mut self.harness;
        *now += time;
        let due: Vec<_> = found.checks.extract_if(.., |check| check.due <= *now).collect();
        for check in due {
            let error = OwnedFrame::Error("NOPERM".into());
            let reply = if self.answers { OwnedFrame::Integer(self.size) } else { error };
            check.conclude(Some(&reply), found);
        }
    }

    /// Each tenth of a second, writes and deletes this many keys.
    fn run(mut self, steps: usize, written: i64, deleted: usize, prefix: &str) -> Vec<String> {
        for _ in 0..steps {
            self.size += written;
            self.delete(prefix, deleted);
            self.wait(Duration::from_millis(100));
        }
        self.wait(CHECK_TIME);
        self.harness.found.findings
    }
}

#[test]
fn a_burst_is_reported_with_its_total() {
    let expected = [
        "mass-delete warn: the sender deleted 60000 keys through this proxy, and the database shrank by 60%, to 40000 keys",
    ];
    assert_eq!(Database::of(100_000).run(6, 0, 10_000, "session:"), expected);
    assert_eq!(Database::of(100_000).run(1, 0, 60_000, "session:"), expected);
}

#[test]
fn a_slow_deletion_adds_up() {
    assert!(!Database::of(1_000_000).run(600, 0, 200, "session:").is_empty());
    assert!(!Database::of(10_000).run(600, 0, 10, "session:").is_empty());
}

#[test]
fn invalidation_and_a_small_share_are_quiet() {
    for (size, steps, written, deleted) in [
        (0, 300, 1000, 1000),
        (20_000, 300, 1000, 1000),
        (500, 3000, 5, 5),
        (1_000_000, 4, 0, 10_000),
        (900, 9, 0, 100),
    ] {
        let findings = Database::of(size).run(steps, written, deleted, "page:");
        assert_eq!(findings, [""; 0], "{size} {steps} {written} {deleted}");
    }
}

#[test]
fn jobs_count_only_after_a_scan() {
    assert_eq!(Database::of(9000).run(9, 0, 1000, "bull:mail:"), [""; 0]);
    let mut database = Database::of(9000);
    database.harness.send("SCAN 0 MATCH bull:*");
    assert_eq!(database.run(9, 0, 1000, "bull:mail:").len(), 1);
}

#[test]
fn a_failed_reading_is_not_taken_as_harmless() {
    let database = Database { answers: false, ..Database::of(1_000_000) };
    assert!(
        database.run(2, 0, 1000, "page:")[0]
            .contains("deleted 2000 keys through this proxy, and DBSIZE failed")
    );
}

#[test]
fn missing_keys_and_errors_cause_no_check() {
    let mut harness = harness(Action::Warn);
    for reply in [":0¶", "-NOAUTH Authentication required.¶", "+QUEUED¶"] {
        harness.exchange(&format!("DEL{}", " k".repeat(5000)), reply);
    }
    assert!(harness.found.checks.is_empty());
}

/// How many of 1,500 such commands pass with `block`. Each `#` is the command's number.
fn passed(harness: &mut Harness, line: &str, reply: &str) -> usize {
    let passes = |n: &usize| {
        harness.now += Duration::from_millis(10);
        harness.exchange(&line.replace('#', &n.to_string()), reply).refusal.is_none()
    };
    (0..1500).filter(passes).count()
}

#[test]
fn every_way_to_delete_is_charged() {
    for (line, reply, expected) in [
        ("DEL a:# b:#", ":2¶", 500),
        ("UNLINK a:#", ":1¶", 1000),
        ("GETDEL a:#", "$1¶v¶", 1000),
        ("EXPIRE a:# 0", ":1¶", 1000),
        ("GETEX a:# EXAT 1", "$1¶v¶", 1000),
        ("SET a:# v PXAT 1", "+OK¶", 1000),
        ("DEL a:#", "+QUEUED¶", 1000),
        ("EVAL redis.call('del',KEYS[1]) 1 a:#", ":0¶", 1000),
        ("EVAL redis.call(ARGV[1],KEYS[1]) 1 a:# unlink", ":0¶", 1000),
        ("DEL a:#", ":0¶", 1500),
        ("GETDEL a:#", "_¶", 1500),
        ("DEL a:#", "-NOPERM¶", 1500),
        ("EXPIRE a:# 60", ":1¶", 1500),
        ("EVAL redis.call('get',KEYS[1]) 1 a:#", ":0¶", 1500),
        ("EVAL redis.call('del',KEYS[1]) 2 q:wait q:active", ":1¶", 1500),
        ("EVAL redis.call('del',KEYS[1]) 1 lock:# token", ":1¶", 1500),
    ] {
        let mut harness = harness(Action::Block);
        harness.policy.clock.set(harness.now, 1_800_000_000_000);
        assert_eq!(passed(&mut harness, line, reply), expected, "{line} {reply}");
    }
}

#[test]
fn each_sender_has_a_budget_that_comes_back() {
    let mut harness = harness(Action::Block);
    type Change = fn(&mut Harness);
    let changes: [(Change, usize); 7] = [
        (|it| it.client.may_lack_login = true, 1000),
        (|it| it.client.may_lack_login = false, 1000),
        (|it| it.client.id = 2, 0),
        (|it| it.client.user = Some("app".into()), 1000),
        (|it| it.client.service = Some("shop".into()), 1000),
        (|it| it.client.user = Some("other".into()), 0),
        (|it| it.now += Duration::from_secs(65), 1000),
    ];
    for (step, (change, expected)) in changes.into_iter().enumerate() {
        change(&mut harness);
        assert_eq!(passed(&mut harness, "DEL a:#", ":1¶"), expected, "step {step}");
    }
}

#[test]
fn a_script_that_deletes_by_pattern_is_flagged_when_it_runs() {
    let script = "redis.call('del',unpack(redis.call('keys',ARGV[1])))";
    let mut harness = harness(Action::Warn);
    assert!(harness.flags(&format!("EVAL {script} 0 session:*")));
    assert!(!harness.flags(&format!("EVAL {script} 0 session:7")));
    assert!(!harness.flags(&format!("SCRIPT LOAD {script}")));
}
