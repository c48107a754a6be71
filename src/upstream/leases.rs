//! A member's own connection: how it gets one, what it sends there, and how it gives one up.

use std::time::Duration;

use super::{
    Action, Peer, Router,
    connection::{Holder, Reset, ServerId, Step},
    member::{Held, Lease, Origin, Reclaimed},
};
use crate::{
    guard::Share,
    session::{Context, HIGH_WATER, Profile},
};

/// After a write, a client that is known to use WAIT keeps its connection for this long.
const WAIT_FOLLOWS_WITHIN: Duration = Duration::from_secs(1);

/// The shortest `timeout` that a server can have.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

impl Router {
    /// Sends the member's batch, and says whether it could.
    #[inline]
    pub(super) fn route(&mut self, position: usize, cx: &mut Context) -> bool {
        self.send_on_lane(position, cx) || self.send_on_lease(position, cx)
    }

    /// Starts on a connection for a new client, whose first command then need not wait.
    pub(super) fn expect_client(&mut self, position: usize, cx: &mut Context) {
        match self.members[position].origin == Origin::Remote || cx.policy.share == Share::Off {
            true => self.request_connection(position, cx),
            false => self.open_spare(cx),
        }
    }

    /// Makes a connection the member's own, and gives it the member's state.
    pub(super) fn grant(&mut self, position: usize, lease: usize, cx: &mut Context) {
        let (member, connection) = (&mut self.members[position], &mut self.connections[lease]);
        let before = std::mem::replace(&mut member.lease, Lease::New);
        let profile = match &before {
            Lease::Reclaimed(reclaimed) => reclaimed.profile.clone(),
            _ if member.has_client() => Profile::default(),
            _ => member.session.state().profile(),
        };
        connection.holder = Holder::Member(position);
        let first_batch = &member.session.batch().bytes;
        if member.origin == Origin::Remote && connection.is_local {
            connection.prepare(profile, member.joined_at);
            connection.require(Step::RequirePassword, &[b"HELLO"]);
        } else if matches!(before, Lease::New) && connection.has_only_login(first_batch) {
            connection.log_in_again(first_batch);
        } else {
            connection.prepare(profile, member.joined_at);
        }
        let before = Some(Box::new(before));
        (member.lease, member.waiting_since) =
            (Lease::Held(Held { connection: lease, before, wrote_at: None }), None);
        (connection.used_at, member.lease_due_at) = (cx.now, cx.now);
        // Only now, so that RESET and the first command go out in one write.
        self.send_on_lease(position, cx);
        self.actions.push_back(Action::Write(Peer::Server(lease)));
        self.changed.push_back(position);
    }

    /// The server has accepted the AUTH that is the member's whole batch.
    pub(super) fn handle_logged_in_again(&mut self, position: usize, cx: &mut Context) {
        let member = &mut self.members[position];
        if let Lease::Held(held) = &mut member.lease {
            (held.before, member.server) = (None, self.connections[held.connection].server);
        }
        member.session.take_batch();
        _ = member.session.handle_replies(b"+OK\r\n", &mut 1, cx);
        self.changed.push_back(position);
    }

    /// The profile that a waiting member needs, if a connection that has it would save the replay.
    pub(super) fn wanted_profile(&self, position: usize) -> Option<Profile> {
        let member = &self.members[position];
        match &member.lease {
            Lease::Reclaimed(reclaimed) => Some(reclaimed.profile.clone()),
            _ => (!member.has_client()).then(|| member.session.state().profile()),
        }
    }

    /// Takes the connection of an idle member whose state can be replayed. Returns whether it did.
    pub(super) fn reclaim(&mut self, position: usize, cx: &mut Context) -> bool {
        let member = &mut self.members[position];
        let Lease::Held(Held { connection, wrote_at, ref before }) = member.lease else {
            return false;
        };
        if let Some(before) = before {
            // A client that has sent nothing yet has no state to replay.
            let is_silent = matches!(**before, Lease::New)
                && member.has_client()
                && member.session.can_change_connection();
            let is_free = is_silent && self.connections[connection].is_ready();
            if is_free {
                member.lease = Lease::New;
            }
            return is_free;
        }
        let may_wait = wrote_at.is_some_and(|at| cx.now < at + WAIT_FOLLOWS_WITHIN)
            && member.session.may_wait_next(cx);
        let is_free =
            member.has_client() && member.unsent == 0 && member.session.can_change_connection();
        if is_free && !may_wait {
            self.connections[connection].profile = self.detach(position, None);
        }
        is_free && !may_wait
    }

    /// Call when the member may have become idle.
    #[inline]
    pub(super) fn offer_lease(&mut self, position: usize, cx: &mut Context) {
        let member = &self.members[position];
        if self.pool.has_waiters()
            && member.session.is_idle()
            && let Some(connection) = member.lease.connection()
        {
            self.pool.look_first_at(connection);
            self.serve_waiters(cx);
        }
    }

    /// The member's session has ended.
    pub(super) fn release(&mut self, position: usize, cx: &mut Context) {
        let member = &mut self.members[position];
        (member.waiting_since, member.unsent) = (None, 0);
        let Lease::Held(held) = std::mem::replace(&mut member.lease, Lease::New) else { return };
        let connection = &mut self.connections[held.connection];
        connection.holder = Holder::Pool;
        let is_intact = member.session.can_change_connection() && connection.is_ready();
        if is_intact && cx.policy.share != Share::Off && connection.reset != Reset::Never {
            if held.before.is_none() {
                connection.profile = member.session.state().profile();
            }
            self.give_back(held.connection, cx);
        } else {
            self.close_connection(held.connection, cx);
            self.serve_waiters(cx);
        }
    }

