use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Change, Effect, Expiry, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "ttl-removed",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "PERSIST under a [[ttl]] prefix, or a plain SET over many keys that had an expiry",
    harm: "The key stays for ever, or until a later write unexpectedly gives it a TTL again.",
    fix: "Repeat the expiry or add KEEPTTL in each SET, and keep lasting keys under a prefix of their own, with ttl = \"none\".",
    details: "\
A SET that names no expiry removes the one that the key had. Outside `[[ttl]]` prefixes, the rule remembers \
the latest keys that a SET gave an expiry, and compares a sample of the plain SETs with them. Under heavy traffic \
it remembers an eighth of the keys at a time. Once `min_keys` of \
one shape have lost their expiry, it waits three seconds and asks the server for the latest one's TTL. That \
finding is always a warning: `block` refuses only PERSIST and GETEX PERSIST.",
    example_config: "[[ttl]]\nprefix = \"cache:\"\nttl = \"5m\"",
    bad: "\
PERSIST cache:home
100 times: SET session:{n} new EX {300..360}
100 times: SET session:{n} changed",
    good: "\
EXPIRE cache:home 86400
100 times: SET session:{n} new EX {300..360}
100 times: SET session:{n} changed KEEPTTL",
    settings: &[MIN_KEYS],
    build: |settings| {
        Box::new(TtlRemoved {
            min_keys: settings.number(&MIN_KEYS),
            expiring: ExpiringKeys::default(),
            lost: RecentMap::new(4096, Duration::from_hours(1)),
            checked_shapes: RecentMap::new(4096, Duration::from_secs(30)),
        })
    },
};

const MIN_KEYS: Setting = Setting {
    name: "min_keys",
    default: Value::Count(20),
    about: "How many keys of one shape must lose their expiry to a plain SET",
};

/// How long an app may take to follow SET with EXPIRE.
const GRACE: Duration = Duration::from_secs(3);

struct TtlRemoved {
    min_keys: u64,
    expiring: ExpiringKeys,
    /// For each shape, how many keys have lost their expiry.
    lost: RecentMap<u64>,
    checked_shapes: RecentMap<()>,
}

impl Check for TtlRemoved {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match (spec.name, spec.effect) {
            ("SET", _) => vec![Trigger::SetOptions, Trigger::Sample],
            ("SETEX" | "PSETEX", _) => vec![Trigger::SetOptions],
            (_, Effect::Sets) => vec![Trigger::Sample],
            (_, effect) => Trigger::RequestUnderTtl
                .only_if(matches!(effect, Effect::Persists | Effect::MayExpire)),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { command, client: &Client { db, .. }, now, .. } = **cx;
        let Some(key) = command.first_key() else { return };
        match command.expiry() {
            Expiry::Persist if cx.ttls.covering(db, key).is_some() => {
                cx.flag(Some(key), "the command removes the expiry of a key under a TTL policy");
            }
            Expiry::In(millis @ 1..) => {
                self.expiring.insert(fingerprint(db, key), millis as u64, now)
            }
            Expiry::At(_) => self.expiring.insert(fingerprint(db, key), u64::MAX, now),
            _ => {}
        }
    }

    /// Ignores the weight, since one key that is drawn says nothing of how many others there are.
    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, _weight: u32) {
        let RuleInput { command, client: &Client { db, .. }, now, .. } = **cx;
        command.for_each_change(Some(&timed.reply), |key, change| {
            if change == Change::Replaced
                && self.expiring.remove(fingerprint(db, key), now)
                && cx.ttls.covering(db, key).is_none()
            {
                self.count_loss(cx, key);
            }
        });
    }
}

impl TtlRemoved {
    fn count_loss(&self, cx: &mut RuleContext, key: &[u8]) {
        let shape = shape_fingerprint(cx.client.db, key);
        let lost = self.lost.upsert(shape, cx.now, |lost| {
            *lost += 1;
            *lost
        });
        if lost >= self.min_keys && self.checked_shapes.insert_new(shape, (), cx.now) {
            cx.confirm_later(Some(key), GRACE, &[b"PTTL", key], move |ttl, _| {
                (ttl == Some(&OwnedFrame::Integer(-1))).then(|| {
                    format!("a plain write removed the expiry of {lost} or more keys of this shape")
                })
            });
        }
    }
}

/// The latest keys that were given an expiry, in 512 KB. It takes no lock, since most writes to a
/// cache come here. A slot holds the high bits of a key's fingerprint, and the second when it expires.
struct ExpiringKeys {
    slots: Box<[AtomicU64]>,
    start: OnceLock<Instant>,
}

impl ExpiringKeys {
    const SLOTS: usize = 1 << 16;
    const SECOND: u64 = (1 << 30) - 1;

    fn insert(&self, key: u64, millis: u64, now: Instant) {
        let expires = (self.second(now) + millis / 1000).min(Self::SECOND);
        self.slots[key as usize % Self::SLOTS].store(key & !Self::SECOND | expires, Relaxed);
    }

    /// Returns whether the key was there, and had not expired.
    fn remove(&self, key: u64, now: Instant) -> bool {
        let slot = &self.slots[key as usize % Self::SLOTS];
        slot.load(Relaxed) & !Self::SECOND == key & !Self::SECOND
            && slot.swap(0, Relaxed) & Self::SECOND > self.second(now)
    }

    fn second(&self, now: Instant) -> u64 {
        now.saturating_duration_since(*self.start.get_or_init(|| now)).as_secs()
    }
}

impl Default for ExpiringKeys {
    fn default() -> Self {
        Self {
            slots: (0..Self::SLOTS).map(|_| AtomicU64::new(0)).collect(),
            start: OnceLock::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn persist_counts_only_under_a_policy() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        assert!(harness.flags("PERSIST cache:a") && harness.flags("GETEX cache:a persist"));
        assert!(!harness.flags("PERSIST other") && !harness.flags("GETEX cache:a EX 5"));
    }

    #[test]
    fn many_keys_must_lose_an_expiry_that_they_still_had() {
        for (first, seconds, second, keys, checks) in [
            ("SET s:# v EX 300", 10, "SET s:# w", 30, 1),
            ("SETEX s:# 300 v", 10, "MSET other 1 s:# w", 30, 1),
            ("SET s:# v EX 300", 10, "SET s:# w", 19, 0),
            ("SET s:# v EX 300", 301, "SET s:# w", 30, 0),
            ("SET s:# v EX 300", 10, "SET s:# w KEEPTTL", 30, 0),
            ("SET s:# v EX 300", 10, "SET s:# w EX 5", 30, 0),
            ("SET s:# v EX 300", 10, "SET t:# w", 30, 0),
            ("SET cache:# v EX 300", 10, "SET cache:# w", 30, 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Block);
            for line in [first, second] {
                for n in 0..keys {
                    let plan = harness.exchange(&line.replace('#', &n.to_string()), "+OK¶");
                    assert_eq!(plan.refusal, None);
                }
                harness.now += Duration::from_secs(seconds);
            }
            assert_eq!(harness.found.checks.len(), checks, "{first}; {second}");
            harness.answer_checks(-1);
            assert_eq!(harness.found.findings.len(), checks);
        }
    }
}
