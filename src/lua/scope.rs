//! Resolves each name to its local variable.

use foldhash::HashMap;

use super::budget::Budget;
use super::syntax::{Id, Kind, ROOT, Syntax};

pub type VariableId = usize;

pub struct Scopes {
    /// For each node that is a local name, its variable.
    bindings: Vec<Option<VariableId>>,
    variables: Vec<Variable>,
    parameters: HashMap<Id, Vec<VariableId>>,
}

pub struct Variable {
    /// The node that declares it.
    pub declaration: Id,
    /// Its position, if the declaration is a function.
    pub parameter: Option<usize>,
    /// The names through which it is assigned after that.
    pub writes: Vec<Id>,
    /// An inner function uses it.
    captured: bool,
}

impl Scopes {
    pub fn resolve(syntax: &Syntax, budget: &mut Budget) -> Option<Self> {
        let bindings = vec![None; syntax.node_count()];
        let scopes = Self { bindings, variables: Vec::new(), parameters: HashMap::default() };
        let mut resolver = Resolver {
            syntax,
            scopes,
            visible: HashMap::default(),
            declared: Vec::new(),
            marks: Vec::new(),
        };
        let mut next = ROOT;
        for &id in &syntax.bottom_up {
            budget.spend(1)?;
            while next <= id {
                resolver.enter(next);
                next += 1;
            }
            resolver.leave(id);
        }
        Some(resolver.scopes)
    }

    pub fn binding(&self, name: Id) -> Option<VariableId> {
        self.bindings[name]
    }

    pub fn variable(&self, name: Id) -> Option<&Variable> {
        self.binding(name).map(|id| &self.variables[id])
    }

    /// A function's named parameters, `self` included.
    pub fn parameters(&self, function: Id) -> &[VariableId] {
        self.parameters.get(&function).map_or(&[], Vec::as_slice)
    }
}

struct Resolver<'a> {
    syntax: &'a Syntax<'a>,
    scopes: Scopes,
    /// The variables of each name, innermost last.
    visible: HashMap<&'a [u8], Vec<VariableId>>,
    declared: Vec<&'a [u8]>,
    /// How many names were declared when each open scope began.
    marks: Vec<usize>,
}

impl<'a> Resolver<'a> {
    fn enter(&mut self, id: Id) {
        let syntax = self.syntax;
        match syntax.kind(id) {
            Kind::LocalFunction => self.declare_all(syntax.function_name(id).as_slice(), id),
            Kind::Parameters => self.declare_parameters(id),
            Kind::Name => self.look_up(id),
            _ => {}
        }
        if self.opens_scope(id) {
            self.marks.push(self.declared.len());
        }
    }

    /// A declaration takes effect after its statement: the right side of `local x = x` is the outer
    /// `x`.
    fn leave(&mut self, id: Id) {
        let syntax = self.syntax;
        let parent = syntax.parent(id);
        match syntax.kind(id) {
            Kind::Assign if syntax.kind(parent) == Kind::Local => {
                self.declare_all(syntax.list(id, Kind::Targets), parent);
            }
            Kind::Assign => {
                syntax.list(id, Kind::Targets).iter().for_each(|name| self.assign(*name, id))
            }
            Kind::Function => {
                syntax.function_name(id).into_iter().for_each(|name| self.assign(name, id))
            }
            Kind::Local | Kind::GenericClause => {
                self.declare_all(syntax.list(id, Kind::Targets), id)
            }
            Kind::NumericClause => {
                self.declare_all(syntax.children(id).get(..1).unwrap_or_default(), id)
            }
            _ => {}
        }
        if self.opens_scope(id) {
            let mark = self.marks.pop().unwrap_or_default();
            for name in self.declared.drain(mark..) {
                self.visible.get_mut(name).and_then(Vec::pop);
            }
        }
    }

    fn opens_scope(&self, id: Id) -> bool {
        match self.syntax.kind(id) {
            // The condition after `until` sees the body's locals.
            Kind::Block => self.syntax.kind(self.syntax.parent(id)) != Kind::Repeat,
            kind => matches!(kind, Kind::Repeat | Kind::For | Kind::Function | Kind::LocalFunction),
        }
    }

    fn look_up(&mut self, name: Id) {
        let found =
            self.visible.get(self.syntax.text(name)).and_then(|stack| stack.last().copied());
        self.scopes.bindings[name] = found;
        if let Some(variable) = found.map(|id| &mut self.scopes.variables[id]) {
            variable.captured |= self.syntax.owner(name) != self.syntax.owner(variable.declaration);
        }
    }

    fn assign(&mut self, name: Id, statement: Id) {
        let Some(id) = self.scopes.binding(name) else { return };
        let variable = &mut self.scopes.variables[id];
        let in_same_block = self.syntax.kind(variable.declaration) == Kind::Local
            && self.syntax.parent(variable.declaration) == self.syntax.parent(statement);
        if in_same_block && !variable.captured && self.syntax.kind(statement) == Kind::Assign {
            // Nothing can see the old value again, so this counts as a new variable.
            let declaration = variable.declaration;
            self.declare_all(&[name], declaration);
        } else {
            variable.writes.push(name);
        }
    }

    fn declare_parameters(&mut self, list: Id) {
        let syntax = self.syntax;
        let function = syntax.parent(list);
        let is_method =
            syntax.function_name(function).is_some_and(|name| syntax.kind(name) == Kind::Method);
        let named = syntax.children(list).iter().filter(|id| syntax.kind(**id) == Kind::Name);
        let names =
            is_method.then_some(&b"self"[..]).into_iter().chain(named.map(|id| syntax.text(*id)));
        let parameters =
            names.enumerate().map(|(at, name)| self.declare(name, function, Some(at))).collect();
        self.scopes.parameters.insert(function, parameters);
    }

    fn declare_all(&mut self, names: &[Id], declaration: Id) {
        for &name in names.iter().filter(|id| self.syntax.kind(**id) == Kind::Name) {
            self.scopes.bindings[name] =
                Some(self.declare(self.syntax.text(name), declaration, None));
        }
    }

    fn declare(&mut self, name: &'a [u8], declaration: Id, parameter: Option<usize>) -> VariableId {
        let id = self.scopes.variables.len();
        self.scopes.variables.push(Variable {
            declaration,
            parameter,
            writes: Vec::new(),
            captured: false,
        });
        self.visible.entry(name).or_default().push(id);
        self.declared.push(name);
        id
    }
}
