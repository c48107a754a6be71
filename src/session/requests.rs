//! From the client to the server: each request is read, judged and added to the batch in turn.
//!
//! Most traffic is a run of commands that go out as they came. Such a run is copied in one piece.

use bytes::{Bytes, BytesMut};

use super::{
    Context, HIGH_WATER, Pause, Session, buffer,
    decision::Decision,
    held::{self, Held, HeldWrites},
    in_flight::{Handling, KEPT_WHOLE, Pending},
    judge::Judge,
    reporting::Sent,
    state::NextCommand,
    ttl,
};
use crate::{
    command::{Command, Role, ScriptRole},
    guard::Share,
    procedure::CopyKeys,
    resp::{ProtocolError, Read, Reply, RequestReader},
};

/// Requests that have not been taken yet.
#[derive(Default)]
pub struct Input {
    bytes: BytesMut,
    /// Remembers how far a request that has not all arrived was read.
    partial: Option<Box<RequestReader>>,
    pub pause: Option<Pause>,
    /// How long the backlog may grow while the server is silent.
    pub most_ahead: usize,
    /// The client has sent CLIENT REPLY, so an empty request may use up a skip.
    may_skip: bool,
}

/// How many bytes at the start of the input are done with.
enum Taken {
    Copied(usize),
    /// They are one large request, which the caller makes the batch. That saves copying it.
    Uncopied(usize),
}

impl Input {
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len() + self.partial.as_ref().map_or(0, |reader| reader.bytes())
    }
}

impl Session {
    /// Takes what was read from the client.
    #[inline]
    pub(crate) fn handle_requests(&mut self, bytes: &[u8], cx: &mut Context) {
        cx.worker.counters.bytes_in += bytes.len() as u64;
        self.traffic.bytes_in += bytes.len() as u64;
        self.life.client_active_at = Some(cx.now);
        if !self.life.takes_requests() {
            return;
        } else if !self.input.bytes.is_empty() {
            let announced = self.input.partial.as_ref().map_or(0, |it| it.announced_length());
            buffer::append_toward(&mut self.input.bytes, bytes, announced);
            self.input.most_ahead = cx.spare_bytes();
            return self.take_buffered(cx);
        }
        let taken = match self.take_requests(bytes, cx) {
            Taken::Copied(length) => length,
            Taken::Uncopied(length) => {
                self.pipeline.batch.append(&bytes[..length]);
                length
            }
        };
        self.input.bytes.extend_from_slice(&bytes[taken..]);
    }

    pub(super) fn take_buffered(&mut self, cx: &mut Context) {
        let mut input = std::mem::take(&mut self.input.bytes);
        match self.take_requests(&input, cx) {
            Taken::Copied(length) => buffer::consume(&mut input, length),
            Taken::Uncopied(length) => {
                self.pipeline.batch.bytes = buffer::split_front(&mut input, length)
            }
        }
        self.input.bytes = input;
    }

