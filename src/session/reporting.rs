//! Tells the rules, the counters and the observer how each command ended.

use std::time::Duration;

use super::{
    Context, Exchange, Session,
    in_flight::{Handling, Pending},
};
use crate::{
    command::Command,
    guard::{RuleInput, TimedReply},
    resp::Reply,
};

/// After this long the audit log hears of a command, in case the process dies before its reply.
const LONG_WAIT: Duration = Duration::from_secs(5);

/// Draws every command while traffic is light, and a few thousand a second when it is heavy.
#[derive(Debug, Default)]
pub struct Sampler {
    /// One command in `2^rarity` is drawn.
    rarity: u32,
    drawn_this_tick: u32,
    until_next: u32,
}

impl Sampler {
    const DRAWS_PER_RARITY: u32 = 256;

    #[inline]
    fn draw(&mut self) -> Option<u32> {
        if self.until_next > 0 {
            self.until_next -= 1;
            return None;
        }
        let weight = 1 << self.rarity;
        self.drawn_this_tick += 1;
        self.rarity += u32::from(
            self.drawn_this_tick.is_multiple_of(Self::DRAWS_PER_RARITY) && self.rarity < 20,
        );
        // Random gaps, or a client with a fixed rhythm would always show the same command.
        self.until_next = fastrand::u32(..(2 << self.rarity) - 1);
        Some(weight)
    }

    /// How many commands may go by before the next draw.
    #[inline]
    pub fn undrawn(&self) -> usize {
        self.until_next as usize
    }

    #[inline]
    pub fn pass_over(&mut self, count: usize) {
        self.until_next -= count as u32;
    }

    pub fn relax(&mut self) {
        self.rarity = match std::mem::take(&mut self.drawn_this_tick) {
            0 => self.rarity / 2,
            drawn if drawn < Self::DRAWS_PER_RARITY / 3 => self.rarity.saturating_sub(1),
            _ => return,
        };
        self.until_next = self.until_next.min((2 << self.rarity) - 2);
    }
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
        let (mut judged, mut weight) = (false, None);
        if let Some(&reply) = reply {
            cx.worker.counters.error_replies += u64::from(reply.is_error());
            cx.worker.counters.count_latency(latency, u32::from(!pending.may_block));
            judged = cx.policy.concerns_reply(pending.spec, &TimedReply { reply, latency });
            weight = cx.worker.sampler.draw();
        }
        if judged
            || weight.is_some()
            || pending.notes.is_some()
            || cx.shared.audit.covers(pending.spec.access, false)
        {
            self.report_in_full(pending, request, reply.copied(), judged, weight, cx);
        }
    }

    pub(super) fn report_long_wait(&mut self, cx: &mut Context) {
        let Some((head, request)) = self.in_flight.peek() else { return };
        let latency = cx.now.saturating_duration_since(head.sent_at);
        if head.reported_waiting || latency < LONG_WAIT {
            return;
        }
        if let Some(request) = cx.worker.reader.reread(request) {
            let exchange = self.exchange(head, Command { spec: head.spec, request }, None, latency);
            if cx.shared.audit.covers(
                head.spec.access,
                exchange.verdict.is_some() || exchange.exception.is_some(),
            ) {
                cx.observer.waiting(&exchange);
            }
        }
        self.in_flight.front_mut().into_iter().for_each(|head| head.reported_waiting = true);
    }

    fn report_in_full(
        &self,
        pending: &Pending,
        request: &[u8],
        reply: Option<Reply>,
        judged: bool,
        weight: Option<u32>,
        cx: &mut Context,
    ) {
        let Some(request) = cx.worker.reader.reread(request) else { return };
        let (command, notes) = (Command { spec: pending.spec, request }, pending.notes.as_deref());
        let latency = cx.now.saturating_duration_since(pending.sent_at);
        let mut exchange = self.exchange(pending, command, reply, latency);

        let mut late_verdict = None;
        if let Some(reply) = reply.filter(|_| pending.handling != Handling::Refused) {
            let script = notes.and_then(|notes| notes.script.as_deref());
            let input =
                RuleInput { command, client: &self.client, now: cx.now, script, db_size: None };
            // A walk takes long by design, and holds the server for none of that time.
            let latency = if pending.handling == Handling::Walk { Duration::ZERO } else { latency };
            let answer = TimedReply { reply, latency };
            if judged || notes.is_some_and(|notes| notes.watch_reply) {
                late_verdict = cx.policy.judge_reply(&input, &answer, cx.observer).verdict;
            }
            if let Some(weight) = weight {
                cx.policy.judge_sample(&input, &answer, weight, cx.observer);
            }
        }
        exchange.verdict = exchange.verdict.or(late_verdict.as_ref());
        if let Some(weight) = weight {
            cx.observer.sample(&exchange, weight);
        }
        if cx
            .shared
            .audit
            .covers(pending.spec.access, exchange.verdict.is_some() || exchange.exception.is_some())
        {
            cx.observer.command(&exchange);
        }
    }

    fn exchange<'a>(
        &'a self,
        pending: &'a Pending,
        command: Command<'a>,
        reply: Option<Reply<'a>>,
        latency: Duration,
    ) -> Exchange<'a> {
        let verdict = pending.notes.as_ref().and_then(|notes| notes.verdict.as_ref());
        Exchange {
            command,
            client: &self.client,
            size: pending.size as usize,
            verdict,
            exception: pending.notes.as_ref().and_then(|notes| notes.exception.as_ref()),
            reply,
            latency,
        }
    }
}
