use std::time::Duration;

use redis_protocol::resp2::types::OwnedFrame;

use crate::{
    command::{Access, Change, Effect, Expiry, Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "missing-ttl",
    default: Action::Rewrite,
    actions: &[Action::Warn, Action::Rewrite, Action::Block],
    summary: "A write that would leave a key under a [[ttl]] prefix without expiry",
    harm: "Keys that never expire pile up until Redis evicts something that matters or refuses writes.",
    fix: "Give the key its expiry in the app: SET with EX, or EXPIRE in the same pipeline.",
    details: "\
With `rewrite` the key has the policy's TTL by the time the write is answered, or for a counter, a second later. `warn` only reports. \
`block` refuses a write of the SET family that names no expiry, and attaches the TTL for the rest. \
Without a `[[ttl]]` policy the rule does nothing.",
    example_config: "[[ttl]]\nprefix = \"cache:\"\nttl = \"5m\"",
    bad: "SET cache:home page",
    good: "SET cache:home page EX 300",
    settings: &[],
    build: |_| {
        Box::new(MissingTtl { checked_shapes: RecentMap::new(4096, Duration::from_secs(1)) })
    },
};

/// How long an app may take to follow a write with its own EXPIRE.
const GRACE: Duration = Duration::from_secs(2);

struct MissingTtl {
    checked_shapes: RecentMap<()>,
}

impl Check for MissingTtl {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::RequestUnderTtl.only_if(spec.effect != Effect::None || spec.role == Role::Unknown)
    }

    fn request(&self, cx: &mut RuleContext) {
        let Some((key, policy)) = covered_write(cx) else { return };
        let (command, client) = (cx.command, cx.client);
        let names_no_expiry =
            command.set_options().is_some_and(|set| set.expiry == Expiry::Unnamed);
        let attaches = cx.attaches_ttls;
        // The app's own EXPIRE may follow, and must find the key as the app left it.
        let waits = client.in_transaction || policy.is_some_and(|policy| !policy.grace.is_zero());
        // Where no reply shows the write, another connection with the same login follows it up.
        let can_follow_up =
            client.replies != Replies::Uncounted || (client.user.is_some() && client.db.is_some());
        let may_append = command.name() == "SET" && !(waits && can_follow_up);
        if names_no_expiry && (cx.action() == Action::Block || !attaches) {
            cx.flag(Some(key), "the write names no expiry");
        } else if !attaches {
            self.check_later(cx, key);
        } else if let Some(policy) = policy.filter(|_| names_no_expiry && may_append) {
            cx.flag(Some(key), policy.attached());
            cx.rewrite(Rewrite::AppendExpiry(policy.millis_for(key)));
        } else if can_follow_up {
            cx.rewrite(Rewrite::AttachExpiry);
        } else {
            let detail =
                "no TTL could be attached, since this connection's user or database is not known";
            cx.flag_as(Action::Warn, Some(key), detail);
        }
    }
}

impl MissingTtl {
    /// Only the server knows whether the key had an expiry, so ask it about one key of each shape.
    fn check_later(&self, cx: &mut RuleContext, key: &[u8]) {
        let action = cx.action().min(Action::Rewrite);
        if self.checked_shapes.is_new_shape(cx.client.db, key, cx.now) {
            cx.confirm_later(Some(key), GRACE, &[b"PTTL", key], move |ttl, pending| {
                pending.action = action;
                (ttl == Some(&OwnedFrame::Integer(-1)))
                    .then(|| "the write left the key without expiry".into())
            });
        }
    }
}

/// The first key that the command may leave without expiry under a policy, and that policy unless
/// it depends on a database that is not known yet.
fn covered_write<'a>(cx: &RuleContext<'a, '_>) -> Option<(&'a [u8], Option<&'a TtlPolicy>)> {
    let (ttls, mut found) = (&cx.ttls, None);
    cx.command.for_each_change(None, |key, change| {
        let db = match change {
            _ if found.is_some() => return,
            Change::Settled => return,
            Change::Received { db: db @ Some(_), .. } => db,
            _ => cx.client.db,
        };
        let policy = ttls.covering(db, key);
        found =
            (policy.is_some() || (db.is_none() && ttls.may_cover(key))).then_some((key, policy));
    });
    found.filter(|_| cx.access() == Access::Write)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn a_plain_set_gains_an_option_and_other_writes_a_later_pexpire() {
        let mut harness = Harness::of(&RULE, Action::Rewrite);
        for (line, rewrite) in [
            ("SET cache:a v NX GET", Some(Rewrite::AppendExpiry(60_000))),
            ("SET cache:a v KEEPTTL", Some(Rewrite::AttachExpiry)),
            ("MSET other 1 cache:a 2", Some(Rewrite::AttachExpiry)),
            ("EVAL redis.call('incr',KEYS[1]) 1 cache:a", Some(Rewrite::AttachExpiry)),
            ("EVAL redis.call('get',KEYS[1]) 1 cache:a", None),
            ("SET cache:a v EX 5", None),
            ("SUNIONSTORE other cache:a", None),
        ] {
            assert_eq!(harness.send(line).rewrite, rewrite, "{line}");
        }
    }

    #[test]
    fn block_refuses_only_the_set_family() {
        let mut harness = Harness::of(&RULE, Action::Block);
        assert!(harness.send("GETSET cache:a v").refusal.is_some());
        assert_eq!(harness.send("HSET cache:a f v").rewrite, Some(Rewrite::AttachExpiry));
    }

    #[test]
    fn warn_believes_the_server() {
        for (ttl, findings) in [(-1, 1), (5000, 0), (-2, 0)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            assert_eq!(harness.send("HSET cache:1 f v").rewrite, None);
            harness.send("HSET cache:2 f v");
            harness.answer_checks(ttl);
            assert_eq!(harness.found.findings.len(), findings);
        }
    }
}