    fn take_requests(&mut self, input: &[u8], cx: &mut Context) -> Taken {
        cx.policy.identify(&mut self.pipeline.state.client);
        if self.output.is_held() || self.pipeline.has_due_ttls() || self.runner.is_preparing() {
            self.input.pause.get_or_insert(Pause::Unsettled);
        }
        let reader = self.input.partial.take().or_else(|| cx.worker.request_reader.take());
        let mut reader = reader.unwrap_or_default();
        let (mut run_start, mut taken, mut is_copied) = (0, 0, true);
        let (mut allows_runs, mut commands) = (self.allows_runs(cx), 0);
        while taken < input.len() && self.input.pause.is_none() && self.life.takes_requests() {
            if taken > HIGH_WATER {
                self.input.pause = Some(Pause::Unsent);
                break;
            }
            let (mut command, length) =
                match reader.read(&input[taken..], &cx.shared.limits.request) {
                    Ok(Read::Request(request, length)) => (Command::new(request), length),
                    other => {
                        let other = other
                            .map(|read| if let Read::Empty(length) = read { length } else { 0 });
                        self.send_run(&input[run_start..taken]);
                        let length = self.take_other(other, &mut reader, cx);
                        (run_start, taken) = (taken + length, taken + length);
                        allows_runs = self.allows_runs(cx);
                        if length == 0 { break } else { continue }
                    }
                };
            if taken == 0 {
                self.pipeline.in_flight.expect_requests(input.len() / length);
            }
            let is_verbatim = std::ptr::eq(command.bytes(), &input[taken..taken + length]);
            let is_simple = allows_runs && is_verbatim && self.is_simple(&command, cx);
            let fits_run = is_simple && length <= KEPT_WHOLE;
            if fits_run && !self.needs_judging(&command, cx) {
                self.join_run(&command, None, cx);
            } else {
                if !fits_run {
                    self.send_run(&input[std::mem::replace(&mut run_start, taken)..taken]);
                }
                let Some(decision) = self.decide(&mut command, cx) else { break };
                let is_alone = taken == 0 && length > HIGH_WATER && self.pipeline.batch.is_empty();
                let script = decision.script.as_deref();
                let goes_at_once = is_simple
                    && decision.keeps_request()
                    && !(script.is_some() && held::concerns(&command, script, &self.pipeline, cx));
                if fits_run && goes_at_once {
                    self.join_run(&command, decision.unless_empty(), cx);
                } else if is_alone && goes_at_once {
                    let pending =
                        self.pipeline.count_simple(&command, decision.unless_empty(), cx.now);
                    self.pipeline.in_flight.push(&command, pending);
                    (run_start, is_copied) = (length, false);
                } else {
                    self.send_run(&input[run_start..taken]);
                    let (held, judged) = (&mut self.held, (&command, decision));
                    if let Some(decision) =
                        HeldWrites::hold_if_protected(held, judged, &self.pipeline, cx)
                    {
                        self.carry_out(&command, decision, cx);
                    }
                    (run_start, allows_runs) = (taken + length, self.allows_runs(cx));
                }
                self.pause_if_ttl_may_move();
            }
            (taken, commands) = (taken + length, commands + 1);
            cx.worker.counters.commands[command.spec.id] += 1;
        }
        self.send_run(&input[run_start..taken]);
        self.life.commands += commands;
        self.traffic.commands += commands;
        if self.input.pause.is_none() {
            self.input.pause = self.send_held_writes(cx).err();
        }
        // This frees the queue if no request has joined it.
        self.pipeline.in_flight.discard(0);
        if !self.life.takes_requests() {
            return Taken::Copied(input.len());
        } else if reader.is_partial() {
            self.input.partial = Some(reader);
        } else {
            cx.worker.request_reader = Some(reader);
        }
        if is_copied { Taken::Copied(taken) } else { Taken::Uncopied(taken) }
    }

    /// Takes what is not a command: an empty request of this length, a partial one if the length is 0,
    /// or an error. Returns how many bytes it took.
    fn take_other(
        &mut self,
        read: Result<usize, ProtocolError>,
        reader: &mut RequestReader,
        cx: &mut Context,
    ) -> usize {
        let excess = reader.excess_before_login().filter(|_| !self.pipeline.state.is_logged_in);
        let outcome = self.send_held_writes(cx).and_then(|()| match (read, excess) {
            // Redis applies its own limits to a whole request. This keeps a client that has not logged
            // in from making the proxy buffer a huge partial one.
            (Ok(0), Some(error)) => {
                Ok(if self.judge().confirm_login(cx)? { Ok(0) } else { Err(error) })
            }
            (Ok(1..), _) if self.input.may_skip => self.judge().wait_until_settled().map(|()| read),
            _ => Ok(read),
        });
        match outcome {
            Ok(Ok(0)) => {}
            Ok(Ok(length)) => {
                self.output.end_request();
                return length;
            }
            Ok(Err(error)) => {
                cx.worker.counters.protocol_errors += 1;
                self.life.stop_input("protocol error", Some(error));
            }
            Err(pause) => (self.input.pause, *reader) = (Some(pause), RequestReader::default()),
        }
        0
    }

    /// Whether the session's state lets commands go out in runs.
    #[inline]
    fn allows_runs(&self, cx: &Context) -> bool {
        self.pipeline.counts_replies()
            && self.pipeline.state.next_command == NextCommand::Plain
            && !(cx.audit_failed || self.runner.has_results())
            && self.held.is_none()
            && self.decided.is_none()
    }

