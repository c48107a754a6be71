//! Checks that there is still one reply for each command.
//!
//! Redis 7 and 8 send the text of an error that a script raises as it is, so a line break in it makes
//! more than one reply. Until a check has passed, the connection serves no other client.

use memchr::memmem;

use super::{
    Context, Session,
    in_flight::{Internal, Pending},
    state::Framing,
};
use crate::{
    command::{Role, Spec},
    resp::Reply,
};

impl Session {
    pub(super) fn doubt_framing_after_error(&mut self, spec: &Spec) {
        let has_own_errors =
            matches!(spec.role, Role::Script(_) | Role::Unknown) || spec.is_outside_table();
        if has_own_errors && self.state.framing == Framing::Sound {
            self.state.framing = Framing::InDoubt;
        }
    }

    /// Call when nothing is in flight.
    #[inline]
    pub(super) fn check_framing(&mut self, cx: &Context) {
        if self.state.framing == Framing::InDoubt && self.can_send_internal() && self.life.is_open()
        {
            let number = fastrand::u32(..);
            self.send_internal(Pending::internal(Internal::Framing, cx.now), &[name_of(number)]);
            self.state.framing = Framing::Checking(number);
        }
    }

    pub(super) fn handle_framing_reply(&mut self, reply: &Reply) {
        let Framing::Checking(number) = std::mem::take(&mut self.state.framing) else { return };
        if reply.error_code() == Some(b"NOAUTH") {
            // Valkey names no unknown command before a login.
            self.state.is_pinned = true;
        } else if memmem::find(reply.bytes(), name_of(number).as_bytes()).is_none() {
            self.state.is_pinned = true;
            self.end("the server sent more replies than were asked for");
        }
    }
}

fn name_of(number: u32) -> String {
    format!("respguard-check-{number}")
}
