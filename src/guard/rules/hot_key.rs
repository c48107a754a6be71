use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{
    command::{Keys, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "hot-key",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "One key taking a large share of heavy traffic",
    harm: "One thread of one server serves all commands for a key, so more shards do not spread its load.",
    fix: "Keep a copy in the app for a second or so, or split the key into several.",
    details: "\
The rate and the share are estimated from a sample of the commands that name a key. Both must hold through each \
fifth of `duration`, so a short burst, such as filling one list, is not reported.",
    example_config: "[rules.hot-key]\nmin_rate = 100\nduration = \"2s\"",
    bad: "for 5s: GET flags",
    good: "for 5s: GET flags:copy:{1..16}",
    settings: &[MIN_RATE, MIN_SHARE, DURATION],
    build: |settings| {
        let duration = settings.time(&DURATION).max(Duration::from_millis(SLICES.into()));
        Box::new(HotKey {
            min_rate: settings.number(&MIN_RATE),
            min_share: settings.number(&MIN_SHARE),
            slice: duration / SLICES,
            traffic: Mutex::default(),
            keys: RecentMap::new(4096, duration),
        })
    },
};

const MIN_RATE: Setting = Setting {
    name: "min_rate",
    default: Value::Count(10_000),
    about: "How many commands a second the key must get",
};
const MIN_SHARE: Setting = Setting {
    name: "min_share",
    default: Value::Percent(25),
    about: "What share of the traffic the key must get",
};
const DURATION: Setting = Setting {
    name: "duration",
    default: Value::Time(Duration::from_secs(5)),
    about: "How long the key must stay hot",
};

const SLICES: u32 = 5;

struct HotKey {
    min_rate: u64,
    min_share: u64,
    slice: Duration,
    traffic: Mutex<Traffic>,
    keys: RecentMap<KeyTraffic>,
}

#[derive(Default)]
struct Traffic {
    start: Option<Instant>,
    commands: Count,
    commands_in_previous_slice: u64,
}

#[derive(Default)]
struct KeyTraffic {
    commands: Count,
    hot_slices: u32,
}

#[derive(Default)]
struct Count {
    slice: u128,
    value: u64,
}

impl Check for HotKey {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Sample.only_if(!matches!(spec.keys, Keys::None | Keys::Pattern))
    }

    fn sample(&self, cx: &mut RuleContext, _: &TimedReply, weight: u32) {
        let Some(key) = cx.command.first_key() else { return };
        let (slice, total) = self.traffic.lock().add(weight, cx.now, self.slice);
        let hot = self.keys.update(fingerprint(cx.client.db, key), cx.now, |entry| {
            let entry = entry.get_or_insert_default();
            let commands = entry.commands.add(weight, slice)?;
            let rate = (commands as f64 / self.slice.as_secs_f64()) as u64;
            let share = (commands * 100 / total.max(1)).min(100);
            let is_hot = rate >= self.min_rate && share >= self.min_share;
            entry.hot_slices = if is_hot { entry.hot_slices + 1 } else { 0 };
            (is_hot && entry.hot_slices.is_multiple_of(SLICES)).then_some((rate, share))
        });
        if let Some((rate, share)) = hot {
            let detail = format_args!(
                "one key gets about {rate} commands a second, {share}% of this proxy's traffic"
            );
            cx.flag(Some(key), detail);
        }
    }
}

impl Traffic {
    /// Returns the present slice, and the commands in the one before.
    fn add(&mut self, weight: u32, now: Instant, slice: Duration) -> (u128, u64) {
        let elapsed = now.saturating_duration_since(*self.start.get_or_insert(now));
        if let Some(previous) = self.commands.add(weight, elapsed.as_nanos() / slice.as_nanos()) {
            self.commands_in_previous_slice = previous;
        }
        (self.commands.slice, self.commands_in_previous_slice)
    }
}

impl Count {
    /// If this starts a new slice, returns the count of the one before.
    fn add(&mut self, weight: u32, slice: u128) -> Option<u64> {
        let ended = (slice > self.slice).then(|| {
            let old = std::mem::replace(self, Self { slice, value: 0 });
            if old.slice + 1 == slice { old.value } else { 0 }
        });
        self.value += u64::from(weight);
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    /// Each second has the key's commands, and those of keys that are used once.
    fn findings(seconds: &[(u32, u32)]) -> Vec<String> {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.weight = 1000;
        for (second, &(hot, others)) in seconds.iter().chain(&[(1000, 0)]).enumerate() {
            for _ in 0..hot / 1000 {
                harness.exchange("GET flags", "_¶");
            }
            for other in 0..others / 1000 {
                harness.exchange(&format!("GET user:{second}:{other}"), "_¶");
            }
            harness.now += Duration::from_secs(1);
        }
        harness.found.findings
    }

    #[test]
    fn the_finding_gives_the_rate_and_the_share() {
        assert_eq!(
            findings(&[(20_000, 30_000); 6]),
            [
                "hot-key warn: one key gets about 20000 commands a second, 40% of this proxy's traffic"
            ]
        );
    }

    #[test]
    fn light_traffic_a_small_share_and_bursts_are_quiet() {
        let (hot, idle) = ((90_000, 0), (0, 0));
        for seconds in [[(9000, 0); 7], [(20_000, 70_000); 7], [hot, hot, hot, idle, hot, hot, hot]]
        {
            assert_eq!(findings(&seconds), [""; 0], "{seconds:?}");
        }
    }
}
