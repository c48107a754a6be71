//! Connections that no member holds, members that wait for one, and the opening of new ones.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Action, Notice, Peer, Router,
    capacity::Need,
    connection::{Connection, Holder, Reset},
    member::Origin,
};
use crate::{
    guard::{ConnectionEvent, Share},
    session::Context,
};

/// How long a connection stays in the pool.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// An older connection is not used again, so that new clients follow a change of address.
const MAX_AGE: Duration = Duration::from_secs(30);

const MAX_OPENING: usize = 32;

/// After this long without a free connection, none is likely to come.
const STUCK_AFTER: Duration = Duration::from_millis(150);

/// A client waits for a look-up, which has other ways to its answer.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Pool {
    /// The one that was given back last is at the end.
    idle: VecDeque<usize>,
    /// Each member with its `waiting_since`, which tells whether it still waits.
    waiters: VecDeque<(usize, Instant)>,
    /// How many connections are being dialled or greeted.
    opening: usize,
    /// How many are to be closed as they come free.
    surplus: usize,
    /// Where the search for a connection to reclaim goes on.
    cursor: usize,
    granted_at: Option<Instant>,
    /// Connections from before then may lead to a server that is no longer the primary.
    stale_before: Option<Instant>,
    /// Until then one connection stays open, since its end is how a restart of the server shows.
    watches_until: Option<Instant>,
    may_survey: bool,
    lacks_reset: bool,
    is_closed: bool,
}

impl Pool {
    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn look_first_at(&mut self, connection: usize) {
        self.cursor = connection;
    }

    pub fn keep_one_open(&mut self, now: Instant) {
        self.watches_until = Some(now + IDLE_TIMEOUT);
    }

    /// Whether it is worth checking if the server should be asked how full it is.
    #[inline]
    pub fn take_survey_hint(&mut self) -> bool {
        std::mem::take(&mut self.may_survey)
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn forget(&mut self, connection: usize, holder: Holder) {
        match holder {
            Holder::Dialing | Holder::Greeting => self.opening -= 1,
            Holder::Pool => self.idle.retain(|&idle| idle != connection),
            Holder::Member(_) | Holder::Lane { .. } => {}
        }
    }
}

impl Router {
    pub(super) fn request_connection(&mut self, position: usize, cx: &mut Context) {
        if self.members[position].waiting_since.is_none() {
            self.members[position].waiting_since = Some(cx.now);
            self.pool.waiters.push_back((position, cx.now));
            self.serve_waiters(cx);
        }
    }

    /// Gives connections to those who wait, in order. An idle client loses its own only when no
    /// new one may be opened.
    pub(super) fn serve_waiters(&mut self, cx: &mut Context) {
        while let Some((position, since)) = self.first_waiter() {
            if let Some(connection) = self.take_idle(Some(position), cx) {
                self.pool.waiters.pop_front();
                self.pool.granted_at = Some(cx.now);
                self.grant(position, connection, cx);
                if !self.pool.has_waiters() && self.members[position].has_client() {
                    self.open_spare(cx);
                }
            } else if self.pool.opening >= self.pool.waiters.len().min(MAX_OPENING)
                || !(self.try_open(Need::Waiting(since), cx.now) || self.reclaim_any(cx))
            {
                break;
            }
        }
    }

    /// Keeps a connection ready for the next client, while there is room.
    pub(super) fn open_spare(&mut self, cx: &Context) {
        let has_one = !self.pool.idle.is_empty() || self.pool.opening > 0;
        if !(has_one || self.pool.lacks_reset || cx.policy.share == Share::Off) {
            self.try_open(Need::Spare, cx.now);
        }
    }

    /// A connection for a lane, if one can be had without making anybody wait.
    pub(super) fn take_for_lane(&mut self, cx: &mut Context) -> Option<usize> {
        let is_short = self.pool.idle.is_empty() && self.pool.opening == 0;
        if is_short && !self.try_open(Need::Waiting(cx.now), cx.now) {
            self.reclaim_any(cx);
        }
        self.take_idle(None, cx)
    }

