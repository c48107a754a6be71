//! The audit log: who ran what, as JSON Lines. `docs/audit.md` gives the record format.
//!
//! Each worker formats records into its [`Producer`]'s buffer and hands over whole buffers. One
//! thread numbers, seals and writes the records, so no worker ever waits for the disk.

mod archive;
mod arguments;
mod file;
mod line;
mod producer;
mod queue;
mod resume;
mod rotation;
mod seal;
mod split;
mod undeclared;
mod writer;

pub use producer::{Producer, ttl_millis, unix_millis};
pub use resume::log_id;
pub use rotation::oldest_record;
pub use seal::{FORMAT_VERSION, MAX_BATCH_BYTES, Seal, SealKey};
pub use split::MAX_LINE;
pub use undeclared::may_use_undeclared_keys;

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use self::{file::LogFile, line::Line, queue::Queue, split::LongRecord, writer::Writer};
use crate::{config::AuditConfig, observe::Finding};

/// Closing gives up once the writer has made no progress for this long.
const STALLED: Duration = Duration::from_secs(5);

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

    /// Records findings, each with how often it occurred since it was last recorded.
    pub fn add_findings(&self, added: Vec<(Finding, u64)>) {
        self.queue.add_findings(added);
    }

    /// Records which server an endpoint leads to. `upstream` must hold no password.
    pub fn endpoint(&self, name: Option<&str>, listen: &str, upstream: &str) {
        let mut fields = Vec::new();
        Line(&mut fields)
            .optional("endpoint", name)
            .short("listen", listen)
            .short("upstream", upstream);
        self.queue.add_work(|work| work.endpoints.push(fields));
    }

    /// Records the policy that is in force from now on. The first one's `changes` are its drills.
    pub fn policy_loaded(&self, endpoint: Option<&str>, hash: &str, changes: &[String]) {
        let (mut time, mut fields, mut records) = (Vec::new(), Vec::new(), Vec::new());
        Line(&mut time).time("time", SystemTime::now());
        Line(&mut fields).optional("endpoint", endpoint).word("outcome", "ok").short("hash", hash);
        let record = LongRecord { time: &time, event: "policy", fields: &fields, list: "changes" };
        record.write(changes.iter(), changes.len(), &mut records);
        self.queue.hand_over(&mut records);
    }

    /// Records an edit of the configuration that was not adopted. `reason` must hold no password.
    pub fn policy_rejected(&self, reason: &str) {
        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "policy")
            .word("outcome", "rejected")
            .short("reason", reason)
            .end();
        self.queue.hand_over(&mut record);
    }

    /// The time of the oldest record that is kept. It reads a file, so call it seldom.
    pub fn oldest_record(&self) -> Option<SystemTime> {
        oldest_record(&self.config)
    }

    /// Opens the path again, after something else has moved the file away.
    pub fn reopen(&self) {
        self.queue.add_work(|work| work.reopen = true);
    }

    /// Returns once all that producers have handed over is on disk, or the log has stalled.
    pub fn close(&self) {
        let Some(writer) = self.writer.lock().take() else { return };
        if !self.queue.close(STALLED) {
            tracing::error!("the audit log accepts no data, so its last records are not written");
        } else if writer.join().is_err() {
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

#[cfg(test)]
mod tests;
