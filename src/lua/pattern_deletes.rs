//! Finds the places where a script deletes the keys that KEYS or SCAN gave it.

use super::Word;
use super::budget::Budget;
use super::calls::{self, Site};
use super::code::Code;
use super::flow::{Cell, Flow, Slot};
use super::syntax::{Id, Kind};
use super::value::{Builtin, Value};
use crate::command::Effect;

/// Each call that deletes listed keys, with the pattern that listed them. SCAN counts only if the
/// script `scans_to_end`, since one step of it is a bounded batch.
pub fn find(code: &Code, scans_to_end: bool, budget: &mut Budget) -> Option<Vec<(Id, Word)>> {
    let mut found = Vec::new();
    for &site in code.sites {
        let named = code.named_at(site, budget)?;
        if !named.iter().any(|spec| matches!(spec.effect, Effect::Deletes(_))) {
            continue;
        }
        for value in key_values(code.flow, site) {
            let Value::Reply(call, _) = value else { continue };
            for (spec, name) in code.commands(call, budget)? {
                let patterns = match spec.name {
                    "KEYS" => calls::words(code.flow, name.plus(1)),
                    "SCAN" if scans_to_end => scan_patterns(code.flow, name),
                    _ => continue,
                };
                // The results are kept, so each counts as several steps.
                budget.spend(8 * patterns.len())?;
                let patterns = patterns.into_iter().map(|word| word.unwrap_or(Word::Unknown));
                found.extend(patterns.map(|pattern| (site.name.call, pattern)));
            }
        }
    }
    Some(found)
}

/// The values of a call's first key. For `unpack(batch)` they are all that `batch` may hold.
fn key_values(flow: &Flow, site: Site) -> Vec<Value> {
    let mut values = flow.argument_values(site.first).to_vec();
    if let Some(Cell::Result(call, _)) = flow.argument(site.first)
        && let (Kind::Call, &[callee, ..]) = (flow.syntax.kind(call), flow.syntax.children(call))
        && flow.values(callee).contains(&Value::Builtin(Builtin::Unpack))
    {
        let tables = flow.argument_values(Slot { call, position: 0 });
        values.extend(tables.iter().flat_map(|table| flow.peek(Cell::Elements(*table))));
    }
    values
}

fn scan_patterns(flow: &Flow, name: Slot) -> Vec<Option<Word>> {
    for option in [2, 4, 6].map(|position| name.plus(position)) {
        match &calls::words(flow, option)[..] {
            [None] => break,
            [Some(Word::Literal(word))] if word.eq_ignore_ascii_case(b"MATCH") => {
                return calls::words(flow, option.plus(1));
            }
            [Some(Word::Literal(word))] if word.eq_ignore_ascii_case(b"COUNT") => {}
            [Some(Word::Literal(word))] if word.eq_ignore_ascii_case(b"TYPE") => {}
            _ => return vec![None],
        }
    }
    vec![Some(Word::Literal(b"*"[..].into()))]
}
