use std::time::Duration;

use crate::{
    command::Spec,
    guard::{
        detectors::growth::{Collection, Growth, Measure},
        *,
    },
};

pub static RULE: Rule = Rule {
    id: "unacked-messages",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A consumer group that reads with XREADGROUP and never sends XACK",
    harm: "Redis keeps a record of each unacknowledged entry, which trimming the stream does not free.",
    fix: "Send XACK once an entry is handled, or read with NOACK if entries are never retried.",
    details: "\
Each time about a tenth of `max_pending` has been delivered, the rule sends XPENDING, and reports the group if its \
pending entries are over the limit and have grown. It ignores a group for which anyone has sent XACK in the last \
ten minutes.",
    example_config: "[rules.unacked-messages]\nmax_pending = 1000",
    bad: "\
XGROUP CREATE orders billing 0 MKSTREAM
1500 times: XADD orders * id {n}
15 times: XREADGROUP GROUP billing worker COUNT 100 STREAMS orders >",
    good: "\
XGROUP CREATE orders billing 0 MKSTREAM
1500 times: XADD orders {n}-0 id {n}
15 times: XREADGROUP GROUP billing worker COUNT 100 STREAMS orders >
1500 times: XACK orders billing {n}-0",
    settings: &[MAX_PENDING],
    build: |settings| Box::new(UnackedMessages(Growth::new(settings.number(&MAX_PENDING)))),
};

const MAX_PENDING: Setting = Setting {
    name: "max_pending",
    default: Value::Count(100_000),
    about: "The most pending entries in a group that nobody acknowledges",
};

const PENDING: Measure = Measure {
    command: "XPENDING",
    expiry_is_a_bound: false,
    detail: |count| format!("a consumer group has {count} pending entries, and acknowledges none"),
};

const ACK_LASTS: Duration = Duration::from_mins(10);
/// An entry with one field is five values of a reply. Larger entries only bring the check forward.
const VALUES_PER_ENTRY: u64 = 5;
/// A sample could miss the few large reads of a batch job, so all with this many values count.
const LARGE_REPLY: u64 = 500;
const MAX_STREAMS: usize = 16;

struct UnackedMessages(Growth);

impl Check for UnackedMessages {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.name {
            "XREADGROUP" => vec![
                Trigger::Sample,
                Trigger::LargeReply { bytes: usize::MAX, elements: LARGE_REPLY },
            ],
            name => Trigger::Request.only_if(matches!(name, "XACK" | "XACKDEL")),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        if let Some(key) = cx.command.first_key() {
            self.0.removed(cx, Collection { key, part: cx.command.arg(2) }, ACK_LASTS);
        }
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if timed.reply.element_count >= LARGE_REPLY {
            self.delivered(cx, timed.reply.element_count / VALUES_PER_ENTRY);
        }
    }

    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        if timed.reply.element_count < LARGE_REPLY {
            self.delivered(cx, timed.reply.element_count / VALUES_PER_ENTRY * u64::from(weight));
        }
    }
}

impl UnackedMessages {
    fn delivered(&self, cx: &mut RuleContext, entries: u64) {
        let command = cx.command;
        let first_key = command.key_positions().next().unwrap_or(0);
        let option = |name| {
            let options = command.option_positions(1, &[("GROUP", 2)]);
            options.take_while(|&at| at < first_key).find(|&at| command.is_option(at, name))
        };
        let Some(group) = option("GROUP").filter(|_| entries > 0 && option("NOACK").is_none())
        else {
            return;
        };
        for key in command.keys().take(MAX_STREAMS) {
            self.0.added(cx, Collection { key, part: command.arg(group + 1) }, entries, &PENDING);
        }
    }
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp2::types::OwnedFrame::{Array, Integer};

    use super::*;
    use crate::{guard::testing::Harness, resp::Reply};

    #[test]
    fn only_the_groups_own_acknowledgement_counts() {
        for (options, then, findings) in [
            ("GROUP g c", "PING", 1),
            ("COUNT 9 GROUP g NOACK", "XACK s other 1-1", 1),
            ("GROUP g c", "XACK s g 1-1", 0),
            ("GROUP g c NOACK", "PING", 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            let reply = Reply::measured(b"*1\r\n", 1 << 20, 150_000 * VALUES_PER_ENTRY);
            let line = format!("XREADGROUP {options} STREAMS s >");
            let words: Vec<_> = line.split(' ').collect();
            harness.judge(&words, Some(TimedReply { reply, latency: Duration::ZERO }));
            harness.send(then);
            harness.answer_checks_with(&Array(vec![Integer(150_000)]));
            assert_eq!(harness.found.findings.len(), findings, "{line}; {then}");
        }
    }
}
