//! Saves a copy of each protected key before a command deletes it.
//!
//! The keys are measured and dumped a part at a time, so that neither the server nor the proxy is
//! held up by many large ones.

use std::ops::Range;

use foldhash::HashSet;

use super::{Answers, Ask, Context, Database, Input, KeyCopy, Procedure, Step, Task, TaskResult};
use crate::{guard::Client, resp::Reply};

/// The most keys that are measured at once.
const PART: usize = 512;

/// Keys are dumped at once up to about this size.
const PART_BYTES: i64 = 4 << 20;

pub struct CopyKeys {
    client: Client,
    db: Option<u32>,
    /// Each with the position of its command.
    keys: Vec<(usize, Box<[u8]>)>,
    /// The keys that are under way. Those before them are done with.
    part: Range<usize>,
    /// Those of the part that are being dumped, once it has been measured.
    dumping: Option<Vec<usize>>,
    /// Each command's name, and why one of its keys has no copy.
    pub commands: Vec<(&'static str, Option<CopyFailure>)>,
}

pub enum CopyFailure {
    Copy(String),
    /// No connection could carry the commands.
    Unasked,
    /// The command would get this redirection or error too, and the client acts on it.
    Server(String),
}

impl CopyKeys {
    pub fn new(client: &Client, db: Option<u32>) -> Self {
        let (keys, commands) = Default::default();
        Self { client: client.clone(), db, keys, part: 0..0, dumping: None, commands }
    }

    pub fn add(&mut self, command: &'static str, keys: &[&[u8]]) {
        self.keys.extend(keys.iter().map(|&key| (self.commands.len(), key.into())));
        self.commands.push((command, None));
    }

    /// What such a key will hold when it is deleted is not yet there to be copied.
    pub fn fail_destinations(&mut self, destinations: &HashSet<Vec<u8>>) {
        for key in 0..self.keys.len() {
            if destinations.contains(&*self.keys[key].1) {
                self.fail(key, "this transaction renames or moves a value to it first");
            }
        }
    }

    fn measure_next_part(&mut self) -> Step {
        self.part = self.part.end..self.keys.len().min(self.part.end + PART);
        let keys = self.keys[self.part.clone()].iter();
        self.ask(keys.fold(Ask::default(), |ask, (_, key)| ask.and(&[b"MEMORY", b"USAGE", key])))
    }

    fn handle_sizes(&mut self, answers: &Answers, cx: &Context) -> Step {
        let most = cx.shared.undo.as_ref().map_or(0, |undo| undo.max_key);
        let (mut replies, mut total) = (answers.iter(), 0);
        for key in self.part.clone() {
            let size = self.check(key, replies.next()).and_then(|size| size.integer()).unwrap_or(0);
            if size as u64 > most {
                let cause = format!(
                    "it takes {size} bytes, which is over [undo] max_key; raise that, or remove its elements in parts"
                );
                self.fail(key, &cause);
            }
            total += size;
            if total >= PART_BYTES {
                self.part.end = key + 1;
                break;
            }
        }
        let has_not_failed = |&key: &usize| self.commands[self.keys[key].0].1.is_none();
        let wanted: Vec<_> = self.part.clone().filter(has_not_failed).collect();
        if wanted.is_empty() {
            return self.measure_next_part();
        }
        let keys = self.dumping.insert(wanted).iter().map(|&key| &self.keys[key].1);
        let ask =
            keys.fold(Ask::default(), |ask, key| ask.and(&[b"DUMP", key]).and(&[b"PTTL", key]));
        self.ask(ask)
    }

    fn handle_dumps(&mut self, wanted: Vec<usize>, answers: &Answers, cx: &mut Context) -> Step {
        let (now, mut replies, mut copies) = (cx.unix_millis(cx.now), answers.iter(), Vec::new());
        for key in wanted {
            let replies = (self.check(key, replies.next()), self.check(key, replies.next()));
            let (command, key) = (self.commands[self.keys[key].0].0, self.keys[key].1.clone());
            copies.extend(
                self.db.and_then(|db| KeyCopy::from_replies((command, db, key), replies, now)),
            );
        }
        if copies.is_empty() {
            return self.measure_next_part();
        }
        cx.worker.counters.keys_saved += copies.len() as u64;
        Step::Run(Task::Save(Box::new(self.client.clone()), copies))
    }

    fn ask(&self, ask: Ask) -> Step {
        match self.db {
            _ if ask.is_empty() => Step::Done,
            Some(db) => Step::Ask(ask.in_db(Database::Number(db))),
            None => Step::Ask(ask),
        }
    }

    /// Returns the reply to a look-up of this key, unless that failed.
    fn check<'a>(&mut self, key: usize, reply: Option<Reply<'a>>) -> Option<Reply<'a>> {
        match reply.map(|reply| (reply, reply.error_code())) {
            Some((_, None)) if self.db.is_some() => return reply,
            Some((_, None)) | None => {
                self.commands[self.keys[key].0].1.get_or_insert(CopyFailure::Unasked);
            }
            Some((_, Some(b"NOPERM"))) => self.fail(
                key,
                "this user may not run MEMORY USAGE, DUMP and PTTL on it; grant those rights",
            ),
            Some((_, Some(b"ERR"))) => {
                self.fail(key, "the server refuses MEMORY USAGE, DUMP or PTTL")
            }
            Some((error, _)) => {
                let failure = &mut self.commands[self.keys[key].0].1;
                failure.get_or_insert(CopyFailure::Server(error.error_text()));
            }
        }
        None
    }

    fn fail(&mut self, key: usize, cause: &str) {
        self.commands[self.keys[key].0].1.get_or_insert_with(|| CopyFailure::Copy(cause.into()));
    }
}

impl Procedure for CopyKeys {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        match (input, self.dumping.take()) {
            (Input::Answers(answers), None) => self.handle_sizes(&answers, cx),
            (Input::Answers(answers), Some(wanted)) => self.handle_dumps(wanted, &answers, cx),
            (Input::Task(TaskResult::Saved(Err(cause))), _) => {
                self.part.clone().for_each(|key| self.fail(key, &cause));
                self.measure_next_part()
            }
            _ => self.measure_next_part(),
        }
    }
}
