//! Tells the rules, the counters and the observer how each command ended.

use std::{fmt, time::Duration};

use super::{
    Context, Exchange, Session,
    in_flight::{Handling, Pending},
};
use crate::{
    command::Command,
    guard::{Action, Client, Occurrence, Rule, TimedReply, shape},
    resp::Reply,
};

/// After this long the audit log hears of a command, in case the process dies before its reply.
const LONG_WAIT: Duration = Duration::from_secs(5);

/// A request or reply of this size is rare enough to be missed by the sampler, and large enough to
/// matter in the rankings by bytes.
const ALWAYS_SAMPLED: usize = 32 * 1024;

/// The key that a finding is about, and the command that named it.
pub struct CommandKey<'a> {
    pub command: &'static str,
    pub key: &'a [u8],
    /// The key is the command's first, and so not the destination of a rename or a move.
    pub is_first: bool,
}

impl Session {
    /// With no `reply`, the outcome is unknown.
    #[inline(always)]
    pub(super) fn report(
        &self,
        pending: &Pending,
        request: &[u8],
        reply: Option<&Reply>,
        cx: &mut Context,
    ) {
        let latency = cx.now.saturating_duration_since(pending.sent_at);
        let Some(&reply) = reply else {
            if is_audited(pending, cx) {
                self.report_in_full(pending, request, (None, latency), false, None, cx);
            }
            return;
        };
        cx.worker.counters.error_replies += u64::from(reply.is_error());
        cx.worker.counters.count_latency(latency, u32::from(!pending.may_block));
        self.report_answered(pending, request, &TimedReply { reply, latency }, cx);
    }

    /// Like [`report`](Self::report), for a caller that counts the reply itself.
    #[inline(always)]
    pub(super) fn report_answered(
        &self,
        pending: &Pending,
        request: &[u8],
        timed: &TimedReply,
        cx: &mut Context,
    ) {
        let judged = cx.policy.concerns_reply(pending.spec, timed)
            || pending.notes.as_ref().is_some_and(|notes| notes.plan.watch_reply);
        let is_large = timed.reply.size.max(pending.size as usize) >= ALWAYS_SAMPLED;
        let weight = if is_large { Some(1) } else { cx.worker.sampler.draw() };
        if judged || weight.is_some() || is_audited(pending, cx) {
            self.report_in_full(
                pending,
                request,
                (Some(timed.reply), timed.latency),
                judged,
                weight,
                cx,
            );
        }
    }

    pub(super) fn report_long_wait(&mut self, cx: &mut Context) {
        let Some((head, request)) = self.in_flight.peek() else { return };
        let latency = cx.now.saturating_duration_since(head.sent_at);
        if head.reported_waiting || latency < LONG_WAIT {
            return;
        }
        cx.reread(head, request, |&command, cx| {
            let exchange = self.exchange(head, command, None, latency);
            if exchange.is_audited(cx.shared.audit) {
                cx.observer.waiting(&exchange);
            }
        });
        self.in_flight.front_mut().into_iter().for_each(|head| head.reported_waiting = true);
    }

    fn report_in_full(
        &self,
        pending: &Pending,
        request: &[u8],
        (reply, latency): (Option<Reply>, Duration),
        judged: bool,
        weight: Option<u32>,
        cx: &mut Context,
    ) {
        cx.reread(pending, request, |&command, cx| {
            let mut exchange = self.exchange(pending, command, reply, latency);
            let late_plan;
            if let Some(reply) = reply.filter(|_| pending.handling != Handling::Refused) {
                let input = self.rule_input(&command, exchange.script, cx);
                // A walk takes long by design, and holds the server for none of that time.
                let latency =
                    if pending.handling == Handling::Walk { Duration::ZERO } else { latency };
                let timed = TimedReply { reply, latency };
                if judged {
                    late_plan = cx.policy.judge_reply(&input, &timed, cx.observer);
                    exchange.verdict = exchange.verdict.or(late_plan.verdict.as_ref());
                    exchange.exception = exchange.exception.or(late_plan.exception.as_ref());
                }
                if let Some(weight) = weight {
                    cx.policy.judge_sample(&input, &timed, weight, cx.observer);
                }
            }
            if let Some(weight) = weight {
                cx.observer.sample(&exchange, weight);
            }
            if exchange.is_audited(cx.shared.audit) {
                cx.observer.command(&exchange);
            }
        });
    }

    /// Reports a finding of a built-in rule that only the session is in a position to make.
    pub(super) fn report_finding(
        (rule, action): (&Rule, Action),
        client: &Client,
        CommandKey { command, key, is_first }: CommandKey,
        detail: &dyn fmt::Display,
        cx: &mut Context,
    ) {
        let Some(rule) = cx.policy.enforces(rule) else { return };
        let example = &fmt::from_fn(|f| match is_first {
            true => write!(f, "{command} {} ...", shape(key)),
            false => write!(f, "{command} ... {}", shape(key)),
        });
        let (rule, key, enforced, script) = (&rule.info, Some(key), true, None);
        let occurrence =
            Occurrence { rule, action, enforced, command, key, client, script, detail, example };
        cx.observer.occurrence(&occurrence);
    }

    fn exchange<'a>(
        &'a self,
        pending: &'a Pending,
        command: Command<'a>,
        reply: Option<Reply<'a>>,
        latency: Duration,
    ) -> Exchange<'a> {
        let verdict = pending.notes.as_ref().and_then(|notes| notes.plan.verdict.as_ref());
        Exchange {
            command,
            script: pending.notes.as_ref().and_then(|notes| notes.script.as_deref()),
            client: self.client(),
            size: pending.size as usize,
            verdict,
            exception: pending.notes.as_ref().and_then(|notes| notes.plan.exception.as_ref()),
            reply,
            latency,
        }
    }
}

#[inline(always)]
fn is_audited(pending: &Pending, cx: &Context) -> bool {
    let has_verdict = pending.notes.as_ref().is_some_and(|notes| notes.has_verdict());
    cx.shared.audit.covers(pending.spec.access, has_verdict)
}
