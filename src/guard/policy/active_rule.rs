//! A rule as the configuration has it.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicU64},
};

use crate::guard::{Action, Check, Exceptions, Mode, Rule, RuleInfo, Settings, TeamRule, rules};

pub struct ActiveRule {
    pub info: RuleInfo,
    pub action: Action,
    /// Replaces the mode of the policy and of every service, for this rule.
    pub mode: Option<Mode>,
    pub settings: Settings,
    pub exceptions: Exceptions,
    /// The `[[rule]]` entry, unless the rule is built in.
    pub team: Option<Arc<TeamRule>>,
    /// Holds the rule's state, which survives a reload.
    pub check: Arc<dyn Check>,
    /// How many faults it has injected, if it is a drill.
    pub injected: Arc<AtomicU64>,
}

impl ActiveRule {
    pub fn new(info: RuleInfo, action: Action, check: Arc<dyn Check>) -> Self {
        let (settings, exceptions, injected) = Default::default();
        Self { info, action, mode: None, settings, exceptions, team: None, check, injected }
    }

    pub fn built_in(rule: &Rule, action: Action, settings: Settings) -> Self {
        let info = RuleInfo { id: rule.id.into(), harm: rule.harm.into(), fix: rule.fix.into() };
        let check = (rule.build)(&settings).into();
        Self { settings, ..Self::new(info, action, check) }
    }

    /// Every built-in rule as it is by default.
    pub fn defaults() -> Vec<Self> {
        rules::ALL
            .iter()
            .map(|rule| Self::built_in(rule, rule.default, Settings::default()))
            .collect()
    }
}

impl fmt::Debug for ActiveRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} = {}", self.info.id, self.action)
    }
}
