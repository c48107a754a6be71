//! Tells a command that held the server from those that only waited for it, by the server's SLOWLOG.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use super::{
    PendingFinding, RecentMap, RuleContext, RuleInput, TimedReply, Trigger, fingerprint_of,
};

/// Reads the log at most twice a second, however many replies are late.
pub struct SlowLog(Arc<Inquiry>);

/// How long late replies are gathered for one reading of the log.
const ROUND: Duration = Duration::from_millis(500);
/// The culprit is answered before those that waited for it, so it is among the first.
const MAX_SUSPECTS: usize = 256;

impl SlowLog {
    pub fn new(max_time: Duration) -> Self {
        Self(Arc::new(Inquiry {
            max_time,
            round: Mutex::default(),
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
        answer: &TimedReply,
        subject: impl fmt::Display,
    ) {
        let (RuleInput { command, client, now, .. }, inquiry) = (**cx, &self.0);
        if answer.latency < inquiry.max_time || command.may_block() || cx.is_excepted(None) {
            return;
        }
        let user = fingerprint_of(&client.user);
        let mut round = inquiry.round.lock();
        if round.as_ref().is_none_or(|&(end, _)| now >= end) {
            if inquiry.refused_users.get(user, now).is_some() {
                return;
            }
            let (end, suspects) = round.insert((now + ROUND, Arc::default())).clone();
            let (inquiry, question) = (inquiry.clone(), [&b"SLOWLOG"[..], b"GET", b"32"]);
            cx.confirm_later(None, ROUND, &question, move |log, pending| match log? {
                OwnedFrame::Array(log) => inquiry.blame(log, &suspects, end, pending),
                OwnedFrame::Error(error) if !error.starts_with("BUSY") => {
                    inquiry.refused_users.insert(user, (), end);
                    None
                }
                _ => None,
            });
        }
        let Some((_, suspects)) = &*round else { return };
        let mut suspects = suspects.lock();
        if suspects.len() < MAX_SUSPECTS {
            let name = client.name.as_deref().unwrap_or_default().as_bytes();
            let suspect = suspects.entry(signature(name, command.args()));
            suspect
                .or_insert_with(|| (cx.pending_finding(command.first_key()), subject.to_string()));
        }
    }
}

struct Inquiry {
    max_time: Duration,
    /// When the present round ends, and its suspects.
    round: Mutex<Option<(Instant, Arc<Suspects>)>>,
    /// The entries of the log that have been matched to a suspect.
    reported: RecentMap<()>,
    /// Asking again would only fill the server's ACL LOG.
    refused_users: RecentMap<()>,
}

/// The commands with a late reply and what to call each, by [`signature`].
type Suspects = Mutex<HashMap<u64, (PendingFinding, String)>>;

impl Inquiry {
    /// Puts the slowest suspect that the log confirms in `suspicion`. Nothing but a duration is
    /// taken from the log, which holds values.
    fn blame(
        &self,
        log: &[OwnedFrame],
        suspects: &Suspects,
        now: Instant,
        pending: &mut PendingFinding,
    ) -> Option<String> {
        let mut suspects = suspects.lock();
        let confirmed = log.iter().filter_map(Entry::parse).filter(|entry| {
            entry.time >= self.max_time
                && suspects.contains_key(&entry.signature)
                && self.reported.insert_new(entry.id, (), now)
        });
        let slowest = confirmed.max_by_key(|entry| entry.time)?;
        let (culprit, subject) = suspects.remove(&slowest.signature)?;
        *pending = culprit;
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
