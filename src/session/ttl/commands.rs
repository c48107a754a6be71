//! The internal commands that attach a TTL to a key, or take one from it.

use std::{
    fmt,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    memory::{Deadline, Known, Owner, RIGHT_AFTER_MILLIS, Status},
    pending::{PendingTtl, Step},
};
use crate::{
    guard::{Action, Rule, fingerprint, rules},
    resp::Reply,
    session::{
        Context, Job, Session,
        in_flight::{Internal, Pending},
        job::Work,
        reporting::CommandKey,
    },
};

/// How long an app has to give a counter its own expiry.
pub(super) const LEAST_GRACE: Duration = Duration::from_secs(1);

/// Past this, a worker attaches TTLs without a grace period.
const MAX_JOB_BYTES: usize = 32 << 20;

/// For a key in another database, since a SELECT in a script ends with the script. It also stands
/// in for PEXPIRE NX, which Redis 6.2 lacks.
const SCRIPT: &[u8] = b"redis.call('select', ARGV[1]) \
    if ARGV[2] ~= 'PEXPIRE' then return redis.call(ARGV[2], KEYS[1]) end \
    return redis.call('pttl', KEYS[1]) == -1 and redis.call('pexpire', KEYS[1], ARGV[3]) or 0";

impl PendingTtl {
    pub(super) fn may_delay(cx: &Context) -> bool {
        cx.worker.job_bytes < MAX_JOB_BYTES
    }

    pub(super) fn delay(self, due: Instant, cx: &mut Context) {
        let job = Job { due, work: Work::Ttl(self) };
        cx.worker.job_bytes += job.bytes();
        cx.worker.jobs.push(job);
    }

    /// Has the TTL attached after `grace`, unless the app sees to the key first.
    pub(super) fn start_grace(self, grace: Duration, cx: &mut Context) {
        let delayed_to = cx.unix_millis(cx.now + grace);
        cx.shared.ttls.update(self.id(), cx.now, |known| known.status = Status::Due(delayed_to));
        Self { step: Step::Check { delayed_to }, ..self }.delay(cx.now + grace / 2, cx);
    }

    pub fn report_failure(&self, cause: impl fmt::Display, cx: &mut Context) {
        let is_leaving = matches!(self.step, Step::Inspect(_) | Step::Detach);
        let verb = if is_leaving { "left behind" } else { "attached" };
        cx.worker.counters.ttls_failed += 1;
        let detail = format_args!("the policy's TTL could not be {verb}: {cause}");
        self.report(rules::MISSING_TTL, Action::Warn, &detail, cx);
    }

    fn report(&self, rule: &Rule, action: Action, detail: &dyn fmt::Display, cx: &mut Context) {
        let key = CommandKey { command: self.cause, key: &self.key, is_first: self.is_first_key };
        Session::report_finding((rule, action), &self.client, key, detail, cx);
    }

    fn id(&self) -> u64 {
        fingerprint(Some(self.db), &self.key)
    }
}

impl Session {
    /// Does nothing if the app has seen to the key meanwhile.
    pub(in crate::session) fn send_delayed_ttl(&mut self, ttl: PendingTtl, cx: &mut Context) {
        let (Step::Check { delayed_to } | Step::Attach { delayed_to: Some(delayed_to) }) = ttl.step
        else {
            return self.send_ttl(ttl, cx);
        };
        let is_check = matches!(ttl.step, Step::Check { .. });
        match cx.shared.ttls.get(ttl.id(), cx.now).status {
            Status::Expires(_) | Status::Permanent => {}
            Status::Due(at) | Status::Checking(at) if at != delayed_to => {}
            // The key may have come back a moment ago, through another proxy.
            Status::Unsure if !is_check => ttl.start_grace(LEAST_GRACE, cx),
            _ => {
                if is_check {
                    cx.shared.ttls.update(ttl.id(), cx.now, |known| {
                        known.status = Status::Checking(delayed_to)
                    });
                }
                self.send_ttl(ttl, cx)
            }
        }
    }

