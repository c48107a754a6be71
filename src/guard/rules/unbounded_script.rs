use std::time::Duration;

use crate::{
    command::{Role, Spec},
    guard::*,
    lua::LoopKind,
};

pub static RULE: Rule = Rule {
    id: "unbounded-script",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "Lua whose work has no bound",
    harm: "Redis serves nobody else while a script runs, and once the script has written, only SHUTDOWN NOSAVE stops it.",
    fix: "Do a fixed amount of work in each call, and call the script again from the app.",
    details: "\
The finding gives the line of: a call to KEYS; a loop with a constant condition and no exit; a loop that \
runs until a key is drained, a page is empty or a SCAN cursor returns to 0, with no cap; or a numeric loop with a huge \
constant bound. A loop over a whole collection is reported, never blocked, once the script is also \
measured slow. Loops over KEYS, ARGV or a capped reply are fine.",
    example_config: "",
    bad: r#"EVAL "while redis.call('LPOP', KEYS[1]) do end" 1 jobs"#,
    good: r#"EVAL "for i = 1, 100 do redis.call('LPOP', KEYS[1]) end" 1 jobs"#,
    settings: &[SLOW],
    build: |settings| Box::new(UnboundedScript { slow: SlowLog::new(settings.time(&SLOW)) }),
};

const SLOW: Setting = Setting {
    name: "slow",
    default: Value::Time(Duration::from_millis(100)),
    about: "From this time in SLOWLOG a loop over a whole collection is reported",
};

struct UnboundedScript {
    slow: SlowLog,
}

impl Check for UnboundedScript {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.role {
            Role::Script(_) => vec![Trigger::Request, self.slow.trigger()],
            _ => Vec::new(),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { command, script: Some(script), .. } = **cx else { return };
        let loops =
            script.analysis.loops.iter().filter(|found| found.kind != LoopKind::WholeCollection);
        let calls = script
            .calls(command)
            .filter(|(_, called)| called.is_some_and(|called| called.lists_keys()));
        let hazards = loops
            .map(|found| (found.line, found.kind.reason()))
            .chain(calls.map(|(line, _)| (line, "KEYS reads every key in one step")));
        if let Some((line, reason)) = hazards.min() {
            cx.flag(command.first_key(), format_args!("line {line} of {script}: {reason}"));
        }
    }

    fn may_refuse(&self, script: &Script) -> bool {
        script.analysis.loops.iter().any(|found| found.kind != LoopKind::WholeCollection)
            || script.may_call(Spec::lists_keys)
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let Some(script) = cx.script else { return };
        let whole =
            script.analysis.loops.iter().find(|found| found.kind == LoopKind::WholeCollection);
        if let Some(found) = whole.filter(|_| cx.runs_script()) {
            let (line, reason) = (found.line, found.kind.reason());
            let subject = format_args!("line {line} of {script}: {reason}, and a call");
            self.slow.flag_if_slow(cx, timed, subject);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::{Harness, slow_log};

    #[test]
    fn the_finding_names_the_line() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.judge(&["EVAL", "local n = #KEYS\nreturn redis.call('keys', '*')", "0"], None);
        assert!(harness.found.findings[0].starts_with("unbounded-script warn: line 2 of script "));
    }

    #[test]
    fn a_whole_collection_counts_only_when_the_server_found_it_slow() {
        let line = "EVAL for\t_,m\tin\tipairs(redis.call('SMEMBERS',KEYS[1]))do\tredis.call('DEL',m)end 1 k";
        for (waited, ran, findings) in [(1, 1, 0), (500, 20, 0), (500, 400, 1)] {
            let mut harness = Harness::of(&RULE, Action::Block);
            harness.latency = Duration::from_millis(waited);
            assert_eq!(harness.exchange(line, ":1¶").refusal, None);
            harness.answer_checks_with(&slow_log(&[(ran, line)]));
            assert_eq!(harness.found.findings.len(), findings);
        }
    }
}
