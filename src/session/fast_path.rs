//! The path of most traffic: runs of commands and replies that nobody needs to look at are copied
//! in one piece. It does nothing that the general path would not do one by one.

use std::time::Instant;

use super::{
    AuditLevel, Context, Session, buffer,
    in_flight::{Handling, KEPT_WHOLE, Pending},
    reporting::ALWAYS_SAMPLED,
    state::{NextCommand, ReplyMode},
    transaction::Transaction,
    ttl, undo,
};
use crate::{
    command::{Command, Role},
    guard::TimedReply,
    resp::{Reply, flat_frame},
};

impl Session {
    /// Whether the session's state lets commands take the fast path.
    #[inline]
    pub(super) fn has_fast_path(&self, cx: &Context) -> bool {
        (self.state.reply_mode(), self.state.next_command) == (ReplyMode::On, NextCommand::Plain)
            && !(cx.audit_failed || self.durability.awaits_certain_write())
            && self.deletes.is_none()
            && self.preparation.is_none()
    }

    /// Its bytes must follow by [`send_run`](Self::send_run) before anything else is sent.
    #[inline(always)]
    pub(super) fn join_run(&mut self, command: &Command, now: Instant) {
        self.in_flight.push_ahead_of_bytes(Pending::new(command, Handling::Relay, now));
        self.batch.count(command.spec);
    }

    #[inline]
    pub(super) fn send_run(&mut self, requests: &[u8]) {
        if !requests.is_empty() {
            buffer::append(&mut self.batch.bytes, requests);
            self.in_flight.push_bytes(requests);
        }
    }

    /// Relays up to `most` replies from the start of `bytes`. Returns how many, and their length.
    #[inline(always)]
    pub(super) fn relay_run(
        &mut self,
        bytes: &[u8],
        most: usize,
        cx: &mut Context,
    ) -> (usize, usize) {
        let is_ordinary = matches!(self.transaction, Transaction::None)
            && !(self.state.is_subscriber() || self.frame.has_begun())
            && cx.shared.audit < AuditLevel::All;
        let Some(first) = self.in_flight.front().filter(|_| is_ordinary) else { return (0, 0) };
        let (sent_at, latency) = (first.sent_at, cx.now.saturating_duration_since(first.sent_at));
        let (mut count, mut length) = (0, 0);
        for pending in self.in_flight.iter().take(most.min(cx.worker.sampler.undrawn())) {
            let is_plain = pending.handling == Handling::Relay
                && pending.notes.as_ref().is_none_or(|notes| notes.is_only_script())
                && !pending.may_block
                && pending.sent_at == sent_at;
            let size = if is_plain { flat_frame(&bytes[length..]) } else { None };
            let Some(size) = size.filter(|&size| size.max(pending.size as usize) < ALWAYS_SAMPLED)
            else {
                break;
            };
            let timed = TimedReply { reply: Reply::new(&bytes[length..length + size]), latency };
            if cx.policy.concerns_reply(pending.spec, &timed)
                || cx.shared.audit.covers(pending.spec.access, false)
            {
                break;
            }
            (count, length) = (count + 1, length + size);
        }
        if count > 0 {
            buffer::append(&mut self.output, &bytes[..length]);
            self.in_flight.discard(count);
            self.state.is_logged_in = true;
            cx.worker.sampler.pass_over(count);
            cx.worker.counters.bytes_out += length as u64;
            cx.worker.counters.count_latency(latency, count as u32);
        }
        (count, length)
    }
}

/// Whether the command goes out as it came, and leaves nothing to remember but itself.
#[inline(always)]
pub(super) fn takes_fast_path(command: &Command, cx: &Context) -> bool {
    matches!(command.spec.role, Role::Short | Role::Plain)
        && command.bytes().len() <= KEPT_WHOLE
        && !cx.policy.concerns_request(command)
        && !ttl::may_concern(command, cx)
        && !undo::may_concern(command, cx)
}
