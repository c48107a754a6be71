//! What comes from the server: each reply goes to whoever awaits it on that connection, and so does
//! the connection's end.

use std::time::{Duration, Instant};

use super::{
    Action, ClientId, ConnectionId, Notice, Router,
    connection::{Frame, Holder, SAFE_IDLE, State, is_refusal},
    lane::{Answered, Content, LaneBatch},
    lanes::LaneId,
    setup::{Identity, Step},
    slot::{ClientSlot, Kind, Own},
};
use crate::{
    resp::{Garbled, Reply},
    session::{Context, Event, HIGH_WATER, Phase},
};

const PROTECTED_MODE: &str = "DENIED respguard is in protected mode: the server behind it needs no password, so only \
    clients on its own host may connect. Give the server a password, or set protected_mode = false.";

/// After replies of this size, a client's reads keep off the lanes for a while.
const LARGE_REPLIES: usize = 64 * 1024;
const ALONE_AFTER_LARGE_REPLIES: Duration = Duration::from_secs(2);

/// How long no lane is tried for a login for which one could not be set up, or could not be opened.
const BARRED_AFTER_REFUSAL: Duration = Duration::from_secs(30);
const BARRED_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Under a cap, a client whose state a busy server has refused waits this long before it tries again.
const REPLAY_AGAIN_AFTER: Duration = Duration::from_millis(100);

impl Router {
    /// With `is_local`, the server is on this host.
    pub fn handle_connected(&mut self, id: ConnectionId, is_local: bool, cx: &mut Context) {
        let connection = &mut self.connections[id];
        (connection.state, connection.used_at) = (State::Open { is_local }, cx.now);
        match connection.holder {
            Holder::Client(client) => {
                self.check_protection(client, id);
                self.clients.mark_changed(client);
            }
            Holder::Nobody => return self.close_connection(id, cx),
            Holder::Lane(_) | Holder::Pool => {}
        }
        self.connections.flush(id);
    }

    /// With `may_be_full`, the server hung up in the TLS handshake, as it does at `maxclients`.
    pub fn handle_connect_failure(
        &mut self,
        id: ConnectionId,
        cause: String,
        may_be_full: bool,
        cx: &mut Context,
    ) {
        if let Holder::Client(client) = self.connections[id].holder {
            self.clients[client].own = Own::None;
            if may_be_full && self.connections.len() > 1 {
                self.tell(client, Event::ServerFull, cx);
            }
            self.fail_for_want_of_connection(client, cause, self.settings.explains_outage, cx);
        } else {
            self.detach(id, cx);
        }
        self.connections.capacity.handle_lost();
        self.connections.forget(id);
        self.serve_waiters(cx);
    }

    /// Lets `splice` move up to so many bytes from a connection straight to this client, if nothing
    /// needs to see them. It returns how many it moved, and so does this.
    #[inline]
    pub fn splice(
        &mut self,
        id: ConnectionId,
        cx: &mut Context,
        splice: impl FnOnce(ClientId, usize) -> usize,
    ) -> usize {
        let Holder::Client(client) = self.connections[id].holder else { return 0 };
        let moved = match &mut self.clients[client] {
            ClientSlot { kind: Kind::Client, session, .. } => {
                session.splice(cx, |most| splice(client, most))
            }
            _ => 0,
        };
        cx.worker.counters.bytes_out += moved as u64;
        moved
    }

    #[inline]
    pub(super) fn may_read_server(&mut self, id: ConnectionId, now: Instant) -> bool {
        let Some(connection) = self.connections.get(id) else { return false };
        let (Holder::Client(client), false) = (connection.holder, connection.has_steps()) else {
            return true;
        };
        let slot = &mut self.clients[client];
        slot.waits_to_read_server = !slot.session.status(now).wants_replies;
        !slot.waits_to_read_server
    }

