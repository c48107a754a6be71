//! From the server to the client: each frame is matched to the command at the head of the queue.

use bytes::BytesMut;

use super::{
    Context, Session,
    in_flight::{Errand, Handling, InFlight},
    subscriptions::Notice,
};
use crate::{
    command::{Command, Role, ScriptRole},
    guard::Replies,
    resp::{Garbled, Reply, encode_error},
};

/// How much of a streamed reply is kept for the rules to look at.
const KEPT_OF_STREAMED: usize = 128;

const PROTECTED_MODE: &[u8] = b"DENIED respguard is in protected mode: the server behind it needs no password, so only \
    clients on its own host may connect. Give the server a password, or set protected_mode = false.";

/// The frame that has begun to arrive.
#[derive(Debug, Default)]
pub struct PartialFrame {
    size: usize,
    kept: Vec<u8>,
    /// It goes to the client as it comes, and only its start is kept.
    streams: bool,
}

impl PartialFrame {
    pub fn has_begun(&self) -> bool {
        self.size > 0
    }

    pub fn kept(&self) -> usize {
        self.kept.len()
    }
}

impl Session {
    /// Takes bytes from the client's own connection.
    pub fn handle_replies(&mut self, mut bytes: &[u8], cx: &mut Context) {
        while let Some(&first) = bytes.first().filter(|_| self.ending.is_none()) {
            if self.state.is_raw {
                self.output.extend_from_slice(bytes);
                break;
            } else if let (1.., length) = self.relay_run(bytes, usize::MAX, cx) {
                bytes = &bytes[length..];
                continue;
            } else if !self.frame.has_begun() && self.reads_elements_apart(first) {
                self.scanner.stop_after_header();
            }
            match self.scanner.scan(bytes) {
                Ok(end) => {
                    let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
                    self.handle_piece(piece, end.map(|_| self.scanner.elements()), cx);
                    bytes = rest;
                }
                Err(Garbled) if self.client.replies == Replies::Uncounted => {
                    self.state.is_raw = true
                }
                Err(Garbled) => self.end("the server's reply is not RESP"),
            }
        }
        self.resume(cx);
    }

    /// Takes the next part of a frame. With its last part comes its count of elements.
    #[inline(always)]
    pub(super) fn handle_piece(&mut self, piece: &[u8], elements: Option<u64>, cx: &mut Context) {
        cx.worker.counters.bytes_out += piece.len() as u64;
        match elements {
            Some(elements) if !self.frame.has_begun() => {
                let reply = Reply::measured(piece, piece.len(), elements);
                if self.may_stream(piece[0]) && !self.state.in_transaction {
                    self.output.extend_from_slice(piece);
                    self.finish_relayed(&reply, cx);
                } else {
                    self.handle_frame(reply, cx);
                }
            }
            _ => self.handle_partial(piece, elements, cx),
        }
    }

    /// From here on replies are relayed as they come, and nothing is rewritten that needs one.
    pub(super) fn lose_count(&mut self, cx: &mut Context) {
        self.client.replies = Replies::Uncounted;
        (self.state.is_sticky, self.state.silence) = (true, Default::default());
        self.abandon_all(cx);
        (self.state.in_transaction, self.state.executing) = (false, false);
        (self.expiries, self.releasable) = (None, None);
    }

    /// Reports every open command with an unknown outcome.
    pub(super) fn abandon_all(&mut self, cx: &mut Context) {
        let mut reader = crate::resp::RequestReader::default();
        while let Some((pending, request)) = self.queued.pop().or_else(|| self.in_flight.pop()) {
            self.report(&pending, &request, None, cx);
            if let Some(request) = reader.reread(&request) {
                self.state.forget_what_may_change(
                    &Command { spec: pending.spec, request },
                    &mut self.client,
                );
            }
        }
    }

    /// Whether the elements of a frame that starts like this are taken as frames. Those of EXEC
    /// answer a command each, and among uncounted replies an array can be shorter than it says.
    fn reads_elements_apart(&self, first: u8) -> bool {
        match self.client.replies {
            Replies::Uncounted => matches!(first, b'*' | b'~' | b'%' | b'>' | b'|'),
            _ => first == b'*' && self.awaits_exec(),
        }
    }

    /// Whether a frame that starts like this goes to the client whatever else it holds.
    #[inline(always)]
    fn may_stream(&self, first: u8) -> bool {
        let relays = match self.awaiting().front() {
            Some(head) => head.handling == Handling::Relay && !self.state.is_subscriber(),
            None => self.client.replies == Replies::Uncounted,
        };
        relays && !matches!(first, b'-' | b'>')
    }

    /// The queue whose head the next reply answers.
    #[inline(always)]
    fn awaiting(&self) -> &InFlight {
        if self.state.executing { &self.queued } else { &self.in_flight }
    }

    #[inline(always)]
    fn awaiting_mut(&mut self) -> &mut InFlight {
        if self.state.executing { &mut self.queued } else { &mut self.in_flight }
    }

