//! Compresses and expires rotated files on a thread of the lowest priority.

use std::{
    ffi::OsString,
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use parking_lot::Mutex;

use super::rotation::{self, RotatedFile};
use crate::config::AuditConfig;

/// How often files are checked against `max_age`.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The rotated files of one log. Dropping it abandons a compression that is under way.
#[derive(Debug)]
pub struct Archive {
    files: Arc<Files>,
    thread: Option<(SyncSender<()>, JoinHandle<()>)>,
}

#[derive(Debug)]
struct Files {
    config: AuditConfig,
    /// Held while files are renamed or deleted.
    names: Mutex<()>,
}

impl Archive {
    pub fn start(config: &AuditConfig) -> io::Result<Self> {
        let files = Arc::new(Files { config: config.clone(), names: Mutex::new(()) });
        let ((sender, rotations), shared) = (mpsc::sync_channel(1), files.clone());
        let thread = thread::Builder::new().name("audit-gzip".into());
        Ok(Self {
            files,
            thread: Some((sender, thread.spawn(move || shared.maintain(&rotations))?)),
        })
    }

    /// Moves the current file into the archive. The limits are applied here, so that they hold
    /// even when compression gets no CPU time.
    pub fn rotate(&self) -> io::Result<()> {
        let _names = self.files.names.lock();
        rotation::rotate(&self.files.config.path)?;
        self.files.prune();
        Ok(())
    }

    /// Starts to compress the rotated files that no proxy has open any more.
    pub fn compress(&self) {
        if let Some((rotations, _)) = self.thread.as_ref().filter(|_| self.files.config.compress) {
            _ = rotations.try_send(());
        }
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        if let Some((rotations, thread)) = self.thread.take() {
            drop(rotations);
            _ = thread.join();
        }
    }
}

impl Files {
    fn maintain(&self, rotations: &Receiver<()>) {
        // Only Linux gives each thread a priority of its own.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::setpriority_process(None, 19);
        let mut has_failed = false;
        loop {
            if self.config.max_age.is_some() {
                let _names = self.names.lock();
                self.prune();
            }
            let result = match rotations.recv_timeout(EXPIRY_INTERVAL) {
                Ok(()) => self.compress_all(rotations),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if let (Err(error), false) = (&result, has_failed) {
                tracing::warn!(%error, "cannot compress a rotated audit log, so it stays as it is");
            }
            has_failed = result.is_err();
        }
    }

    fn prune(&self) {
        if let Err(error) = rotation::prune(&self.config) {
            tracing::error!(%error, "cannot delete an old audit log");
        }
    }

    /// Takes the newest file first, since an old one may be deleted before it is done.
    fn compress_all(&self, rotations: &Receiver<()>) -> io::Result<()> {
        let log = &self.config.path;
        // The leading dot keeps an unfinished file out of `audit.jsonl*`.
        let name = OsString::from_iter([
            ".".as_ref(),
            log.file_name().unwrap_or_default(),
            ".gz".as_ref(),
        ]);
        let draft = log.with_file_name(name);
        let is_stopping = || rotations.try_recv() == Err(TryRecvError::Disconnected);
        while let Some(plain) = self.open_uncompressed() {
            let out = OpenOptions::new().append(true).create(true).mode(0o600).open(&draft)?;
            if out.try_lock().is_err() {
                // Another proxy that shares the log is compressing.
                break;
            }
            let result = gzip(&plain, &out, is_stopping);
            let result = result.and_then(|is_whole| Ok(is_whole && self.replace(&plain, &draft)?));
            if !matches!(result, Ok(true)) {
                fs::remove_file(&draft)?;
            }
            if !result? && is_stopping() {
                break;
            }
        }
        Ok(())
    }

    /// A proxy holds a shared lock on the file that it writes, so such a file is left for later.
    fn open_uncompressed(&self) -> Option<File> {
        let _names = self.names.lock();
        let plain = RotatedFile::all(&self.config.path).filter(|file| !file.is_compressed);
        plain.filter_map(|file| File::open(file.path).ok()).find(|file| file.try_lock().is_ok())
    }

    /// Puts `draft` in the place of `plain`, whose number may have changed. False if it is gone.
    fn replace(&self, plain: &File, draft: &Path) -> io::Result<bool> {
        let (inode, _names) = (plain.metadata()?.ino(), self.names.lock());
        let mut files = RotatedFile::all(&self.config.path);
        let Some(file) = files.find(|file| file.metadata.ino() == inode) else { return Ok(false) };
        fs::rename(draft, file.path.with_added_extension("gz"))?;
        fs::remove_file(file.path).map(|()| true)
    }
}

/// Returns false if it stopped early. The copy keeps the time and permissions of the original.
fn gzip(mut plain: &File, out: &File, is_stopping: impl Fn() -> bool) -> io::Result<bool> {
    out.set_len(0)?;
    let (mut encoder, mut buffer) = (GzEncoder::new(out, Compression::fast()), vec![0; 128 << 10]);
    while let length @ 1.. = plain.read(&mut buffer)? {
        if is_stopping() {
            return Ok(false);
        }
        encoder.write_all(&buffer[..length])?;
    }
    encoder.finish()?;
    let original = plain.metadata()?;
    out.set_permissions(original.permissions())?;
    out.set_modified(original.modified()?)?;
    out.sync_all().map(|()| true)
}
