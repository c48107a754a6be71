use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Effect, Expiry, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "synchronized-expiry",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "Thousands of keys of one shape set to expire in the same second",
    harm: "They expire together: Redis stalls while it removes them, and all their misses reach the database at once.",
    fix: "Add a random tenth or so to each TTL.",
    details: "\
The rule reports keys that are given one deadline, as by EXPIREAT, and a burst of keys that are given one TTL, as \
when a cache is warmed. Steady traffic with one TTL expires as steadily as it came, so a burst counts only if it \
ends within half a minute. The number of different keys is a low estimate from a sample, and the server is asked whether one of them \
still has its expiry three seconds later.",
    example_config: "[rules.synchronized-expiry]\nmin_keys = 500",
    bad: "2000 times: SET product:{n} json EX 3600",
    good: "2000 times: SET product:{n} json EX {3600..3960}",
    settings: &[MIN_KEYS],
    build: |settings| {
        Box::new(SynchronizedExpiry {
            min_keys: settings.number(&MIN_KEYS),
            histories: Arc::new(RecentMap::new(4096, REMEMBER_FOR)),
            drawn: [REMEMBER_FOR, SECOND].map(|lifetime| RecentMap::new(16_384, lifetime)),
        })
    },
};

const MIN_KEYS: Setting = Setting {
    name: "min_keys",
    default: Value::Count(5000),
    about: "How many keys must expire in one second",
};

const REMEMBER_FOR: Duration = Duration::from_secs(3600);
const SECOND: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(30);
const DELAY: Duration = Duration::from_secs(3);

struct SynchronizedExpiry {
    min_keys: u64,
    /// By shape and expiry.
    histories: Arc<RecentMap<History>>,
    /// The weight of each key's samples in each batch. Batches with one deadline last long, so they
    /// have the first map to themselves.
    drawn: [RecentMap<u64>; 2],
}

/// The keys of one shape that were given one expiry.
#[derive(Clone, Copy)]
struct History {
    batch: Batch,
    /// From when to when each batch has had a quarter of `min_keys` or more.
    busy: Option<(Instant, Instant)>,
}

/// The keys that expire in one second.
#[derive(Clone, Copy)]
struct Batch {
    since: Instant,
    /// How many different keys were drawn.
    distinct: u64,
    writes: Estimate,
    /// The pairs of writes that have the same key.
    pairs: Estimate,
    /// The highest weight of a sample.
    heaviest: f64,
    is_checked: bool,
}

/// A total that is estimated from samples.
#[derive(Clone, Copy, Default)]
struct Estimate {
    total: f64,
    variance: f64,
}

impl Check for SynchronizedExpiry {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Sample.only_if(matches!(spec.effect, Effect::Sets | Effect::Expires))
    }

    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        let RuleInput { command, client: &Client { db, .. }, now, .. } = **cx;
        let (is_relative, millis) = match command.expiry() {
            Expiry::In(millis) if millis > DELAY.as_millis() as i64 => (true, millis),
            Expiry::At(millis) => (false, millis),
            _ => return,
        };
        let mut written = None;
        command.for_each_change(Some(&timed.reply), |key, _| written = Some(key));
        let Some(key) = written else { return };

        let shape = shape_fingerprint(db, key);
        let [earlier, id, later] =
            [-1, 0, 1].map(|offset| fingerprint_of((shape, is_relative, millis / 1000 + offset)));
        let needs_check = self.histories.update(id, now, |history| {
            let history = history.get_or_insert(History { batch: Batch::new(now), busy: None });
            let lasts = if is_relative { SECOND } else { REMEMBER_FOR };
            if now.saturating_duration_since(history.batch.since) >= lasts {
                history.batch = Batch::new(now);
            }
            let draw = fingerprint_of((id, history.batch.since, key));
            let before = self.drawn[usize::from(is_relative)]
                .upsert(draw, now, |sum| std::mem::replace(sum, *sum + u64::from(weight)));
            history.batch.add(weight, before);
            history.update_busy(now, self.min_keys);
            history.batch.size() >= self.min_keys
                && (!is_relative || history.is_short_burst(now))
                && !std::mem::replace(&mut history.batch.is_checked, true)
        });
        // An app that computes its deadlines from the clock fills one second after another.
        let was_busy = move |histories: &RecentMap<History>, id, now| {
            !is_relative && histories.get(id, now).is_some_and(|history| history.busy.is_some())
        };
        if needs_check && !was_busy(&self.histories, earlier, now) {
            let (histories, due, min_keys) = (self.histories.clone(), now + DELAY, self.min_keys);
            cx.confirm_later(Some(key), DELAY, &[b"PTTL", key], move |ttl, _| {
                let goes_on = was_busy(&histories, later, due)
                    || (is_relative && histories.get(id, due)?.is_busy(due));
                (matches!(ttl, Some(OwnedFrame::Integer(1..))) && !goes_on).then(|| {
                    format!("{min_keys} or more keys of this shape will expire in the same second")
                })
            });
        }
    }
}

