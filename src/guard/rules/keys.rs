use std::time::Duration;

use crate::{
    command::{Elements, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "keys",
    default: Action::Rewrite,
    actions: &[Action::Warn, Action::Rewrite, Action::Block],
    summary: "KEYS, or a SCAN with a huge COUNT, which reads the whole database in one step",
    harm: "Redis serves nobody else until KEYS has visited every key: a few hundred milliseconds for each million.",
    fix: "Iterate with SCAN in steps of about a thousand, or keep the names that you need in a set.",
    details: "\
With `rewrite` the proxy walks the database with SCAN, in steps of about a millisecond, and answers \
with one array without duplicates. The walk sees the client's earlier writes and none of its later \
ones, but it is no snapshot of other clients' writes, and the order differs from Redis's. Walks that run \
at the same time share that millisecond, the oldest first, and past `max_walks` they wait their turn. Equal \
requests that are waiting share the next walk. Past another limit \
the client gets an error and the log a finding, never a short list.

A user whom Redis would refuse KEYS gets that refusal. The proxy learns that by queuing KEYS in a transaction \
and discarding it. Where that is impossible, as for a user who may not run MULTI, and inside the client's own \
MULTI, KEYS is forwarded while the database is small, and refused when it is large or its size is unknown.

A COUNT above `max_count` in SCAN, HSCAN, SSCAN or ZSCAN is lowered to that, with `block` too, since COUNT is only a \
hint. In an `[[allow]]` entry for KEYS, `key` is matched against the pattern.",
    example_config: "",
    bad: "KEYS user:*",
    good: "SCAN 0 MATCH user:* COUNT 1000",
    settings: &[TIMEOUT, MAX_RESULT, MAX_WALKS, SMALL_DATABASE, MAX_COUNT],
    build: |settings| {
        let limits = WalkLimits {
            timeout: settings.time(&TIMEOUT),
            result_bytes: settings.number(&MAX_RESULT) as usize,
            at_once: settings.number(&MAX_WALKS) as usize,
            small_database: settings.number(&SMALL_DATABASE),
        };
        Box::new(Keys { limits, max_count: settings.number(&MAX_COUNT) })
    },
};

const TIMEOUT: Setting = Setting {
    name: "timeout",
    default: Value::Time(Duration::from_secs(30)),
    about: "The longest that a walk may take, waiting included",
};
const MAX_RESULT: Setting =
    Setting { name: "max_result", default: Value::Bytes(256 << 20), about: "The largest reply" };
const MAX_WALKS: Setting = Setting {
    name: "max_walks",
    default: Value::Count(64),
    about: "The most walks at once on a server; others wait",
};
const SMALL_DATABASE: Setting = Setting {
    name: "small_database",
    default: Value::Count(50_000),
    about: "The most keys with which KEYS itself is forwarded where no walk is possible",
};

const MAX_COUNT: Setting = Setting {
    name: "max_count",
    default: Value::Count(10_000),
    about: "The highest COUNT that SCAN and its relatives may ask for",
};

struct Keys {
    limits: WalkLimits,
    max_count: u64,
}

impl Check for Keys {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Request.only_if(spec.lists_keys() || spec.elements() == Elements::Scans)
    }

    fn request(&self, cx: &mut RuleContext) {
        if cx.command.spec.lists_keys() { self.judge_keys(cx) } else { self.judge_scan(cx) }
    }
}

impl Keys {
    fn judge_scan(&self, cx: &mut RuleContext) {
        let (command, most) = (cx.command, self.max_count);
        let first_option = if command.first_key().is_some() { 3 } else { 2 };
        let options =
            command.option_positions(first_option, &[("MATCH", 1), ("COUNT", 1), ("TYPE", 1)]);
        // Redis uses the last COUNT.
        let Some(at) = options.filter(|&at| command.is_option(at, "COUNT")).last().map(|at| at + 1)
        else {
            return;
        };
        let Some(count) = command.integer(at).filter(|&count| count > most as i64) else { return };
        if cx.action() == Action::Warn {
            return cx.flag(
                command.first_key(),
                format_args!("COUNT {count} holds the server as KEYS would"),
            );
        }
        cx.rewrite(Rewrite::SetNumber { at, number: most });
        let detail =
            format_args!("COUNT {count} would hold the server as KEYS would, so it becomes {most}");
        cx.flag_as(Action::Rewrite, command.first_key(), detail);
    }

    fn judge_keys(&self, cx: &mut RuleContext) {
        let (pattern @ Some(_), None) = (cx.command.arg(1), cx.command.arg(2)) else { return };
        let (action, detail) = match (cx.action(), cx.db_size) {
            (action @ (Action::Warn | Action::Block), _) => {
                (action, "KEYS holds the server while it reads every key")
            }
            _ if cx.client.replies != Replies::Counted => (
                Action::Block,
                "KEYS cannot become a SCAN walk on a connection whose replies are uncounted",
            ),
            _ if !cx.client.in_transaction => {
                cx.rewrite(Rewrite::Walk(self.limits));
                (
                    Action::Rewrite,
                    "KEYS would hold the server while it reads every key, so it becomes a SCAN walk",
                )
            }
            (_, Some(size)) if size > self.limits.small_database => (
                Action::Block,
                "KEYS inside MULTI cannot become a SCAN walk, and the database is large",
            ),
            (_, None) if cx.is_enforced() => (
                Action::Block,
                "KEYS inside MULTI cannot become a SCAN walk, and the database's size is unknown",
            ),
            _ => (
                Action::Warn,
                "KEYS inside MULTI cannot become a SCAN walk, and runs only while the database is small",
            ),
        };
        cx.flag_as(action, pattern, detail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn walks_where_it_can_and_leaves_wrong_arity_to_redis() {
        let mut harness = Harness::of(&RULE, Action::Rewrite);
        assert!(matches!(harness.send("keys *").rewrite, Some(Rewrite::Walk(_))));
        assert!(!harness.flags("KEYS a b"));
        harness.client.replies = Replies::Uncounted;
        assert!(harness.send("KEYS *").refusal.is_some());
    }

    #[test]
    fn inside_a_transaction_the_size_decides() {
        let mut harness = Harness::of(&RULE, Action::Rewrite);
        harness.client.in_transaction = true;
        for (size, refused) in [(Some(50_000), false), (Some(50_001), true), (None, true)] {
            harness.db_size = size;
            let plan = harness.send("KEYS *");
            assert_eq!((plan.refusal.is_some(), plan.rewrite), (refused, None));
        }
    }
}
