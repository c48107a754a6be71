use std::time::{Duration, Instant};

use crate::{
    command::{Command, Condition, Effect, Expiry, Spec},
    guard::*,
    resp::Reply,
};

pub static RULE: Rule = Rule {
    id: "lock-expired",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A lock that expired while its holder still worked",
    harm: "From the moment that the lock expired, a second holder could do the same work at the same time.",
    fix: "Make the expiry longer than the slowest run, or renew the lock while the work goes on.",
    details: "\
The rule remembers the token and the expiry of each lock that is taken with SET NX, or by a script as Redlock does. \
It reports when, after that expiry, the holder finds the lock gone or taken: a script, DELEX, DELIFEQ or SET IFEQ \
with the token fails, or an EXPIRE on the holder's connection does. A key counts as a lock if it is named like one, \
or if its token has 16 to 64 bytes.",
    example_config: "",
    bad: r#"SET lock:report token-1 NX PX 10
for 50ms: PING
EVAL "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0" 1 lock:report token-1"#,
    good: r#"SET lock:report token-1 NX PX 30000
for 50ms: PING
EVAL "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0" 1 lock:report token-1"#,
    settings: &[],
    build: |_| Box::new(LockExpired { held: RecentMap::new(16_384, Duration::from_hours(1)) }),
};

/// A longer value is data, and is not kept whole until its reply.
const MAX_TOKEN: usize = 64;
/// A lock's scripts take a token and little else.
const MAX_SCRIPT_ARGS: usize = 3;

struct LockExpired {
    /// Each lock is here under its token, and under its holder's connection if it is named like one.
    held: RecentMap<Lease>,
}

#[derive(Clone, Copy)]
struct Lease {
    taken: Instant,
    ttl: Duration,
}

/// What a command tries to do to a lock.
enum Step<'a> {
    Take {
        token: &'a [u8],
        millis: i64,
    },
    /// With no token, the connection identifies the holder.
    Renew {
        token: Option<&'a [u8]>,
    },
    Release {
        token: &'a [u8],
    },
}

impl Check for LockExpired {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match (spec.name, spec.effect) {
            ("SET", _) => {
                vec![Trigger::SetCondition, Trigger::Watched]
            }
            ("DELEX" | "DELIFEQ", _) | (_, Effect::Expires | Effect::Opaque) => {
                vec![Trigger::Request, Trigger::Watched]
            }
            _ => Vec::new(),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        if step(cx).is_some() {
            cx.watch_reply();
        }
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let (RuleInput { command, client, now, .. }, reply) = (**cx, &timed.reply);
        let (Some(key), Some(step)) = (command.first_key(), step(cx)) else { return };
        let id = |token: Option<&[u8]>| fingerprint_of((client.db, key, token.ok_or(client.id)));
        let (token, verb) = match step {
            _ if reply.is_error() || reply.is_queued() => return,
            Step::Take { .. } if is_refusal(reply) => return,
            Step::Take { token, millis } => {
                let lease = Lease { taken: now, ttl: Duration::from_millis(millis as u64) };
                if is_named_like_a_lock(key) {
                    self.held.insert(id(None), lease, now);
                }
                return self.held.insert(id(Some(token)), lease, now);
            }
            // Some scripts return nothing when they succeed, so nil proves no failure.
            Step::Renew { .. } if !is_refusal(reply) || (reply.is_nil() && cx.runs_script()) => {
                return;
            }
            Step::Renew { token } => (token, "renew"),
            Step::Release { token } => (Some(token), "release"),
        };
        let Some(Lease { taken, ttl }) = self.held.remove(id(token), now) else { return };
        self.held.remove(id(None), now);
        let (age, failed) = (now.saturating_duration_since(taken), reply.integer() == Some(0));
        if age >= ttl && (failed || (reply.is_nil() && !cx.runs_script())) {
            let (age, ttl) = (age.as_millis(), ttl.as_millis());
            cx.flag(Some(key), format_args!(
                "the lock was taken for {ttl} ms, and had expired when its holder came to {verb} it after {age} ms"
            ));
        }
    }
}

fn is_refusal(reply: &Reply) -> bool {
    reply.is_nil() || reply.integer() == Some(0)
}

