//! Says how an expression changes from one round of a loop to the next.

use foldhash::HashSet;

use super::budget::Budget;
use super::code::{CommandClass, ScriptCode};
use super::flow::Callee;
use super::syntax::{Id, Kind, Operator};
use super::value::{Part, Value};
use crate::command::{Access, Role, Spec};

/// An expression, and the truth value that it must have.
pub type Test = (Id, bool);

pub struct LoopBody<'a> {
    pub code: &'a ScriptCode<'a>,
    /// The loop's own node.
    pub id: Id,
}

impl LoopBody<'_> {
    /// The conditions under which a statement of the loop runs.
    pub fn guards(&self, statement: Id, budget: &mut Budget) -> Option<Vec<Test>> {
        let syntax = self.code.flow.syntax;
        let mut tests = Vec::new();
        let mut id = statement;
        while id > self.id {
            let parent = syntax.parent(id);
            if let (Kind::If | Kind::ElseIf, [condition, rest @ ..]) =
                (syntax.kind(parent), syntax.children(parent))
                && *condition != id
            {
                tests.push((*condition, syntax.kind(id) == Kind::Block));
                let passed = rest.iter().take_while(|branch| **branch < id);
                let passed = passed.filter(|branch| syntax.kind(**branch) == Kind::ElseIf);
                tests.extend(
                    passed.filter_map(|branch| Some((*syntax.children(*branch).first()?, false))),
                );
            }
            budget.spend(1 + tests.len())?;
            id = parent;
        }
        Some(tests)
    }

    /// The names and expressions by which the loop sets a variable, if that is all that changes it.
    pub fn assignments(&self, name: Id, budget: &mut Budget) -> Option<Vec<(Id, Id)>> {
        let (scopes, syntax) = (self.code.flow.scopes, self.code.flow.syntax);
        let variable = scopes.variable(name)?;
        let body = syntax.subtree(self.id);
        budget.spend(variable.writes.len())?;
        if variable.writes.iter().any(|write| syntax.owner(*write) != syntax.owner(self.id)) {
            return None;
        }
        let mut targets: Vec<_> =
            variable.writes.iter().copied().filter(|write| body.contains(write)).collect();
        if body.contains(&variable.declaration) {
            let names = syntax.list(*syntax.children(variable.declaration).first()?, Kind::Targets);
            budget.spend(names.len())?;
            targets.push(*names.iter().find(|id| scopes.binding(**id) == scopes.binding(name))?);
        }
        let assigned = |target: Id| {
            let list = syntax.parent(target);
            let position = syntax.children(list).binary_search(&target).ok()?;
            Some((target, *syntax.list(syntax.parent(list), Kind::Expressions).get(position)?))
        };
        targets.into_iter().map(assigned).collect()
    }

    /// Whether the expression has the same value in every round.
    pub fn is_fixed(&self, expression: Id, budget: &mut Budget) -> Option<bool> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let mut pending = vec![expression];
        while let Some(id) = pending.pop() {
            budget.spend(1)?;
            let fixed = match (syntax.kind(id), syntax.children(id)) {
                _ if syntax.is_literal(id) => true,
                (Kind::Name, _) => self.assignments(id, budget).is_some_and(|list| list.is_empty()),
                (Kind::Operation(Operator::Length), _) => false,
                (Kind::Operation(_) | Kind::Parentheses, operands) => {
                    pending.extend(operands);
                    true
                }
                (Kind::Index, &[_, key]) => {
                    pending.push(key);
                    matches!(flow.values(id), [Value::Argv(_) | Value::Key(_)])
                        && !self.code.edits_input
                }
                (Kind::Call, _) => {
                    pending.extend(syntax.list(id, Kind::Arguments));
                    self.is_lone_read(id, budget)?
                }
                _ => false,
            };
            if !fixed {
                return Some(false);
            }
        }
        Some(true)
    }

    /// Whether the call only reads, and is the loop's only call. While a script runs, no other
    /// client writes and no key expires, so waiting for either never ends.
    fn is_lone_read(&self, call: Id, budget: &mut Budget) -> Option<bool> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        budget.spend(syntax.subtree(self.id).len())?;
        let is_alone =
            syntax.subtree(self.id).all(|id| id == call || syntax.kind(id) != Kind::Call);
        let is_direct = flow
            .invocations_in(call..call + 1)
            .all(|invocation| invocation.target == Callee::Redis);
        // Short reads give the same reply for the same data, but a TTL may fall during a script.
        let is_read = |spec: &Spec| {
            spec.access == Access::Read && !spec.name.contains("TTL") && spec.role == Role::Short
        };
        Some(
            is_alone
                && is_direct
                && matches!(&self.code.commands(call, budget)?[..], [(spec, _)] if is_read(spec)),
        )
    }

    /// The class of command whose reply the expression is. `None` if the script also computes it,
    /// if the loop never asks for it again, or if the loop steps through it by a counter.
    pub fn reply(&self, expression: Id, budget: &mut Budget) -> Option<(CommandClass, Part)> {
        let (syntax, values) = (self.code.flow.syntax, self.code.flow.values(expression));
        // A variable may hold `{}` before the first reply. Its length is then unknown, though the
        // script has not computed it.
        let is_length = syntax.kind(expression) == Kind::Operation(Operator::Length);
        if !is_length
            && values.iter().any(|value| {
                matches!(
                    value,
                    Value::Unknown
                        | Value::Overflow
                        | Value::AnyArgv
                        | Value::AnyKey
                        | Value::Joined(_)
                )
            })
        {
            return None;
        }
        if let (Kind::Index, &[_, key]) = (syntax.kind(expression), syntax.children(expression))
            && self.is_counter(key, budget)
        {
            return None;
        }
        let mut found = None;
        for value in values {
            if let Value::Reply(call, part) = *value
                && self.runs(call, budget)?
            {
                let classes = self
                    .code
                    .commands(call, budget)?
                    .into_iter()
                    .map(|(spec, _)| CommandClass::of(spec));
                let class = classes.max().unwrap_or(CommandClass::Other);
                if found.is_none_or(|(known, _)| known < class) {
                    found = Some((class, part));
                }
            }
        }
        found
    }

    /// Whether the expression uses a variable that the loop computes from itself, as in
    /// `n = n + 1`.
    pub fn is_counter(&self, expression: Id, budget: &mut Budget) -> bool {
        let (scopes, syntax) = (self.code.flow.scopes, self.code.flow.syntax);
        let mut counts = |name: Id| {
            budget.spend(1)?;
            for (_, value) in self.assignments(name, budget)? {
                budget.spend(syntax.subtree(value).len())?;
                if syntax.subtree(value).any(|id| scopes.binding(id) == scopes.binding(name)) {
                    return Some(());
                }
            }
            None
        };
        syntax.subtree(expression).any(|id| counts(id).is_some())
    }

    /// Whether the expression is computed from this round's replies, with no count or clock in it,
    /// as `string.find(key, 'x')` is.
    pub fn inspects_data(&self, expression: Id, budget: &mut Budget) -> bool {
        self.count_replies(expression, budget).is_some_and(|replies| replies > 0)
    }

    /// How many replies the expression is computed from. `None` if anything else in it may change.
    fn count_replies(&self, expression: Id, budget: &mut Budget) -> Option<usize> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let (mut pending, mut followed, mut replies) = (vec![expression], HashSet::default(), 0);
        while let Some(id) = pending.pop() {
            budget.spend(1)?;
            if let Some((class, _)) = self.reply(id, budget) {
                if class == CommandClass::Counter {
                    return None;
                }
                replies += 1;
                continue;
            }
            let is_table = |id| flow.values(id).iter().any(|it| matches!(it, Value::Table(_)));
            match (syntax.kind(id), syntax.children(id)) {
                _ if syntax.is_literal(id) => {}
                // A look-up by a reply, such as `wanted[key]`, cannot be a count of the rounds.
                (Kind::Index, &[_, key]) if self.reply(key, budget).is_some() => pending.push(key),
                (Kind::Name, _) if is_table(id) => return None,
                (Kind::Name, _) if flow.scopes.binding(id).is_none() => {}
                (Kind::Name, _) => {
                    let assigned = self.assignments(id, budget)?;
                    if !assigned.is_empty() && !followed.insert(flow.scopes.binding(id)) {
                        return None;
                    }
                    pending.extend(assigned.into_iter().map(|(_, value)| value));
                }
                (Kind::Call, _) if !self.is_pure(id, budget)? => return None,
                (Kind::Function, _) => return None,
                (_, parts) => pending.extend(parts),
            }
        }
        Some(replies)
    }

    /// Whether the call reaches neither Redis nor a function that assigns to a variable.
    fn is_pure(&self, call: Id, budget: &mut Budget) -> Option<bool> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let is_assignment =
            |id| syntax.kind(id) == Kind::Assign && syntax.kind(syntax.parent(id)) != Kind::Local;
        for invocation in flow.invocations_in(call..call + 1) {
            let Callee::Function(function) = invocation.target else { return Some(false) };
            for part in self.code.reach(function, budget)? {
                budget.spend(syntax.subtree(part).len())?;
                let mut calls = flow.invocations_in(syntax.subtree(part));
                if syntax.subtree(part).any(is_assignment)
                    || calls.any(|inner| inner.target == Callee::Redis)
                {
                    return Some(false);
                }
            }
        }
        Some(true)
    }

    /// Whether the call is in the loop, or in a function that the loop calls.
    fn runs(&self, call: Id, budget: &mut Budget) -> Option<bool> {
        let holds_call = |id: Id| self.code.flow.syntax.subtree(id).contains(&call);
        Some(holds_call(self.id) || self.code.reach(self.id, budget)?.into_iter().any(holds_call))
    }
}
