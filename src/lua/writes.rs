//! Finds the arguments of a script's calls that name a key which the call may write.

use foldhash::HashSet;

use super::budget::Budget;
use super::calls::{self, CallSite};
use super::flow::{ArgRef, Flow, MAX_RESULTS};
use super::key_uses::{KeyUseFinder, MAX_ARGUMENTS};
use super::syntax::{Id, Kind, ROOT};
use super::value::{Builtin, Value};
use super::{KeySource, Word, Write};
use crate::command::{self, Effect, Role};

pub fn find(finder: &KeyUseFinder, budget: &mut Budget) -> Option<Vec<(Id, Write)>> {
    let (mut found, recased) = (Vec::new(), recased_values(finder.code.flow, budget)?);
    for &site in finder.code.sites {
        for name in calls::words(finder.code.flow, site.name) {
            let writes = writes_at(finder, &recased, site, name.unwrap_or(Word::Unknown), budget)?;
            // The results are kept, so each counts as several steps.
            budget.spend(1 + 8 * writes.len())?;
            found.extend(writes.into_iter().map(|it| (site.name.call, it)));
        }
    }
    Some(found)
}

fn writes_at(
    finder: &KeyUseFinder,
    recased: &HashSet<Value>,
    site: CallSite,
    name: Word,
    budget: &mut Budget,
) -> Option<Vec<Write>> {
    let spec = match &name {
        Word::Literal(name) => command::find(&String::from_utf8_lossy(name)),
        _ => None,
    };
    let args: Vec<_> = finder.args(site.first, MAX_ARGUMENTS).collect();
    let follows_store = |&at: &usize| {
        ["STORE", "STOREDIST"].iter().any(|option| finder.may_be(args[at - 2], option))
    };
    let positions: Vec<_> = match spec {
        Some(spec) if spec.effect == Effect::Stores => {
            (2..=args.len()).filter(follows_store).collect()
        }
        Some(spec) if spec.name == "XGROUP" && spec.role == Role::Container => vec![2],
        Some(spec) => spec.written_arguments().take(MAX_ARGUMENTS).collect(),
        None if name.is_given() => (1..=args.len()).collect(),
        None => vec![1],
    };
    let may_expire = spec.map_or(name.is_given(), |spec| spec.effect == Effect::Expires);
    let expiry = may_expire.then(|| finder.expiry(site.first.plus(1)));
    let mut writes: Vec<Write> = Vec::new();
    for position in positions {
        let Some(&arg) = args.get(position - 1) else { break };
        for (key, is_pattern) in keys(finder, recased, arg, position == 1, budget)? {
            let (name, expiry) = (name.clone(), expiry.clone());
            writes.push(Write { name, spec, position, expiry, key, is_pattern });
        }
    }
    add_unfollowed(&mut writes, finder.code.edits_input);
    Some(writes)
}

/// What an argument can be, and whether that is a pattern whose matches the script has listed.
fn keys(
    finder: &KeyUseFinder,
    recased: &HashSet<Value>,
    arg: ArgRef,
    is_required: bool,
    budget: &mut Budget,
) -> Option<Vec<(Word, bool)>> {
    let (mut keys, values) = (Vec::new(), finder.values(arg));
    budget.spend(1 + values.len())?;
    if values.is_empty() && is_required {
        keys.push((Word::Unknown, false));
    }
    for value in values.into_iter().filter(|value| !value.is_falsy()) {
        let listings = match value {
            Value::Reply(call, _) => finder.listings(call, budget)?,
            _ => Vec::new(),
        };
        if listings.is_empty() {
            let as_given = finder.word_with(value, |_| None);
            let changed =
                finder.word_with(value, |part| recased.contains(&part).then_some(Word::Unknown));
            keys.extend((changed != as_given).then_some((changed, false)));
            keys.push((as_given, false));
        }
        for source in listings {
            if let KeySource::Matching(pattern) | KeySource::ScanPage { pattern, .. } = source {
                let may_be_recased = !recased.is_empty() && !matches!(pattern, Word::Literal(_));
                keys.extend(may_be_recased.then_some((Word::Unknown, false)));
                keys.push((pattern, true));
            }
        }
    }
    Some(keys)
}

/// The values whose case the script changes. The flow takes the result for the value itself, which
/// is right for a command's name and wrong for a key's.
fn recased_values(flow: &Flow, budget: &mut Budget) -> Option<HashSet<Value>> {
    let recases = |value: &Value| matches!(value, Value::Builtin(Builtin::Lower | Builtin::Upper));
    let mut recased = HashSet::default();
    for call in flow.syntax.subtree(ROOT) {
        if let (Kind::Call, &[callee, ..]) = (flow.syntax.kind(call), flow.syntax.children(call))
            && flow.values(callee).iter().any(recases)
        {
            let values = flow.argument_values(ArgRef { call, position: 0 });
            budget.spend(values.len())?;
            recased.extend(values.iter().filter(|value| !value.is_constant()));
        }
    }
    Some(recased)
}

/// Only the first few values of a list are followed through `...` and `{unpack(list)}`, and none
/// through a removal that shifts the list. Any of its values may then be meant.
fn add_unfollowed(writes: &mut Vec<Write>, edits_input: bool) {
    for any in [Word::AnyKey, Word::AnyArgv] {
        let is_element = |write: &&Write| {
            matches!(
                (&write.key, &any),
                (Word::Key(_), Word::AnyKey) | (Word::Argv(_), Word::AnyArgv)
            )
        };
        let elements = || writes.iter().filter(is_element);
        if let Some(first) = elements().next()
            && (edits_input || elements().count() >= MAX_RESULTS)
        {
            writes.push(Write { key: any, ..first.clone() });
        }
    }
}