    #[inline]
    pub(super) fn handle_replies(&mut self, id: ConnectionId, mut bytes: &[u8], cx: &mut Context) {
        while !bytes.is_empty() {
            let connection = &mut self.connections[id];
            // A push must reach the session whole, or a reply from a lane could land in the middle of it.
            let uses_lanes = |slot: &ClientSlot| slot.lane.is_some() || slot.is_ahead_of_own;
            let is_push =
                matches!(connection.holder, Holder::Client(id) if uses_lanes(&self.clients[id]));
            let goes_on = match connection.holder {
                _ if is_push || connection.has_steps() => match connection.take_frame(&mut bytes) {
                    Ok(frame) => frame.is_none_or(|frame| self.handle_frame(id, frame, cx)),
                    Err(Garbled) => false,
                },
                Holder::Lane(lane) => self.handle_lane_replies(lane, &mut bytes, cx),
                _ if !std::mem::replace(&mut connection.has_answered, true)
                    && is_refusal(bytes) =>
                {
                    self.handle_frame(id, Frame::Refusal(Reply::new(bytes).error_text()), cx)
                }
                Holder::Client(client) if self.clients[client].flushed_at.is_none() => {
                    return self.deliver(client, bytes, cx);
                }
                _ => false,
            };
            if !goes_on {
                return self.close_connection(id, cx);
            }
        }
        self.serve_waiters(cx);
    }

    pub(super) fn handle_server_eof(&mut self, id: ConnectionId, cx: &mut Context) {
        let Some(connection) = self.connections.get(id) else { return };
        let has_quit = matches!(connection.holder, Holder::Client(client) if self.clients[client].session.state().has_quit);
        if connection.state != State::HalfClosed && !has_quit {
            self.connections.capacity.handle_lost();
            if matches!(connection.holder, Holder::Lane(lane) if !self.lanes[lane].is_idle()) {
                self.actions.push_back(Action::Notice(Notice::ConnectionBroke));
            }
        }
        self.close_connection(id, cx);
    }

    #[inline]
    pub(super) fn transmit_requests(
        &mut self,
        id: ConnectionId,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        if self.connections.get(id).is_none_or(|connection| connection.state == State::Dialing) {
            return;
        }
        let connection = &mut self.connections[id];
        connection.transmit(write);
        if let Holder::Client(client) = connection.holder {
            let (slot, now) = (&mut self.clients[client], connection.used_at);
            match std::mem::replace(&mut slot.unsent, connection.unsent()) {
                before if before == slot.unsent => {}
                // The next piece of a long backlog waits until the other clients have had their turn.
                HIGH_WATER.. if slot.session.status(now).is_paused => {
                    self.clients.set_timer(client, now)
                }
                _ => self.clients.mark_changed(client),
            }
        }
    }

    /// Closes a connection, and tells whoever holds it.
    pub(super) fn close_connection(&mut self, id: ConnectionId, cx: &mut Context) {
        self.detach(id, cx);
        self.connections.close(id);
        self.serve_waiters(cx);
    }

    pub(super) fn tick_lanes(&mut self, cx: &mut Context) {
        self.lanes.expire_keys(cx.now);
        for id in self.lanes.ids() {
            let (lane, connection) = (&self.lanes[id], self.lanes[id].connection);
            let is_unused = lane.is_idle()
                && ((lane.is_retired && !lane.key.writes)
                    || cx.now >= self.connections[connection].used_at + SAFE_IDLE);
            let is_new = self.connections[connection].state == State::Dialing;
            if is_unused && !is_new && self.is_needed_for_wait(id, cx.now) {
                self.connections[connection].keep_alive(cx.now);
                self.connections.flush(connection);
            } else if (is_unused && !is_new) || self.lanes[id].gives_up_reads(cx.now) {
                self.close_connection(connection, cx);
            } else {
                self.hang_up_lane_if_deserted(id, cx);
            }
        }
    }

