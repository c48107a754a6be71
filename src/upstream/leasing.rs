//! How a session gets a connection of its own, and under a cap, how it gives one up.

use std::time::{Duration, Instant};

use super::{
    Action, ClientId, ConnectionId, Notice, Peer, Router,
    connection::{Holder, State},
    setup::Step,
    slot::{Hold, Kind, Own},
};
use crate::session::{Context, Event};

/// A request may wait for a background session, and has other ways to its answer. A TTL is tried again.
const BACKGROUND_PATIENCE: Duration = Duration::from_millis(500);

/// Another worker's client may let go of its connection at any time.
const HOLD_RETRY_PERIOD: Duration = Duration::from_millis(20);

impl Router {
    pub(super) fn request_connection(&mut self, id: ClientId, cx: &mut Context) {
        if matches!(self.clients[id].own, Own::None | Own::Reclaimed(_))
            && !self.close_if_restarted(id, cx)
        {
            self.pool.waiters.push_back((id, self.clients[id].wait(cx.now)));
            self.serve_waiters(cx);
        }
    }

    /// Gives connections to those who wait, in order. Only under a cap does anybody have to wait, and
    /// only then does an idle client lose its own.
    pub(super) fn serve_waiters(&mut self, cx: &mut Context) {
        while let Some((id, since)) = self.first_waiter().filter(|_| !self.connections.is_stopped())
        {
            let profile = self.clients[id].session.state().profile();
            if let Some(own) = self.pool.take(Holder::Client(id), since, &mut self.connections, cx)
            {
                self.connections[own].replay(profile);
                self.grant(id, own);
            } else if self.pool.is_short()
                && let Some(own) = self.reclaim(cx)
            {
                // Between two clients that the server has accepted with the same state, it is a lane.
                let connection = &mut self.connections[own];
                let is_alike = profile.is_logged_in && connection.profile == profile;
                if is_alike && self.pool.surplus == 0 && self.pool.may_reuse(connection, cx) {
                    connection.holder = Holder::Client(id);
                    self.grant(id, own);
                } else {
                    self.pool.give_back(own, &mut self.connections, cx);
                }
            } else {
                break;
            }
        }
    }

    /// A connection for a lane, if one can be had now. If not, one is freed for the next attempt.
    pub(super) fn take_for_lane(
        &mut self,
        holder: Holder,
        cx: &mut Context,
    ) -> Option<ConnectionId> {
        let taken = self.pool.take(holder, cx.now, &mut self.connections, cx);
        if taken.is_none()
            && let Some(own) = self.reclaim(cx)
        {
            self.pool.give_back(own, &mut self.connections, cx);
        }
        taken
    }

    /// In protected mode, a server on this host must ask a remote client for a password.
    pub(super) fn check_protection(&mut self, id: ClientId, own: ConnectionId) {
        match (self.clients[id].kind, self.connections[own].state) {
            (Kind::Remote, State::Open { is_local: true }) => {
                self.connections[own].ask(Step::RequirePassword, &[b"HELLO"])
            }
            (Kind::Remote, State::Open { is_local: false }) => self.clients[id].kind = Kind::Client,
            _ => {}
        }
    }

    /// Under a cap, call when a session has become idle and has no state that cannot be replayed.
    pub(super) fn offer_connection(&mut self, id: ClientId, cx: &mut Context) {
        self.release_hold(id);
        let slot = &mut self.clients[id];
        if slot.connection().is_some() && !std::mem::replace(&mut slot.is_reclaimable, true) {
            self.pool.reclaimable.push_back(id);
            self.close_surplus(cx);
            self.serve_waiters(cx);
        }
    }

    /// Returns whether the session may send a request that keeps its connection for any length of time.
    /// Until then it waits without one.
    pub(super) fn try_hold(&mut self, id: ClientId, cx: &mut Context) -> bool {
        let slot = &mut self.clients[id];
        let since = match slot.hold {
            Hold::Yes => return true,
            _ if self.connections.capacity.try_hold() => {
                slot.hold = Hold::Yes;
                return true;
            }
            Hold::No => cx.now,
            Hold::Waiting(since) => since,
        };
        slot.hold = Hold::Waiting(since);
        self.clients.set_timer(id, cx.now + HOLD_RETRY_PERIOD);
        if cx.now >= since + self.settings.connect_timeout {
            self.time_out(id, cx);
        } else if let Some(own) = self.take_connection(id, cx) {
            self.pool.give_back(own, &mut self.connections, cx);
        }
        false
    }

    pub(super) fn release_hold(&mut self, id: ClientId) {
        if std::mem::replace(&mut self.clients[id].hold, Hold::No) == Hold::Yes {
            self.connections.capacity.release_hold();
        }
    }

    /// Clients rely on a closed connection to tell them that scripts and the like are gone.
    #[inline]
    pub(super) fn close_if_restarted(&mut self, id: ClientId, cx: &mut Context) -> bool {
        let slot = &self.clients[id];
        let has_restarted = matches!(slot.own, Own::Reclaimed(epoch) if epoch != self.connections.capacity.epoch())
            && slot.has_client();
        if has_restarted {
            self.tell(id, Event::Failed { reason: "the server has restarted", error: None }, cx);
        }
        has_restarted
    }

