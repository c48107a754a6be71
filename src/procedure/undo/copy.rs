//! Measures, dumps and saves the keys of the commands that wait for it.
//!
//! It takes them a part at a time, so that neither the server nor the proxy is held up by many large
//! ones. The gaps are saved last, since a command that is refused leaves none.

use std::{mem::discriminant, ops::Range};

use foldhash::{HashMap, HashSet};

use super::{KeyCopy, Need, Reason, RecordKind, Writer, rules::Recorded, size::Size};
use crate::{
    guard::{Client, Mode, fingerprint_of},
    procedure::{Answers, Ask, Context, Database, Input, Procedure, Step, Task, TaskResult},
    resp::Reply,
};

/// The most keys that are measured at once.
const PART: usize = 512;

/// Keys are dumped at once up to about this size.
const PART_BYTES: u64 = 4 << 20;

/// Is remembered like a key, so that a server without the command is asked only once in a period.
const NO_MEMORY_USAGE: () = ();

pub struct CopyKeys {
    client: Client,
    pub db: Option<u32>,
    /// If no connection can ask for a key, its transaction can dump it.
    pub can_copy_inside_exec: bool,
    /// Each command's name, and why it may not simply run.
    pub commands: Vec<(&'static str, Option<CopyFailure>)>,
    keys: Vec<Key>,
    /// The position of each key that is only changed. Its first copy stands for all the commands.
    changed: HashMap<Box<[u8]>, usize>,
    /// The keys that are under way. Those before them are done with.
    part: Range<usize>,
    /// Those that the present step is about.
    asked: Vec<usize>,
    /// Each with the position of its command, and its id in the table of what is recorded.
    gaps: Vec<(usize, u64, KeyCopy)>,
    /// What is remembered once the store has answered.
    saving: Vec<(u64, Recorded)>,
}

pub enum CopyFailure {
    /// The command is refused with this error.
    Refused(String),
    /// No connection could ask for its keys, so its transaction must dump them.
    Unasked,
}

struct Key {
    name: Box<[u8]>,
    reason: Reason,
    may_be_value: bool,
    /// The positions of the commands that write it. There is at least one.
    commands: Vec<usize>,
    /// `None` once nothing more is to be asked.
    size: Option<Size>,
}

impl CopyKeys {
    pub fn new(client: &Client, db: Option<u32>) -> Self {
        let (commands, keys, changed, asked, gaps, saving) = Default::default();
        let (client, can_copy_inside_exec) = (client.clone(), false);
        Self {
            client,
            db,
            can_copy_inside_exec,
            commands,
            keys,
            changed,
            part: 0..0,
            asked,
            gaps,
            saving,
        }
    }

    pub fn add(&mut self, name: &'static str, needs: Vec<Need>, cx: &Context) {
        let command = self.commands.len();
        self.commands.push((name, None));
        for need in needs {
            match need {
                Need::Copy { key, reason: Reason::Change, .. }
                    if let Some(&at) = self.changed.get(&*key) =>
                {
                    self.keys[at].commands.push(command)
                }
                Need::Copy { key, reason, may_be_value } => {
                    if reason == Reason::Change {
                        self.changed.insert(key.as_ref().into(), self.keys.len());
                    }
                    let (commands, size) = (vec![command], Some(Size::Unknown));
                    self.keys.push(Key { name: key.into(), reason, may_be_value, commands, size });
                }
                Need::Gap { prefix, db, cause } => {
                    let id = self.writer(cx).id((&*prefix, cause.as_bytes()));
                    let gap = self.gap(command, cause, cx);
                    self.gaps.push((command, id, KeyCopy { db, key: prefix.into(), ..gap }));
                }
            }
        }
    }