    /// A write that a pause holds is dropped only when its connection closes. A lane cannot be closed
    /// for one client, so that happens when all who wait on it have left.
    pub(super) fn hang_up_lane_if_deserted(&mut self, id: LaneId, cx: &mut Context) {
        let (lane, connection) = (&self.lanes[id], &self.connections[self.lanes[id].connection]);
        let has_left = |client| self.clients[client].session.status(cx.now).phase != Phase::Running;
        let is_deserted =
            lane.key.writes && lane.is_stalled(cx.now) && lane.clients().all(has_left);
        if is_deserted && connection.is_ready() && !connection.has_output() {
            self.connections.half_close(lane.connection);
            for client in lane.clients().collect::<Vec<_>>() {
                // Its own connection stays open, so no end would come from there.
                self.clients[client].ends_after_lane = true;
                self.tell(client, Event::HungUp, cx);
            }
            self.lanes.retire(id, cx.now);
        }
    }

    /// Forgets the lane for the clients whose later writes have made it irrelevant.
    fn is_needed_for_wait(&mut self, lane: LaneId, now: Instant) -> bool {
        let mut is_needed = false;
        for client in self.clients.ids() {
            let slot = &mut self.clients[client];
            let has_writes_there = slot.session.status(now).has_writes_elsewhere;
            slot.write_lane.take_if(|_| !has_writes_there);
            is_needed |= slot.write_lane == Some(lane);
        }
        is_needed
    }

    #[inline]
    fn deliver(&mut self, client: ClientId, replies: &[u8], cx: &mut Context) {
        let slot = &mut self.clients[client];
        if replies.len() >= LARGE_REPLIES {
            slot.reads_alone_until = cx.now + ALONE_AFTER_LARGE_REPLIES;
        }
        slot.session.handle_replies(replies, cx);
        self.update(client, cx);
    }

    /// Returns whether the lane is still of use.
    #[inline]
    fn handle_lane_replies(&mut self, id: LaneId, bytes: &mut &[u8], cx: &mut Context) -> bool {
        match self.lanes[id].read(bytes, cx.now) {
            Ok(Some(Answered { client: Some(client), replies })) => {
                self.clients[client].lane = None;
                self.deliver(client, &replies, cx);
            }
            Ok(_) => {}
            Err(Garbled) => {
                if let Some(client) = self.lanes[id].client_mid_batch() {
                    self.clients[client].reads_alone_until = cx.now + ALONE_AFTER_LARGE_REPLIES;
                }
                return false;
            }
        }
        true
    }

    /// Returns whether the connection is still of use.
    fn handle_frame(&mut self, id: ConnectionId, frame: Frame, cx: &mut Context) -> bool {
        let (holder, identity) = (self.connections[id].holder, self.connections[id].identity);
        match (holder, frame) {
            (Holder::Pool, Frame::Passed(Step::Verify)) => self.pool.handle_verified(id),
            (Holder::Lane(lane), Frame::Passed(Step::Address)) if identity == Identity::Unknown => {
                return self.refuse_lane(lane, "it may not run HELLO and CLIENT INFO".into(), cx);
            }
            (Holder::Lane(lane), Frame::Failed(_, error)) => {
                let code = error.split(' ').next().unwrap_or_default();
                return self.refuse_lane(lane, format!("its login was answered with {code}"), cx);
            }
            (Holder::Client(client), Frame::Passed(step)) => {
                let slot = &mut self.clients[client];
                if step == Step::RequirePassword && slot.kind == Kind::Remote {
                    slot.kind = Kind::Client;
                } else if step == Step::Address && slot.identity != Identity::NotAsked {
                    slot.identity = identity;
                }
                self.clients.mark_changed(client);
            }
            (Holder::Client(client), Frame::Push(push)) => {
                self.clients[client].session.handle_replies(&push, cx);
                self.clients.mark_changed(client);
            }
            (Holder::Client(client), Frame::Refusal(error)) => {
                self.turn_away(client, &error, cx);
                return false;
            }
            (Holder::Client(client), Frame::Unavailable)
                if self.clients[client].kind == Kind::Client =>
            {
                self.clients[client].own = Own::Reclaimed(self.connections.capacity.epoch());
                self.clients.set_timer(client, cx.now + REPLAY_AGAIN_AFTER);
                self.connections[id].holder = Holder::Nobody;
                return false;
            }
            (Holder::Client(client), Frame::Failed(step, error)) => {
                let (reason, error) = match step {
                    Step::RequirePassword if error.is_empty() => {
                        ("protected mode", Some(PROTECTED_MODE))
                    }
                    Step::RequirePassword => ("protected mode", Some(&*error)),
                    _ if self.clients[client].kind == Kind::Client => {
                        ("its state could not be replayed", None)
                    }
                    _ => ("the server no longer accepts the client's login", None),
                };
                self.tell(client, Event::Failed { reason, error }, cx);
                return false;
            }
            (_, Frame::Passed(_)) => {}
            _ => return false,
        }
        self.connections.flush(id);
        true
    }