    fn handle_partial(&mut self, piece: &[u8], elements: Option<u64>, cx: &mut Context) {
        if !self.frame.has_begun() {
            self.frame.streams = self.may_stream(piece[0]) && !self.state.in_transaction;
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
        self.state.logged_in = true;
        let queue = if self.state.executing { &self.queued } else { &self.in_flight };
        let Some((head, request)) = queue.peek() else { return };
        self.sharing.note_success(head.spec, reply, cx.now);
        self.report(head, request, Some(reply), cx);
        self.awaiting_mut().discard(1);
        if self.state.executing {
            self.finish_exec_if_complete(cx);
        }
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
        let role = head.spec.role;
        match head.handling {
            Handling::Errand(errand) => {
                self.in_flight.discard(1);
                self.handle_errand(errand, &reply, cx);
            }
            Handling::Walk => self.handle_page(&reply, cx),
            Handling::Refused => {
                if swapped.is_none() {
                    self.refusals.forget_oldest();
                }
                self.answer(&reply, cx)
            }
            _ if self.state.in_transaction && reply.is_queued() => {
                self.handle_queued(role, &reply, cx)
            }
            _ if self.state.in_transaction && role == Role::Exec => self.handle_exec(&reply, cx),
            _ => {
                if self.state.in_transaction
                    && matches!(role, Role::Discard | Role::Reset)
                    && !reply.is_error()
                {
                    self.end_transaction(b"-DISCARDED\r\n", cx);
                }
                self.state.logged_in |= !reply.is_error();
                self.study(&reply, cx);
            }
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
                self.state.logged_in = true;
                if due == 1 || (due == 0 && left == 0) {
                    self.answer(frame, cx);
                    return true;
                } else if let Some(head) = self.in_flight.front_mut() {
                    head.handling = Handling::Confirmations(due.saturating_sub(1));
                }
            }
            _ => {}
        }
        self.output.extend_from_slice(frame.bytes());
        true
    }

    fn swap_error(&mut self, frame: &Reply, cx: &Context) -> Option<BytesMut> {
        match frame.error_code()? {
            b"MOVED" | b"ASK" | b"REDIRECT" => {
                self.addresses.translate(None, frame.bytes()).map(|bytes| bytes[..].into())
            }
            b"BUSY" | b"LOADING" => {
                cx.shared.unavailable_replies.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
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
    fn study(&mut self, reply: &Reply, cx: &mut Context) {
        let Some((pending, request)) = self.awaiting_mut().pop() else { return };
        let (spec, mut reader) = (pending.spec, std::mem::take(&mut cx.worker.reader));
        let mut replacement = None;
        if let Some(command) = reader.reread(&request).map(|request| Command { spec, request }) {
            self.state.learn(&command, reply, &mut self.client, cx);
            replacement = pending
                .tracking()
                .and_then(|tracking| self.note_expiries(&command, tracking, reply, cx));
        }
        cx.worker.reader = reader;

        let script = pending.notes.as_ref().and_then(|notes| notes.script.as_deref());
        match spec.role {
            Role::Auth | Role::Hello | Role::Reset | Role::Select => {
                self.sharing.require_new_proof()
            }
            _ if reply.is_error() => {}
            Role::Topology => replacement = self.addresses.translate(Some(spec), reply.bytes()),
            Role::Script(ScriptRole::DropLibraries) => cx.shared.scripts.forget_functions(),
            Role::Script(ScriptRole::LoadLibrary) => {
                script
                    .into_iter()
                    .for_each(|library| cx.shared.scripts.insert_functions(library, cx.now));
            }
            _ => self.sharing.note_success(spec, reply, cx.now),
        }
        self.output.extend_from_slice(replacement.as_deref().unwrap_or(reply.bytes()));
        self.report(&pending, &request, Some(reply), cx);
        if spec.role == Role::Uncounted && !reply.is_error() {
            self.lose_count(cx);
        } else if self.state.executing {
            self.finish_exec_if_complete(cx);
        }
    }

    fn handle_errand(&mut self, errand: Errand, reply: &Reply, cx: &mut Context) {
        let needs_login = reply.error_code() == Some(b"NOAUTH");
        match errand {
            Errand::ProtectedMode if needs_login => {}
            Errand::ProtectedMode => {
                match reply.is_error() {
                    true => self.output.extend_from_slice(reply.bytes()),
                    false => encode_error(&mut self.output, PROTECTED_MODE),
                }
                self.end("protected mode");
            }
            Errand::LoginLimits => {
                (self.state.logged_in, self.state.denied_without_login) =
                    (!needs_login, needs_login)
            }
            Errand::ReplyMode => {
                self.state.obeys_client_reply = Some(!reply.is_error());
                // No other reply may come to show it.
                self.state.logged_in |= !reply.is_error();
            }
            Errand::ServerId => self.sharing.learn_server(reply),
            Errand::Asking => {}
            Errand::Expiry => self.handle_follow_up(reply, cx),
        }
    }
}
