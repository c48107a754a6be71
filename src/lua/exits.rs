//! Finds the ways out of a loop, and says what each of them waits for.

use foldhash::HashSet;

use super::budget::Budget;
use super::invoke::Target;
use super::loops::{Class, Code, HUGE};
use super::syntax::{Comparison, Id, Kind, Operator};
use super::value::{Part, Value};

/// One thing that an exit waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wait {
    /// A test that the loop does nothing to change.
    Fixed,
    /// A pop that gives nothing.
    EmptyPop,
    /// A read that finds nothing.
    EmptyRead,
    /// A cursor that is back at 0.
    CursorEnd,
    /// A counter that has a huge way to go.
    HugeCount,
    /// Something else in the data, such as the first job that is still valid.
    Found,
    /// A count, a deadline, or anything not understood: the loop gets the benefit of the doubt.
    Cap,
}

/// The loop ends when the expression has this truth.
pub type Test = (Id, bool);

pub struct Exits<'a> {
    pub code: &'a Code<'a>,
    pub the_loop: Id,
}

impl Exits<'_> {
    /// What the `break`, `return`, `error` and `assert` in the loop wait for.
    pub fn of_body(&self, budget: &mut Budget) -> Option<HashSet<Wait>> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let mut waits = HashSet::default();
        let mut inner_loop_end = 0;
        for id in syntax.subtree(self.the_loop).skip(1) {
            budget.spend(1)?;
            if syntax.owner(id) != syntax.owner(self.the_loop) {
                continue;
            }
            match syntax.kind(id) {
                Kind::While | Kind::Repeat | Kind::For => {
                    inner_loop_end = inner_loop_end.max(syntax.subtree(id).end)
                }
                Kind::Break if id < inner_loop_end => {}
                Kind::Break | Kind::Return => {
                    waits.extend(self.waits(self.guards(id, budget)?, budget)?)
                }
                _ => {}
            }
            for invocation in flow.invocations_in(id..id + 1) {
                let tests = match (invocation.target, syntax.list(id, Kind::Arguments)) {
                    (Target::Error, _) => self.guards(id, budget)?,
                    (Target::Assert, &[claim, ..]) => vec![(claim, false)],
                    _ => continue,
                };
                // Raising an error on bad data is not how a loop is meant to end.
                waits.extend(
                    self.waits(tests, budget)?.into_iter().filter(|wait| *wait != Wait::Found),
                );
            }
        }
        Some(waits)
    }

    /// Takes the tests apart at `and`, `or`, `not` and flag variables, and judges each piece.
    pub fn waits(&self, mut tests: Vec<Test>, budget: &mut Budget) -> Option<HashSet<Wait>> {
        let syntax = self.code.flow.syntax;
        let mut waits = HashSet::default();
        if tests.is_empty() {
            waits.insert(Wait::Cap);
        }
        let mut seen = HashSet::default();
        while let Some(test @ (id, truth)) = tests.pop() {
            budget.spend(1)?;
            if !seen.insert(test) {
                continue;
            }
            match (syntax.kind(id), syntax.children(id)) {
                (Kind::Parentheses | Kind::Operation(Operator::And | Operator::Or), operands) => {
                    tests.extend(operands.iter().map(|operand| (*operand, truth)));
                }
                (Kind::Operation(Operator::Not), &[operand]) => tests.push((operand, !truth)),
                _ if self.is_fixed(id, budget)? => waits.extend([Wait::Fixed]),
                (Kind::Operation(Operator::Compare(comparison)), &[left, right]) => {
                    if comparison.is_equality()
                        && let Kind::Bool(constant) = syntax.kind(right)
                    {
                        tests.push((left, (truth == comparison.equal) == constant));
                        continue;
                    }
                    let ends = if truth { comparison } else { comparison.negated() };
                    let wait = self.compared(left, ends, right, budget);
                    let wait = wait.or_else(|| self.compared(right, ends.mirrored(), left, budget));
                    waits.insert(wait.unwrap_or(Wait::Cap));
                }
                _ => match self.reply(id, budget) {
                    Some((class, _)) => {
                        waits.extend([if truth { Wait::Found } else { emptied(class) }])
                    }
                    None => match self.flag(test, budget) {
                        Some(causes) => tests.extend(causes),
                        None => waits.extend([Wait::Cap]),
                    },
                },
            }
        }
        Some(waits)
    }

    /// The conditions under which a statement of the loop runs.
    fn guards(&self, statement: Id, budget: &mut Budget) -> Option<Vec<Test>> {
        let syntax = self.code.flow.syntax;
        let mut tests = Vec::new();
        let mut id = statement;
        while id > self.the_loop {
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

    /// For a flag such as `done`, the tests that lead the loop to set it.
    fn flag(&self, (name, truth): Test, budget: &mut Budget) -> Option<Vec<Test>> {
        let syntax = self.code.flow.syntax;
        let mut causes = Vec::new();
        for (target, value) in self.assignments(name, budget)? {
            match syntax.kind(value) {
                Kind::Bool(set) if set != truth => {}
                Kind::Bool(_) => causes
                    .extend(Some(self.guards(target, budget)?).filter(|tests| !tests.is_empty())?),
                _ => causes.push((value, truth)),
            }
        }
        Some(causes).filter(|causes| !causes.is_empty())
    }

    /// The names and expressions by which the loop sets a variable, if that is all that changes it.
    fn assignments(&self, name: Id, budget: &mut Budget) -> Option<Vec<(Id, Id)>> {
        let (scopes, syntax) = (self.code.flow.scopes, self.code.flow.syntax);
        let variable = scopes.variable(name)?;
        let body = syntax.subtree(self.the_loop);
        budget.spend(variable.writes.len())?;
        if variable.writes.iter().any(|write| syntax.owner(*write) != syntax.owner(self.the_loop)) {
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
    fn is_fixed(&self, expression: Id, budget: &mut Budget) -> Option<bool> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let mut pending = vec![expression];
        while let Some(id) = pending.pop() {
            budget.spend(1)?;
            let fixed = match (syntax.kind(id), syntax.children(id)) {
                (Kind::Nil | Kind::Bool(_) | Kind::Number | Kind::String, _) => true,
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
        budget.spend(syntax.subtree(self.the_loop).len())?;
        let is_alone =
            syntax.subtree(self.the_loop).all(|id| id == call || syntax.kind(id) != Kind::Call);
        let is_direct = flow
            .invocations_in(call..call + 1)
            .all(|invocation| invocation.target == Target::Redis);
        let is_read =
            |name: &str| matches!(name, "EXISTS" | "GET" | "HGET" | "LLEN" | "SCARD" | "ZCARD");
        Some(
            is_alone
                && is_direct
                && matches!(&self.code.commands(call, budget)?[..], [(name, _)] if is_read(name)),
        )
    }

    /// Judges a loop that ends when `subject` compares so with `limit`.
    fn compared(
        &self,
        subject: Id,
        ends: Comparison,
        limit: Id,
        budget: &mut Budget,
    ) -> Option<Wait> {
        let flow = self.code.flow;
        let Some((class, part)) = self.reply(subject, budget) else {
            return (self.rounds(subject, flow.number(limit)?, budget)? >= HUGE)
                .then_some(Wait::HugeCount);
        };
        // For the comparison, "nothing" in any of its spellings counts as 0.
        let limit = match flow.values(limit) {
            [only] if only.is_falsy() || flow.texts.get(*only) == Some(b"0") => Some(0.0),
            _ => flow.number(limit),
        };
        let ends_at_nothing =
            limit.is_some_and(|limit| ends.holds(0.0, limit) && !ends.holds(1.0, limit));
        let ends_at_short_batch = part == Part::Length && ends.less;
        Some(match class {
            Class::Scan if part == Part::Head && ends_at_nothing => Wait::CursorEnd,
            _ if ends_at_nothing || ends_at_short_batch => emptied(class),
            _ if ends.is_equality() && class != Class::Counter => Wait::Found,
            _ if part == Part::Length && class != Class::Other => Wait::Found,
            _ => Wait::Cap,
        })
    }

    /// How many rounds a variable that moves by a constant step needs to get to `limit`.
    fn rounds(&self, counter: Id, limit: f64, budget: &mut Budget) -> Option<f64> {
        let (flow, syntax) = (self.code.flow, self.code.flow.syntax);
        let [(_, update)] = self.assignments(counter, budget)?[..] else { return None };
        let (Kind::Operation(operator), &[old, step]) =
            (syntax.kind(update), syntax.children(update))
        else {
            return None;
        };
        let step = match operator {
            _ if flow.scopes.binding(old) != flow.scopes.binding(counter) => return None,
            Operator::Add => flow.number(step)?,
            Operator::Subtract => -flow.number(step)?,
            _ => return None,
        };
        Some((limit - flow.values(counter).first()?.as_number()?) / step)
    }

    /// The class of command whose reply the expression is, unless the script also computes it.
    fn reply(&self, expression: Id, budget: &mut Budget) -> Option<(Class, Part)> {
        let values = self.code.flow.values(expression);
        // The length of `{}`, given before the first reply, is unknown but is no computation.
        let is_length = self.code.flow.syntax.kind(expression) == Kind::Operation(Operator::Length);
        if !is_length
            && values.iter().any(|value| matches!(value, Value::Unknown | Value::Overflow))
        {
            return None;
        }
        let mut found = None;
        for value in values {
            if let Value::Reply(call, part) = *value {
                let classes =
                    self.code.commands(call, budget)?.into_iter().map(|(name, _)| Class::of(&name));
                let class = classes.max().unwrap_or(Class::Other);
                found = found.filter(|(known, _)| *known >= class).or(Some((class, part)));
            }
        }
        found
    }
}

/// What it means that a command of this class has nothing to give.
fn emptied(class: Class) -> Wait {
    match class {
        Class::Pop => Wait::EmptyPop,
        Class::Read | Class::Remove => Wait::EmptyRead,
        Class::Counter => Wait::Cap,
        Class::Scan | Class::Other => Wait::Found,
    }
}
