//! `run --raise`: a finding refuses its command, so that the app shows where it came from.

use std::fmt;

use crate::guard::{DeferredCheck, FindingSink, Injection, Occurrence, Plan};

/// Chooses the findings that refuse their command, whatever the rule's action and the mode.
pub struct Raise(pub Box<dyn Fn(&Occurrence) -> bool + Send + Sync>);

struct RaisingSink<'a> {
    raise: &'a Raise,
    sink: &'a mut dyn FindingSink,
    error: Option<String>,
}

impl Raise {
    /// Lets every rule judge the command first, so that raising hides no other finding.
    pub(super) fn apply(
        &self,
        plan: &mut Plan,
        sink: &mut dyn FindingSink,
        judge: impl FnOnce(&mut Plan, &mut dyn FindingSink),
    ) {
        let mut sink = RaisingSink { raise: self, sink, error: None };
        judge(plan, &mut sink);
        if plan.refusal.is_none() && sink.error.is_some() {
            (plan.refusal, plan.rewrite, plan.watch_reply) = (sink.error, None, false);
        }
    }
}

impl FindingSink for RaisingSink<'_> {
    fn occurrence(&mut self, occurrence: &Occurrence) {
        if self.error.is_none() && (self.raise.0)(occurrence) {
            let Occurrence { rule, detail, .. } = occurrence;
            self.error = Some(format!("ERR respguard[{}]: {detail}. {}", rule.id, rule.fix));
        }
        self.sink.occurrence(occurrence);
    }

    fn defer(&mut self, check: DeferredCheck) {
        self.sink.defer(check);
    }

    fn drill(&mut self, injection: &Injection) {
        self.sink.drill(injection);
    }
}

impl fmt::Debug for Raise {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Raise")
    }
}
