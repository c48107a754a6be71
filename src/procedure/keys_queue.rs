//! The order in which KEYS walks run, and which requests share one.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::guard::Credentials;

/// The walks of an endpoint that have not ended, in the order in which they were first asked for.
#[derive(Default)]
pub struct WalkQueue(Mutex<Vec<Arc<Walk>>>);

/// Requests that are equal get equal answers.
#[derive(PartialEq)]
pub struct WalkRequest {
    pub node: u64,
    /// The user, its password, and whether RESET has dropped a certificate's login.
    pub login: (Option<Arc<str>>, Option<Arc<Credentials>>, bool),
    pub db: Option<u32>,
    pub pattern: Box<[u8]>,
}

struct Walk {
    request: WalkRequest,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: usize,
    /// A walk that began before a request may not answer it, so no more may join.
    has_begun: bool,
    has_leader: bool,
    answer: Option<(Bytes, u64)>,
}

/// A request's place in a walk, until it is dropped. If the leader's is, another begins again.
pub struct Place {
    queue: Arc<WalkQueue>,
    walk: Arc<Walk>,
    leads: bool,
}

pub enum Turn {
    Wait,
    /// This request is to send the SCAN steps.
    Lead,
    /// The reply, and the number of keys in it.
    Answered(Bytes, u64),
}

impl WalkQueue {
    pub fn join(self: &Arc<Self>, request: WalkRequest) -> Place {
        let mut walks = self.0.lock();
        // A request whose login or database is unknown equals no other.
        let is_known = request.login.0.is_some() && request.db.is_some();
        let is_open = |walk: &&Arc<Walk>| walk.request == request && !walk.state.lock().has_begun;
        let walk = walks.iter().find(is_open).filter(|_| is_known).cloned().unwrap_or_else(|| {
            walks.push_mut(Arc::new(Walk { request, state: Mutex::default() })).clone()
        });
        walk.state.lock().members += 1;
        Place { queue: self.clone(), walk, leads: false }
    }
}

impl Place {
    /// A walk waits while `at_once` others run on its node, or one for an equal request does.
    pub fn poll(&mut self, at_once: usize) -> Turn {
        let walks = self.queue.0.lock();
        let earlier = walks.iter().take_while(|walk| !Arc::ptr_eq(walk, &self.walk));
        let earlier = earlier.filter(|walk| walk.request.node == self.walk.request.node);
        let must_wait = earlier.clone().count() >= at_once.max(1)
            || earlier.clone().any(|walk| walk.request == self.walk.request);
        let mut state = self.walk.state.lock();
        if let Some((reply, count)) = state.answer.clone() {
            return Turn::Answered(reply, count);
        } else if must_wait || state.has_leader {
            return Turn::Wait;
        }
        (state.has_begun, state.has_leader, self.leads) = (true, true, true);
        Turn::Lead
    }

    /// This walk's part of the time that all running walks together may hold the server in one step.
    /// The oldest gets most of it, so that walks end in the order in which they came.
    pub fn share(&self) -> f32 {
        let walks = self.queue.0.lock();
        let mut running = walks.iter().filter(|walk| walk.state.lock().has_leader);
        let is_oldest = running.next().is_some_and(|walk| Arc::ptr_eq(walk, &self.walk));
        match (is_oldest, running.count()) {
            (_, 0) => 1.0,
            (true, _) => 0.75,
            (false, others) => 0.25 / others as f32,
        }
    }

    pub fn answer(&self, reply: Bytes, count: u64) {
        let mut walks = self.queue.0.lock();
        walks.retain(|walk| !Arc::ptr_eq(walk, &self.walk));
        self.walk.state.lock().answer = Some((reply, count));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (mut walks, mut state) = (self.queue.0.lock(), self.walk.state.lock());
        state.members -= 1;
        state.has_leader &= !self.leads;
        if state.members == 0 {
            walks.retain(|walk| !Arc::ptr_eq(walk, &self.walk));
        }
    }
}
