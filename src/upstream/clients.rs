//! The router's side of each session: its input, its output, its limits and its end.

use std::time::{Duration, Instant};

use super::{
    Action, ClientId, Notice, Peer, Router, SWEEP_PERIOD,
    connection::{SAFE_IDLE, State},
    slot::{Kind, Own},
};
use crate::session::{Context, Ending, Event, Phase, Session, TaskResult};

/// How long a client whose session has ended may take over each part of its last replies.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_mins(1);

impl Router {
    /// With `needs_password`, the client is turned away if the server is on this host and would let it
    /// in without one.
    pub fn add_client(
        &mut self,
        session: Session,
        needs_password: bool,
        cx: &mut Context,
    ) -> ClientId {
        let kind = if needs_password { Kind::Remote } else { Kind::Client };
        let id = self.clients.insert(session, kind, cx.now);
        // Under a cap, a client that sends nothing takes no connection from another.
        if needs_password || !self.connections.capacity.has_cap() {
            self.request_connection(id, cx);
        }
        self.clients.mark_changed(id);
        id
    }

    /// `client` is the number that [`Action::Run`] gave.
    pub fn handle_task_result(&mut self, client: u64, result: TaskResult, cx: &mut Context) {
        if let Some(id) = self.clients.find(client) {
            self.tell(id, Event::Task(result), cx);
        }
    }

    /// The proxy is stopping. Each client is closed once that cuts none of its work short, and
    /// no TTL is delayed beyond `ttls_by`.
    pub fn handle_drain(&mut self, ttls_by: Instant, cx: &mut Context) {
        cx.worker.stops_by = Some(ttls_by);
        for id in self.clients.ids() {
            self.tell(id, Event::Drain, cx);
        }
    }

    /// The client for which the most is buffered, and how much that is.
    pub fn largest_client(&self) -> Option<(ClientId, usize)> {
        self.clients.iter().map(|(id, slot)| (id, slot.buffered)).max_by_key(|&(_, bytes)| bytes)
    }

    /// Closes a client that has made the proxy hold more than this limit allows.
    #[cold]
    pub fn shed(&mut self, id: ClientId, limit: &'static str, cx: &mut Context) {
        let slot = &mut self.clients[id];
        let client = Box::new(slot.session.state().client.clone());
        let bytes = std::mem::take(&mut slot.buffered);
        self.clients.buffered -= bytes;
        self.actions.push_back(Action::Notice(Notice::OverLimit { client, bytes, limit }));
        let error =
            format!("ERR respguard[limits]: more is buffered for this client than {limit} allows");
        self.tell(id, Event::Overflow(&error), cx);
    }

    /// Gives a session an event, and has it updated later.
    pub(super) fn tell(&mut self, id: ClientId, event: Event, cx: &mut Context) {
        self.clients[id].session.handle_event(event, cx);
        self.clients.mark_changed(id);
        self.collect_work(id, cx);
    }

    #[inline]
    pub(super) fn may_read_client(&mut self, id: ClientId, now: Instant) -> bool {
        self.clients.get_mut(id).is_some_and(|slot| {
            slot.waits_to_read_client = !slot.session.status(now).wants_requests;
            !slot.waits_to_read_client
        })
    }

    #[inline]
    pub(super) fn handle_requests(&mut self, id: ClientId, bytes: &[u8], cx: &mut Context) {
        let slot = &mut self.clients[id];
        if bytes.is_empty() {
            slot.session.handle_event(Event::ClientEof, cx);
        } else {
            slot.session.handle_requests(bytes, cx);
            // The server sees nothing of a request until all of it has come.
            let status = slot.session.status(cx.now);
            slot.is_ahead_of_own |=
                status.is_idle && !status.is_paused && status.can_run_procedures;
        }
        self.update(id, cx);
    }

    #[inline]
    pub(super) fn transmit_replies(
        &mut self,
        id: ClientId,
        cx: &mut Context,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        let Some(slot) = self.clients.get_mut(id).filter(|slot| slot.has_client()) else { return };
        let mut sent = None;
        slot.session.transmit(cx.now, |due| sent.insert(write(due)).unwrap_or(0));
        match sent.flatten() {
            Some(0) => {}
            Some(length) => {
                cx.worker.counters.bytes_out += length as u64;
                slot.flushed_at = slot.flushed_at.and(Some(cx.now));
                self.account(id, cx);
            }
            None => {
                slot.kind = Kind::Gone;
                self.tell(id, Event::ClientEof, cx);
            }
        }
    }

    /// Moves a session on as far as it can go. Call it after anything that has changed the session.
    #[inline]
    pub(super) fn update(&mut self, id: ClientId, cx: &mut Context) {
        if self.clients.get_mut(id).is_none() {
            return;
        }
        loop {
            self.clients[id].session.advance(cx);
            if !(self.route(id, cx) && self.clients[id].session.status(cx.now).is_paused) {
                break;
            }
        }
        let slot = &mut self.clients[id];
        if matches!(slot.kind, Kind::Gone | Kind::Background) {
            slot.session.transmit(cx.now, <[u8]>::len);
        } else if slot.session.has_output() {
            self.actions.push_back(Action::Write(Peer::Client(id)));
        }
        self.collect_work(id, cx);
        self.account(id, cx);
    }

