//! Reads the client's requests, and takes each in turn.

use super::{
    Context, HIGH_WATER, NotYet, Session, Until, buffer,
    fast_path::{is_simple, needs_judging},
    in_flight::KEPT_WHOLE,
    state::ReplyMode,
};
use crate::{
    command::Command,
    resp::{ProtocolError, Read, RequestReader},
};

/// How many bytes at the start of the input are done with.
enum Taken {
    Copied(usize),
    /// They are one large request, which the caller makes the batch. That saves copying it.
    Uncopied(usize),
}

impl Session {
    #[inline]
    pub fn handle_requests(&mut self, bytes: &[u8], cx: &mut Context) {
        cx.worker.counters.bytes_in += bytes.len() as u64;
        if !self.life.takes_requests() {
            return;
        }
        if self.input.is_empty() {
            let taken = match self.take_requests(bytes, cx) {
                Taken::Copied(length) => length,
                Taken::Uncopied(length) => {
                    self.batch.bytes.extend_from_slice(&bytes[..length]);
                    length
                }
            };
            self.input.extend_from_slice(&bytes[taken..]);
        } else {
            let announced = self.partial.as_ref().map_or(0, |reader| reader.announced_length());
            buffer::append_toward(&mut self.input, bytes, announced);
            self.take_buffered(cx);
        }
    }

    pub(super) fn take_buffered(&mut self, cx: &mut Context) {
        let mut input = std::mem::take(&mut self.input);
        match self.take_requests(&input, cx) {
            Taken::Copied(length) => buffer::consume(&mut input, length),
            Taken::Uncopied(length) => self.batch.bytes = buffer::split_front(&mut input, length),
        }
        self.input = input;
    }

    fn take_requests(&mut self, input: &[u8], cx: &mut Context) -> Taken {
        cx.policy.identify(&mut self.state.client);
        if self.has_ttls_due() {
            self.pause.get_or_insert(Until::Idle);
        }
        let reader = self.partial.take().or_else(|| cx.worker.request_reader.take());
        let mut reader = reader.unwrap_or_default();
        let (mut run_start, mut taken, mut is_fast) = (0, 0, self.has_fast_path(cx));
        let mut is_copied = true;
        while taken < input.len() && self.pause.is_none() && self.life.takes_requests() {
            if taken > HIGH_WATER {
                self.pause = Some(Until::Sent);
                break;
            }
            let read = reader.read(&input[taken..], &cx.shared.limits.request);
            if let Ok(Read::Request(request, length)) = read {
                if taken == 0 {
                    self.in_flight.expect_requests(input.len() / length);
                }
                let mut command = Command::new(request);
                let is_verbatim = std::ptr::eq(request.bytes(), &input[taken..taken + length]);
                let is_simple = is_fast && is_verbatim && is_simple(&command, cx);
                let fits_run = is_simple && length <= KEPT_WHOLE;
                if fits_run && !needs_judging(&command, cx) {
                    self.join_run(&command, None, cx.now);
                } else {
                    if !fits_run {
                        self.send_run(&input[std::mem::replace(&mut run_start, taken)..taken]);
                    }
                    let Ok(notes) = self.prepare(&mut command, cx) else { break };
                    if fits_run && notes.keeps_request() {
                        self.join_run(&command, cx.worker.unless_empty(notes), cx.now);
                    } else if is_simple && taken == 0 && self.may_go_uncopied(&command, &notes) {
                        self.send_uncopied(&command, cx.worker.unless_empty(notes), cx.now);
                        (run_start, is_copied) = (length, false);
                    } else {
                        self.send_run(&input[run_start..taken]);
                        if let Some(notes) = self.hold_if_protected(&command, notes, cx) {
                            self.send(&command, notes, cx);
                        }
                        (run_start, is_fast) = (taken + length, self.has_fast_path(cx));
                    }
                }
                taken += length;
                cx.worker.counters.commands[command.spec.id] += 1;
                self.life.commands += 1;
                continue;
            }
            self.send_run(&input[std::mem::replace(&mut run_start, taken)..taken]);
            if self.send_held_deletes(cx).is_err() {
                *reader = RequestReader::default();
                break;
            }
            match read {
                Ok(Read::Empty(length)) => {
                    self.take_empty();
                    taken += length;
                    (run_start, is_fast) = (taken, self.has_fast_path(cx));
                }
                Err(error) => self.reject_input(error, cx),
                _ => {
                    _ = self.limit_before_login(&reader, cx);
                    break;
                }
            }
        }
        self.send_run(&input[run_start..taken]);
        if self.pause.is_none() {
            _ = self.send_held_deletes(cx);
        }
        // This frees the queue if no request has joined it.
        self.in_flight.discard(0);
        if !self.life.takes_requests() {
            return Taken::Copied(input.len());
        } else if reader.is_partial() {
            self.partial = Some(reader);
        } else {
            cx.worker.request_reader = Some(reader);
        }
        if is_copied { Taken::Copied(taken) } else { Taken::Uncopied(taken) }
    }

    /// An empty request counts as the command that CLIENT REPLY SKIP skips.
    fn take_empty(&mut self) {
        if !matches!(self.state.reply_mode(), ReplyMode::On | ReplyMode::Off) {
            self.batch.bytes.extend_from_slice(b"*0\r\n");
            self.state.use_up_skip();
        }
    }

    /// Redis applies its own limits to a whole request. This keeps a client that has not logged in
    /// from making the proxy buffer a huge partial one.
    fn limit_before_login(
        &mut self,
        reader: &RequestReader,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        if let Some(error) = reader.excess_before_login().filter(|_| !self.state.is_logged_in)
            && !self.confirm_login(cx)?
        {
            self.reject_input(error, cx);
        }
        Ok(())
    }

    fn reject_input(&mut self, error: ProtocolError, cx: &mut Context) {
        cx.worker.counters.protocol_errors += 1;
        self.life.stop_input(Some(error));
    }
}
