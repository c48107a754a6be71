//! Tells the rules, the counters and the observer how each command ended.

use std::time::Duration;

use super::{
    Context, Exchange,
    in_flight::{Handling, InFlight, Pending},
};
use crate::{
    command::Command,
    guard::{Client, RuleInput, TimedReply},
    resp::Reply,
};

/// After this long the audit log hears of a command, in case the process dies before its reply.
const LONG_WAIT: Duration = Duration::from_secs(5);

/// A request or reply of this size is rare enough to be missed by the sampler, and large enough to
/// matter in the rankings by bytes.
const ALWAYS_SAMPLED: usize = 32 * 1024;

/// A command of a client's, with its request from the journal.
#[derive(Clone, Copy)]
pub struct Sent<'a> {
    pub client: &'a Client,
    pub pending: &'a Pending,
    pub request: &'a [u8],
}

impl<'a> Sent<'a> {
    /// With no `reply`, the outcome is unknown.
    #[inline(always)]
    pub fn report(self, reply: Option<&Reply>, cx: &mut Context) {
        let latency = cx.now.saturating_duration_since(self.pending.sent_at);
        let Some(&reply) = reply else {
            if self.is_audited(cx) {
                self.pending.reread(self.request, cx, |command, cx| {
                    self.report_in_full(command, (None, latency), false, None, cx)
                });
            }
            return;
        };
        cx.worker.counters.error_replies += u64::from(reply.is_error());
        cx.worker.counters.count_latency(latency, u32::from(!self.pending.may_block));
        self.report_answered(None, &TimedReply { reply, latency }, cx);
    }

    /// Like [`report`](Self::report), for a caller that counts the reply itself, and that may have
    /// read the command again already.
    #[inline(always)]
    pub fn report_answered(self, command: Option<&Command>, timed: &TimedReply, cx: &mut Context) {
        let pending = self.pending;
        let judged = cx.policy.concerns_reply(pending.spec, timed)
            || pending.decision.as_ref().is_some_and(|decision| decision.plan.watch_reply);
        let is_large = timed.reply.size.max(pending.size as usize) >= ALWAYS_SAMPLED;
        let weight = if is_large { Some(1) } else { cx.worker.draw_sample(pending.spec) };
        if judged || weight.is_some() || self.is_audited(cx) {
            let report = |command: &Command, cx: &mut Context| {
                self.report_in_full(command, (Some(timed.reply), timed.latency), judged, weight, cx)
            };
            match command {
                Some(command) => report(command, cx),
                None => _ = pending.reread(self.request, cx, report),
            }
        }
    }

    fn report_in_full(
        self,
        &command: &Command,
        (reply, latency): (Option<Reply>, Duration),
        judged: bool,
        weight: Option<u32>,
        cx: &mut Context,
    ) {
        let mut exchange = self.exchange(command, reply, latency);
        let late_plan;
        if let Some(reply) = reply.filter(|_| self.pending.handling != Handling::Refused) {
            let (client, script, timed) =
                (self.client, exchange.script, TimedReply { reply, latency });
            let input = RuleInput { command, client, now: cx.now, script, db_size: None };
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
    }

    fn exchange<'b>(
        self,
        command: Command<'b>,
        reply: Option<Reply<'b>>,
        latency: Duration,
    ) -> Exchange<'b>
    where
        'a: 'b,
    {
        let decision = self.pending.decision.as_deref();
        Exchange {
            command,
            script: decision.and_then(|decision| decision.script.as_deref()),
            client: self.client,
            size: self.pending.size as usize,
            verdict: decision.and_then(|decision| decision.plan.verdict.as_ref()),
            exception: decision.and_then(|decision| decision.plan.exception.as_ref()),
            reply,
            latency,
        }
    }

    #[inline(always)]
    fn is_audited(self, cx: &Context) -> bool {
        let has_verdict = self.pending.decision.as_ref().is_some_and(|it| it.has_verdict());
        cx.shared.audit.covers(self.pending.spec.access, has_verdict)
    }
}

pub fn report_long_wait(client: &Client, in_flight: &mut InFlight, cx: &mut Context) {
    let Some((pending, request)) = in_flight.peek() else { return };
    let latency = cx.now.saturating_duration_since(pending.sent_at);
    if pending.reported_waiting || latency < LONG_WAIT {
        return;
    }
    pending.reread(request, cx, |&command, cx| {
        let exchange = Sent { client, pending, request }.exchange(command, None, latency);
        if exchange.is_audited(cx.shared.audit) {
            cx.observer.waiting(&exchange);
        }
    });
    in_flight.front_mut().into_iter().for_each(|head| head.reported_waiting = true);
}
