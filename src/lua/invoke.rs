//! Follows values into and out of function calls.

use super::budget::Budget;
use super::flow::{ArgRef, Callee, Cell, Flow, Invocation, MAX_RESULTS};
use super::syntax::{Id, Kind};
use super::value::{Builtin, Part, Value};

impl Flow<'_> {
    pub(super) fn call(&mut self, call: Id, budget: &mut Budget) -> Option<()> {
        let mut callees = self.read(self.nth(self.syntax.children(call), 0));
        let mut arguments = ArgRef { call, position: 0 };
        // Outside a list, only a call's first result is used.
        let parent = self.syntax.kind(self.syntax.parent(call));
        let is_listed = matches!(parent, Kind::Arguments | Kind::Expressions | Kind::Field(_));
        let results = if is_listed { MAX_RESULTS } else { 1 };
        // Each `pcall` takes an argument off the front and puts a status before the results.
        for statuses in 0..MAX_RESULTS {
            for &callee in &callees {
                self.record(callee, arguments, budget);
                for n in statuses..results {
                    let values = self.result(callee, arguments, n - statuses);
                    self.write(Cell::Result(call, n), &values);
                }
                self.charge(budget)?;
            }
            let taken = if callees.contains(&Value::Builtin(Builtin::Pcall)) {
                1
            } else if callees.contains(&Value::Builtin(Builtin::Xpcall)) {
                2
            } else {
                return Some(());
            };
            callees = self.read_argument(arguments);
            arguments = arguments.plus(taken);
        }
        budget.give_up("it nests pcall too deeply to follow");
        Some(())
    }

    fn read_argument(&mut self, arg: ArgRef) -> Vec<Value> {
        self.read(self.argument(arg))
    }

    /// Records the call, and passes its arguments to the callee.
    fn record(&mut self, callee: Value, arguments: ArgRef, budget: &mut Budget) {
        let target = match callee {
            Value::Function(function) => {
                self.bind(function, |flow, n| flow.read_argument(arguments.plus(n)));
                Callee::Function(function)
            }
            Value::Builtin(Builtin::Register) => {
                self.register(arguments);
                Callee::Register
            }
            Value::Builtin(Builtin::RedisCall) => Callee::Redis,
            Value::Builtin(Builtin::Load) => Callee::Load,
            Value::Builtin(Builtin::Error) => Callee::Error,
            Value::Builtin(Builtin::Assert) => Callee::Assert,
            Value::Builtin(Builtin::Insert) => {
                let tables = self.read_argument(arguments);
                // The value comes last, with or without a position before it.
                let values = [1, 2].map(|n| self.read_argument(arguments.plus(n))).concat();
                return self.store_field(&tables, &[Value::Unknown], &values);
            }
            Value::Overflow => return budget.give_up("a call in it can reach too many functions"),
            _ => return,
        };
        self.invocations.insert(Invocation { arguments, target });
    }

    fn bind(&mut self, function: Id, mut argument: impl FnMut(&mut Self, usize) -> Vec<Value>) {
        let named =
            self.scopes.parameters(function).iter().map(|variable| Cell::Variable(*variable));
        let last = self.syntax.list(function, Kind::Parameters).last();
        let spreads = last.is_some_and(|id| self.syntax.kind(*id) == Kind::Vararg);
        let rest = (0..if spreads { MAX_RESULTS } else { 0 }).map(|n| Cell::Vararg(function, n));
        for (n, cell) in named.chain(rest).enumerate() {
            let values = argument(self, n);
            self.write(cell, &values);
        }
    }

    /// Redis calls a registered function with its keys and its arguments.
    fn register(&mut self, arguments: ArgRef) {
        let (options, key) = (self.read_argument(arguments), self.texts.intern(b"callback"));
        for callback in
            [self.index(&options, &[key]), self.read_argument(arguments.plus(1))].concat()
        {
            if let Value::Function(function) = callback {
                let given = [Builtin::Keys, Builtin::Argv].map(Value::Builtin);
                self.bind(function, |_, n| vec![given.get(n).copied().unwrap_or(Value::Nil)]);
            }
        }
    }

    /// The nth result of calling `callee`.
    fn result(&mut self, callee: Value, arguments: ArgRef, n: usize) -> Vec<Value> {
        let builtin = match callee {
            Value::Builtin(builtin) => builtin,
            Value::Function(function) => {
                // Attribute a reply to this call, since only here is a wrapper's command known.
                let attribute = |value| match value {
                    Value::Reply(_, part) => Value::Reply(arguments.call, part),
                    other => other,
                };
                return self.read(Cell::Return(function, n)).into_iter().map(attribute).collect();
            }
            Value::Nil => return Vec::new(),
            _ => return vec![Value::Unknown],
        };
        match (builtin, n) {
            (Builtin::RedisCall, 0) => vec![Value::Reply(arguments.call, Part::Whole)],
            (Builtin::Pcall | Builtin::Xpcall, 1..) => Vec::new(),
            (Builtin::Pairs, 0) => vec![Value::Builtin(Builtin::Next)],
            (Builtin::Pairs, 1) | (Builtin::Assert, 0) => self.read_argument(arguments),
            (Builtin::Unpack, _) => {
                let key = |start: Value| match start {
                    Value::Nil => Value::number((1 + n) as f64),
                    _ => start
                        .as_number()
                        .map_or(Value::Unknown, |start| Value::number(start + n as f64)),
                };
                let keys: Vec<_> =
                    self.read_argument(arguments.plus(1)).into_iter().map(key).collect();
                let tables = self.read_argument(arguments);
                self.index(&tables, &keys)
            }
            (Builtin::RawGet | Builtin::Remove, 0) => {
                let (tables, keys) =
                    (self.read_argument(arguments), self.read_argument(arguments.plus(1)));
                self.index(&tables, &keys)
            }
            (Builtin::Next, 0) => {
                let tables = self.read_argument(arguments).into_iter();
                tables
                    .map(
                        |table| {
                            if matches!(table, Value::Reply(..)) { table } else { Value::Unknown }
                        },
                    )
                    .collect()
            }
            (
                Builtin::Lower
                | Builtin::Upper
                | Builtin::Reverse
                | Builtin::ToNumber
                | Builtin::ToString,
                0,
            ) => self
                .read_argument(arguments)
                .into_iter()
                .map(|value| self.texts.convert(builtin, value))
                .collect(),
            (_, 0) | (Builtin::Next | Builtin::Assert | Builtin::Load, _) => vec![Value::Unknown],
            _ => vec![Value::Nil],
        }
    }
}
