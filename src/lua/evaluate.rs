//! Evaluates the nodes of a script until no cell of its [`Flow`] grows any more.

use super::budget::Budget;
use super::flow::{Cell, Flow, MAX_RESULTS};
use super::scope::Scopes;
use super::syntax::{Id, Kind, Operator, Syntax};
use super::text;
use super::value::{self, Builtin, Value};

/// Returns what it has found so far if the budget runs out.
pub fn solve<'a>(syntax: &'a Syntax<'a>, scopes: &'a Scopes, budget: &mut Budget) -> Flow<'a> {
    let mut flow = Flow::new(syntax, scopes);
    budget.begin_stage();
    while let Some(id) = flow.next_node() {
        flow.evaluate(id, budget);
        if flow.charge(budget).is_none() {
            break;
        }
    }
    flow
}

impl Flow<'_> {
    fn operand(&mut self, id: Id) -> Vec<Value> {
        self.read(Cell::Result(id, 0))
    }

    fn evaluate(&mut self, id: Id, budget: &mut Budget) -> Option<()> {
        let syntax = self.syntax;
        let values = match (syntax.kind(id), syntax.children(id)) {
            (Kind::Nil, _) => vec![Value::Nil],
            (Kind::Bool(truth), _) => vec![Value::Bool(truth)],
            (Kind::Number, _) => {
                vec![text::number(syntax.text(id)).map_or(Value::Unknown, Value::number)]
            }
            (Kind::String, _) => vec![self.texts.intern(&text::string(syntax.text(id)))],
            (Kind::Label, _) => vec![self.texts.intern(syntax.text(id))],
            (Kind::Table, _) => vec![Value::Table(id)],
            (Kind::Parentheses, &[inner]) => self.operand(inner),
            (Kind::Name, _) => match self.scopes.binding(id) {
                Some(variable) => self.read(Cell::Variable(variable)),
                None => {
                    let name = self.texts.intern(syntax.text(id));
                    self.index(&[Value::Builtin(Builtin::Globals)], &[name])
                }
            },
            (Kind::Index | Kind::Method, &[table, key]) => {
                let (tables, keys) = (self.operand(table), self.operand(key));
                self.index(&tables, &keys)
            }
            (Kind::Operation(operator), &[only]) => {
                self.operand(only).into_iter().map(|value| value::unary(operator, value)).collect()
            }
            (Kind::Operation(operator), &[left, right]) => {
                let (left, right) = (self.operand(left), self.operand(right));
                let mut values = value::binary(operator, &left, &right, &mut self.texts);
                if matches!(operator, Operator::Concat) {
                    let unknown = values.iter_mut().filter(|value| **value == Value::Unknown);
                    unknown.for_each(|value| *value = Value::Joined(id));
                }
                values
            }
            (Kind::Function | Kind::LocalFunction, _) => {
                if let Some(name) = syntax.function_name(id) {
                    self.store(name, &[Value::Function(id)]);
                }
                vec![Value::Function(id)]
            }
            (Kind::Call, _) => return self.call(id, budget),
            _ => return self.pass_on(id, budget),
        };
        self.write(Cell::Result(id, 0), &values);
        Some(())
    }

    /// Evaluates a node that moves values from one place to another.
    fn pass_on(&mut self, id: Id, budget: &mut Budget) -> Option<()> {
        let syntax = self.syntax;
        match (syntax.kind(id), syntax.children(id)) {
            (Kind::Assign | Kind::Local, _) => {
                for (n, target) in syntax.list(id, Kind::Targets).iter().enumerate() {
                    let values = self.read(self.nth(syntax.list(id, Kind::Expressions), n));
                    self.store(*target, &values);
                    self.charge(budget)?;
                }
            }
            (Kind::Return, _) => {
                for n in 0..MAX_RESULTS {
                    let values = self.read(self.nth(syntax.list(id, Kind::Expressions), n));
                    self.write(Cell::Return(syntax.owner(id), n), &values);
                }
            }
            (Kind::Vararg, _) => {
                for n in 0..MAX_RESULTS {
                    let values = self.read(Cell::Vararg(syntax.owner(id), n));
                    self.write(Cell::Result(id, n), &values);
                }
            }
            (Kind::Field(_), &[key, value]) => {
                let (keys, values) = (self.operand(key), self.operand(value));
                self.store_field(&[Value::Table(syntax.parent(id))], &keys, &values);
            }
            (Kind::Field(position), &[value]) => {
                let table = syntax.parent(id);
                let spreads =
                    syntax.is_multiple(value) && syntax.children(table).last() == Some(&id);
                for n in 0..if spreads { MAX_RESULTS } else { 1 } {
                    let values = self.read(Cell::Result(value, n));
                    self.store_field(
                        &[Value::Table(table)],
                        &[Value::number((position as usize + n) as f64)],
                        &values,
                    );
                }
            }
            (Kind::NumericClause, &[counter, ..]) => self.store(counter, &[Value::Unknown]),
            (Kind::GenericClause, _) => self.iterate(id),
            _ => {}
        }
        Some(())
    }

    fn iterate(&mut self, clause: Id) {
        let iterator = self.syntax.list(clause, Kind::Expressions);
        let by_pairs = self.read(self.nth(iterator, 0)).contains(&Value::Builtin(Builtin::Next));
        for (n, target) in self.syntax.list(clause, Kind::Targets).iter().enumerate() {
            let values = if by_pairs && n == 1 {
                let tables = self.read(self.nth(iterator, 1));
                self.index(&tables, &[Value::Unknown])
            } else {
                vec![Value::Unknown]
            };
            self.store(*target, &values);
        }
    }

    fn store(&mut self, target: Id, values: &[Value]) {
        if let Some(variable) = self.scopes.binding(target) {
            self.write(Cell::Variable(variable), values);
        } else if let &[table, key] = self.syntax.children(target) {
            let (tables, keys) = (self.operand(table), self.operand(key));
            self.store_field(&tables, &keys, values);
        } else {
            let name = self.texts.intern(self.syntax.text(target));
            self.store_field(&[Value::Builtin(Builtin::Globals)], &[name], values);
        }
    }
}
