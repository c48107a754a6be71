//! Finds the values that each expression can hold, on any path through the script.
//!
//! Values live in cells that only grow, up to a cap. A node is evaluated once, and again whenever a
//! cell that it has read grows, so the work is about linear and nothing recurses.

use std::collections::{BTreeSet, VecDeque};
use std::mem::{replace, take};

use foldhash::HashMap;

use super::budget::Budget;
use super::invoke::Invocation;
use super::scope::{Scopes, VariableId};
use super::syntax::{Id, Kind, ROOT, Syntax};
use super::text;
use super::value::{self, Builtin, Part, Texts, Value};

/// How many results of a call, or values of `...`, are followed.
pub const MAX_RESULTS: usize = 4;
const MAX_VALUES: usize = 128;
const BYTES_PER_STEP: usize = 8;

pub struct Flow<'a> {
    pub syntax: &'a Syntax<'a>,
    pub scopes: &'a Scopes,
    pub texts: Texts,
    pub invocations: BTreeSet<Invocation>,
    /// The first value of each node, then the cells of `others`.
    cells: Vec<Contents>,
    others: HashMap<Cell, usize>,
    queue: VecDeque<Id>,
    queued: Vec<bool>,
    current: Id,
    /// Work done since the budget was last charged.
    steps: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell {
    /// The nth value of an expression.
    Result(Id, usize),
    Variable(VariableId),
    /// The nth value of a function's `...`.
    Vararg(Id, usize),
    /// The nth value that a function returns.
    Return(Id, usize),
    /// A table's field under a constant key.
    Field(Value, Value),
    /// All that a table holds, under any key.
    Elements(Value),
    /// Unknown, once a table has been given a field whose key is not constant.
    Computed(Value),
    /// The functions stored under a key in any table, for objects that cannot be followed.
    Methods(Value),
}

#[derive(Default, Clone)]
struct Contents {
    values: Vec<Value>,
    /// The nodes to evaluate again when `values` grows.
    readers: Vec<Id>,
}

impl<'a> Flow<'a> {
    /// Gives what it has found so far if the budget runs out.
    pub fn solve(syntax: &'a Syntax<'a>, scopes: &'a Scopes, budget: &mut Budget) -> Self {
        let mut flow = Self {
            syntax,
            scopes,
            texts: Texts::default(),
            invocations: BTreeSet::new(),
            cells: vec![Contents::default(); syntax.nodes.len()],
            others: HashMap::default(),
            queue: syntax.bottom_up.iter().copied().collect(),
            queued: vec![true; syntax.nodes.len()],
            current: ROOT,
            steps: 0,
        };
        budget.begin_stage();
        while let Some(id) = flow.queue.pop_front() {
            flow.queued[id] = false;
            flow.current = id;
            flow.evaluate(id, budget);
            if flow.charge(budget).is_none() {
                break;
            }
        }
        flow
    }

    pub fn values(&self, id: Id) -> &[Value] {
        &self.cells[id].values
    }

    /// The expression's value, if it can have only one and that is a number.
    pub fn number(&self, id: Id) -> Option<f64> {
        match self.values(id) {
            [only] => only.as_number(),
            _ => None,
        }
    }

    pub fn peek(&self, cell: Cell) -> &[Value] {
        match cell {
            Cell::Result(id, 0) => self.values(id),
            _ => self.others.get(&cell).map_or(&[], |index| &self.cells[*index].values),
        }
    }

    /// Where the nth value of a list of expressions is, if the list can have that many.
    pub fn nth(&self, list: &[Id], n: usize) -> Option<Cell> {
        match list.get(n) {
            Some(id) => Some(Cell::Result(*id, 0)),
            None => {
                let last = list.last().filter(|id| self.syntax.is_multiple(**id))?;
                Some(Cell::Result(*last, n + 1 - list.len()))
            }
        }
    }

    /// Reads a cell for the node being evaluated. No cell at all is `nil`.
    pub fn read(&mut self, cell: impl Into<Option<Cell>>) -> Vec<Value> {
        let index = match cell.into() {
            None => return vec![Value::Nil],
            Some(Cell::Result(_, MAX_RESULTS..)) => return vec![Value::Unknown],
            Some(cell) => self.locate(cell),
        };
        let contents = &mut self.cells[index];
        if contents.readers.last() != Some(&self.current) {
            contents.readers.push(self.current);
        }
        self.steps += 1 + contents.values.len();
        contents.values.clone()
    }

