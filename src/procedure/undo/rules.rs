//! Which keys undo protects, and so what must be in the store before a command runs.
//!
//! Time is divided into periods, which start at the same moments on every proxy. A sender's first
//! change to a key in a period gets a copy, and that copy stands for the sender's other changes.

use std::{
    borrow::Cow,
    cell::LazyCell,
    hash::Hash,
    time::{Duration, Instant},
};

use crate::{
    command::{Command, Keys, Role},
    guard::{Client, Glob, RecentMap, Script, WrittenName, fingerprint_of, is_named_like_a_job},
    procedure::Context,
};

const PERIOD: Duration = Duration::from_secs(10);

/// Forgetting an entry costs only another copy. The table takes at most about 13 MB.
const MAX_REMEMBERED: usize = 200_000;

const COMPUTED: &str = "the script computes the names of keys";
const UNREAD: &str = "the script could not be read, so only its declared keys were copied";
const SELECTS: &str = "the script selects another database";
const ERASES: &str = "the command acts on keys that it does not name";

#[derive(Debug)]
pub struct UndoRules {
    keys: Vec<Glob>,
    changes: Vec<Glob>,
    /// The most memory that a key may take on the server.
    pub(super) max_key: u64,
    recorded: RecentMap<Recorded>,
}

/// What the store has been given for a sender in this period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Recorded {
    /// With a fingerprint of the value.
    Copy(u64),
    Absent,
    Gap,
}

/// Who writes, where and when.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    client: &'a Client,
    db: Option<u32>,
    now: Instant,
    pub(super) unix_millis: i64,
}

/// Something that must be in the store before a command runs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Need<'a> {
    /// With `may_be_value`, the name is an argument of a script that may as well be a value.
    Copy {
        key: Cow<'a, [u8]>,
        reason: Reason,
        may_be_value: bool,
    },
    Gap {
        prefix: Cow<'a, [u8]>,
        db: Option<u32>,
        cause: &'static str,
    },
}

/// Of several reasons to copy a key, the first counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// The command does not run without the copy.
    Delete,
    /// The same, but the script may leave the key as it is, so an equal copy is not saved again.
    ScriptDelete,
    /// The command runs even without the copy.
    Change,
}

impl UndoRules {
    /// `keys` are copied before they are deleted, and `changes` before any write.
    pub fn new(keys: Vec<Glob>, changes: Vec<Glob>, max_key: u64) -> Self {
        Self { keys, changes, max_key, recorded: RecentMap::new(MAX_REMEMBERED, PERIOD) }
    }

    /// A quick test, which is false for a command that writes only other keys.
    #[inline]
    pub(crate) fn may_concern(&self, command: &Command) -> bool {
        command.spec.writes()
            && (command.spec.keys == Keys::None
                || matches!(command.spec.role, Role::Script(_))
                || command.written_keys().any(|key| self.protects(key)))
    }

    /// A script needs nothing until it has been analysed. A key may be visited more than once.
    #[inline]
    pub(crate) fn for_each_need<'a>(
        &self,
        (command, script): (&Command<'a>, Option<&'a Script>),
        writer: &Writer,
        mut visit: impl FnMut(Need<'a>),
    ) {
        let copy =
            |key: &'a [u8], reason| Need::Copy { key: key.into(), reason, may_be_value: false };
        if matches!(command.spec.role, Role::Script(_)) {
            let script = script.filter(|_| command.spec.keys != Keys::None);
            return script
                .into_iter()
                .for_each(|it| self.script_needs(*command, it, writer, &mut visit));
        } else if command.spec.keys == Keys::None && command.damage().is_some() {
            let db = writer.db.filter(|_| command.name() == "FLUSHDB");
            return self.gap(b"", db, ERASES, writer).into_iter().for_each(visit);
        }
        for key in command.written_keys() {
            if matches(&self.changes, key) && self.lacks_copy(key, writer) {
                visit(copy(key, Reason::Change));
            }
        }
        command.for_each_destroyed_key(writer.unix_millis, |key| {
            if self.protects(key) {
                visit(copy(key, Reason::Delete));
            }
        });
    }

    pub(super) fn recorded(&self, what: impl Hash, writer: &Writer) -> Option<Recorded> {
        self.recorded.get(writer.id(what), writer.now)
    }

    /// `id` comes from [`Writer::id`].
    pub(super) fn remember(&self, id: u64, recorded: Recorded, now: Instant) {
        self.recorded.insert(id, recorded, now);
    }

