//! Runs the stages, and gathers what they find into one [`Analysis`] of bounded size.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::budget::Budget;
use super::calls::{self, CallSite};
use super::code::ScriptCode;
use super::flow::{Callee, Cell, Flow};
use super::key_uses::KeyUseFinder;
use super::scope::Scopes;
use super::syntax::{Id, ROOT, Syntax};
use super::value::Value;
use super::{
    Analysis, Call, KeyUse, Loop, LoopKind, Word, Write, evaluate, key_uses, loops, text, writes,
};

/// Distinct command names in one script: more than any server has.
const MAX_NAMES: usize = 1024;
/// Distinct first arguments of one command. Further ones are reported as one unknown.
const MAX_FIRSTS: usize = 32;
const MAX_LOOPS_OF_A_KIND: usize = 16;
const MAX_KEY_USES: usize = 256;
/// Further ones are reported as one unknown.
const MAX_WRITES: usize = 256;
const MAX_FUNCTIONS: usize = 1024;
/// The facts in all the functions of a library together.
const MAX_FUNCTION_FACTS: usize = 32_768;

pub fn summarise(source: &[u8], budget: &mut Budget) -> Analysis {
    let mut analysis = read(source, budget).unwrap_or_default();
    analysis.no_writes = text::declares_no_writes(source);
    analysis.unchecked = budget.unchecked();
    for (_, function) in &mut analysis.functions {
        function.no_writes |= analysis.no_writes;
        function.unchecked = analysis.unchecked;
    }
    analysis
}

/// One result of the analysis. [`Facts`] groups them by the function that contains them.
enum Fact {
    Call(Call),
    Loop(Loop),
    KeyUse(KeyUse),
    Write(Write),
}

type Facts = HashMap<Id, Vec<(Id, Fact)>>;

/// What is registered under one name.
struct Registration {
    callbacks: Vec<Id>,
    no_writes: bool,
}

fn read(source: &[u8], budget: &mut Budget) -> Option<Analysis> {
    let syntax = Syntax::parse(source, budget)?;
    let scopes = Scopes::resolve(&syntax, budget)?;
    let flow = evaluate::solve(&syntax, &scopes, budget);
    let facts = facts(&flow, budget);
    let mut analysis = gather(facts.values().flatten().collect(), budget);
    budget.begin_stage();
    if add_functions(&mut analysis, &flow, &facts, budget).is_none() {
        budget.give_up("it registers too many functions to analyse each");
    }
    Some(analysis)
}

fn facts(flow: &Flow, budget: &mut Budget) -> Facts {
    let syntax = flow.syntax;
    let line = |id: Id| syntax.line(id);
    let mut facts = Facts::default();
    let mut add = |id, fact| facts.entry(syntax.owner(id)).or_default().push((id, fact));

    budget.begin_stage();
    let sites = calls::sites(flow, Callee::Redis, budget);
    budget.begin_stage();
    for &site in &sites {
        let Some(calls) = calls_at(flow, site, budget) else { break };
        calls.into_iter().for_each(|call| add(site.name.call, Fact::Call(call)));
    }
    let (code, mut scans_to_end) = (ScriptCode::new(flow, &sites), false);
    // In a broken tree, a loop may have lost its exit.
    if !syntax.has_error {
        budget.begin_stage();
        for (id, kind) in loops::unbounded(&code, budget) {
            scans_to_end |= kind == LoopKind::FullScan;
            add(id, Fact::Loop(Loop { line: line(id), kind }));
        }
    }
    budget.begin_stage();
    if let Some(finder) = KeyUseFinder::new(&code, scans_to_end, budget) {
        for (id, found) in key_uses::find(&finder, budget).unwrap_or_default() {
            add(id, Fact::KeyUse(found));
        }
        budget.begin_stage();
        for (id, found) in writes::find(&finder, budget).unwrap_or_default() {
            add(id, Fact::Write(found));
        }
    }
    for site in calls::sites(flow, Callee::Load, budget) {
        let (id, values) = (site.name.call, flow.argument_values(site.name));
        for value in if values.is_empty() { &[Value::Unknown] } else { values } {
            let chunk = flow.texts.get(*value).filter(|_| budget.spend_chunk().is_some());
            let Some(loaded) = chunk.and_then(|chunk| read(chunk, budget)) else {
                budget.give_up("it runs code that it builds at run time");
                continue;
            };
            let line = line(id);
            for call in loaded.calls {
                add(id, Fact::Call(Call { line, ..call }));
            }
            for found in loaded.loops {
                add(id, Fact::Loop(Loop { line, ..found }));
            }
            for found in loaded.key_uses {
                add(id, Fact::KeyUse(KeyUse { line, ..found }));
            }
            loaded.writes.into_iter().for_each(|found| add(id, Fact::Write(found)));
        }
    }
    facts
}

fn calls_at(flow: &Flow, site: CallSite, budget: &mut Budget) -> Option<Vec<Call>> {
    if flow.argument_values(site.name).contains(&Value::Overflow) {
        budget.give_up("a call in it can name too many commands");
    }
    let line = flow.syntax.line(site.name.call);
    let (names, mut firsts) = (calls::words(flow, site.name), calls::words(flow, site.first));
    if names.len() * firsts.len() > MAX_NAMES {
        firsts = vec![Some(Word::Unknown)];
    }
    // The calls are kept, so each counts as several steps.
    budget.spend(8 * names.len() * firsts.len())?;
    let names = names.into_iter().map(|name| name.unwrap_or(Word::Unknown));
    let pairs =
        names.flat_map(|name| firsts.iter().map(move |first| (name.clone(), first.clone())));
    Some(pairs.map(|(name, first)| Call { line, name, first }).collect())
}

