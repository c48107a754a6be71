//! Transactions. EXEC's array is read as a header and then one frame for each queued command, so
//! that each gets the treatment that it would get outside.

use super::{Context, Session};
use crate::{command::Role, resp::Reply};

impl Session {
    pub(super) fn awaits_exec(&self) -> bool {
        let is_exec = self.in_flight.front().is_some_and(|head| head.spec.role == Role::Exec);
        is_exec && self.state.in_transaction
    }

    pub(super) fn handle_queued(&mut self, role: Role, reply: &Reply, cx: &mut Context) {
        self.output.extend_from_slice(reply.bytes());
        self.in_flight.move_front_to(&mut self.queued);
        if role == Role::Select {
            self.client.db = None;
        } else if role.changes_conversation() || role == Role::ReplyMode {
            self.lose_count(cx);
        }
    }

    pub(super) fn handle_exec(&mut self, reply: &Reply, cx: &mut Context) {
        match reply.array_length() {
            None => {
                self.end_transaction(b"-EXECABORT\r\n", cx);
                self.answer(reply, cx);
            }
            Some(length) => {
                self.output.extend_from_slice(reply.bytes());
                if length != self.queued.len() {
                    return self.lose_count(cx);
                }
                self.leave_transaction();
                self.queued
                    .restart_clocks(self.in_flight.front().map_or(cx.now, |exec| exec.sent_at));
                self.state.executing = true;
                self.finish_exec_if_complete(cx);
            }
        }
    }

    pub(super) fn finish_exec_if_complete(&mut self, cx: &mut Context) {
        if self.queued.is_empty() {
            self.state.executing = false;
            self.conclude_head(&Reply::new(b"*0\r\n"), cx);
        }
    }

    /// Ends a transaction whose commands will not run, and reports them with this error.
    pub(super) fn end_transaction(&mut self, error: &[u8], cx: &mut Context) {
        self.leave_transaction();
        while let Some((pending, request)) = self.queued.pop() {
            pending.tracking().into_iter().for_each(|tracking| tracking.give_back(cx));
            self.report(&pending, &request, Some(&Reply::new(error)), cx);
        }
    }

    fn leave_transaction(&mut self) {
        (self.state.in_transaction, self.state.watching) = (false, false);
        self.state.set_db(self.state.db, &mut self.client);
    }
}