    pub(super) fn send_ttl(&mut self, mut ttl: PendingTtl, cx: &mut Context) {
        let (name, millis) = match ttl.step {
            Step::Check { .. } | Step::Inspect(_) => ("PTTL", 0),
            Step::Detach => ("PERSIST", 0),
            Step::Attach { delayed_to } | Step::Attaching { delayed_to, .. } => {
                let policy = cx.policy.ttls.covering(Some(ttl.db), &ttl.key);
                let Some(policy) = policy.filter(|_| cx.policy.attaches_ttls()) else { return };
                let millis = policy.draw_millis();
                ttl.step = Step::Attaching { millis, delayed_to };
                ("PEXPIRE", millis)
            }
        };
        let (mut digits, mut db_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (name, millis, key) = (name.as_bytes(), digits.format(millis).as_bytes(), &*ttl.key);
        let is_here = Some(ttl.db) == self.state.db;
        let words: &[&[u8]] = match ttl.step {
            Step::Attaching { .. } if is_here && !cx.shared.lacks_expire_options.load(Relaxed) => {
                &[name, key, millis, b"NX"]
            }
            Step::Check { .. } | Step::Inspect(_) | Step::Detach if is_here => &[name, key],
            _ => &[b"EVAL", SCRIPT, b"1", key, db_digits.format(ttl.db).as_bytes(), name, millis],
        };
        if ttl.follows_asking {
            self.send_ignored(&[b"ASKING"], cx);
        }
        self.send_internal(Pending::internal(Internal::Ttl, cx.now), words);
        self.ttls.get_or_insert_default().sent.push_back(ttl);
    }

    pub(in crate::session) fn handle_ttl_reply(
        &mut self,
        reply: &Reply,
        sent_at: Instant,
        cx: &mut Context,
    ) {
        let Some(ttls) = &mut self.ttls else { return };
        let Some(ttl) = ttls.sent.pop_front() else { return };
        let (id, now, memory) = (ttl.id(), cx.unix_millis(cx.now), &cx.shared.ttls);
        let deadline = |millis| Deadline::after(millis, (cx.unix_millis(sent_at), now));
        let is_busy = reply.error_code() == Some(b"BUSY");
        let next = match (&ttl.step, reply.integer()) {
            (&Step::Check { delayed_to }, None | Some(-1)) => {
                let wait = Duration::from_millis((delayed_to - now).max(0) as u64);
                let step = Step::Attach { delayed_to: Some(delayed_to) };
                return PendingTtl { step, ..ttl }.delay(cx.now + wait, cx);
            }
            (&Step::Check { delayed_to }, Some(millis)) => {
                let checks_again = memory.update(id, cx.now, |known| {
                    let is_unwritten = known.status == Status::Checking(delayed_to);
                    if is_unwritten {
                        known.status =
                            if millis >= 0 { Status::Expires(now) } else { Status::Unsure };
                    }
                    known.status == Status::Due(delayed_to)
                        || (is_unwritten && millis < 0 && ttl.checks_left > 0)
                });
                if checks_again {
                    let checks_left = ttl.checks_left.saturating_sub(1);
                    PendingTtl { checks_left, ..ttl }.start_grace(LEAST_GRACE, cx);
                }
                return;
            }
            (&Step::Attaching { delayed_to, .. }, None)
                if reply.bytes().starts_with(b"-ERR wrong number of arguments for 'pexpire'") =>
            {
                cx.shared.lacks_expire_options.store(true, Relaxed);
                Step::Attach { delayed_to }
            }
            // A script has begun since the write, so the step is tried again.
            (Step::Attaching { .. }, None) if is_busy && PendingTtl::may_delay(cx) => {
                return ttl.start_grace(LEAST_GRACE, cx);
            }
            (step @ (Step::Inspect(_) | Step::Detach), None) if is_busy => step.clone(),
            (_, None) => {
                let code = reply.error_code().unwrap_or_default().escape_ascii();
                return ttl.report_failure(format_args!("the server answered {code}"), cx);
            }
            (&Step::Attaching { millis, delayed_to }, Some(1)) => {
                // The app has had its grace period, so it is not told to configure one.
                let since = if delayed_to.is_some() { now - RIGHT_AFTER_MILLIS } else { now };
                memory.keys.insert(
                    id,
                    Known::expiring(Owner::Policy, deadline(millis as i64), since),
                    cx.now,
                );
                memory.count_expiry(Owner::Policy, ttl.db, &ttl.key, cx.now);
                cx.worker.counters.ttls_attached += 1;
                if let Some(policy) =
                    cx.policy.ttls.covering(Some(ttl.db), &ttl.key).filter(|_| !ttl.is_quiet)
                {
                    ttl.report(rules::MISSING_TTL, Action::Rewrite, &policy.attached(), cx);
                }
                return;
            }
            (Step::Attach { .. } | Step::Attaching { .. }, Some(_)) => {
                return memory.update(id, cx.now, |known| match known.status {
                    Status::Due(at) | Status::Checking(at) if at > now => {}
                    _ => known.status = Status::Expires(now),
                });
            }
            (Step::Inspect(inspection), Some(millis @ 0..))
                if inspection.suspects(millis, deadline(millis)) =>
            {
                Step::Detach
            }
            (Step::Inspect(_), Some(0..)) => return,
            (Step::Inspect(_) | Step::Detach, Some(result)) => {
                if result == 1 {
                    let detail = "the key brought along an expiry that may have been a TTL policy's, so that was dropped";
                    rules::find("ttl-escaped")
                        .inspect(|rule| ttl.report(rule, Action::Warn, &detail, cx));
                }
                if !ttl.attaches {
                    return;
                }
                Step::Attach { delayed_to: None }
            }
        };
        // Only a session whose client waits for this key is sure to be outside a transaction next.
        match self.ttls.as_mut().filter(|ttls| ttls.tracked > 0) {
            Some(ttls) => _ = ttls.due.insert(id, PendingTtl { step: next, ..ttl }),
            None => PendingTtl { step: next, ..ttl }.delay(cx.now, cx),
        }
    }
}
