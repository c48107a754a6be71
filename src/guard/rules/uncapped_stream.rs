use std::time::Duration;

use crate::{
    command::{Command, Elements, Spec},
    guard::{
        detectors::growth::{Collection, Growth, Measure},
        *,
    },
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
it if it is over the limit and has grown. It ignores a stream that anyone has trimmed or deleted from in the last \
day, and one under a `[[ttl]]` policy.",
    example_config: "[rules.uncapped-stream]\nmax_length = 1000",
    bad: "1500 times: XADD events * order {n}",
    good: "1500 times: XADD events MAXLEN ~ 1000 * order {n}",
    settings: &[MAX_LENGTH],
    build: |settings| Box::new(UncappedStream(Growth::new(settings.number(&MAX_LENGTH)))),
};

const MAX_LENGTH: Setting = Setting {
    name: "max_length",
    default: Value::Count(100_000),
    about: "The most entries in a stream that nobody trims",
};

const STREAM: Measure = Measure {
    command: "XLEN",
    expiry_is_a_bound: false,
    detail: |length| format!("the stream has grown to {length} entries, and nothing trims it"),
};

/// A nightly trim is enough.
const TRIM_LASTS: Duration = Duration::from_hours(25);

struct UncappedStream(Growth);

impl Check for UncappedStream {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.elements() {
            _ if !spec.name.starts_with('X') => Vec::new(),
            Elements::Adds => vec![Trigger::Sample],
            // A sample could miss a rare trim.
            elements => Trigger::Request.only_if(elements == Elements::Removes),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        if let Some(key) = cx.command.first_key() {
            self.0.removed(cx, Collection::whole(key), TRIM_LASTS);
        }
    }

    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        let Some(key) = cx.command.first_key() else { return };
        if names_cap(&cx.command) {
            self.request(cx);
        } else if !timed.reply.is_error() && cx.ttls.covering(cx.client.db, key).is_none() {
            self.0.added(cx, Collection::whole(key), weight.into(), &STREAM);
        }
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
            harness.now += detectors::growth::DELAY;
        }
    }

    #[test]
    fn a_trim_counts_even_while_the_check_waits() {
        for (then, findings) in [("XLEN s", 1), ("XTRIM s MINID 1", 0), ("XDEL s 1-1", 0)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            add(&mut harness, "XADD s * f v", 150_000);
            harness.send(then);
            harness.answer_checks(150_000);
            assert_eq!(harness.found.findings.len(), findings, "{then}");
        }
    }
}
