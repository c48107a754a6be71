//! Saves a copy of each protected key before a command deletes it.
//!
//! Such a command is held, together with the plain deletes right behind it. Their keys are measured
//! and dumped a part at a time, and the commands are sent once the store has every copy.

use std::{ops::Range, time::Duration};

use bytes::BytesMut;

use super::{Context, KeyCopy, NotYet, Session, Task, lookup::Topic, notes::Notes};
use crate::{
    command::{Command, Effect, Spec},
    guard::{Replies, TimedReply},
    resp::{Reply, RequestReader},
};

/// The most commands that are held, and the most keys that are measured at once.
const PART: usize = 512;

/// Keys are dumped at once up to about this size.
const PART_BYTES: i64 = 4 << 20;

#[derive(Default)]
pub struct HeldDeletes {
    commands: Vec<Held>,
    /// Each with the position of its command.
    keys: Vec<(usize, Box<[u8]>)>,
    /// The database of the keys.
    db: Option<u32>,
    /// How many of the keys are done with.
    saved: usize,
    is_saving: bool,
    bytes: usize,
}

struct Held {
    spec: &'static Spec,
    request: BytesMut,
    notes: Box<Notes>,
    failure: Option<Failure>,
}

/// Why one of a command's keys has no copy.
enum Failure {
    Copy(String),
    /// The command would get this redirection or error too, and the client acts on it.
    Server(String),
}

impl HeldDeletes {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn command_of(&mut self, key: usize) -> &mut Held {
        &mut self.commands[self.keys[key].0]
    }

    fn fail(&mut self, key: usize, cause: &str) {
        self.command_of(key).failure.get_or_insert_with(|| Failure::Copy(cause.into()));
    }

    /// Returns the reply to a look-up of this key, unless that failed.
    fn check<'a>(&mut self, key: usize, reply: Option<Reply<'a>>) -> Option<Reply<'a>> {
        match reply.map(|reply| (reply, reply.error_code())) {
            Some((_, None)) => return reply,
            None => self.fail(key, "the server could not be asked for it"),
            Some((_, Some(b"NOPERM"))) => self.fail(
                key,
                "this user may not run MEMORY USAGE, DUMP and PTTL on it; grant those rights",
            ),
            Some((_, Some(b"ERR"))) => {
                self.fail(key, "the server refuses MEMORY USAGE, DUMP or PTTL")
            }
            Some((error, _)) => {
                _ = self.command_of(key).failure.get_or_insert(Failure::Server(error.error_text()))
            }
        }
        None
    }
}

#[inline(always)]
pub fn may_concern(command: &Command, cx: &Context) -> bool {
    cx.shared.undo.is_some()
        && command.spec.may_destroy_keys()
        && !protected_keys(command, cx).is_empty()
}

impl Session {
    /// Returns the notes if the command can be sent at once.
    #[inline]
    pub(super) fn hold_if_protected(
        &mut self,
        command: &Command,
        notes: Box<Notes>,
        cx: &Context,
    ) -> Option<Box<Notes>> {
        let may_delete = cx.shared.undo.is_some() && notes.plan.refusal.is_none();
        let keys = if may_delete { protected_keys(command, cx) } else { Vec::new() };
        if keys.is_empty() && self.deletes.is_none() {
            return Some(notes);
        }
        let db = command.destination_db().or(self.db_of_next_command());
        let held = self.deletes.get_or_insert_default();
        held.db = db;
        held.keys.extend(keys.into_iter().map(|key| (held.commands.len(), key.into())));
        let (spec, request) = (command.spec, command.bytes().into());
        held.commands.push(Held { spec, request, notes, failure: None });
        held.bytes += command.bytes().len() * 2;
        None
    }

    /// Only deletes join other deletes, since a write would change what a later one has to copy.
    #[inline]
    pub(super) fn can_join_held_deletes(&self, command: &Command) -> bool {
        let deletes = |spec: &Spec| matches!(spec.effect, Effect::Deletes(_));
        self.deletes.as_ref().is_none_or(|held| {
            deletes(command.spec)
                && held.commands.last().is_some_and(|last| deletes(last.spec))
                && !(held.is_saving || held.commands.len() >= PART)
                && self.client().replies == Replies::Counted
        })
    }

    #[inline]
    pub(super) fn send_held_deletes(&mut self, cx: &mut Context) -> Result<(), NotYet> {
        let Some(mut held) = self.deletes.take() else { return Ok(()) };
        held.is_saving = true;
        while held.saved < held.keys.len() {
            if let Err(paused) = self.save_part(&mut held, cx) {
                self.deletes = Some(held);
                return Err(paused);
            }
            self.preparation = None;
        }
        let mut reader = RequestReader::default();
        for Held { spec, request, mut notes, failure } in held.commands {
            let Some(request) = reader.reread(&request) else { continue };
            let command = Command { spec, request };
            if let Some(failure) = failure.filter(|_| notes.plan.refusal.is_none()) {
                notes.plan.refusal = self.handle_failed_copy(&command, failure, cx);
            }
            self.send(&command, notes, cx);
        }
        self.pause_if_ttl_may_move();
        self.pause.map_or(Ok(()), |_| Err(NotYet))
    }