    /// Whether the command changes nothing about its connection, and is sent without delay.
    #[inline(always)]
    fn is_simple(&self, command: &Command, cx: &Context) -> bool {
        use ScriptRole::{CallFunction, Eval, EvalSha};
        let role = command.spec.role;
        matches!(role, Role::Short | Role::Plain | Role::Script(Eval | EvalSha | CallFunction))
            && !held::concerns(command, None, &self.pipeline, cx)
    }

    #[inline(always)]
    fn needs_judging(&self, command: &Command, cx: &Context) -> bool {
        cx.policy.concerns(self.pipeline.client(), command)
            || ttl::may_concern(command, cx)
            || held::needs_code(command, cx)
    }

    /// Its bytes must follow by [`send_run`](Self::send_run) before anything else is sent.
    #[inline(always)]
    fn join_run(&mut self, command: &Command, decision: Option<Box<Decision>>, cx: &Context) {
        let pending = self.pipeline.count_simple(command, decision, cx.now);
        self.pipeline.in_flight.push_ahead_of_bytes(pending);
    }

    #[inline]
    fn send_run(&mut self, requests: &[u8]) {
        if !requests.is_empty() {
            self.pipeline.batch.append(requests);
            self.pipeline.in_flight.push_bytes(requests);
        }
    }

