use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{
    command::{Access, Spec},
    guard::{tables::OtherTallies, *},
};

pub static RULE: Rule = Rule {
    id: "noisy-service",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "One sender taking most of a busy server's time while others wait",
    harm: "Redis runs one command at a time, so every other app on the server slows down.",
    fix: "Slow the sender down with the limit that the finding offers, and then make the command cheaper.",
    details: "\
The sender must take `min_load` of the server's time, and twice as much as all others together. \
[Server time](monitoring.md#find-who-uses-the-servers-time) is [measured with INFO](managed.md). \
The offered limit leaves the sender about a tenth of the server's time. The figures and the limit are this \
proxy's, or with [a store](fleet.md) the fleet's; on a cluster the figures stay this proxy's.",
    example_config: "[rules.noisy-service]\nduration = \"1s\"\nmin_load = \"10%\"",
    bad: r#"meanwhile: GET page:1
for 5s: EVAL "local sum = 0 for i = 1, 30000 do sum = sum + i end return sum" 0"#,
    good: "meanwhile: GET page:1\nfor 3s: GET report:{n}",
    settings: &[MIN_LOAD, MIN_WAIT, DURATION],
    build: |settings| {
        Box::new(NoisyService {
            min_load: settings.number(&MIN_LOAD) as f64 / 100.0,
            min_wait: settings.time(&MIN_WAIT),
            duration: settings.time(&DURATION),
            streaks: RecentMap::new(1024, Duration::from_mins(5)),
            latest: Mutex::default(),
            other_proxies: OtherTallies::default(),
        })
    },
};

const MIN_LOAD: Setting = Setting {
    name: "min_load",
    default: Value::Percent(25),
    about: "What part of the server's time the sender must take",
};
const MIN_WAIT: Setting = Setting {
    name: "min_wait",
    default: Value::Time(Duration::from_millis(1)),
    about: "How much later than usual the others' replies must come, on average",
};
const DURATION: Setting = Setting {
    name: "duration",
    default: Value::Time(Duration::from_secs(5)),
    about: "How long that must last",
};

/// The part of the server's time that the offered limit leaves to the sender.
const OFFERED_LOAD: f64 = 0.1;
/// Comes just before the rate, which ends the finding's detail.
const OFFER: &str = "; a limit would be ";
/// Periods that are further apart than this are not one flood.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// What the rule's tally measures.
const LOAD: &str = "microseconds a second";

/// The rate that a finding of this rule offers as a limit.
pub fn offered_rate(detail: &str) -> Option<&str> {
    Some(detail.rsplit_once(OFFER)?.1)
}

struct NoisyService {
    min_load: f64,
    min_wait: Duration,
    duration: Duration,
    /// When each sender was last found to be noisy, and for how long it had been.
    streaks: RecentMap<(Instant, Duration)>,
    /// The latest load as the other proxies get it, and until when it holds.
    latest: Mutex<Option<(Instant, Tally)>>,
    other_proxies: OtherTallies,
}

impl Check for NoisyService {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Sample.only_if(spec.access != Access::Other)
    }

    fn sample(&self, cx: &mut RuleContext, _: &TimedReply, _: u32) {
        let Some(mut load) = cx.take_server_load() else { return };
        // Tallies do not tell a cluster's nodes apart.
        let proxies = match cx.client.node {
            0 => self.add_other_proxies(&mut load, &Origin::of(cx.client), cx.now),
            _ => "this proxy".into(),
        };
        if self.has_lasted(cx.client, &load, cx.now) {
            cx.flag(None, describe(&load, cx.command.name(), &proxies));
        }
    }

    fn tallies(&self, now: Instant) -> Option<Tallies> {
        let latest = self.latest.lock().clone().filter(|(until, _)| now <= *until);
        Some(latest.map(|(_, tally)| (LOAD.into(), tally)).into_iter().collect())
    }

    fn set_other_tallies(&self, others: Vec<Tallies>) {
        self.other_proxies.set(others);
    }
}

impl NoisyService {
    /// Notes this proxy's load, and adds that of the others. Returns the proxies in words.
    fn add_other_proxies(&self, load: &mut ServerLoad, origin: &Origin, now: Instant) -> String {
        let unit = load.period.as_secs_f64() / 1e6;
        let row = TallyRow::new(origin, (load.seconds / unit) as u64);
        let mut own = Tally::of([row.clone()]);
        own.total = own.total.saturating_add((load.others_seconds / unit) as u64);
        *self.latest.lock() = Some((now + load.period + LONGEST_PAUSE, own));

        let elsewhere = self.other_proxies.add_to(Tally::default(), LOAD);
        let same = elsewhere.rows().iter().find(|it| it.sender == row.sender);
        let seconds = same.map_or(0.0, |same| same.amount as f64 * unit);
        load.calls *= 1.0 + seconds / load.seconds;
        load.seconds += seconds;
        load.others_seconds += elsewhere.total as f64 * unit - seconds;
        self.other_proxies.proxies()
    }