    /// Returns the error for the client. In observe mode the command runs without its copy.
    fn handle_failed_copy(
        &self,
        command: &Command,
        failure: Failure,
        cx: &mut Context,
    ) -> Option<String> {
        let error = match failure {
            Failure::Server(error) => error,
            Failure::Copy(cause) => {
                cx.worker.counters.copies_failed += 1;
                cx.observer.copy_failed(self.client(), &cause);
                format!(
                    "ERR respguard[undo]: nothing was deleted, since a key cannot be copied: {cause}"
                )
            }
        };
        self.is_enforced(cx).then(|| {
            // A rule that has counted the keys as deleted must learn that they are not.
            let failed = TimedReply { reply: Reply::new(b"-ERR\r\n"), latency: Duration::ZERO };
            cx.policy.judge_reply(&self.rule_input(command, None, cx), &failed, cx.observer);
            error
        })
    }

    fn save_part(&mut self, held: &mut HeldDeletes, cx: &mut Context) -> Result<(), NotYet> {
        let part = self.measure_part(held, cx)?;
        let outcome = match self.preparation.as_mut().and_then(|kept| kept.saved.take()) {
            Some(outcome) => outcome,
            None => match self.dump_part(held, part.clone(), cx)? {
                copies if copies.is_empty() => Ok(()),
                copies => {
                    cx.worker.counters.keys_saved += copies.len() as u64;
                    let task = Task::Save(Box::new(self.client().clone()), copies);
                    return Err(self.start_task(task, cx));
                }
            },
        };
        if let Err(cause) = outcome {
            part.clone().for_each(|key| held.fail(key, &cause));
        }
        held.saved = part.end;
        Ok(())
    }

    /// Returns the keys to dump next.
    fn measure_part(
        &mut self,
        held: &mut HeldDeletes,
        cx: &mut Context,
    ) -> Result<Range<usize>, NotYet> {
        let (start, most) = (held.saved, cx.shared.undo.as_ref().map_or(0, |undo| undo.max_key));
        let keys = &held.keys[start..held.keys.len().min(start + PART)];
        let (count, mut total) = (keys.len(), 0);
        let sizes = self.look_up(Topic::Sizes, cx, |lookup| {
            keys.iter().fold(lookup.in_db(held.db), |lookup, (_, key)| {
                lookup.ask(&[b"MEMORY", b"USAGE", key])
            })
        })?;
        let destinations = self.transaction.destinations();
        for position in 0..count {
            if destinations.contains(&*held.keys[start + position].1) {
                held.fail(
                    start + position,
                    "this transaction renames or moves a value to it first",
                );
            }
            let reply = held.check(start + position, sizes.reply(position));
            let size = reply.and_then(|size| size.integer()).unwrap_or(0);
            if size as u64 > most {
                let cause = format!(
                    "it takes {size} bytes, which is over [undo] max_key; raise that, or remove its elements in parts"
                );
                held.fail(start + position, &cause);
            }
            total += size;
            if total >= PART_BYTES {
                return Ok(start..start + position + 1);
            }
        }
        Ok(start..start + count)
    }

    fn dump_part(
        &mut self,
        held: &mut HeldDeletes,
        part: Range<usize>,
        cx: &mut Context,
    ) -> Result<Vec<KeyCopy>, NotYet> {
        let wanted: Vec<_> = part.filter(|&key| held.command_of(key).failure.is_none()).collect();
        let Some(db) = held.db.filter(|_| !wanted.is_empty()) else {
            return Ok(Vec::new());
        };
        let dumps = self.look_up(Topic::Dumps, cx, |lookup| {
            let keys = wanted.iter().map(|&key| &held.keys[key].1);
            keys.fold(lookup.in_db(held.db), |lookup, key| {
                lookup.ask(&[b"DUMP", key]).ask(&[b"PTTL", key])
            })
        })?;
        let (now, mut copies) = (cx.unix_millis(dumps.answered_at), Vec::new());
        for (position, key) in wanted.into_iter().enumerate() {
            let mut reply = |offset| held.check(key, dumps.reply(position * 2 + offset));
            let (payload, ttl) =
                (reply(0).and_then(|dump| dump.bulk()), reply(1).and_then(|ttl| ttl.integer()));
            if let (Some(payload), Some(ttl @ -1..)) = (payload, ttl) {
                let (command, key) = (held.command_of(key).spec.name, held.keys[key].1.clone());
                let expires_at = (ttl >= 0).then(|| now.saturating_add(ttl));
                copies.push(KeyCopy { command, db, key, payload: payload.into(), expires_at });
            }
        }
        Ok(copies)
    }
}

fn protected_keys<'a>(command: &Command<'a>, cx: &Context) -> Vec<&'a [u8]> {
    let mut keys = Vec::new();
    if let Some(rules) = &cx.shared.undo {
        command.for_each_destroyed_key(cx.unix_millis(cx.now), |key| {
            keys.extend(rules.keys.iter().any(|glob| glob.matches(key)).then_some(key))
        });
    }
    keys
}
