use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Condition, Effect, Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "eviction-policy",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A cache on a server that never evicts, or a job queue on one that evicts any key",
    harm: "When memory runs out, such a cache refuses every write, and such a queue silently loses jobs.",
    fix: "Set maxmemory-policy to allkeys-lru for a cache and to noeviction for a queue, and give each its own server.",
    details: "\
Cache traffic is SET with an expiry and no condition. Queue traffic is blocking pops and XREADGROUP. After enough of either, \
the rule reads INFO memory, at most once in ten minutes. It is quiet about a server without `maxmemory`, about the \
`volatile-` policies, and about `noeviction` on a server that also holds a queue.",
    example_config: "",
    bad: "\
on the server: CONFIG SET maxmemory 1gb
3000 times: SET page:{n} html EX {300..360}",
    good: "\
on the server: CONFIG SET maxmemory 1gb
on the server: CONFIG SET maxmemory-policy allkeys-lru
3000 times: SET page:{n} html EX {300..360}",
    settings: &[MIN_COMMANDS],
    build: |settings| {
        Box::new(EvictionPolicy {
            min_commands: settings.number(&MIN_COMMANDS),
            cache_commands: AtomicU64::new(0),
            queue_commands: AtomicU64::new(0),
            checked: RecentMap::new(64, Duration::from_secs(600)),
        })
    },
};

const MIN_COMMANDS: Setting = Setting {
    name: "min_commands",
    default: Value::Count(1000),
    about: "How many commands of one kind show what the server is for",
};

struct EvictionPolicy {
    min_commands: u64,
    cache_commands: AtomicU64,
    queue_commands: AtomicU64,
    checked: RecentMap<()>,
}

#[derive(Clone, Copy)]
enum Traffic {
    Cache,
    Queue,
}

impl Check for EvictionPolicy {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let takes_jobs = spec.role == Role::Blocking || spec.name == "XREADGROUP";
        Trigger::Sample.only_if(takes_jobs || spec.effect == Effect::Sets)
    }

    fn sample(&self, cx: &mut RuleContext, _: &TimedReply, weight: u32) {
        let (traffic, commands) = match cx.command.set_options() {
            _ if cx.command.spec.effect != Effect::Sets => (Traffic::Queue, &self.queue_commands),
            Some(set) if set.expiry.is_set() && set.condition == Condition::Always => {
                (Traffic::Cache, &self.cache_commands)
            }
            _ => return,
        };
        let is_enough = commands.fetch_add(weight.into(), Relaxed) >= self.min_commands;
        // A queue needs noeviction, whatever else its server holds.
        let holds_queue_too =
            matches!(traffic, Traffic::Cache) && self.queue_commands.load(Relaxed) > 0;
        if is_enough
            && !holds_queue_too
            && !cx.is_excepted(None)
            && self.checked.insert_new(traffic as u64, (), cx.now)
        {
            let command: &[&[u8]] = &[b"INFO", b"memory"];
            cx.confirm_later(None, Duration::ZERO, command, move |info, _| {
                mismatch(traffic, info?)
            });
        }
    }
}

fn mismatch(traffic: Traffic, info: &OwnedFrame) -> Option<String> {
    let field = |name| detectors::info::field(info, name);
    let detail = match (traffic, field("maxmemory")?, field("maxmemory_policy")?) {
        (_, "0", _) => return None,
        (Traffic::Cache, _, "noeviction") => {
            "the server is used as a cache, but has maxmemory and the noeviction policy"
        }
        (Traffic::Queue, _, policy) if policy.starts_with("allkeys-") => {
            "the server holds a queue, but its allkeys policy may evict any key"
        }
        _ => return None,
    };
    Some(detail.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    const CACHE: &str = "SET page v EX 60";
    const QUEUE: &str = "BRPOP jobs 1";

    #[test]
    fn the_traffic_must_contradict_the_policy() {
        for (lines, limit, policy, checks, findings) in [
            (&[CACHE][..], 1 << 30, "noeviction", 1, 1),
            (&[CACHE], 0, "noeviction", 1, 0),
            (&[CACHE], 1 << 30, "allkeys-lru", 1, 0),
            (&[QUEUE], 1 << 30, "allkeys-lfu", 1, 1),
            (&[QUEUE], 0, "allkeys-lfu", 1, 0),
            (&[QUEUE], 1 << 30, "volatile-lru", 1, 0),
            (&[QUEUE, CACHE], 1 << 30, "noeviction", 1, 0),
            (&["SET k v", "SET lock v NX EX 5"], 1 << 30, "noeviction", 0, 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            harness.weight = 100;
            for round in 0..50 {
                assert!(round > 10 || harness.found.checks.is_empty());
                lines.iter().for_each(|line| drop(harness.exchange(line, "_¶")));
            }
            assert_eq!(harness.found.checks.len(), checks, "{lines:?}");
            let info = format!("# Memory\r\nmaxmemory:{limit}\r\nmaxmemory_policy:{policy}\r\n");
            harness.answer_checks_with(&OwnedFrame::BulkString(info.into()));
            assert_eq!(harness.found.findings.len(), findings, "{lines:?} under {policy}");
        }
    }
}
