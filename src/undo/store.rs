//! The queue between the workers and the thread that writes.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use parking_lot::{Condvar, Mutex};

use super::{
    ANY_DB, Kind, Record,
    sync::Syncer,
    writer::{Room, Writer},
};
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

/// The time for which gaps could not be recorded.
#[derive(Default)]
struct Outage {
    /// In Unix milliseconds.
    unrecorded: Option<(i64, i64)>,
    recorded_until: i64,
}

impl Store {
    /// Creates the folder if need be, and starts the thread that writes to it.
    pub fn open(config: &UndoConfig) -> io::Result<Arc<Self>> {
        let (syncer, sync_thread) = Syncer::start()?;
        let writer = Writer::open(config, syncer)?;
        let shared = Arc::new(Shared::default());
        let for_thread = shared.clone();
        let thread = thread::Builder::new().name("undo".into());
        let thread = thread.spawn(move || {
            for_thread.write_until_closed(writer);
            _ = sync_thread.join();
        })?;
        Ok(Arc::new(Self { shared, thread: Mutex::new(Some(thread)) }))
    }

    /// Queues records made by [`Record::encode`](super::Record::encode), without waiting.
    ///
    /// `done` is called once: on the store's thread when the kernel has the bytes or the write has
    /// failed, or before this returns if the queue is full. It must not block. An error's text
    /// names no path or key, so a client may be told it.
    ///
    /// A batch of only gaps is taken even when the queue or the folder is full.
    pub fn append(&self, batch: Vec<u8>, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        if batch.is_empty() {
            return done(Ok(()));
        }
        let cost = batch.len() + BATCH_OVERHEAD;
        let mut queue = self.shared.queue.lock();
        let refusal = if queue.is_closed {
            "the proxy is shutting down"
        } else if queue.bytes > 0 && queue.bytes + cost > MAX_QUEUED && !are_gaps(&batch) {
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
        let (mut logged_failure, mut outage) = (None, Outage::default());
        loop {
            self.folder_bytes.store(writer.folder_bytes(), Relaxed);
            let Queue { batches, is_closed, .. } = self.take_queue(writer.next_sweep());
            writer.sweep_if_due();
            let has_copies = batches.iter().any(|batch| !are_gaps(&batch.records));
            let failure = write(&mut writer, batches, &mut outage).err().map(|it| it.to_string());
            if has_copies && failure != logged_failure {
                match &failure {
                    Some(error) => tracing::error!(
                        error,
                        "cannot save copies; deletes are refused, and other writes run without one"
                    ),
                    None => tracing::info!("copies are being saved again"),
                }
                logged_failure = failure;
            }
            outage.record(&mut writer);
            if is_closed {
                break;
            }
        }
    }

    /// Waits for batches, but no longer than until the next sweep.
    fn take_queue(&self, next_sweep: Instant) -> Queue {
        let mut queue = self.queue.lock();
        if queue.batches.is_empty() && !queue.is_closed {
            self.has_work.wait_until(&mut queue, next_sweep);
        }
        let empty = Queue { is_closed: queue.is_closed, ..Queue::default() };
        std::mem::replace(&mut queue, empty)
    }
}

impl Outage {
    fn add(&mut self, gaps: &[u8]) {
        for gap in Record::decode_batch(gaps).filter(|gap| gap.last_time() >= self.recorded_until) {
            let (time, until) = self.unrecorded.get_or_insert((gap.time, 0));
            (*time, *until) = (gap.time.min(*time), (gap.last_time() + 1).max(*until));
        }
    }

    /// Each record lasts to the end of a gap's period, so there are few of them.
    fn record(&mut self, writer: &mut Writer) {
        let Some((time, until)) = self.unrecorded else { return };
        let (mut batch, payload) =
            (Vec::new(), b"the undo folder was full or could not be written");
        Record { kind: Kind::Outage, time, until, db: ANY_DB, payload, ..Record::default() }
            .encode(&mut batch);
        if writer.write(&mut [&mut batch], Room::Unlimited).is_ok() {
            *self = Self { unrecorded: None, recorded_until: until };
        }
    }
}

/// Writes the batches together, and calls each one's `done`.
fn write(writer: &mut Writer, mut batches: Vec<Batch>, outage: &mut Outage) -> io::Result<()> {
    if batches.is_empty() {
        return Ok(());
    }
    let mut records: Vec<_> = batches.iter_mut().map(|batch| &mut batch.records[..]).collect();
    let joint_result = writer.write(&mut records, Room::Copies);
    for Batch { mut records, done } in batches {
        // Retry each batch alone, so that one client's large batch does not fail the others.
        done(match joint_result {
            Ok(()) => Ok(()),
            Err(_) if are_gaps(&records) => {
                writer.write(&mut [&mut records], Room::Gaps).inspect_err(|_| outage.add(&records))
            }
            Err(_) => writer.write(&mut [&mut records], Room::Copies),
        });
    }
    joint_result
}

fn are_gaps(batch: &[u8]) -> bool {
    Record::decode_batch(batch).all(|record| record.kind.is_gap())
}
