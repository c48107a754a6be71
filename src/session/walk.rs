//! Answers KEYS by walking the database with SCAN on the client's own connection.

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};
use redis_protocol::resp2::types::OwnedFrame;

use super::{Context, Question, Response, Session, Until};
use crate::{
    command::Command,
    guard::WalkLimits,
    resp::{Reply, encode_error, encode_header, encode_request},
};

/// How long one step should hold the server.
const STEP_TIME: Duration = Duration::from_micros(900);
const FIRST_COUNT: u32 = 100;
const MAX_COUNT: u32 = 10_000;

/// A client that has only half-closed still gets the answer of a walk this short.
const GRACE_AFTER_EOF: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Walk {
    pattern: Box<[u8]>,
    limits: WalkLimits,
    pace: Option<Pace>,
    /// The keys so far, as bulk strings.
    found: BytesMut,
    /// Each key's hash and where it starts in `found`. SCAN can return a key twice.
    seen: HashTable<(u32, u32)>,
    hasher: RandomState,
    _slot: Option<Arc<()>>,
}

/// Chooses COUNT from how long the steps take.
#[derive(Debug)]
struct Pace {
    count: u32,
    sent_at: Instant,
    /// The quickest step so far, which stands for the network's share of each.
    round_trip: Duration,
}

impl Session {
    pub(super) fn begin_walk(&mut self, command: &Command, limits: WalkLimits) {
        self.walk = Some(Box::new(Walk {
            pattern: command.arg(1).unwrap_or_default().into(),
            limits,
            pace: None,
            found: BytesMut::new(),
            seen: HashTable::new(),
            hasher: RandomState::default(),
            _slot: None,
        }));
        // SCAN is open to users who may not run KEYS, so the rewrite must not give it to them.
        self.question = Some(Question::MayRunKeys);
        self.pause = Some(Until::Idle);
    }

    pub(super) fn handle_walk_permission(&mut self, response: Response, cx: &mut Context) {
        let Some(walk) = &mut self.walk else { return };
        if let Response::Frame(Some(OwnedFrame::Error(refusal))) = response {
            return self.fail_walk(&refusal, cx);
        }
        walk._slot = Some(cx.shared.walks.clone());
        let at_once = walk.limits.at_once;
        if Arc::strong_count(&cx.shared.walks) - 1 > at_once {
            return self.fail_walk(
                &own_error(format_args!("{at_once} walks are under way already; try again")),
                cx,
            );
        }
        walk.step(b"0", cx.now, &mut self.upstream);
    }

    pub(super) fn handle_page(&mut self, page: &Reply, cx: &mut Context) {
        let (Some(walk), Some(keys)) = (&mut self.walk, self.in_flight.front()) else { return };
        if page.error_code() == Some(b"NOPERM") {
            return self.fail_walk(
                &own_error("KEYS is answered by SCAN here, which this user may not run"),
                cx,
            );
        } else if page.is_error() {
            self.walk = None;
            cx.worker.counters.walks_failed += 1;
            return self.answer(page, cx);
        }
        let mut parts = page.elements();
        let (Some(cursor), Some(names)) =
            (parts.next().and_then(|cursor| cursor.bulk()), parts.next())
        else {
            return self.fail_walk(&own_error("the server's reply to SCAN makes no sense"), cx);
        };
        let WalkLimits { timeout, result_bytes, .. } = walk.limits;
        let has_left = self.eof_at.is_some_and(|at| cx.now > at + GRACE_AFTER_EOF);
        let failure = if walk.found.len() + names.size > result_bytes.min(u32::MAX as usize) {
            own_error(format_args!(
                "the answer is over {result_bytes} bytes; narrow the pattern or use SCAN"
            ))
        } else if cursor == b"0" {
            walk.collect(&names);
            return self.finish_walk(cx);
        } else if has_left {
            own_error("the walk stopped because the client closed its side of the connection")
        } else if cx.now.saturating_duration_since(keys.sent_at) > timeout {
            own_error(format_args!(
                "the walk took over {}; use SCAN",
                humantime::format_duration(timeout)
            ))
        } else {
            walk.step(cursor, cx.now, &mut self.upstream);
            return walk.collect(&names);
        };
        self.fail_walk(&failure, cx);
    }

    fn finish_walk(&mut self, cx: &mut Context) {
        let Some(walk) = self.walk.take() else { return };
        cx.worker.counters.walks_finished += 1;
        let mut header = BytesMut::new();
        encode_header(&mut header, b'*', walk.seen.len());
        self.output.extend_from_slice(&header);
        self.output.extend_from_slice(&walk.found);
        self.conclude_head(
            &Reply::measured(&header, header.len() + walk.found.len(), walk.seen.len() as u64),
            cx,
        );
    }

    fn fail_walk(&mut self, text: &str, cx: &mut Context) {
        self.walk = None;
        cx.worker.counters.walks_failed += 1;
        let mut error = BytesMut::new();
        encode_error(&mut error, text.as_bytes());
        self.answer(&Reply::new(&error), cx);
    }
}

impl Walk {
    pub fn bytes(&self) -> usize {
        self.found.len() + self.seen.allocation_size()
    }

    fn step(&mut self, cursor: &[u8], now: Instant, upstream: &mut BytesMut) {
        let pace = self.pace.take().map_or(Pace::first(now), |pace| pace.next(now));
        let mut digits = itoa::Buffer::new();
        let count = digits.format(self.pace.insert(pace).count).as_bytes();
        encode_request(upstream, [b"SCAN", cursor, b"MATCH", &self.pattern, b"COUNT", count]);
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

impl Pace {
    fn first(now: Instant) -> Self {
        Self { count: FIRST_COUNT, sent_at: now, round_trip: Duration::MAX }
    }

    /// Shrinks at once but grows slowly, since one quick step may only have met a sparse stretch.
    fn next(self, now: Instant) -> Self {
        let took = now.saturating_duration_since(self.sent_at);
        let round_trip = self.round_trip.min(took);
        let factor = STEP_TIME.div_duration_f64(took - round_trip).clamp(0.5, 1.25);
        let count = ((f64::from(self.count) * factor) as u32).clamp(FIRST_COUNT, MAX_COUNT);
        Self { count, sent_at: now, round_trip }
    }
}

fn own_error(cause: impl std::fmt::Display) -> String {
    format!("ERR respguard[keys]: {cause}")
}
