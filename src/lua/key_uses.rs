//! Finds the calls that may delete keys or read them through SORT, and where their keys come from.

use foldhash::HashSet;

use super::budget::Budget;
use super::calls::{self, CallSite};
use super::code::ScriptCode;
use super::flow::{ArgRef, Cell, Flow};
use super::syntax::{Id, Kind, Operator, ROOT};
use super::value::{Builtin, Value};
use super::{Expiry, KeySource, KeyUse, Word};
use crate::command::{self, Effect};

/// How many of a call's arguments are read.
pub const MAX_ARGUMENTS: usize = 24;
/// How many `..` of one word are followed.
const MAX_JOINS: usize = 6;
/// An expiry that can have more values than this counts as unknown.
const MAX_TIMES: usize = 4;
/// The COUNT of a SCAN that gives none.
const DEFAULT_COUNT: &[u8] = b"10";

pub fn find(finder: &KeyUseFinder, budget: &mut Budget) -> Option<Vec<(Id, KeyUse)>> {
    let KeyUseFinder { code, flow, .. } = finder;
    let mut found = Vec::new();
    for &site in code.sites {
        for name in calls::words(flow, site.name).into_iter().flatten() {
            let uses = finder.uses_at(site, name, budget)?;
            // The results are kept, so each counts as several steps.
            budget.spend(1 + 8 * uses.len())?;
            found.extend(uses.into_iter().map(|it| (site.name.call, it)));
        }
    }
    Some(found)
}

pub struct KeyUseFinder<'a> {
    pub code: &'a ScriptCode<'a>,
    flow: &'a Flow<'a>,
    scans_to_end: bool,
    compared: HashSet<Value>,
}

impl<'a> KeyUseFinder<'a> {
    pub fn new(code: &'a ScriptCode<'a>, scans_to_end: bool, budget: &mut Budget) -> Option<Self> {
        let flow = code.flow;
        Some(Self { code, flow, scans_to_end, compared: compared_values(flow, budget)? })
    }

    fn uses_at(&self, site: CallSite, name: Word, budget: &mut Budget) -> Option<Vec<KeyUse>> {
        let spec = match &name {
            Word::Literal(name) => command::find(&String::from_utf8_lossy(name)),
            _ => None,
        };
        let line = self.flow.syntax.line(site.name.call);
        let uses = |name: &Word, expiry: Option<Expiry>, sources: Vec<KeySource>| {
            let one = |keys| KeyUse { line, name: name.clone(), expiry: expiry.clone(), keys };
            Vec::from_iter(sources.into_iter().map(one))
        };
        let (first, time) = (site.first, site.first.plus(1));
        Some(match spec.map(|spec| (spec.name, spec.effect)) {
            None if name.is_given() => {
                let mut sources = self.sources(first, 1, budget)?;
                sources.extend(self.sort_patterns(first, budget)?);
                uses(&name, Some(self.expiry(time)), sources)
            }
            Some(("SORT" | "SORT_RO", _)) => uses(&name, None, self.sort_patterns(first, budget)?),
            Some((command, Effect::Deletes(_))) => {
                let keys = if matches!(command, "DEL" | "UNLINK") { MAX_ARGUMENTS } else { 1 };
                let mut sources = self.sources(first, keys, budget)?;
                // The script's calls already show such a delete.
                sources.retain(|source| *source != KeySource::Other);
                uses(&name, None, sources)
            }
            Some((_, Effect::Expires)) => {
                uses(&name, Some(self.expiry(time)), self.sources(first, 1, budget)?)
            }
            Some((command @ ("SET" | "GETEX"), _)) => {
                let options = first.plus(if command == "SET" { 2 } else { 1 });
                let mut found = Vec::new();
                for (option, same_as) in [("EXAT", "EXPIREAT"), ("PXAT", "PEXPIREAT")] {
                    if let Some(at) = self.args(options, 5).find(|&at| self.may_be(at, option)) {
                        let name = Word::Literal(same_as.as_bytes().into());
                        let expiry = Some(self.expiry(at.plus(1)));
                        found.extend(uses(&name, expiry, self.sources(first, 1, budget)?));
                    }
                }
                found
            }
            _ => Vec::new(),
        })
    }

