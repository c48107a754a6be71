use std::time::Duration;

use crate::{
    command::{Condition, Effect, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "unsafe-unlock",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A bare DEL or UNLINK of a key that was taken with SET NX and is named like a lock",
    harm: "If the lock ran out while its holder worked, the DEL releases the next holder's lock, and two run at once.",
    fix: "Store a random token, and delete the key only if it still holds that token: in a script, under WATCH, or with DELEX IFEQ.",
    details: "\
A key is named like a lock if `lock`, `redlock` or `mutex` is a whole word of it, so a cache entry that is \
added with NX and later deleted is not reported. Neither is a DEL under WATCH. The lock may be taken and \
released on different connections, up to ten minutes apart.",
    example_config: "",
    bad: "SET lock:report token-1 NX PX 30000\nDEL lock:report",
    good: r#"SET lock:report token-1 NX PX 30000
EVAL "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end" 1 lock:report token-1"#,
    settings: &[],
    build: |_| Box::new(UnsafeUnlock { held: RecentMap::new(16_384, Duration::from_secs(600)) }),
};

struct UnsafeUnlock {
    held: RecentMap<()>,
}

impl Check for UnsafeUnlock {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match (spec.name, spec.effect) {
            ("SET", _) => vec![Trigger::SetCondition],
            ("SETNX", _) | (_, Effect::Deletes(_) | Effect::Opaque) => vec![Trigger::Request],
            _ => Vec::new(),
        }
    }

    /// A failed SET NX counts too: the lock is then someone else's, which makes a DEL worse.
    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { command, client, now, script, .. } = **cx;
        let sets = command.spec.effect == Effect::Sets;
        let takes_no_lock =
            || command.set_options().is_none_or(|set| set.condition != Condition::IfAbsent);
        if (sets && takes_no_lock()) || script.is_some_and(|script| !script.may_write(command)) {
            return;
        }
        // A script that releases a lock names it first; a queue's scripts name a dozen other keys.
        let key_count = if command.spec.effect == Effect::Opaque { 1 } else { usize::MAX };
        let keys = command.keys().take(key_count);
        for key in keys.filter(|key| is_named_like_a_lock(key)) {
            let lock = fingerprint(client.db, key);
            if sets {
                self.held.insert(lock, (), now);
            } else if self.held.remove(lock, now).is_some()
                && matches!(command.name(), "DEL" | "UNLINK")
                && !client.watching
            {
                cx.flag(Some(key), "the lock is deleted without checking who holds it");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn the_key_must_be_both_set_with_nx_and_named_like_a_lock() {
        for (take, release, flagged) in [
            ("SET job:7:lock t ex 60 nx", "DEL other job:7:lock", true),
            ("SETNX pages~lock t", "UNLINK pages~lock", true),
            ("SET :1:session:7 data NX EX 60", "DEL :1:session:7", false),
            ("SET block:7 data NX EX 60", "DEL block:7", false),
            ("SET lock:7 t EX 60", "DEL lock:7", false),
            ("SET lock:7 t IFEQ NX", "DEL lock:7", false),
            ("SET lock:7 t NX EX 60", "DELEX lock:7 IFEQ t", false),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            harness.send(take);
            harness.client = Client::new(2, None);
            assert_eq!(harness.flags(release), flagged, "{take}; {release}");
        }
    }

    #[test]
    fn a_safe_release_is_quiet_and_so_is_a_del_after_it() {
        let script = "EVAL redis.call('DEL',KEYS[1]) 1 lock t";
        for (watching, release) in [(true, "DEL lock"), (false, script)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            harness.send("SET lock t NX PX 500");
            harness.client.watching = watching;
            assert!(!harness.flags(release));
            harness.client.watching = false;
            assert!(!harness.flags("DEL lock"));
        }
    }

    #[test]
    fn every_lock_is_followed_under_heavy_traffic() {
        let mut harness = Harness::with(ActiveRule::defaults());
        harness.weight = 1024;
        harness.exchange("GET k", "_¶");
        for (n, options) in ["NX PX 100", "ex 5 nx"].repeat(20).into_iter().enumerate() {
            assert!(harness.send(&format!("SET lock:{n} t {options}")).watch_reply);
            assert!(harness.flags(&format!("DEL lock:{n}")), "{n}");
        }
    }
}
