//! A rule as the configuration has it.

use std::{fmt, sync::Arc};

use super::{
    Action, Call, Check, Exception, Rule, RuleInfo, RuleInput, Settings, TeamRule,
    matcher_index::MatcherIndex, rules,
};

pub struct ActiveRule {
    pub info: RuleInfo,
    pub action: Action,
    pub settings: Settings,
    pub exceptions: Vec<Exception>,
    /// The `[[rule]]` entry, unless the rule is built in.
    pub team: Option<Arc<TeamRule>>,
    /// Holds the rule's state, which survives a reload.
    pub check: Arc<dyn Check>,
    exception_index: MatcherIndex,
}

impl ActiveRule {
    pub fn new(info: RuleInfo, action: Action, check: Arc<dyn Check>) -> Self {
        let (settings, exceptions, exception_index) = Default::default();
        Self { info, action, settings, exceptions, team: None, check, exception_index }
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

    /// The exception that covers the request, or the call in its script. One that lifts the rule
    /// goes before one that keeps the rewrite.
    pub fn exception_for(
        &self,
        input: &RuleInput,
        called: Option<&Call>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> Option<&Exception> {
        let index = &self.exception_index;
        let candidates = index.unfiled().iter().copied().chain(index.candidates(input));
        let mut applying = candidates
            .map(|number| &self.exceptions[number])
            .filter(|exception| exception.applies(input, called, unix_millis));
        let first = applying.next()?;
        let lifting = || applying.find(|exception| !exception.keep_rewrite);
        Some(first.keep_rewrite.then(lifting).flatten().unwrap_or(first))
    }

    pub(super) fn index_exceptions(&mut self) {
        let matchers = self.exceptions.iter().map(|exception| &exception.matcher);
        self.exception_index = MatcherIndex::new(&matchers.enumerate().collect::<Vec<_>>());
    }
}

impl fmt::Debug for ActiveRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} = {}", self.info.id, self.action)
    }
}