    /// Closes a session for which there is no connection. None of its unanswered commands has run.
    pub(super) fn fail_for_want_of_connection(
        &mut self,
        id: ClientId,
        cause: String,
        explains: bool,
        cx: &mut Context,
    ) {
        let error = format!("ERR respguard[upstream]: {cause}");
        let (reason, error) = ("the server is unreachable", explains.then_some(&*error));
        if self.clients[id].has_client() {
            self.actions.push_back(Action::Notice(Notice::NoConnection(cause)));
        }
        self.tell(id, Event::Failed { reason, error }, cx);
    }

    pub(super) fn tick_pool(&mut self, cx: &mut Context) {
        // The end of a connection is how reclaimed clients learn of a restart.
        let has_cap = self.connections.capacity.has_cap();
        let kept = usize::from(has_cap && !self.clients.is_empty());
        self.pool.expire(kept, &mut self.connections, cx.now);
        if !has_cap {
            return;
        }
        for (id, since) in self.pool.waiters.clone() {
            let Some(slot) =
                self.clients.get_mut(id).filter(|slot| slot.own == Own::Waiting(since))
            else {
                continue;
            };
            // An idle client is not closed because one of its TTLs waits for a connection.
            let deadline = match slot.has_client() {
                true => (slot.session.client_waits_since())
                    .map(|at| at.max(since) + self.settings.connect_timeout),
                false => Some(since + BACKGROUND_PATIENCE),
            };
            if deadline.is_some_and(|at| cx.now >= at) {
                slot.own = Own::None;
                self.time_out(id, cx);
            }
        }
        let since = self.first_waiter().map(|(_, since)| since);
        let gives_way = self.connections.must_give_way(since, cx.now);
        self.pool.surplus = if gives_way { self.connections.len().div_ceil(8) } else { 0 };
        self.close_surplus(cx);
        self.serve_waiters(cx);
    }

    fn grant(&mut self, id: ClientId, own: ConnectionId) {
        self.pool.waiters.pop_front();
        let (slot, connection) = (&mut self.clients[id], &self.connections[own]);
        (slot.own, slot.identity) = (Own::Held(own), connection.identity);
        slot.is_ahead_of_own = connection.is_unproven;
        self.check_protection(id, own);
        // A step that need not be awaited goes out with the first request, in one write.
        if !self.connections[own].is_ready() {
            self.connections.flush(own);
        }
        self.clients.mark_changed(id);
    }

    fn first_waiter(&mut self) -> Option<(ClientId, Instant)> {
        while let Some(&(id, since)) = self.pool.waiters.front() {
            if self.clients.get_mut(id).is_some_and(|slot| slot.own == Own::Waiting(since)) {
                return Some((id, since));
            }
            self.pool.waiters.pop_front();
        }
        None
    }

    /// Takes the connection of the client that has been idle the longest.
    fn reclaim(&mut self, cx: &mut Context) -> Option<ConnectionId> {
        while let Some(id) = self.pool.reclaimable.pop_front() {
            let Some(slot) = self.clients.get_mut(id) else { continue };
            slot.is_reclaimable = false;
            if slot.session.status(cx.now).is_idle
                && let Some(own) = self.take_connection(id, cx)
            {
                cx.worker.counters.connections_reclaimed += 1;
                return Some(own);
            }
        }
        None
    }

    /// Takes a session's connection, if its state can be replayed on another.
    fn take_connection(&mut self, id: ClientId, cx: &mut Context) -> Option<ConnectionId> {
        let slot = &mut self.clients[id];
        let is_free =
            slot.session.status(cx.now).can_change_connection && slot.kind != Kind::Remote;
        let own = slot.connection().filter(|&own| is_free && self.connections[own].is_ready())?;
        if slot.has_client() {
            self.connections[own].profile = slot.session.state().profile();
        }
        slot.own = Own::Reclaimed(self.connections.capacity.epoch());
        (slot.is_ahead_of_own, slot.waits_to_read_server) = (false, false);
        self.actions.push_back(Action::Read(Peer::Server(own)));
        if std::mem::take(&mut slot.has_written_on_own) {
            slot.session.handle_event(Event::WritesLost { were_shared: false }, cx);
        }
        Some(own)
    }

    fn close_surplus(&mut self, cx: &mut Context) {
        self.pool.expire(usize::MAX, &mut self.connections, cx.now);
        while self.pool.surplus > 0
            && let Some(own) = self.reclaim(cx)
        {
            self.pool.give_back(own, &mut self.connections, cx);
        }
    }

    fn time_out(&mut self, id: ClientId, cx: &mut Context) {
        let cause = format!(
            "no connection to the server came free in {}; limits.upstream_connections is too low",
            humantime::format_duration(self.settings.connect_timeout)
        );
        self.fail_for_want_of_connection(id, cause, true, cx);
    }
}
