//! The procedure that attaches a TTL to a key, or takes one from it.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::memory::{Deadline, Known, Owner, RIGHT_AFTER_MILLIS, Status};
use crate::{
    guard::{Action, Client, Rule, fingerprint, rules},
    procedure::{Ask, CommandKey, Context, Input, Procedure, Scheduled, Step, report_finding},
    resp::Reply,
};

/// How long an app has to give a counter its own expiry.
pub const LEAST_GRACE: Duration = Duration::from_secs(1);

/// A step that finds no connection is tried again at once, and then after waits that grow by this.
const RETRY_STEP: Duration = Duration::from_millis(300);
const MOST_RETRIES: u8 = 5;

/// For a key in another database, since a SELECT in a script ends with the script. It also stands
/// in for PEXPIRE NX, which Redis 6.2 lacks.
const SCRIPT: &[u8] = b"redis.call('select', ARGV[1]) \
    if ARGV[2] ~= 'PEXPIRE' then return redis.call(ARGV[2], KEYS[1]) end \
    return redis.call('pttl', KEYS[1]) == -1 and redis.call('pexpire', KEYS[1], ARGV[3]) or 0";

pub struct PendingTtl {
    pub client: Arc<Client>,
    pub db: u32,
    pub key: Box<[u8]>,
    /// The command that wrote the key.
    pub cause: &'static str,
    pub is_first_key: bool,
    pub follows_asking: bool,
    /// No exception keeps the key from its own policy's TTL.
    pub attaches: bool,
    /// An exception asks for the TTL without the finding.
    pub is_quiet: bool,
    pub retries: u8,
    pub stage: Stage,
}

/// A delayed stage carries the time at which the TTL is due, which tells it from a later one.
#[derive(Debug, Clone)]
pub enum Stage {
    /// PTTL, halfway through the grace period. If the app has set an expiry through another proxy,
    /// the key may have expired and come back by the end, and is then left to its new grace period.
    Check { delayed_to: i64 },
    /// PEXPIRE NX, with the TTL that was drawn once it is sent.
    Attach { delayed_to: Option<i64>, millis: u64 },
    /// PTTL, to see whether the key has brought a policy's TTL along.
    Inspect(Inspection),
    /// PERSIST.
    Detach,
}

/// Which expiries may be a policy's.
#[derive(Debug, Clone)]
pub enum Inspection {
    /// Any that is short enough, apart from the one that the app was seen to set.
    Within {
        longest: i64,
        apps: Option<Deadline>,
    },
    Among(Vec<Deadline>),
}

impl Stage {
    pub const ATTACH_NOW: Self = Self::Attach { delayed_to: None, millis: 0 };
}

impl PendingTtl {
    pub fn due_at(self, due: Instant) -> Scheduled {
        Scheduled::new(self.client.clone(), due, self)
    }

    /// Has the TTL attached after `grace`, unless the app sees to the key first. Returns when to wake.
    pub fn start_grace(&mut self, grace: Duration, cx: &Context) -> Instant {
        let delayed_to = cx.unix_millis(cx.now + grace);
        cx.shared.ttls.update(self.id(), cx.now, |known| known.status = Status::Due(delayed_to));
        self.stage = Stage::Check { delayed_to };
        cx.now + grace / 2
    }

    /// Does nothing if the app has seen to the key meanwhile.
    fn wake(&mut self, cx: &mut Context) -> Step {
        let (Stage::Check { delayed_to } | Stage::Attach { delayed_to: Some(delayed_to), .. }) =
            self.stage
        else {
            return self.ask(cx);
        };
        let is_check = matches!(self.stage, Stage::Check { .. });
        match cx.shared.ttls.get(self.id(), cx.now).status {
            Status::Expires(_) | Status::Permanent => Step::Done,
            Status::Due(at) | Status::Checking(at) if at != delayed_to => Step::Done,
            // The key may have come back a moment ago, through another proxy.
            Status::Unsure if !is_check => Step::Sleep(self.start_grace(LEAST_GRACE, cx)),
            _ => {
                if is_check {
                    let checking = Status::Checking(delayed_to);
                    cx.shared.ttls.update(self.id(), cx.now, |known| known.status = checking);
                }
                self.ask(cx)
            }
        }
    }

