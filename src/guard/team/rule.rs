//! Which commands a `[[rule]]` selects, whatever it then does with them.

use std::{fmt, sync::Arc};

use chrono::{DateTime, SecondsFormat, Utc};

use super::{Drill, RateLimit, delay::DelayCheck, drill::DrillCheck, flag::FlagCheck};
use crate::{
    command::{Keys, Spec, UNKNOWN},
    guard::{
        Action, ActiveRule, Call, Check, CommandPattern, Glob, Matcher, Reach, RuleContext,
        RuleInfo,
    },
};

/// Acts on the commands that the matcher selects. `allowed_keys` and `limit` each narrow that.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct TeamRule {
    pub matcher: Matcher,
    /// What to do instead. Ends a refusal.
    pub message: String,
    /// Unless empty, only a key that matches none of these is selected.
    pub allowed_keys: Vec<Glob>,
    /// If given, the rule acts only on what exceeds it.
    pub limit: Option<RateLimit>,
    pub drill: Option<Drill>,
    /// The time from which it no longer applies.
    pub until: Option<DateTime<Utc>>,
}

/// The part of a request that a rule selected.
pub(super) struct Selected<'a> {
    pub call: Call<'a>,
    pub key: Option<&'a [u8]>,
}

impl TeamRule {
    pub fn activate(self, id: &str, action: Action) -> ActiveRule {
        let harm = match action {
            Action::Delay => "It is over one of the team's own limits, so it has to wait.",
            Action::Drill => "A drill injects a fault, to see how the app copes.",
            _ => "It breaks one of the team's own rules.",
        };
        let info = RuleInfo { id: id.into(), harm: harm.into(), fix: self.message.as_str().into() };
        let rule = Arc::new(self);
        let check: Arc<dyn Check> = match (action, rule.drill, rule.limit) {
            (Action::Drill, Some(drill), _) => Arc::new(DrillCheck::new(rule.clone(), drill)),
            (Action::Delay, _, Some(limit)) => Arc::new(DelayCheck::new(rule.clone(), limit)),
            _ => Arc::new(FlagCheck::new(rule.clone())),
        };
        ActiveRule { team: Some(rule), ..ActiveRule::new(info, action, check) }
    }

    /// Each field that narrows the rule, in words.
    pub fn conditions(&self) -> Vec<String> {
        let mut conditions = self.matcher.conditions();
        let allowed: Vec<_> = self.allowed_keys.iter().map(ToString::to_string).collect();
        if !allowed.is_empty() {
            conditions.push(format!("keys other than {}", allowed.join(" or ")));
        }
        conditions.extend(self.limit.map(|limit| format!("more than {limit}")));
        conditions
    }

    /// The fault that it injects, its conditions and its end, in words.
    pub fn details(&self) -> Vec<String> {
        let time = |until: DateTime<Utc>| until.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        let until = self.until.map(|until| format!("until {}", time(until)));
        self.drill.iter().map(ToString::to_string).chain(self.conditions()).chain(until).collect()
    }

    pub fn has_ended(&self, unix_millis: impl Fn() -> i64) -> bool {
        self.until.is_some_and(|until| until.timestamp_millis() <= unix_millis())
    }

    /// Whether [`select`](Self::select) can match any such command.
    pub(super) fn may_select(&self, spec: &Spec) -> bool {
        let needs_keys = !self.matcher.keys.is_empty() || !self.allowed_keys.is_empty();
        let may_have_keys =
            !matches!(spec.keys, Keys::None | Keys::Pattern) || spec.is_outside_table();
        self.matcher.may_select(spec) && (may_have_keys || !needs_keys)
    }

    /// A rule applies to these only if it names them. Refusing a pipeline's MULTI or SELECT would
    /// change what the commands behind it do, and refusing EXEC would leave the transaction open.
    pub(super) fn skips(&self, spec: &Spec) -> bool {
        self.matcher.commands.is_empty() && spec.controls_connection()
    }

    /// The call may be one that an exception covers, if no other is selected.
    pub(super) fn select<'a>(&self, cx: &RuleContext<'a, '_>) -> Option<Selected<'a>> {
        // An exception for one of a script's calls must not cover the others.
        let call = (self.matcher.select_all(cx, || cx.unix_millis()))
            .reduce(|first, next| if cx.is_excepted(Some(&first)) { next } else { first })?;
        let mut key = None;
        let has_key = cx.reaches(|reach| {
            let is_selected = self.selects_key(reach);
            if let (true, Reach::Key(name)) = (is_selected, reach) {
                key = Some(name);
            }
            is_selected
        });
        let applies = has_key || self.allowed_keys.is_empty();
        (applies && !self.has_ended(|| cx.unix_millis())).then_some(Selected { call, key })
    }

    pub(super) fn selects_key(&self, reach: Reach) -> bool {
        (self.matcher.keys.is_empty() || reach.may_match(&self.matcher.keys))
            && !reach.must_match(&self.allowed_keys)
    }

    /// Starts a finding's detail. A word that no server has described may be a password.
    pub(super) fn subject<'a>(&'a self, call: Call<'a>) -> impl fmt::Display {
        call.subject(match self.matcher.commands.iter().find(|pattern| pattern.names(&call)) {
            Some(CommandPattern::Other(name)) => name,
            _ if call.spec == UNKNOWN => "a command that the server has not described",
            _ => call.spec.name,
        })
    }
}
