//! Appends batches to this proxy's current file, within `keep` and `max_size`.

use std::{
    fs::File,
    io::{self, IoSlice, Write},
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    folder,
    format::{self, FileId, HEADER_BYTES},
    sync::Syncer,
};
use crate::config::{UndoConfig, units::show_size};

/// How often the file is flushed, expired files are removed and the folder is measured.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Only whole files are removed, so each takes at most this fraction of `keep` and `max_size`.
const FILES: u32 = 32;

/// The least room that gaps have beyond `max_size`.
const MIN_ROOM_FOR_GAPS: u64 = 64 << 10;

/// How large a write may make the folder.
#[derive(Clone, Copy)]
pub enum Room {
    Copies,
    /// A little more, so that a full folder can still say what it lacks.
    Gaps,
    Unlimited,
}

pub struct Writer {
    config: UndoConfig,
    syncer: Syncer,
    current: Option<OpenFile>,
    /// The folder's size at the last sweep, other proxies' files included.
    swept_bytes: u64,
    swept_at: Instant,
    written_since_sweep: u64,
}

struct OpenFile {
    file: Arc<File>,
    id: FileId,
    bytes: u64,
    created_at: Instant,
    flushed_bytes: u64,
    syncer: Syncer,
}

impl Writer {
    /// Creates the first file at once, so that a folder that cannot be written stops the start.
    pub fn open(config: &UndoConfig, syncer: Syncer) -> io::Result<Self> {
        let current = OpenFile::create(config, &syncer)?;
        Ok(Self {
            config: config.clone(),
            syncer,
            current: Some(current),
            swept_bytes: folder::remove_expired(&config.path, config.keep)?,
            swept_at: Instant::now(),
            written_since_sweep: 0,
        })
    }

    pub fn folder_bytes(&self) -> u64 {
        self.swept_bytes + self.written_since_sweep
    }

    /// Writes all of the batches, or none.
    pub fn write(&mut self, batches: &mut [&mut [u8]], room: Room) -> io::Result<()> {
        let bytes: u64 = batches.iter().map(|batch| batch.len() as u64).sum();
        let UndoConfig { max_size, keep, .. } = self.config;
        let limit = match room {
            Room::Copies => max_size,
            Room::Gaps => max_size + (max_size / u64::from(FILES)).max(MIN_ROOM_FOR_GAPS),
            Room::Unlimited => u64::MAX,
        };
        if self.folder_bytes() + bytes + HEADER_BYTES as u64 > limit {
            let reason = format!(
                "the undo folder has no room within its max_size of {}, and copies are kept for \
                 {}; raise max_size or remove old files",
                show_size(max_size),
                humantime::format_duration(keep),
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, reason));
        }
        let file = match self.current.take().filter(|file| file.is_usable(&self.config)) {
            Some(file) => file,
            None => {
                let file = OpenFile::create(&self.config, &self.syncer)?;
                self.written_since_sweep += file.bytes;
                file
            }
        };
        let file = self.current.insert(file);
        if let Err(error) = file.append(batches) {
            // Readers skip a torn record, so a file that cannot be cut back is only closed.
            if file.file.set_len(file.bytes).is_err() {
                self.current = None;
            }
            return Err(error);
        }
        self.written_since_sweep += bytes;
        Ok(())
    }

    /// Sweeps sooner under heavy writing, so that proxies that share the folder notice each other.
    pub fn sweep_if_due(&mut self) {
        let UndoConfig { path, keep, max_size, .. } = &self.config;
        let has_grown = self.written_since_sweep > max_size / u64::from(FILES);
        if !has_grown && self.swept_at.elapsed() < SWEEP_PERIOD {
            return;
        }
        self.current.take_if(|file| !file.is_usable(&self.config));
        self.current.iter_mut().for_each(OpenFile::flush);
        self.swept_bytes = match folder::remove_expired(path, *keep) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
            Err(_) => self.folder_bytes(),
        };
        (self.swept_at, self.written_since_sweep) = (Instant::now(), 0);
    }

    pub fn next_sweep(&self) -> Instant {
        self.swept_at + SWEEP_PERIOD
    }
}

impl OpenFile {
    fn create(config: &UndoConfig, syncer: &Syncer) -> io::Result<Self> {
        let (file, id) = folder::create_file(&config.path, config.keep)?;
        // The file's name survives a power cut only once its folder has been flushed.
        syncer.flush(File::open(&config.path)?.into());
        Ok(Self {
            file: file.into(),
            id,
            bytes: HEADER_BYTES as u64,
            created_at: Instant::now(),
            flushed_bytes: 0,
            syncer: syncer.clone(),
        })
    }

    fn flush(&mut self) {
        if std::mem::replace(&mut self.flushed_bytes, self.bytes) < self.bytes {
            self.syncer.flush(self.file.clone());
        }
    }

    /// Whether the file has room and time left, and nobody has removed or truncated it.
    fn is_usable(&self, config: &UndoConfig) -> bool {
        self.bytes <= config.max_size / u64::from(FILES)
            && self.created_at.elapsed() < (config.keep / FILES).max(SWEEP_PERIOD)
            && self.file.metadata().is_ok_and(|now| now.nlink() > 0 && now.len() == self.bytes)
    }

    fn append(&mut self, batches: &mut [&mut [u8]]) -> io::Result<()> {
        for batch in batches.iter_mut() {
            format::stamp(batch, self.id)
                .ok_or_else(|| io::Error::other("a copy is too large for the undo format"))?;
        }
        let mut slices: Vec<_> = batches.iter().map(|batch| IoSlice::new(batch)).collect();
        let (mut unwritten, mut bytes) = (&mut slices[..], self.bytes);
        while !unwritten.is_empty() {
            let written = match self.file.write_vectored(unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
                written => written?,
            };
            IoSlice::advance_slices(&mut unwritten, written);
            bytes += written as u64;
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.flush();
    }
}
