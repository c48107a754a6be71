//! What each Redis command is: its keys, its effect on the connection and its effect on expiry.

mod deletion;
mod effect;
mod elements;
mod keys;
mod learned;
mod lookup;
mod options;
mod sharing;
mod spec;
mod table;
mod written;

pub use effect::Change;
pub use elements::Elements;
pub use learned::{Described, LearnedCommands};
pub use lookup::{COMMANDS, CONNECTION, UNKNOWN, find, find_words};
pub use options::{Condition, ExpireCondition, Expiry, Hello, SetOptions};
pub use sharing::Sharing;
pub use spec::{Access, Channel, Effect, Keys, Role, ScriptRole, Spec, Success};

use std::ops::Deref;

use bytes::BytesMut;

use crate::resp::{self, Reply, Request, RequestReader};

/// A request together with its row in the table.
#[derive(Debug, Clone, Copy)]
pub struct Command<'a> {
    pub spec: &'static Spec,
    pub request: Request<'a>,
}

impl<'a> Command<'a> {
    #[inline(always)]
    pub fn new(request: Request<'a>) -> Self {
        let name = request.arg(0).unwrap_or_default();
        Self::with_spec(lookup::by_words(name, &[]).unwrap_or(UNKNOWN), request)
    }

    /// Takes `spec` for the request's first word, and looks up the subcommand if it has one.
    #[inline(always)]
    pub fn with_spec(spec: &'static Spec, request: Request<'a>) -> Self {
        let is_container = spec.role == Role::Container;
        Self { spec: if is_container { lookup::subcommand(spec, request) } else { spec }, request }
    }

    /// Stands in for a command where a rule judges a connection.
    pub fn connection() -> Self {
        Self { spec: CONNECTION, request: Request::EMPTY }
    }

    /// The name in upper case, such as `GET` or `CONFIG SET`; `UNKNOWN` if the table lacks it.
    pub fn name(&self) -> &'static str {
        self.spec.name
    }

    /// Whether the name or subcommand holds a NUL. Redis may run `FLUSHALL\0x` as FLUSHALL.
    #[inline]
    pub fn hides_its_name(&self) -> bool {
        let words = match self.spec.role {
            Role::Unknown => 1,
            Role::Container => 2,
            _ => 0,
        };
        self.args().take(words).any(|word| word.contains(&0))
    }

    /// Whether the argument is this option, compared as Redis does: in any case, up to a NUL.
    #[inline]
    pub fn is_option(&self, index: usize, option: &str) -> bool {
        self.arg(index).is_some_and(|arg| {
            arg.split_at_checked(option.len()).is_some_and(|(word, rest)| {
                word.eq_ignore_ascii_case(option.as_bytes()) && matches!(rest, [] | [0, ..])
            })
        })
    }

    #[inline]
    pub fn integer(&self, index: usize) -> Option<i64> {
        resp::parse_integer(self.arg(index)?)
    }

    /// An error's first word if that is a code, and otherwise `error`.
    pub fn error_code<'r>(&self, reply: &Reply<'r>) -> &'r str {
        // A script can make an error of any value, so only these count as codes there.
        const REDIS_CODES: &str = "ASK BUSY CLUSTERDOWN CROSSSLOT DISCARDED ERR EXECABORT LOADING \
            MASTERDOWN MISCONF MOVED NOAUTH NOGROUP NOPERM NOREPLICAS NOSCRIPT OOM READONLY TRYAGAIN \
            WRONGTYPE";
        let is_code = |word: &&str| match self.spec.role {
            Role::Script(_) => REDIS_CODES.split(' ').any(|code| code == *word),
            _ => {
                (2..=16).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_uppercase())
            }
        };
        let word = reply.error_code().and_then(|word| str::from_utf8(word).ok());
        word.filter(is_code).unwrap_or("error")
    }

    /// Whether the reply may wait for another client.
    pub fn may_block(&self) -> bool {
        match self.spec.role {
            Role::Blocking | Role::Wait => true,
            Role::StreamRead => self.stream_read_options().blocks,
            _ => false,
        }
    }
}

impl<'a> Deref for Command<'a> {
    type Target = Request<'a>;

    fn deref(&self) -> &Self::Target {
        &self.request
    }
}

/// A command that was made from words rather than read from a client.
#[derive(Debug)]
pub struct CommandBuf {
    bytes: BytesMut,
    reader: RequestReader,
}

impl CommandBuf {
    /// No words make a command whose name is empty.
    pub fn new<W: AsRef<[u8]>>(words: &[W]) -> Self {
        let bytes = if words.is_empty() { resp::encoded(&[""]) } else { resp::encoded(words) };
        Self { bytes, reader: RequestReader::default() }
    }

    /// Splits `line` at spaces.
    pub fn from_line(line: &str) -> Self {
        Self::new(&line.split(' ').collect::<Vec<_>>())
    }

    pub fn command(&mut self) -> Command<'_> {
        Command::new(self.reader.reread(&self.bytes).expect("the request was just encoded"))
    }
}

#[cfg(test)]
mod tests;