    fn ask(&mut self, cx: &mut Context) -> Step {
        let (name, millis) = match &mut self.stage {
            Stage::Check { .. } | Stage::Inspect(_) => ("PTTL", 0),
            Stage::Detach => ("PERSIST", 0),
            Stage::Attach { millis, .. } => {
                let policy = cx.policy.ttls.covering(Some(self.db), &self.key);
                let Some(policy) = policy.filter(|_| cx.policy.attaches_ttls()) else {
                    return Step::Done;
                };
                *millis = policy.millis_for(&self.key);
                ("PEXPIRE", *millis)
            }
        };
        let (mut digits, mut db_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (name, millis, key) = (name.as_bytes(), digits.format(millis).as_bytes(), &*self.key);
        let words: &[&[u8]] = match (Some(self.db) == self.client.db, &self.stage) {
            (true, Stage::Attach { .. }) if !cx.shared.lacks_expire_options.load(Relaxed) => {
                &[name, key, millis, b"NX"]
            }
            (true, Stage::Check { .. } | Stage::Inspect(_) | Stage::Detach) => &[name, key],
            _ => &[b"EVAL", SCRIPT, b"1", key, db_digits.format(self.db).as_bytes(), name, millis],
        };
        let mut ask = Ask::new(words);
        ask.follows_asking = self.follows_asking;
        Step::Ask(ask)
    }

    /// `millis` is the key's TTL, or `None` if the server would not say.
    fn handle_check(&mut self, delayed_to: i64, millis: Option<i64>, cx: &Context) -> Step {
        let now = cx.unix_millis(cx.now);
        if matches!(millis, None | Some(-1)) {
            self.stage = Stage::Attach { delayed_to: Some(delayed_to), millis: 0 };
            return Step::Sleep(cx.now + Duration::from_millis((delayed_to - now).max(0) as u64));
        }
        let was_written_again = cx.shared.ttls.update(self.id(), cx.now, |known| {
            if known.status == Status::Checking(delayed_to) {
                known.status =
                    if millis >= Some(0) { Status::Expires(now) } else { Status::Unsure };
            }
            known.status == Status::Due(delayed_to)
        });
        if was_written_again { Step::Sleep(self.start_grace(LEAST_GRACE, cx)) } else { Step::Done }
    }

    fn handle_reply(&mut self, reply: &Reply, asked_at: Instant, cx: &mut Context) -> Step {
        let (now, is_busy) = (cx.unix_millis(cx.now), reply.error_code() == Some(b"BUSY"));
        let between = (cx.unix_millis(asked_at), now);
        match (&self.stage, reply.integer()) {
            (&Stage::Check { delayed_to }, ttl) => return self.handle_check(delayed_to, ttl, cx),
            (Stage::Attach { .. }, None)
                if reply.bytes().starts_with(b"-ERR wrong number of arguments for 'pexpire'") =>
            {
                cx.shared.lacks_expire_options.store(true, Relaxed)
            }
            // A script has begun since the write, so the step is tried again.
            (Stage::Attach { .. }, None) if is_busy && cx.worker.has_room_to_sleep(true) => {
                return Step::Sleep(self.start_grace(LEAST_GRACE, cx));
            }
            (Stage::Inspect(_) | Stage::Detach, None) if is_busy => {}
            (_, None) => {
                let code = reply.error_code().unwrap_or_default().escape_ascii();
                return self.fail(format_args!("the server answered {code}"), cx);
            }
            (&Stage::Attach { millis, delayed_to }, Some(1)) => {
                // The app has had its grace period, so it is not told to configure one.
                let since = if delayed_to.is_some() { now - RIGHT_AFTER_MILLIS } else { now };
                return self.finish_attached(Deadline::after(millis as i64, between), since, cx);
            }
            (Stage::Attach { .. }, Some(_)) => {
                cx.shared.ttls.update(self.id(), cx.now, |known| match known.status {
                    Status::Due(at) | Status::Checking(at) if at > now => {}
                    _ => known.status = Status::Expires(now),
                });
                return Step::Done;
            }
            (Stage::Inspect(inspection), Some(millis @ 0..)) => {
                if !inspection.suspects(millis, Deadline::after(millis, between)) {
                    return Step::Done;
                }
                self.stage = Stage::Detach;
            }
            (Stage::Inspect(_) | Stage::Detach, Some(result)) => {
                if result == 1
                    && let Some(rule) = rules::find("ttl-escaped")
                {
                    let detail = "the key brought along an expiry that may have been a TTL policy's, so that was dropped";
                    self.report(rule, Action::Warn, &detail, cx);
                }
                if !self.attaches {
                    return Step::Done;
                }
                self.stage = Stage::ATTACH_NOW;
            }
        }
        self.ask(cx)
    }

    fn finish_attached(&self, deadline: Deadline, since: i64, cx: &mut Context) -> Step {
        let memory = &cx.shared.ttls;
        memory.keys.insert(self.id(), Known::expiring(Owner::Policy, deadline, since), cx.now);
        memory.count_expiry(Owner::Policy, self.db, &self.key, cx.now);
        cx.worker.counters.ttls_attached += 1;
        if let Some(policy) = cx.policy.ttls.covering(Some(self.db), &self.key)
            && !self.is_quiet
        {
            self.report(rules::MISSING_TTL, Action::Rewrite, &policy.attached(), cx);
        }
        Step::Done
    }

    fn fail(&self, cause: impl fmt::Display, cx: &mut Context) -> Step {
        let is_leaving = matches!(self.stage, Stage::Inspect(_) | Stage::Detach);
        let verb = if is_leaving { "left behind" } else { "attached" };
        cx.worker.counters.ttls_failed += 1;
        let detail = format_args!("the policy's TTL could not be {verb}: {cause}");
        self.report(rules::MISSING_TTL, Action::Warn, &detail, cx);
        Step::Done
    }

    fn report(&self, rule: &Rule, action: Action, detail: &dyn fmt::Display, cx: &mut Context) {
        let key = CommandKey { command: self.cause, key: &self.key, is_first: self.is_first_key };
        report_finding((rule, action), &self.client, key, detail, cx);
    }

    fn id(&self) -> u64 {
        fingerprint(Some(self.db), &self.key)
    }
}

impl Procedure for PendingTtl {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let Input::Answers(answers) = input else { return self.wake(cx) };
        match answers.first() {
            Some(reply) => self.handle_reply(&reply, answers.asked_at, cx),
            None if self.retries < MOST_RETRIES && cx.worker.has_room_to_sleep(true) => {
                self.retries += 1;
                Step::Sleep(cx.now + RETRY_STEP * u32::from(self.retries - 1))
            }
            None => self.fail(answers.failure.unwrap_or_default(), cx),
        }
    }

    fn bytes(&self) -> usize {
        self.key.len()
    }
}

impl Inspection {
    fn suspects(&self, millis: i64, deadline: Deadline) -> bool {
        match self {
            Self::Within { longest, apps } => {
                millis <= *longest && !apps.is_some_and(|apps| apps.may_equal(deadline))
            }
            Self::Among(carried) => carried.iter().any(|carried| carried.may_equal(deadline)),
        }
    }
}
