use crate::{
    command::{Condition, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "nx-without-expiry",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "SET NX with no expiry, SETNX and MSETNX",
    harm: "If the key is a lock and its holder crashes, nobody can ever take it again.",
    fix: "Take it with SET key token NX PX <milliseconds>.",
    details: "\
A key that gets its expiry from a `[[ttl]]` policy is not reported, unless it is named like a lock. Where a key is meant to be written \
once and kept, add an `[[allow]]` entry for its pattern.",
    example_config: "",
    bad: "SET lock:report worker-1 NX",
    good: "SET lock:report worker-1 NX PX 30000",
    settings: &[],
    build: |_| Box::new(NxWithoutExpiry),
};

struct NxWithoutExpiry;

impl Check for NxWithoutExpiry {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.name {
            "SET" => vec![Trigger::SetOptions],
            name => Trigger::Request.only_if(matches!(name, "SETNX" | "MSETNX" | "MSETEX")),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        let command = cx.command;
        let Some(options) = command.set_options() else { return };
        if options.condition != Condition::IfAbsent || options.expiry.is_set() {
            return;
        }
        let attaches = cx.attaches_ttls;
        let gets_ttl = |key| attaches && cx.ttls.covering(cx.client.db, key).is_some();
        if let key @ Some(_) = command.keys().find(|&key| !gets_ttl(key)) {
            cx.flag(key, "the key is claimed with NX and never expires");
        } else if let key @ Some(_) = command.keys().find(|key| is_named_like_a_lock(key)) {
            cx.flag(
                key,
                "the lock names no expiry, and a TTL policy cannot know how long its work takes",
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn options_are_read_by_position_in_any_order() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for line in
            ["SET k v nx", "SET k EX NX", "SET k v NX KEEPTTL", "SETNX k v", "MSETNX a 1 b 2"]
        {
            assert!(harness.flags(line), "{line}");
        }
        for line in [
            "SET k v ex 60 nx",
            "SET k v NX PXAT 9",
            "SET k NX",
            "SET k v IFEQ NX",
            "MSETEX 1 k v NX EX 1",
        ] {
            assert!(!harness.flags(line), "{line}");
        }
    }
}
