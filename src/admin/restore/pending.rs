//! The commands that restore one key, or that find out what restoring it would do.

use super::field_expiry::last_field_expiry;
use crate::{
    admin::connection::{AdminConnection, error_text},
    resp::Reply,
    undo::{Kind, Record},
};

/// RESTORE with REPLACE deletes the present key if the copy expires before the server has it.
const MIN_TTL_MILLIS: i64 = 1000;

/// Two readings of one expiry differ by the time that they took, and by the hosts' clocks.
const SAME_EXPIRY_MILLIS: u64 = 2000;

/// No key takes more memory than this many times its DUMP, plus a little. A key that has grown
/// beyond that is not dumped for the comparison, since that could block the server.
const MEMORY_PER_DUMP_BYTE: i64 = 256;
const LITTLE_MEMORY: i64 = 64 << 10;

#[derive(Debug, Clone, Copy)]
pub struct RestoreMode {
    /// Without it the servers are only asked what the keys are now.
    pub apply: bool,
    pub replace: bool,
}

/// The result of restoring a copy. Without `apply`, it is the expected result.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Restored,
    /// A key of that name exists, and stays as it is.
    Exists,
    /// Known only without `apply`, since RESTORE does not say whether it replaced a key.
    Replaced,
    Expired,
    /// The key did not exist before the write. It is not deleted, since no copy would be left.
    Created,
    Failed(String),
}

/// What a key is now, compared with its copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Present {
    Missing,
    Changed,
    Same,
    /// It exists, and this user may not read it.
    Unread,
}

pub struct PendingKey<'a> {
    pub record: Record<'a>,
    /// Known only without `apply`.
    pub present: Option<Present>,
    pub outcome: Option<Outcome>,
    mode: RestoreMode,
    next: Next,
}

#[derive(Clone, Copy)]
enum Next {
    Restore,
    Exists,
    Measure,
    Dump,
    Ttl,
}

impl<'a> PendingKey<'a> {
    pub fn new(record: Record<'a>, mode: RestoreMode, now: i64) -> Self {
        let expiries = [record.expires_at, last_field_expiry(record.payload)];
        let has_expired = expiries.into_iter().flatten().any(|at| at < now + MIN_TTL_MILLIS);
        let outcome = match record.kind {
            Kind::Absent => Some(Outcome::Created),
            _ => has_expired.then_some(Outcome::Expired),
        };
        let next = if mode.apply { Next::Restore } else { Next::Exists };
        Self { record, present: None, outcome, mode, next }
    }

    pub fn push_command(&self, connection: &mut AdminConnection) {
        let (Record { key, payload, expires_at, .. }, mut digits) =
            (self.record, itoa::Buffer::new());
        let expiry = digits.format(expires_at.unwrap_or(0)).as_bytes();
        let restore = [b"RESTORE", key, expiry, payload, b"ABSTTL", b"REPLACE"];
        match self.next {
            Next::Restore if self.mode.replace => connection.push(&restore),
            Next::Restore => connection.push(&restore[..5]),
            Next::Exists => connection.push(&[b"EXISTS", key]),
            Next::Measure => connection.push(&[b"MEMORY", b"USAGE", key, b"SAMPLES", b"1024"]),
            Next::Dump => connection.push(&[b"DUMP", key]),
            Next::Ttl => connection.push(&[b"PTTL", key]),
        }
    }

    pub fn handle_reply(&mut self, reply: Reply, now: i64) {
        let Record { payload, expires_at, .. } = self.record;
        let most_memory = payload.len() as i64 * MEMORY_PER_DUMP_BYTE + LITTLE_MEMORY;
        match (self.next, reply.error_code(), reply.integer()) {
            (Next::Restore, None, _) => self.outcome = Some(Outcome::Restored),
            (Next::Restore, Some(b"BUSYKEY"), _) => self.outcome = Some(Outcome::Exists),
            (Next::Restore | Next::Exists, Some(_), _) => {
                self.outcome = Some(Outcome::Failed(error_text(reply)))
            }
            (Next::Exists, _, Some(0)) | (Next::Ttl, _, Some(-2)) => self.find(Present::Missing),
            (Next::Exists, ..) => self.next = Next::Measure,
            (Next::Measure, _, size) if size > Some(most_memory) => self.find(Present::Changed),
            (Next::Measure, ..) => self.next = Next::Dump,
            (_, Some(_), _) => self.find(Present::Unread),
            (Next::Dump, ..) if reply.is_nil() => self.find(Present::Missing),
            (Next::Dump, ..) if reply.bulk().map(value_in) == Some(value_in(payload)) => {
                self.next = Next::Ttl
            }
            (Next::Dump, ..) => self.find(Present::Changed),
            (Next::Ttl, _, ttl) => {
                let is_same = match (ttl.filter(|&ttl| ttl >= 0), expires_at) {
                    (Some(ttl), Some(at)) => {
                        now.saturating_add(ttl).abs_diff(at) < SAME_EXPIRY_MILLIS
                    }
                    (ttl, at) => ttl == at,
                };
                self.find(if is_same { Present::Same } else { Present::Changed })
            }
        }
    }

    fn find(&mut self, present: Present) {
        self.present = Some(present);
        self.outcome = Some(match present {
            Present::Missing => Outcome::Restored,
            _ if self.mode.replace => Outcome::Replaced,
            _ => Outcome::Exists,
        });
    }
}

/// A DUMP ends with the server's format version and a checksum.
fn value_in(dump: &[u8]) -> &[u8] {
    &dump[..dump.len().saturating_sub(10)]
}