    /// The value that a delete would find under such a name is not there yet.
    pub fn fail_destinations(&mut self, destinations: &HashSet<Vec<u8>>, cx: &mut Context) {
        for key in 0..self.keys.len() {
            let Key { name, reason, .. } = &self.keys[key];
            if *reason != Reason::Change && destinations.contains(&**name) {
                self.fail(key, "this transaction renames or moves a value to it first", cx);
            }
        }
    }

    /// Asks about those of the part's keys that are least far on. `None` if that needed no server.
    fn next_step(&mut self, cx: &mut Context) -> Option<Step> {
        let stage = loop {
            let sizes = self.part.clone().filter_map(|key| self.pending_size(key));
            match sizes.min() {
                Some(size) => break discriminant(&size),
                None if self.part.end == self.keys.len() => return Some(self.save_gaps()),
                None => self.begin_part(cx),
            }
        };
        let (mut ask, mut bytes) = (Ask::default(), 0);
        for key in self.part.clone() {
            let is_due = |size: &Size| discriminant(size) == stage && bytes < PART_BYTES;
            let Some(size) = self.pending_size(key).filter(is_due) else { continue };
            let name = &self.keys[key].name;
            ask = match size {
                Size::Known(_) => ask.and(&[b"DUMP", name]).and(&[b"PTTL", name]),
                _ => size.add_question(name, ask),
            };
            bytes = bytes.saturating_add(size.bytes());
            self.asked.push(key);
        }
        match self.db {
            _ if ask.is_empty() => self.handle_answers(&Answers::new(cx.now), cx),
            Some(db) => Some(Step::Ask(ask.in_db(Database::Number(db)))),
            None => self.handle_answers(&Answers::failed("the database is unknown", cx.now), cx),
        }
    }

    fn begin_part(&mut self, cx: &Context) {
        self.part = self.part.end..self.keys.len().min(self.part.end + PART);
        if self.recorded(NO_MEMORY_USAGE, cx).is_some() {
            for key in &mut self.keys[self.part.clone()] {
                key.size = key.size.map(|_| Size::Untyped);
            }
        }
    }

    /// A delete that will not simply run needs none of its other keys.
    fn pending_size(&self, key: usize) -> Option<Size> {
        let Key { reason, commands, size, .. } = &self.keys[key];
        size.filter(|_| *reason == Reason::Change || self.commands[commands[0]].1.is_none())
    }

    fn handle_answers(&mut self, answers: &Answers, cx: &mut Context) -> Option<Step> {
        let (mut replies, mut copies) = (answers.iter(), Vec::new());
        for key in std::mem::take(&mut self.asked) {
            let copy = match self.keys[key].size.take() {
                Some(Size::Missing) => self.absence(key),
                Some(Size::Known(_)) => {
                    self.handle_dump(key, replies.next().zip(replies.next()), cx)
                }
                Some(size) => {
                    self.handle_size(key, size, replies.next(), cx);
                    None
                }
                None => None,
            };
            if let Some(copy) = copy.filter(|copy| self.is_new(key, copy, cx)) {
                self.asked.push(key);
                copies.push(copy);
            }
        }
        (!copies.is_empty()).then(|| self.save(copies))
    }

    fn handle_size(&mut self, key: usize, size: Size, reply: Option<Reply>, cx: &mut Context) {
        let Some(undo) = &cx.shared.undo else { return };
        match reply.and_then(|reply| size.after(reply)) {
            None => self.handle_error(key, reply, cx),
            Some(Size::Known(bytes)) if bytes > undo.max_key => self.fail(
                key,
                "it is over [undo] max_key; raise that, or remove its elements in parts",
                cx,
            ),
            next => self.keys[key].size = next,
        }
        if size == Size::Unknown && reply.is_some_and(|reply| reply.is_unknown_command()) {
            undo.remember(self.writer(cx).id(NO_MEMORY_USAGE), Recorded::Gap, cx.now);
        }
    }

