use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{
    command::{Condition, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "cache-stampede",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "Many clients miss one key together and then each write it",
    harm: "Whenever the key expires, all of them recompute it at once, and the database behind the cache takes that load.",
    fix: "Let one client recompute it, under a SET NX lock, or refresh it before it expires.",
    details: "\
The rule counts connections: those whose GET finds nothing before anyone writes the key, and those that then SET \
it with no condition. Under heavy traffic it follows an eighth of the keys, a different eighth every ten seconds, \
and sees only a sample of the writes that name no expiry.",
    example_config: "",
    bad: "20 clients: GET page:home\n20 clients: SET page:home html EX 60",
    good: "\
20 clients: GET page:home
20 clients: SET page:home:lock {n} NX EX 10
SET page:home html EX 60",
    settings: &[MIN_CLIENTS, WINDOW],
    build: |settings| {
        let window = settings.time(&WINDOW);
        Box::new(CacheStampede {
            min_clients: settings.number(&MIN_CLIENTS).clamp(2, 100) as u32,
            window,
            last_misses: (0..16_384).map(|_| AtomicU64::new(0)).collect(),
            misses_by_key: RecentMap::new(4096, window),
        })
    },
};

const MIN_CLIENTS: Setting = Setting {
    name: "min_clients",
    default: Value::Count(10),
    about: "How many connections make a stampede, from 2 to 100",
};
const WINDOW: Setting = Setting {
    name: "window",
    default: Value::Time(Duration::from_secs(10)),
    about: "The longest from the first miss to the last write",
};

/// The low bits of a last miss: the connection's [`client_bit`], and whether another missed before it.
const CLIENT_BIT: u64 = 0x7f;
const CONTENDED: u64 = 0x80;
const KEY: u64 = !(CLIENT_BIT | CONTENDED);

struct CacheStampede {
    min_clients: u32,
    window: Duration,
    /// The latest miss of some keys. Only a key that a second connection misses costs a lock.
    last_misses: Box<[AtomicU64]>,
    misses_by_key: RecentMap<Misses>,
}

/// The connections that missed one key, and those that then wrote it, each as a [`client_bit`].
struct Misses {
    since: Instant,
    missed: u128,
    wrote: u128,
}

impl Check for CacheStampede {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.name {
            "GET" | "GETEX" => vec![Trigger::Miss, Trigger::Sample],
            "SET" => vec![Trigger::SetOptions, Trigger::Sample],
            name => Trigger::SetOptions.only_if(matches!(name, "SETEX" | "PSETEX")),
        }
    }

    /// Counts a write.
    fn request(&self, cx: &mut RuleContext) {
        let Some((key, slot)) = self.follow(cx) else { return };
        let last = slot.load(Relaxed);
        if last & KEY != key & KEY {
            return;
        }
        let is_plain = |cx: &RuleContext| {
            let set = cx.command.set_options();
            set.is_some_and(|set| set.condition == Condition::Always) && !cx.client.watching
        };
        if last & CONTENDED == 0 || !is_plain(cx) {
            return slot.store(0, Relaxed);
        }
        let counts = self.misses_by_key.update(key, cx.now, |entry| {
            entry.take_if(|misses| {
                self.is_over(misses, cx.now) || misses.missed.count_ones() < self.min_clients
            });
            let misses = entry.as_mut()?;
            misses.wrote |= 1 << client_bit(cx.client);
            let counts = (misses.missed.count_ones(), misses.wrote.count_ones());
            entry.take_if(|_| counts.1 >= self.min_clients);
            Some(counts)
        });
        match counts {
            Some((_, wrote)) if wrote < self.min_clients => return,
            Some((missed, wrote)) => cx.flag(
                cx.command.first_key(),
                format_args!("{missed} connections missed the key together, and {wrote} or more then wrote it"),
            ),
            None => {}
        }
        slot.store(0, Relaxed);
    }

    /// Counts a miss.
    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let Some((key, slot)) = self.follow(cx).filter(|_| timed.reply.is_nil()) else { return };
        let (last, client_bit) = (slot.load(Relaxed), client_bit(cx.client));
        if last & KEY != key & KEY {
            return slot.store(key & KEY | client_bit, Relaxed);
        } else if last & CLIENT_BIT == client_bit {
            return;
        }
        slot.store(key & KEY | CONTENDED | client_bit, Relaxed);
        self.misses_by_key.update(key, cx.now, |entry| {
            entry.take_if(|misses| self.is_over(misses, cx.now));
            let first = Misses { since: cx.now, missed: 1 << (last & CLIENT_BIT), wrote: 0 };
            entry.get_or_insert(first).missed |= 1 << client_bit;
        });
    }

    fn sample(&self, cx: &mut RuleContext, _: &TimedReply, _weight: u32) {
        if cx.command.name() == "SET" && cx.command.arg_count() == 3 {
            self.request(cx);
        }
    }
}

impl CacheStampede {
    /// The key's fingerprint and its place among the last misses, if it is followed at present.
    #[inline]
    fn follow(&self, cx: &RuleContext) -> Option<(u64, &AtomicU64)> {
        let key = cx.command.first_key().filter(|key| cx.key_sample.includes(key))?;
        let key = fingerprint(cx.client.db, key);
        Some((key, &self.last_misses[key as usize & (self.last_misses.len() - 1)]))
    }

    fn is_over(&self, misses: &Misses, now: Instant) -> bool {
        now.saturating_duration_since(misses.since) > self.window
    }
}

/// Connections that share a bit count as one, which can only hide a finding.
fn client_bit(client: &Client) -> u64 {
    client.id & CLIENT_BIT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    fn each(harness: &mut Harness, clients: u64, exchanges: &[(&str, &str)]) {
        for id in 0..clients {
            harness.client.id = id;
            exchanges.iter().for_each(|(line, reply)| drop(harness.exchange(line, reply)));
        }
    }

    const MISS: (&str, &str) = ("GET page", "$-1¶");

    #[test]
    fn many_must_miss_and_many_must_write() {
        for (missing, writing, write, findings) in [
            (10, 10, "SET page v EX 60", 1),
            (30, 30, "SETEX page 60 v", 1),
            (10, 10, "SET page v", 1),
            (9, 30, "SET page v EX 60", 0),
            (30, 9, "SET page v EX 60", 0),
            (30, 30, "SET page v NX EX 60", 0),
            (30, 30, "SET other v EX 60", 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            each(&mut harness, missing, &[MISS, MISS]);
            each(&mut harness, writing, &[(write, "+OK¶"), (write, "+OK¶")]);
            assert_eq!(harness.found.findings.len(), findings, "{missing}, {writing}: {write}");
        }
    }

    #[test]
    fn clients_that_take_turns_or_come_late_are_no_stampede() {
        let (mut harness, write) = (Harness::of(&RULE, Action::Warn), ("SET page v EX 60", "+OK¶"));
        each(&mut harness, 50, &[MISS, write, ("DEL page", ":1¶")]);
        each(&mut harness, 50, &[MISS]);
        harness.now += Duration::from_secs(11);
        each(&mut harness, 50, &[write]);
        assert_eq!(harness.found.findings.len(), 0);
    }

    #[test]
    fn under_heavy_traffic_every_key_is_followed_in_turn() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        harness.weight = 500;
        for _ in 0..8 {
            harness.exchange("GET other", "$1¶v¶");
            each(&mut harness, 10, &[MISS]);
            each(&mut harness, 10, &[("SET page v EX 1", "+OK¶")]);
            harness.now += Duration::from_secs(10);
        }
        assert_eq!(harness.found.findings.len(), 1);
    }
}
