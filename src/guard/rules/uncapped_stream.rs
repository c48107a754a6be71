use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Command, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "uncapped-stream",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A long stream that keeps growing: XADD with no MAXLEN or MINID, and no trim",
    harm: "Reading and acknowledging remove nothing from a stream, so it grows until Redis is out of memory.",
    fix: "Add MAXLEN ~ <count> or MINID ~ <id> to XADD, or run XTRIM regularly.",
    details: "\
Each time a tenth of `max_length` has been added, the rule asks the server for the stream's length, and reports \
it if it is over the limit and has grown. It leaves alone a stream that it has seen anyone trim or delete from, \
and one under a `[[ttl]]` policy.",
    example_config: "[rules.uncapped-stream]\nmax_length = 1000",
    bad: "1500 times: XADD events * order {n}",
    good: "1500 times: XADD events MAXLEN ~ 1000 * order {n}",
    settings: &[MAX_LENGTH],
    build: |settings| {
        Box::new(UncappedStream {
            max_length: settings.number(&MAX_LENGTH),
            streams: RecentMap::new(4096, Duration::from_secs(24 * 3600)),
        })
    },
};

const MAX_LENGTH: Setting = Setting {
    name: "max_length",
    default: Value::Count(100_000),
    about: "The most entries in a stream that nobody trims",
};

/// Lets a burst end, and its trim arrive.
const DELAY: Duration = Duration::from_secs(2);

struct UncappedStream {
    max_length: u64,
    streams: RecentMap<Arc<Mutex<Stream>>>,
}

#[derive(Default)]
struct Stream {
    is_trimmed: bool,
    added: u64,
    /// What `added` was at the latest probe, and when that was due.
    probed: Option<(u64, Instant)>,
    length: Option<u64>,
}

impl Check for UncappedStream {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.name {
            "XADD" => vec![Trigger::Sample],
            // A trim may be rare, so none is left to chance.
            name => {
                Trigger::Request.only_if(matches!(name, "XTRIM" | "XDEL" | "XDELEX" | "XACKDEL"))
            }
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        if let Some(key) = cx.command.first_key() {
            self.stream(cx, key).lock().is_trimmed = true;
        }
    }

    fn sample(&self, cx: &mut RuleContext, answer: &TimedReply, weight: u32) {
        let Some(key) = cx.command.first_key() else { return };
        if answer.reply.is_error() || cx.policy.ttls.covering(cx.client.db, key).is_some() {
            return;
        }
        let (shared, max_length) = (self.stream(cx, key), self.max_length);
        let mut stream = shared.lock();
        stream.is_trimmed |= names_cap(&cx.command);
        stream.added += u64::from(weight);
        let (added_then, due) = stream.probed.unwrap_or((0, cx.now));
        if stream.is_trimmed || stream.added - added_then < max_length / 10 || cx.now < due {
            return;
        }
        stream.probed = Some((stream.added, cx.now + DELAY));
        drop(stream);
        cx.confirm_later(Some(key), DELAY, &[b"XLEN", key], move |length, _| {
            let &OwnedFrame::Integer(length) = length? else { return None };
            let length = u64::try_from(length).ok()?;
            (shared.lock().has_grown_to(length) && length > max_length)
                .then(|| format!("the stream has grown to {length} entries, and nothing trims it"))
        });
    }
}

impl UncappedStream {
    fn stream(&self, cx: &RuleContext, key: &[u8]) -> Arc<Mutex<Stream>> {
        let key = fingerprint(cx.client.db, key);
        self.streams.update(key, cx.now, |stream| stream.get_or_insert_default().clone())
    }
}

impl Stream {
    /// A stream that is trimmed out of sight, as by a script, is long but holds its length.
    fn has_grown_to(&mut self, length: u64) -> bool {
        let grew = match self.length.replace(length) {
            Some(before) => length > before + before / 100,
            None => self.added >= length / 2,
        };
        grew && !self.is_trimmed
    }
}

fn names_cap(command: &Command) -> bool {
    const BEFORE_CAP: &[&str] = &["NOMKSTREAM", "KEEPREF", "DELREF", "ACKED", "IDMP", "IDMPAUTO"];
    let mut options = command.option_positions(2, &[("IDMP", 2), ("IDMPAUTO", 1)]);
    let next = options.find(|&at| !command.is_any_option(at, BEFORE_CAP));
    next.is_some_and(|at| command.is_any_option(at, &["MAXLEN", "MINID"]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    fn add(harness: &mut Harness, line: &str, entries: u32) {
        harness.weight = entries;
        harness.exchange(line, "$3¶1-1¶");
    }

    #[test]
    fn a_cap_is_read_by_position() {
        for (line, checks) in [
            ("XADD s * MAXLEN 5", 1),
            ("XADD s IDMP MAXLEN MINID * f v", 1),
            ("XADD s maxlen ~ 5 * f v", 0),
            ("XADD s NOMKSTREAM ACKED MINID 5 * f v", 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            add(&mut harness, line, 10_000);
            add(&mut harness, line, 10_000);
            assert_eq!(harness.found.checks.len(), checks, "{line}");
        }
    }

    #[test]
    fn a_long_stream_must_also_grow() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for (length, findings) in [(500_000, 0), (500_040, 0), (510_000, 1)] {
            add(&mut harness, "XADD s * f v", 10_000);
            harness.answer_checks(length);
            assert_eq!(harness.found.findings.len(), findings, "{length}");
            harness.now += DELAY;
        }
    }

    #[test]
    fn a_trim_counts_even_while_the_question_waits() {
        for (then, findings) in [("XLEN s", 1), ("XTRIM s MINID 1", 0), ("XDEL s 1-1", 0)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            add(&mut harness, "XADD s * f v", 150_000);
            harness.send(then);
            harness.answer_checks(150_000);
            assert_eq!(harness.found.findings.len(), findings, "{then}");
        }
    }
}
