use std::time::Duration;

use crate::{
    command::{Access, Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "slow-command",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A command or a transaction that held the server for a long time",
    harm: "Redis runs one command at a time, so every other client waited as long.",
    fix: "Split the work into smaller commands or transactions, and delete large keys with UNLINK.",
    details: "\
A late reply may only have waited behind another command, or for the network. So the rule [reads SLOWLOG](managed.md), \
and reports only a command that the server itself measured as slow. \
Blocking commands are not judged, and neither are those that do a small, fixed amount \
of work, such as GET and SET.

SLOWLOG omits EXEC, so a late transaction is judged by its size. It is reported if it has a command for each \
microsecond of `max_time`, which is 100,000 commands by default.",
    example_config: "",
    bad: r#"EVAL "local sum = 0 for i = 1, ARGV[1] do sum = sum + i % 7 end return sum" 0 30000000"#,
    good: r#"EVAL "local sum = 0 for i = 1, ARGV[1] do sum = sum + i % 7 end return sum" 0 1000"#,
    settings: &[MAX_TIME],
    build: |settings| {
        let max_time = settings.time(&MAX_TIME);
        Box::new(SlowCommand { max_time, log: SlowLog::new(max_time) })
    },
};

const MAX_TIME: Setting = Setting {
    name: "max_time",
    default: Value::Time(Duration::from_millis(100)),
    about: "The longest that a command may hold the server",
};

struct SlowCommand {
    max_time: Duration,
    log: SlowLog,
}

impl Check for SlowCommand {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let can_be_slow = match spec.role {
            Role::Short => spec.name == "DEL",
            Role::Blocking => false,
            Role::Exec => true,
            _ => spec.access != Access::Other && !spec.lists_keys(),
        };
        self.log.trigger().only_if(can_be_slow)
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if cx.command.spec.role != Role::Exec {
            return self.log.flag_if_slow(cx, timed, cx.command.name());
        }
        // A small transaction that is late may only have waited.
        let (commands, millis) = (timed.reply.element_count, timed.latency.as_millis());
        if timed.latency >= self.max_time && Duration::from_micros(commands) >= self.max_time {
            let detail = format_args!(
                "EXEC held the server for {commands} commands, and was answered after {millis} ms"
            );
            cx.flag(None, detail);
        }
    }
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp2::types::OwnedFrame;

    use super::*;
    use crate::guard::testing::{Harness, slow_log};

    fn late(lines: &[&str]) -> Harness {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.latency = Duration::from_millis(400);
        lines.iter().for_each(|line| drop(harness.exchange(line, ":1¶")));
        harness
    }

    #[test]
    fn the_log_identifies_the_slow_command_once() {
        let mut harness = late(&["LRANGE a 0 9", "SORT big BY secret", "DEL b"]);
        assert_eq!(harness.found.checks.len(), 1);
        let log = slow_log(&[(900, "SUNION x y"), (350, "SORT big BY secret"), (20, "DEL b")]);
        harness.answer_checks_with(&log);
        harness.now += Duration::from_secs(1);
        harness.exchange("SORT big BY secret", ":1¶");
        harness.answer_checks_with(&log);
        assert_eq!(harness.found.findings, ["slow-command warn: SORT held the server for 350 ms"]);
    }

    #[test]
    fn waiting_behind_another_client_is_no_finding() {
        let mut harness = late(&["SORT small"]);
        harness.answer_checks_with(&slow_log(&[(350, "SORT big")]));
        assert_eq!(harness.found.findings.len(), 0);
    }

    #[test]
    fn commands_that_wait_or_cannot_be_slow_cause_no_check() {
        let lines =
            ["GET k", "SET k v", "PING", "BLPOP k 0", "XREAD BLOCK 0 STREAMS k $", "WAIT 1 0"];
        assert_eq!(late(&lines).found.checks.len(), 0);
    }

    #[test]
    fn a_refused_user_causes_no_further_check() {
        let mut harness = late(&["SORT big"]);
        harness.answer_checks_with(&OwnedFrame::Error("NOPERM".into()));
        harness.now += Duration::from_secs(1);
        harness.exchange("SORT big", ":1¶");
        assert_eq!((harness.found.checks.len(), harness.found.findings.len()), (0, 0));
        harness.client.user = Some("admin".into());
        harness.exchange("SORT big", ":1¶");
        assert_eq!(harness.found.checks.len(), 1);
    }

    #[test]
    fn a_transaction_must_be_both_late_and_huge() {
        for (commands, millis, findings) in [(400_000, 300, 1), (400_000, 90, 0), (5000, 300, 0)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            let header = format!("*{commands}\r\n");
            let reply =
                crate::resp::Reply::measured(header.as_bytes(), 5 * commands, commands as u64);
            let latency = Duration::from_millis(millis);
            harness.judge(&["EXEC"], Some(TimedReply { reply, latency }));
            assert_eq!((harness.found.findings.len(), harness.found.checks.len()), (findings, 0));
        }
    }
}
