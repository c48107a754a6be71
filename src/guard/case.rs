//! One command before one rule, and the verdict that the rules build up.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use super::{
    Action, ActiveRule, Client, Example, Mode, Policy, Probe, Script, Sighting, Suspicion, Witness,
};
use crate::command::{Command, Spec};

/// Everything that a rule may look at.
#[derive(Debug, Clone, Copy)]
pub struct Evidence<'a> {
    pub command: Command<'a>,
    pub client: &'a Client,
    pub now: Instant,
    /// The code that the command runs or loads.
    pub script: Option<&'a Script>,
    /// The number of keys in the database, where [`Policy::needs_db_size`] asked for it.
    pub db_size: Option<u64>,
}

/// What is to become of a command.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The error to answer with instead of running the command.
    pub refusal: Option<String>,
    pub rewrite: Option<Rewrite>,
    /// The most forceful finding.
    pub ruling: Option<Ruling>,
    pub watch_reply: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ruling {
    pub rule: Arc<str>,
    pub action: Action,
    /// False in observe mode.
    pub enforced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rewrite {
    /// Answer KEYS by a SCAN walk.
    Walk(WalkLimits),
    /// Append `PX` with this many milliseconds.
    AppendExpiry(u64),
    /// Once the reply shows which keys were written, give them their policy's TTL.
    AttachExpiry,
    /// Send the same arguments under this name.
    Rename(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WalkLimits {
    pub timeout: Duration,
    pub result_bytes: usize,
    pub at_once: usize,
}

/// A rule's view of a command. It dereferences to the [`Evidence`].
pub struct Case<'a, 'w> {
    pub policy: &'a Policy,
    pub(super) evidence: &'a Evidence<'a>,
    pub(super) rule: &'a ActiveRule,
    pub(super) verdict: &'w mut Verdict,
    pub(super) witness: &'w mut dyn Witness,
}

impl Case<'_, '_> {
    /// The action that the configuration gives this rule.
    pub fn action(&self) -> Action {
        self.rule.action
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
        if self.policy.mode == Mode::Enforce && !self.is_excepted(None) {
            self.rule_on(Action::Rewrite);
            self.verdict.rewrite = Some(rewrite);
        }
    }

    /// Asks for [`Check::reply`](super::Check::reply) to be called when the command is answered.
    pub fn watch_reply(&mut self) {
        self.verdict.watch_reply = true;
    }

    /// Puts `question` to the server after `delay`. If `interpret` then returns a detail, that is a
    /// finding. Each probe costs a connection, so ask seldom.
    pub fn probe(
        &mut self,
        key: Option<&[u8]>,
        delay: Duration,
        question: &[&[u8]],
        interpret: impl FnOnce(Option<&OwnedFrame>, &mut Suspicion) -> Option<String> + Send + 'static,
    ) {
        if self.is_excepted(None) {
            return;
        }
        let suspicion = self.suspicion(key);
        let question = question.iter().map(|word| word.to_vec()).collect();
        let due = self.now + delay;
        self.witness.probe(Probe { due, question, suspicion, interpret: Box::new(interpret) });
    }

    /// The finding that this command would make, for a probe to confirm.
    pub fn suspicion(&self, key: Option<&[u8]>) -> Suspicion {
        Suspicion {
            rule: self.rule.info.clone(),
            action: Action::Warn,
            enforced: self.policy.mode == Mode::Enforce,
            command: self.command.name(),
            key: key.map(Box::from),
            client: self.client.clone(),
            example: Example(self.command).to_string(),
        }
    }

    /// Whether an `[[allow]]` entry covers the command, or the one that its script calls.
    pub fn is_excepted(&self, called: Option<&Spec>) -> bool {
        self.rule.exceptions.iter().any(|exception| exception.matcher.excepts(self, called))
    }

    fn report(&mut self, action: Action, key: Option<&[u8]>, detail: &dyn fmt::Display) {
        let (rule, enforced) = (&self.rule.info, self.policy.mode == Mode::Enforce);
        let Evidence { command, client, .. } = *self.evidence;
        let (command, example) = (command.name(), &Example(command));
        self.witness.sighting(&Sighting {
            rule,
            action,
            enforced,
            command,
            key,
            client,
            detail,
            example,
        });
        if action == Action::Block && enforced && self.verdict.refusal.is_none() {
            let refusal = format!("NOPERM respguard[{}]: {detail}. {}", rule.id, rule.fix);
            self.verdict.refusal = Some(refusal);
        }
        self.rule_on(action);
    }

    fn rule_on(&mut self, action: Action) {
        if self.verdict.ruling.as_ref().is_none_or(|ruling| ruling.action < action) {
            let enforced = self.policy.mode == Mode::Enforce;
            self.verdict.ruling =
                Some(Ruling { rule: self.rule.info.id.clone(), action, enforced });
        }
    }
}

impl<'a> std::ops::Deref for Case<'a, '_> {
    type Target = Evidence<'a>;

    fn deref(&self) -> &Self::Target {
        self.evidence
    }
}
