use std::time::Duration;

use crate::{
    command::{Effect, Elements, Spec},
    guard::{
        detectors::growth::{Collection, Growth, Measure},
        *,
    },
};

pub static RULE: Rule = Rule {
    id: "growing-collection",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A long list, set, sorted set or hash that keeps growing, while nothing removes from it",
    harm: "It grows until Redis is out of memory, and then reading or deleting it holds the server.",
    fix: "Check that the queue's consumers run, or trim the collection, or give the key an expiry.",
    details: "\
Each time a tenth of `max_length` has been added, the rule asks the server for the key's length and TTL, and \
reports a key that is over the limit, has grown and has no expiry. It ignores a list that anyone has popped or \
trimmed in the last ten minutes, any other collection that anyone has removed from in the last day, and keys under \
a `[[ttl]]` policy.",
    example_config: "[rules.growing-collection]\nmax_length = 1000",
    bad: "1500 times: LPUSH mail message-{n}",
    good: "1500 times: LPUSH mail message-{n}\nLTRIM mail 0 999",
    settings: &[MAX_LENGTH],
    build: |settings| Box::new(GrowingCollection(Growth::new(settings.number(&MAX_LENGTH)))),
};

const MAX_LENGTH: Setting = Setting {
    name: "max_length",
    default: Value::Count(100_000),
    about: "The most elements in a collection that nobody removes from",
};

/// A queue whose consumers have stopped is reported after this long.
const POP_LASTS: Duration = Duration::from_mins(10);
/// A nightly clean-up is enough.
const REMOVAL_LASTS: Duration = Duration::from_hours(25);

/// A sample could miss the few large commands of a batch job, so all with this many arguments count.
const MANY_ARGS: usize = 200;

struct GrowingCollection(Growth);

impl Check for GrowingCollection {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        if length_command(spec).is_some() {
            let large = Trigger::LargeRequest { bytes: usize::MAX, args: MANY_ARGS };
            return vec![Trigger::Sample, large, Trigger::Watched];
        }
        // A sample could miss a rare trim.
        Trigger::Request.only_if(spec.removes_elements() && !spec.name.starts_with('X'))
    }

    fn request(&self, cx: &mut RuleContext) {
        let (command, elements) = (cx.command, cx.command.spec.elements());
        if elements == Elements::Adds {
            return cx.watch_reply();
        }
        let is_queue = elements == Elements::Pops || command.name().starts_with('L');
        let time = if is_queue { POP_LASTS } else { REMOVAL_LASTS };
        // The second key of LMOVE and its like gains an element.
        let sources = if command.spec.effect == Effect::Pops { usize::MAX } else { 1 };
        for key in command.keys().take(sources) {
            self.0.removed(cx, Collection::whole(key), time);
        }
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if cx.command.arg_count() >= MANY_ARGS {
            self.added(cx, timed, 1);
        }
    }

    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        if cx.command.arg_count() < MANY_ARGS {
            self.added(cx, timed, weight);
        }
    }
}

impl GrowingCollection {
    fn added(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        let RuleInput { command, client, .. } = **cx;
        let (Some(key), Some(length_command), Some(reply @ 1..)) =
            (command.first_key(), length_command(command.spec), timed.reply.integer())
        else {
            return;
        };
        // A push answers with the list's length, and the others with how many elements are new.
        let listed = command.arg_count().saturating_sub(2) as u64;
        let added = if length_command == "LLEN" { listed } else { listed.min(reply as u64) };
        let measure = Measure {
            command: length_command,
            expiry_is_a_bound: true,
            detail: |length| {
                format!("the key has grown to {length} elements, and nothing removes any")
            },
        };
        if cx.ttls.covering(client.db, key).is_none() {
            self.0.added(cx, Collection::whole(key), added * u64::from(weight), &measure);
        }
    }
}

/// `None` for a command whose reply does not show that it added anything.
fn length_command(spec: &Spec) -> Option<&'static str> {
    match spec.name {
        "LPUSH" | "RPUSH" | "LPUSHX" | "RPUSHX" => Some("LLEN"),
        "SADD" => Some("SCARD"),
        "ZADD" | "GEOADD" => Some("ZCARD"),
        "HSET" | "HSETNX" => Some("HLEN"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp2::types::OwnedFrame::Integer;

    use super::*;
    use crate::guard::testing::Harness;

    /// Adds 150,000 elements, and answers the checks with this TTL and the length.
    fn grow(harness: &mut Harness, line: &str, then: &str, ttl: i64, length: i64) -> usize {
        harness.weight = 150_000;
        harness.exchange(line, ":1¶");
        harness.send(then);
        harness.answer_checks_in_turn(&[Some(Integer(ttl)), Some(Integer(length))]);
        harness.found.findings.len()
    }

    #[test]
    fn a_removal_or_an_expiry_is_a_bound() {
        for (line, then, ttl, findings) in [
            ("LPUSH q job", "LLEN q", -1, 1),
            ("LPUSH q job", "BRPOP other q 1", -1, 0),
            ("LPUSH q job", "LMOVE other q LEFT LEFT", -1, 1),
            ("SADD tag id", "SREM other id", -1, 1),
            ("SADD tag id", "SREM tag id", -1, 0),
            ("SADD tag id", "PING", 60_000, 0),
            ("ZADD z 1 id", "ZREMRANGEBYSCORE z 0 9", -1, 0),
            ("ZADD z 1 id", "BZPOPMIN other z 1", -1, 0),
            ("HSET h f v", "PING", -1, 1),
            ("SADD cache:tag id", "PING", -1, 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            assert_eq!(grow(&mut harness, line, then, ttl, 150_000), findings, "{line}; {then}");
        }
    }

    #[test]
    fn a_queue_is_reported_once_its_consumers_have_stopped() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        assert_eq!(grow(&mut harness, "LPUSH q job", "RPOP q", -1, 10), 0);
        harness.now += POP_LASTS;
        assert_eq!(grow(&mut harness, "LPUSH q job", "PING", -1, 150_000), 1);
    }

    #[test]
    fn updates_cause_no_check() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.weight = 150_000;
        harness.exchange("HSET h f v", ":0¶");
        assert!(harness.found.checks.is_empty());
    }
}
