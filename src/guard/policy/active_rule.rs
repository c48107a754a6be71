//! A rule as the configuration has it.

use std::{fmt, sync::Arc};

use crate::guard::{Action, Check, Exceptions, Rule, RuleInfo, Settings, TeamRule, rules};

pub struct ActiveRule {
    pub info: RuleInfo,
    pub action: Action,
    pub settings: Settings,
    pub exceptions: Exceptions,
    /// The `[[rule]]` entry, unless the rule is built in.
    pub team: Option<Arc<TeamRule>>,
    /// Holds the rule's state, which survives a reload.
    pub check: Arc<dyn Check>,
}

impl ActiveRule {
    pub fn new(info: RuleInfo, action: Action, check: Arc<dyn Check>) -> Self {
        let (settings, exceptions) = Default::default();
        Self { info, action, settings, exceptions, team: None, check }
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

impl TeamRule {
    pub fn activate(self, id: &str, action: Action) -> ActiveRule {
        let harm = "It breaks one of the team's own rules.".into();
        let info = RuleInfo { id: id.into(), harm, fix: self.message.as_str().into() };
        let rule = Arc::new(self);
        ActiveRule { team: Some(rule.clone()), ..ActiveRule::new(info, action, rule.into_check()) }
    }
}

impl fmt::Debug for ActiveRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} = {}", self.info.id, self.action)
    }
}
