//! What a rule sees of a command, and how it acts on it.

use std::{
    fmt,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use super::{
    Action, ActiveRule, Client, DeferredCheck, Example, FindingSink, Mode, Occurrence,
    PendingFinding, Plan, Policy, Rewrite, Script, Verdict,
};
use crate::command::{Command, Spec};

/// Everything that a rule may look at.
#[derive(Debug, Clone, Copy)]
pub struct RuleInput<'a> {
    pub command: Command<'a>,
    pub client: &'a Client,
    pub now: Instant,
    /// The code that the command runs or loads.
    pub script: Option<&'a Script>,
    /// The number of keys in the database, where [`Policy::needs_db_size`] asked for it.
    pub db_size: Option<u64>,
}

/// A rule's view of a command. It dereferences to the [`RuleInput`].
pub struct RuleContext<'a, 'w> {
    pub policy: &'a Policy,
    pub(super) input: &'a RuleInput<'a>,
    pub(super) rule: &'a ActiveRule,
    pub(super) plan: &'w mut Plan,
    pub(super) sink: &'w mut dyn FindingSink,
}

impl RuleContext<'_, '_> {
    /// The action that the configuration gives this rule.
    pub fn action(&self) -> Action {
        self.rule.action
    }

    /// False where the proxy only observes this client.
    pub fn is_enforced(&self) -> bool {
        self.policy.mode_for(self.client) == Mode::Enforce
    }

    /// Reports a finding, and refuses the command if the rule blocks. `detail` holds no values.
    pub fn flag(&mut self, key: Option<&[u8]>, detail: impl fmt::Display) {
        self.flag_as(self.action(), key, detail);
    }

    pub fn flag_as(&mut self, action: Action, key: Option<&[u8]>, detail: impl fmt::Display) {
        if !self.is_excepted(None) {
            self.report(action, key, &detail);
        }
    }

    /// Like [`flag`](Self::flag), for a command that a script calls.
    pub fn flag_call(&mut self, called: &Spec, detail: impl fmt::Display) {
        if !self.is_excepted(Some(called)) {
            self.report(self.action(), None, &detail);
        }
    }

    /// Changes the command, unless an exception or observe mode says not to.
    pub fn rewrite(&mut self, rewrite: Rewrite) {
        if self.is_enforced() && !self.is_excepted(None) {
            self.rule_on(Action::Rewrite);
            self.plan.rewrite = Some(rewrite);
        }
    }

    /// Asks for [`Check::reply`](super::Check::reply) to be called when the command is answered.
    pub fn watch_reply(&mut self) {
        self.plan.watch_reply = true;
    }

    /// Puts `question` to the server after `delay`. If `interpret` then returns a detail, that is a
    /// finding. Each probe costs a connection, so ask seldom.
    pub fn confirm_later(
        &mut self,
        key: Option<&[u8]>,
        delay: Duration,
        question: &[&[u8]],
        interpret: impl FnOnce(Option<&OwnedFrame>, &mut PendingFinding) -> Option<String>
        + Send
        + 'static,
    ) {
        if self.is_excepted(None) {
            return;
        }
        let pending = self.pending_finding(key);
        let question = question.iter().map(|word| word.to_vec()).collect();
        let due = self.now + delay;
        self.sink.defer(DeferredCheck { due, question, pending, interpret: Box::new(interpret) });
    }

    /// The finding that this command would make, for a probe to confirm.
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

    /// Whether an `[[allow]]` entry covers the command, or the one that its script calls.
    pub fn is_excepted(&self, called: Option<&Spec>) -> bool {
        self.rule.exceptions.iter().any(|exception| exception.matcher.excepts(self, called))
    }

    fn report(&mut self, action: Action, key: Option<&[u8]>, detail: &dyn fmt::Display) {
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
            let refusal = format!("NOPERM respguard[{}]: {detail}. {}", rule.id, rule.fix);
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