    /// Where the keys in `count` arguments come from.
    fn sources(&self, first: ArgRef, count: usize, budget: &mut Budget) -> Option<Vec<KeySource>> {
        let mut sources = Vec::new();
        for value in self.args(first, count).flat_map(|arg| self.values(arg)) {
            budget.spend(1 + sources.len())?;
            let found = match (value, self.word(value)) {
                (Value::Reply(call, _), _) => self.listings(call, budget)?,
                // A queue library passes its prefix in KEYS and job ids in ARGV, and deletes few of
                // them.
                (_, Word::Joined(parts)) if matches!(parts[0], Word::Key(_)) => Vec::new(),
                (_, Word::Joined(parts)) => {
                    parts.iter().filter_map(|part| argument(part, false)).collect()
                }
                (_, word) => Vec::from_iter(argument(&word, true)),
            };
            let other = found.is_empty().then_some(KeySource::Other);
            for source in found.into_iter().chain(other) {
                if !sources.contains(&source) {
                    sources.push(source);
                }
            }
        }
        Some(sources)
    }

    /// The KEYS and SCAN commands whose reply a call can return.
    pub fn listings(&self, call: Id, budget: &mut Budget) -> Option<Vec<KeySource>> {
        let mut sources = Vec::new();
        for (spec, name) in self.code.commands(call, budget)? {
            if spec.lists_keys() {
                sources.extend(self.words(name.plus(1)).into_iter().map(KeySource::Matching));
            } else if spec.name == "SCAN" {
                let count = match &self.scan_option(name, "COUNT", DEFAULT_COUNT)[..] {
                    [count] if !self.follows_cursor(name, budget)? => count.clone(),
                    _ => Word::Unknown,
                };
                let source = |pattern| match self.scans_to_end {
                    true => KeySource::Matching(pattern),
                    false => KeySource::ScanPage { pattern, count: count.clone() },
                };
                sources.extend(self.scan_option(name, "MATCH", b"*").into_iter().map(source));
            }
        }
        Some(sources)
    }

    /// Whether a SCAN's cursor may come from an earlier SCAN, so that one run reads several pages.
    fn follows_cursor(&self, name: ArgRef, budget: &mut Budget) -> Option<bool> {
        for value in self.flow.argument_values(name.plus(1)) {
            if let Value::Reply(call, _) = *value
                && (self.code.commands(call, budget)?.iter()).any(|(spec, _)| spec.name == "SCAN")
            {
                return Some(true);
            }
        }
        Some(false)
    }

    fn scan_option(&self, name: ArgRef, wanted: &str, default: &[u8]) -> Vec<Word> {
        for option in [2, 4, 6].map(|position| name.plus(position)) {
            match &calls::words(self.flow, option)[..] {
                [None] => break,
                [Some(Word::Literal(_))] if self.may_be(option, wanted) => {
                    return self.words(option.plus(1));
                }
                [Some(Word::Literal(_))] => {}
                _ => return vec![Word::Unknown],
            }
        }
        vec![Word::Literal(default.into())]
    }

    /// The arguments after SORT's key that may be patterns.
    fn sort_patterns(&self, key: ArgRef, budget: &mut Budget) -> Option<Vec<KeySource>> {
        let (mut patterns, mut follows_option) = (Vec::new(), false);
        for arg in self.args(key.plus(1), MAX_ARGUMENTS) {
            let mut words = self.words(arg);
            budget.spend(words.len())?;
            words.retain(|word| match word {
                Word::Literal(text) => text.contains(&b'*'),
                Word::Unknown => follows_option,
                _ => true,
            });
            patterns.extend(words.into_iter().map(KeySource::SortPattern));
            follows_option = self.may_be(arg, "BY") || self.may_be(arg, "GET");
        }
        Some(patterns)
    }

    pub fn expiry(&self, arg: ArgRef) -> Expiry {
        let values = self.flow.argument_values(arg);
        let times = self.words_among(values.to_vec());
        let is_tested =
            values.iter().any(|value| !value.is_constant() && self.compared.contains(value));
        let times = if times.len() > MAX_TIMES { vec![Word::Unknown] } else { times };
        Expiry { is_conditional: times.len() > 1 || is_tested, times }
    }

