//! The signals that ask a program to stop.

use std::{io, process, thread, time::Duration};

use rustix::process::Signal;
use tokio::{
    runtime,
    signal::unix::{self, SignalKind},
};

/// How long the proxy has to close its files after a second signal.
const LAST_WRITES: Duration = Duration::from_secs(3);

pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // With a handler, a write past the limit on file size fails as on a full disk.
        _ = unix::signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
        }
    }
}

/// Ends the process soon after a second signal, even if every other thread is stuck in a write.
pub fn exit_after_second_signal() -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = {
        let _context = runtime.enter();
        Signals::catch()?
    };
    thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(async {
            signals.next().await;
            signals.next().await;
        });
        thread::sleep(LAST_WRITES);
        process::exit(1);
    })?;
    Ok(())
}
