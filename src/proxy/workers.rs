//! The main thread's hold on the workers.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use mio::Poll;
use tokio::sync::mpsc;

use super::{
    admission::Acceptor,
    environment::Environment,
    mailbox::{Mailbox, Message},
    token::Source,
    worker::Worker,
};

pub struct Workers {
    mailboxes: Vec<Arc<Mailbox>>,
    /// Closes when the last worker has ended.
    running: mpsc::Receiver<()>,
}

impl Workers {
    pub fn start(env: &Arc<Environment>) -> io::Result<(Self, Arc<Acceptor>)> {
        let polls = (0..env.config.workers).map(|_| Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let mailboxes =
            polls.iter().map(|poll| Mailbox::new(poll.registry(), Source::Mailbox.token()));
        let mailboxes = mailboxes.collect::<io::Result<Vec<_>>>()?;
        let (acceptor, (alive, running)) =
            (Arc::new(Acceptor::new(env.clone(), mailboxes.clone())), mpsc::channel(1));
        for (number, (poll, mailbox)) in polls.into_iter().zip(mailboxes.clone()).enumerate() {
            let (env, acceptor, alive, registry) =
                (env.clone(), acceptor.clone(), alive.clone(), poll.registry().try_clone()?);
            thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                let run = || Worker::new(env, acceptor, mailbox, registry).run(poll);
                // A proxy that has lost a worker would accept clients and never answer them.
                match catch_unwind(AssertUnwindSafe(run)) {
                    Ok(Ok(())) => return drop(alive),
                    Ok(Err(error)) => tracing::error!("a worker has failed: {error}"),
                    Err(_) => {}
                }
                std::process::exit(1);
            })?;
        }
        Ok((Self { mailboxes, running }, acceptor))
    }

    pub fn tell(&self, message: impl Fn() -> Message) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.send(message()));
    }

    pub async fn finished(&mut self) {
        self.running.recv().await;
    }
}
