//! What comes from the server: each reply goes to whoever awaits it on that connection.

use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, BytesMut};

use super::{
    Action, Peer, Router,
    connection::{Awaited, Holder, ServerId, Step},
    member::Origin,
};
use crate::{
    resp::{Garbled, Reply},
    session::Context,
};

const PROTECTED_MODE: &str = "DENIED respguard is in protected mode: the server behind it needs no password, so only \
    clients on its own host may connect. Give the server a password, or set protected_mode = false.";

impl Router {
    /// With `is_local`, the server is on this host.
    pub fn handle_connected(&mut self, position: usize, is_local: bool, cx: &mut Context) {
        let connection = &mut self.connections[position];
        connection.is_local = is_local;
        connection.greet(cx.now);
        match self.pool.is_closed() {
            true => self.close_connection(position, cx),
            false => self.actions.push_back(Action::Write(Peer::Server(position))),
        }
    }

    /// With `may_be_full`, the proxy has no descriptor left, or the server hung up in the TLS handshake
    /// as it does at `maxclients`.
    pub fn handle_connect_failure(
        &mut self,
        position: usize,
        cause: String,
        may_be_full: bool,
        cx: &mut Context,
    ) {
        let is_full = may_be_full && self.capacity.handle_full(cx.now);
        self.remove_connection(position, !is_full, cx);
        if !is_full {
            let error = format!("ERR respguard[upstream]: {cause}");
            self.fail_first_waiter(self.settings.explains_outage.then_some(&error), cause);
        }
        self.serve_waiters(cx);
    }

    #[inline]
    pub(super) fn may_read_server(&mut self, position: usize) -> bool {
        let Some(connection) = self.connections.get(position) else { return false };
        let reader = match (connection.holder, connection.awaited.front()) {
            (Holder::Member(member), None) => member,
            // Nobody else waits on this lane, so a slow reader holds up only itself.
            (_, Some(Awaited::Batch(batch))) if connection.awaited.len() == 1 => batch.member,
            _ => return true,
        };
        let member = &mut self.members[reader];
        if !member.wants_replies() {
            member.stops_reading = Some(position);
        }
        member.wants_replies()
    }

    #[inline]
    pub(super) fn handle_replies(&mut self, position: usize, mut bytes: &[u8], cx: &mut Context) {
        while let Some(connection) =
            self.connections.get_mut(position).filter(|_| !bytes.is_empty())
        {
            let outcome = match (connection.awaited.front(), connection.holder) {
                (Some(Awaited::Batch(_)), _) => self.handle_lane_replies(position, &mut bytes, cx),
                (Some(&Awaited::Setup(step)), _) => {
                    connection.take_setup_reply(&mut bytes).map(|reply| {
                        let goes_on = reply.is_none_or(|reply| {
                            self.handle_setup_reply(position, step, &Reply::new(&reply), cx)
                        });
                        bytes = if goes_on { bytes } else { &[] };
                    })
                }
                (None, Holder::Member(reader)) => {
                    let (member, mut due) = (&mut self.members[reader], usize::MAX);
                    member.reply_bytes += bytes.len();
                    _ = member.session.handle_replies(bytes, &mut due, cx);
                    return self.update(reader, cx);
                }
                (None, _) => Err(Garbled),
            };
            if outcome.is_err() {
                return self.handle_server_eof(position, cx);
            }
        }
    }

    pub(super) fn handle_server_eof(&mut self, position: usize, cx: &mut Context) {
        let Some(connection) = self.connections.get(position) else { return };
        let is_new = connection.holder == Holder::Greeting;
        // A reset can destroy the error that says so.
        let is_full = is_new && self.capacity.handle_full(cx.now);
        let is_lost = !(connection.is_half_closed || is_full);
        if is_new && !is_full {
            self.fail_first_waiter(
                None,
                "the server closed a new connection without a word".into(),
            );
        }
        self.remove_connection(position, is_lost, cx);
        self.serve_waiters(cx);
    }

    #[inline]
    pub(super) fn transmit_requests(
        &mut self,
        position: usize,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        let Some(connection) = self.connections.get_mut(position) else { return };
        // After a failed write the server's last replies may still be there to read.
        match write(&connection.output) {
            Some(sent) if sent < connection.output.len() => connection.output.advance(sent),
            // Lanes are few, and each would allocate a large buffer again in the next turn.
            _ if matches!(connection.holder, Holder::Lane { .. }) => connection.output.clear(),
            _ => connection.output = BytesMut::new(),
        }
        if let Holder::Member(lessee) = connection.holder {
            let unsent = connection.output.len();
            if std::mem::replace(&mut self.members[lessee].unsent, unsent) != unsent {
                self.changed.push_back(lessee);
            }
        }
    }

