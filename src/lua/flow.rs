//! Stores the values that each expression can hold, on any path through the script.
//!
//! Values live in cells that only grow, up to a cap. A node is evaluated once, and again whenever a
//! cell that it has read grows, so the work is about linear and nothing recurses.

use std::collections::{BTreeSet, VecDeque};
use std::mem::{replace, take};

use foldhash::HashMap;

use super::budget::Budget;
use super::scope::{Scopes, VariableId};
use super::syntax::{Id, Kind, ROOT, Syntax};
use super::value::{Builtin, Part, Texts, Value};

/// How many results of a call, or values of `...`, are followed.
pub const MAX_RESULTS: usize = 4;
const MAX_VALUES: usize = 128;
const BYTES_PER_STEP: usize = 8;
/// Storing a value costs this many steps, so that the budget bounds memory too.
const STEPS_PER_STORED_VALUE: usize = 6;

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
    /// Holds `Unknown` once the table has been given a field whose key is not constant.
    Computed(Value),
    /// The functions stored under a key in any table, for objects that cannot be followed.
    Methods(Value),
}

/// A call, with one thing that it can reach.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Invocation {
    /// The first argument that the target gets: in `pcall(f, x)`, `f` gets the second.
    pub arguments: ArgRef,
    pub target: Callee,
}

/// An argument of a call, counted from 0. In `t:f(x)` the first is `t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ArgRef {
    pub call: Id,
    pub position: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callee {
    Redis,
    Register,
    Load,
    Error,
    Assert,
    Function(Id),
}

impl ArgRef {
    pub fn plus(self, n: usize) -> Self {
        Self { position: self.position + n, ..self }
    }
}

#[derive(Default, Clone)]
struct Contents {
    values: Vec<Value>,
    /// The nodes to evaluate again when `values` grows.
    readers: Vec<Id>,
}

impl<'a> Flow<'a> {
    /// Every cell is empty, and every node waits to be evaluated.
    pub fn new(syntax: &'a Syntax<'a>, scopes: &'a Scopes) -> Self {
        Self {
            syntax,
            scopes,
            texts: Texts::default(),
            invocations: BTreeSet::new(),
            cells: vec![Contents::default(); syntax.node_count()],
            others: HashMap::default(),
            queue: syntax.bottom_up.iter().copied().collect(),
            queued: vec![true; syntax.node_count()],
            current: ROOT,
            steps: 0,
        }
    }

    /// The next node to evaluate. It becomes a reader of the cells that are read from now on.
    pub fn next_node(&mut self) -> Option<Id> {
        self.current = self.queue.pop_front()?;
        self.queued[self.current] = false;
        Some(self.current)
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

    /// Where an argument's values are, if the call can have that many.
    pub fn argument(&self, arg: ArgRef) -> Option<Cell> {
        let callee = *self.syntax.children(arg.call).first()?;
        let listed = self.syntax.list(arg.call, Kind::Arguments);
        match (self.syntax.kind(callee), arg.position) {
            (Kind::Method, 0) => self.nth(self.syntax.children(callee), 0),
            (Kind::Method, position) => self.nth(listed, position - 1),
            (_, position) => self.nth(listed, position),
        }
    }

    pub fn argument_values(&self, arg: ArgRef) -> &[Value] {
        self.argument(arg).map_or(&[], |cell| self.peek(cell))
    }

    /// What the calls among these nodes can reach.
    pub fn invocations_in(&self, nodes: std::ops::Range<Id>) -> impl Iterator<Item = &Invocation> {
        let least =
            |call| Invocation { arguments: ArgRef { call, position: 0 }, target: Callee::Redis };
        self.invocations.range(least(nodes.start)..least(nodes.end))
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
            push(&mut contents.readers, self.current);
        }
        self.steps += 1 + contents.values.len();
        contents.values.clone()
    }

    pub fn write(&mut self, cell: Cell, values: &[Value]) {
        if values.is_empty() {
            return;
        }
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
                push(&mut contents.values, if full { Value::Overflow } else { *value });
                self.steps += STEPS_PER_STORED_VALUE;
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

    fn index_one(&mut self, table: Value, key: Value, found: &mut Vec<Value>) {
        let name = self.texts.get(key);
        match table {
            Value::Nil | Value::Bool(_) => {}
            Value::Builtin(Builtin::Argv) => {
                found.push(key.as_position().map_or(Value::AnyArgv, Value::Argv))
            }
            Value::Builtin(Builtin::Keys) => {
                found.push(key.as_position().map_or(Value::AnyKey, Value::Key))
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

/// Most cells hold one value and have one reader, for which `Vec` would reserve room for four.
fn push<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.push(item);
}

/// The keys, or one unknown key where there would be too many pairs to try.
fn distinct_keys<'k>(tables: &[Value], keys: &'k [Value]) -> &'k [Value] {
    if tables.len() * keys.len() > MAX_VALUES + 1 { &[Value::Unknown] } else { keys }
}