    #[inline]
    fn judge(&mut self) -> Judge<'_> {
        let addresses = self.addresses.as_deref();
        Judge { pipeline: &mut self.pipeline, runner: &mut self.runner, addresses }
    }

    /// With `None` the session has paused.
    #[inline]
    fn decide(&mut self, command: &mut Command, cx: &mut Context) -> Option<Box<Decision>> {
        let is_behind_held = self.held.as_ref().is_some_and(|held| !held.can_add(command, cx));
        let sent = if is_behind_held { self.send_held_writes(cx) } else { Ok(()) };
        let mut decided = self.decided.take();
        let mut decision = sent.and_then(|()| self.judge().decide(command, &mut decided, cx));
        // The held writes came before the delayed command, and must not wait with it.
        if let (Err(Pause::Delayed { until, .. }), Some(later), Some(_)) =
            (&decision, &mut decided, &self.held)
        {
            later.plan.delay_until = Some(*until);
            decision = Err(self.send_held_writes(cx).err().unwrap_or(Pause::Unsent));
        }
        self.decided = decided;
        decision.inspect_err(|&pause| self.input.pause = Some(pause)).ok()
    }

    fn carry_out(&mut self, command: &Command, mut decision: Box<Decision>, cx: &mut Context) {
        let role = command.spec.role;
        let is_last = role == Role::Quit && decision.plan.refusal.is_none();
        // Forwarding QUIT would close a connection that the next client can use.
        let may_keep_connection = self.pipeline.is_idle() && self.pipeline.is_replayable();
        if is_last && may_keep_connection && cx.policy.share != Share::Off {
            decision.answer = Some((Bytes::from_static(b"+OK\r\n"), 0));
        }
        // The server answers anything with NOAUTH until the client has logged in.
        let ends_counting = matches!(role, Role::Unanswered | Role::Replication)
            && !(self.pipeline.client().may_lack_login || decision.plan.stops_command());
        if ends_counting {
            self.outcomes().stop_counting(cx);
            self.frames.is_raw |= role == Role::Replication;
        }
        let pending = match decision.answer.take() {
            _ if decision.plan.disconnects => return self.disconnect(command, decision, cx),
            Some((reply, elements)) => {
                self.answer_alone(
                    command,
                    decision,
                    &Reply::measured(&reply, reply.len(), elements),
                    cx,
                );
                None
            }
            None if decision.plan.refusal.is_some() => {
                // Until the reply comes, a SELECT in the aborted transaction still seems to count.
                if role == Role::Exec && self.pipeline.counts_replies() {
                    self.input.pause = Some(Pause::Unsettled);
                }
                Some(self.pipeline.refuse(command, decision, cx.now))
            }
            None => {
                let pending = self.pipeline.send(command, decision, cx.now);
                self.expect(command, cx);
                Some(pending)
            }
        };
        match pending {
            Some(pending) if self.pipeline.counts_replies() => {
                self.pipeline.in_flight.push(command, pending)
            }
            Some(pending) => self.outcomes().conclude_unanswered(&pending, command.bytes(), cx),
            None => {}
        }
        if is_last {
            self.life.stop_input("closed by the client", None);
        }
    }

    /// Prepares for what a command that has just been sent will do to the client's state.
    fn expect(&mut self, command: &Command, cx: &mut Context) {
        let changes_functions = matches!(
            command.spec.role,
            Role::Script(ScriptRole::LoadLibrary | ScriptRole::DropLibraries)
        );
        let state = &mut self.pipeline.state;
        self.input.may_skip |= command.spec.role == Role::ReplyMode;
        let next_command_depends_on_reply = match state.presumed_role(command) {
            Role::Auth | Role::Hello | Role::Reset | Role::Select | Role::Uncounted => true,
            // Services, exceptions and findings go by the client's name.
            Role::SetName => true,
            Role::Exec | Role::Discard => state.client.db.is_none(),
            _ => changes_functions,
        };
        // A failed login inside EXEC gets no element from some servers, so no reply proves one there.
        if state.client.in_transaction && matches!(command.spec.role, Role::Auth | Role::Hello) {
            state.forget_what_may_change(command);
        }
        if !self.pipeline.counts_replies() && changes_functions {
            cx.shared.scripts.forget_functions();
        } else if self.pipeline.counts_replies() && next_command_depends_on_reply {
            self.input.pause = Some(Pause::Unsettled);
        }
    }

    /// Call only when nothing is in flight.
    fn answer_alone(
        &mut self,
        command: &Command,
        decision: Box<Decision>,
        reply: &Reply,
        cx: &mut Context,
    ) {
        debug_assert!(self.pipeline.is_idle());
        self.output.reply(reply.bytes());
        self.output.end_request();
        self.pipeline.state.forecast(command);
        let pending = &Pending::new(command, Handling::Relay, decision.unless_empty(), cx.now);
        Sent { client: self.pipeline.client(), pending, request: command.bytes() }
            .report(Some(reply), cx);
    }

    fn disconnect(&mut self, command: &Command, decision: Box<Decision>, cx: &mut Context) {
        if let Some(error) = &decision.plan.refusal {
            self.output.error(error.as_bytes());
        }
        let pending = &Pending::new(command, Handling::Refused, decision.unless_empty(), cx.now);
        Sent { client: self.pipeline.client(), pending, request: command.bytes() }.report(None, cx);
        self.life.stop_input("closed by a rule", None);
    }

    /// After a rename, later commands must find the new key as they would without a policy.
    #[inline]
    fn pause_if_ttl_may_move(&mut self) {
        let may_move = self.pipeline.ttls.as_ref().is_some_and(|ttls| ttls.tracks_all);
        if may_move && !self.pipeline.client().in_transaction {
            self.input.pause.get_or_insert(Pause::Unsettled);
        }
    }

    #[inline]
    fn send_held_writes(&mut self, cx: &mut Context) -> Result<(), Pause> {
        let is_settled = self.held.is_some() && self.is_settled();
        let Some(held) = &mut self.held else { return Ok(()) };
        if is_settled && let Some(copies) = held.take_procedure(&self.pipeline, cx) {
            self.runner.prepare(copies, cx.now);
        }
        let copies = self.runner.take::<CopyKeys>().ok_or(Pause::Unsettled)?;
        let (commands, mut reader) = (std::mem::take(&mut held.commands), RequestReader::default());
        self.held = None;
        for (Held { spec, request, mut decision }, (_, failure)) in
            commands.into_iter().zip(copies.commands)
        {
            let Some(request) = reader.reread(&request) else { continue };
            let command = Command { spec, request };
            if let Some(failure) = failure {
                held::handle_failed_copy(
                    (&command, &mut decision),
                    failure,
                    &mut self.pipeline,
                    cx,
                );
            }
            if self.life.takes_requests() {
                self.carry_out(&command, decision, cx);
            }
        }
        self.pause_if_ttl_may_move();
        self.input.pause.map_or(Ok(()), Err)
    }
}
