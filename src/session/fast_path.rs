//! The path of most traffic: a run of commands that go out as they came, or of simple replies, is
//! copied in one piece. It does nothing that the general path would not do one by one.

use std::time::Instant;

use super::{
    Context, HIGH_WATER, Session, buffer,
    in_flight::{Handling, Pending},
    notes::Notes,
    state::{NextCommand, ReplyMode},
    ttl, undo,
};
use crate::{
    command::{Command, Role, ScriptRole},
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
    pub(super) fn join_run(&mut self, command: &Command, notes: Option<Box<Notes>>, now: Instant) {
        let pending = self.count_simple(command, notes, now);
        self.in_flight.push_ahead_of_bytes(pending);
    }

    /// Whether the command would be the whole batch, since the session pauses after one so large.
    pub(super) fn may_go_uncopied(&self, command: &Command, notes: &Notes) -> bool {
        command.bytes().len() > HIGH_WATER && self.batch.is_empty() && notes.keeps_request()
    }

    /// Its bytes must become the batch's before anything else is sent.
    pub(super) fn send_uncopied(
        &mut self,
        command: &Command,
        notes: Option<Box<Notes>>,
        now: Instant,
    ) {
        let pending = self.count_simple(command, notes, now);
        self.in_flight.push(command, pending);
    }

    #[inline(always)]
    fn count_simple(
        &mut self,
        command: &Command,
        notes: Option<Box<Notes>>,
        now: Instant,
    ) -> Pending {
        let handling =
            notes.as_ref().map_or(Handling::Relay, |notes| self.handling_of(command, notes));
        self.batch.count(command.spec, notes.as_ref().and_then(|notes| notes.script.as_deref()));
        let mut pending = Pending::new(command, handling, now);
        pending.notes = notes;
        pending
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
        let is_ordinary =
            !(self.is_in_transaction() || self.state.is_subscriber() || self.frame.has_begun());
        let Some(first) = self.in_flight.front().filter(|_| is_ordinary) else { return (0, 0) };
        let (sent_at, latency) = (first.sent_at, cx.now.saturating_duration_since(first.sent_at));
        let (mut in_flight, mut count, mut length) = (std::mem::take(&mut self.in_flight), 0, 0);
        for (pending, request) in in_flight.commands().take(most) {
            let is_relayed = matches!(pending.handling, Handling::Relay | Handling::Track)
                && !pending.may_block
                && pending.sent_at == sent_at;
            let Some(size) = is_relayed.then(|| flat_frame(&bytes[length..])).flatten() else {
                break;
            };
            let reply = Reply::new(&bytes[length..length + size]);
            if pending.handling == Handling::Track {
                cx.reread(pending, request, |command, cx| {
                    self.note_ttls(command, pending, Some(&reply), cx)
                });
            }
            self.report_answered(pending, request, &TimedReply { reply, latency }, cx);
            (count, length) = (count + 1, length + size);
        }
        in_flight.discard(count);
        self.in_flight = in_flight;
        if count > 0 {
            buffer::append(&mut self.output, &bytes[..length]);
            self.state.is_logged_in = true;
            cx.worker.counters.bytes_out += length as u64;
            cx.worker.counters.count_latency(latency, count as u32);
        }
        (count, length)
    }
}

/// Whether the command changes nothing about its connection, and is sent without delay.
#[inline(always)]
pub(super) fn is_simple(command: &Command, cx: &Context) -> bool {
    use ScriptRole::{CallFunction, Eval, EvalSha};
    matches!(
        command.spec.role,
        Role::Short | Role::Plain | Role::Script(Eval | EvalSha | CallFunction)
    ) && !undo::may_concern(command, cx)
}

#[inline(always)]
pub(super) fn needs_judging(command: &Command, cx: &Context) -> bool {
    cx.policy.concerns_request(command) || ttl::may_concern(command, cx)
}
