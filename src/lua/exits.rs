//! Finds the exits of a loop, and classifies the condition of each.

use foldhash::HashSet;

use super::budget::Budget;
use super::code::CommandClass;
use super::flow::Callee;
use super::loop_body::{LoopBody, Test};
use super::syntax::{Comparison, Id, Kind, Operator};
use super::value::{Part, Value};

/// This many rounds with one command in each hold Redis for about a second.
pub const HUGE_ROUNDS: f64 = 1_000_000.0;

/// A condition on which a loop ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ExitCondition {
    /// A test that the loop does nothing to change.
    Fixed,
    /// A pop that returns nothing.
    EmptyPop,
    /// A read that finds nothing.
    EmptyRead,
    /// A cursor that is back at 0.
    CursorEnd,
    /// A counter that is very far from its limit.
    HugeCount,
    /// Something else in the data, such as the first job that is still valid.
    Found,
    /// A count, a deadline, or anything that is not understood. The loop then counts as bounded.
    Cap,
}

/// The loop ends when this comparison of the two expressions is true.
type Compare = (Id, Comparison, Id);

pub struct Exits<'a>(pub LoopBody<'a>);

impl Exits<'_> {
    /// The conditions of each `break`, `return`, `error` and `assert` in the loop.
    pub fn of_body(&self, budget: &mut Budget) -> Option<HashSet<ExitCondition>> {
        let (flow, syntax) = (self.0.code.flow, self.0.code.flow.syntax);
        let mut exit_conditions = HashSet::default();
        let mut inner_loop_end = 0;
        for id in syntax.subtree(self.0.id).skip(1) {
            budget.spend(1)?;
            if syntax.owner(id) != syntax.owner(self.0.id) {
                continue;
            }
            match syntax.kind(id) {
                Kind::While | Kind::Repeat | Kind::For => {
                    inner_loop_end = inner_loop_end.max(syntax.subtree(id).end)
                }
                Kind::Break if id < inner_loop_end => {}
                Kind::Break | Kind::Return => exit_conditions
                    .extend(self.exit_conditions(self.0.guards(id, budget)?, budget)?),
                _ => {}
            }
            for invocation in flow.invocations_in(id..id + 1) {
                let tests = match (invocation.target, syntax.list(id, Kind::Arguments)) {
                    (Callee::Error, _) => self.0.guards(id, budget)?,
                    (Callee::Assert, &[claim, ..]) => vec![(claim, false)],
                    _ => continue,
                };
                // Raising an error on bad data is not how a loop is meant to end.
                exit_conditions.extend(
                    self.exit_conditions(tests, budget)?
                        .into_iter()
                        .filter(|condition| *condition != ExitCondition::Found),
                );
            }
        }
        Some(exit_conditions)
    }

    /// Takes the tests apart at `and`, `or`, `not` and flag variables, and judges each piece.
    pub fn exit_conditions(
        &self,
        mut tests: Vec<Test>,
        budget: &mut Budget,
    ) -> Option<HashSet<ExitCondition>> {
        let syntax = self.0.code.flow.syntax;
        let mut exit_conditions = HashSet::default();
        if tests.is_empty() {
            exit_conditions.insert(ExitCondition::Cap);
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
                _ if self.0.is_fixed(id, budget)? => exit_conditions.extend([ExitCondition::Fixed]),
                (Kind::Operation(Operator::Compare(comparison)), &[left, right]) => {
                    let ends = if truth { comparison } else { comparison.negated() };
                    let sides = [(left, ends, right), (right, ends.mirrored(), left)];
                    if let Some(causes) = sides.iter().find_map(|&it| self.causes(it, budget)) {
                        tests.extend(causes);
                    } else if let Some(condition) =
                        sides.iter().find_map(|&it| self.compared(it, budget))
                    {
                        exit_conditions.insert(condition);
                    } else {
                        let is_search = ends.is_equality() && self.0.inspects_data(id, budget);
                        exit_conditions.insert(if is_search {
                            ExitCondition::Found
                        } else {
                            ExitCondition::Cap
                        });
                    }
                }
                _ => {
                    if let Some((class, _)) = self.0.reply(id, budget) {
                        exit_conditions.insert(if truth {
                            ExitCondition::Found
                        } else {
                            empty_reply_condition(class)
                        });
                    } else if let Some(causes) = self.flag(test, budget) {
                        tests.extend(causes);
                    } else {
                        let is_search = self.0.inspects_data(id, budget);
                        exit_conditions.insert(if is_search {
                            ExitCondition::Found
                        } else {
                            ExitCondition::Cap
                        });
                    }
                }
            }
        }
        Some(exit_conditions)
    }

    /// For a flag such as `done`, the tests that lead the loop to set it.
    fn flag(&self, (name, truth): Test, budget: &mut Budget) -> Option<Vec<Test>> {
        let mut causes = Vec::new();
        for (target, value) in self.0.assignments(name, budget)? {
            match self.literal(value) {
                Some(set) if set.is_falsy() == truth => {}
                Some(_) => causes.extend(self.conditions(target, budget)?),
                None => causes.push((value, truth)),
            }
        }
        Some(causes).filter(|causes| !causes.is_empty())
    }

    /// The tests behind a comparison of a flag with a literal, such as `done == true`.
    fn causes(&self, (subject, ends, other): Compare, budget: &mut Budget) -> Option<Vec<Test>> {
        let literal = self.literal(other)?;
        if matches!(literal, Value::Bool(_) | Value::Nil) {
            return ends.is_equality().then(|| vec![(subject, ends.equal != literal.is_falsy())]);
        }
        let mut causes = Vec::new();
        for (target, value) in self.0.assignments(subject, budget)? {
            let set = self.literal(value)?;
            let ends_loop = match set.as_number().zip(literal.as_number()) {
                Some((set, literal)) => ends.holds(set, literal),
                None => ends.equal == (set == literal),
            };
            if ends_loop {
                causes.extend(self.conditions(target, budget)?);
            }
        }
        Some(causes).filter(|causes| !causes.is_empty())
    }

    /// `None` for a statement that runs in every round.
    fn conditions(&self, statement: Id, budget: &mut Budget) -> Option<Vec<Test>> {
        self.0.guards(statement, budget).filter(|tests| !tests.is_empty())
    }

    fn literal(&self, id: Id) -> Option<Value> {
        let flow = self.0.code.flow;
        flow.values(id).first().copied().filter(|_| flow.syntax.is_literal(id))
    }

    /// Judges a comparison whose subject is a reply or a counter.
    fn compared(
        &self,
        (subject, ends, limit): Compare,
        budget: &mut Budget,
    ) -> Option<ExitCondition> {
        let flow = self.0.code.flow;
        let Some((class, part)) = self.0.reply(subject, budget) else {
            return (self.rounds(subject, flow.number(limit)?, budget)? >= HUGE_ROUNDS)
                .then_some(ExitCondition::HugeCount);
        };
        if self.0.is_counter(limit, budget) {
            return Some(ExitCondition::Cap);
        }
        // For the comparison, nil, false and '0' count as 0.
        let limit = match flow.values(limit) {
            [only] if only.is_falsy() || flow.texts.get(*only) == Some(b"0") => Some(0.0),
            _ => flow.number(limit),
        };
        let ends_at_nothing =
            limit.is_some_and(|limit| ends.holds(0.0, limit) && !ends.holds(1.0, limit));
        let ends_at_short_batch = part == Part::Length && ends.less;
        Some(match class {
            CommandClass::Scan if part == Part::Head && ends_at_nothing => ExitCondition::CursorEnd,
            _ if ends_at_nothing || ends_at_short_batch => empty_reply_condition(class),
            _ if ends.is_equality() && class != CommandClass::Counter => ExitCondition::Found,
            _ if part == Part::Length && class != CommandClass::Other => ExitCondition::Found,
            _ => ExitCondition::Cap,
        })
    }

    /// How many rounds a variable that moves by a constant step needs to get to `limit`.
    fn rounds(&self, counter: Id, limit: f64, budget: &mut Budget) -> Option<f64> {
        let (flow, syntax) = (self.0.code.flow, self.0.code.flow.syntax);
        let [(_, update)] = self.0.assignments(counter, budget)?[..] else { return None };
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
}

/// The condition of a loop that ends on an empty reply to a command of this class.
fn empty_reply_condition(class: CommandClass) -> ExitCondition {
    match class {
        CommandClass::Pop => ExitCondition::EmptyPop,
        CommandClass::Read | CommandClass::Remove => ExitCondition::EmptyRead,
        CommandClass::Counter => ExitCondition::Cap,
        CommandClass::Scan | CommandClass::Other => ExitCondition::Found,
    }
}
