//! Which keys a script may delete or change, given the arguments of the command that runs it.

use std::borrow::Cow;

use super::{
    reach::{before_any, first_part, has_passed, texts},
    script::word_text,
};
use crate::{
    command::{self, Command, Effect},
    guard::Script,
    lua::{Word, Write},
};

/// An argument of a call in a script, which names a key that the call may write.
#[derive(Clone, Copy)]
pub struct ScriptWrite<'a> {
    /// The call may delete the key or replace it whole, and not only change it.
    pub destroys: bool,
    key: &'a Word,
    is_pattern: bool,
    command: Command<'a>,
}

/// What is known of the name of a key that a script writes.
#[derive(Debug, PartialEq, Eq)]
pub enum WrittenName<'a> {
    Key(Cow<'a, [u8]>),
    /// It is made from an argument that may as well be a value, and so must not be shown.
    Possible(Cow<'a, [u8]>),
    /// The script computes the rest.
    Prefix(Cow<'a, [u8]>),
}

impl Script {
    /// Code that could not be analysed counts as deleting its declared keys.
    pub fn writes<'a>(
        &'a self,
        command: Command<'a>,
        unix_millis: i64,
    ) -> impl Iterator<Item = ScriptWrite<'a>> {
        let may_write = command.spec.writes() && !self.analysis.no_writes;
        let unread = ScriptWrite { destroys: true, key: &Word::AnyKey, is_pattern: false, command };
        let unread = (may_write && self.analysis.unchecked.is_some()).then_some(unread);
        let writes = if may_write { &self.analysis.writes[..] } else { &[] };
        let known = writes.iter().filter_map(move |write| {
            let destroys = destroys(write, command, unix_millis)?;
            Some(ScriptWrite { destroys, key: &write.key, is_pattern: write.is_pattern, command })
        });
        known.chain(unread)
    }
}

impl<'a> ScriptWrite<'a> {
    /// A text with which all of the names start. It is cheaper to find than they are.
    pub fn start(&self) -> &'a [u8] {
        self.before_wildcard(first_part(self.key, self.command))
    }

    pub fn for_each_name(&self, mut visit: impl FnMut(WrittenName<'a>)) {
        let command = self.command;
        let parts =
            if let Word::Joined(parts) = self.key { parts } else { std::slice::from_ref(self.key) };
        let (start, rest) = known_start(parts, command);
        let (middles, after): (Vec<&[u8]>, _) = match rest {
            [Word::AnyKey, after @ ..] => (command.keys().collect(), after),
            [word @ Word::AnyArgv, after @ ..] => (texts(word, command).collect(), after),
            // The call fails for lack of this argument.
            [Word::Key(_) | Word::Argv(_), ..] => return,
            _ => (vec![b""], rest),
        };
        let (end, unknown) = known_start(after, command);
        let may_be_value = matches!(rest, [Word::AnyArgv, ..]);
        for middle in middles {
            let name = join(join(start.clone(), middle.into()), end.clone());
            visit(match (unknown.is_empty() && !self.is_pattern, may_be_value) {
                (true, false) => WrittenName::Key(name),
                (true, true) => WrittenName::Possible(name),
                (false, _) => {
                    let known = if may_be_value { &start } else { &name };
                    WrittenName::Prefix(self.before_wildcard(known).to_vec().into())
                }
            });
        }
    }

    fn before_wildcard<'t>(&self, text: &'t [u8]) -> &'t [u8] {
        if self.is_pattern { before_any(text, b"*?[\\") } else { text }
    }
}

/// `None` if the command that the script is given writes no key at this position.
fn destroys(write: &Write, command: Command, unix_millis: i64) -> Option<bool> {
    let Write { name, position, expiry, key, .. } = write;
    let given = || command::find(str::from_utf8(word_text(name, Some(command))?).ok()?);
    let spec = match (write.spec, name) {
        (Some(spec), _) => spec,
        // Only a module has a command that the table lacks.
        (None, Word::Literal(_)) => return Some(false),
        (None, Word::Unknown) => return Some(true),
        (None, _) => match given() {
            Some(spec) => spec
                .written_arguments()
                .find(|at| at >= position)
                .filter(|at| at == position)
                .map(|_| spec)?,
            None => return (*position == 1).then_some(false),
        },
    };
    Some(match (spec.effect, expiry) {
        (Effect::Expires, Some(expiry)) => {
            // Scripts that compute both a name and its TTL are common, and hardly ever delete.
            let is_named =
                matches!(key, Word::Key(_) | Word::AnyKey | Word::Argv(_) | Word::Literal(_));
            has_passed(spec, expiry, command, unix_millis)
                .is_some_and(|is_certain| is_certain || is_named)
        }
        (Effect::Renames, _) => *position == 2 && spec.name == "RENAME",
        (effect, _) => matches!(
            effect,
            Effect::Deletes(_)
                | Effect::Replaces
                | Effect::Stores
                | Effect::Copies
                | Effect::Restores
        ),
    })
}

/// The text of the leading parts that have one, and the other parts.
fn known_start<'a>(mut parts: &'a [Word], command: Command<'a>) -> (Cow<'a, [u8]>, &'a [Word]) {
    let mut start = Cow::default();
    while let [part, rest @ ..] = parts
        && let Some(text) = word_text(part, Some(command))
    {
        (start, parts) = (join(start, text.into()), rest);
    }
    (start, parts)
}

