//! Finds the Redis commands that a part of a script can run.

use foldhash::HashSet;

use super::Word;
use super::budget::Budget;
use super::calls::{self, CallSite};
use super::flow::{ArgRef, Callee, Cell, Flow};
use super::syntax::{Id, ROOT};
use super::value::{Builtin, Value};
use crate::command::{self, Effect, Elements, Spec};

/// What a command means to a loop around it. If a call can run commands of several classes, the
/// one that is listed last here applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommandClass {
    Other,
    /// Looks at a collection.
    Read,
    Remove,
    /// Removes elements and returns them.
    Pop,
    Scan,
    /// Returns a number that changes in each round.
    Counter,
}

/// A script whose values and Redis calls are known.
pub struct ScriptCode<'a> {
    pub flow: &'a Flow<'a>,
    pub sites: &'a [CallSite],
    /// The script may shift or overwrite `KEYS` or `ARGV`.
    pub edits_input: bool,
}

impl CommandClass {
    pub fn of(spec: &Spec) -> Self {
        match spec.elements() {
            _ if spec.is_counter() || spec.name == "TIME" => Self::Counter,
            _ if matches!(spec.effect, Effect::Deletes(_)) => Self::Remove,
            // It never delivers an entry twice, so to a loop it is a pop.
            _ if spec.name == "XREADGROUP" => Self::Pop,
            Elements::Pops => Self::Pop,
            Elements::Removes => Self::Remove,
            Elements::Counts | Elements::ReadsSome | Elements::ReadsAll => Self::Read,
            Elements::Scans => Self::Scan,
            Elements::Adds | Elements::None => Self::Other,
        }
    }
}

impl<'a> ScriptCode<'a> {
    pub fn new(flow: &'a Flow<'a>, sites: &'a [CallSite]) -> Self {
        let is_written = |table| !flow.peek(Cell::Elements(Value::Builtin(table))).is_empty();
        let removes = |id| flow.values(id).contains(&Value::Builtin(Builtin::Remove));
        let edits_input = [Builtin::Keys, Builtin::Argv].into_iter().any(is_written)
            || flow.syntax.subtree(ROOT).any(removes);
        Self { flow, sites, edits_input }
    }

    /// The commands whose reply a call can return, and where each is named.
    pub fn commands(&self, call: Id, budget: &mut Budget) -> Option<Vec<(&'static Spec, ArgRef)>> {
        let mut commands = Vec::new();
        let mut seen = HashSet::default();
        let mut pending = vec![call];
        while let Some(call) = pending.pop() {
            budget.spend(1)?;
            if !seen.insert(call) {
                continue;
            }
            let named = self.named_in(call..call + 1, budget)?;
            for invocation in self.flow.invocations_in(call..call + 1).filter(|_| named.is_empty())
            {
                if let Callee::Function(function) = invocation.target {
                    let returned = (0..2).flat_map(|n| self.flow.peek(Cell::Return(function, n)));
                    pending.extend(returned.filter_map(|value| match value {
                        Value::Reply(inner, _) => Some(*inner),
                        _ => None,
                    }));
                }
            }
            commands.extend(named);
        }
        Some(commands)
    }

    /// The commands that are named among these nodes.
    pub fn named_in(
        &self,
        nodes: std::ops::Range<Id>,
        budget: &mut Budget,
    ) -> Option<Vec<(&'static Spec, ArgRef)>> {
        let from = self.sites.partition_point(|site| site.name.call < nodes.start);
        let mut named = Vec::new();
        for site in self.sites[from..].iter().take_while(|site| site.name.call < nodes.end) {
            named.extend(self.named_at(*site, budget)?.into_iter().map(|spec| (spec, site.name)));
        }
        Some(named)
    }

    /// The commands whose names one site can spell out.
    pub fn named_at(&self, site: CallSite, budget: &mut Budget) -> Option<Vec<&'static Spec>> {
        let words = calls::words(self.flow, site.name);
        budget.spend(words.len())?;
        let spec = |word| match word {
            Some(Word::Literal(name)) => {
                Some(command::find(&String::from_utf8_lossy(&name)).unwrap_or(command::UNKNOWN))
            }
            _ => None,
        };
        Some(words.into_iter().filter_map(spec).collect())
    }

    /// The loop and every function that it calls, directly or not.
    pub fn reach(&self, the_loop: Id, budget: &mut Budget) -> Option<HashSet<Id>> {
        let mut reached = HashSet::from_iter([the_loop]);
        let mut pending = vec![the_loop];
        while let Some(id) = pending.pop() {
            for invocation in self.flow.invocations_in(self.flow.syntax.subtree(id)) {
                budget.spend(1)?;
                if let Callee::Function(function) = invocation.target
                    && reached.insert(function)
                {
                    pending.push(function);
                }
            }
        }
        Some(reached)
    }
}
