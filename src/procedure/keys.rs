//! Answers KEYS by walking the database with SCAN.
//!
//! SCAN is open to users who may not run KEYS, so the walk must not give it to them. Redis checks the
//! right when it queues a command, and DISCARD keeps the command from running.

use std::{
    fmt,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};

use super::{
    Answers, Ask, CommandKey, Context, Database, FAILING_EXEC, Input, Pace, Procedure, Route, Step,
    keys_queue::{Place, Turn, WalkRequest},
    report_finding,
};
use crate::{
    guard::{Action, Client, WalkLimits, rules},
    resp::{Reply, encode_error, encode_header},
};

/// A client that has only half-closed still gets the answer of a walk this short.
const GRACE_AFTER_EOF: Duration = Duration::from_secs(1);

/// With a lower COUNT, the server would spend more on the command than on the keys.
const LEAST_COUNT: u32 = 32;

const POLL_PERIOD: Duration = Duration::from_millis(5);

pub struct KeysWalk {
    client: Client,
    pattern: Box<[u8]>,
    limits: WalkLimits,
    began_at: Instant,
    eof_at: Option<Instant>,
    stage: Stage,
    place: Option<Place>,
    pace: Pace,
    found: KeySet,
    pub outcome: KeysOutcome,
}

#[derive(Clone)]
pub enum KeysOutcome {
    /// KEYS itself is to be sent.
    Forward,
    Refuse(String),
    /// The reply, and the number of keys in it.
    Answer(Bytes, u64),
}

#[derive(Clone, Copy)]
enum Stage {
    /// If MULTI were refused, a KEYS behind it would run.
    TryingMulti,
    TryingKeys,
    /// For a user whose right to KEYS cannot be checked.
    Measuring,
    Waiting,
    /// With the COUNT of the step in flight.
    Scanning(u32),
}

impl KeysWalk {
    pub fn new(pattern: &[u8], limits: WalkLimits, client: &Client, now: Instant) -> Self {
        Self {
            client: client.clone(),
            pattern: pattern.into(),
            limits,
            began_at: now,
            eof_at: None,
            stage: Stage::TryingMulti,
            place: None,
            pace: Pace::default(),
            found: KeySet::default(),
            outcome: KeysOutcome::Forward,
        }
    }

    fn try_in_transaction(&mut self, stage: Stage) -> Step {
        self.stage = stage;
        let ask = match stage {
            Stage::TryingKeys => Ask::new(&[b"MULTI"]).and(&[b"KEYS", &self.pattern]),
            _ => Ask::new(&[b"MULTI"]),
        };
        // The user may lack the right to DISCARD.
        let ask = ask.and(&[b"DISCARD"]).and(&FAILING_EXEC);
        Step::Ask(ask.by(Route::Unwatched).in_db(Database::Any))
    }

    fn handle_trial(&mut self, answers: &Answers, cx: &mut Context) -> Step {
        let code = |position| answers.iter().nth(position).map(|reply| reply.error_code());
        match (self.stage, code(0), code(1)) {
            // The server will refuse KEYS itself, in its own words.
            (_, Some(Some(b"NOAUTH")), _)
            | (Stage::TryingKeys, _, Some(Some(b"NOPERM" | b"ERR"))) => Step::Done,
            (Stage::TryingMulti, Some(None), _) => self.try_in_transaction(Stage::TryingKeys),
            (Stage::TryingKeys, Some(None), _) => {
                let Client { node, user, credentials, was_reset, db, .. } = self.client.clone();
                let (login, pattern) = ((user, credentials, was_reset), self.pattern.clone());
                self.place = Some(cx.shared.walks.join(WalkRequest { node, login, db, pattern }));
                self.stage = Stage::Waiting;
                self.wait_for_turn(cx)
            }
            _ => {
                self.stage = Stage::Measuring;
                Step::Ask(Ask::new(&[b"DBSIZE"]))
            }
        }
    }

    fn handle_size(&mut self, answers: &Answers, cx: &mut Context) -> Step {
        if let Some(busy) = answers.first().filter(Reply::is_unavailable) {
            return self.handle_page(&busy, cx);
        }
        let size = answers.first().and_then(|reply| u64::try_from(reply.integer()?).ok());
        if size.is_none_or(|size| size > self.limits.small_database) {
            let cause = "only MULTI can show whether this user may run KEYS, and it could not be \
                used; the database is large or of unknown size, so use SCAN";
            self.report(&cause, cx);
            self.outcome = KeysOutcome::Refuse(format!("NOPERM respguard[keys]: {cause}"));
        }
        Step::Done
    }

    fn wait_for_turn(&mut self, cx: &mut Context) -> Step {
        match self.place.as_mut().map(|place| place.poll(self.limits.at_once)) {
            Some(Turn::Lead) => self.scan(b"0"),
            Some(Turn::Answered(reply, count)) => self.finish(reply, count, cx),
            _ if let Some(cause) = self.cause_to_give_up(cx.now) => self.fail(cause, cx),
            _ => Step::Sleep(cx.now + POLL_PERIOD),
        }
    }