    /// The member's connection has closed, or has failed a step of its setup.
    pub(super) fn handle_lease_lost(&mut self, position: usize, idle: Duration, was_set_up: bool) {
        let member = &mut self.members[position];
        let is_elsewhere = member.lane.is_some() || member.session.can_change_connection();
        match std::mem::replace(&mut member.lease, Lease::New) {
            Lease::Held(Held { before: Some(before), .. }) if !was_set_up => member.lease = *before,
            // The server's `timeout` cannot know that the client is busy on a lane.
            held if is_elsewhere && member.has_shared_since_lease && idle >= SHORTEST_TIMEOUT => {
                member.lease = held;
                self.detach(position, Some(idle));
            }
            _ => member.session.handle_server_eof(),
        }
        self.members[position].unsent = 0;
        self.changed.push_back(position);
    }

    /// Call once a second.
    pub(super) fn sweep_lease(&mut self, position: usize, cx: &mut Context) {
        let member = &self.members[position];
        match member.lease {
            // A client that has sent nothing yet is subject to the server's `timeout` too.
            Lease::New if member.session.ending().is_none() && self.has_room(cx.now) => {
                self.request_connection(position, cx)
            }
            Lease::Reclaimed(_) => self.pool.keep_one_open(cx.now),
            _ => {}
        }
        self.close_if_restarted(position);
    }

    pub(super) fn half_close_if_wanted(&mut self, position: usize, cx: &Context) {
        let member = &mut self.members[position];
        if !member.session.wants_half_close(cx.now) {
            return;
        }
        match member.lease.connection() {
            // The member is looked at again once these have been written.
            Some(lease) if !self.connections[lease].output.is_empty() => {
                member.unsent = self.connections[lease].output.len()
            }
            Some(lease) if std::mem::replace(&mut self.connections[lease].is_half_closed, true) => {
            }
            Some(lease) => {
                member.session.handle_half_close();
                self.actions.push_back(Action::HalfClose(lease));
            }
            None => {
                member.session.handle_server_eof();
                self.changed.push_back(position);
            }
        }
    }

    /// Clients rely on a closed connection to tell them that scripts and the like are gone.
    #[inline]
    pub(super) fn close_if_restarted(&mut self, position: usize) -> bool {
        let member = &mut self.members[position];
        let has_restarted = matches!(&member.lease, Lease::Reclaimed(since) if since.epoch != self.capacity.epoch());
        if has_restarted {
            member.session.end("the server has restarted");
            self.changed.push_back(position);
        }
        has_restarted
    }

    fn send_on_lease(&mut self, position: usize, cx: &mut Context) -> bool {
        let member = &mut self.members[position];
        let Lease::Held(held) = &mut member.lease else {
            if !self.close_if_restarted(position) {
                self.request_connection(position, cx);
            }
            return false;
        };
        let (lease, batch) = (held.connection, member.session.batch());
        let connection = &mut self.connections[lease];
        let must_wait =
            !connection.is_ready() || (batch.is_login && !connection.awaited.is_empty());
        if must_wait || batch.is_empty() || member.lane.is_some() || member.unsent >= HIGH_WATER {
            return false;
        }
        self.actions.push_back(Action::Write(Peer::Server(lease)));
        if let Some(Lease::Reclaimed(reclaimed)) = held.before.as_deref_mut()
            && let Some(idle) = reclaimed.unexplained.take()
        {
            connection.require(Step::ExplainClose(idle), &[b"CONFIG", b"GET", b"timeout"]);
            return false;
        }
        // Nothing else is in flight here, so the reply to an internal command would come first.
        if member.session.is_batch_independent() {
            if connection.server == ServerId::NotAsked && self.lanes.has_any() {
                connection.send(Step::Identify, &[b"INFO", b"server"]);
            } else if self.pool.take_survey_hint() && self.capacity.take_survey(cx.now) {
                connection.send(Step::Survey, &[b"INFO", b"clients"]);
            }
        }
        let batch = member.session.take_batch();
        held.wrote_at = batch.has_writes.then_some(cx.now).or(held.wrote_at);
        (held.before, connection.used_at) = (None, cx.now);
        (member.lease_due_at, member.has_shared_since_lease) =
            (cx.now + self.capacity.keepalive(), false);
        member.server = connection.server;
        member.update_credit(&batch);
        connection.send_requests(batch.bytes);
        true
    }

    /// Returns the state that the member's connection is left with.
    fn detach(&mut self, position: usize, unexplained: Option<Duration>) -> Profile {
        let member = &mut self.members[position];
        let profile = member.session.state().profile();
        let reclaimed =
            Reclaimed { profile: profile.clone(), epoch: self.capacity.epoch(), unexplained };
        let held = std::mem::replace(&mut member.lease, Lease::Reclaimed(Box::new(reclaimed)));
        if matches!(held, Lease::Held(Held { wrote_at: Some(_), .. })) {
            member.session.handle_writes_lost(false);
        }
        profile
    }
}
