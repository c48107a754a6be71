//! Finds the places where a script names a command, or a function to register.

use foldhash::{HashMap, HashSet};

use super::Word;
use super::budget::Budget;
use super::flow::{ArgRef, Callee, Cell, Flow, MAX_RESULTS};
use super::syntax::{Id, Kind};
use super::value::Value;

/// No command or subcommand is longer, and the result must stay small.
const MAX_WORD_LEN: usize = 128;

/// The first two arguments of a call to Redis, traced back to where they are written.
///
/// Given `function run(...) return redis.call(...) end`, each `run('GET', k)` is a site of its own.
/// So it has its own line, and does not mix with the other uses of `run`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallSite {
    pub name: ArgRef,
    pub first: ArgRef,
}

/// The sites of every call to `target`, in source order.
pub fn sites(flow: &Flow, target: Callee, budget: &mut Budget) -> Vec<CallSite> {
    let mut callers: HashMap<Id, Vec<ArgRef>> = HashMap::default();
    let mut pending = Vec::new();
    for invocation in &flow.invocations {
        let arguments = invocation.arguments;
        if let Callee::Function(function) = invocation.target {
            callers.entry(function).or_default().push(arguments);
        } else if invocation.target == target {
            pending.push(CallSite { name: arguments, first: arguments.plus(1) });
        }
    }
    let mut seen = HashSet::default();
    let mut sites = Vec::new();
    while let Some(site) = pending.pop() {
        if !seen.insert(site) {
            continue;
        }
        if let Some((function, name)) = parameter(flow, site.name)
            && let Some(callers) = callers.get(&function)
            && budget.spend(callers.len()).is_some()
        {
            let first = parameter(flow, site.first).filter(|(owner, _)| *owner == function);
            pending.extend(callers.iter().map(|caller| CallSite {
                name: caller.plus(name),
                first: first.map_or(site.first, |(_, position)| caller.plus(position)),
            }));
        } else {
            sites.push(site);
        }
    }
    sites.sort_by_key(|site| (site.name, site.first));
    sites
}

/// The words that an argument can be. `None` means that the argument is absent.
pub fn words(flow: &Flow, arg: ArgRef) -> Vec<Option<Word>> {
    let Some(values) = flow.argument(arg).map(|cell| flow.peek(cell)) else { return vec![None] };
    let given = values.iter().filter(|value| !value.is_falsy());
    let mut words: Vec<_> = given.map(|value| Some(word(flow, *value))).collect();
    words.dedup();
    match (words.is_empty(), values.is_empty()) {
        (false, _) => words,
        (true, false) => vec![None],
        (true, true) => vec![Some(Word::Unknown)],
    }
}

pub fn word(flow: &Flow, value: Value) -> Word {
    match value {
        Value::Argv(n) => Word::Argv(n),
        Value::Key(n) => Word::Key(n),
        _ => {
            let text = flow.texts.get(value).filter(|text| text.len() <= MAX_WORD_LEN);
            text.map_or(Word::Unknown, |text| Word::Literal(text.into()))
        }
    }
}

/// The function and the position, if the argument is a parameter passed on as it came.
fn parameter(flow: &Flow, arg: ArgRef) -> Option<(Id, usize)> {
    let Cell::Result(id, n @ 0..MAX_RESULTS) = flow.argument(arg)? else {
        return None;
    };
    if flow.syntax.kind(id) == Kind::Vararg {
        let function = flow.syntax.owner(id);
        return Some((function, flow.scopes.parameters(function).len() + n));
    }
    let variable = flow.scopes.variable(id).filter(|variable| variable.writes.is_empty())?;
    Some((variable.declaration, variable.parameter?))
}
