//! What follows from how a command ended: with a reply, with none that is recognised, or without running.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Context,
    in_flight::{Handling, Pending},
    output::Output,
    pipeline::Pipeline,
    reporting::Sent,
    runner::Runner,
    state::ReplyMode,
    transaction::Transaction,
};
use crate::{
    command::{Command, Role, ScriptRole},
    resp::Reply,
};

pub struct Outcomes<'a> {
    pub pipeline: &'a mut Pipeline,
    pub output: &'a mut Output,
    pub runner: &'a mut Runner,
}

impl Outcomes<'_> {
    /// Takes in the reply to a command that ran, as opposed to being queued.
    pub fn learn(&mut self, command: &Command, pending: &Pending, reply: &Reply, cx: &mut Context) {
        self.note_ttls(command, pending, Some(reply), cx);
        let (pipeline, role) = (&mut self.pipeline, command.spec.role);
        pipeline.state.learn(command, reply);
        pipeline.durability.learn(command, reply);
        if matches!(role, Role::Auth | Role::Hello)
            && let Some((user, _)) = command.hello().login
        {
            if pipeline.transaction.executing().is_some() {
                pipeline.state.forget_what_may_change(command);
            }
            cx.policy.identify(&mut pipeline.state.client);
            cx.observer.login(pipeline.client(), user, !reply.is_error());
        }
        let library = pending.decision.as_ref().and_then(|decision| decision.script.as_ref());
        match role {
            _ if reply.is_error() => pipeline.state.doubt_framing_after(command),
            Role::Multi => pipeline.transaction = Transaction::begin(),
            Role::Reset => self.output.reset_mode(),
            Role::ReplyMode if let Some(mode) = ReplyMode::asked_by(command) => {
                self.output.set_mode(mode)
            }
            Role::Identifies if command.name() == "CLIENT LIST" => {
                cx.shared.client_lists.fetch_add(1, Relaxed);
            }
            Role::Script(ScriptRole::DropLibraries) => cx.shared.scripts.forget_functions(),
            Role::Script(ScriptRole::LoadLibrary) if let Some(library) = library => {
                cx.shared.scripts.insert_functions(library, cx.now)
            }
            _ => {}
        }
    }

    /// With no `reply`, the command is taken to succeed.
    #[inline]
    pub fn note_ttls(
        &mut self,
        command: &Command,
        pending: &Pending,
        reply: Option<&Reply>,
        cx: &mut Context,
    ) {
        let state = &self.pipeline.state;
        let (Some(note), Some(db)) = (pending.ttl(), state.db) else { return };
        let ttls = self.pipeline.ttls.get_or_insert_default();
        ttls.handle_reply((command, note, pending.sent_at), reply, (&state.client, db), cx);
        if ttls.has_due() && reply.is_some() {
            self.output.hold();
        }
    }

    /// From here on replies are relayed as they come, and nothing is rewritten that needs one.
    pub fn stop_counting(&mut self, cx: &mut Context) {
        self.pipeline.state.stop_counting();
        self.abandon_commands(0, "the connection's replies are uncounted", cx);
        self.output.release();
        if let Some(mode) =
            self.output.take_mode().filter(|_| !self.pipeline.client().in_transaction)
        {
            self.pipeline.send_ignored(&[b"CLIENT", b"REPLY", mode], cx.now);
        }
    }

    /// Reports every open command with an unknown outcome. The last `unsent` of them have not run.
    pub fn abandon_commands(&mut self, unsent: usize, cause: &'static str, cx: &mut Context) {
        let mut queued = self.pipeline.transaction.take_queue();
        while let Some((pending, request)) = queued.pop().or_else(|| self.pipeline.in_flight.pop())
        {
            if self.pipeline.in_flight.len() < unsent {
                self.conclude_unrun(&pending, &request, None, cx);
            } else {
                self.conclude_unanswered(&pending, &request, cx);
            }
        }
        self.pipeline.batch.replies = 0;
        self.runner.fail_asking(cause, cx);
    }

    /// For a command that may run, and whose reply will not be recognised.
    pub fn conclude_unanswered(&mut self, pending: &Pending, request: &[u8], cx: &mut Context) {
        Sent { client: self.pipeline.client(), pending, request }.report(None, cx);
        if pending.handling != Handling::Refused {
            pending.reread(request, cx, |command, cx| {
                self.note_ttls(command, pending, None, cx);
                self.pipeline.state.forget_what_may_change(command);
            });
        }
    }

    /// Ends a transaction whose commands will not run, and reports them with this error, if any.
    pub fn abort_transaction(&mut self, error: Option<&[u8]>, cx: &mut Context) {
        self.pipeline.copies = None;
        let mut queued = self.pipeline.leave_transaction();
        while let Some((pending, request)) = queued.pop() {
            self.conclude_unrun(&pending, &request, error, cx);
        }
    }

    fn conclude_unrun(
        &self,
        pending: &Pending,
        request: &[u8],
        error: Option<&[u8]>,
        cx: &mut Context,
    ) {
        pending.give_back_ttl_claim(cx);
        Sent { client: self.pipeline.client(), pending, request }
            .report(error.map(Reply::new).as_ref(), cx);
    }
}
