//! Finds out what a command's plan depends on, and has the guard make it.
//!
//! Any step may pause the session, and the command is then taken again from the start. The runner keeps
//! what the procedures found, and the session what was decided, so nothing is asked or judged twice.

use std::sync::Arc;

use bytes::BytesMut;

use super::{
    Addresses, Context, Pause,
    decision::{Decision, encode_with},
    held,
    pipeline::Pipeline,
    refusal::{self, own_refusal},
    runner::Runner,
    wait::UNKNOWN_DURABILITY,
};
use crate::{
    command::{Command, Role, ScriptRole},
    guard::{
        Action, Client, Rewrite, RuleInput, Script, ScriptName, ScriptSource, Sha, WalkLimits,
        fingerprint_of, rules,
    },
    procedure::{
        ABSENT_SHA, Code, DbSize, DescribeCommand, FindCode, FindMarked, Framing, KeysOutcome,
        KeysWalk, LoadMarker, LoginCheck, Procedure, WaitForEarlierWrites,
    },
    resp::encoded,
};

/// Hashing a longer script would hold up the worker's other clients.
const LONGEST_HASHED_HERE: usize = 128 * 1024;

const MARKER_FLUSHED: &str = "ERR respguard[unchecked-script]: other proxies could not check a script \
    that follows SCRIPT FLUSH in one transaction. Send it after EXEC.";

/// Lives for one attempt at one command.
pub struct Judge<'a> {
    pub pipeline: &'a mut Pipeline,
    pub runner: &'a mut Runner,
    pub addresses: Option<&'a dyn Addresses>,
}