    /// The server has answered a new connection.
    pub(super) fn handle_accepted(&mut self, position: usize, cx: &mut Context) {
        self.capacity.handle_accepted();
        (self.pool.opening, self.pool.may_survey) = (self.pool.opening - 1, true);
        let connection = &mut self.connections[position];
        (connection.holder, connection.used_at) = (Holder::Pool, cx.now);
        self.pool.lacks_reset = connection.reset == Reset::Never;
        self.pool.idle.push_back(position);
        // It was opened for a client that waits, so it is not closed as one too many.
        if self.first_waiter().is_some() {
            self.pool.surplus = 0;
        }
        self.serve_waiters(cx);
    }

    /// The server has refused a connection for being at `maxclients`, with this error.
    pub(super) fn handle_full(&mut self, error: &str, cx: &mut Context) {
        if let Some((position, _)) = self.first_waiter() {
            self.members[position].session.report_connection(ConnectionEvent::ServerFull, cx);
        }
        if !self.capacity.handle_full(cx.now) {
            self.fail_first_waiter(Some(error), "the server has reached maxclients".into());
        }
    }

    /// Closes the member that has waited longest. None of the commands that it has since sent has run.
    pub(super) fn fail_first_waiter(&mut self, error: Option<&str>, cause: String) {
        if let Some((position, _)) = self.first_waiter() {
            self.pool.waiters.pop_front();
            self.fail_waiter(position, error, cause);
        }
    }

    pub(super) fn give_back(&mut self, position: usize, cx: &mut Context) {
        let connection = &mut self.connections[position];
        if self.pool.is_closed
            || connection.opened_at + MAX_AGE < cx.now
            || Some(connection.opened_at) <= self.pool.stale_before
        {
            self.close_connection(position, cx);
        } else {
            connection.used_at = cx.now;
            connection.drop_labels();
            self.actions.extend(
                (!connection.output.is_empty()).then_some(Action::Write(Peer::Server(position))),
            );
            self.pool.idle.push_back(position);
        }
        self.serve_waiters(cx);
    }

    /// A client that meets a replica connects again, and expects the name to be looked up afresh.
    pub(super) fn stop_reusing_connections(&mut self, cx: &mut Context) {
        self.pool.stale_before = Some(cx.now);
        while let Some(connection) = self.pool.idle.pop_back() {
            self.close_connection(connection, cx);
        }
        self.retire_lanes(|_| true);
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        !self.pool.has_waiters() && self.capacity.has_room(now)
    }

    pub(super) fn tick_pool(&mut self, cx: &mut Context) {
        self.expire_idle(cx);
        self.expire_waiters(cx);
        let since = self.first_waiter().map(|(_, since)| since);
        self.pool.may_survey = true;
        self.pool.surplus =
            self.capacity.surplus(self.number, since, self.connections.len(), cx.now);
        while self.pool.surplus > 0 && (!self.pool.idle.is_empty() || self.reclaim_any(cx)) {
            self.close_surplus(cx);
        }
        self.serve_waiters(cx);
        if let Some((_, since)) = self.first_waiter()
            && self.pool.opening == 0
            && cx.now > since.max(self.pool.granted_at.unwrap_or(since)) + STUCK_AFTER
        {
            (0..self.pool.waiters.len().min(MAX_OPENING))
                .for_each(|_| _ = self.try_open(Need::Stuck(since), cx.now));
        }
    }

    fn first_waiter(&mut self) -> Option<(usize, Instant)> {
        let waits = |&(position, since): &(usize, Instant)| {
            self.members.get(position).is_some_and(|member| member.waiting_since == Some(since))
        };
        while self.pool.waiters.pop_front_if(|waiter| !waits(waiter)).is_some() {}
        self.pool.waiters.front().copied()
    }

    fn take_idle(&mut self, waiter: Option<usize>, cx: &mut Context) -> Option<usize> {
        self.close_surplus(cx);
        let wanted = waiter
            .filter(|_| self.pool.idle.len() > 1)
            .and_then(|waiter| self.wanted_profile(waiter));
        let mut recent = self.pool.idle.iter().enumerate().rev().take(16);
        let alike = wanted
            .and_then(|wanted| recent.find(|&(_, &idle)| self.connections[idle].profile == wanted));
        match alike {
            Some((index, _)) => self.pool.idle.remove(index),
            None => self.pool.idle.pop_back(),
        }
    }

