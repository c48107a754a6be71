use crate::{command::Spec, guard::*};

pub static RULE: Rule = Rule {
    id: "monitor",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "MONITOR",
    harm: "Redis copies every client's commands, values included, to this one, which can halve its throughput.",
    fix: "Read SLOWLOG, INFO commandstats or respguard's audit log instead.",
    details: "",
    example_config: "",
    bad: "MONITOR",
    good: "INFO commandstats",
    settings: &[],
    build: |_| Box::new(Monitor),
};

struct Monitor;

impl Check for Monitor {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        // A command that the server has renamed may be outside the table.
        Trigger::Call.only_if(spec.name == "MONITOR" || spec.is_outside_table())
    }

    fn call(&self, cx: &mut RuleContext, call: &Call) {
        if call.spec.name != "MONITOR" {
            return;
        }
        cx.flag_call(call, None, format_args!("{call} streams every command that the server runs"));
    }

    fn may_refuse(&self, script: &Script) -> bool {
        script.may_call(|spec| spec.name == "MONITOR")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_the_command_counts() {
        let mut harness = Harness::of(&RULE, Action::Block);
        assert!(harness.send("monitor").refusal.is_some());
        assert!(!harness.flags("GET monitor"));
    }
}