    fn handle_dump(
        &mut self,
        key: usize,
        replies: Option<(Reply, Reply)>,
        cx: &mut Context,
    ) -> Option<KeyCopy> {
        let Some((dump, ttl)) = replies.filter(|(dump, ttl)| !(dump.is_error() || ttl.is_error()))
        else {
            let error = replies.map(|(dump, ttl)| if dump.is_error() { dump } else { ttl });
            self.handle_error(key, error, cx);
            return None;
        };
        let writer = self.writer(cx);
        let until = if self.keys[key].reason == Reason::Delete { 0 } else { writer.period_end() };
        let copy = KeyCopy { until, ..self.record(key) };
        copy.with_value(dump, ttl, writer.unix_millis).or_else(|| self.absence(key))
    }

    /// Without a reply, the server could not be asked.
    fn handle_error(&mut self, key: usize, reply: Option<Reply>, cx: &mut Context) {
        let Key { reason, may_be_value, ref commands, .. } = self.keys[key];
        let cause = match reply.map(|reply| (reply, reply.error_code())) {
            None if reason != Reason::Change && self.can_copy_inside_exec => {
                self.commands[commands[0]].1.get_or_insert(CopyFailure::Unasked);
                return;
            }
            None => "the server could not be asked for it",
            Some((_, None)) => "the server refuses MEMORY USAGE, and its type has no length",
            Some((_, Some(b"NOPERM"))) => {
                "this user may not run MEMORY USAGE, DUMP and PTTL on it; grant those rights"
            }
            Some((_, Some(b"ERR" | b"WRONGTYPE"))) => "the server refuses to measure or dump it",
            // A script cannot reach a key on another node, and such an argument may be no key at all.
            Some((_, Some(b"MOVED" | b"ASK"))) if may_be_value => return,
            // The command would get this redirection or error too, and the client acts on it.
            Some((error, _)) => {
                let is_enforced = self.is_enforced(cx);
                for &command in commands.iter().filter(|_| is_enforced) {
                    self.commands[command]
                        .1
                        .get_or_insert(CopyFailure::Refused(error.error_text()));
                }
                return;
            }
        };
        self.fail(key, cause, cx);
    }

    /// Without this record, the sender's own value would later pass for the key's earlier one.
    fn absence(&self, key: usize) -> Option<KeyCopy> {
        let Key { reason, may_be_value, .. } = self.keys[key];
        let is_wanted = reason == Reason::Change && !may_be_value;
        is_wanted.then(|| KeyCopy { kind: RecordKind::Absent, ..self.record(key) })
    }

    /// Whether the store lacks the record. If so, it is remembered once it has been saved.
    fn is_new(&mut self, key: usize, copy: &KeyCopy, cx: &Context) -> bool {
        if self.keys[key].reason == Reason::Delete {
            return true;
        }
        let recorded = match copy.kind {
            RecordKind::Absent => Recorded::Absent,
            _ => Recorded::Copy(fingerprint_of(&copy.payload)),
        };
        let is_new = self.recorded(&*copy.key, cx) != Some(recorded);
        self.saving.extend(is_new.then_some((self.writer(cx).id(&*copy.key), recorded)));
        is_new
    }

    /// Refuses a delete, and otherwise leaves a gap.
    fn fail(&mut self, key: usize, cause: &str, cx: &mut Context) {
        let has_gap = self.recorded(&*self.keys[key].name, cx) == Some(Recorded::Gap);
        if !(self.refuse(key, cause, cx) || has_gap) {
            let Key { name, may_be_value, commands, .. } = &self.keys[key];
            let (gap, id) = (self.gap(commands[0], cause, cx), self.writer(cx).id(&**name));
            let gap = match may_be_value {
                true => gap,
                false => KeyCopy { kind: RecordKind::KeyGap, key: name.clone(), ..gap },
            };
            self.gaps.push((commands[commands.len() - 1], id, gap));
        }
    }

