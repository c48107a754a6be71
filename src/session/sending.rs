//! Adds a judged command, or one of the proxy's own, to the batch and to the commands in flight.

use super::{
    Context, Session, Until, buffer,
    in_flight::{Handling, Internal, Pending},
    notes::Notes,
    state::{NextCommand, ReplyMode},
};
use crate::{
    command::{Command, CommandBuf, Role, ScriptRole},
    guard::{Replies, Rewrite, Share},
    resp::{Reply, encode_request},
};

impl Session {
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
        pending.notes = cx.worker.unless_empty(notes);
        if is_answered {
            self.in_flight.push(command, pending);
        } else {
            self.note_ttls(command, &pending, None, cx);
            self.report(&pending, command.bytes(), None, cx);
        }
    }

    pub(super) fn send_internal(&mut self, pending: Pending, words: &[impl AsRef<[u8]>]) {
        self.send_parsed(pending, &CommandBuf::new(words).command());
    }

    pub(super) fn send_parsed(&mut self, pending: Pending, command: &Command) {
        self.batch.count(command.spec, None);
        buffer::append(&mut self.batch.bytes, command.bytes());
        self.in_flight.push_ahead_of_bytes(pending);
    }

    /// For an internal command whose reply does not matter.
    pub(super) fn send_ignored(&mut self, words: &[&[u8]], cx: &Context) {
        let pending = Pending::internal(Internal::Nobody, cx.now);
        self.send_internal(pending, words);
    }

    fn encode(&mut self, command: &Command, notes: &Notes) {
        let (out, mut digits) = (&mut self.batch.bytes, itoa::Buffer::new());
        let with_argument = |at, new| {
            command.args().enumerate().map(move |(index, old)| if index == at { new } else { old })
        };
        match (&notes.plan.rewrite, &notes.ttl) {
            (&Some(Rewrite::AppendExpiry(millis)), _) => {
                buffer::reserve(out, command.bytes().len() + 64);
                command.encode_extended(&[b"PX", digits.format(millis).as_bytes()], out);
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
        let next_command_depends_on_reply = match self.state.presumed_role(command) {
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
}
