//! Threads for the work that would hold up a worker's other clients.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
    thread,
};

use tokio::runtime::{Builder, Runtime};

type Analysis = Box<dyn FnOnce() + Send>;

pub struct Background {
    /// For handshakes and for opening connections. `None` only while it is dropped.
    runtime: Option<Runtime>,
    /// Large scripts queue apart, so that they hold up no small one. One thread for each queue
    /// bounds the memory, and a client has at most one analysis in them.
    small_analyses: mpsc::Sender<Analysis>,
    large_analyses: mpsc::Sender<Analysis>,
}

impl Background {
    pub fn start(threads: usize) -> io::Result<Self> {
        let mut runtime = Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(threads).thread_name("handshakes").enable_all().build()?;
        let queue = || {
            let (queue, analyses) = mpsc::channel::<Analysis>();
            let run = |analysis| _ = catch_unwind(AssertUnwindSafe(analysis));
            thread::Builder::new()
                .name("lua".into())
                .spawn(move || analyses.into_iter().for_each(run))?;
            io::Result::Ok(queue)
        };
        Ok(Self { runtime: Some(runtime), small_analyses: queue()?, large_analyses: queue()? })
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.as_ref().map(|runtime| runtime.spawn(task));
    }

    pub fn analyse(&self, is_large: bool, analysis: impl FnOnce() + Send + 'static) {
        let queue = if is_large { &self.large_analyses } else { &self.small_analyses };
        _ = queue.send(Box::new(analysis));
    }
}

/// A runtime may not wait for its threads from within another.
impl Drop for Background {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
