//! Reads the end of an existing log, so that a new run continues its numbers and its chain of seals.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use blake3::Hash;
use flate2::read::GzDecoder;
use serde::Deserialize;

use super::{
    rotation::RotatedFile,
    seal::{BATCH_BYTES, Seal},
};

/// Holds a whole batch, and whatever a crash left unsealed after it.
const TAIL_BYTES: u64 = 4 * BATCH_BYTES as u64;

#[derive(Debug, Default)]
pub struct LogEnd {
    pub last_number: u64,
    /// The part of `instance` that stays the same across restarts.
    pub log_id: Option<String>,
    pub last_hash: Option<Hash>,
    /// The number of the first record in the file that is being written.
    pub file_start: Option<u64>,
}

#[derive(Deserialize)]
struct SealedRecord {
    instance: String,
    seal: Seal,
}

impl LogEnd {
    /// Falls back on the newest rotated file for what the current one lacks.
    pub fn read(path: &Path) -> Self {
        // A record of release 0.1.0 can be far longer than a batch.
        let lengths = [TAIL_BYTES, 256 << 20];
        let end_of =
            |path: &Path| lengths.iter().find_map(|&length| Self::parse(&tail(path, length)?));
        let current = end_of(path).unwrap_or_default();
        if current.last_hash.is_some() {
            return current;
        }
        let older = RotatedFile::numbered(path, 1).and_then(|file| match file.is_compressed {
            true => Self::parse(&compressed_tail(&file.path)?),
            false => end_of(&file.path),
        });
        let older = older.unwrap_or_default();
        Self { last_number: current.last_number.max(older.last_number), file_start: None, ..older }
    }

    fn parse(tail: &[u8]) -> Option<Self> {
        let last_number = last_number(tail)?;
        let mut lines = tail.rsplit(|&byte| byte == b'\n');
        let Some(SealedRecord { instance, seal }) =
            lines.find_map(|line| serde_json::from_slice(line).ok())
        else {
            return Some(Self { last_number, ..Self::default() });
        };
        let log_id = Some(log_id(&instance)).filter(|id| id.len() == LOG_ID_DIGITS).map(Into::into);
        Some(Self { last_number, log_id, last_hash: seal.hash.parse().ok(), file_start: seal.file })
    }
}

const LOG_ID_DIGITS: usize = 8;

/// A record's `instance`: the host's name, and the id of the log.
pub fn instance(log_id: Option<String>) -> String {
    let id = log_id.unwrap_or_else(|| format!("{:0LOG_ID_DIGITS$x}", fastrand::u32(..)));
    let system = rustix::system::uname();
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_.".contains(*c);
    let host: String =
        system.nodename().to_string_lossy().chars().filter(is_plain).take(64).collect();
    format!("{host}/{id}")
}

/// The part of `instance` that all records of one log share, even if the host's name changes.
pub fn log_id(instance: &str) -> &str {
    instance.rsplit_once('/').map_or(instance, |(_, id)| id)
}

/// The end of a regular file that can be read.
pub fn tail(path: &Path, length: u64) -> Option<Vec<u8>> {
    let size = fs::metadata(path).ok().filter(fs::Metadata::is_file)?.len();
    let (mut file, mut tail) = (File::open(path).ok()?, Vec::new());
    file.seek(SeekFrom::Start(size.saturating_sub(length))).ok()?;
    file.take(length).read_to_end(&mut tail).ok()?;
    Some(tail)
}

fn compressed_tail(path: &Path) -> Option<Vec<u8>> {
    let (mut text, mut tail) = (GzDecoder::new(File::open(path).ok()?), Vec::new());
    while (&mut text).take(16 * TAIL_BYTES).read_to_end(&mut tail).ok()? > 0 {
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES as usize));
    }
    Some(tail)
}

/// The number of the last record, even if a crash cut that record short.
fn last_number(tail: &[u8]) -> Option<u64> {
    // Inside a string these quotes would be escaped, so no key can imitate the field.
    const FIELD: &[u8] = b",\"seq\":";
    memchr::memmem::rfind_iter(tail, FIELD).find_map(|at| {
        let rest = &tail[at + FIELD.len()..];
        let digits = &rest[..memchr::memchr2(b',', b'\n', rest).filter(|&i| rest[i] == b',')?];
        u64::try_from(crate::resp::parse_integer(digits)?).ok()
    })
}
