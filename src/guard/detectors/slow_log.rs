//! Uses the server's SLOWLOG to tell a slow command from those that only waited for it.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use crate::guard::{
    PendingFinding, RecentMap, RuleContext, RuleInput, TimedReply, Trigger, fingerprint_of,
};

/// Reads the log at most twice a second, however many replies are late.
pub struct SlowLog(Arc<State>);

/// How long late replies are collected for one reading of the log.
const BATCH_TIME: Duration = Duration::from_millis(500);
/// The slow command is answered before those that waited for it, so it is among the first.
const MAX_CANDIDATES: usize = 512;
/// The client name that SLOWLOG shows for a command that was sent on a shared connection.
pub const LANE_NAME: &str = "respguard-lane";

impl SlowLog {
    pub fn new(max_time: Duration) -> Self {
        Self(Arc::new(State {
            max_time,
            batch: Mutex::default(),
            reported: RecentMap::new(1024, Duration::from_secs(24 * 3600)),
            refused_users: RecentMap::new(1024, Duration::from_secs(600)),
        }))
    }

    pub fn trigger(&self) -> Trigger {
        Trigger::Slow(self.0.max_time)
    }

    /// If the reply was late, and the log then shows that the command itself was slow, warns that
    /// `subject` "held the server for 350 ms".
    pub fn flag_if_slow(
        &self,
        cx: &mut RuleContext,
        timed: &TimedReply,
        subject: impl fmt::Display,
    ) {
        let (RuleInput { command, client, now, .. }, state) = (**cx, &self.0);
        if timed.latency < state.max_time || command.may_block() || cx.is_excepted(None) {
            return;
        }
        let user = fingerprint_of(&client.user);
        let mut batch = state.batch.lock();
        if batch.as_ref().is_none_or(|&(end, _)| now >= end) {
            if state.refused_users.get(user, now).is_some() {
                return;
            }
            let (end, candidates) = batch.insert((now + BATCH_TIME, Arc::default())).clone();
            let (state, get_log) = (state.clone(), [&b"SLOWLOG"[..], b"GET", b"32"]);
            cx.confirm_later(None, BATCH_TIME, &get_log, move |log, pending| match log? {
                OwnedFrame::Array(log) => state.confirm(log, &candidates, end, pending),
                OwnedFrame::Error(error) if !error.starts_with("BUSY") => {
                    state.refused_users.insert(user, (), end);
                    None
                }
                _ => None,
            });
        }
        let Some((_, candidates)) = &*batch else { return };
        let mut candidates = candidates.lock();
        if candidates.len() < MAX_CANDIDATES {
            let candidate = || (cx.pending_finding(command.first_key()), subject.to_string());
            for name in [client.name.as_deref().unwrap_or_default(), LANE_NAME] {
                let signature = signature(name.as_bytes(), command.args());
                candidates.entry(signature).or_insert_with(candidate);
            }
        }
    }
}

struct State {
    max_time: Duration,
    /// When the present batch ends, and its candidates.
    batch: Mutex<Option<(Instant, Arc<Candidates>)>>,
    /// The entries of the log that have been matched to a candidate.
    reported: RecentMap<()>,
    /// Users who may not read the log. Trying again would only fill the server's ACL LOG.
    refused_users: RecentMap<()>,
}

/// The commands with a late reply and what to call each, by [`signature`].
type Candidates = Mutex<HashMap<u64, (PendingFinding, String)>>;

impl State {
    /// Puts the slowest candidate that the log confirms in `pending`. Nothing but a duration is
    /// taken from the log, which holds values.
    fn confirm(
        &self,
        log: &[OwnedFrame],
        candidates: &Candidates,
        now: Instant,
        pending: &mut PendingFinding,
    ) -> Option<String> {
        let mut candidates = candidates.lock();
        let confirmed = log.iter().filter_map(Entry::parse).filter(|entry| {
            entry.time >= self.max_time
                && candidates.contains_key(&entry.signature)
                && self.reported.insert_new(entry.id, (), now)
        });
        let slowest = confirmed.max_by_key(|entry| entry.time)?;
        let (finding, subject) = candidates.remove(&slowest.signature)?;
        *pending = finding;
        Some(format!("{subject} held the server for {} ms", slowest.time.as_millis()))
    }
}

struct Entry {
    id: u64,
    time: Duration,
    signature: u64,
}

impl Entry {
    fn parse(entry: &OwnedFrame) -> Option<Self> {
        use OwnedFrame::{Array, Integer};
        let Array(fields) = entry else { return None };
        let [Integer(id), Integer(when), Integer(micros), Array(args), _address, name, ..] =
            &fields[..]
        else {
            return None;
        };
        Some(Self {
            id: fingerprint_of((id, when)),
            time: Duration::from_micros(u64::try_from(*micros).ok()?),
            signature: signature(name.as_bytes()?, args.iter().filter_map(OwnedFrame::as_bytes)),
        })
    }
}

/// Covers as much of a command as both SLOWLOG and the proxy keep.
fn signature<'a>(client_name: &[u8], args: impl Iterator<Item = &'a [u8]>) -> u64 {
    args.take(16).fold(fingerprint_of(client_name), |signature, arg| {
        fingerprint_of((signature, &arg[..arg.len().min(64)]))
    })
}