    /// A connection that is being dialled closes when the dial ends.
    pub(super) fn close_connection(&mut self, position: usize, cx: &mut Context) {
        if self
            .connections
            .get(position)
            .is_some_and(|connection| connection.holder != Holder::Dialing)
        {
            self.remove_connection(position, false, cx);
        }
    }

    /// With `is_lost`, the proxy did not ask for the end.
    fn remove_connection(&mut self, position: usize, is_lost: bool, cx: &mut Context) {
        let connection = self.connections.remove(position);
        let holder = connection.holder;
        match holder {
            Holder::Member(member) => {
                let was_set_up = connection.is_ready() && connection.awaited.is_empty();
                self.handle_lease_lost(member, cx.now - connection.used_at, was_set_up)
            }
            Holder::Lane { .. } => self.handle_lane_lost(position, connection.awaited, is_lost),
            _ => {}
        }
        self.pool.forget(position, holder);
        self.capacity.handle_closed(!matches!(holder, Holder::Dialing | Holder::Greeting), is_lost);
        self.actions
            .extend((holder != Holder::Dialing).then_some(Action::Close(Peer::Server(position))));
    }

    /// Returns whether the connection is still open.
    fn handle_setup_reply(
        &mut self,
        position: usize,
        step: Step,
        reply: &Reply,
        cx: &mut Context,
    ) -> bool {
        let connection = &mut self.connections[position];
        let (holder, error) = (connection.holder, reply.error_text());
        let is_refused = step == Step::Greet
            && (error.starts_with("ERR max number of") || error.starts_with("DENIED"));
        if is_refused || !connection.learn(step, reply) {
            self.handle_failed_step(position, step, &error, cx);
            return false;
        }
        connection.continue_setup();
        let (is_ready, server) = (connection.is_ready(), connection.server);
        self.actions.extend(
            (!connection.output.is_empty()).then_some(Action::Write(Peer::Server(position))),
        );
        match step {
            Step::Greet => cx.shared.needs_password.store(error.starts_with("NOAUTH"), Relaxed),
            Step::ExplainClose(idle) => self.capacity.handle_timeout(idle),
            Step::Survey => {
                let number = |field| reply.info_field(field)?.parse().ok();
                match number("connected_clients").zip(number("maxclients")) {
                    Some((clients, maxclients)) => {
                        self.capacity.handle_survey(clients, maxclients, cx.now)
                    }
                    None => self.capacity.handle_failed_survey(cx.now),
                }
            }
            _ => {}
        }
        match holder {
            Holder::Greeting if is_ready => self.handle_accepted(position, cx),
            Holder::Member(lessee) if step == Step::LogInAgain && is_ready => {
                self.handle_logged_in_again(lessee, cx)
            }
            Holder::Member(lessee) => {
                let member = &mut self.members[lessee];
                if step == Step::RequirePassword {
                    member.origin = Origin::Client;
                } else if step == Step::Identify {
                    member.server = server;
                }
                self.changed.extend((!member.session.batch().is_empty()).then_some(lessee));
            }
            Holder::Lane { .. } if step == Step::Identify && server == ServerId::Unknown => {
                self.handle_lane_refused(position, "it may not run INFO", cx);
                return false;
            }
            Holder::Lane { .. } => self.connections[position].used_at = cx.now,
            _ => {}
        }
        // Handing the connection on may have closed it.
        self.connections
            .get(position)
            .is_some_and(|connection| connection.holder != Holder::Dialing)
    }

    #[cold]
    fn handle_failed_step(&mut self, position: usize, step: Step, error: &str, cx: &mut Context) {
        let code = error.split(' ').next().unwrap_or_default();
        match (self.connections[position].holder, step) {
            (Holder::Greeting, _) if code == "DENIED" => {
                self.fail_first_waiter(Some(error), "the server is in protected mode".into())
            }
            (Holder::Greeting, _) => self.handle_full(error, cx),
            (Holder::Lane { .. }, Step::Replay) => {
                return self.handle_lane_refused(
                    position,
                    &format!("its login was answered with {code}"),
                    cx,
                );
            }
            (Holder::Member(lessee), Step::RequirePassword) => {
                let error = if error.is_empty() { PROTECTED_MODE } else { error };
                self.members[lessee].session.end_with_error("protected mode", error.as_bytes())
            }
            (Holder::Member(lessee), Step::Replay) => {
                self.members[lessee].session.end("its state could not be replayed")
            }
            (Holder::Member(lessee), Step::ExplainClose(_)) => {
                self.members[lessee].session.handle_server_eof()
            }
            _ => {}
        }
        self.connections[position].fail();
        self.close_connection(position, cx);
        self.serve_waiters(cx);
    }
}