fn join<'a>(left: Cow<'a, [u8]>, right: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
    match (left.is_empty(), right.is_empty()) {
        (true, _) => right,
        (_, true) => left,
        _ => [left, right].concat().into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{
        command::CommandBuf,
        guard::{ScriptSource, Scripts, testing::start_of_time},
    };

    /// `-` stands before what is destroyed and `~` before what is changed. `?` follows a possible
    /// name and `*` a prefix.
    fn written(text: &str, arguments: &str) -> String {
        let script =
            Scripts::default().resolve(&ScriptSource::Text(text.as_bytes()), start_of_time);
        let words: Vec<_> = ["EVAL", text].into_iter().chain(arguments.split(' ')).collect();
        let (mut buffer, mut found) = (CommandBuf::new(&words), BTreeSet::new());
        for write in script.writes(buffer.command(), 5000) {
            write.for_each_name(|name| {
                let (name, suffix) = match name {
                    WrittenName::Key(name) => (name, ""),
                    WrittenName::Possible(name) => (name, "?"),
                    WrittenName::Prefix(name) => (name, "*"),
                };
                assert!(name.starts_with(write.start()), "{text}");
                let sign = if write.destroys { '-' } else { '~' };
                found.insert(format!("{sign}{}{suffix}", name.escape_ascii()));
            });
        }
        Vec::from_iter(found).join(" ")
    }

    #[test]
    fn only_the_keys_that_a_call_writes_count() {
        for (text, arguments, expected) in [
            (
                "if redis.call('get',KEYS[1])==ARGV[1] then redis.call('del',KEYS[2]) end",
                "2 a b t",
                "-b",
            ),
            ("redis.call('del',KEYS[1],ARGV[1],'c')", "1 a b", "-a -b -c"),
            ("for _,k in ipairs(KEYS) do redis.call('unlink',k) end", "2 a b c", "-a -b"),
            ("redis.call('del',unpack(KEYS))", "6 a b c d e f g", "-a -b -c -d -e -f"),
            (
                "local t={unpack(KEYS)} for i=1,#t do redis.call('del',t[i]) end",
                "5 a b c d e",
                "-a -b -c -d -e",
            ),
            ("table.remove(KEYS,1) redis.call('del',KEYS[1])", "2 a b", "-a -b"),
            ("for i=1,#ARGV do redis.call('del','s:'..ARGV[i]) end", "0 1 2", "-s:1? -s:2?"),
            ("redis.call('del',KEYS[1]..':'..ARGV[1])", "1 a b", "-a:b"),
            ("redis.call('hset',KEYS[1],ARGV[1],1) redis.call('get',KEYS[2])", "2 a b f", "~a"),
            ("redis.call('rename',KEYS[1],KEYS[2])", "2 a b", "-b ~a"),
            ("redis.call('sort',KEYS[1],'store',KEYS[2])", "2 a b", "-b"),
            ("redis.call('sunionstore',KEYS[1],KEYS[2])", "2 a b", "-a"),
            ("redis.call('expire',KEYS[1],ARGV[1])", "1 a 60", "~a"),
            ("redis.call('expire',KEYS[1],ARGV[1])", "1 a 0", "-a"),
            ("redis.call(ARGV[1],KEYS[1],KEYS[2])", "2 a b DEL", "-a -b"),
            ("redis.call(ARGV[1],KEYS[1],KEYS[2])", "2 a b SET", "~a"),
            ("redis.call(ARGV[1],KEYS[1],KEYS[2])", "2 a b MGET", ""),
            ("redis.call('del',KEYS[2])", "1 a", ""),
            ("#!lua flags=no-writes\nredis.call('del',KEYS[1])", "1 a", ""),
            ("loadstring(ARGV[1])()", "2 a b code", "-a -b"),
        ] {
            assert_eq!(written(text, arguments), expected, "{text} {arguments}");
        }
    }

    #[test]
    fn a_computed_name_gives_what_is_known_of_its_start() {
        for (text, arguments, expected) in [
            ("for i=1,9 do redis.call('del','s:'..i) end", "0", "-s:*"),
            ("redis.call('del',unpack(redis.call('keys',ARGV[1]..':*')))", "0 s", "-s:*"),
            ("redis.call('del',unpack(redis.call('smembers',KEYS[1])))", "1 a", "-*"),
            ("redis.call('set',KEYS[1]..':'..redis.call('incr','n'),1)", "1 a", "~a:* ~n"),
            ("redis.call('del',string.lower(ARGV[1]))", "0 A", "-* -A"),
            ("redis.call('del','s:'..KEYS[1]:upper())", "1 a", "-s:* -s:a"),
            ("redis.call('del',string.lower('S:'..ARGV[1])..':x')", "0 a", "-* -S:a:x"),
            ("redis.call('del',unpack(redis.call('keys',ARGV[1]:lower())))", "0 S*", "-* -S*"),
            ("redis.call(string.upper(ARGV[1]),KEYS[1])", "1 a del", "-a"),
        ] {
            assert_eq!(written(text, arguments), expected, "{text}");
        }
    }
}
