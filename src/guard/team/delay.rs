//! A `[[rule]]` that makes the commands over its rate wait.
//!
//! A command reserves its turn when it is judged, and its client sends nothing more until then. So
//! each client holds at most one place in the queue, and the clients of a sender take turns.
//!
//! A wait inside a transaction would hold a server connection, and under WATCH it would give other
//! clients time to abort it. So such commands are charged but pass, and the client's next
//! transaction waits for them before it starts.

use std::{sync::Arc, time::Instant};

use super::{RateLimit, RateUnit, TeamRule, limiter::Limiter, rule::Selected};
use crate::{
    command::{Role, Spec},
    guard::{
        Call, Check, ConnectionEvent, RecentMap, Replies, RuleContext, SharedBudget, TimedReply,
        Trigger, fingerprint_of,
    },
};

pub(super) struct DelayCheck {
    rule: Arc<TeamRule>,
    limiter: Limiter,
    /// The latest turn of each client.
    turns: RecentMap<Turn>,
    /// For each sender, where the rate counts bytes.
    replies: RecentMap<PrepaidReplies>,
}

#[derive(Clone, Copy)]
struct Turn {
    at: Instant,
    /// What the request cost, if it waits for this turn and so has not been sent.
    unsent: Option<u64>,
}

/// A request pays for its reply in advance, by the size of recent ones. Otherwise a pipeline of
/// small requests would pass whole before the first large reply was counted.
#[derive(Default)]
struct PrepaidReplies {
    usual_size: u64,
    bytes: u64,
    count: u64,
}

impl DelayCheck {
    pub fn new(rule: Arc<TeamRule>, limit: RateLimit) -> Self {
        let (turns, replies) = (Limiter::table(limit), Limiter::table(limit));
        Self { rule, limiter: Limiter::new(limit), turns, replies }
    }

    fn counts_bytes(&self) -> bool {
        self.limiter.limit.unit == RateUnit::Bytes
    }

    fn counts_replies(&self, cx: &RuleContext) -> bool {
        self.counts_bytes() && cx.client.replies == Replies::Counted
    }

    /// Holding WATCH back is harmless, and it is all that can be done to a client that uses each
    /// connection for one transaction.
    fn skips(&self, spec: &Spec) -> bool {
        self.rule.skips(spec) && spec.role != Role::Watch
    }

    fn select<'a>(&self, cx: &RuleContext<'a, '_>) -> Option<Selected<'a>> {
        let selected = self.rule.select(cx).filter(|_| !self.skips(cx.command.spec))?;
        (!cx.is_excepted(Some(&selected.call))).then_some(selected)
    }

    /// Returns the time at which the sender can afford `amount`.
    fn charge(&self, cx: &RuleContext, amount: u64) -> Instant {
        let turn = self.limiter.reserve(cx.client, amount, cx.now);
        // A client that is only observed does not slow down, so its debt would grow without end.
        if turn > cx.now && !cx.is_enforced() {
            self.limiter.refund(cx.client, amount, cx.now);
        }
        turn
    }

    fn with_replies(&self, cx: &RuleContext, change: impl Fn(&mut PrepaidReplies) -> u64) -> u64 {
        match self.counts_replies(cx) {
            true => self.replies.upsert(self.limiter.sender(cx.client), cx.now, change),
            false => 0,
        }
    }

    fn wait(&self, cx: &mut RuleContext, Selected { call, key }: Selected, turn: Instant) {
        let (subject, limit) = (self.rule.subject(call), self.limiter.describe(cx.client));
        cx.flag_call(
            &call,
            key,
            format_args!("{subject} waits its turn under the rate of {limit}"),
        );
        cx.delay_until(turn);
    }
}

