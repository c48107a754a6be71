//! Answers KEYS by walking the database with SCAN on the client's own connection.

use std::{
    fmt,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};

use super::{
    Context, NotYet, Pace, Session, Until,
    in_flight::Handling,
    lookup::{After, Topic},
    notes::Notes,
    refusal::FAILING_EXEC,
    reporting::CommandKey,
    walk_queue::Place,
};
use crate::{
    command::Command,
    guard::{Action, WalkLimits, rules},
    resp::{Reply, encode_error, encode_header, encode_request},
};

/// A client that has only half-closed still gets the answer of a walk this short.
const GRACE_AFTER_EOF: Duration = Duration::from_secs(1);

/// With a lower COUNT, the server would spend more on the command than on the keys.
const LEAST_SHARE: u32 = 32;

pub struct Walk {
    pattern: Box<[u8]>,
    limits: WalkLimits,
    began_at: Instant,
    place: Place,
    pace: Pace,
    /// The COUNT of the step in flight, and when it was sent. `None` until it is the walk's turn.
    step: Option<(u32, Instant)>,
    /// The keys so far, as bulk strings.
    found: BytesMut,
    /// Each key's hash and where it starts in `found`. SCAN can return a key twice.
    seen: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl Session {
    /// SCAN is open to users who may not run KEYS, so the rewrite must not give it to them. Redis
    /// checks the right when it queues a command, and DISCARD keeps the command from running.
    pub(super) fn prepare_walk(
        &mut self,
        command: &Command,
        limits: WalkLimits,
        notes: &mut Notes,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        let pattern = command.arg(1).unwrap_or_default();
        if self.state.is_subscriber() {
            notes.plan.rewrite = None;
            return Ok(());
        }
        let trial = self.look_up(Topic::KeysRight, cx, |lookup| {
            let queued = lookup.ask(&[b"MULTI"]).then(After::Success).ask(&[b"KEYS", pattern]);
            queued.ask(&[b"DISCARD"]).then(After::Error).ask(&FAILING_EXEC)
        })?;
        let code = |position| trial.reply(position).map(|reply| reply.error_code());
        match (code(0), code(1)) {
            // The server will refuse KEYS itself, in its own words.
            (Some(Some(b"NOAUTH")), _) | (_, Some(Some(b"NOPERM" | b"ERR"))) => {
                notes.plan.rewrite = None
            }
            (_, Some(_)) => {}
            _ if self.db_size(cx)?.is_some_and(|size| size <= limits.small_database) => {
                notes.plan.rewrite = None
            }
            _ => {
                let cause = "only MULTI can show whether this user may run KEYS, and it could not be \
                    used; the database is large or of unknown size, so use SCAN";
                notes.plan.refusal = Some(format!("NOPERM respguard[keys]: {cause}"));
                self.report_failed_walk(pattern, &cause, cx);
            }
        }
        Ok(())
    }

    pub(super) fn begin_walk(
        &mut self,
        command: &Command,
        limits: WalkLimits,
        cx: &mut Context,
    ) -> Handling {
        self.walk = Some(Box::new(Walk {
            pattern: command.arg(1).unwrap_or_default().into(),
            limits,
            began_at: cx.now,
            place: cx.shared.walks.join(self.client().id),
            pace: Pace::default(),
            step: None,
            found: BytesMut::new(),
            seen: HashTable::new(),
            hasher: RandomState::default(),
        }));
        self.state.forecast(command);
        self.pause = Some(Until::Idle);
        self.start_walk_in_turn(cx);
        Handling::Walk
    }

    pub(super) fn start_walk_in_turn(&mut self, cx: &mut Context) {
        let Some(walk) = &self.walk else { return };
        if walk.step.is_some() {
            // A client that stops reading gets no further page, and must not keep its turn.
            if cx.now > walk.began_at + walk.limits.timeout {
                walk.place.give_up();
            }
            return;
        }
        if walk.place.is_among_first(walk.limits.at_once) {
            self.send_scan(b"0", cx.now);
        } else if let Some(cause) = self.cause_to_give_up(cx).filter(|_| !self.is_idle()) {
            self.fail_walk(cause, cx);
        }
    }

    pub(super) fn handle_page(&mut self, page: &Reply, cx: &mut Context) {
        let cause_to_give_up = self.cause_to_give_up(cx);
        let Some(walk) = &mut self.walk else { return };
        if let Some((count, sent_at)) = walk.step {
            walk.pace.record(count, cx.now.saturating_duration_since(sent_at));
        }
        if page.error_code() == Some(b"NOPERM") {
            return self
                .fail_walk("KEYS is answered by SCAN here, which this user may not run", cx);
        } else if let Some(code) = page.error_code() {
            self.end_failed_walk(&format_args!("the server answered {}", code.escape_ascii()), cx);
            return self.answer(page, cx);
        }
        let mut parts = page.elements();
        let (Some(cursor), Some(names)) = (parts.next().and_then(|part| part.bulk()), parts.next())
        else {
            return self.fail_walk("the server's reply to SCAN makes no sense", cx);
        };
        let most = walk.limits.result_bytes;
        if walk.found.len() + names.size > most.min(u32::MAX as usize) {
            let cause =
                format_args!("the answer is over {most} bytes; narrow the pattern or use SCAN");
            return self.fail_walk(cause, cx);
        }
        walk.collect(&names);
        match cause_to_give_up {
            _ if cursor == b"0" => self.finish_walk(cx),
            Some(cause) => self.fail_walk(cause, cx),
            None => self.send_scan(cursor, cx.now),
        }
    }

    /// The walks that run share one step's time, since another client may wait for a step of each.
    fn send_scan(&mut self, cursor: &[u8], now: Instant) {
        let Some(walk) = &mut self.walk else { return };
        let running = walk.place.queue_length().clamp(1, walk.limits.at_once.max(1));
        let (count, mut digits) = (walk.pace.count() / running as u32, itoa::Buffer::new());
        let count = count.max(LEAST_SHARE);
        walk.step = Some((count, now));
        let words =
            [b"SCAN", cursor, b"MATCH", &walk.pattern, b"COUNT", digits.format(count).as_bytes()];
        encode_request(&mut self.batch.bytes, words);
        self.batch.is_exclusive = true;
    }

    fn cause_to_give_up(&self, cx: &Context) -> Option<String> {
        let Walk { began_at, limits, .. } = self.walk.as_deref()?;
        if self.life.eof_at.is_some_and(|at| cx.now > at + GRACE_AFTER_EOF) {
            Some("the walk stopped because the client closed its side of the connection".into())
        } else if cx.now > *began_at + limits.timeout {
            Some(format!(
                "the walk took over {}; use SCAN",
                humantime::format_duration(limits.timeout)
            ))
        } else {
            None
        }
    }

    fn finish_walk(&mut self, cx: &mut Context) {
        let Some(walk) = self.walk.take() else { return };
        cx.worker.counters.walks_finished += 1;
        let mut header = BytesMut::new();
        encode_header(&mut header, b'*', walk.seen.len());
        self.output.extend_from_slice(&header);
        self.output.extend_from_slice(&walk.found);
        let size = header.len() + walk.found.len();
        self.conclude_head(&Reply::measured(&header, size, walk.seen.len() as u64), cx);
    }

    fn fail_walk(&mut self, cause: impl fmt::Display, cx: &mut Context) {
        self.end_failed_walk(&cause, cx);
        let mut error = BytesMut::new();
        encode_error(&mut error, format!("ERR respguard[keys]: {cause}").as_bytes());
        self.answer(&Reply::new(&error), cx);
    }

    fn end_failed_walk(&mut self, cause: &dyn fmt::Display, cx: &mut Context) {
        if let Some(walk) = self.walk.take() {
            self.report_failed_walk(&walk.pattern, cause, cx);
        }
    }

    fn report_failed_walk(&self, pattern: &[u8], cause: &dyn fmt::Display, cx: &mut Context) {
        cx.worker.counters.walks_failed += 1;
        let detail = format_args!("KEYS got an error instead of its answer: {cause}");
        let key = CommandKey { command: "KEYS", key: pattern, is_first: true };
        Self::report_finding((rules::KEYS, Action::Warn), self.client(), key, &detail, cx);
    }
}

impl Walk {
    pub fn bytes(&self) -> usize {
        self.found.len() + self.seen.allocation_size()
    }

    fn collect(&mut self, names: &Reply) {
        let spread = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        for name in names.elements().map(|name| name.bytes()) {
            let hash = self.hasher.hash_one(name) as u32;
            // A bulk string starts with its length, so one that matches from its start matches whole.
            let is_same = |&(other, at): &(u32, u32)| {
                other == hash && self.found[at as usize..].starts_with(name)
            };
            if let Entry::Vacant(entry) =
                self.seen.entry(spread(hash), is_same, |&(hash, _)| spread(hash))
            {
                entry.insert((hash, self.found.len() as u32));
                self.found.extend_from_slice(name);
            }
        }
    }
}