    fn turn_away(&mut self, client: ClientId, error: &str, cx: &mut Context) {
        let is_full = error.starts_with("ERR");
        if self.clients[client].has_client() {
            let cause = if is_full { "has reached maxclients" } else { "is in protected mode" };
            self.actions
                .push_back(Action::Notice(Notice::NoConnection(format!("the server {cause}"))));
            is_full.then(|| self.tell(client, Event::ServerFull, cx));
        }
        self.tell(client, Event::Refused(error), cx);
    }

    /// The lane's clients keep to their own connections, and nothing fails.
    fn refuse_lane(&mut self, lane: LaneId, cause: String, cx: &Context) -> bool {
        self.lanes.retire(lane, cx.now + BARRED_AFTER_REFUSAL);
        let login = self.lanes[lane].key.profile.login.as_ref();
        let user =
            login.map_or("default".into(), |login| String::from_utf8_lossy(&login.user)).into();
        self.actions.push_back(Action::Notice(Notice::NoLane { user, cause }));
        false
    }

    /// Tells the holder of a connection that is about to go.
    fn detach(&mut self, id: ConnectionId, cx: &mut Context) {
        let connection = &mut self.connections[id];
        let (is_unproven, is_set_up) =
            (connection.is_unproven, matches!(connection.identity, Identity::Known(_)));
        match std::mem::replace(&mut connection.holder, Holder::Nobody) {
            Holder::Client(client) => {
                let slot = &mut self.clients[client];
                (slot.own, slot.unsent, slot.is_ahead_of_own) = (Own::None, 0, false);
                match is_unproven && slot.flushed_at.is_none() {
                    true => self.pool.waiters.push_back((client, slot.wait(cx.now))),
                    false => self.tell(client, Event::ServerEof, cx),
                }
            }
            Holder::Lane(lane) => {
                if !is_set_up {
                    self.lanes.retire(lane, cx.now + BARRED_AFTER_FAILURE);
                }
                self.give_up_lane(lane, cx)
            }
            Holder::Pool => self.pool.forget(id),
            Holder::Nobody => {}
        }
    }

    /// Reads are sent again on their clients' own connections. A write never is.
    fn give_up_lane(&mut self, id: LaneId, cx: &mut Context) {
        let lane = self.lanes.remove(id);
        let carried_writes = lane.key.writes;
        for LaneBatch { client, content, .. } in lane.into_batches() {
            let Some(client) = client else { continue };
            self.clients[client].lane = None;
            match content {
                Content::Reads { request, .. } => {
                    self.clients[client].retry = Some(Box::new(request))
                }
                Content::Writes => self.tell(
                    client,
                    Event::Failed { reason: "its shared lane broke", error: None },
                    cx,
                ),
                Content::Wait => {}
            }
            self.clients.mark_changed(client);
        }
        for client in if carried_writes { self.clients.ids() } else { Vec::new() } {
            if self.clients[client].write_lane.take_if(|lane| *lane == id).is_some() {
                self.tell(client, Event::WritesLost { were_shared: true }, cx);
            }
        }
    }
}
