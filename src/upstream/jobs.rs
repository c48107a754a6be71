//! Internal commands that are due later: delayed TTLs, and the checks that confirm findings.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Router, member::Origin};
use crate::{
    guard::DeferredCheck,
    session::{Context, Job, Session},
};

/// Past this many, further checks get no answer.
const MAX_CHECKS: usize = 1024;

/// The most sessions that run jobs for clients that have left or are busy.
const MAX_SESSIONS: usize = 16;

/// So that a burst of jobs does not hold up the worker's clients.
const MAX_PER_TICK: usize = 4096;

/// A job waits this long for its client's own connection, whose password may be out of date.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Jobs {
    /// By when they are due, and then in the order in which they came.
    queue: BTreeMap<(Instant, u64), Job>,
    added: u64,
    checks: usize,
    sessions: usize,
    /// No TTL is due later than this.
    deadline: Option<Instant>,
}

impl Jobs {
    pub fn has_any(&self, with_checks: bool) -> bool {
        self.queue.len() > if with_checks { 0 } else { self.checks }
    }

    pub fn has_any_soon(&self, now: Instant) -> bool {
        self.queue.first_key_value().is_some_and(|((due, _), _)| *due <= now + PATIENCE)
    }

    pub fn extend(&mut self, jobs: impl IntoIterator<Item = Job>) {
        for mut job in jobs {
            if let Some(deadline) = self.deadline.filter(|_| job.is_required()) {
                job.due = job.due.min(deadline);
            }
            self.added += 1;
            self.checks += usize::from(!job.is_required());
            self.queue.insert((job.due, self.added), job);
        }
    }

    pub fn set_deadline(&mut self, deadline: Instant) {
        if self.deadline.replace(deadline).is_none() {
            let queued: Vec<_> = std::iter::from_fn(|| self.pop_if(|_| true)).collect();
            self.extend(queued);
        }
    }

    pub fn handle_session_ended(&mut self) {
        self.sessions -= 1;
    }

    fn pop_if(&mut self, is_due: impl Fn(Instant) -> bool) -> Option<Job> {
        let job = self.queue.first_entry().filter(|first| is_due(first.key().0))?.remove();
        self.checks -= usize::from(!job.is_required());
        Some(job)
    }
}

impl Router {
    pub fn schedule(&mut self, check: DeferredCheck, cx: &mut Context) {
        match self.jobs.checks < MAX_CHECKS {
            true => self.jobs.extend([Job::check(check)]),
            false => check.conclude(None, cx.observer),
        }
    }

    /// Takes the TTLs that are still to be attached, and drops the checks.
    pub fn take_jobs(&mut self) -> Vec<Job> {
        std::iter::from_fn(|| self.jobs.pop_if(|_| true)).filter(Job::is_required).collect()
    }

    pub fn add_jobs(&mut self, jobs: Vec<Job>) {
        self.jobs.extend(jobs);
    }

    pub(super) fn run_jobs(&mut self, cx: &mut Context) {
        let (mut runners, mut opened, mut postponed) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..MAX_PER_TICK {
            let Some(job) = self.jobs.pop_if(|due| due <= cx.now) else { break };
            let own = self.by_client.get(&job.client().id).copied();
            let mut candidates = own.into_iter().chain(opened.iter().copied());
            let runner =
                match candidates.find(|&position| self.members[position].session.can_run(&job)) {
                    Some(runner) => runner,
                    None if self.jobs.sessions >= MAX_SESSIONS
                        || (own.is_some() && cx.now < job.due + PATIENCE) =>
                    {
                        postponed.push(job);
                        continue;
                    }
                    None => match Session::on_behalf_of(job.client(), job.db()) {
                        Some(session) => {
                            self.jobs.sessions += 1;
                            opened.push(self.add_member(session, Origin::Jobs, cx.now));
                            opened[opened.len() - 1]
                        }
                        None => {
                            job.abandon("the client's login is not known", cx);
                            continue;
                        }
                    },
                };
            self.members[runner].session.run(job, cx);
            runners.push(runner);
        }
        self.jobs.extend(postponed);
        opened
            .into_iter()
            .for_each(|position| self.members[position].session.handle_client_eof(cx.now));
        runners.sort_unstable();
        runners.dedup();
        self.changed.extend(runners);
    }
}
