use std::time::Duration;

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Change, Effect, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "ttl-escaped",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "RENAME or COPY carries an expiry from under a [[ttl]] prefix to a key with no policy",
    harm: "A key that looks permanent disappears when the old TTL runs out.",
    fix: "Follow the command with PERSIST or EXPIRE on the new key, whichever you mean.",
    details: "\
An expiry that is known to be the app's stays with the key, and the rule asks the server a moment later whether it is \
still there. Any other may be a policy's, so the proxy drops it and reports that; see [TTL policies](ttl.md).",
    example_config: "[[ttl]]\nprefix = \"cache:\"\nttl = \"5m\"",
    bad: "SET cache:draft text EX 300\nRENAME cache:draft article",
    good: "SET cache:draft text EX 300\nRENAME cache:draft article\nPERSIST article",
    settings: &[],
    build: |_| Box::new(TtlEscaped { checked_shapes: RecentMap::new(4096, DELAY) }),
};

const DELAY: Duration = Duration::from_secs(1);

struct TtlEscaped {
    checked_shapes: RecentMap<()>,
}

impl Check for TtlEscaped {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.effect {
            Effect::Renames | Effect::Copies => vec![Trigger::RequestUnderTtl, Trigger::Watched],
            _ => Vec::new(),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        cx.watch_reply();
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let (RuleInput { command, client, now, .. }, ttls) = (**cx, &cx.ttls);
        if command.first_key().is_none_or(|source| ttls.covering(client.db, source).is_none()) {
            return;
        }
        command.for_each_change(Some(&timed.reply), |key, change| {
            let Change::Received { db, .. } = change else { return };
            let in_same_db = db.is_none() || db == client.db;
            if in_same_db
                && ttls.covering(client.db, key).is_none()
                && self.checked_shapes.is_new_shape(client.db, key, now)
            {
                cx.confirm_later(Some(key), DELAY, &[b"PTTL", key], |ttl, _| {
                    matches!(ttl, Some(OwnedFrame::Integer(1..)))
                        .then(|| "the new key kept the expiry of a key under a TTL policy".into())
                });
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_an_expiry_that_really_left_the_prefix_counts() {
        for (line, reply, ttl, findings) in [
            ("RENAME cache:a kept", "+OK¶", 900, 1),
            ("RENAME cache:a kept", "+OK¶", -1, 0),
            ("COPY cache:a kept", ":0¶", 900, 0),
            ("RENAME cache:a cache:b", "+OK¶", 900, 0),
            ("RENAME a kept", "+OK¶", 900, 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            harness.exchange(line, reply);
            harness.answer_checks(ttl);
            assert_eq!(harness.found.findings.len(), findings, "{line}");
        }
    }
}
