//! The audit log: who ran what, as JSON Lines. `docs/audit.md` gives the record format.
//!
//! Each worker formats records into its [`Producer`]'s buffer and hands over whole buffers. One
//! thread numbers the records and writes them, so no worker ever waits for the disk.

mod file;
mod line;
mod producer;
mod queue;
mod writer;

pub use file::oldest_record;
pub use producer::Producer;

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;

use self::{file::LogFile, line::Line, queue::Queue, writer::Writer};
use crate::{
    command::Expiry,
    config::AuditConfig,
    observe::{Finding, printable::printable_json},
};

/// Every record's `v`. A release may add fields and events; any other change needs a new version.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug)]
pub struct Audit {
    queue: Arc<Queue>,
    writer: Mutex<Option<JoinHandle<()>>>,
    config: AuditConfig,
}

impl Audit {
    /// Opens the log and starts its writer. Numbering goes on from the last record in the file.
    pub fn open(config: &AuditConfig) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Queue::default());
        let writer = Writer::start(LogFile::open(config)?, config, queue.clone());
        let writer = thread::Builder::new().name("audit".into()).spawn(move || writer.run())?;
        Ok(Arc::new(Self { queue, writer: Mutex::new(Some(writer)), config: config.clone() }))
    }

    pub fn producer(&self) -> Producer {
        Producer::new(self.queue.clone(), self.config.key_shapes)
    }

    /// Records whatever is new in this snapshot of all findings.
    pub fn findings(&self, all: &[Finding]) {
        let snapshot = all.to_vec();
        self.queue.order(|work| work.findings = Some(snapshot));
    }

    /// Records which server an endpoint leads to. `upstream` must hold no password.
    pub fn endpoint(&self, name: Option<&str>, listen: &str, upstream: &str) {
        self.record("endpoint", |line| {
            line.optional("endpoint", name).text("listen", listen).text("upstream", upstream);
        });
    }

    /// Records the policy that is in force from now on. The first one has no `changes`.
    pub fn policy_loaded(&self, endpoint: Option<&str>, hash: &str, changes: &[String]) {
        self.record("policy", |line| {
            line.optional("endpoint", endpoint).word("outcome", "ok").text("hash", hash);
            line.name("changes").raw(printable_json(&changes).as_bytes());
        });
    }

    /// Records an edit of the configuration that was not adopted. `reason` must hold no password.
    pub fn policy_rejected(&self, reason: &str) {
        self.record("policy", |line| _ = line.word("outcome", "rejected").text("reason", reason));
    }

    /// The time of the oldest record that is kept. It reads a file, so call it seldom.
    pub fn oldest_record(&self) -> Option<SystemTime> {
        oldest_record(&self.config)
    }

    fn record(&self, event: &str, fields: impl FnOnce(&mut Line)) {
        let mut record = Vec::new();
        let mut line = Line::begin(&mut record, SystemTime::now(), event);
        fields(&mut line);
        line.end();
        self.queue.hand_over(&mut record);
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
        self.config.required && self.queue.failing.load(Relaxed)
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