    fn has_lasted(&self, client: &Client, load: &ServerLoad, now: Instant) -> bool {
        let is_noisy = load.part_of_time() >= self.min_load
            && load.seconds >= 2.0 * load.others_seconds
            && load.others_wait >= self.min_wait;
        let id = fingerprint_of((Origin::fingerprint(client), &client.endpoint, client.node));
        self.streaks.update(id, now, |streak| {
            let earlier =
                streak.take().filter(|&(end, _)| now <= end + load.period + LONGEST_PAUSE);
            let length = earlier.map_or(Duration::ZERO, |(_, length)| length) + load.period;
            *streak = (is_noisy && length < self.duration).then_some((now, length));
            is_noisy && length >= self.duration
        })
    }
}

fn describe(load: &ServerLoad, command: &str, proxies: &str) -> String {
    let (percent, wait) = (100.0 * load.part_of_time(), load.others_wait.as_secs_f64() * 1e3);
    let about = if load.is_rough { "roughly" } else { "about" };
    let shape = load.shape.as_ref().map(|shape| format!(" on {shape}")).unwrap_or_default();
    let rate = match load.calls * OFFERED_LOAD / load.seconds {
        per_second @ 5.0.. => format!("{per_second:.0}/s"),
        // A rate for each minute would let a whole minute's commands through at once.
        per_second => format!("1/{:.0}ms", 1e3 / per_second),
    };
    format!(
        "it takes {about} {percent:.0}% of the server's time through {proxies}, \
         mostly by {command}{shape}, while others wait {wait:.0} ms{OFFER}{rate}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    /// Each period has the sender's seconds, the others' seconds, and their wait in milliseconds.
    fn findings(periods: &[(f64, f64, u64)]) -> Vec<String> {
        run(Harness::of(&RULE, Action::Warn), periods).found.findings
    }

    fn run(mut harness: Harness, periods: &[(f64, f64, u64)]) -> Harness {
        let period = Duration::from_secs(2);
        for &(seconds, others_seconds, wait) in periods {
            harness.now += period;
            harness.found.load = Some(ServerLoad {
                period,
                seconds,
                others_seconds,
                others_wait: Duration::from_millis(wait),
                calls: 180.0,
                shape: Some("index:{id}".into()),
                is_rough: false,
            });
            harness.exchange("SORT_RO index:1", "*0¶");
        }
        harness
    }

    const FLOOD: (f64, f64, u64) = (1.8, 0.1, 71);

    #[test]
    fn the_finding_offers_the_rate_that_takes_a_tenth_of_the_time() {
        let [finding] = &findings(&[FLOOD; 3])[..] else { panic!("one finding was expected") };
        assert_eq!(
            finding,
            "noisy-service warn: it takes about 90% of the server's time through this proxy, \
             mostly by SORT_RO on index:{id}, while others wait 71 ms; a limit would be 10/s"
        );
        assert_eq!(offered_rate(finding), Some("10/s"));
    }

    #[test]
    fn the_load_through_other_proxies_counts() {
        let beside = |service: &str, elsewhere, own| {
            let [harness, mut other] = [(); 2].map(|()| Harness::of(&RULE, Action::Warn));
            other.client.service = (!service.is_empty()).then(|| service.into());
            let other = run(other, &[elsewhere]);
            let tallies = other.policy.rules()[0].check.tallies(other.now).unwrap();
            harness.policy.rules()[0].check.set_other_tallies(vec![tallies]);
            run(harness, &[own; 3]).found.findings
        };
        let (half, bystander) = ((0.4, 0.05, 71), (0.6, 0.0, 71));
        assert!(findings(&[half; 3]).is_empty() && !findings(&[bystander; 3]).is_empty());
        assert!(beside("", half, half)[0].contains("40% of the server's time through 2 proxies"));
        assert!(beside("reports", (1.3, 0.0, 71), bystander).is_empty());
    }

    #[test]
    fn an_idle_server_an_even_load_no_waiting_and_bursts_are_quiet() {
        let (idle, even, no_wait) = ((0.2, 0.0, 71), (1.0, 0.9, 71), (1.8, 0.1, 0));
        for periods in [[idle; 5], [even; 5], [no_wait; 5], [FLOOD, FLOOD, idle, FLOOD, FLOOD]] {
            assert_eq!(findings(&periods), [""; 0], "{periods:?}");
        }
    }
}