    fn close_surplus(&mut self, cx: &mut Context) {
        while self.pool.surplus > 0
            && let Some(connection) = self.pool.idle.pop_front()
        {
            self.pool.surplus -= 1;
            self.close_connection(connection, cx);
        }
    }

    fn try_open(&mut self, need: Need, now: Instant) -> bool {
        let may_open = !self.pool.is_closed && self.capacity.try_open(self.number, need, now);
        if may_open {
            self.pool.opening += 1;
            self.actions
                .push_back(Action::Connect(self.connections.insert(Connection::new(now).into())));
        }
        may_open
    }

    /// Goes round the connections, so that each client is reclaimed as seldom as may be.
    fn reclaim_any(&mut self, cx: &mut Context) -> bool {
        const MOST_LOOKED_AT: usize = 256;
        let slots = self.connections.capacity();
        for _ in 0..slots.min(MOST_LOOKED_AT) {
            let position = self.pool.cursor % slots;
            self.pool.cursor = position + 1;
            if let Some(&Connection { holder: Holder::Member(member), reset, .. }) =
                self.connections.get(position).map(Box::as_ref)
                && self.reclaim(member, cx)
            {
                cx.worker.counters.connections_reclaimed += 1;
                self.connections[position].holder = Holder::Pool;
                self.pool.idle.push_back(position);
                if reset == Reset::Never {
                    self.pool.surplus = self.pool.surplus.saturating_sub(1);
                    self.close_connection(position, cx);
                }
                return true;
            }
        }
        false
    }

    fn expire_idle(&mut self, cx: &mut Context) {
        let is_expired =
            |this: &Self, idle: usize| cx.now > this.connections[idle].used_at + IDLE_TIMEOUT;
        // While clients come and go, one connection serves them and another is the spare.
        let is_in_use = self.pool.idle.back().is_some_and(|&newest| !is_expired(self, newest));
        let watches = self.pool.watches_until.is_some_and(|until| cx.now < until);
        let kept = if is_in_use { 2 } else { usize::from(watches) };
        let expired = self.pool.idle.iter().take(self.pool.idle.len().saturating_sub(kept));
        for idle in expired.copied().filter(|&idle| is_expired(self, idle)).collect::<Vec<_>>() {
            self.close_connection(idle, cx);
        }
    }

    fn expire_waiters(&mut self, cx: &mut Context) {
        let timeout =
            if self.pool.is_closed { Duration::ZERO } else { self.settings.connect_timeout };
        // A connection that is being opened has a deadline of its own, with a better reason.
        let patience = if self.pool.opening > 0 { timeout + timeout / 4 } else { timeout };
        let is_late = |&(position, since): &(usize, Instant)| {
            self.members.get(position).is_some_and(|member| {
                let is_hasty = member.origin == Origin::Lookup && self.pool.opening == 0;
                let patience = if is_hasty { LOOKUP_PATIENCE.min(patience) } else { patience };
                member.waiting_since == Some(since) && cx.now >= since + patience
            })
        };
        let late = self
            .pool
            .waiters
            .iter()
            .take_while(|(_, since)| cx.now >= *since + LOOKUP_PATIENCE.min(patience));
        for (position, _) in late.copied().filter(is_late).collect::<Vec<_>>() {
            let member = &mut self.members[position];
            // A client that has sent nothing waits for no reply, so it has no deadline.
            if member.has_client() && member.session.batch().is_empty() && !self.pool.is_closed {
                member.waiting_since = None;
                continue;
            }
            let cause = format!(
                "no connection to the server came free in {}; it is full or silent, or limits.upstream_connections is too low",
                humantime::format_duration(timeout)
            );
            self.fail_waiter(position, Some(&format!("ERR respguard[upstream]: {cause}")), cause);
        }
    }

    fn fail_waiter(&mut self, position: usize, error: Option<&str>, cause: String) {
        const REASON: &str = "the server is unreachable";
        let member = &mut self.members[position];
        match error.filter(|_| member.has_client() && member.lane.is_none()) {
            Some(error) => member.session.end_with_error(REASON, error.as_bytes()),
            None => member.session.end(REASON),
        }
        member.waiting_since = None;
        self.actions
            .extend(member.has_client().then_some(Action::Notice(Notice::NoConnection(cause))));
        self.changed.push_back(position);
    }
}
