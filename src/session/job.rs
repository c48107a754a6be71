//! Work that a session hands to its surroundings.

use std::{rc::Rc, sync::Arc, time::Instant};

use super::{
    Context, KeyCopy, Session,
    in_flight::{Handling, Internal, Pending},
    lookup::Lookup,
    notes::Notes,
    ttl::PendingTtl,
};
use crate::guard::{Client, DeferredCheck, Script};

/// The session takes no request until it has the [`TaskResult`].
pub enum Task {
    /// Run this session until it ends, and take its result.
    LookUp(Box<Session>),
    /// Analyse this Lua, off the worker.
    AnalyseScript(Box<[u8]>),
    /// Analyse these libraries, and record that the server holds their functions.
    AnalyseLibraries(Vec<Box<[u8]>>),
    /// Write these to the undo store.
    Save(Box<Client>, Vec<KeyCopy>),
}

pub enum TaskResult {
    LookedUp(Rc<Lookup>),
    Analysed(Option<Arc<Script>>),
    Saved(Result<(), String>),
}

/// An internal command for later. It is sent with its client's rights, by that client's session if
/// possible, and otherwise by [one on its behalf](Session::on_behalf_of).
pub struct Job {
    pub due: Instant,
    pub(super) work: Work,
}

pub(super) enum Work {
    Check(Box<DeferredCheck>),
    Ttl(PendingTtl),
}

impl Job {
    pub fn check(check: DeferredCheck) -> Self {
        Self { due: check.due, work: Work::Check(Box::new(check)) }
    }

    pub fn client(&self) -> &Client {
        match &self.work {
            Work::Check(check) => &check.pending.client,
            Work::Ttl(ttl) => &ttl.client,
        }
    }

    /// The database that a session on the client's behalf should select.
    pub fn db(&self) -> Option<u32> {
        // A TTL names its own database, and can be attached from any.
        self.client().db.or(self.is_required().then_some(0))
    }

    /// Whether a key would be left without its TTL if the job were dropped.
    pub fn is_required(&self) -> bool {
        matches!(self.work, Work::Ttl(_))
    }

    /// Checks are bounded by their number instead.
    pub(super) fn bytes(&self) -> usize {
        match &self.work {
            Work::Check(_) => 0,
            Work::Ttl(ttl) => size_of::<Self>() + ttl.key.len(),
        }
    }

    /// For a job that no session can send.
    pub fn abandon(self, cause: &str, cx: &mut Context) {
        cx.worker.job_bytes -= self.bytes();
        match self.work {
            Work::Check(check) => check.conclude(None, cx.observer),
            Work::Ttl(ttl) => ttl.report_failure(cause, cx),
        }
    }
}

impl Session {
    /// Whether the job's command can go out now, ahead of the client's next request.
    pub fn can_run(&self, job: &Job) -> bool {
        let (client, wanted) = (self.client(), job.client());
        let is_internal = |pending: &Pending| matches!(pending.handling, Handling::Internal(_));
        let is_quick = |pending: &Pending| {
            is_internal(pending) || (pending.spec.role.is_self_contained() && !pending.may_block)
        };
        let is_behind_job = self.in_flight.iter().next_back().is_some_and(is_internal);
        (&client.user, &client.credentials, client.db)
            == (&wanted.user, &wanted.credentials, wanted.db)
            && self.life.is_open()
            && self.pause.is_none()
            && self.output.is_empty()
            && self.can_send_internal()
            && !self.transaction.is_open()
            && (is_behind_job
                || (self.in_flight.len() <= 256 && self.in_flight.iter().all(is_quick)))
    }

    pub fn run(&mut self, job: Job, cx: &mut Context) {
        cx.worker.job_bytes -= job.bytes();
        match job.work {
            Work::Check(mut check) => {
                let words = std::mem::take(&mut check.command);
                let mut pending = Pending::internal(Internal::Check, cx.now);
                pending.notes = Some(Box::new(Notes { check: Some(check), ..Notes::default() }));
                self.send_internal(pending, &words);
            }
            Work::Ttl(ttl) => self.send_delayed_ttl(ttl, cx),
        }
    }
}
