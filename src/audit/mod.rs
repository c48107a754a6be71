//! The audit log: who ran what, as JSON Lines. `docs/audit.md` gives the record format.
//!
//! Each worker formats records into its [`Producer`]'s buffer and hands over whole buffers. One
//! thread numbers the records and writes them, so no worker ever waits for the disk.

mod file;
mod line;
mod producer;
mod queue;
mod writer;

pub use producer::Producer;

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;

use self::{file::LogFile, queue::Queue, writer::Writer};
use crate::{command::Expiry, config::AuditConfig, observe::Finding};

/// Every record's `v`. A release may add fields and events; any other change needs a new version.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug)]
pub struct Audit {
    queue: Arc<Queue>,
    writer: Mutex<Option<JoinHandle<()>>>,
    key_shapes: bool,
    required: bool,
}

impl Audit {
    /// Opens the log and starts its writer. Numbering goes on from the last record in the file.
    pub fn open(config: &AuditConfig) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Queue::default());
        let writer = Writer::start(LogFile::open(config)?, config, queue.clone());
        let writer = thread::Builder::new().name("audit".into()).spawn(move || writer.run())?;
        let AuditConfig { key_shapes, required, .. } = *config;
        Ok(Arc::new(Self { queue, writer: Mutex::new(Some(writer)), key_shapes, required }))
    }

    pub fn producer(&self) -> Producer {
        Producer::new(self.queue.clone(), self.key_shapes)
    }

    /// Records whatever is new in this snapshot of all findings.
    pub fn findings(&self, all: &[Finding]) {
        let snapshot = all.to_vec();
        self.queue.order(|work| work.findings = Some(snapshot));
    }

    /// Opens the path afresh, after something else has moved the file away.
    pub fn reopen(&self) {
        self.queue.order(|work| work.reopen = true);
    }

    /// Returns once all that producers have handed over is on disk.
    pub fn close(&self) {
        self.queue.close();
        if let Some(writer) = self.writer.lock().take()
            && writer.join().is_err()
        {
            tracing::error!("the audit log's writer crashed");
        }
    }

    /// How many records could not be written.
    pub fn lost(&self) -> u64 {
        self.queue.lost.load(Relaxed)
    }

    /// Whether the log is required and cannot be written at the moment.
    #[inline]
    pub fn refuses_commands(&self) -> bool {
        self.required && self.queue.failing.load(Relaxed)
    }

    /// Whether workers should take no commands until [`caught_up`](Self::caught_up) returns. That
    /// is what bounds the queue.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.queue.is_behind()
    }

    pub async fn caught_up(&self) {
        self.queue.caught_up().await;
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.close();
    }
}

/// A record's `ttl_ms`: how long the key has left, however the command spells that.
#[inline]
pub fn ttl_millis(expiry: Expiry, unix_millis: i64) -> Option<i64> {
    match expiry {
        Expiry::In(millis) => Some(millis),
        Expiry::At(at) => Some(at.saturating_sub(unix_millis)),
        Expiry::Unnamed | Expiry::Keep | Expiry::Persist => None,
    }
}

#[inline]
pub fn unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

#[cfg(test)]
mod tests;