impl Judge<'_> {
    /// `decided` keeps the guard's verdict while carrying it out has to wait.
    #[inline]
    pub fn decide(
        &mut self,
        command: &mut Command,
        decided: &mut Option<Box<Decision>>,
        cx: &mut Context,
    ) -> Result<Box<Decision>, Pause> {
        if command.spec.is_outside_table() {
            self.describe(command, cx)?;
        }
        if must_go_alone(command) || self.ttls_come_first(command) {
            self.wait_until_settled()?;
        }
        let mut decision = match decided.take() {
            Some(decision) => decision,
            None => self.judge(command, cx)?,
        };
        if let Err(pause) = self.complete(command, &mut decision, cx) {
            *decided = Some(decision);
            return Err(pause);
        }
        self.runner.forget_results();
        Ok(decision)
    }

    /// Whether the server lets this client run commands.
    pub fn confirm_login(&mut self, cx: &mut Context) -> Result<bool, Pause> {
        self.wait_until_settled()?;
        if !self.pipeline.state.is_logged_in && self.pipeline.state.framing == Framing::AwaitsLogin
        {
            return Ok(false);
        } else if !self.pipeline.state.is_logged_in
            && self.pipeline.can_send_internal()
            && let Some(is_let_in) = self.require(cx, |_, _| LoginCheck::default())?.is_let_in
        {
            self.pipeline.state.is_logged_in = is_let_in;
            return Ok(is_let_in);
        }
        Ok(self.pipeline.state.is_logged_in || !self.pipeline.state.has_used_password)
    }

    #[inline]
    pub fn wait_until_settled(&self) -> Result<(), Pause> {
        match self.pipeline.is_settled() && !self.runner.is_preparing() {
            true => Ok(()),
            false => Err(Pause::Unsettled),
        }
    }

    /// Returns the finished procedure of this kind, or else starts the one that `make` returns.
    pub fn require<P: Procedure>(
        &mut self,
        cx: &mut Context,
        make: impl FnOnce(&Client, &Context) -> P,
    ) -> Result<&P, Pause> {
        if self.runner.result::<P>().is_none() {
            self.wait_until_settled()?;
            self.runner.prepare(make(self.pipeline.client(), cx), cx.now);
        }
        self.runner.result().ok_or(Pause::Unsettled)
    }

    /// Gives a command that the table lacks the name, keys and access that the server reports.
    fn describe(&mut self, command: &mut Command, cx: &mut Context) -> Result<(), Pause> {
        if let Some(describe) = DescribeCommand::if_needed(command, self.pipeline.client(), cx) {
            self.require(cx, |_, _| describe)?;
        }
        if let Some(described) = cx.shared.commands.get(*command) {
            // It may keep state on its connection, or set some that cannot be replayed by its usual name.
            (*command, self.pipeline.state.is_pinned) = (described, true);
        }
        Ok(())
    }

    #[inline]
    fn judge(&mut self, command: &Command, cx: &mut Context) -> Result<Box<Decision>, Pause> {
        let ends_counting = matches!(command.spec.role, Role::Unanswered | Role::Replication);
        let is_let_in = self.pipeline.state.is_logged_in
            || ((ends_counting
                || cx.policy.needs_login(command)
                || held::needs_login(command, cx))
                && self.confirm_login(cx)?);
        self.pipeline.state.client.may_lack_login = !is_let_in && self.pipeline.counts_replies();
        let mut decision = Box::<Decision>::default();
        let is_absent = matches!(command.spec.role, Role::Script(_))
            && (cx.policy.concerns(self.pipeline.client(), command)
                || held::needs_code(command, cx))
            && self.find_code(command, &mut decision, cx)?;
        let db_size = if command.spec.lists_keys() { self.db_size_for_keys(cx)? } else { None };
        let (client, Decision { plan, script, .. }) = (self.pipeline.client(), &mut *decision);
        if plan.refusal.is_none() {
            plan.refusal = own_refusal(command, client, cx);
        }
        let (script, now) = (script.as_deref(), cx.now);
        let input = RuleInput { command: *command, client, now, script, db_size };
        cx.policy.add_to_plan(&input, plan, cx.observer);
        if is_absent {
            encode_with(command, 1, ABSENT_SHA, plan.replacement.insert(BytesMut::new()));
        }
        Ok(decision)
    }

    /// Returns whether the command calls a script that the server lacks.
    fn find_code(
        &mut self,
        command: &Command,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<bool, Pause> {
        let Some(source) = ScriptSource::of(command) else { return Ok(false) };
        let name = match source {
            ScriptSource::Text(text) if text.len() > LONGEST_HASHED_HERE => None,
            _ => Some(source.name()),
        };
        let known = name.as_ref().and_then(|name| cx.shared.scripts.get(name, cx.now));
        let is_text = matches!(source, ScriptSource::Text(_));
        let code = match known {
            Some((script, false)) if !(is_text && script.is_unseen()) => Some(Code::Found(script)),
            stale => {
                let stale = stale.map(|(script, _)| script);
                let find = |client: &_, cx: &Context| {
                    FindCode::new(source, command.name(), stale, client, cx)
                };
                self.require(cx, find)?.code.clone()
            }
        };
        let is_enforced = cx.policy.may_block(self.pipeline.client());
        let is_absent = matches!(code, Some(Code::Absent)) && is_enforced;
        decision.script = match code {
            Some(Code::Unknown(error, _)) if is_enforced => {
                decision.plan.refusal = Some(error);
                None
            }
            Some(Code::Found(script) | Code::Unknown(_, script)) => Some(script),
            Some(Code::Absent) | None => name.map(|name| Arc::new(Script::unseen(&name))),
        };
        Ok(is_absent)
    }

    /// The number of keys in the database, if the verdict on KEYS depends on it.
    fn db_size_for_keys(&mut self, cx: &mut Context) -> Result<Option<u64>, Pause> {
        let client = self.pipeline.client();
        let rule = cx.policy.enforces_on(rules::KEYS, client);
        let is_needed = client.in_transaction
            && self.pipeline.counts_replies()
            && rule.is_some_and(|rule| rule.action == Action::Rewrite);
        Ok(if is_needed { self.require(cx, |_, _| DbSize::default())?.keys } else { None })
    }

    /// Finds out what carrying out the plan depends on.
    #[inline]
    fn complete(
        &mut self,
        command: &Command,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        if let Some(until) = decision.plan.delay_until.take() {
            // WAIT needs the connection that carried the writes, so that must not be reclaimed meanwhile.
            self.pipeline.state.is_pinned |=
                command.spec.role == Role::Wait && !decision.plan.stops_command();
            return Err(Pause::Delayed { until, policy: fingerprint_of(&cx.policy.hash) });
        }
        match (command.spec.role, decision.plan.rewrite) {
            _ if decision.plan.disconnects => return self.wait_until_settled(),
            _ if decision.plan.refusal.is_some() => return Ok(()),
            (_, Some(Rewrite::Walk(limits))) => self.walk(command, limits, decision, cx)?,
            (Role::Wait, _) => self.wait_for_earlier_writes(command, decision, cx)?,
            (Role::Exec, _) if command.arg_count() == 1 => self.abort_after_refusal(decision)?,
            (Role::Topology, _) => self.answer_topology(command, decision)?,
            (Role::Script(ScriptRole::Eval | ScriptRole::Load), _) => {
                let marker = decision.script.as_ref().and_then(|it| LoadMarker::if_needed(it, cx));
                if let Some(marker) = marker {
                    let marker = self.require(cx, |client, cx| marker.for_client(client, cx))?;
                    decision.plan.refusal = marker.error.clone();
                    let is_enforced = cx.policy.may_block(self.pipeline.client());
                    if is_enforced && self.pipeline.transaction.flushes_scripts() {
                        decision.plan.refusal = Some(MARKER_FLUSHED.into());
                    }
                }
            }
            (Role::Script(ScriptRole::Exists), _) => self.hide_marked(command, decision, cx)?,
            _ => {}
        }
        if decision.plan.refusal.is_some() {
            Ok(())
        } else {
            self.prepare_ttl(command, decision, cx)
        }
    }

    fn walk(
        &mut self,
        command: &Command,
        limits: WalkLimits,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        if !self.pipeline.state.is_subscriber() {
            let pattern = command.arg(1).unwrap_or_default();
            let walk =
                self.require(cx, |client, cx| KeysWalk::new(pattern, limits, client, cx.now));
            match walk?.outcome.clone() {
                KeysOutcome::Forward => {}
                KeysOutcome::Refuse(error) => decision.plan.refusal = Some(error),
                KeysOutcome::Answer(reply, count) => decision.answer = Some((reply, count)),
            }
        }
        decision.plan.rewrite = None;
        Ok(())
    }

    fn wait_for_earlier_writes(
        &mut self,
        command: &Command,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        let may_block = !self.pipeline.client().in_transaction;
        let Some(wait) = WaitForEarlierWrites::new(command, may_block, cx.now) else {
            return Ok(());
        };
        // Its next WAIT is exact without any of this only if all its writes take one connection.
        self.pipeline.state.is_pinned = true;
        if self.pipeline.durability.is_elsewhere || self.pipeline.durability.is_lost {
            self.wait_until_settled()?;
        }
        let durability = &self.pipeline.durability;
        if durability.is_lost || (durability.is_elsewhere && !self.pipeline.counts_replies()) {
            decision.plan.refusal = Some(UNKNOWN_DURABILITY.into());
        } else if durability.is_elsewhere {
            let (now, at) = (cx.now, command.arg_count() - 1);
            let wait = self.require(cx, |_, _| wait)?;
            decision.plan.rewrite =
                wait.time_left(now).map(|number| Rewrite::SetNumber { at, number });
            decision.durable = wait.durable.clone();
        }
        Ok(())
    }

    /// Some servers would run the rest of a transaction in which a marker has failed.
    fn abort_after_refusal(&mut self, decision: &mut Decision) -> Result<(), Pause> {
        if self.pipeline.has_refusals || self.pipeline.copies.is_some() {
            self.wait_until_settled()?;
        }
        if self.pipeline.transaction.has_refusal() {
            self.wait_until_settled()?;
            decision.plan.refusal = Some(refusal::ABORTED.into());
        }
        Ok(())
    }

    fn answer_topology(&mut self, command: &Command, decision: &mut Decision) -> Result<(), Pause> {
        self.wait_until_settled()?;
        let addresses = self.addresses.filter(|_| self.pipeline.can_send_internal());
        let answer = addresses.and_then(|it| it.answer(command, self.pipeline.state.resp3));
        decision.answer = answer.map(|answer| (answer.into(), 0));
        Ok(())
    }

    /// Has SCRIPT EXISTS deny the scripts for which EVALSHA would answer NOSCRIPT.
    fn hide_marked(
        &mut self,
        command: &Command,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        let sha_of = |arg: &[u8]| -> Option<Sha> { hex::FromHex::from_hex(arg).ok() };
        let is_unseen = |&sha: &Sha| {
            let known = cx.shared.scripts.get(&ScriptName::Sha(sha), cx.now);
            known.is_none_or(|(_, is_stale)| is_stale)
        };
        let unseen: Vec<_> = command.args().skip(2).filter_map(sha_of).filter(is_unseen).collect();
        let is_judged = cx.policy.concerns(self.pipeline.client(), command);
        if is_judged && cx.policy.may_block(self.pipeline.client()) && !unseen.is_empty() {
            let FindMarked(marked) = self.require(cx, |_, _| FindMarked(unseen))?;
            let is_marked = |arg| sha_of(arg).is_some_and(|sha| marked.contains(&sha));
            let args = command.args().map(|arg| if is_marked(arg) { ABSENT_SHA } else { arg });
            decision.plan.replacement = Some(encoded(&args.collect::<Vec<_>>()));
        }
        Ok(())
    }
}

/// Whether the command may go out only when nothing is in flight.
#[inline]
fn must_go_alone(command: &Command) -> bool {
    match command.spec.role {
        // Some servers do not answer a failed login while earlier replies are unsent.
        Role::Auth | Role::Hello | Role::Reset => true,
        Role::Unanswered | Role::Replication => true,
        // The verdict on KEYS depends on whether an earlier MULTI succeeded.
        _ => command.spec.lists_keys(),
    }
}
