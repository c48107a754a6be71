use crate::{
    command::{Effect, Expiry, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "ttl-removed",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "PERSIST or GETEX PERSIST under a [[ttl]] prefix",
    harm: "The key stays for ever, or until the next write brings the policy's TTL back unexpectedly.",
    fix: "Keep lasting keys under a prefix of their own, with ttl = \"none\".",
    details: "",
    example_config: "[[ttl]]\nprefix = \"cache:\"\nttl = \"5m\"",
    bad: "PERSIST cache:home",
    good: "EXPIRE cache:home 86400",
    settings: &[],
    build: |_| Box::new(TtlRemoved),
};

struct TtlRemoved;

impl Check for TtlRemoved {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::RequestUnderTtl
            .only_if(matches!(spec.effect, Effect::Persists | Effect::MayExpire))
    }

    fn request(&self, cx: &mut RuleContext) {
        let key = cx.command.first_key();
        let covered = key.is_some_and(|key| cx.policy.ttls.covering(cx.client.db, key).is_some());
        if covered && cx.command.expiry() == Expiry::Persist {
            cx.flag(key, "the command removes the expiry of a key under a TTL policy");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_under_a_policy() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        assert!(harness.flags("PERSIST cache:a") && harness.flags("GETEX cache:a persist"));
        assert!(!harness.flags("PERSIST other") && !harness.flags("GETEX cache:a EX 5"));
    }
}