    fn script_needs<'a>(
        &self,
        command: Command<'a>,
        script: &'a Script,
        writer: &Writer,
        visit: &mut dyn FnMut(Need<'a>),
    ) {
        let mut writes_protected = false;
        let runs_other_queue = LazyCell::new(|| self.runs_other_queue(command));
        for write in script.writes(command, writer.unix_millis) {
            let patterns = || self.patterns(write.destroys);
            if !patterns().any(|glob| glob.may_match_after(write.start())) {
                continue;
            }
            let reason = if write.destroys { Reason::ScriptDelete } else { Reason::Change };
            write.for_each_name(|name| {
                let may_be_value = matches!(name, WrittenName::Possible(_));
                let need = match name {
                    WrittenName::Prefix(prefix) if prefix.is_empty() && *runs_other_queue => return,
                    WrittenName::Prefix(prefix)
                        if patterns().any(|it| it.may_match_after(&prefix)) =>
                    {
                        self.gap(&prefix, writer.db, COMPUTED, writer)
                    }
                    WrittenName::Key(key) | WrittenName::Possible(key)
                        if patterns().any(|it| it.matches(&key)) =>
                    {
                        let is_needed = write.destroys || self.lacks_copy(&key, writer);
                        is_needed.then_some(Need::Copy { key, reason, may_be_value })
                    }
                    _ => return,
                };
                writes_protected = true;
                need.into_iter().for_each(&mut *visit);
            });
        }
        let erases = || {
            let mut calls = script.calls(command).filter_map(|(_, called)| called);
            calls.any(|called| called.keys == Keys::None && called.damage().is_some())
        };
        let (db, cause) = match script.analysis.unchecked {
            _ if !command.spec.writes() || script.analysis.no_writes => return,
            Some(_) => (writer.db, UNREAD),
            None if erases() => (None, ERASES),
            None if writes_protected && script.selects(command) => (None, SELECTS),
            None => return,
        };
        self.gap(b"", db, cause, writer).into_iter().for_each(visit);
    }

    /// Whether the script works on a job queue that is not protected. Queues read their jobs' names from
    /// the server all the time, and a gap for each would make every restore look incomplete.
    fn runs_other_queue(&self, command: Command) -> bool {
        let prefix = command.first_key().and_then(|key| Some(&key[..=memchr::memrchr(b':', key)?]));
        prefix.is_some_and(|prefix| {
            !self.patterns(true).any(|glob| glob.may_match_after(prefix))
                && command.keys().filter(|key| key.starts_with(prefix)).nth(2).is_some()
                && is_named_like_a_job(prefix)
        })
    }

    /// `None` if the store has it already, or if the server will not run the command.
    fn gap(
        &self,
        prefix: &[u8],
        db: Option<u32>,
        cause: &'static str,
        writer: &Writer,
    ) -> Option<Need<'static>> {
        let is_new = self.recorded((prefix, cause.as_bytes()), writer).is_none();
        (is_new && !writer.client.may_lack_login).then(|| Need::Gap {
            prefix: prefix.to_vec().into(),
            db,
            cause,
        })
    }

    /// A key that was missing may have been created since, by anyone.
    #[inline]
    fn lacks_copy(&self, key: &[u8], writer: &Writer) -> bool {
        matches!(self.recorded(key, writer), None | Some(Recorded::Absent))
    }

    #[inline]
    fn protects(&self, key: &[u8]) -> bool {
        matches(&self.changes, key) || matches(&self.keys, key)
    }

    fn patterns(&self, destroys: bool) -> impl Iterator<Item = &Glob> {
        self.changes.iter().chain(if destroys { &self.keys[..] } else { &[] })
    }
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(client: &'a Client, db: Option<u32>, cx: &Context) -> Self {
        Self { client, db, now: cx.now, unix_millis: cx.unix_millis(cx.now) }
    }

    /// When the present period ends, in Unix milliseconds.
    #[inline]
    pub(super) fn period_end(&self) -> i64 {
        let period = PERIOD.as_millis() as i64;
        (self.unix_millis / period + 1) * period
    }

    /// Tells senders apart as finely as the filters of `restore` do.
    #[inline]
    pub(super) fn id(&self, what: impl Hash) -> u64 {
        let Client { user, name, service, address, node, .. } = self.client;
        let sender = (user, name, service, address.map(|address| address.ip()));
        fingerprint_of((sender, node, self.db, self.period_end(), what))
    }
}

#[inline]
fn matches(patterns: &[Glob], key: &[u8]) -> bool {
    patterns.iter().any(|glob| glob.matches(key))
}
