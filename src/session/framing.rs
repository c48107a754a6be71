//! Checks that there is still one reply for each command.
//!
//! Servers send the text of some errors as it is, such as one that a script raises, so a line break in
//! it makes more than one reply. Until a check has passed, the connection serves no other client.

use memchr::memmem;

use super::{
    Context, Session,
    in_flight::{Internal, Pending},
    lookup::Topic,
    state::Framing,
};
use crate::{
    command::{Command, Keys, Role},
    resp::Reply,
};

impl Session {
    /// The replies so far came on a lane, so they say nothing of the client's own connection.
    #[inline]
    pub fn handle_replies_on_lane(&mut self) {
        self.state.framing = Framing::Sound;
    }

    pub(super) fn doubt_framing_after_error(&mut self, command: &Command) {
        let spec = command.spec;
        let may_echo_line_break = || {
            command.sent_size() > command.bytes().len()
                || command.args().any(|arg| arg.contains(&b'\r'))
        };
        let may_be_split = matches!(spec.role, Role::Script(_))
            || spec.is_outside_table()
            || (spec.keys == Keys::None && may_echo_line_break());
        if may_be_split && self.state.framing == Framing::Sound {
            self.state.framing = Framing::InDoubt;
        }
    }

    /// Call when nothing is in flight.
    #[inline]
    pub(super) fn check_framing(&mut self, cx: &Context) {
        let is_due = match self.state.framing {
            Framing::InDoubt | Framing::EchoFailed => true,
            Framing::AwaitsLogin => self.state.is_logged_in,
            _ => false,
        };
        if is_due && self.can_send_internal() && self.life.is_open() {
            let may_echo =
                self.state.framing != Framing::EchoFailed && !self.was_denied(Topic::Framing, cx);
            self.send_framing_check(may_echo, cx);
        }
    }

    pub(super) fn handle_framing_reply(&mut self, reply: &Reply, cx: &Context) {
        let Framing::Checking { number, is_echo } = self.state.framing else { return };
        if names_check(reply, number) {
            self.state.framing = Framing::Sound;
        } else if reply.error_code() == Some(b"NOAUTH") && !self.state.is_logged_in {
            self.state.framing = Framing::AwaitsLogin;
        } else if reply.is_error() && is_echo {
            self.note_denial(Topic::Framing, reply, cx);
            self.state.framing = Framing::EchoFailed;
        } else {
            self.end("the server sent more replies than were asked for");
        }
    }

    /// A command that no server knows needs no right and is named in its error even while the server
    /// is busy. It counts as an error in the server's statistics, so ECHO is tried first.
    fn send_framing_check(&mut self, is_echo: bool, cx: &Context) {
        let number = fastrand::u32(..);
        let words = ["ECHO", &check_word(number)];
        self.send_internal(
            Pending::internal(Internal::Framing, cx.now),
            &words[usize::from(!is_echo)..],
        );
        self.state.framing = Framing::Checking { number, is_echo };
    }
}

pub(super) fn check_word(number: u32) -> String {
    format!("respguard-check-{number:08x}")
}

pub(super) fn names_check(reply: &Reply, number: u32) -> bool {
    memmem::find(reply.bytes(), check_word(number).as_bytes()).is_some()
}
