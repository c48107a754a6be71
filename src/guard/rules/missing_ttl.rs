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
With `rewrite` the key has the policy's TTL by the time the write is answered. `warn` only reports. \
`block` refuses a write of the SET family that names no expiry, and attaches the TTL for the rest. \
Without a `[[ttl]]` policy the rule does nothing.",
    example_config: "[[ttl]]\nprefix = \"cache:\"\nttl = \"5m\"",
    bad: "SET cache:home page",
    good: "SET cache:home page EX 300",
    settings: &[],
    build: |_| Box::new(MissingTtl { probed_shapes: RecentMap::new(4096, Duration::from_secs(1)) }),
};

/// How long an app may take to follow a write with its own EXPIRE.
const GRACE: Duration = Duration::from_secs(2);

struct MissingTtl {
    probed_shapes: RecentMap<()>,
}

impl Check for MissingTtl {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::RequestUnderTtl.only_if(spec.effect != Effect::None || spec.role == Role::Unknown)
    }

    fn request(&self, case: &mut Case) {
        let Some((key, policy)) = covered_write(case) else { return };
        let (command, client) = (case.command, case.client);
        let names_no_expiry =
            command.set_options().is_some_and(|set| set.expiry == Expiry::Unnamed);
        let attaches = case.policy.attaches_ttls();
        // In a transaction the app's own EXPIRE may follow, and must find the key as it left it.
        let may_append = command.name() == "SET"
            && (!client.in_transaction || client.replies != Replies::Counted);
        if names_no_expiry && (case.action() == Action::Block || !attaches) {
            case.flag(Some(key), "the write names no expiry");
        } else if !attaches {
            self.check_later(case, key);
        } else if let Some(policy) = policy.filter(|_| names_no_expiry && may_append) {
            case.flag(Some(key), policy.attached());
            case.rewrite(Rewrite::AppendExpiry(policy.draw_millis()));
        } else if client.replies == Replies::Counted {
            case.rewrite(Rewrite::AttachExpiry);
        } else {
            let detail =
                "no TTL could be attached, since this connection's replies are off or uncounted";
            case.flag_as(Action::Warn, Some(key), detail);
        }
    }
}

impl MissingTtl {
    /// Only the server knows whether the key had an expiry, so ask it about one key of each shape.
    fn check_later(&self, case: &mut Case, key: &[u8]) {
        let action = case.action().min(Action::Rewrite);
        if self.probed_shapes.is_new_shape(case.client.db, key, case.now) {
            case.probe(Some(key), GRACE, &[b"PTTL", key], move |ttl, suspicion| {
                suspicion.action = action;
                (ttl == Some(&OwnedFrame::Integer(-1)))
                    .then(|| "the write left the key without expiry".into())
            });
        }
    }
}

/// The first key that the command may leave without expiry under a policy, and that policy unless
/// it depends on a database that is not known yet.
fn covered_write<'a>(case: &Case<'a, '_>) -> Option<(&'a [u8], Option<&'a TtlPolicy>)> {
    let (ttls, mut found) = (&case.policy.ttls, None);
    case.command.for_each_change(None, |key, change| {
        let db = match change {
            _ if found.is_some() => return,
            Change::Settled => return,
            Change::Received { db: db @ Some(_), .. } => db,
            _ => case.client.db,
        };
        let policy = ttls.covering(db, key);
        found =
            (policy.is_some() || (db.is_none() && ttls.may_cover(key))).then_some((key, policy));
    });
    found.filter(|_| case.access() == Access::Write)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Trial;

    #[test]
    fn a_plain_set_gains_an_option_and_other_writes_a_follow_up() {
        let mut trial = Trial::of(&RULE, Action::Rewrite);
        for (line, rewrite) in [
            ("SET cache:a v NX GET", Some(Rewrite::AppendExpiry(60_000))),
            ("SET cache:a v KEEPTTL", Some(Rewrite::AttachExpiry)),
            ("MSET other 1 cache:a 2", Some(Rewrite::AttachExpiry)),
            ("EVAL redis.call('incr',KEYS[1]) 1 cache:a", Some(Rewrite::AttachExpiry)),
            ("EVAL redis.call('get',KEYS[1]) 1 cache:a", None),
            ("SET cache:a v EX 5", None),
            ("SUNIONSTORE other cache:a", None),
        ] {
            assert_eq!(trial.send(line).rewrite, rewrite, "{line}");
        }
    }

    #[test]
    fn block_refuses_only_the_set_family() {
        let mut trial = Trial::of(&RULE, Action::Block);
        assert!(trial.send("GETSET cache:a v").refusal.is_some());
        assert_eq!(trial.send("HSET cache:a f v").rewrite, Some(Rewrite::AttachExpiry));
    }

    #[test]
    fn warn_believes_the_server() {
        for (ttl, findings) in [(-1, 1), (5000, 0), (-2, 0)] {
            let mut trial = Trial::of(&RULE, Action::Warn);
            assert_eq!(trial.send("HSET cache:1 f v").rewrite, None);
            trial.send("HSET cache:2 f v");
            trial.answer_probes(ttl);
            assert_eq!(trial.found.findings.len(), findings);
        }
    }
}
