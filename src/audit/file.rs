//! The file that is being written: appends sealed records, and decides when to rotate.

use std::{
    fs::{self, File, Metadata, OpenOptions, TryLockError},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
    time::{Duration, SystemTime},
};

use super::{
    archive::Archive,
    line::count_lines,
    resume::{self, LogEnd},
    rotation,
    seal::{MAX_ADDED_BYTES, Position, SealKey, Sealer},
};
use crate::config::{AuditConfig, is_stdio, units::AUDIT_LEVELS};

/// The most that one system call writes. This much stays in the CPU's cache.
const MAX_WRITE: usize = 256 << 10;
/// With `max_age`, a file is rotated once it spans this fraction of that age.
const FILES_PER_MAX_AGE: u32 = 10;

#[derive(Debug)]
pub struct LogFile {
    /// How many times a different file has been opened.
    pub generation: u64,
    config: AuditConfig,
    file: File,
    /// When the file got its first record.
    started: SystemTime,
    /// The file ends in the middle of a line.
    is_torn: bool,
    rotation_fails: bool,
    /// Stdout has none.
    archive: Option<Archive>,
    sealer: Sealer,
    sealed: Vec<u8>,
}

/// The state after a whole batch, to which a failed write returns.
#[derive(Clone, Copy)]
struct Checkpoint {
    sealed_bytes: usize,
    record_bytes: usize,
    position: Position,
}

impl LogFile {
    pub fn open(config: &AuditConfig) -> io::Result<Self> {
        let key = config.key_file.as_deref().map(SealKey::read).transpose()?;
        let (path, is_stdout) = (&config.path, is_stdio(&config.path));
        let Opened { file, is_torn, is_shared } = open(path)?;
        // A proxy that is still writing to this file continues the chain itself.
        let end = if is_stdout || is_shared { LogEnd::default() } else { LogEnd::read(path) };
        let position =
            Position { next_number: end.last_number.saturating_add(1), previous: end.last_hash };
        let (instance, level) = (resume::instance(end.log_id), AUDIT_LEVELS.name(config.level));
        let mut sealer = Sealer::new(position, &instance, level, key.as_ref());
        sealer.file_start = end.file_start;
        Ok(Self {
            generation: 0,
            config: config.clone(),
            file,
            started: rotation::first_time(path, false).unwrap_or_else(SystemTime::now),
            is_torn,
            rotation_fails: false,
            archive: (!is_stdout).then(|| Archive::start(config)).transpose()?,
            sealer,
            sealed: Vec::new(),
        })
    }

    pub fn reopen(&mut self) -> io::Result<()> {
        let at_path = fs::metadata(&self.config.path).ok();
        let is_same =
            |metadata: &Metadata| self.file.metadata().is_ok_and(|ours| is_same(&ours, metadata));
        // Opening a pipe waits for a reader, and would wait for ever if the reader has gone.
        let stays = |metadata: Metadata| metadata.file_type().is_fifo() || is_same(&metadata);
        if !is_stdio(&self.config.path) && !at_path.is_some_and(stays) {
            Opened { file: self.file, is_torn: self.is_torn, .. } = open(&self.config.path)?;
            (self.sealer.file_start, self.started) = (None, SystemTime::now());
            self.generation += 1;
        }
        Ok(())
    }

    /// Writes `records`. After an error they are the ones that are still unwritten.
    pub fn append(&mut self, records: &mut &[u8]) -> io::Result<()> {
        self.append_after_gap(0, records)
    }

