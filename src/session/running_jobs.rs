//! Sends a job that is due, or gives it up.

use super::{
    Context, Session,
    in_flight::{Handling, Internal, Pending},
    job::{Job, Work},
    notes::Notes,
};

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

impl Job {
    /// For a job that no session can send.
    pub fn abandon(self, cause: &str, cx: &mut Context) {
        cx.worker.job_bytes -= self.bytes();
        match self.work {
            Work::Check(check) => check.conclude(None, cx.observer),
            Work::Ttl(ttl) => ttl.report_failure(cause, cx),
        }
    }
}
