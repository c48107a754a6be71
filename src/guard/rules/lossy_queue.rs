use crate::{
    command::{Effect, Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "lossy-queue",
    default: Action::Off,
    actions: &[Action::Warn],
    summary: "Jobs taken with a plain pop",
    harm: "From the pop on, the job exists only in the worker, and is lost if the worker dies.",
    fix: "Take it with LMOVE or BLMOVE and remove it when it is done, or use a stream with a consumer group.",
    details: "\
The rule reports a blocking pop that returns something, and any other pop from a key with `queue`, `job` or `task` in its \
name. Keys that only wake a worker, with `marker`, `notify`, `signal`, `lock` or `semaphore` in their name, are left out. It is off \
by default because Celery and Sidekiq pop this way by design.",
    example_config: "[rules.lossy-queue]\naction = \"warn\"",
    bad: "LPUSH jobs resize-7\nBRPOP jobs 5",
    good: "LPUSH jobs resize-7\nBLMOVE jobs jobs:running RIGHT LEFT 5\nLREM jobs:running 1 resize-7",
    settings: &[],
    build: |_| Box::new(LossyQueue),
};

struct LossyQueue;

impl Check for LossyQueue {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let pops = matches!(spec.name, "LPOP" | "RPOP" | "SPOP" | "ZPOPMIN" | "ZPOPMAX");
        if pops || spec.effect == Effect::Pops {
            vec![Trigger::Request, Trigger::Watched]
        } else {
            Vec::new()
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        cx.watch_reply();
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let command = cx.command;
        command.for_each_change(Some(&timed.reply), |key, _| {
            let holds_jobs =
                command.spec.role == Role::Blocking || has_word(key, &["queue", "job", "task"]);
            if holds_jobs && !has_word(key, &["marker", "notify", "signal", "lock", "semaphore"]) {
                cx.flag(Some(key), "the job leaves Redis before its work is done");
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_a_job_that_was_really_taken_counts() {
        for (line, reply, findings) in [
            ("BRPOP urgent mail 1", "*2¶$4¶mail¶$1¶j¶", 1),
            ("LPOP mail:jobs", "$1¶j¶", 1),
            ("BRPOP mail 1", "*-1¶", 0),
            ("LPOP mail:jobs", "$-1¶", 0),
            ("RPOP recent:7", "$1¶j¶", 0),
            ("BZPOPMIN q:marker 1", "*3¶$8¶q:marker¶$1¶0¶$1¶0¶", 0),
            ("BLMOVE jobs running LEFT RIGHT 1", "$1¶j¶", 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            harness.exchange(line, reply);
            assert_eq!(harness.found.findings.len(), findings, "{line}");
        }
    }
}
