//! Works out, from a command and its reply, what happened to the expiry of each key.

use super::{Command, Condition, Effect, Expiry, Success};
use crate::resp::Reply;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Written; an expiry that it had is still there.
    Updated,
    /// Written; it has no expiry now.
    Replaced,
    /// May have been written, and may have any expiry.
    Unclear,
    /// Its expiry, or its lack of one, is what the app asked for; or it is gone.
    Settled,
    /// It has the value and expiry of the command's first key. `db` is set if that is another.
    Received { db: Option<u32>, source_remains: bool },
}

impl<'a> Command<'a> {
    /// Calls `visit` for each key that the command changed. With no reply, it assumes success.
    #[inline]
    pub fn for_each_change(&self, reply: Option<&Reply>, mut visit: impl FnMut(&'a [u8], Change)) {
        if self.spec.effect != Effect::Opaque && reply.is_some_and(Reply::is_error) {
            return;
        }
        let succeeded = |success| reply.is_none_or(|reply| self.succeeded(success, reply));
        let carried = reply.is_none_or(|reply| reply.integer() != Some(0));
        let db = |at| self.integer(at).and_then(|db| u32::try_from(db).ok());
        let (keys, change) = match self.spec.effect {
            Effect::None => return,
            Effect::Updates(success) => {
                (Which::First, succeeded(success).then_some(Change::Updated))
            }
            Effect::UpdatesAll(success) => {
                (Which::All, succeeded(success).then_some(Change::Updated))
            }
            Effect::Pops => (Which::NamedInReply, Some(Change::Updated)),
            Effect::Replaces => (Which::First, Some(Change::Replaced)),
            Effect::Stores => (Which::Second, Some(Change::Replaced)),
            Effect::Sets => (Which::All, self.change_by_set(reply)),
            Effect::Restores if self.expiry().is_set() => (Which::First, Some(Change::Settled)),
            Effect::Restores => (Which::First, Some(Change::Replaced)),
            Effect::Expires => {
                (Which::First, succeeded(Success::Positive).then_some(Change::Settled))
            }
            Effect::Persists => (Which::First, Some(Change::Settled)),
            Effect::MayExpire => (Which::First, self.change_by_getex_or_increx(reply)),
            Effect::Deletes(success) => (Which::All, succeeded(success).then_some(Change::Settled)),
            Effect::Renames => {
                let renamed = carried && self.arg(1) != self.arg(2);
                (
                    Which::Second,
                    renamed.then_some(Change::Received { db: None, source_remains: false }),
                )
            }
            Effect::Copies => {
                let db = self.destination_db();
                (Which::Second, carried.then_some(Change::Received { db, source_remains: true }))
            }
            Effect::Moves => (
                Which::First,
                carried.then_some(Change::Received { db: db(2), source_remains: false }),
            ),
            Effect::Opaque => {
                (Which::All, reply.is_none_or(may_have_run).then_some(Change::Unclear))
            }
        };
        let Some(change) = change else { return };
        let key = match (keys, reply) {
            (Which::First, _) => self.first_key(),
            (Which::All, _) if self.spec.has_one_key() => self.first_key(),
            (Which::Second, _) => self.keys().nth(1),
            (Which::NamedInReply, Some(reply)) => {
                let named = reply.elements().next().and_then(|name| name.bulk());
                self.keys().find(|&key| Some(key) == named)
            }
            _ => return self.keys().for_each(|key| visit(key, change)),
        };
        key.into_iter().for_each(|key| visit(key, change));
    }

    /// Whether a command of the SET family stored its value; `None` where the reply does not tell.
    fn set_succeeded(&self, reply: &Reply) -> Option<bool> {
        if reply.is_error() {
            return Some(false);
        }
        let options = self.set_options()?;
        match (options.returns_old, options.condition) {
            (false, _) => Some(!reply.is_nil() && reply.integer() != Some(0)),
            (true, Condition::Always) => Some(true),
            (true, Condition::IfAbsent) => Some(reply.is_nil()),
            (true, Condition::IfPresent) => Some(!reply.is_nil()),
            (true, Condition::ByValue) => None,
        }
    }

    fn change_by_set(&self, reply: Option<&Reply>) -> Option<Change> {
        let stored = reply.map_or(Some(true), |reply| self.set_succeeded(reply));
        match (stored, self.set_options().map(|options| options.expiry)) {
            (Some(false), _) => None,
            (None, _) | (_, None) => Some(Change::Unclear),
            (_, Some(Expiry::Keep)) => Some(Change::Updated),
            (_, Some(Expiry::Unnamed)) => Some(Change::Replaced),
            _ => Some(Change::Settled),
        }
    }

    fn change_by_getex_or_increx(&self, reply: Option<&Reply>) -> Option<Change> {
        match self.expiry() {
            // INCREX answers the new value and the increment that it applied.
            Expiry::Unnamed if self.name() == "INCREX" => {
                let applied = reply.and_then(|reply| reply.elements().nth(1)?.integer());
                (applied != Some(0)).then_some(Change::Updated)
            }
            Expiry::Unnamed => None,
            _ => Some(Change::Settled),
        }
    }

    fn succeeded(&self, success: Success, reply: &Reply) -> bool {
        match success {
            Success::Always => true,
            Success::Positive => reply.integer() > Some(0) || reply.bytes() == b"#t\r\n",
            Success::NotEmpty => !reply.is_nil() && reply.array_length() != Some(0),
            Success::AnyOne => reply.elements().any(|element| element.integer() == Some(1)),
            Success::AnyString => reply.elements().any(|element| !element.is_nil()),
            Success::Scored => {
                let is_flag =
                    |&at: &usize| self.is_any_option(at, &["NX", "XX", "GT", "LT", "CH", "INCR"]);
                let mut flags = (2..self.arg_count()).take_while(is_flag);
                let counts_every_change = flags.any(|at| self.is_any_option(at, &["NX", "CH"]));
                !(reply.is_nil() || (counts_every_change && reply.integer() == Some(0)))
            }
            Success::FieldWritten => self.has_option(2, "SET") || self.has_option(2, "INCRBY"),
            Success::RangeWritten => self.arg(3).is_some_and(|value| !value.is_empty()),
        }
    }
}

enum Which {
    First,
    Second,
    All,
    NamedInReply,
}

/// A script can write and then fail, so only a refusal to start it proves that nothing changed.
fn may_have_run(reply: &Reply) -> bool {
    const REFUSALS: [&[u8]; 12] = [
        b"-NOSCRIPT",
        b"-NOAUTH",
        b"-NOPERM",
        b"-MOVED",
        b"-ASK",
        b"-CROSSSLOT",
        b"-READONLY",
        b"-BUSY ",
        b"-LOADING",
        b"-ERR Function not found",
        b"-ERR Error compiling",
        b"-ERR wrong number",
    ];
    let raised_inside = memchr::memmem::find(reply.bytes(), b" script: ").is_some();
    !REFUSALS.iter().any(|refusal| reply.bytes().starts_with(refusal)) || raised_inside
}
