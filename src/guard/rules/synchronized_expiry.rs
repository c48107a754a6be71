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
    harm: "They vanish together: Redis stalls while it removes them, and all their misses reach the database at once.",
    fix: "Add a random tenth or so to each TTL.",
    details: "\
The rule reports keys that are given one deadline, as by EXPIREAT, and a burst of keys that are given one TTL, as \
when a cache is warmed. Steady traffic with one TTL expires as steadily as it came, so a burst counts only if it \
ends within half a minute. The number of keys is estimated from a sample, and the server is asked whether one of them \
still has its expiry three seconds later.",
    example_config: "[rules.synchronized-expiry]\nmin_keys = 500",
    bad: "2000 times: SET product:{n} json EX 3600",
    good: "2000 times: SET product:{n} json EX {3600..3960}",
    settings: &[MIN_KEYS],
    build: |settings| {
        Box::new(SynchronizedExpiry {
            min_keys: settings.number(&MIN_KEYS),
            waves: Arc::new(RecentMap::new(4096, MEMORY)),
            counted_in: RecentMap::new(16_384, MEMORY),
        })
    },
};

const MIN_KEYS: Setting = Setting {
    name: "min_keys",
    default: Value::Count(5000),
    about: "How many keys must expire in one second",
};

const MEMORY: Duration = Duration::from_secs(3600);
const SECOND: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(30);
const DELAY: Duration = Duration::from_secs(3);

struct SynchronizedExpiry {
    min_keys: u64,
    /// By shape and expiry.
    waves: Arc<RecentMap<Wave>>,
    /// The cohort in which each key was last counted.
    counted_in: RecentMap<u64>,
}

#[derive(Clone, Copy)]
struct Wave {
    cohort: Cohort,
    /// From when to when each cohort has had a quarter of `min_keys` or more.
    busy: Option<(Instant, Instant)>,
}

/// The keys that expire in one second.
#[derive(Clone, Copy)]
struct Cohort {
    since: Instant,
    /// Samples of a key that was not drawn before, their weight, and the other samples.
    distinct: u64,
    weight: u64,
    repeats: u64,
    is_probed: bool,
}

impl Check for SynchronizedExpiry {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Sample.only_if(matches!(spec.effect, Effect::Sets | Effect::Expires))
    }

    fn sample(&self, cx: &mut RuleContext, answer: &TimedReply, weight: u32) {
        let RuleInput { command, client: &Client { db, .. }, now, .. } = **cx;
        let (is_relative, millis) = match command.expiry() {
            Expiry::In(millis) if millis > DELAY.as_millis() as i64 => (true, millis),
            Expiry::At(millis) => (false, millis),
            _ => return,
        };
        let mut written = None;
        command.for_each_change(Some(&answer.reply), |key, _| written = Some(key));
        let Some(key) = written else { return };

        let shape = shape_fingerprint(db, key);
        let [earlier, id, later] =
            [-1, 0, 1].map(|offset| fingerprint_of((shape, is_relative, millis / 1000 + offset)));
        let is_suspect = self.waves.update(id, now, |wave| {
            let wave = wave.get_or_insert(Wave { cohort: Cohort::new(now), busy: None });
            if is_relative && now.saturating_duration_since(wave.cohort.since) >= SECOND {
                wave.cohort = Cohort::new(now);
            }
            let cohort = fingerprint_of((id, wave.cohort.since));
            let before = self.counted_in.update(fingerprint(db, key), now, |it| it.replace(cohort));
            wave.add(before == Some(cohort), weight, now, self.min_keys);
            wave.cohort.size() >= self.min_keys
                && (!is_relative || wave.is_young(now))
                && !std::mem::replace(&mut wave.cohort.is_probed, true)
        });
        // An app that computes its deadlines from the clock fills one second after another.
        let was_busy = move |waves: &RecentMap<Wave>, id, now| {
            !is_relative && waves.get(id, now).is_some_and(|wave| wave.busy.is_some())
        };
        if is_suspect && !was_busy(&self.waves, earlier, now) {
            let (waves, due, min_keys) = (self.waves.clone(), now + DELAY, self.min_keys);
            cx.confirm_later(Some(key), DELAY, &[b"PTTL", key], move |ttl, _| {
                let goes_on = was_busy(&waves, later, due)
                    || (is_relative && waves.get(id, due)?.is_busy(due));
                (matches!(ttl, Some(OwnedFrame::Integer(1..))) && !goes_on).then(|| {
                    format!("{min_keys} or more keys of this shape will expire in the same second")
                })
            });
        }
    }
}

impl Wave {
    fn add(&mut self, is_repeat: bool, weight: u32, now: Instant, min_keys: u64) {
        if is_repeat {
            self.cohort.repeats += 1;
        } else {
            self.cohort.distinct += 1;
            self.cohort.weight += u64::from(weight);
        }
        if self.cohort.size() >= min_keys / 4 {
            let since = self.busy.filter(|_| self.is_busy(now)).map_or(now, |(since, _)| since);
            self.busy = Some((since, now));
        }
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.busy.is_some_and(|(_, until)| now.saturating_duration_since(until) <= SECOND)
    }

    fn is_young(&self, now: Instant) -> bool {
        self.busy.is_some_and(|(since, _)| now.saturating_duration_since(since) < LONGEST_BURST)
    }
}

impl Cohort {
    fn new(since: Instant) -> Self {
        Self { since, distinct: 0, weight: 0, repeats: 0, is_probed: false }
    }

    /// The weights would make many keys of a few that are renewed all the time. But `n` draws from
    /// `size` keys repeat about `n² / (2 * size)` times, as in the birthday problem, which caps it.
    fn size(&self) -> u64 {
        let by_repeats = self.distinct.saturating_pow(2) / (2 * (self.repeats + 3));
        self.weight.min(by_repeats).max(self.distinct)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    /// Sends 400 samples a second, and answers each probe when it is due.
    fn findings(seconds: u32, weight: u32, line: impl Fn(u32) -> String) -> usize {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.weight = weight;
        for n in 0..seconds * 400 {
            harness.exchange(&line(n), if line(n).starts_with("SET") { "+OK¶" } else { ":1¶" });
            harness.now += SECOND / 400;
            if harness.found.checks.first().is_some_and(|probe| probe.due <= harness.now) {
                let probe = harness.found.checks.remove(0);
                probe.conclude(Some(&OwnedFrame::Integer(60_000)), &mut harness.found);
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
}
