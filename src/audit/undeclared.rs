//! Finds the keys that a script or a SORT uses without naming them as keys.

use super::{arguments::may_be_cut, line::Line};
use crate::{
    command::{Keys, Role, Spec},
    guard::{Script, shape},
    lua::Word,
    session::Exchange,
};

/// With these limits the prefixes fit in a line beside the longest names.
const MAX_PREFIXES: usize = 8;
const MAX_PREFIX: usize = 64;

#[derive(Default)]
pub struct UndeclaredKeys<'a> {
    pub keys: Vec<&'a [u8]>,
    prefixes: Vec<&'a [u8]>,
    /// The command can use no key apart from these and those that it declares.
    is_complete: bool,
}

/// Whether the command can use keys that it does not declare.
#[inline]
pub fn may_use_undeclared_keys(spec: &Spec) -> bool {
    (matches!(spec.role, Role::Script(_)) && spec.keys != Keys::None)
        || matches!(spec.name, "SORT" | "SORT_RO")
}

impl<'a> UndeclaredKeys<'a> {
    pub fn of(exchange: &Exchange<'a>, key_shapes: bool) -> Self {
        match (exchange.command.spec.role, exchange.script) {
            (Role::Script(_), Some(script)) => Self::of_script(exchange, script),
            (Role::Script(_), None) => Self::default(),
            _ => Self::of_sort(exchange, key_shapes),
        }
    }

    /// Writes the fields apart from `keys`.
    pub fn write(&self, line: &mut Line) {
        if !self.prefixes.is_empty() {
            line.name("prefixes");
            for (index, prefix) in self.prefixes.iter().enumerate() {
                line.raw(if index == 0 { b"[" } else { b"," }).bytes(prefix);
            }
            line.raw(b"]");
        }
        line.flag("all_keys", self.is_complete);
    }

    fn of_sort(exchange: &Exchange<'a>, key_shapes: bool) -> Self {
        let command = exchange.command;
        // The start of a prefix is a prefix too, so it may end wherever it has to.
        let shorten = |prefix: &'a [u8]| {
            let shown = if key_shapes { shape(prefix).into_bytes() } else { prefix.into() };
            let is_kept = |(a, b): &(&u8, u8)| **a == *b && b.is_ascii_graphic();
            &prefix[..prefix.iter().zip(shown).take(MAX_PREFIX).take_while(is_kept).count()]
        };
        let mut prefixes: Vec<_> = command.sort_prefixes().map(shorten).collect();
        prefixes.sort_unstable();
        prefixes.dedup();
        let is_complete = prefixes.len() <= MAX_PREFIXES
            && !command.args().any(|argument| may_be_cut(exchange, argument));
        prefixes.truncate(MAX_PREFIXES);
        Self { keys: Vec::new(), prefixes, is_complete }
    }

    fn of_script(exchange: &Exchange<'a>, script: &'a Script) -> Self {
        let (command, calls) = (exchange.command, &script.analysis.calls);
        // An argument that one branch uses as a key may be a value that another stores, and a call
        // that failed may have had its arguments in the wrong places.
        let arguments_are_keys = (calls.len() == 1 || !script.may_write(command))
            && exchange.reply.is_some_and(|reply| !reply.is_error());
        let argv_start = 2 + command.keys().count();
        let mut found =
            Self { is_complete: script.analysis.unchecked.is_none(), ..Self::default() };
        for (call, (_, spec)) in calls.iter().zip(script.calls(command)) {
            let Some(spec @ Spec { keys: Keys::Range { first: 1, last, .. }, .. }) = spec else {
                found.is_complete &= spec.is_some_and(uses_no_key);
                continue;
            };
            // Only a call's first argument is known.
            found.is_complete &= *last == 1 && !may_use_undeclared_keys(spec);
            let key = match &call.first {
                Some(Word::Key(_)) => continue,
                Some(Word::Literal(key)) => Some(&**key),
                Some(Word::Argv(number @ 1..)) if arguments_are_keys => command
                    .arg(argv_start.saturating_add(*number))
                    .filter(|key| !may_be_cut(exchange, key)),
                _ => None,
            };
            found.is_complete &= key.is_some();
            found.keys.extend(key.filter(|&key| command.keys().all(|declared| declared != key)));
        }
        found.keys.sort_unstable();
        found.keys.dedup();
        found
    }
}

fn uses_no_key(spec: &Spec) -> bool {
    spec.keys == Keys::None
        && spec.damage().is_none()
        && !matches!(spec.role, Role::Unknown | Role::Select)
}