    pub fn write(&mut self, cell: Cell, values: &[Value]) {
        let index = self.locate(cell);
        let contents = &mut self.cells[index];
        let before = contents.values.len();
        self.steps += values.len();
        for value in values {
            if contents.values.len() > MAX_VALUES {
                break;
            }
            if !contents.values.contains(value) {
                let full = contents.values.len() == MAX_VALUES;
                contents.values.push(if full { Value::Overflow } else { *value });
            }
        }
        if contents.values.len() > before {
            for reader in contents.readers.drain(..) {
                if !replace(&mut self.queued[reader], true) {
                    self.queue.push_back(reader);
                }
            }
        }
    }

    /// The values of `table[key]`.
    pub fn index(&mut self, tables: &[Value], keys: &[Value]) -> Vec<Value> {
        let mut found = Vec::new();
        for &table in tables {
            for &key in distinct_keys(tables, keys) {
                self.steps += 1;
                self.index_one(table, key, &mut found);
            }
        }
        found
    }

    /// Follows `table[key] = value`.
    pub fn store_field(&mut self, tables: &[Value], keys: &[Value], values: &[Value]) {
        let keys = distinct_keys(tables, keys);
        let is_computed = keys.iter().any(|key| !key.is_constant());
        let keys = keys.iter().filter(|key| key.is_constant());
        for &table in
            tables.iter().filter(|table| matches!(table, Value::Table(_) | Value::Builtin(_)))
        {
            self.write(Cell::Elements(table), values);
            if is_computed {
                self.write(Cell::Computed(table), &[Value::Unknown]);
            }
            keys.clone().for_each(|key| self.write(Cell::Field(table, *key), values));
        }
        for &function in values.iter().filter(|value| matches!(value, Value::Function(_))) {
            keys.clone().for_each(|key| self.write(Cell::Methods(*key), &[function]));
        }
    }

    /// Charges the budget with the work done so far.
    pub fn charge(&mut self, budget: &mut Budget) -> Option<()> {
        budget.spend(1 + take(&mut self.steps) + take(&mut self.texts.handled) / BYTES_PER_STEP)
    }

    fn locate(&mut self, cell: Cell) -> usize {
        match cell {
            Cell::Result(id, 0) => id,
            _ => *self.others.entry(cell).or_insert_with(|| {
                self.cells.push(Contents::default());
                self.cells.len() - 1
            }),
        }
    }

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
                value::binary(operator, &left, &right, &mut self.texts)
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
                        &[Value::number((position + n) as f64)],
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

    fn index_one(&mut self, table: Value, key: Value, found: &mut Vec<Value>) {
        let name = self.texts.get(key);
        match table {
            Value::Nil | Value::Bool(_) => {}
            Value::Builtin(Builtin::Argv) => {
                found.push(key.as_position().map_or(Value::Unknown, Value::Argv))
            }
            Value::Builtin(Builtin::Keys) => {
                found.push(key.as_position().map_or(Value::Unknown, Value::Key))
            }
            Value::Builtin(Builtin::Redis) if !key.is_constant() => {
                found.push(Value::Builtin(Builtin::RedisCall))
            }
            Value::Builtin(builtin) => match name.and_then(|name| builtin.member(name)) {
                Some(member) => found.push(member),
                None => {
                    found.push(Value::Unknown);
                    found.extend(self.read(Cell::Field(table, key)));
                }
            },
            Value::Table(_) if name.is_some() => {
                found.extend(self.read(Cell::Field(table, key)));
                found.extend(self.read(Cell::Computed(table)));
            }
            // Appending to a list leaves its first elements as they are.
            Value::Table(_) if key.is_constant() => {
                found.extend(self.read(Cell::Field(table, key)))
            }
            Value::Table(_) => found.extend(self.read(Cell::Elements(table))),
            Value::Reply(call, part) => {
                let is_head = part == Part::Whole && key.as_position() == Some(1);
                found.push(Value::Reply(call, if is_head { Part::Head } else { Part::Element }));
            }
            Value::Text(_) | Value::Argv(_) | Value::Key(_) => {
                found.push(
                    name.and_then(|name| Builtin::Strings.member(name)).unwrap_or(Value::Unknown),
                );
            }
            _ => {
                found.push(Value::Unknown);
                found.extend(self.read(Cell::Methods(key)));
            }
        }
    }
}

/// The keys, or one unknown key where there would be too many pairs to try.
fn distinct_keys<'k>(tables: &[Value], keys: &'k [Value]) -> &'k [Value] {
    if tables.len() * keys.len() > MAX_VALUES + 1 { &[Value::Unknown] } else { keys }
}
