//! From the server to the client: each frame is matched to the command at the head of the queue.
//!
//! EXEC's array is read as a header and then one frame for each queued command, so that each gets the
//! treatment that it would get outside.

use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;

use super::{
    Addresses, Context, Traffic,
    frames::Frames,
    in_flight::{Handling, Pending},
    outcomes::Outcomes,
    output::Output,
    pipeline::Pipeline,
    reporting::Sent,
    runner::Runner,
    state::ReplyMode,
    subscriptions::Notice,
    transaction::Transaction,
};
use crate::{
    command::{Access, Command, Effect, Role},
    guard::TimedReply,
    procedure::{Framing, FramingCheck, WaitForEarlierWrites},
    resp::{Garbled, Reply, encode_error, encode_header, flat_frame},
};

/// Lives for one read from the server.
pub struct Receiver<'a> {
    pub frames: &'a mut Frames,
    pub pipeline: &'a mut Pipeline,
    pub output: &'a mut Output,
    pub runner: &'a mut Runner,
    pub traffic: &'a mut Traffic,
    pub addresses: Option<&'a dyn Addresses>,
}

impl Receiver<'_> {
    #[inline]
    pub fn read(&mut self, mut bytes: &[u8], cx: &mut Context) -> Result<(), Garbled> {
        while let Some(&first) = bytes.first() {
            if self.frames.is_raw {
                self.output.push(std::mem::take(&mut bytes));
                break;
            } else if let length @ 1.. = self.relay_run(bytes, cx) {
                bytes = &bytes[length..];
                continue;
            } else if !self.frames.has_begun() {
                let streams = self.may_stream(first);
                self.frames.begin(streams, self.reads_elements_apart(first));
                // A client may have to write the rest of its pipeline before it reads this reply.
                self.pipeline.state.is_logged_in |= streams && !self.pipeline.is_idle();
            }
            match self.frames.read(&mut bytes, self.output) {
                Ok(Some(frame)) if frame.was_streamed => self.conclude_head(&frame.reply(), cx),
                Ok(Some(frame)) => self.handle_frame(frame.reply(), cx),
                Ok(None) => {}
                Err(Garbled) if !self.pipeline.counts_replies() => self.frames.is_raw = true,
                Err(Garbled) => return Err(Garbled),
            }
        }
        self.output.release_if_large();
        Ok(())
    }

    #[inline(always)]
    fn outcomes(&mut self) -> Outcomes<'_> {
        Outcomes { pipeline: self.pipeline, output: self.output, runner: self.runner }
    }

    /// Relays the simple replies at the start of `bytes` in one piece, and returns their length. It does
    /// nothing that the general path would not do for each.
    #[inline(always)]
    fn relay_run(&mut self, bytes: &[u8], cx: &mut Context) -> usize {
        let pipeline = &mut self.pipeline;
        let is_ordinary = matches!(pipeline.transaction, Transaction::None)
            && !(pipeline.state.is_subscriber() || self.frames.has_begun() || self.output.skips());
        let Some(first) = pipeline.in_flight.front().filter(|_| is_ordinary) else { return 0 };
        let (sent_at, latency) = (first.sent_at, cx.now.saturating_duration_since(first.sent_at));
        let (mut in_flight, mut count, mut length) =
            (std::mem::take(&mut pipeline.in_flight), 0, 0);
        for (pending, request) in in_flight.commands() {
            let is_relayed = matches!(pending.handling, Handling::Relay | Handling::Track)
                && !pending.may_block
                && pending.sent_at == sent_at;
            let Some(size) = is_relayed.then(|| flat_frame(&bytes[length..])).flatten() else {
                break;
            };
            let reply = Reply::new(&bytes[length..length + size]);
            let timed = &TimedReply { reply, latency };
            if pending.handling == Handling::Track {
                pending.reread(request, cx, |command, cx| {
                    self.outcomes().note_ttls(command, pending, Some(&reply), cx);
                    let sent = Sent { client: self.pipeline.client(), pending, request };
                    sent.report_answered(Some(command), timed, cx);
                });
            } else {
                let sent = Sent { client: self.pipeline.client(), pending, request };
                sent.report_answered(None, timed, cx);
            }
            (count, length) = (count + 1, length + size);
        }
        in_flight.discard(count);
        self.pipeline.in_flight = in_flight;
        if count > 0 {
            self.output.reply(&bytes[..length]);
            self.pipeline.state.is_logged_in = true;
            cx.worker.counters.count_latency(latency, count as u32);
        }
        length
    }

    /// Whether the elements of a frame that starts like this are taken as frames. Those of EXEC
    /// answer a command each, and among uncounted replies an array can be shorter than it says.
    fn reads_elements_apart(&self, first: u8) -> bool {
        if !self.pipeline.counts_replies() {
            return matches!(first, b'*' | b'~' | b'%' | b'>' | b'|');
        }
        let is_exec = |head: &Pending| head.spec.role == Role::Exec && !head.is_internal();
        first == b'*'
            && self.pipeline.transaction.is_open()
            && self.pipeline.in_flight.front().is_some_and(is_exec)
    }

    /// Whether a frame that starts like this goes to the client whatever else it holds.
    #[inline(always)]
    fn may_stream(&self, first: u8) -> bool {
        let pipeline = &self.pipeline;
        let relays = match pipeline.awaiting().front() {
            Some(head) => head.handling == Handling::Relay && !pipeline.state.is_subscriber(),
            None => !pipeline.counts_replies(),
        };
        relays && !matches!(first, b'-' | b'>') && !pipeline.transaction.is_open()
    }

    fn handle_frame(&mut self, frame: Reply, cx: &mut Context) {
        if self.handle_notice(&frame, cx) {
            return;
        }
        let swapped = self.swap_error(&frame, cx);
        let reply = swapped.as_deref().map_or(frame, Reply::new);
        let Some(head) = self.pipeline.awaiting().front() else {
            // What follows a failed check of the framing answers the proxy's own command.
            let is_stray = self
                .runner
                .result::<FramingCheck>()
                .is_some_and(|it| it.framing == Framing::Broken);
            return self.output.push(if is_stray { &[] } else { reply.bytes() });
        };
        let (handling, role) = (head.handling, head.spec.role);
        if handling == Handling::Copy {
            return self.handle_copy_reply(&reply, cx);
        } else if head.is_internal() {
            let Some((command, _)) = self.pipeline.in_flight.pop() else { return };
            return self.runner.handle_reply(&command, &reply, self.pipeline, cx);
        }
        self.traffic.errors += u64::from(reply.is_error());
        match &mut self.pipeline.transaction {
            Transaction::Open(open) if handling == Handling::Refused && role != Role::Exec => {
                open.has_refusal = true
            }
            _ if handling == Handling::Refused && role == Role::Exec => {
                self.outcomes().abort_transaction(Some(b"-EXECABORT\r\n"), cx)
            }
            _ if handling == Handling::Refused => {}
            Transaction::Open(_) => return self.handle_in_transaction(role, &reply, cx),
            _ => return self.inspect(&reply, cx),
        }
        self.output.reply(reply.bytes());
        self.conclude_head(&reply, cx);
    }

    /// Relays a push or a pub/sub frame, and says whether it was one.
    fn handle_notice(&mut self, frame: &Reply, cx: &mut Context) -> bool {
        let (is_push, pipeline) = (frame.bytes().starts_with(b">"), &mut self.pipeline);
        let head = pipeline.awaiting().front().map(|head| (head.handling, head.spec));
        // Inside EXEC a subscriber can read data, and a list can hold `message` too.
        let is_data = pipeline.transaction.executing().is_some()
            && head.is_some_and(|(_, spec)| spec.access == Access::Read);
        let may_be_notice = is_push
            || (pipeline.state.is_subscriber() && !is_data)
            || matches!(head, Some((Handling::Confirmations(_), _)));
        let notice = may_be_notice.then(|| pipeline.state.subscriptions.read(frame)).flatten();
        if notice.is_none() && !is_push {
            return false;
        }
        self.output.push(frame.bytes());
        if let Some(Notice::Confirmation { role, left }) = notice
            && let Some((Handling::Confirmations(due), spec)) = head
            && role == spec.role
        {
            pipeline.state.is_logged_in = true;
            if due == 1 || (due == 0 && left == 0) {
                self.conclude_head(frame, cx);
            } else if let Some(head) = pipeline.awaiting_mut().front_mut() {
                head.handling = Handling::Confirmations(due.saturating_sub(1));
            }
        }
        true
    }

    /// What stands in for a marker's reply, or for a redirection.
    fn swap_error(&self, frame: &Reply, cx: &mut Context) -> Option<Vec<u8>> {
        let (code, head) = (frame.error_code(), self.pipeline.awaiting().front());
        let refusal = match head {
            Some(head) if head.handling == Handling::Refused && code != Some(b"NOAUTH") => {
                head.decision.as_ref().and_then(|decision| decision.plan.refusal.as_ref())
            }
            None if code.is_some() => self.pipeline.numbered_errors.find(frame.bytes()),
            _ => None,
        };
        if let Some(refusal) = refusal {
            let mut error = BytesMut::new();
            encode_error(&mut error, refusal.as_bytes());
            return Some(error.into());
        }
        cx.worker.met_replica |= matches!(code?, b"READONLY" | b"REDIRECT");
        if matches!(code?, b"BUSY" | b"LOADING") {
            cx.shared.unavailable_replies.fetch_add(1, Relaxed);
        }
        let addresses =
            self.addresses.filter(|_| matches!(code, Some(b"MOVED" | b"ASK" | b"REDIRECT")));
        addresses?.translate(self.pipeline.client(), None, frame.bytes())
    }

    fn handle_in_transaction(&mut self, role: Role, reply: &Reply, cx: &mut Context) {
        let pipeline = &mut self.pipeline;
        let Transaction::Open(open) = &mut pipeline.transaction else { return };
        if reply.is_queued() {
            self.output.reply(reply.bytes());
            self.output.end_request();
            pipeline.in_flight.move_front_to(&mut open.queued);
            if role == Role::Select {
                pipeline.state.client.db = None;
            }
        } else if role == Role::Exec && !reply.is_unknown_command() {
            self.handle_exec(reply, cx);
        } else {
            open.has_failed |= reply.is_error();
            if matches!(role, Role::Discard | Role::Reset) && !reply.is_error() {
                self.outcomes().abort_transaction(Some(b"-DISCARDED\r\n"), cx);
            }
            self.inspect(reply, cx);
        }
    }

    fn handle_exec(&mut self, reply: &Reply, cx: &mut Context) {
        let Some(length) = reply.array_length() else {
            self.output.reply(reply.bytes());
            self.outcomes().abort_transaction(Some(b"-EXECABORT\r\n"), cx);
            return self.conclude_head(reply, cx);
        };
        let mut queued = self.pipeline.leave_transaction();
        let hidden = queued.iter().filter(|pending| pending.is_internal()).count();
        let (mut header, shown) = (BytesMut::new(), length.saturating_sub(hidden));
        if hidden > 0 {
            self.output.hold();
            encode_header(&mut header, b'*', shown);
        }
        self.output.reply(if hidden > 0 { &header } else { reply.bytes() });
        let is_countable = length == queued.len();
        queued.restart_clocks(self.pipeline.in_flight.front().map_or(cx.now, |exec| exec.sent_at));
        self.pipeline.transaction = Transaction::Executing(Box::new(queued), shown as u32);
        if is_countable { self.end_command(cx) } else { self.outcomes().stop_counting(cx) }
    }

    /// Takes the reply to a command that copies a key: first when it is queued, and then inside EXEC.
    fn handle_copy_reply(&mut self, reply: &Reply, cx: &mut Context) {
        let pipeline = &mut self.pipeline;
        match &mut pipeline.transaction {
            Transaction::Open(open) if reply.is_queued() => {
                pipeline.in_flight.move_front_to(&mut open.queued)
            }
            Transaction::Open(open) => {
                open.has_refusal = true;
                pipeline.in_flight.discard(1);
            }
            _ => {
                let db = pipeline.state.db;
                pipeline.copies.iter_mut().for_each(|copies| copies.handle_element(reply, db));
                pipeline.awaiting_mut().discard(1);
                self.end_command(cx);
            }
        }
    }

    /// Ends the command at the head, whose reply the client already has.
    #[inline]
    fn conclude_head(&mut self, reply: &Reply, cx: &mut Context) {
        let Some((pending, request)) = self.pipeline.awaiting().peek() else { return };
        Sent { client: self.pipeline.client(), pending, request }.report(Some(reply), cx);
        self.pipeline.awaiting_mut().discard(1);
        self.end_command(cx);
    }

    /// After the last command inside EXEC, this ends EXEC too.
    #[inline]
    fn end_command(&mut self, cx: &mut Context) {
        match &self.pipeline.transaction {
            Transaction::Executing(queued, _) if !queued.is_empty() => {}
            &Transaction::Executing(_, count) => {
                self.pipeline.transaction = Transaction::None;
                if let Some(copies) = self.pipeline.copies.take() {
                    self.runner.prepare(*copies, cx.now);
                }
                self.conclude_head(&Reply::measured(b"*0\r\n", 4, count.into()), cx);
            }
            _ => self.output.end_request(),
        }
    }

    /// Learns from the reply to the command at the head, and then relays it.
    fn inspect(&mut self, reply: &Reply, cx: &mut Context) {
        let Some((pending, request)) = self.pipeline.awaiting_mut().pop() else { return };
        let learn = |command: &Command, cx: &mut Context| {
            self.outcomes().learn(command, &pending, reply, cx);
            self.replace(command, &pending, reply)
        };
        let replacement = pending.reread(&request, cx, learn).flatten();
        self.output.reply(replacement.as_deref().unwrap_or(reply.bytes()));
        let sent = Sent { client: self.pipeline.client(), pending: &pending, request: &request };
        sent.report(Some(reply), cx);
        self.end_command(cx);
        if pending.spec.role == Role::Uncounted && !reply.is_error() {
            self.outcomes().stop_counting(cx);
        }
    }

    /// What the client gets instead of the server's reply.
    fn replace(&self, command: &Command, pending: &Pending, reply: &Reply) -> Option<Vec<u8>> {
        let (role, addresses) = (command.spec.role, self.addresses);
        let durable = pending.decision.as_ref().and_then(|decision| decision.durable.as_ref());
        if reply.is_error() {
            let is_about_login =
                matches!(role, Role::Auth | Role::Hello) || reply.error_code() == Some(b"NOAUTH");
            let is_outside = matches!(self.pipeline.transaction, Transaction::None);
            return addresses.filter(|_| is_about_login && is_outside)?.answer_refused(command);
        }
        match role {
            Role::Wait => Some(WaitForEarlierWrites::limit(reply, durable?)),
            Role::Topology => {
                addresses?.translate(self.pipeline.client(), Some(command.spec), reply.bytes())
            }
            Role::ReplyMode => {
                (ReplyMode::asked_by(command) == Some(ReplyMode::Skip)).then(Vec::new)
            }
            // To the app the key had no TTL, so its PERSIST removed none.
            _ if command.spec.effect == Effect::Persists => {
                pending.ttl()?.claim.map(|_| b":0\r\n".into())
            }
            _ => None,
        }
    }
}
