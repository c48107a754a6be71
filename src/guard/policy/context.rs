//! What a rule sees of a command, and how it acts on it.

use std::{
    cell::OnceCell,
    fmt,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::guard::{
    Action, ActiveRule, Call, DeferredCheck, Example, Exception, Fault, FindingSink, Injection,
    Occurrence, PendingFinding, Plan, Rewrite, RuleInput, TtlPolicies, UsedException, Verdict,
    WallClock, keys::KeySample,
};

const REFUSAL_CODE: &str = "NOPERM";

/// A rule's view of a command. It dereferences to the [`RuleInput`].
pub struct RuleContext<'a, 'w> {
    pub ttls: &'a TtlPolicies,
    /// The proxy gives this client's keys their policy's TTL.
    pub attaches_ttls: bool,
    pub(in crate::guard) key_sample: &'a KeySample,
    pub(super) clock: &'a WallClock,
    pub(super) is_enforced: bool,
    pub(super) input: &'a RuleInput<'a>,
    pub(super) rule: &'a ActiveRule,
    pub(super) plan: &'w mut Plan,
    pub(super) sink: &'w mut dyn FindingSink,
    /// The exception that covers the command, once it has been looked for.
    pub(super) exception: OnceCell<Option<&'a Exception>>,
}

impl<'a> RuleContext<'a, '_> {
    pub fn unix_millis(&self) -> i64 {
        self.clock.unix_millis(self.now)
    }

    /// The action that the configuration gives this rule.
    pub fn action(&self) -> Action {
        self.rule.action
    }

    /// False where the proxy only observes this client under this rule.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    /// Reports a finding, and refuses the command if the rule blocks. `detail` holds no values.
    pub fn flag(&mut self, key: Option<&[u8]>, detail: impl fmt::Display) {
        self.flag_as(self.action(), key, detail);
    }

    pub fn flag_as(&mut self, action: Action, key: Option<&[u8]>, detail: impl fmt::Display) {
        if !self.is_waived(action, None) {
            self.report(action, key, &detail, REFUSAL_CODE);
        }
    }

    /// Like [`flag`](Self::flag), with a refusal that starts with `code`.
    pub fn flag_with_code(&mut self, code: &str, key: Option<&[u8]>, detail: impl fmt::Display) {
        if !self.is_waived(self.action(), None) {
            self.report(self.action(), key, &detail, code);
        }
    }

    /// Like [`flag`](Self::flag), but an exception may also name the command that a script calls.
    pub fn flag_call(&mut self, call: &Call, key: Option<&[u8]>, detail: impl fmt::Display) {
        if !self.is_waived(self.action(), Some(call)) {
            self.report(self.action(), key, &detail, REFUSAL_CODE);
        }
    }

    /// Changes the command, unless an exception or observe mode says not to.
    pub fn rewrite(&mut self, rewrite: Rewrite) {
        if !self.is_enforced() || self.plan.replacement.is_some() {
            return;
        }
        // This also puts an exception that keeps the rewrite into the plan, so that the findings
        // that follow from the rewrite stay silent.
        if !(self.is_waived(Action::Rewrite, None) && self.is_excepted(None)) {
            self.rule_on(Action::Rewrite);
            self.plan.rewrite = Some(rewrite);
        }
    }

    /// Holds the command back, unless the client is only observed.
    pub fn delay_until(&mut self, time: Instant) {
        if self.is_enforced() {
            self.plan.delay_until = self.plan.delay_until.max(Some(time));
        }
    }

    /// Reports a finding. If the rule blocks, the client gets exactly `error` and is closed.
    pub fn turn_away(&mut self, error: &str, detail: impl fmt::Display) {
        self.flag(None, detail);
        if let Some(refusal) = &mut self.plan.refusal {
            (*refusal, self.plan.disconnects) = (error.into(), true);
        }
    }

    /// Counts and records a drill's fault, and returns the plan to put it in.
    pub(in crate::guard) fn inject(&mut self, fault: Fault) -> &mut Plan {
        let RuleInput { command, client, .. } = *self.input;
        self.rule.injected.fetch_add(1, Relaxed);
        self.sink.drill(&Injection { rule: &self.rule.info.id, fault, client, command });
        self.plan
    }

    /// Asks for [`Check::reply`](crate::guard::Check::reply) to be called when the command is answered.
    pub fn watch_reply(&mut self) {
        self.plan.watch_reply = true;
    }

    /// Sends the command `words` to the server after `delay`. If `interpret` then returns a detail, that is a
    /// finding. Each check costs the server a command, so use it seldom.
    pub fn confirm_later(
        &mut self,
        key: Option<&[u8]>,
        delay: Duration,
        words: &[&[u8]],
        interpret: impl FnOnce(Option<&OwnedFrame>, &mut PendingFinding) -> Option<String>
        + Send
        + 'static,
    ) {
        if self.exception(None).is_some() {
            return;
        }
        let pending = self.pending_finding(key);
        let command = words.iter().map(|word| word.to_vec()).collect();
        let due = self.now + delay;
        self.sink.defer(DeferredCheck { due, command, pending, interpret: Box::new(interpret) });
    }

    /// See [`FindingSink::take_server_load`].
    pub fn take_server_load(&mut self) -> Option<crate::guard::ServerLoad> {
        self.sink.take_server_load(self.input.client, &self.input.command)
    }

    /// The finding that this command would make, for a deferred check to confirm.
    pub fn pending_finding(&self, key: Option<&[u8]>) -> PendingFinding {
        PendingFinding {
            rule: self.rule.info.clone(),
            action: Action::Warn,
            enforced: self.is_enforced(),
            command: self.command.name(),
            key: key.map(Box::from),
            client: self.client.clone(),
            script: self.script.and_then(|script| script.sha),
            example: Example(self.command).to_string(),
        }
    }

    /// Whether an `[[allow]]` entry lifts the rule for the command, or for a call in its script.
    pub fn is_excepted(&self, called: Option<&Call>) -> bool {
        self.exception(called).is_some_and(|exception| !exception.keep_rewrite)
    }

    /// Like [`is_excepted`](Self::is_excepted), for a rule that would otherwise act now. The plan
    /// then names the exception, for the audit log.
    pub fn use_exception(&mut self) -> bool {
        self.is_waived(Action::Block, None)
    }

    /// Whether an exception replaces a finding with this action. A refusal is never silent.
    fn is_waived(&mut self, action: Action, called: Option<&Call>) -> bool {
        let applies = |exception: &&Exception| !(exception.keep_rewrite && action == Action::Block);
        let Some(exception) = self.exception(called).filter(applies) else { return false };
        let (rule, reason) = (&self.rule.info.id, &*exception.reason);
        let used = || UsedException { rule: rule.clone(), reason: reason.into() };
        self.plan.exception.get_or_insert_with(used);
        true
    }

    fn exception(&self, called: Option<&Call>) -> Option<&'a Exception> {
        if self.rule.exceptions.is_empty() {
            return None;
        }
        let find = || {
            let found = self.rule.exceptions.covering(self.input, called, || self.unix_millis());
            found.inspect(|exception| _ = exception.uses.fetch_add(1, Relaxed))
        };
        match called.filter(|call| call.command().is_none()) {
            Some(_) => find(),
            None => *self.exception.get_or_init(find),
        }
    }

    fn report(
        &mut self,
        action: Action,
        key: Option<&[u8]>,
        detail: &dyn fmt::Display,
        code: &str,
    ) {
        let (rule, enforced) = (&self.rule.info, self.is_enforced());
        let RuleInput { command, client, .. } = *self.input;
        let (command, example) = (command.name(), &Example(command));
        self.sink.occurrence(&Occurrence {
            rule,
            action,
            enforced,
            command,
            key,
            client,
            script: self.input.script.and_then(|script| script.sha),
            detail,
            example,
        });
        if action == Action::Block && enforced && self.plan.refusal.is_none() {
            let refusal = format!("{code} respguard[{}]: {detail}. {}", rule.id, rule.fix);
            self.plan.refusal = Some(refusal);
        }
        self.rule_on(action);
    }

    fn rule_on(&mut self, action: Action) {
        if self.plan.verdict.as_ref().is_none_or(|verdict| verdict.action < action) {
            let enforced = self.is_enforced();
            self.plan.verdict = Some(Verdict { rule: self.rule.info.id.clone(), action, enforced });
        }
    }
}

impl<'a> std::ops::Deref for RuleContext<'a, '_> {
    type Target = RuleInput<'a>;

    fn deref(&self) -> &Self::Target {
        self.input
    }
}
