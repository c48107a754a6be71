//! Internal commands for a client that has turned replies off.
//!
//! They go between a CLIENT REPLY ON and the client's own setting. A server that is busy with a script
//! refuses all of these, and cannot say so while replies are off. So while a reply is overdue, a
//! checkpoint follows each second: a command that no server knows, and whose error names it. The
//! commands before an answered checkpoint will get no reply any more.

use std::time::Duration;

use super::{
    Context, Session,
    framing::{check_word, names_check},
    in_flight::{Handling, Internal, Pending},
};
use crate::{
    guard::Replies,
    resp::{Reply, encode_request},
};

const OVERDUE_AFTER: Duration = Duration::from_secs(1);

const BUSY: &[u8] = b"-BUSY the server is running a script\r\n";

impl Session {
    /// Has the server answer the internal commands of `send`, even if the client has turned replies off.
    pub(super) fn with_replies_on(
        &mut self,
        cx: &mut Context,
        send: impl FnOnce(&mut Self, &mut Context),
    ) {
        let Some(silence) = self.state.reply_mode().silencing_word() else { return send(self, cx) };
        self.send_ignored(&[b"CLIENT", b"REPLY", b"ON"], cx);
        send(self, cx);
        encode_request(&mut self.batch.bytes, [&b"CLIENT"[..], b"REPLY", silence]);
    }

    pub(super) fn send_checkpoint_if_overdue(&mut self, cx: &mut Context) {
        let is_overdue = |last: &Pending| cx.now >= last.sent_at + OVERDUE_AFTER;
        if self.client().replies == Replies::Off
            && self.in_flight.iter().next_back().is_some_and(is_overdue)
        {
            let number = fastrand::u32(..);
            let pending = Pending::internal(Internal::Checkpoint(number), cx.now);
            self.with_replies_on(cx, |session, _| {
                session.send_internal(pending, &[check_word(number)])
            });
        }
    }

    /// Returns whether the reply is a checkpoint's.
    pub(super) fn handle_checkpoint(&mut self, reply: &Reply, cx: &mut Context) -> bool {
        if self.client().replies != Replies::Off || !reply.is_error() {
            return false;
        }
        let position = self.in_flight.iter().position(|pending| {
            matches!(pending.handling, Handling::Internal(Internal::Checkpoint(number)) if names_check(reply, number))
        });
        let Some(refused) = position else { return false };
        for _ in 0..refused {
            self.finish_internal(&Reply::new(BUSY), cx);
        }
        self.in_flight.discard(1);
        true
    }
}
