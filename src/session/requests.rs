//! From the client to the server: each request waits its turn, is judged, and is sent.

use std::{sync::Arc, time::Instant};

use super::{
    Context, HIGH_WATER, InputEnd, Session, Until, buffer,
    in_flight::{Errand, Handling, Notes, Pending},
    state::Silence,
};
use crate::{
    command::{Command, Role, ScriptRole},
    guard::{Plan, Replies, Rewrite, RuleInput, Script, rules},
    resp::{ProtocolError, Read, RequestReader, encode_extended, encode_request},
};

/// The request cannot be taken yet; the session has paused.
pub(super) struct NotYet;

impl Session {
    pub fn handle_requests(&mut self, bytes: &[u8], cx: &mut Context) {
        cx.worker.counters.bytes_in += bytes.len() as u64;
        if self.input_end.is_some() {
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

    /// Sends a command of the proxy's own on the client's connection.
    pub(super) fn run_errand(&mut self, errand: Errand, words: &[&[u8]], now: Instant) {
        encode_request(&mut self.upstream, words.iter().copied());
        self.in_flight.push_errand(errand, now);
        self.sharing.keep_batch_private();
    }

    pub(super) fn wait_until_idle(&mut self) -> Result<(), NotYet> {
        if self.is_idle() { Ok(()) } else { Err(self.pause(Until::Idle)) }
    }

    pub(super) fn pause(&mut self, until: Until) -> NotYet {
        self.pause = Some(until);
        NotYet
    }

    /// Returns how much of `input` is done with.
    fn take_requests(&mut self, input: &[u8], cx: &mut Context) -> usize {
        cx.policy.identify(&mut self.client);
        if self.releasable.is_some() {
            // The batch has ended: its TTLs are attached before anything else is sent.
            self.pause.get_or_insert(Until::Idle);
        }
        let mut reader = std::mem::take(&mut self.reader);
        let (mut run_start, mut taken) = (0, 0);
        while taken < input.len() && self.pause.is_none() && self.input_end.is_none() {
            if taken > HIGH_WATER {
                self.pause = Some(Until::Sent);
                break;
            }
            let read = reader.read(&input[taken..], &cx.shared.limits.request);
            if let Ok(Read::Request(request, length)) = read
                && std::ptr::eq(request.bytes(), &input[taken..taken + length])
                && let command = Command::new(request)
                && self.is_routine(&command, cx)
            {
                self.join_run(&command, cx.now);
                cx.worker.counters.commands[command.spec.id] += 1;
                taken += length;
                continue;
            }
            self.send_run(&input[std::mem::replace(&mut run_start, taken)..taken]);
            match read {
                Ok(Read::Request(request, length)) => match self.take(Command::new(request), cx) {
                    Ok(()) => taken += length,
                    Err(NotYet) => break,
                },
                Ok(Read::Empty(length)) => {
                    self.use_up_skip();
                    taken += length;
                }
                Ok(Read::Partial) => {
                    self.limit_before_login(&reader, cx);
                    break;
                }
                Err(error) => self.reject_input(error, cx),
            }
            run_start = taken;
        }
        self.send_run(&input[run_start..taken]);
        if self.input_end.is_some() {
            return input.len();
        }
        self.reader = reader;
        taken
    }

    /// Whatever can make the command wait comes before the verdict, so that it is judged once.
    fn take(&mut self, command: Command, cx: &mut Context) -> Result<(), NotYet> {
        let command = self.identify(command, cx)?;
        if self.must_go_alone(&command, cx) || self.expiries_come_first(&command) {
            self.wait_until_idle()?;
        }
        let is_silent = self.is_silent(&command, cx.now)?;
        let script = self.script_of(&command, cx)?;
        let db_size = self.db_size_for(&command, cx)?;
        self.response = None;
        self.client.may_lack_login = !self.state.logged_in;

        let plan = match self.own_refusal(&command, cx) {
            refusal @ Some(_) => Plan { refusal, ..Plan::default() },
            None => {
                let (client, script) = (&self.client, script.as_deref());
                let input = RuleInput { command, client, now: cx.now, script, db_size };
                cx.policy.judge_request(&input, cx.observer)
            }
        };
        self.send(command, plan, script, is_silent, cx);
        cx.worker.counters.commands[command.spec.id] += 1;
        Ok(())
    }

    fn send(
        &mut self,
        command: Command,
        plan: Plan,
        script: Option<Arc<Script>>,
        is_silent: bool,
        cx: &mut Context,
    ) {
        let Plan { refusal, rewrite, verdict, exception, watch_reply } = plan;
        let mut notes = Notes { verdict, exception, script, watch_reply, tracking: None };
        let handling = match (refusal, rewrite) {
            (Some(refusal), _) => {
                let is_answered = self.client.replies != Replies::Off;
                self.refusals.send(
                    is_answered.then_some(refusal),
                    &cx.shared.marker,
                    &mut self.upstream,
                );
                self.state.silence = self.state.silence.after_a_command();
                Handling::Refused
            }
            // A RESP2 subscriber may not run KEYS, and Redis's refusal should name KEYS.
            (_, Some(Rewrite::Walk(limits))) if !self.state.is_subscriber() => {
                self.begin_walk(&command, limits);
                Handling::Walk
            }
            _ => {
                notes.tracking = self.track_expiry(&command, notes.script.as_deref(), rewrite, cx);
                self.encode(&command, rewrite, &notes);
                self.expect(&command, is_silent, cx);
                Handling::of(&command, &notes)
            }
        };
        let is_answered = match handling {
            Handling::Refused => self.client.replies == Replies::Counted,
            _ => !is_silent && self.client.replies != Replies::Uncounted,
        };
        self.state.show_silence(&mut self.client);

        let mut pending = Pending::new(&command, handling, cx.now);
        pending.may_block = command.may_block();
        let has_notes = notes.verdict.is_some()
            || notes.exception.is_some()
            || notes.script.is_some()
            || notes.watch_reply
            || notes.tracking.is_some();
        pending.notes = has_notes.then(|| Box::new(notes));
        match handling {
            Handling::Relay | Handling::Study => self.sharing.add_to_batch(command.spec),
            _ => self.sharing.keep_batch_private(),
        }
        if is_answered {
            self.in_flight.push(&command, pending);
        } else {
            self.report(&pending, command.bytes(), None, cx);
        }
    }

    fn encode(&mut self, command: &Command, rewrite: Option<Rewrite>, notes: &Notes) {
        let out = &mut self.upstream;
        match (rewrite, notes.tracking) {
            (Some(Rewrite::AppendExpiry(millis)), _) => {
                encode_extended(
                    out,
                    command,
                    &[b"PX", itoa::Buffer::new().format(millis).as_bytes()],
                );
            }
            (Some(Rewrite::Rename(name)), _) => {
                encode_request(
                    out,
                    [name.as_bytes()]
                        .into_iter()
                        .chain(command.args().skip(1).map(|arg| arg as &[u8])),
                );
            }
            (_, Some(tracking)) if tracking.overrides.is_some() => {
                tracking.encode_override(command, out)
            }
            _ => out.extend_from_slice(command.bytes()),
        }
    }

    /// Prepares for what a command that has just been sent will do to the connection.
    fn expect(&mut self, command: &Command, is_silent: bool, cx: &mut Context) {
        let role = command.spec.role;
        self.state.forecast(command, is_silent, &mut self.client);
        if matches!(role, Role::Unanswered | Role::Replication)
            || (is_silent && role.changes_conversation())
        {
            self.lose_count(cx);
            self.state.is_raw |= role == Role::Replication;
        }
        if self.client.replies == Replies::Uncounted {
            return self.state.forget_what_may_change(command, &mut self.client);
        }
        let next_command_depends_on_reply = match role {
            Role::Auth | Role::Hello | Role::Reset | Role::Select | Role::Uncounted => true,
            // Exceptions and findings go by the client's name.
            Role::SetName => true,
            Role::Script(ScriptRole::LoadLibrary | ScriptRole::DropLibraries) => true,
            Role::ReplyMode => self.state.in_transaction,
            Role::Exec | Role::Discard => self.client.db.is_none(),
            _ => false,
        };
        if role == Role::Quit && !is_silent {
            self.input_end = Some(InputEnd::Closed);
        } else if next_command_depends_on_reply {
            self.pause = Some(Until::Idle);
        }
    }

    /// Whether the command may go out only when nothing is in flight.
    fn must_go_alone(&self, command: &Command, cx: &Context) -> bool {
        match command.spec.role {
            // Some servers do not answer a failed login while earlier replies are unsent.
            Role::Auth | Role::Hello | Role::Reset => true,
            Role::ReplyMode | Role::Unanswered | Role::Replication => true,
            role if self.state.silence != Silence::None => role.changes_conversation(),
            _ => command.name() == "KEYS" && cx.policy.enforces(rules::KEYS).is_some(),
        }
    }

    /// Whether CLIENT REPLY keeps the server from answering this command.
    fn is_silent(&mut self, command: &Command, now: Instant) -> Result<bool, NotYet> {
        let asked = Silence::asked_by(command);
        Ok(match (self.state.silence, asked) {
            (_, Some(Silence::None)) => false,
            (Silence::Off, _) => !(command.spec.role == Role::Reset && command.arg_count() == 1),
            (Silence::Skip, _) => true,
            (Silence::None, None) => false,
            (Silence::None, Some(_))
                if self.state.in_transaction || self.client.replies == Replies::Uncounted =>
            {
                false
            }
            (Silence::None, Some(_)) => match self.state.obeys_client_reply.take() {
                Some(obeys) => obeys,
                None => {
                    self.run_errand(Errand::ReplyMode, &[b"CLIENT", b"REPLY", b"ON"], now);
                    return Err(self.pause(Until::Idle));
                }
            },
        })
    }

    /// An empty request counts as the command that CLIENT REPLY SKIP skips.
    fn use_up_skip(&mut self) {
        if self.state.silence == Silence::Skip || self.client.replies == Replies::Uncounted {
            self.upstream.extend_from_slice(b"*0\r\n");
            self.state.silence = self.state.silence.after_a_command();
            self.state.show_silence(&mut self.client);
        }
    }

    /// Redis applies its own limits to a whole request. This keeps a stranger from making the proxy
    /// buffer a huge partial one.
    fn limit_before_login(&mut self, reader: &RequestReader, cx: &mut Context) {
        let excess = if self.state.logged_in { None } else { reader.excess_before_login() };
        let Some(error) = excess else { return };
        if self.wait_until_idle().is_err() {
            return;
        }
        if self.state.denied_without_login || self.client.replies != Replies::Counted {
            self.reject_input(error, cx);
        } else {
            self.run_errand(Errand::LoginLimits, &[b"HELLO"], cx.now);
            self.pause = Some(Until::Idle);
        }
    }

    fn reject_input(&mut self, error: ProtocolError, cx: &mut Context) {
        cx.worker.counters.protocol_errors += 1;
        self.input_end = Some(InputEnd::Invalid(error));
    }
}

impl Handling {
    fn of(command: &Command, notes: &Notes) -> Self {
        match command.spec.role {
            Role::Subscribe(_) | Role::Unsubscribe(_) => {
                Self::Confirmations(command.arg_count() as u32 - 1)
            }
            _ if notes.tracking.is_some() => Self::Study,
            role if role.is_self_contained() || matches!(role, Role::Blocking | Role::Wait) => {
                Self::Relay
            }
            _ => Self::Study,
        }
    }
}
