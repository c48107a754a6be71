//! The signals that ask a program to stop.

use std::{io, process, thread, time::Duration};

use rustix::process::Signal;
use tokio::{
    runtime,
    signal::unix::{self, SignalKind},
    sync::mpsc,
};

/// How long the proxy has to close its files after a second signal.
const EXIT_DELAY: Duration = Duration::from_secs(3);

/// A thread of its own receives the signals, so that it sees them while other threads are stuck.
pub struct Signals(mpsc::Receiver<Signal>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Self::listen(false)
    }

    /// Like [`catch`](Self::catch), and ends the process soon after a second signal.
    pub fn catch_twice() -> io::Result<Self> {
        Self::listen(true)
    }

    pub async fn next(&mut self) -> Signal {
        self.0.recv().await.unwrap_or(Signal::TERM)
    }

    fn listen(exits_on_second: bool) -> io::Result<Self> {
        let (sender, received) = mpsc::channel(16);
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let catch = |signal: Signal| {
            let _context = runtime.enter();
            unix::signal(SignalKind::from_raw(signal.as_raw()))
        };
        // With a handler, a write past the limit on file size fails as on a full disk.
        _ = catch(Signal::XFSZ)?;
        let (mut interrupt, mut terminate) = (catch(Signal::INT)?, catch(Signal::TERM)?);
        thread::Builder::new().name("signals".into()).spawn(move || {
            for count in 1.. {
                _ = sender.try_send(runtime.block_on(async {
                    tokio::select! {
                        _ = interrupt.recv() => Signal::INT,
                        _ = terminate.recv() => Signal::TERM,
                    }
                }));
                if exits_on_second && count == 2 {
                    thread::sleep(EXIT_DELAY);
                    process::exit(1);
                }
            }
        })?;
        Ok(Self(received))
    }
}