    pub fn args(&self, first: ArgRef, count: usize) -> impl Iterator<Item = ArgRef> {
        (0..count).map(move |n| first.plus(n)).take_while(|&at| self.flow.argument(at).is_some())
    }

    pub fn may_be(&self, arg: ArgRef, option: &str) -> bool {
        let texts = self.flow.argument_values(arg).iter();
        (texts.filter_map(|value| self.flow.texts.get(*value)))
            .any(|text| text.eq_ignore_ascii_case(option.as_bytes()))
    }

    /// The values of an argument. For `unpack(batch)` they are all that `batch` may hold.
    pub fn values(&self, arg: ArgRef) -> Vec<Value> {
        let (flow, syntax) = (self.flow, self.flow.syntax);
        let mut values = flow.argument_values(arg).to_vec();
        if let Some(Cell::Result(call, _)) = flow.argument(arg)
            && let (Kind::Call, &[callee, ..]) = (syntax.kind(call), syntax.children(call))
            && flow.values(callee).contains(&Value::Builtin(Builtin::Unpack))
        {
            for &table in flow.argument_values(ArgRef { call, position: 0 }) {
                values.extend(flow.peek(Cell::Elements(table)));
                values.extend((table == Value::Builtin(Builtin::Argv)).then_some(Value::AnyArgv));
                values.extend((table == Value::Builtin(Builtin::Keys)).then_some(Value::AnyKey));
            }
        }
        values
    }

    fn words(&self, arg: ArgRef) -> Vec<Word> {
        self.words_among(self.values(arg))
    }

    fn words_among(&self, mut values: Vec<Value>) -> Vec<Word> {
        values.retain(|value| !value.is_falsy());
        if values.is_empty() {
            values.push(Value::Unknown);
        }
        values.into_iter().map(|value| self.word(value)).collect()
    }

    fn word(&self, value: Value) -> Word {
        self.word_with(value, |value| (value == Value::AnyKey).then_some(Word::Unknown))
    }

    /// Unlike [`calls::words`], it also spells out numbers and the parts of a joined text.
    /// `replace` may give another word for the whole or for a part.
    pub fn word_with(&self, value: Value, replace: impl Fn(Value) -> Option<Word>) -> Word {
        let (mut parts, mut pending, mut joins) = (Vec::new(), vec![value], 0);
        while let Some(value) = pending.pop() {
            match value {
                _ if let Some(word) = replace(value) => parts.push(word),
                Value::Joined(node) if joins < MAX_JOINS => {
                    joins += 1;
                    let only = |&operand: &Id| match self.flow.values(operand) {
                        &[only] => only,
                        _ => Value::Unknown,
                    };
                    pending.extend(self.flow.syntax.children(node).iter().rev().map(only));
                }
                Value::AnyArgv => parts.push(Word::AnyArgv),
                Value::AnyKey => parts.push(Word::AnyKey),
                _ => parts.push(match value.as_number().filter(|number| number.abs() < 1e18) {
                    Some(number) => Word::Literal(number.to_string().into_bytes().into()),
                    None => calls::word(self.flow, value),
                }),
            }
        }
        if joins == 0 { parts.pop().unwrap_or(Word::Unknown) } else { Word::Joined(parts.into()) }
    }
}

fn argument(word: &Word, is_whole: bool) -> Option<KeySource> {
    matches!(word, Word::Argv(_) | Word::AnyArgv)
        .then(|| KeySource::Argument { word: word.clone(), is_whole })
}

/// The values that the script compares with anything, as in `if ttl > 0 then`.
fn compared_values(flow: &Flow, budget: &mut Budget) -> Option<HashSet<Value>> {
    let mut compared = HashSet::default();
    for id in flow.syntax.subtree(ROOT) {
        if matches!(flow.syntax.kind(id), Kind::Operation(Operator::Compare(_))) {
            for &operand in flow.syntax.children(id) {
                budget.spend(flow.values(operand).len())?;
                compared.extend(flow.values(operand));
            }
        }
    }
    Some(compared)
}
