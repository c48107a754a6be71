//! Counts the keys that a script deletes by name.

use crate::{
    command::{Command, Effect, Spec},
    guard::{Action, RuleContext, Script, scripts::texts},
    lua::{KeySource, Word},
};

/// A script that is given more keys than this most likely deletes them all, if it deletes any.
pub const MANY_KEYS: usize = 100;

/// The declared keys of a script that deletes, and the arguments that it deletes by.
pub struct NamedKeys<'a> {
    command: Command<'a>,
    arguments: Vec<&'a Word>,
    /// An argument that is certainly a key. Others may be values, which no finding may show.
    known_key: Option<&'a [u8]>,
    pub count: usize,
}

impl<'a> NamedKeys<'a> {
    /// `None` if the script deletes nothing.
    pub fn of(cx: &RuleContext<'a, '_>) -> Option<Self> {
        let command = cx.command;
        let script = cx.script.filter(|script| script.may_write(command))?;
        let declared = command.key_positions().count();
        let has_many_keys = declared > MANY_KEYS;
        let has_many_arguments = command.arg_count() - declared > MANY_KEYS;
        let counts_doubtful = cx.action() == Action::Block && (has_many_keys || has_many_arguments);

        let deletes = |called: Option<&Spec>| {
            called.map_or(has_many_keys, |spec| matches!(spec.effect, Effect::Deletes(_)))
        };
        let mut may_delete = script.calls(command).any(|(_, called)| deletes(called))
            || (has_many_keys && script.analysis.unchecked.is_some());
        let mut named = Self { command, arguments: Vec::new(), known_key: None, count: declared };
        for deletion in cx.script_deletions(cx.unix_millis()) {
            let is_loop = matches!(deletion.keys, KeySource::Argument { word: Word::AnyArgv, .. });
            let is_many = if is_loop { has_many_arguments } else { has_many_keys };
            if !(deletion.is_certain || (counts_doubtful && is_many)) {
                continue;
            }
            may_delete = true;
            // A queue builds many names from a few arguments, and its declared keys stand for those.
            if let KeySource::Argument { word, is_whole } = deletion.keys
                && (*is_whole || declared == 0 || (is_loop && is_many))
                && !named.arguments.contains(&word)
            {
                named.arguments.push(word);
                if *is_whole && !is_loop {
                    named.known_key = named.known_key.or(texts(word, command).next());
                }
            }
        }
        if named.arguments.contains(&&Word::AnyArgv) {
            named.arguments = vec![&Word::AnyArgv];
        }
        named.count += named.arguments.iter().flat_map(|word| texts(word, command)).count();
        may_delete.then_some(named)
    }

    pub fn names(&self) -> impl Iterator<Item = &'a [u8]> {
        let command = self.command;
        command.keys().chain(self.arguments.iter().flat_map(move |word| texts(word, command)))
    }

    pub fn are_many(&self) -> bool {
        self.count > MANY_KEYS
    }

    /// The key that a finding shows.
    pub fn example(&self) -> Option<&'a [u8]> {
        self.known_key.or(self.command.first_key())
    }
}

/// Whether the script removes jobs from a queue: it declares the queue's collections, takes elements
/// out of them, and scans only under their prefix.
pub fn cleans_a_queue(script: &Script, command: Command, pattern: &[u8]) -> bool {
    let prefix = command.first_key().and_then(|key| Some(&key[..=memchr::memrchr(b':', key)?]));
    prefix.is_some_and(|prefix| {
        pattern.starts_with(prefix)
            && command.keys().filter(|key| key.starts_with(prefix)).count() >= 3
            && script.calls(command).any(|(_, called)| called.is_some_and(Spec::removes_elements))
    })
}
