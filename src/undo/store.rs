//! The queue between the workers and the thread that writes.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use parking_lot::{Condvar, Mutex};

use super::writer::{SWEEP_PERIOD, Writer};
use crate::config::UndoConfig;

/// The most bytes that wait for the disk. As many again may be in the write that is under way.
pub(super) const MAX_QUEUED: usize = 32 << 20;
/// Counted for each batch, so that many small ones are bounded too.
const BATCH_OVERHEAD: usize = 128;

pub struct Store {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    folder_bytes: AtomicU64,
}

#[derive(Default)]
struct Queue {
    batches: Vec<Batch>,
    bytes: usize,
    is_closed: bool,
}

struct Batch {
    records: Vec<u8>,
    done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

impl Store {
    /// Creates the folder if need be, and starts the thread that writes to it.
    pub fn open(config: &UndoConfig) -> io::Result<Arc<Self>> {
        let writer = Writer::open(config)?;
        let shared = Arc::new(Shared::default());
        let for_thread = shared.clone();
        let thread = thread::Builder::new().name("undo".into());
        let thread = thread.spawn(move || for_thread.write_until_closed(writer))?;
        Ok(Arc::new(Self { shared, thread: Mutex::new(Some(thread)) }))
    }

    /// Queues records made by [`Record::encode`](super::Record::encode), without waiting.
    ///
    /// `done` is called once: on the store's thread when the kernel has the bytes or the write has
    /// failed, or before this returns if the queue is full. It must not block. An error's text
    /// names no path or key, so a client may be told it.
    pub fn append(&self, batch: Vec<u8>, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        if batch.is_empty() {
            return done(Ok(()));
        }
        let cost = batch.len() + BATCH_OVERHEAD;
        let mut queue = self.shared.queue.lock();
        let refusal = if queue.is_closed {
            "the proxy is shutting down"
        } else if queue.bytes > 0 && queue.bytes + cost > MAX_QUEUED {
            "too many copies are waiting for the undo folder's disk; try again"
        } else {
            queue.bytes += cost;
            queue.batches.push(Batch { records: batch, done: Box::new(done) });
            drop(queue);
            self.shared.has_work.notify_one();
            return;
        };
        drop(queue);
        done(Err(io::Error::other(refusal)));
    }

    /// How much of `max_size` is in use.
    pub fn folder_bytes(&self) -> u64 {
        self.shared.folder_bytes.load(Relaxed)
    }

    /// Writes what is queued and flushes the current file to the disk. Later batches fail.
    pub fn close(&self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.has_work.notify_one();
        // A `done` callback may hold the last reference, and a thread cannot join itself.
        let is_other = |writer: &JoinHandle<()>| writer.thread().id() != thread::current().id();
        let writer = self.thread.lock().take().filter(is_other);
        if writer.is_some_and(|writer| writer.join().is_err()) {
            tracing::error!("the undo store's writer crashed");
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn write_until_closed(&self, mut writer: Writer) {
        let mut logged_failure = None;
        loop {
            self.folder_bytes.store(writer.folder_bytes(), Relaxed);
            let Queue { batches, is_closed, .. } = self.take_queue();
            writer.sweep_if_due();
            if !batches.is_empty() {
                let failure = write(&mut writer, batches).err().map(|error| error.to_string());
                match &failure {
                    _ if failure == logged_failure => {}
                    Some(error) => tracing::error!(error, "cannot save copies; refusing deletes"),
                    None => tracing::info!("copies of deleted keys are being saved again"),
                }
                logged_failure = failure;
            }
            if is_closed {
                break;
            }
        }
        if let Err(error) = writer.sync() {
            tracing::error!(%error, "cannot flush the undo file to disk");
        }
    }

    /// Waits for batches, but no longer than until the next sweep.
    fn take_queue(&self) -> Queue {
        let mut queue = self.queue.lock();
        if queue.batches.is_empty() && !queue.is_closed {
            self.has_work.wait_for(&mut queue, SWEEP_PERIOD);
        }
        let empty = Queue { is_closed: queue.is_closed, ..Queue::default() };
        std::mem::replace(&mut queue, empty)
    }
}

/// Writes the batches together, and calls each one's `done`.
fn write(writer: &mut Writer, mut batches: Vec<Batch>) -> io::Result<()> {
    let mut records: Vec<_> = batches.iter_mut().map(|batch| &mut batch.records[..]).collect();
    let joint_result = writer.write(&mut records);
    for Batch { mut records, done } in batches {
        // Retry each batch alone, so that one client's large batch does not fail the others.
        done(if joint_result.is_ok() { Ok(()) } else { writer.write(&mut [&mut records]) });
    }
    joint_result
}
