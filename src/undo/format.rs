//! The bytes of an undo file: a header, then records. Numbers are little-endian.
//!
//! ```text
//! header  "RGUNDO\r\n", version: u32, file id: [u8; 8], keep in ms: u64, CRC-32 of all that: u32
//! record  file id: [u8; 8], length: u32, length inverted: u32, CRC-32 of the body: u32, body
//! body    time: i64, expiry or -1: i64, database: u32, then each after its length as a u32:
//!         endpoint, command, user, name, address, service, key, payload
//!         and, unless all three are 0: kind: u8, end of its period: i64, microseconds: u16
//! ```
//!
//! After damage, a reader finds the next record by the file id. The id is random, so that a value
//! which a client chose cannot pass for a record.

use std::time::Duration;

pub use crate::procedure::RecordKind as Kind;

/// A release may add fields at the end of a record's body. Any other change needs a new version.
pub const FORMAT_VERSION: u32 = 1;

pub const HEADER_BYTES: usize = 32;
/// What stands before a record's body.
pub const PREFIX_BYTES: usize = 20;

const MAGIC: [u8; 8] = *b"RGUNDO\r\n";

pub type FileId = [u8; 8];

/// The database of a gap that may concern any.
pub const ANY_DB: u32 = u32::MAX;

/// Each is stored as its position here.
const KINDS: [Kind; 5] = [Kind::Copy, Kind::Absent, Kind::KeyGap, Kind::PrefixGap, Kind::Outage];

/// What a key was before a command wrote it. Text that is unknown or unset is empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// When the copy was made, in Unix milliseconds.
    pub time: i64,
    /// Orders the records that two proxies make in one millisecond.
    pub micros: u16,
    /// The record also stands for the sender's later writes, before this time. It may be 0.
    pub until: i64,
    pub kind: Kind,
    pub endpoint: &'a [u8],
    pub db: u32,
    pub key: &'a [u8],
    pub payload: &'a [u8],
    /// When the key would have expired, in Unix milliseconds.
    pub expires_at: Option<i64>,
    /// The name of the command that wrote the key.
    pub command: &'a [u8],
    pub user: &'a [u8],
    pub name: &'a [u8],
    pub address: &'a [u8],
    pub service: &'a [u8],
}

impl<'a> Record<'a> {
    /// Appends the record to a batch for [`Store::append`](super::Store::append).
    pub fn encode(&self, batch: &mut Vec<u8>) {
        let Self { endpoint, command, user, name, address, service, key, payload, .. } = *self;
        let start = batch.len();
        batch.extend_from_slice(&[0; PREFIX_BYTES]);
        batch.extend_from_slice(&self.time.to_le_bytes());
        batch.extend_from_slice(&self.expires_at.unwrap_or(-1).to_le_bytes());
        batch.extend_from_slice(&self.db.to_le_bytes());
        for field in [endpoint, command, user, name, address, service, key, payload] {
            batch.extend_from_slice(&(field.len() as u32).to_le_bytes());
            batch.extend_from_slice(field);
        }
        if (self.kind, self.until, self.micros) != (Kind::Copy, 0, 0) {
            batch.push(self.kind as u8);
            batch.extend_from_slice(&self.until.to_le_bytes());
            batch.extend_from_slice(&self.micros.to_le_bytes());
        }
        let (prefix, body) = batch[start..].split_at_mut(PREFIX_BYTES);
        // `stamp` rejects a body whose length does not fit.
        let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
        prefix[8..12].copy_from_slice(&length.to_le_bytes());
        prefix[12..16].copy_from_slice(&(!length).to_le_bytes());
        prefix[16..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    }

    /// The last millisecond of the writes that the record stands for.
    pub fn last_time(&self) -> i64 {
        self.time.max(self.until.saturating_sub(1))
    }

    /// The records that [`encode`](Self::encode) has put into a batch.
    pub fn decode_batch(mut batch: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let length = PREFIX_BYTES + Prefix::decode(batch)?.body_bytes;
            Self::decode(&batch.split_off(..length)?[PREFIX_BYTES..])
        })
    }

    pub(super) fn decode(body: &'a [u8]) -> Option<Self> {
        let mut body = Fields(body);
        let record = Self {
            time: i64::from_le_bytes(body.array()?),
            expires_at: Some(i64::from_le_bytes(body.array()?)).filter(|&at| at != -1),
            db: body.u32()?,
            endpoint: body.bytes()?,
            command: body.bytes()?,
            user: body.bytes()?,
            name: body.bytes()?,
            address: body.bytes()?,
            service: body.bytes()?,
            key: body.bytes()?,
            payload: body.bytes()?,
            ..Self::default()
        };
        let Some([kind]) = body.array() else { return Some(record) };
        Some(Self {
            kind: *KINDS.get(usize::from(kind))?,
            until: i64::from_le_bytes(body.array()?),
            micros: u16::from_le_bytes(body.array()?),
            ..record
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub version: u32,
    pub id: FileId,
    /// The writer's `keep`, which other proxies that share the folder respect.
    pub keep: Duration,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let keep = (self.keep.as_millis() as u64).to_le_bytes();
        let mut bytes = [&MAGIC[..], &self.version.to_le_bytes(), &self.id, &keep].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes.strip_prefix(&MAGIC)?);
        let header = Self {
            version: fields.u32()?,
            id: fields.array()?,
            keep: Duration::from_millis(u64::from_le_bytes(fields.array()?)),
        };
        (fields.u32()? == crc32fast::hash(&bytes[..HEADER_BYTES - 4])).then_some(header)
    }
}

pub struct Prefix {
    pub id: FileId,
    pub body_bytes: usize,
    pub checksum: u32,
}

impl Prefix {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let (id, length, inverted) = (fields.array()?, fields.u32()?, fields.u32()?);
        let prefix = Self { id, body_bytes: length as usize, checksum: fields.u32()? };
        (length == !inverted && length != u32::MAX).then_some(prefix)
    }
}

/// Writes the file's id into each record of a batch. Fails unless the batch is whole records.
pub fn stamp(mut batch: &mut [u8], id: FileId) -> Option<()> {
    while !batch.is_empty() {
        let length = PREFIX_BYTES + Prefix::decode(batch)?.body_bytes;
        batch.split_off_mut(..length)?[..id.len()].copy_from_slice(&id);
    }
    Some(())
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length)
    }
}
