//! Finds out what a command's plan depends on, and has the guard make it.

use super::{Context, NotYet, Session, notes::Notes};
use crate::{
    command::{Command, Role},
    guard::{Replies, Rewrite, RuleInput, Script},
};

impl Session {
    /// Any step may pause the session, and the command is then taken again from the start. The
    /// preparation keeps the results so far, so that nothing is asked or judged twice.
    pub(super) fn prepare(
        &mut self,
        command: &mut Command,
        cx: &mut Context,
    ) -> Result<Box<Notes>, NotYet> {
        if !self.can_join_held_deletes(command) {
            self.send_held_deletes(cx)?;
        }
        self.describe(command, cx)?;
        if self.must_go_alone(command) || self.ttls_come_first(command) {
            self.wait_until_idle()?;
        }
        let mut notes = match self.preparation.as_mut().and_then(|kept| kept.notes.take()) {
            Some(notes) => notes,
            None => self.judge(command, cx)?,
        };
        if let Err(paused) = self.complete(command, &mut notes, cx) {
            self.preparation.get_or_insert_default().notes = Some(notes);
            return Err(paused);
        }
        self.preparation = None;
        Ok(notes)
    }

    fn judge(&mut self, command: &Command, cx: &mut Context) -> Result<Box<Notes>, NotYet> {
        let ends_counting = matches!(command.spec.role, Role::Unanswered | Role::Replication);
        let is_let_in = self.state.is_logged_in
            || ((ends_counting || cx.policy.needs_login(command)) && self.confirm_login(cx)?);
        let client = &mut self.state.client;
        client.may_lack_login = !is_let_in && client.replies == Replies::Counted;
        let mut notes = cx.worker.empty_notes.take().unwrap_or_default();
        notes.silences = self.will_silence(command, cx)?;
        if matches!(command.spec.role, Role::Script(_)) && cx.policy.concerns_request(command) {
            match self.script_of(command, cx)? {
                Ok(script) => notes.script = script,
                Err(refusal) => notes.plan.refusal = Some(refusal),
            }
        }
        let db_size = self.db_size_for(command, cx)?;
        if notes.plan.refusal.is_none()
            && let Some(refusal) = self.own_refusal(command, cx)
        {
            notes.plan.refusal = Some(refusal);
        }
        let Notes { plan, script, .. } = &mut *notes;
        let input = RuleInput { db_size, ..self.rule_input(command, script.as_deref(), cx) };
        cx.policy.add_to_plan(&input, plan, cx.observer);
        Ok(notes)
    }

    #[inline]
    pub(super) fn rule_input<'a>(
        &'a self,
        command: &Command<'a>,
        script: Option<&'a Script>,
        cx: &Context,
    ) -> RuleInput<'a> {
        RuleInput { command: *command, client: self.client(), now: cx.now, script, db_size: None }
    }

    /// Finds out what carrying out the plan depends on.
    fn complete(
        &mut self,
        command: &Command,
        notes: &mut Notes,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        match notes.plan.rewrite {
            _ if notes.plan.refusal.is_some() => Ok(()),
            Some(Rewrite::Walk(limits)) => self.prepare_walk(command, limits, notes, cx),
            _ if command.spec.role == Role::Wait => self.prepare_wait(command, notes, cx),
            _ => self.prepare_ttl(command, notes, cx),
        }
    }

    /// Whether the command may go out only when nothing is in flight.
    fn must_go_alone(&self, command: &Command) -> bool {
        match command.spec.role {
            // Some servers do not answer a failed login while earlier replies are unsent.
            Role::Auth | Role::Hello | Role::Reset => true,
            Role::ReplyMode | Role::Unanswered | Role::Replication => true,
            role if self.client().replies == Replies::Off => role.changes_conversation(),
            // The verdict on KEYS depends on whether an earlier MULTI succeeded.
            _ => command.spec.lists_keys(),
        }
    }
}