/// `None` unless the command is about a lock.
fn step<'a>(input: &RuleInput<'a>) -> Option<Step<'a>> {
    let command = input.command;
    let compared = || (2..command.arg_count()).find(|&at| command.is_option(at, "IFEQ"));
    let step = match command.spec.effect {
        Effect::Sets => {
            let set = command.set_options().filter(|set| !set.returns_old)?;
            match (set.condition, set.expiry) {
                (Condition::IfAbsent, Expiry::In(millis @ 1..)) => {
                    Step::Take { token: command.arg(2)?, millis }
                }
                (Condition::ByValue, _) => {
                    Step::Renew { token: Some(command.arg(compared()? + 1)?) }
                }
                _ => return None,
            }
        }
        // With an option such as GT, 0 does not mean that the key is gone.
        Effect::Expires if command.arg_count() == 3 => Step::Renew { token: None },
        Effect::Deletes(_) if command.name() == "DELIFEQ" => {
            Step::Release { token: command.arg(2)? }
        }
        Effect::Deletes(_) => Step::Release { token: command.arg(compared()? + 1)? },
        Effect::Opaque => script_step(command, input.script.filter(|it| it.may_write(command))?)?,
        _ => return None,
    };
    let token_length = match step {
        Step::Take { token, .. } | Step::Release { token } | Step::Renew { token: Some(token) } => {
            token.len()
        }
        Step::Renew { token: None } => 0,
    };
    let key = command.first_key()?;
    (token_length <= MAX_TOKEN && (token_length >= 16 || is_named_like_a_lock(key))).then_some(step)
}

/// By custom the token is a script's first argument, and the expiry its second.
fn script_step<'a>(command: Command<'a>, script: &Script) -> Option<Step<'a>> {
    let first = command.key_positions().last()? + 1;
    let token = command.arg(first).filter(|_| command.arg_count() <= first + MAX_SCRIPT_ARGS)?;
    let calls = |test: fn(Effect) -> bool| {
        script.calls(command).any(|(_, called)| called.is_some_and(|spec| test(spec.effect)))
    };
    if calls(|effect| effect == Effect::Sets) {
        let millis = command.integer(first + 1).filter(|&millis| millis > 0)?;
        is_named_like_a_lock(command.first_key()?).then_some(Step::Take { token, millis })
    } else if calls(|effect| matches!(effect, Effect::Deletes(_))) {
        Some(Step::Release { token })
    } else {
        calls(|effect| effect == Effect::Expires).then_some(Step::Renew { token: Some(token) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    const TAKE: (&str, &str) = ("SET lock:1 t NX PX 500", "+OK¶");
    const RELEASE: &str = "EVAL redis.call('del',KEYS[1]) 1 lock:1 t";
    const RENEW: &str = "EVAL redis.call('pexpire',KEYS[1],ARGV[2]) 1 lock:1 t 500";

    /// Each exchange comes `gap` milliseconds after the one before.
    fn findings(gap: u64, exchanges: &[(&str, &str)]) -> Vec<String> {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for (line, reply) in exchanges {
            harness.exchange(line, reply);
            harness.now += Duration::from_millis(gap);
        }
        harness.found.findings
    }

    #[test]
    fn a_holder_that_finds_its_lock_gone_is_reported_once() {
        let redlock = ("EVAL redis.call('set',KEYS[1],ARGV[1],'PX',ARGV[2]) 1 lock:1 t 500", ":1¶");
        for exchanges in [
            &[TAKE, (RELEASE, ":0¶"), (RELEASE, ":0¶")][..],
            &[TAKE, (RENEW, ":1¶"), (RENEW, ":0¶"), (RELEASE, ":0¶")],
            &[TAKE, ("SET lock:1 u NX PX 500", "+OK¶"), (RELEASE, ":0¶")],
            &[TAKE, ("DELEX lock:1 IFEQ t", ":0¶")],
            &[TAKE, ("DELIFEQ lock:1 t", ":0¶")],
            &[TAKE, ("SET lock:1 t IFEQ t PX 500", "_¶")],
            &[TAKE, ("PEXPIRE lock:1 500", ":0¶")],
            &[redlock, (RELEASE, ":0¶")],
            &[
                ("SET job 0123456789abcdef PX 1 NX", "+OK¶"),
                ("DELIFEQ job 0123456789abcdef", ":0¶"),
            ],
        ] {
            assert_eq!(findings(600, exchanges).len(), 1, "{exchanges:?}");
        }
    }

    #[test]
    fn other_failures_are_quiet() {
        for (gap, exchanges) in [
            (100, &[TAKE, (RELEASE, ":0¶")][..]),
            (600, &[TAKE, (RELEASE, ":1¶"), (RELEASE, ":0¶"), ("PEXPIRE lock:1 500", ":0¶")]),
            (600, &[TAKE, (RENEW, "_¶"), (RELEASE, "_¶")]),
            (600, &[(TAKE.0, "_¶"), (RELEASE, ":0¶")]),
            (600, &[TAKE, ("DELIFEQ lock:1 u", ":0¶")]),
            (600, &[("SET seen:1 1 NX PX 500", "+OK¶"), ("DELIFEQ seen:1 1", ":0¶")]),
        ] {
            assert_eq!(findings(gap, exchanges), [""; 0], "{exchanges:?}");
        }
    }
}
