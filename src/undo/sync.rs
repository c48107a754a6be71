//! Flushes files to the disk on a thread of its own, so that no copy waits for that.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
};

/// The writer waits once the disk is this many flushes behind, since each keeps a file open.
const MAX_WAITING: usize = 64;

#[derive(Clone)]
pub struct Syncer(SyncSender<Arc<File>>);

impl Syncer {
    /// The thread ends when every clone is gone and every file is flushed.
    pub fn start() -> io::Result<(Self, JoinHandle<()>)> {
        let (sender, files) = mpsc::sync_channel::<Arc<File>>(MAX_WAITING);
        let flush_all = move || {
            let mut has_failed = false;
            for file in files {
                let result = file.sync_all();
                if let (Err(error), false) = (&result, has_failed) {
                    tracing::error!(%error, "cannot flush the undo folder to disk");
                }
                has_failed = result.is_err();
            }
        };
        Ok((Self(sender), thread::Builder::new().name("undo-sync".into()).spawn(flush_all)?))
    }

    pub fn flush(&self, file: Arc<File>) {
        _ = self.0.send(file);
    }
}
