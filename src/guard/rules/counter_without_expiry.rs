use std::time::Duration;

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Command, Effect, Spec},
    guard::*,
    resp::Reply,
};

pub static RULE: Rule = Rule {
    id: "counter-without-expiry",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "INCR and its relatives creating many keys of one shape that never get an expiry",
    harm: "Each user or address leaves a key behind for ever, and a rate limit that counts in it never resets.",
    fix: "Send EXPIRE with the INCR in one MULTI, or give the prefix a [[ttl]] policy.",
    details: "\
A counter is new when the reply equals the increment. Once enough new counters of one shape have gone without an \
EXPIRE, the rule waits three seconds and asks the server for the latest one's TTL. So a few permanent \
counters are not reported, and neither are those whose expiry is set elsewhere, as in a script.",
    example_config: "",
    bad: "500 times: INCR logins:{n}",
    good: "500 times: INCR logins:{n}\n500 times: EXPIRE logins:{n} 60",
    settings: &[MIN_KEYS],
    build: |settings| {
        Box::new(CounterWithoutExpiry {
            min_keys: settings.number(&MIN_KEYS),
            created: RecentMap::new(8192, REMEMBER_FOR),
            unexpired: RecentMap::new(4096, REMEMBER_FOR),
            checked_shapes: RecentMap::new(4096, Duration::from_secs(30)),
        })
    },
};

const MIN_KEYS: Setting = Setting {
    name: "min_keys",
    default: Value::Count(100),
    about: "How many new counters of one shape it takes",
};

const REMEMBER_FOR: Duration = Duration::from_secs(3600);
/// How long an app may take to follow INCR with EXPIRE.
const GRACE: Duration = Duration::from_secs(3);

struct CounterWithoutExpiry {
    min_keys: u64,
    /// Keeps a gauge that often returns to 0 from counting as many keys.
    created: RecentMap<()>,
    /// For each shape, the new counters less the EXPIREs.
    unexpired: RecentMap<u64>,
    checked_shapes: RecentMap<()>,
}

impl Check for CounterWithoutExpiry {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let counts = matches!(spec.name, "INCR" | "INCRBY" | "INCRBYFLOAT" | "DECR" | "DECRBY");
        Trigger::Sample.only_if(counts || spec.effect == Effect::Expires)
    }

    /// Ignores the weight, since one key that is drawn says nothing of how many others there are.
    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, _weight: u32) {
        let RuleInput { command, client: &Client { db, .. }, now, .. } = **cx;
        let Some(key) = command.first_key() else { return };
        if command.spec.effect == Effect::Expires {
            return self.unexpired.update(shape_fingerprint(db, key), now, |count| {
                *count = count.and_then(|count| count.checked_sub(1));
            });
        }
        if !starts_from_zero(&command, &timed.reply)
            || cx.ttls.covering(db, key).is_some()
            || !self.created.insert_new(fingerprint(db, key), (), now)
        {
            return;
        }
        let shape = shape_fingerprint(db, key);
        let is_many = self.unexpired.update(shape, now, |count| {
            *count.get_or_insert(0) += 1;
            count.take_if(|count| *count >= self.min_keys).is_some()
        });
        if is_many && self.checked_shapes.insert_new(shape, (), now) {
            cx.confirm_later(Some(key), GRACE, &[b"PTTL", key], |ttl, _| {
                (ttl == Some(&OwnedFrame::Integer(-1)))
                    .then(|| "many counters of this shape are created, and get no expiry".into())
            });
        }
    }
}

fn starts_from_zero(command: &Command, reply: &Reply) -> bool {
    let increment = match command.name() {
        "INCR" => Some(1),
        "DECR" => Some(-1),
        "INCRBY" => command.integer(2),
        "DECRBY" => command.integer(2).and_then(i64::checked_neg),
        _ => {
            let number = |text| str::from_utf8(text).ok()?.parse::<f64>().ok();
            let sum = reply.bulk().and_then(number);
            return sum.is_some() && sum == command.arg(2).and_then(number);
        }
    };
    increment.is_some() && increment == reply.integer()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    fn repeat(exchanges: &[(&str, &str)]) -> Harness {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for n in 0..500 {
            for (line, reply) in exchanges {
                harness.exchange(&line.replace('#', &n.to_string()), reply);
            }
        }
        harness
    }

    #[test]
    fn many_new_counters_cause_one_check_and_the_server_decides() {
        for (line, reply, ttl, findings) in [
            ("INCR hits:#", ":1¶", -1, 1),
            ("DECRBY stock:# 5", ":-5¶", -1, 1),
            ("INCRBYFLOAT spent:# 2.50", "$3¶2.5¶", -1, 1),
            ("INCR hits:#", ":1¶", 57_000, 0),
            ("INCR hits:#", ":1¶", -2, 0),
        ] {
            let mut harness = repeat(&[(line, reply)]);
            assert_eq!(harness.found.checks.len(), 1, "{line}");
            harness.answer_checks(ttl);
            assert_eq!(harness.found.findings.len(), findings, "{line}");
        }
    }

    #[test]
    fn harmless_counters_cause_no_check() {
        for exchanges in [
            &[("INCR hits:#", ":1¶"), ("EXPIRE hits:# 60", ":1¶")][..],
            &[("INCR hits:#", ":2¶")],
            &[("INCRBY stat:failed 0", ":0¶")],
            &[("INCR cache:hits:#", ":1¶")],
            &[("INCRBY hits:# x", "-ERR value is not an integer¶")],
        ] {
            assert_eq!(repeat(exchanges).found.checks.len(), 0, "{exchanges:?}");
        }
    }
}
