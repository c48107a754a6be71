//! From the client to the server: each request waits its turn, is judged, and joins the batch.

use super::{
    Context, HIGH_WATER, NotYet, Session, Until, buffer,
    fast_path::{fits_in_run, needs_judging},
    in_flight::{Handling, Internal, Pending},
    notes::Notes,
    state::{NextCommand, ReplyMode},
};
use crate::{
    command::{Command, CommandBuf, Role, ScriptRole},
    guard::{Replies, Rewrite, RuleInput, Script, Share},
    resp::{ProtocolError, Read, Reply, RequestReader, encode_extended, encode_request},
};

impl Session {
    #[inline]
    pub fn handle_requests(&mut self, bytes: &[u8], cx: &mut Context) {
        cx.worker.counters.bytes_in += bytes.len() as u64;
        if !self.life.takes_requests() {
            return;
        }
        if self.input.is_empty() {
            let taken = self.take_requests(bytes, cx);
            self.input.extend_from_slice(&bytes[taken..]);
        } else {
            self.input.extend_from_slice(bytes);
            self.take_buffered(cx);
        }
    }

    pub(super) fn take_buffered(&mut self, cx: &mut Context) {
        let mut input = std::mem::take(&mut self.input);
        let taken = self.take_requests(&input, cx);
        buffer::consume(&mut input, taken);
        self.input = input;
    }

    /// Adds one of the proxy's own commands to the batch.
    pub(super) fn send_internal(&mut self, pending: Pending, words: &[impl AsRef<[u8]>]) {
        self.send_parsed(pending, &CommandBuf::new(words).command());
    }

    pub(super) fn send_parsed(&mut self, pending: Pending, command: &Command) {
        self.batch.count(command.spec, None);
        buffer::append(&mut self.batch.bytes, command.bytes());
        self.in_flight.push_ahead_of_bytes(pending);
    }

