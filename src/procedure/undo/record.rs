//! What the undo store is given to write.

use crate::resp::Reply;

/// The store writes these numbers, so a new kind goes last.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum RecordKind {
    /// The payload is the reply to DUMP.
    #[default]
    Copy,
    /// The key did not exist before the write.
    Absent,
    /// The key was written without a copy. The payload of every gap says why.
    KeyGap,
    /// Keys that start with `key` may have been written without a copy.
    PrefixGap,
    /// Any sender may have written any key without a copy, since not even a gap could be recorded.
    Outage,
}

#[derive(Debug, Default)]
pub struct KeyCopy {
    pub kind: RecordKind,
    pub command: &'static str,
    /// A gap may concern any database.
    pub db: Option<u32>,
    pub key: Box<[u8]>,
    pub payload: Box<[u8]>,
    /// In milliseconds since the Unix epoch.
    pub expires_at: Option<i64>,
    /// The record also stands for the sender's later writes, before this time. It may be 0.
    pub until: i64,
}

impl RecordKind {
    pub fn is_gap(self) -> bool {
        !matches!(self, Self::Copy | Self::Absent)
    }
}

impl KeyCopy {
    /// Adds the replies to DUMP and PTTL, at this Unix time. `None` if the key does not exist.
    pub(super) fn with_value(self, dump: Reply, ttl: Reply, now: i64) -> Option<Self> {
        let (payload, ttl) = (dump.bulk()?.into(), ttl.integer().filter(|&ttl| ttl >= -1)?);
        let expires_at = (ttl >= 0).then(|| now.saturating_add(ttl));
        Some(Self { payload, expires_at, ..self })
    }

    /// A gap for any key.
    pub(super) fn gap(command: &'static str, db: Option<u32>, cause: &str, until: i64) -> Self {
        let payload = cause.as_bytes().into();
        Self { kind: RecordKind::PrefixGap, command, db, payload, until, ..Self::default() }
    }
}