    pub(super) fn sweep_clients(&mut self, cx: &mut Context) {
        for id in self.clients.ids() {
            let slot = &self.clients[id];
            if !slot.has_client() {
                self.sweep_background(id, cx);
            } else if cx.now >= slot.joined_at + SWEEP_PERIOD {
                self.close_if_restarted(id, cx);
                self.tell(id, Event::Sweep, cx);
            }
        }
    }

    /// Does what follows from a change in how much is buffered, or in how far the session is from its end.
    #[inline]
    fn account(&mut self, id: ClientId, cx: &mut Context) {
        let slot = &mut self.clients[id];
        let status = slot.session.status(cx.now);
        if slot.waits_to_read_client && status.wants_requests {
            slot.waits_to_read_client = false;
            self.actions.push_back(Action::Read(Peer::Client(id)));
        }
        if slot.waits_to_read_server && status.wants_replies {
            slot.waits_to_read_server = false;
            self.actions.extend(slot.connection().map(Peer::Server).map(Action::Read));
        }
        let buffered = status.buffered + slot.unsent;
        let waits_in_proxy = (status.is_paused || !slot.has_client()) && status.is_idle;
        let needs_keeping_alive =
            slot.is_ahead_of_own || (waits_in_proxy && status.can_run_procedures);
        let before = std::mem::replace(&mut slot.buffered, buffered);
        self.clients.buffered = self.clients.buffered + buffered - before;
        match status.phase {
            Phase::Ended { has_output } => return self.finish(id, has_output, cx),
            _ if buffered > cx.shared.limits.client_buffer => {
                return self.shed(id, "limits.client_buffer", cx);
            }
            Phase::HangingUp => self.pass_on_hang_up(id, cx),
            Phase::Running => {}
        }
        status.deadline.inspect(|&at| self.clients.set_timer(id, at));
        if needs_keeping_alive {
            self.keep_own_alive(id, cx.now);
        }
        if self.connections.capacity.has_cap() && status.is_idle && status.can_change_connection {
            self.offer_connection(id, cx);
        }
    }

    /// The server's `timeout` must not close a client that is busy on lanes, or that the proxy makes wait.
    #[inline]
    fn keep_own_alive(&mut self, id: ClientId, now: Instant) {
        let slot = &mut self.clients[id];
        let Some(own) = slot.connection() else { return };
        let connection = &mut self.connections[own];
        if !matches!(connection.state, State::Open { .. }) {
            return;
        } else if now >= connection.used_at + SAFE_IDLE {
            connection.keep_alive(now);
            slot.is_ahead_of_own = slot.lane.is_some();
            self.connections.flush(own);
        }
        self.clients.set_timer(id, self.connections[own].used_at + SAFE_IDLE);
    }

    #[cold]
    fn pass_on_hang_up(&mut self, id: ClientId, cx: &mut Context) {
        let slot = &mut self.clients[id];
        match (slot.lane, slot.connection()) {
            (Some(lane), _) => {
                // Its later commands would be sent once the lane answers for another client's sake.
                slot.ends_after_lane |= slot.session.status(cx.now).is_paused
                    || slot.session.peek_request(cx).is_some();
                self.hang_up_lane_if_deserted(lane, cx)
            }
            _ if slot.retry.is_some() => {}
            (_, Some(own)) if self.connections[own].is_ready() => {
                // The session is updated again once these have been written.
                slot.unsent = self.connections[own].unsent();
                if slot.unsent == 0 {
                    (slot.is_ahead_of_own, self.connections[own].is_unproven) = (false, false);
                    self.connections.half_close(own);
                    self.tell(id, Event::HungUp, cx);
                }
            }
            _ => self.tell(id, Event::ABANDONED, cx),
        }
    }

    /// A slot stays until its client has its last replies.
    fn finish(&mut self, id: ClientId, has_output: bool, cx: &mut Context) {
        let slot = &mut self.clients[id];
        let deadline = *slot.flushed_at.get_or_insert(cx.now) + LAST_WRITE_TIMEOUT;
        slot.lane.take().inspect(|&lane| self.lanes[lane].forget(id));
        let status = slot.session.status(cx.now);
        let is_intact = status.is_idle && status.can_run_procedures;
        if let Own::Held(own) = slot.own
            && !is_intact
        {
            self.connections.close(own);
        }
        if !(is_intact && slot.connection().is_some()) {
            (slot.own, slot.unsent, slot.retry) = (Own::None, 0, None);
        }
        self.release_hold(id);
        if has_output && cx.now < deadline && !self.connections.is_stopped() {
            return self.clients.set_timer(id, deadline);
        }
        let slot = self.clients.remove(id);
        if slot.is_reclaimable {
            self.pool.reclaimable.retain(|&other| other != id);
        }
        let (own, has_client, profile) =
            (slot.connection(), slot.has_client(), slot.session.state().profile());
        let Ending { client, reason, was_cut_off } = slot.session.close(cx);
        if let Some(own) = own.filter(|_| has_client) {
            self.connections[own].profile = profile;
            self.connections[own].is_single_use |= !status.can_change_connection;
        } else if !has_client {
            self.background.forget(&profile, id);
        }
        self.place_procedures(None, cx);
        own.inspect(|&own| self.release_connection(own, &client, cx));
        self.actions.extend(was_cut_off.then_some(Action::Notice(Notice::ConnectionBroke)));
        if has_client {
            self.actions.push_back(Action::Close(Peer::Client(id)));
            self.actions.push_back(Action::Ended(Box::new(client), reason));
        }
        self.serve_waiters(cx);
    }
}