impl Check for DelayCheck {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let applies = self.rule.may_select(spec) && !self.skips(spec);
        let triggers = [
            Trigger::Request.only_if(applies),
            Trigger::Watched.only_if(applies && self.counts_bytes()),
            Trigger::Call.only_if(matches!(spec.role, Role::Multi | Role::Watch)),
            vec![Trigger::Connection],
        ];
        triggers.concat()
    }

    fn counts_commands(&self) -> bool {
        true
    }

    fn budget(&self) -> Option<&dyn SharedBudget> {
        Some(self.limiter.budget())
    }

    fn request(&self, cx: &mut RuleContext) {
        // A command that Redis will refuse uses up no allowance.
        let Some(selected) = self.select(cx).filter(|_| !cx.client.may_lack_login) else { return };
        let cost = if self.counts_bytes() { cx.command.bytes().len() as u64 } else { 1 };
        let at = self.charge(cx, cost + self.with_replies(cx, PrepaidReplies::prepay));
        if self.counts_replies(cx) {
            cx.watch_reply();
        }
        let waits = self.turns.update(fingerprint_of(cx.client.id), cx.now, |turn| {
            // A client with no earlier turn had none to wait for at MULTI.
            let may_wait = !cx.client.watching && (!cx.client.in_transaction || turn.is_none());
            let waits = may_wait && at > cx.now;
            *turn = Some(Turn { at, unsent: (waits && cx.is_enforced()).then_some(cost) });
            waits
        });
        if waits {
            self.wait(cx, selected, at);
        }
    }

    /// Holds back the start of a transaction until the client's earlier commands are paid for.
    fn call(&self, cx: &mut RuleContext, &call: &Call) {
        let starts = call.command().is_some() && !cx.client.in_transaction && !cx.client.watching;
        let turn = self.turns.get(fingerprint_of(cx.client.id), cx.now);
        if let Some(Turn { at, .. }) = turn.filter(|turn| starts && turn.at > cx.now)
            && !cx.is_excepted(None)
        {
            self.wait(cx, Selected { call, key: None }, at);
        }
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if !self.counts_replies(cx) || timed.reply.is_error() || self.select(cx).is_none() {
            return;
        }
        let size = timed.reply.size as u64;
        let prepaid = self.with_replies(cx, |replies| replies.answer(size));
        if size < prepaid {
            return self.limiter.refund(cx.client, prepaid - size, cx.now);
        }
        let at = self.charge(cx, size - prepaid);
        if cx.client.in_transaction || cx.client.watching {
            self.turns.modify(fingerprint_of(cx.client.id), cx.now, |turn| turn.at = at);
        }
    }

    /// Gives back the turn of a client that left while it waited. Clients that time out and retry
    /// would otherwise lengthen the queue until none was ever served.
    fn connection(&self, cx: &mut RuleContext, event: ConnectionEvent) {
        if matches!(event, ConnectionEvent::Closed { .. })
            && let Some(turn) = self.turns.remove(fingerprint_of(cx.client.id), cx.now)
            && let Some(cost) = turn.unsent.filter(|_| turn.at > cx.now)
        {
            let prepaid = self.with_replies(cx, PrepaidReplies::settle);
            self.limiter.refund(cx.client, cost + prepaid, cx.now);
        }
    }
}

impl PrepaidReplies {
    /// Returns what to charge for a reply that is yet to come.
    fn prepay(&mut self) -> u64 {
        (self.bytes, self.count) = (self.bytes.saturating_add(self.usual_size), self.count + 1);
        self.usual_size
    }

    /// Returns what was charged for a reply that has come.
    fn answer(&mut self, size: u64) -> u64 {
        self.usual_size =
            if self.usual_size == 0 { size } else { (self.usual_size * 3 + size) / 4 };
        self.settle()
    }

    /// Returns one reply's share of what was charged.
    fn settle(&mut self) -> u64 {
        let share = self.bytes.checked_div(self.count).unwrap_or(0);
        (self.bytes, self.count) = (self.bytes - share, self.count.saturating_sub(1));
        share
    }
}

#[cfg(test)]
mod tests;