    /// Like [`append`](Self::append), but first skips the numbers of `lost` records.
    pub fn append_after_gap(&mut self, mut lost: u64, records: &mut &[u8]) -> io::Result<()> {
        while !records.is_empty() {
            let room = self.make_room(first_length(records))?;
            if self.is_torn {
                self.file.write_all(b"\n")?;
                self.is_torn = false;
            }
            self.write_some(std::mem::take(&mut lost), records, room)?;
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        if self.file.metadata()?.is_file() { self.file.sync_data() } else { Ok(()) }
    }

    /// Writes at least one record, and as many as fit in `room`.
    fn write_some(&mut self, lost: u64, records: &mut &[u8], room: usize) -> io::Result<()> {
        let mut last =
            Checkpoint { sealed_bytes: 0, record_bytes: 0, position: self.sealer.position };
        let (mut checkpoints, unsealed) = (vec![last], self.sealer.unsealed.clone());
        self.sealer.position.next_number += lost;
        self.sealed.clear();
        loop {
            let rest = &records[last.record_bytes..];
            let fits = self.sealed.len() + first_length(rest) + MAX_ADDED_BYTES <= room;
            if rest.is_empty() || !(fits || self.sealed.is_empty()) {
                break;
            }
            last.record_bytes += self.sealer.seal_batch(rest, room, &mut self.sealed);
            (last.sealed_bytes, last.position) = (self.sealed.len(), self.sealer.position);
            checkpoints.push(last);
        }
        let Err((written, error)) = write_counted(&self.file, &self.sealed) else {
            *records = &records[last.record_bytes..];
            return Ok(());
        };
        let whole = checkpoints[checkpoints.partition_point(|at| at.sealed_bytes <= written) - 1];
        if whole.sealed_bytes == 0 {
            self.sealer.unsealed = unsealed;
        }
        self.sealer.position = whole.position;
        *records = &records[whole.record_bytes..];
        self.handle_partial_batch(whole.sealed_bytes..written, records);
        Err(error)
    }

    /// Cuts a partly written batch off a file. In a stream it stays, so its whole lines count as written.
    fn handle_partial_batch(&mut self, written: std::ops::Range<usize>, records: &mut &[u8]) {
        let written = &self.sealed[written];
        let cut =
            || self.file.set_len(self.file.metadata()?.len().saturating_sub(written.len() as u64));
        if written.is_empty() || (!is_stdio(&self.config.path) && cut().is_ok()) {
            return;
        }
        let whole = &written[..memchr::memrchr(b'\n', written).map_or(0, |end| end + 1)];
        self.is_torn = whole.len() < written.len();
        self.sealer.unsealed.extend_from_slice(whole);
        self.sealer.position.next_number += count_lines(whole);
        (0..count_lines(whole)).for_each(|_| *records = &records[first_length(records)..]);
    }

    /// Rotates the file if it is too old, or if a record of this length would overfill it. Returns
    /// how much to write next.
    fn make_room(&mut self, record: usize) -> io::Result<usize> {
        let mut metadata = self.file.metadata()?;
        if !metadata.is_file() || is_stdio(&self.config.path) {
            return Ok(MAX_WRITE);
        }
        let is_full = metadata.len() + (MAX_ADDED_BYTES + record) as u64 > self.config.max_size;
        let age = self.started.elapsed().unwrap_or_default();
        let is_old = self.config.max_age.is_some_and(|limit| age > limit / FILES_PER_MAX_AGE);
        if metadata.nlink() == 0 {
            self.reopen()?;
            metadata = self.file.metadata()?;
        } else if metadata.len() > 0 && (is_full || is_old) {
            self.rotate(&metadata);
            metadata = self.file.metadata()?;
        }
        if metadata.len() == 0 {
            (self.sealer.file_start, self.started) = (None, SystemTime::now());
        }
        self.sealer.file_start.get_or_insert(self.sealer.position.next_number);
        Ok(match self.config.max_size.saturating_sub(metadata.len()) as usize {
            // The file could not be rotated. Growing past the limit is better than losing records.
            room if room < MAX_ADDED_BYTES + record && metadata.len() > 0 => MAX_WRITE,
            room => room.min(MAX_WRITE),
        })
    }

    fn rotate(&mut self, ours: &Metadata) {
        let result = match (fs::symlink_metadata(&self.config.path), &self.archive) {
            // The link may be /dev/stdout, which must not be renamed.
            (Ok(link), _) if link.is_symlink() => return,
            (Ok(at_path), Some(archive)) if is_same(&at_path, ours) => archive.rotate(),
            // Something else has moved the file already.
            _ => Ok(()),
        };
        if let (Err(error), false) = (&result, self.rotation_fails) {
            tracing::error!(%error, "cannot rotate the audit log, so it grows past its max_size");
        }
        self.rotation_fails = result.is_err();
        // Clients may hold every file descriptor. The old file is then used until the next try.
        if result.and_then(|()| self.reopen()).is_ok() {
            self.archive.iter().for_each(Archive::compress);
        }
    }
}

struct Opened {
    file: File,
    /// The file ends in the middle of a line.
    is_torn: bool,
    /// Another proxy is writing to it.
    is_shared: bool,
}

fn open(path: &Path) -> io::Result<Opened> {
    if is_stdio(path) {
        let file = io::stdout().as_fd().try_clone_to_owned()?.into();
        return Ok(Opened { file, is_torn: false, is_shared: false });
    }
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    let is_shared = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    _ = file.try_lock_shared();
    let is_torn = resume::tail(path, 1).is_some_and(|end| !matches!(end[..], [] | [b'\n']));
    Ok(Opened { file, is_torn, is_shared })
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// The length of the first record, with its line break.
fn first_length(records: &[u8]) -> usize {
    memchr::memchr(b'\n', records).map_or(0, |end| end + 1)
}

/// Like `write_all`, but a failure says how far it got.
fn write_counted(mut file: &File, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(0) => return Err((written, io::ErrorKind::WriteZero.into())),
            Ok(length) => written += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // A parent such as Node can leave stdout non-blocking. A full pipe is only slow.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(error) => return Err((written, error)),
        }
    }
    Ok(())
}
