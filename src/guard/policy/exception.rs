//! The `[[allow]]` entries.

use std::{
    fmt,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use chrono::{DateTime, SecondsFormat, Utc};

use crate::guard::{Call, Matcher, RuleInput, matching::MatcherIndex};

/// An `[[allow]]` entry, for one rule. Clones share the count of uses.
#[derive(Debug, Default, Clone)]
pub struct Exception {
    pub matcher: Matcher,
    pub reason: String,
    /// The time from which it no longer applies.
    pub until: Option<DateTime<Utc>>,
    /// It only silences findings. The rule still rewrites, and refuses what it would refuse.
    pub keep_rewrite: bool,
    pub uses: Arc<AtomicU64>,
}

/// The exceptions of one rule.
#[derive(Default)]
pub struct Exceptions {
    entries: Vec<Exception>,
    index: MatcherIndex,
}

/// A policy's exceptions, each with its rule's id. It keeps counting while the policy is in use.
#[derive(Debug, Clone)]
pub struct ExceptionUses(pub(in crate::guard) Vec<(Arc<str>, Exception)>);

impl Exception {
    pub fn new(matcher: Matcher, reason: &str) -> Self {
        Self { matcher, reason: reason.into(), ..Self::default() }
    }

    pub fn has_ended(&self, unix_millis: impl Fn() -> i64 + Copy) -> bool {
        self.until.is_some_and(|until| until.timestamp_millis() <= unix_millis())
    }

    pub fn applies(
        &self,
        input: &RuleInput,
        called: Option<&Call>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> bool {
        !self.has_ended(unix_millis) && self.matcher.excepts(input, called, unix_millis)
    }
}

impl Exceptions {
    pub fn push(&mut self, exception: Exception) {
        self.entries.push(exception);
    }

    /// The exception that covers the request, or the call in its script. One that lifts the rule
    /// goes before one that keeps the rewrite.
    pub fn covering(
        &self,
        input: &RuleInput,
        called: Option<&Call>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> Option<&Exception> {
        let index = &self.index;
        let candidates = index.unfiled().iter().copied().chain(index.candidates(input));
        let mut applying = candidates
            .map(|number| &self.entries[number])
            .filter(|exception| exception.applies(input, called, unix_millis));
        let first = applying.next()?;
        let lifting = || applying.find(|exception| !exception.keep_rewrite);
        Some(first.keep_rewrite.then(lifting).flatten().unwrap_or(first))
    }

    /// Call once all are added.
    pub(super) fn build_index(&mut self) {
        let matchers = self.entries.iter().map(|exception| &exception.matcher);
        self.index = MatcherIndex::new(&matchers.enumerate().collect::<Vec<_>>());
    }
}

impl Deref for Exceptions {
    type Target = [Exception];

    fn deref(&self) -> &[Exception] {
        &self.entries
    }
}

/// Displays whom the exception is for, and why.
impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = self.matcher.conditions();
        let time = |until: DateTime<Utc>| until.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        parts.extend(self.until.map(|until| format!("until {}", time(until))));
        if parts.is_empty() {
            parts.push("always".into());
        }
        parts.extend(self.keep_rewrite.then(|| "keeping the rewrite".into()));
        write!(f, "{}: {}", parts.join(", "), self.reason)
    }
}

impl ExceptionUses {
    /// A line for each exception, with how many commands it has matched so far.
    pub fn counts(&self) -> impl Iterator<Item = (String, u64)> {
        self.0.iter().map(|(rule, it)| (format!("{rule}, {it}"), it.uses.load(Relaxed)))
    }
}
