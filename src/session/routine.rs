//! The short cut for most traffic: runs of commands and replies that nobody needs to look at are
//! copied in one piece. It does nothing that the general path would not do one by one.

use std::time::Instant;

use super::{
    AuditLevel, Context, Session,
    in_flight::{Handling, KEPT_WHOLE, Pending},
    sharing::LARGE_REPLY,
};
use crate::{
    command::{Command, Effect, Role},
    guard::{Replies, TimedReply},
    resp::{Reply, flat_frame},
};

impl Session {
    /// Whether the command goes out as it came, and leaves nothing to remember but itself.
    #[inline(always)]
    pub(super) fn is_routine(&self, command: &Command, cx: &Context) -> bool {
        matches!(command.spec.role, Role::Short | Role::Plain)
            && command.bytes().len() <= KEPT_WHOLE
            && self.client.replies == Replies::Counted
            && !(self.state.asking || cx.audit_failed)
            && !cx.policy.concerns_request(command)
            && !(cx.policy.attaches_ttls() && command.spec.effect != Effect::None)
    }

    /// Its bytes must follow by [`send_run`](Self::send_run) before anything else is sent.
    #[inline(always)]
    pub(super) fn join_run(&mut self, command: &Command, now: Instant) {
        self.in_flight.push_ahead_of_bytes(Pending::new(command, Handling::Relay, now));
        self.sharing.add_to_batch(command.spec);
    }

    #[inline]
    pub(super) fn send_run(&mut self, requests: &[u8]) {
        self.upstream.extend_from_slice(requests);
        self.in_flight.push_bytes(requests);
    }

    /// Relays up to `most` replies from the start of `bytes`. Returns how many, and their length.
    #[inline(always)]
    pub(super) fn relay_run(
        &mut self,
        bytes: &[u8],
        most: usize,
        cx: &mut Context,
    ) -> (usize, usize) {
        let state = &self.state;
        let is_ordinary = !(state.in_transaction
            || state.executing
            || state.is_subscriber()
            || self.frame.has_begun());
        let Some(first) =
            self.in_flight.front().filter(|_| is_ordinary && cx.shared.audit < AuditLevel::All)
        else {
            return (0, 0);
        };
        let (sent_at, latency) = (first.sent_at, cx.now.saturating_duration_since(first.sent_at));
        let (mut count, mut length, mut has_short) = (0, 0, false);
        for pending in self.in_flight.iter().take(most.min(cx.worker.sampler.undrawn())) {
            let is_plain = pending.handling == Handling::Relay
                && pending.notes.is_none()
                && !pending.may_block;
            let Some(size) =
                flat_frame(&bytes[length..]).filter(|&size| is_plain && size < LARGE_REPLY)
            else {
                break;
            };
            let answer = TimedReply { reply: Reply::new(&bytes[length..length + size]), latency };
            if pending.sent_at != sent_at
                || cx.policy.concerns_reply(pending.spec, &answer)
                || cx.shared.audit.covers(pending.spec.access, false)
            {
                break;
            }
            (count, length) = (count + 1, length + size);
            has_short |= pending.spec.role == Role::Short;
        }
        if count > 0 {
            self.output.extend_from_slice(&bytes[..length]);
            self.in_flight.discard(count);
            self.state.logged_in = true;
            self.sharing.is_proven |= has_short;
            cx.worker.sampler.pass_over(count);
            cx.worker.counters.bytes_out += length as u64;
            cx.worker.counters.count_latency(latency, count as u32);
        }
        (count, length)
    }
}