fn gather(mut facts: Vec<&(Id, Fact)>, budget: &mut Budget) -> Analysis {
    facts.sort_by_key(|(id, _)| *id);
    let mut analysis = Analysis::default();
    let mut firsts_by_name: HashMap<&Word, Vec<Option<Word>>> = HashMap::default();
    for (_, fact) in facts {
        match fact {
            Fact::Call(call) => {
                if firsts_by_name.len() == MAX_NAMES && !firsts_by_name.contains_key(&call.name) {
                    budget.give_up("it names too many commands");
                    continue;
                }
                let firsts = firsts_by_name.entry(&call.name).or_default();
                let first = if firsts.len() < MAX_FIRSTS {
                    call.first.clone()
                } else {
                    Some(Word::Unknown)
                };
                if !firsts.contains(&call.first) && !firsts.contains(&first) {
                    firsts.push(first.clone());
                    analysis.calls.push(Call { line: call.line, name: call.name.clone(), first });
                }
            }
            Fact::KeyUse(found) => {
                let known = &mut analysis.key_uses;
                let is_same = |it: &KeyUse| {
                    (&it.name, &it.expiry, &it.keys) == (&found.name, &found.expiry, &found.keys)
                };
                if known.len() == MAX_KEY_USES {
                    budget.give_up("it deletes keys in too many ways");
                } else if !known.iter().any(is_same) {
                    known.push(found.clone());
                }
            }
            Fact::Write(found) => {
                let known = &mut analysis.writes;
                if known.len() <= MAX_WRITES && !known.contains(found) {
                    known.push(if known.len() < MAX_WRITES {
                        found.clone()
                    } else {
                        Write::UNKNOWN
                    });
                }
            }
            Fact::Loop(found) => {
                let alike = analysis.loops.iter().filter(|known| known.kind == found.kind).count();
                if alike < MAX_LOOPS_OF_A_KIND && !analysis.loops.contains(found) {
                    analysis.loops.push(found.clone());
                }
            }
        }
    }
    analysis
}

fn add_functions(
    library: &mut Analysis,
    flow: &Flow,
    facts: &Facts,
    budget: &mut Budget,
) -> Option<()> {
    let registrations = registrations(flow, budget)?;
    if registrations.is_empty() {
        return Some(());
    }
    let mentions = mentions(flow, budget)?;
    let mut room = MAX_FUNCTION_FACTS;
    for (name, Registration { callbacks: mut pending, no_writes }) in registrations {
        let mut reached = HashSet::default();
        let mut found = Vec::new();
        while let Some(function) = pending.pop() {
            budget.spend(1)?;
            if reached.insert(function) {
                found.extend(facts.get(&function).into_iter().flatten());
                pending.extend(mentions.get(&function).into_iter().flatten());
            }
        }
        budget.spend(found.len())?;
        let function = Analysis { no_writes, ..gather(found, budget) };
        room = room.checked_sub(function.fact_count())?;
        library.functions.push((name, function));
    }
    Some(())
}

/// Reads `register_function(name, callback)` and `register_function{function_name = ...}`.
fn registrations(flow: &Flow, budget: &mut Budget) -> Option<BTreeMap<String, Registration>> {
    let field = |table, key: &[u8]| {
        flow.texts.find(key).map_or(&[][..], |key| flow.peek(Cell::Field(table, key)))
    };
    let mut registrations = BTreeMap::new();
    for site in calls::sites(flow, Callee::Register, budget) {
        for first in flow.argument_values(site.name) {
            let (names, callbacks) = match first {
                Value::Table(_) => (field(*first, b"function_name"), field(*first, b"callback")),
                _ => (std::slice::from_ref(first), flow.argument_values(site.first)),
            };
            let no_writes = match (field(*first, b"flags"), flow.texts.find(b"no-writes")) {
                ([flags], Some(flag)) => flow.peek(Cell::Elements(*flags)).contains(&flag),
                _ => false,
            };
            let callbacks: Vec<_> = functions_among(callbacks).collect();
            if callbacks.is_empty() {
                budget.give_up("it registers a function that it builds at run time");
            }
            for name in names.iter().filter_map(|name| flow.texts.get(*name)) {
                budget.spend(name.len() + callbacks.len())?;
                let name = String::from_utf8_lossy(name).to_ascii_lowercase();
                let entry = registrations
                    .entry(name)
                    .or_insert(Registration { callbacks: Vec::new(), no_writes });
                entry.callbacks.extend(&callbacks);
                entry.no_writes &= no_writes;
                if registrations.len() > MAX_FUNCTIONS {
                    return None;
                }
            }
        }
    }
    Some(registrations)
}

/// For each function, the functions that it calls or passes as values.
fn mentions(flow: &Flow, budget: &mut Budget) -> Option<HashMap<Id, HashSet<Id>>> {
    let mut mentions: HashMap<Id, HashSet<Id>> = HashMap::default();
    for id in flow.syntax.subtree(ROOT) {
        budget.spend(flow.values(id).len())?;
        let owner = flow.syntax.owner(id);
        // A function that comes in as an argument counts for the caller that passed it, not for
        // all.
        if !flow
            .scopes
            .variable(id)
            .is_some_and(|variable| variable.parameter.is_some() && variable.declaration == owner)
        {
            mentions.entry(owner).or_default().extend(functions_among(flow.values(id)));
        }
    }
    Some(mentions)
}

fn functions_among(values: &[Value]) -> impl Iterator<Item = Id> {
    values.iter().filter_map(|value| match value {
        Value::Function(function) => Some(*function),
        _ => None,
    })
}