    /// Reports that the key has no copy, and returns whether its command is refused for that.
    fn refuse(&mut self, key: usize, cause: &str, cx: &mut Context) -> bool {
        let is_refused = self.keys[key].reason != Reason::Change && self.is_enforced(cx);
        self.keys[key].size = None;
        let failure = &mut self.commands[self.keys[key].commands[0]].1;
        if !matches!(failure, Some(CopyFailure::Refused(_))) {
            cx.worker.counters.copies_failed += 1;
            cx.observer.copy_failed(&self.client, cause);
            if is_refused {
                *failure = Some(CopyFailure::Refused(format!(
                    "ERR respguard[undo]: nothing was deleted, since a key cannot be copied: {cause}"
                )));
            }
        }
        is_refused
    }

    fn handle_saved(&mut self, outcome: Result<(), String>, cx: &mut Context) {
        let (keys, saving) = (std::mem::take(&mut self.asked), std::mem::take(&mut self.saving));
        let Some(undo) = &cx.shared.undo else { return };
        // The store keeps track of gaps that it could not write, so they are not tried again.
        let Some(cause) = outcome.err().filter(|_| !keys.is_empty()) else {
            let absent = saving.iter().filter(|(_, it)| *it == Recorded::Absent).count();
            cx.worker.counters.keys_saved += (keys.len() - absent) as u64;
            return saving.into_iter().for_each(|(id, it)| undo.remember(id, it, cx.now));
        };
        for key in keys {
            if !self.refuse(key, &cause, cx) {
                let (writer, Key { name, commands, .. }) = (self.writer(cx), &self.keys[key]);
                let (id, tried) = (writer.id((&b""[..], cause.as_bytes())), writer.id(&**name));
                let command = commands[commands.len() - 1];
                if self.recorded((&b""[..], cause.as_bytes()), cx).is_none() {
                    self.gaps.push((command, id, self.gap(command, &cause, cx)));
                }
                undo.remember(tried, Recorded::Gap, cx.now);
            }
        }
    }

    fn save_gaps(&mut self) -> Step {
        let (mut seen, mut gaps) = (HashSet::default(), Vec::new());
        for (command, id, gap) in std::mem::take(&mut self.gaps) {
            let runs = !matches!(self.commands[command].1, Some(CopyFailure::Refused(_)));
            if runs && seen.insert(id) {
                self.saving.push((id, Recorded::Gap));
                gaps.push(gap);
            }
        }
        if gaps.is_empty() { Step::Done } else { self.save(gaps) }
    }

    fn save(&self, records: Vec<KeyCopy>) -> Step {
        Step::Run(Task::Save(Box::new(self.client.clone()), records))
    }

    fn record(&self, key: usize) -> KeyCopy {
        let Key { name, commands, .. } = &self.keys[key];
        let command = self.commands[commands[0]].0;
        KeyCopy { command, db: self.db, key: name.clone(), ..KeyCopy::default() }
    }

    fn gap(&self, command: usize, cause: &str, cx: &Context) -> KeyCopy {
        KeyCopy::gap(self.commands[command].0, self.db, cause, self.writer(cx).period_end())
    }

    fn recorded(&self, what: impl std::hash::Hash, cx: &Context) -> Option<Recorded> {
        cx.shared.undo.as_ref()?.recorded(what, &self.writer(cx))
    }

    fn writer(&self, cx: &Context) -> Writer<'_> {
        Writer::new(&self.client, self.db, cx)
    }

    fn is_enforced(&self, cx: &Context) -> bool {
        cx.policy.mode_for(&self.client) == Mode::Enforce
    }
}

impl Procedure for CopyKeys {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        match input {
            Input::Answers(answers) if let Some(step) = self.handle_answers(&answers, cx) => {
                return step;
            }
            Input::Task(TaskResult::Saved(outcome)) => self.handle_saved(outcome, cx),
            _ => {}
        }
        loop {
            if let Some(step) = self.next_step(cx) {
                return step;
            }
        }
    }
}
