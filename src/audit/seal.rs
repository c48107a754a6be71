//! Numbers records and seals them in batches, so that a later change to the log shows.
//!
//! The last record of a batch ends in a `seal` field. Its hash covers every byte of the batch before
//! the hash itself, which includes the previous seal's hash. The batches therefore form a chain.

use std::{fmt, fs, io, path::Path};

use blake3::{Hash, Hasher};
use serde::Deserialize;

use super::line::Line;

/// Every record's `v`. A release may add fields and events; any other change needs a new version.
pub const FORMAT_VERSION: u32 = 1;
/// A batch is sealed once it is this long. Shorter batches would place an edit more exactly, but
/// BLAKE3 needs this much input to use its vector instructions well.
pub const BATCH_BYTES: usize = 32 << 10;
/// No batch is longer than this, since no line is longer than 8 KiB.
pub const MAX_BATCH_BYTES: usize = BATCH_BYTES + (8 << 10);
/// The most that the version, number, instance and seal add to a record.
pub const MAX_ADDED_BYTES: usize = 420;

/// A record's `seal` field.
#[derive(Debug, Clone, Deserialize)]
pub struct Seal {
    /// The `seq` of the file's first record. A stream has none.
    pub file: Option<u64>,
    pub level: String,
    /// The id of the key, if one was used.
    pub key: Option<String>,
    /// The previous seal's hash. The first batch of a log has none.
    pub prev: Option<String>,
    pub hash: String,
}

/// The secret from `[audit] key_file`.
#[derive(Clone)]
pub struct SealKey([u8; 32]);

/// Where the next record goes in the numbering and in the chain.
#[derive(Debug, Clone, Copy)]
pub struct Position {
    pub next_number: u64,
    pub previous: Option<Hash>,
}

#[derive(Debug)]
pub struct Sealer {
    pub position: Position,
    /// The number of the current file's first record.
    pub file_start: Option<u64>,
    /// Lines that a failed write left in a stream. The next seal covers them too.
    pub unsealed: Vec<u8>,
    hasher: Hasher,
    before_number: Vec<u8>,
    after_number: Vec<u8>,
    /// The start of the `seal` field, which is the same for every batch.
    seal_start: Vec<u8>,
}

impl Sealer {
    pub fn new(position: Position, instance: &str, level: &str, key: Option<&SealKey>) -> Self {
        let (mut after_number, mut seal_start) = (Vec::new(), Vec::new());
        Line(&mut after_number).text("instance", instance);
        Line(&mut seal_start)
            .name("seal")
            .raw(format!("{{\"level\":\"{level}\"").as_bytes())
            .optional("key", key.map(SealKey::id).as_deref());
        Self {
            position,
            file_start: None,
            unsealed: Vec::new(),
            hasher: SealKey::hasher(key),
            before_number: format!("{{\"v\":{FORMAT_VERSION},\"seq\":").into_bytes(),
            after_number,
            seal_start,
        }
    }

    /// Appends one sealed batch to `out`, and returns how many bytes of `records` it took. It takes
    /// at least one record, and no more than keep `out` within `limit`.
    pub fn seal_batch(&mut self, records: &[u8], limit: usize, out: &mut Vec<u8>) -> usize {
        let (start, mut taken) = (out.len(), 0);
        let mut digits = itoa::Buffer::new();
        for end in memchr::memchr_iter(b'\n', records) {
            let record = &records[taken..=end];
            let is_full = out.len() - start >= BATCH_BYTES;
            if taken > 0 && (is_full || out.len() + record.len() + MAX_ADDED_BYTES > limit) {
                break;
            }
            Line(out)
                .raw(&self.before_number)
                .raw(digits.format(self.position.next_number).as_bytes())
                .raw(&self.after_number)
                .raw(record);
            self.position.next_number += 1;
            taken = end + 1;
        }
        out.truncate(out.len() - b"}\n".len());
        let mut line = Line(out);
        line.raw(&self.seal_start);
        if let Some(number) = self.file_start {
            line.number("file", number);
        }
        if let Some(previous) = self.position.previous {
            line.word("prev", &previous.to_hex());
        }
        let hash = self.hasher.reset().update(&self.unsealed).update(&out[start..]).finalize();
        Line(out).word("hash", &hash.to_hex()).raw(b"}").end();
        self.unsealed.clear();
        self.position.previous = Some(hash);
        taken
    }
}

impl Seal {
    /// Whether this seal, which ends `last_line`, is right for a batch with these `earlier` lines.
    pub fn matches(&self, key: Option<&SealKey>, earlier: &[u8], last_line: &[u8]) -> bool {
        let end = format!(",\"hash\":\"{}\"}}}}", self.hash);
        last_line.strip_suffix(end.as_bytes()).is_some_and(|covered| {
            let hash = SealKey::hasher(key).update(earlier).update(covered).finalize();
            hash.to_hex().as_str() == self.hash
        })
    }
}

impl SealKey {
    const SHORTEST: usize = 16;

    /// Reads any secret of at least 16 bytes. White space around it does not count.
    pub fn read(path: &Path) -> io::Result<Self> {
        let fail = |cause: &dyn fmt::Display| {
            io::Error::other(format!("cannot use the key file {}: {cause}", path.display()))
        };
        let secret = fs::read(path).map_err(|error| fail(&error))?;
        match secret.trim_ascii() {
            short if short.len() < Self::SHORTEST => {
                Err(fail(&"it holds less than 16 bytes; make one with `openssl rand -hex 32`"))
            }
            secret => Ok(Self(blake3::derive_key("respguard audit seal, version 1", secret))),
        }
    }

    /// Tells one key from another without revealing it.
    pub fn id(&self) -> String {
        hex::encode(&blake3::derive_key("respguard audit key id, version 1", &self.0)[..4])
    }

    fn hasher(key: Option<&Self>) -> Hasher {
        key.map_or_else(Hasher::new, |key| Hasher::new_keyed(&key.0))
    }
}
