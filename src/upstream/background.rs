//! Finds a session for each scheduled procedure: its client's own, or else one in the background with
//! the same login. That inherits a departed client's connection, which stays logged in when a password
//! changes.

use foldhash::HashMap;

use super::{
    Action, ClientId, ConnectionId, Router,
    connection::Holder,
    slot::{Kind, Own},
};
use crate::{
    guard::{Client, DeferredCheck},
    procedure::Scheduled,
    session::{Backlog, Context, Event, Phase, Profile, Session},
};

#[derive(Default)]
pub struct Background {
    sessions: HashMap<Profile, ClientId>,
    /// The required procedures of a router that has been closed.
    orphans: Vec<Scheduled>,
}

impl Background {
    pub fn has_orphans(&self) -> bool {
        !self.orphans.is_empty()
    }

    pub fn forget(&mut self, profile: &Profile, id: ClientId) {
        if self.sessions.get(profile) == Some(&id) {
            self.sessions.remove(profile);
        }
    }
}

impl Router {
    pub fn schedule(&mut self, check: DeferredCheck, cx: &mut Context) {
        match cx.worker.has_room_to_sleep(false) {
            true => self.add_procedures(vec![Scheduled::check(check)], cx),
            false => check.conclude(None, cx.observer),
        }
    }

    /// Takes what [`close_all`](Self::close_all) has left undone, for another router or to be abandoned.
    pub fn take_procedures(&mut self) -> Vec<Scheduled> {
        std::mem::take(&mut self.background.orphans)
    }

    pub fn add_procedures(&mut self, procedures: Vec<Scheduled>, cx: &mut Context) {
        cx.worker.scheduled.extend(procedures);
        self.place_procedures(None, cx);
    }

    /// Takes what the session that was called last has left in the worker's state.
    #[inline]
    pub(super) fn collect_work(&mut self, id: ClientId, cx: &mut Context) {
        let worker = &*cx.worker;
        if worker.met_replica
            || !(worker.tasks.is_empty()
                && worker.scheduled.is_empty()
                && worker.results.is_empty())
        {
            let number = self.clients[id].session.state().client.id;
            self.actions.extend(cx.worker.tasks.drain(..).map(|task| Action::Run(number, task)));
            self.place_procedures(Some(id), cx);
        }
    }

    /// `current` is a session that is about to be looked at anyway.
    pub(super) fn place_procedures(&mut self, current: Option<ClientId>, cx: &mut Context) {
        if std::mem::take(&mut cx.worker.met_replica) {
            self.pool.stop_reusing_present_connections(cx.now);
            self.lanes.ids().into_iter().for_each(|lane| self.lanes.retire(lane, cx.now));
        }
        for scheduled in std::mem::take(&mut cx.worker.scheduled) {
            let own =
                self.clients.find(scheduled.client.id).filter(|_| scheduled.prefers_own_connection);
            let id = match own.filter(|&own| self.is_running(own, cx)) {
                _ if self.connections.is_stopped() && scheduled.is_required => {
                    self.background.orphans.push(scheduled);
                    continue;
                }
                Some(own) => own,
                None if self.connections.is_stopped() || scheduled.client.user.is_none() => {
                    scheduled.abandon("the client's login is not known", cx);
                    continue;
                }
                None => self.background_session(&scheduled.client, cx),
            };
            if Some(id) != current || scheduled.due <= cx.now {
                self.clients.mark_changed(id);
            }
            self.clients[id].session.handle_event(Event::Scheduled(scheduled), cx);
        }
        for (client, result) in std::mem::take(&mut cx.worker.results) {
            self.handle_task_result(client, result, cx);
        }
    }

    /// Takes the connection of a session that has just been closed, on which nothing is in flight.
    pub(super) fn release_connection(
        &mut self,
        own: ConnectionId,
        client: &Client,
        cx: &mut Context,
    ) {
        // A client that the server never let in has the same login as one from before it had a password.
        let is_logged_in = self.connections[own].profile.is_logged_in;
        let knows_user_and_db = client.user.is_some() && client.db.is_some();
        let is_usable = is_logged_in && knows_user_and_db && self.connections[own].is_ready();
        let needs_it = |heir: &ClientId| {
            let (slot, status) = (&self.clients[*heir], self.clients[*heir].session.status(cx.now));
            (status.phase, status.backlog) == (Phase::Running, Backlog::Required)
                && slot.connection().is_none_or(|present| !self.connections[present].is_ready())
        };
        let heir = self.background.sessions.get(&Profile::of(client)).copied();
        let Some(heir) = heir.filter(|heir| is_usable && needs_it(heir)) else {
            return self.pool.give_back(own, &mut self.connections, cx);
        };
        // A login that is still under way may fail.
        self.clients[heir].connection().inspect(|&present| self.connections.close(present));
        (self.clients[heir].own, self.clients[heir].unsent) = (Own::Held(own), 0);
        self.connections[own].holder = Holder::Client(heir);
        self.clients.mark_changed(heir);
    }

    /// A background session keeps its connection only for TTLs, and ends when it has nothing to do.
    pub(super) fn sweep_background(&mut self, id: ClientId, cx: &mut Context) {
        let slot = &mut self.clients[id];
        let status = slot.session.status(cx.now);
        if let Some(own) =
            slot.connection().filter(|_| status.is_idle && status.backlog == Backlog::Checks)
        {
            slot.own = Own::None;
            self.pool.give_back(own, &mut self.connections, cx);
        }
        self.tell(id, Event::Sweep, cx);
    }

    fn background_session(&mut self, client: &Client, cx: &Context) -> ClientId {
        let profile = Profile::of(client);
        let known = self.background.sessions.get(&profile).copied();
        known.filter(|&id| self.is_running(id, cx)).unwrap_or_else(|| {
            let id = self.clients.insert(Session::background(client), Kind::Background, cx.now);
            self.background.sessions.insert(profile, id);
            id
        })
    }

    fn is_running(&self, id: ClientId, cx: &Context) -> bool {
        self.clients[id].session.status(cx.now).phase == Phase::Running
    }
}