impl History {
    fn update_busy(&mut self, now: Instant, min_keys: u64) {
        if self.batch.size() >= min_keys / 4 {
            let since = self.busy.filter(|_| self.is_busy(now)).map_or(now, |(since, _)| since);
            self.busy = Some((since, now));
        }
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.busy.is_some_and(|(_, until)| now.saturating_duration_since(until) <= SECOND)
    }

    fn is_short_burst(&self, now: Instant) -> bool {
        self.busy.is_some_and(|(since, _)| now.saturating_duration_since(since) < LONGEST_BURST)
    }
}

impl Batch {
    fn new(since: Instant) -> Self {
        let (writes, pairs) = Default::default();
        Self { since, distinct: 0, writes, pairs, heaviest: 0.0, is_checked: false }
    }

    /// `before` is the weight of the earlier samples of the same key.
    fn add(&mut self, weight: u32, before: u64) {
        self.distinct += u64::from(before == 0);
        self.heaviest = self.heaviest.max(weight.into());
        self.writes.add(weight.into());
        self.pairs.add(f64::from(weight) * before as f64);
    }

    /// A lower bound of the number of different keys. By the Cauchy-Schwarz inequality, `w` writes
    /// among which `p` pairs share their key go to at least `w² / (w + 2p)` keys.
    fn size(&self) -> u64 {
        // A sample that shows no pair is still likely to have missed up to three.
        let missed = 3.0 * self.heaviest * (self.heaviest - 1.0);
        let writes = (self.writes.total - self.writes.margin()).max(1.0);
        let pairs = self.pairs.total + self.pairs.margin() + missed;
        self.distinct.max((writes * writes / (writes + 2.0 * pairs)) as u64)
    }
}

impl Estimate {
    fn add(&mut self, weight: f64) {
        self.total += weight;
        self.variance += (weight * (weight - 1.0)).max(0.0);
    }

    fn margin(&self) -> f64 {
        2.0 * self.variance.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    /// Sends 400 samples a second, and answers each check when it is due.
    fn findings(seconds: u32, weight: u32, line: impl Fn(u32) -> String) -> usize {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.weight = weight;
        for n in 0..seconds * 400 {
            harness.exchange(&line(n), if line(n).starts_with("SET") { "+OK¶" } else { ":1¶" });
            harness.now += SECOND / 400;
            if harness.found.checks.first().is_some_and(|check| check.due <= harness.now) {
                let check = harness.found.checks.remove(0);
                check.conclude(Some(&OwnedFrame::Integer(60_000)), &mut harness.found);
            }
        }
        harness.answer_checks(60_000);
        harness.found.findings.len()
    }

    #[test]
    fn a_burst_counts_and_steady_traffic_does_not() {
        let line = |n| format!("SET product:{n} v EX 300");
        assert_eq!(findings(1, 20, line), 1);
        assert!(findings(10, 20, line) > 0);
        assert_eq!(findings(40, 20, line), 0);
        assert_eq!(findings(1, 10, line), 0);
    }

    #[test]
    fn one_deadline_counts_however_slowly_the_keys_come() {
        assert_eq!(findings(40, 1, |n| format!("EXPIREAT quota:{n} 1900000000")), 1);
    }

    #[test]
    fn deadlines_that_follow_the_clock_are_steady_traffic() {
        assert_eq!(findings(10, 20, |n| format!("EXPIREAT s:{n} {}", 1_900_000_000 + n / 400)), 0);
    }

    #[test]
    fn jitter_and_renewals_of_a_few_keys_are_quiet() {
        assert_eq!(findings(1, 100, |n| format!("SET product:{n} v EX {}", 300 + n % 30)), 0);
        assert_eq!(findings(1, 1000, |n| format!("EXPIRE session:{} 300", n % 100)), 0);
    }

    #[test]
    fn keys_that_are_written_again_and_again_count_once() {
        for (keys, rounds, weight, is_reported) in [
            (2400, 3, 4, false),
            (2400, 3, 16, false),
            (2400, 5, 16, false),
            (2400, 10, 64, false),
            (4500, 1, 16, false),
            (4500, 2, 16, false),
            (8000, 1, 16, true),
            (7000, 3, 8, true),
        ] {
            for seed in 0..10 {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut harness = Harness::of(&RULE, Action::Warn);
                harness.weight = weight;
                for n in (0..keys * rounds).filter(|_| random.u32(..weight) == 0) {
                    harness.exchange(&format!("SET product:{} v EX 300", n % keys), "+OK¶");
                }
                assert_eq!(
                    harness.found.checks.len(),
                    usize::from(is_reported),
                    "{keys} {rounds} {weight}"
                );
            }
        }
    }

    #[test]
    fn a_key_that_gets_two_expiries_in_turn_counts_once_for_each() {
        let line =
            |n: u32| format!("EXPIREAT quota:{} {}", n / 2 % 2400, 1_900_000_000 + n % 2 * 60);
        assert_eq!(findings(30, 1, line), 0);
    }
}
