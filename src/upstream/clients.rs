//! The router's side of each session: its input, its output, its limits and its end.

use std::time::{Duration, Instant};

use super::{
    Action, Notice, Peer, Router,
    connection::ServerId,
    member::{End, Lease, Member, Origin},
};
use crate::session::{Context, Session, Task, TaskResult};

/// How long a client whose session has ended may take over each part of its last replies.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

impl Router {
    /// Returns the position of [`Peer::Client`]. With `needs_password`, the client is turned away if
    /// the server is on this host and would let it in without one.
    pub fn add_client(
        &mut self,
        session: Session,
        needs_password: bool,
        cx: &mut Context,
    ) -> usize {
        let (id, origin) =
            (session.client().id, if needs_password { Origin::Remote } else { Origin::Client });
        let position = self.add_member(session, origin, cx.now);
        self.by_client.insert(id, position);
        self.expect_client(position, cx);
        position
    }

    pub fn handle_task_result(&mut self, client: u64, result: TaskResult, cx: &mut Context) {
        if let Some(&position) = self.by_client.get(&client) {
            self.members[position].session.handle_task_result(result, cx);
            self.update(position, cx);
        }
    }

    /// The proxy is stopping. Each client is closed once that cuts none of its work short, and
    /// no TTL is delayed beyond `ttls_by`.
    pub fn handle_drain(&mut self, ttls_by: Instant) {
        self.jobs.set_deadline(ttls_by);
        for (position, member) in self.members.iter_mut().filter(|(_, member)| member.has_client())
        {
            member.session.handle_drain();
            self.changed.push_back(position);
        }
    }

    /// The client for which the most is buffered, and how much that is.
    pub fn largest_client(&self) -> Option<(usize, usize)> {
        let open = self.members.iter().filter(|(_, member)| member.end != End::Closed);
        open.map(|(position, member)| (position, member.buffered)).max_by_key(|&(_, bytes)| bytes)
    }

    /// Closes a client that has made the proxy hold more than this limit allows.
    #[cold]
    pub fn shed(&mut self, position: usize, limit: &'static str) {
        let member = &mut self.members[position];
        let (client, bytes) = (Box::new(member.session.client().clone()), member.buffered);
        let error =
            format!("ERR respguard[limits]: more is buffered for this client than {limit} allows");
        member.session.handle_overflow(&error);
        self.buffered -= std::mem::take(&mut member.buffered);
        self.actions.push_back(Action::Notice(Notice::OverLimit { client, bytes, limit }));
        self.changed.push_back(position);
    }

    pub(super) fn add_member(&mut self, session: Session, origin: Origin, now: Instant) -> usize {
        self.members.insert(Box::new(Member {
            session,
            origin,
            lease: Lease::New,
            waiting_since: None,
            lane: None,
            write_lane: None,
            server: ServerId::NotAsked,
            lease_due_at: now,
            has_shared_since_lease: false,
            credit: 0,
            reply_bytes: 0,
            unsent: 0,
            joined_at: now,
            stops_reading: None,
            waits_to_read: false,
            is_ticking: false,
            buffered: 0,
            end: End::NotYet,
        }))
    }

    #[inline]
    pub(super) fn may_read_client(&mut self, position: usize) -> bool {
        self.members.get_mut(position).is_some_and(|member| {
            member.waits_to_read = !member.wants_requests();
            !member.waits_to_read
        })
    }

    #[inline]
    pub(super) fn handle_requests(&mut self, position: usize, bytes: &[u8], cx: &mut Context) {
        let session = &mut self.members[position].session;
        if bytes.is_empty() {
            session.handle_client_eof(cx.now)
        } else {
            session.handle_requests(bytes, cx)
        }
        self.update(position, cx);
    }

    #[inline]
    pub(super) fn transmit_replies(
        &mut self,
        position: usize,
        cx: &mut Context,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        let Some(member) =
            self.members.get_mut(position).filter(|member| member.end != End::Closed)
        else {
            return;
        };
        match write(member.session.output()) {
            Some(0) => return,
            Some(sent) => member.session.advance_output(sent),
            None => {
                member.origin = Origin::Gone;
                member.session.handle_client_eof(cx.now);
                return self.update(position, cx);
            }
        }
        if let End::Flushing(progress_at) = &mut member.end {
            *progress_at = cx.now;
        }
        self.account(position, cx);
    }

    /// Moves a session on as far as it can go. Call it after anything that has changed the session.
    #[inline]
    pub(super) fn update(&mut self, position: usize, cx: &mut Context) {
        let Some(mut member) = self.members.get_mut(position) else { return };
        loop {
            while member.session.resume(cx) {}
            if member.session.batch().is_empty() || member.lane.is_some() {
                break;
            }
            let is_sent = self.route(position, cx);
            member = &mut self.members[position];
            if !is_sent || !(member.session.is_paused() || member.session.wants_tick()) {
                break;
            }
        }
        if member.origin == Origin::Gone || member.end == End::Closed {
            member.session.advance_output(member.session.output().len());
        } else if !member.session.output().is_empty() {
            self.actions.push_back(Action::Write(Peer::Client(position)));
        }
        if !(cx.worker.tasks.is_empty() && cx.worker.jobs.is_empty()) || cx.worker.met_replica {
            self.collect_work(position, cx);
        }
        self.account(position, cx);
    }

