//! Which keys a script deletes or reaches, given the arguments of the command that runs it.

use std::borrow::Cow;

use super::script::word_text;
use crate::{
    command::{Command, Effect, Spec},
    guard::{Reach, RuleInput, Script},
    lua::{Expiry, KeySource, KeyUse, Word},
    resp::parse_integer,
};

/// A call in a script that deletes keys.
#[derive(Debug, Clone, Copy)]
pub struct Deletion<'a> {
    pub line: u32,
    pub keys: &'a KeySource,
    /// False for an expiry of which only running the script would tell whether it has passed.
    pub is_certain: bool,
}

impl<'a> RuleInput<'a> {
    /// Leaves out a plain delete of a declared or computed key, which [`Script::calls`] shows.
    pub fn script_deletions(
        &self,
        unix_millis: i64,
    ) -> impl Iterator<Item = Deletion<'a>> + use<'a> {
        let command = self.command;
        self.key_uses().filter_map(move |(spec, KeyUse { line, expiry, keys, .. })| {
            let is_certain = match (spec.effect, expiry) {
                _ if matches!(keys, KeySource::SortPattern(_)) => return None,
                (Effect::Deletes(_), _) => true,
                (Effect::Expires, Some(expiry)) => has_passed(spec, expiry, command, unix_millis)?,
                _ => return None,
            };
            Some(Deletion { line: *line, keys, is_certain })
        })
    }

    /// Whether `test` holds for any keys that the script picks by a pattern or by a loop over ARGV.
    pub(in crate::guard) fn script_reaches(&self, mut test: impl FnMut(Reach<'a>) -> bool) -> bool {
        let command = self.command;
        self.key_uses().any(|(spec, KeyUse { keys, .. })| match keys {
            KeySource::SortPattern(pattern) => {
                let is_pattern = |text: &&[u8]| text.contains(&b'*');
                let start = |text| Reach::Prefix(before_any(text, b"*"));
                matches!(spec.name, "SORT" | "SORT_RO")
                    && match pattern {
                        Word::Joined(_) | Word::Unknown => {
                            test(start(first_part(pattern, command)))
                        }
                        _ => texts(pattern, command).filter(is_pattern).map(start).any(&mut test),
                    }
            }
            _ if !matches!(spec.effect, Effect::Deletes(_) | Effect::Expires) => false,
            KeySource::Matching(pattern) | KeySource::ScanPage { pattern, .. } => {
                test(Reach::Prefix(before_any(first_part(pattern, command), b"*?[\\")))
            }
            KeySource::Argument { word, is_whole: true } => {
                texts(word, command).map(Reach::Argument).any(&mut test)
            }
            KeySource::Argument { .. } | KeySource::Other => false,
        })
    }

    fn key_uses(&self) -> impl Iterator<Item = (&'static Spec, &'a KeyUse)> + use<'a> {
        let command = self.command;
        self.script.into_iter().flat_map(move |script: &'a Script| script.key_uses(command))
    }
}

/// The word's whole text. `None` where only running the script would tell.
pub fn joined_text<'a>(word: &'a Word, command: Command<'a>) -> Option<Cow<'a, [u8]>> {
    let Word::Joined(parts) = word else { return word_text(word, Some(command)).map(Cow::from) };
    let parts: Option<Vec<_>> = parts.iter().map(|part| word_text(part, Some(command))).collect();
    Some(parts?.concat().into())
}

/// The word's text, or for [`Word::AnyArgv`] that of each argument.
pub fn texts<'a>(word: &'a Word, command: Command<'a>) -> impl Iterator<Item = &'a [u8]> {
    let first_argument = || usize::try_from(command.integer(2)?).ok()?.checked_add(3);
    let from = (*word == Word::AnyArgv).then(first_argument).flatten().unwrap_or(usize::MAX);
    let arguments = (from..command.arg_count()).filter_map(move |at| command.arg(at));
    word_text(word, Some(command)).into_iter().chain(arguments)
}

/// `None` if the expiry lies ahead, and otherwise whether it is certain to have passed.
pub fn has_passed(
    spec: &Spec,
    expiry: &Expiry,
    command: Command,
    unix_millis: i64,
) -> Option<bool> {
    let latest = match spec.name {
        "EXPIREAT" => unix_millis / 1000,
        "PEXPIREAT" => unix_millis,
        _ => 0,
    };
    let passed = |word: &Word| {
        if matches!(word, Word::Unknown | Word::Joined(_)) {
            return Some(false);
        }
        let has_passed = texts(word, command).filter_map(parse_integer).any(|time| time <= latest);
        has_passed.then_some(!expiry.is_conditional && *word != Word::AnyArgv)
    };
    expiry.times.iter().find_map(passed)
}

/// A text with which the word is known to start.
pub fn first_part<'a>(word: &'a Word, command: Command<'a>) -> &'a [u8] {
    let first = if let Word::Joined(parts) = word { parts.first() } else { Some(word) };
    first.and_then(|first| word_text(first, Some(command))).unwrap_or_default()
}

pub fn before_any<'a>(text: &'a [u8], ends: &[u8]) -> &'a [u8] {
    text.split(|byte| ends.contains(byte)).next().unwrap_or_default()
}