    fn scan(&mut self, cursor: &[u8]) -> Step {
        let share = self.place.as_ref().map_or(1.0, Place::share);
        let count = ((self.pace.count() as f32 * share) as u32).max(LEAST_COUNT);
        self.stage = Stage::Scanning(count);
        let count = count.to_string();
        let words = [b"SCAN", cursor, b"MATCH", &self.pattern, b"COUNT", count.as_bytes()];
        Step::Ask(Ask::new(&words).by(Route::Own))
    }

    fn handle_page(&mut self, page: &Reply, cx: &mut Context) -> Step {
        if page.error_code() == Some(b"NOPERM") {
            return self.fail("KEYS is answered by SCAN here, which this user may not run", cx);
        } else if let Some(code) = page.error_code() {
            self.report(&format_args!("the server answered {}", code.escape_ascii()), cx);
            self.outcome = KeysOutcome::Answer(Bytes::copy_from_slice(page.bytes()), 0);
            return Step::Done;
        }
        let mut parts = page.elements();
        let (Some(cursor), Some(names)) = (parts.next().and_then(|part| part.bulk()), parts.next())
        else {
            return self.fail("the server's reply to SCAN makes no sense", cx);
        };
        let most = self.limits.result_bytes;
        if self.found.names.len() + names.size > most.min(u32::MAX as usize) {
            let cause =
                format_args!("the answer is over {most} bytes; narrow the pattern or use SCAN");
            return self.fail(cause, cx);
        }
        names.elements().for_each(|name| self.found.insert(name.bytes()));
        match self.cause_to_give_up(cx.now) {
            _ if cursor == b"0" => {
                let (reply, count) = std::mem::take(&mut self.found).into_reply();
                self.place.iter().for_each(|place| place.answer(reply.clone(), count));
                self.finish(reply, count, cx)
            }
            Some(cause) => self.fail(cause, cx),
            None => self.scan(cursor),
        }
    }

    fn cause_to_give_up(&self, now: Instant) -> Option<String> {
        if self.eof_at.is_some_and(|at| now > at + GRACE_AFTER_EOF) {
            Some("the walk stopped because the client closed its side of the connection".into())
        } else if now > self.began_at + self.limits.timeout {
            let timeout = humantime::format_duration(self.limits.timeout);
            Some(format!("the walk took over {timeout}; use SCAN"))
        } else {
            None
        }
    }

    fn finish(&mut self, reply: Bytes, count: u64, cx: &mut Context) -> Step {
        cx.worker.counters.walks_finished += 1;
        (self.place, self.outcome) = (None, KeysOutcome::Answer(reply, count));
        Step::Done
    }

    fn fail(&mut self, cause: impl fmt::Display, cx: &mut Context) -> Step {
        self.report(&cause, cx);
        let mut error = BytesMut::new();
        encode_error(&mut error, format!("ERR respguard[keys]: {cause}").as_bytes());
        self.outcome = KeysOutcome::Answer(error.freeze(), 0);
        Step::Done
    }

    fn report(&mut self, cause: &dyn fmt::Display, cx: &mut Context) {
        self.place = None;
        cx.worker.counters.walks_failed += 1;
        let detail = format_args!("KEYS got an error instead of its answer: {cause}");
        let key = CommandKey { command: "KEYS", key: &self.pattern, is_first: true };
        report_finding((rules::KEYS, Action::Warn), &self.client, key, &detail, cx);
    }
}

impl Procedure for KeysWalk {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        match (self.stage, input) {
            (Stage::Waiting, _) => self.wait_for_turn(cx),
            (Stage::Measuring, Input::Answers(answers)) => self.handle_size(&answers, cx),
            (Stage::Scanning(count), Input::Answers(answers)) => {
                self.pace.record(count, cx.now.saturating_duration_since(answers.asked_at));
                match answers.first() {
                    Some(page) => self.handle_page(&page, cx),
                    None => self.fail("the server could not be asked", cx),
                }
            }
            (_, Input::Answers(answers)) => self.handle_trial(&answers, cx),
            _ => self.try_in_transaction(Stage::TryingMulti),
        }
    }

    fn handle_client_eof(&mut self, at: Instant) {
        self.eof_at = Some(at);
    }

    fn bytes(&self) -> usize {
        self.found.names.len() + self.found.index.allocation_size()
    }
}

/// The keys so far, each once. SCAN can return a key twice.
#[derive(Default)]
struct KeySet {
    /// As bulk strings.
    names: Vec<u8>,
    /// Each key's hash, and where it starts in `names`.
    index: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl KeySet {
    fn insert(&mut self, name: &[u8]) {
        let spread = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let hash = self.hasher.hash_one(name) as u32;
        // A bulk string starts with its length, so one that matches from its start matches whole.
        let is_same = |&(other, at): &(u32, u32)| {
            other == hash && self.names[at as usize..].starts_with(name)
        };
        if let Entry::Vacant(entry) =
            self.index.entry(spread(hash), is_same, |&(hash, _)| spread(hash))
        {
            entry.insert((hash, self.names.len() as u32));
            self.names.extend_from_slice(name);
        }
    }

    fn into_reply(mut self) -> (Bytes, u64) {
        let mut header = BytesMut::new();
        encode_header(&mut header, b'*', self.index.len());
        self.names.splice(..0, header);
        (self.names.into(), self.index.len() as u64)
    }
}