    pub(super) fn tick_members(&mut self, cx: &mut Context) {
        for position in std::mem::take(&mut self.ticking) {
            let Some(member) = self.members.get_mut(position) else { continue };
            if std::mem::take(&mut member.is_ticking) {
                member.session.handle_tick(cx);
                self.update(position, cx);
            }
        }
    }

    pub(super) fn sweep_members(&mut self, cx: &mut Context) {
        let is_settled = |member: &Member| cx.now >= member.joined_at + super::SWEEP_PERIOD;
        let settled =
            self.members.iter().filter(|(_, member)| member.has_client() && is_settled(member));
        for position in settled.map(|(position, _)| position).collect::<Vec<_>>() {
            self.members[position].session.handle_sweep(cx);
            self.sweep_lease(position, cx);
            self.jobs.extend(cx.worker.jobs.drain(..));
            let session = &self.members[position].session;
            if session.ending().is_some() || !session.batch().is_empty() {
                self.changed.push_back(position);
            }
        }
    }

    /// Does what follows from a change in how much is buffered, or in whether the session is over.
    #[inline]
    fn account(&mut self, position: usize, cx: &mut Context) {
        let member = &mut self.members[position];
        let buffered = member.session.buffered() + member.unsent;
        self.buffered =
            self.buffered + buffered - std::mem::replace(&mut member.buffered, buffered);
        if member.waits_to_read && member.wants_requests() {
            member.waits_to_read = false;
            self.actions.push_back(Action::Read(Peer::Client(position)));
        }
        if member.stops_reading.is_some() && member.wants_replies() {
            self.actions.extend(member.stops_reading.take().map(Peer::Server).map(Action::Read));
        }
        if member.session.ending().is_some() {
            return self.finish(position, cx);
        } else if member.session.wants_tick() {
            self.keep_ticking(position);
            self.half_close_if_wanted(position, cx);
        }
        if buffered > cx.shared.limits.client_buffer {
            self.shed(position, "limits.client_buffer");
        } else {
            self.offer_lease(position, cx);
        }
    }

    #[cold]
    fn collect_work(&mut self, position: usize, cx: &mut Context) {
        let client = self.members[position].session.client().id;
        for task in std::mem::take(&mut cx.worker.tasks) {
            match task {
                Task::LookUp(mut session) => {
                    session.handle_client_eof(cx.now);
                    let position = self.add_member(*session, Origin::Lookup, cx.now);
                    self.changed.push_back(position);
                }
                task => self.actions.push_back(Action::Run(client, task)),
            }
        }
        self.jobs.extend(cx.worker.jobs.drain(..));
        if std::mem::take(&mut cx.worker.met_replica) {
            self.stop_reusing_connections(cx);
        }
    }

    fn keep_ticking(&mut self, position: usize) {
        if !std::mem::replace(&mut self.members[position].is_ticking, true) {
            self.ticking.push(position);
        }
    }

    /// A member stays until its client has its last replies, and until a lane has brought the
    /// replies that are due to it, which nobody else could tell from their own.
    fn finish(&mut self, position: usize, cx: &mut Context) {
        if self.members[position].end == End::NotYet {
            self.members[position].end = End::Flushing(cx.now);
            self.release(position, cx);
        }
        let member = &mut self.members[position];
        if let End::Flushing(progress_at) = member.end {
            let is_stuck = cx.now > progress_at + LAST_WRITE_TIMEOUT || self.pool.is_closed();
            if !(member.session.output().is_empty() || is_stuck) {
                return self.keep_ticking(position);
            }
            member.end = End::Closed;
            // Its output is dropped then, which lets its lane be read again.
            self.changed.extend(member.lane.map(|_| position));
            self.actions
                .extend(member.has_client().then_some(Action::Close(Peer::Client(position))));
        }
        if member.lane.is_none() {
            self.remove(position, cx);
        }
    }

    fn remove(&mut self, position: usize, cx: &mut Context) {
        let member = &mut self.members[position];
        let (has_client, origin, session) =
            (member.has_client(), member.origin, &mut member.session);
        let (id, result) = (session.client().id, session.take_result());
        self.actions
            .extend(session.was_cut_off().then_some(Action::Notice(Notice::ConnectionBroke)));
        session.handle_close(has_client, cx);
        if has_client {
            self.by_client.remove(&id);
            let reason = session.ending().unwrap_or_default();
            self.actions.push_back(Action::Ended(Box::new(session.client().clone()), reason));
        }
        self.buffered -= self.members.remove(position).buffered;
        self.jobs.extend(cx.worker.jobs.drain(..));
        match (origin, result) {
            (Origin::Lookup, Some(result)) => self.handle_task_result(id, result, cx),
            (Origin::Jobs, _) => self.jobs.handle_session_ended(),
            _ => {}
        }
    }
}