    /// Returns how much of `input` is done with.
    fn take_requests(&mut self, input: &[u8], cx: &mut Context) -> usize {
        cx.policy.identify(&mut self.state.client);
        if self.has_ttls_due() {
            self.pause.get_or_insert(Until::Idle);
        }
        let reader = self.partial.take().or_else(|| cx.worker.request_reader.take());
        let mut reader = reader.unwrap_or_default();
        let (mut run_start, mut taken, mut is_fast) = (0, 0, self.has_fast_path(cx));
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
                let fits_run = is_fast && is_verbatim && fits_in_run(&command, cx);
                if fits_run && !needs_judging(&command, cx) {
                    self.join_run(&command, None, cx.now);
                } else {
                    if !fits_run {
                        self.send_run(&input[std::mem::replace(&mut run_start, taken)..taken]);
                    }
                    let Ok(notes) = self.prepare(&mut command, cx) else { break };
                    if fits_run && notes.keeps_request() {
                        self.join_run(&command, notes.unless_empty(cx.worker), cx.now);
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
            return input.len();
        } else if reader.is_partial() {
            self.partial = Some(reader);
        } else {
            cx.worker.request_reader = Some(reader);
        }
        taken
    }

    /// Any step may pause the session, and the command is then taken again from the start. The
    /// preparation keeps the results so far, so that nothing is asked or judged twice.
    fn prepare(&mut self, command: &mut Command, cx: &mut Context) -> Result<Box<Notes>, NotYet> {
        if !self.can_join_held_deletes(command) {
            self.send_held_deletes(cx)?;
        }
        self.describe(command, cx)?;
        if self.must_go_alone(command) || self.ttls_come_first(command) {
            self.wait_until_idle()?;
        }
        let mut notes = match self.preparation.as_mut().and_then(|kept| kept.notes.take()) {
            Some(notes) => notes,
            None => self.judge(command, cx)?,
        };
        if let Err(paused) = self.complete(command, &mut notes, cx) {
            self.preparation.get_or_insert_default().notes = Some(notes);
            return Err(paused);
        }
        self.preparation = None;
        Ok(notes)
    }

    fn judge(&mut self, command: &Command, cx: &mut Context) -> Result<Box<Notes>, NotYet> {
        let ends_counting = matches!(command.spec.role, Role::Unanswered | Role::Replication);
        let is_let_in = self.state.is_logged_in
            || ((ends_counting || cx.policy.needs_login(command)) && self.confirm_login(cx)?);
        let client = &mut self.state.client;
        client.may_lack_login = !is_let_in && client.replies == Replies::Counted;
        let mut notes = cx.worker.empty_notes.take().unwrap_or_default();
        notes.silences = self.will_silence(command, cx)?;
        if matches!(command.spec.role, Role::Script(_)) && cx.policy.concerns_request(command) {
            match self.script_of(command, cx)? {
                Ok(script) => notes.script = script,
                Err(refusal) => notes.plan.refusal = Some(refusal),
            }
        }
        let db_size = self.db_size_for(command, cx)?;
        if notes.plan.refusal.is_none()
            && let Some(refusal) = self.own_refusal(command, cx)
        {
            notes.plan.refusal = Some(refusal);
        }
        let Notes { plan, script, .. } = &mut *notes;
        let input = RuleInput { db_size, ..self.rule_input(command, script.as_deref(), cx) };
        cx.policy.add_to_plan(&input, plan, cx.observer);
        Ok(notes)
    }

    #[inline]
    pub(super) fn rule_input<'a>(
        &'a self,
        command: &Command<'a>,
        script: Option<&'a Script>,
        cx: &Context,
    ) -> RuleInput<'a> {
        RuleInput { command: *command, client: self.client(), now: cx.now, script, db_size: None }
    }

    /// Finds out what carrying out the plan depends on.
    fn complete(
        &mut self,
        command: &Command,
        notes: &mut Notes,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        match notes.plan.rewrite {
            _ if notes.plan.refusal.is_some() => Ok(()),
            Some(Rewrite::Walk(limits)) => self.prepare_walk(command, limits, notes, cx),
            _ if command.spec.role == Role::Wait => self.prepare_wait(command, notes, cx),
            _ => self.prepare_ttl(command, notes, cx),
        }
    }

    pub(super) fn send(&mut self, command: &Command, mut notes: Box<Notes>, cx: &mut Context) {
        let mut is_answered = self.client().replies == Replies::Counted;
        self.batch.is_exclusive |= self.state.next_command != NextCommand::Plain;
        let handling = match (notes.plan.refusal.take(), &notes.plan.rewrite) {
            (Some(refusal), _) => self.send_refusal(command, refusal, cx),
            (_, &Some(Rewrite::Walk(limits))) => self.begin_walk(command, limits, cx),
            _ if command.spec.role == Role::Quit && self.can_quit_alone(cx) => {
                let (pending, ok) = (Pending::new(command, Handling::Relay, cx.now), b"+OK\r\n");
                self.output.extend_from_slice(ok);
                self.report(&pending, command.bytes(), Some(&Reply::new(ok)), cx);
                return self.life.stop_input(None);
            }
            _ => {
                self.encode(command, &notes);
                self.batch.count(command.spec, notes.script.as_deref());
                let is_silent = notes.silences || self.is_silent(command);
                self.expect(command, is_silent, cx);
                is_answered = !is_silent && self.client().replies != Replies::Uncounted;
                self.handling_of(command, &notes)
            }
        };
        let mut pending = Pending::new(command, handling, cx.now);
        pending.may_block = command.may_block() && handling != Handling::Refused;
        pending.notes = notes.unless_empty(cx.worker);
        if is_answered {
            self.in_flight.push(command, pending);
        } else {
            self.note_ttls(command, &pending, None, cx);
            self.report(&pending, command.bytes(), None, cx);
        }
    }

    fn encode(&mut self, command: &Command, notes: &Notes) {
        let (out, mut digits) = (&mut self.batch.bytes, itoa::Buffer::new());
        let with_argument = |at, new| {
            command.args().enumerate().map(move |(index, old)| if index == at { new } else { old })
        };
        match (&notes.plan.rewrite, &notes.ttl) {
            (&Some(Rewrite::AppendExpiry(millis)), _) => {
                buffer::reserve(out, command.bytes().len() + 64);
                encode_extended(out, command, &[b"PX", digits.format(millis).as_bytes()]);
            }
            (Some(Rewrite::Rename(name)), _) => {
                encode_request(out, with_argument(0, name.as_bytes()))
            }
            (&Some(Rewrite::SetNumber { at, number }), _) => {
                encode_request(out, with_argument(at, digits.format(number).as_bytes()))
            }
            (_, Some(note)) if note.overrides() => note.encode_override(command, out),
            _ => buffer::append(out, command.bytes()),
        }
    }

    /// Prepares for what a command that has just been sent will do to the client's state.
    fn expect(&mut self, command: &Command, is_silent: bool, cx: &mut Context) {
        let role = command.spec.role;
        self.state.forecast(command);
        match ReplyMode::asked_by(command) {
            _ if !is_silent => self.state.set_reply_mode(ReplyMode::On),
            Some(asked) if self.state.reply_mode() != ReplyMode::Off => {
                self.state.set_reply_mode(asked)
            }
            _ => self.state.use_up_skip(),
        }
        // No reply will show what such a command did, so the cautious outcome is assumed.
        match role {
            _ if !is_silent && self.client().replies != Replies::Uncounted => {}
            Role::Watch => self.state.is_watching = true,
            Role::Script(ScriptRole::LoadLibrary | ScriptRole::DropLibraries) => {
                cx.shared.scripts.forget_functions()
            }
            _ => {}
        }
        // The server answers anything with NOAUTH until the client has logged in.
        let ends_counting =
            matches!(role, Role::Unanswered | Role::Replication) && !self.client().may_lack_login;
        if ends_counting || (is_silent && role.changes_conversation()) {
            self.stop_counting(cx);
            if role == Role::Replication {
                self.state.set_reply_mode(ReplyMode::Raw);
            }
        }
        if self.client().replies == Replies::Uncounted {
            return self.state.forget_what_may_change(command);
        }
        self.batch.is_login |= matches!(role, Role::Auth | Role::Hello) && self.is_idle();
        let next_command_depends_on_reply = match role {
            Role::Auth | Role::Hello | Role::Reset | Role::Select | Role::Uncounted => true,
            // Services, exceptions and findings go by the client's name.
            Role::SetName => true,
            Role::Script(ScriptRole::LoadLibrary | ScriptRole::DropLibraries) => true,
            Role::ReplyMode => self.transaction.is_open(),
            Role::Exec | Role::Discard => self.client().db.is_none(),
            _ => false,
        };
        if role == Role::Quit && !is_silent {
            self.life.stop_input(None);
        } else if next_command_depends_on_reply {
            self.pause = Some(Until::Idle);
        }
    }

    #[inline]
    pub(super) fn handling_of(&self, command: &Command, notes: &Notes) -> Handling {
        match command.spec.role {
            Role::Subscribe(_) | Role::Unsubscribe(_) => {
                Handling::Confirmations(command.arg_count() as u32 - 1)
            }
            _ if notes.durable.is_some() || self.durability.awaits_certain_write() => {
                Handling::Inspect
            }
            Role::Identifies => Handling::Inspect,
            role if !(role.is_self_contained() || matches!(role, Role::Blocking | Role::Wait)) => {
                Handling::Inspect
            }
            _ => match &notes.ttl {
                Some(note) if note.has_claim() => Handling::Inspect,
                Some(_) => Handling::Track,
                None => Handling::Relay,
            },
        }
    }

    /// Whether the command may go out only when nothing is in flight.
    fn must_go_alone(&self, command: &Command) -> bool {
        match command.spec.role {
            // Some servers do not answer a failed login while earlier replies are unsent.
            Role::Auth | Role::Hello | Role::Reset => true,
            Role::ReplyMode | Role::Unanswered | Role::Replication => true,
            role if self.client().replies == Replies::Off => role.changes_conversation(),
            // The verdict on KEYS depends on whether an earlier MULTI succeeded.
            _ => command.spec.lists_keys(),
        }
    }

    /// Whether an earlier CLIENT REPLY keeps the server from answering this command.
    fn is_silent(&self, command: &Command) -> bool {
        match self.state.reply_mode() {
            ReplyMode::On | ReplyMode::Uncounted | ReplyMode::Raw => false,
            _ if ReplyMode::asked_by(command) == Some(ReplyMode::On) => false,
            ReplyMode::Off => !(command.spec.role == Role::Reset && command.arg_count() == 1),
            ReplyMode::Skip => true,
        }
    }

    /// Forwarding QUIT would close a connection that the next client can use.
    fn can_quit_alone(&self, cx: &Context) -> bool {
        cx.policy.share != Share::Off && self.can_change_connection()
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

    pub(super) fn send_ignored(&mut self, words: &[&[u8]], cx: &Context) {
        let pending = Pending::internal(Internal::Nobody, cx.now);
        self.send_internal(pending, words);
    }
}
