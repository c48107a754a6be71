//! From the server to the client: each frame is matched to the command at the head of the queue.

use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;

use super::{
    Context, HIGH_WATER, Session, buffer,
    in_flight::{Handling, InFlight, Internal},
    state::ReplyMode,
    subscriptions::Notice,
    transaction::Transaction,
};
use crate::{
    command::{Command, Role, ScriptRole},
    guard::Replies,
    resp::{Garbled, Reply},
};

/// How much of a streamed reply is kept for the rules to look at.
const KEPT_OF_STREAMED: usize = 128;

/// The frame that has begun to arrive.
#[derive(Debug, Default)]
pub struct PartialFrame {
    size: usize,
    kept: Vec<u8>,
    /// It goes to the client as it comes, and only its start is kept.
    streams: bool,
}

impl PartialFrame {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.size > 0
    }

    #[inline]
    pub fn kept(&self) -> usize {
        self.kept.len()
    }
}

impl Session {
    /// Takes up to `due` replies from the start of `bytes`, counts them off, and returns the rest.
    #[inline]
    pub fn handle_replies<'a>(
        &mut self,
        mut bytes: &'a [u8],
        due: &mut usize,
        cx: &mut Context,
    ) -> Result<&'a [u8], Garbled> {
        while let Some(&first) = bytes.first().filter(|_| *due > 0) {
            if self.state.reply_mode() == ReplyMode::Raw {
                self.output.extend_from_slice(std::mem::take(&mut bytes));
                break;
            } else if let (count @ 1.., length) = self.relay_run(bytes, *due, cx) {
                (bytes, *due) = (&bytes[length..], *due - count);
                continue;
            } else if !self.frame.has_begun() && self.reads_elements_apart(first) {
                self.scanner.stop_after_header();
            }
            match self.scanner.scan(bytes) {
                Ok(end) => {
                    let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
                    self.handle_piece(piece, end.map(|_| self.scanner.elements()), cx);
                    let is_whole_reply = end.is_some() && !self.transaction.is_executing();
                    (bytes, *due) = (rest, *due - usize::from(is_whole_reply));
                }
                Err(Garbled) if self.client().replies == Replies::Uncounted => {
                    self.state.set_reply_mode(ReplyMode::Raw)
                }
                Err(Garbled) => {
                    self.end("the server's reply is not RESP");
                    return Err(Garbled);
                }
            }
        }
        // Replies wait for TTLs, but never so many that the client could pass a buffer limit.
        self.held_from.take_if(|held_from| self.output.len() - *held_from > HIGH_WATER);
        Ok(bytes)
    }

    /// Whether a reply has begun to arrive and has not ended.
    pub fn is_mid_reply(&self) -> bool {
        self.frame.has_begun()
    }

    /// From here on replies are relayed as they come, and nothing is rewritten that needs one.
    pub(super) fn stop_counting(&mut self, cx: &mut Context) {
        self.state.set_reply_mode(ReplyMode::Uncounted);
        self.abandon_commands(cx);
        self.abandon_sent_ttls(cx);
        self.held_from = None;
    }

    /// Reports every open command with an unknown outcome.
    pub(super) fn abandon_commands(&mut self, cx: &mut Context) {
        let mut queued = self.transaction.take_queue();
        while let Some((pending, request)) = queued.pop().or_else(|| self.in_flight.pop()) {
            self.report(&pending, &request, None, cx);
            if self.in_flight.len() < self.life.unsent.into() {
                pending.give_back_ttl_claim(cx);
            } else {
                cx.reread(&pending, &request, |command, cx| {
                    self.note_ttls(command, &pending, None, cx);
                    self.state.forget_what_may_change(command);
                });
            }
            if let Some(check) = pending.notes.and_then(|notes| notes.check) {
                check.conclude(None, cx.observer);
            }
        }
    }

    /// Takes the next part of a frame. With its last part comes its count of elements.
    #[inline(always)]
    fn handle_piece(&mut self, piece: &[u8], elements: Option<u64>, cx: &mut Context) {
        cx.worker.counters.bytes_out += piece.len() as u64;
        match elements {
            Some(elements) if !self.frame.has_begun() => {
                let reply = Reply::measured(piece, piece.len(), elements);
                if self.may_stream(piece[0]) {
                    buffer::append(&mut self.output, piece);
                    self.finish_relayed(&reply, cx);
                } else {
                    self.handle_frame(reply, cx);
                }
            }
            _ => self.handle_partial(piece, elements, cx),
        }
    }

    /// Whether the elements of a frame that starts like this are taken as frames. Those of EXEC
    /// answer a command each, and among uncounted replies an array can be shorter than it says.
    fn reads_elements_apart(&self, first: u8) -> bool {
        match self.client().replies {
            Replies::Uncounted => matches!(first, b'*' | b'~' | b'%' | b'>' | b'|'),
            _ => first == b'*' && self.awaits_exec(),
        }
    }

    /// Whether a frame that starts like this goes to the client whatever else it holds.
    #[inline(always)]
    fn may_stream(&self, first: u8) -> bool {
        let relays = match self.awaiting().front() {
            Some(head) => head.handling == Handling::Relay && !self.state.is_subscriber(),
            None => self.client().replies == Replies::Uncounted,
        };
        relays && !matches!(first, b'-' | b'>') && !self.transaction.is_open()
    }

    /// The queue whose head the next reply answers.
    #[inline(always)]
    fn awaiting(&self) -> &InFlight {
        match &self.transaction {
            Transaction::Executing(queued) => queued,
            _ => &self.in_flight,
        }
    }

    #[inline(always)]
    fn awaiting_mut(&mut self) -> &mut InFlight {
        match &mut self.transaction {
            Transaction::Executing(queued) => queued,
            _ => &mut self.in_flight,
        }
    }

    fn handle_partial(&mut self, piece: &[u8], elements: Option<u64>, cx: &mut Context) {
        if !self.frame.has_begun() {
            self.frame.streams = self.may_stream(piece[0]);
            // A client may have to write the rest of its pipeline before it reads this reply.
            self.state.is_logged_in |= self.frame.streams && !self.is_idle();
        }
        self.frame.size += piece.len();
        let room =
            if self.frame.streams { KEPT_OF_STREAMED - self.frame.kept.len() } else { usize::MAX };
        self.frame.kept.extend_from_slice(&piece[..piece.len().min(room)]);
        if self.frame.streams {
            self.output.extend_from_slice(piece);
        }
        let Some(elements) = elements else { return };
        let frame = std::mem::take(&mut self.frame);
        let reply = Reply::measured(&frame.kept, frame.size, elements);
        if frame.streams { self.finish_relayed(&reply, cx) } else { self.handle_frame(reply, cx) }
    }

    /// Ends the command at the head, whose reply the client already has.
    #[inline(always)]
    fn finish_relayed(&mut self, reply: &Reply, cx: &mut Context) {
        let Some((head, request)) = self.awaiting().peek() else { return };
        self.report(head, request, Some(reply), cx);
        self.state.is_logged_in = true;
        self.awaiting_mut().discard(1);
        self.finish_exec_if_complete(cx);
    }

    fn handle_frame(&mut self, frame: Reply, cx: &mut Context) {
        if self.handle_notice(&frame, cx) {
            return;
        }
        let swapped = self.swap_error(&frame, cx);
        let reply = swapped.as_deref().map_or(frame, Reply::new);
        let Some(head) = self.awaiting().front() else {
            return self.output.extend_from_slice(reply.bytes());
        };
        match (head.handling, head.spec.role) {
            (Handling::Internal(reader), _) => self.handle_internal(reader, &reply, cx),
            (Handling::Walk, _) => self.handle_page(&reply, cx),
            (Handling::Refused, role) => {
                if swapped.is_none() {
                    self.refusals.forget_oldest();
                }
                self.handle_refused_in_transaction(role, cx);
                self.answer(&reply, cx)
            }
            (_, role) if self.handle_in_transaction(role, &reply, cx) => {}
            _ => self.inspect(&reply, cx),
        }
    }

    /// Relays a push or a pub/sub frame, and says whether it was one.
    fn handle_notice(&mut self, frame: &Reply, cx: &mut Context) -> bool {
        let is_push = frame.bytes().starts_with(b">");
        let awaited = self.in_flight.front().map(|head| (head.handling, head.spec.role));
        let may_be_notice = is_push
            || self.state.is_subscriber()
            || matches!(awaited, Some((Handling::Confirmations(_), _)));
        let notice = may_be_notice.then(|| self.state.subscriptions.read(frame)).flatten();
        match (notice, awaited) {
            (None, _) if !is_push => return false,
            (
                Some(Notice::Confirmation { role, left }),
                Some((Handling::Confirmations(due), asked)),
            ) if role == asked => {
                self.state.is_logged_in = true;
                if due == 1 || (due == 0 && left == 0) {
                    self.answer(frame, cx);
                    return true;
                } else if let Some(head) = self.in_flight.front_mut() {
                    head.handling = Handling::Confirmations(due.saturating_sub(1));
                }
            }
            _ => {}
        }
        buffer::append(&mut self.output, frame.bytes());
        true
    }

    fn swap_error(&mut self, frame: &Reply, cx: &mut Context) -> Option<BytesMut> {
        let code = frame.error_code()?;
        cx.worker.met_replica |= matches!(code, b"READONLY" | b"REDIRECT");
        match code {
            b"MOVED" | b"ASK" | b"REDIRECT" => {
                self.addresses.as_ref()?.translate(None, frame.bytes()).map(|new| new[..].into())
            }
            b"BUSY" | b"LOADING" => {
                cx.shared.unavailable_replies.fetch_add(1, Relaxed);
                None
            }
            _ => self.refusals.swap(frame.bytes(), &cx.shared.marker),
        }
    }

    /// Gives the client the reply to the command at the head, and does nothing more with it.
    pub(super) fn answer(&mut self, reply: &Reply, cx: &mut Context) {
        self.output.extend_from_slice(reply.bytes());
        self.conclude_head(reply, cx);
    }

    pub(super) fn conclude_head(&mut self, reply: &Reply, cx: &mut Context) {
        if let Some((head, request)) = self.in_flight.peek() {
            self.report(head, request, Some(reply), cx);
            self.in_flight.discard(1);
        }
    }

    /// Learns from the reply to the command at the head, and then relays it.
    fn inspect(&mut self, reply: &Reply, cx: &mut Context) {
        let Some((pending, request)) = self.awaiting_mut().pop() else { return };
        let (spec, notes) = (pending.spec, pending.notes.as_deref());
        let learn = |command: &Command, cx: &mut Context| {
            self.state.learn(command, reply);
            self.durability.learn(command, reply);
            if reply.is_error() {
                self.doubt_framing_after_error(command);
            }
            if matches!(spec.role, Role::Auth | Role::Hello)
                && let Some((user, _)) = command.hello().login
            {
                cx.policy.identify(&mut self.state.client);
                cx.observer.login(self.client(), user, !reply.is_error());
            }
            self.note_ttls(command, &pending, Some(reply), cx)
        };
        let mut replacement = cx.reread(&pending, &request, learn).flatten();
        match (spec.role, notes) {
            _ if reply.is_error() => {}
            (Role::Multi, _) => self.transaction = Transaction::begin(),
            (Role::Wait, Some(notes)) => replacement = super::wait::limit_reply(reply, notes),
            (Role::Topology, _) if let Some(addresses) = &self.addresses => {
                replacement = addresses.translate(Some(spec), reply.bytes())
            }
            (Role::Script(ScriptRole::DropLibraries), _) => cx.shared.scripts.forget_functions(),
            (Role::Script(ScriptRole::LoadLibrary), Some(notes)) => notes
                .script
                .iter()
                .for_each(|code| cx.shared.scripts.insert_functions(code, cx.now)),
            _ => {}
        }
        buffer::append(&mut self.output, replacement.as_deref().unwrap_or(reply.bytes()));
        self.report(&pending, &request, Some(reply), cx);
        if spec.role == Role::Uncounted && !reply.is_error() {
            self.stop_counting(cx);
        }
        self.finish_exec_if_complete(cx);
    }

    fn handle_internal(&mut self, reader: Internal, reply: &Reply, cx: &mut Context) {
        match reader {
            _ if self.handle_checkpoint(reply, cx) => {}
            Internal::Checkpoint(_) => self.end("the server skipped a reply"),
            _ => self.finish_internal(reply, cx),
        }
    }

    /// Gives the reply to whoever sent the internal command at the head.
    pub(super) fn finish_internal(&mut self, reply: &Reply, cx: &mut Context) {
        let Some(head) = self.in_flight.front_mut() else { return };
        let Handling::Internal(reader) = head.handling else { return };
        let (sent_at, check) = (head.sent_at, head.notes.take().and_then(|notes| notes.check));
        self.in_flight.discard(1);
        match reader {
            Internal::Nobody | Internal::Checkpoint(_) => {}
            Internal::Lookup => self.handle_lookup_reply(reply, cx),
            Internal::Ttl => self.handle_ttl_reply(reply, sent_at, cx),
            Internal::Framing => self.handle_framing_reply(reply, cx),
            Internal::Check => check
                .into_iter()
                .for_each(|check| check.conclude(Some(&reply.decode()), cx.observer)),
        }
    }
}
