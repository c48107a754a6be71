//! What other threads tell a worker.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{backend::Backend, listener::Listener, socket::Socket};
use crate::{config::Upstream, guard::Script, observe::Health, upstream::ConnectionId};

/// The number of clients bounds it.
pub struct Mailbox {
    messages: Mutex<Vec<Message>>,
    waker: mio::Waker,
    /// The worker's clients, including those that are on their way to it.
    pub clients: AtomicUsize,
}

/// A `server` is a position in the worker's list of servers, and a `client` is a client's id.
pub enum Message {
    /// Accept from this port for as long as it is open.
    Listen(Weak<Port>),
    Serve(Arrival),
    /// With whether the server is on this host.
    Dialed {
        server: usize,
        connection: ConnectionId,
        outcome: io::Result<(Socket, bool)>,
    },
    Analysed {
        server: usize,
        client: u64,
        script: Option<Arc<Script>>,
    },
    Saved {
        server: usize,
        client: u64,
        outcome: Result<(), String>,
    },
    /// With `settle`, the worker also waits for the checks that confirm findings.
    Drain {
        settle: bool,
    },
    Stop,
}

pub struct Port {
    pub listener: Listener,
    pub backend: Arc<Backend>,
}

/// A client whose handshakes are done.
pub struct Arrival {
    pub socket: Socket,
    pub permit: ClientPermit,
    pub peer: Option<SocketAddr>,
    /// The client's address, if a load balancer gave it.
    pub origin: Option<SocketAddr>,
    pub local: Option<IpAddr>,
    /// Its server, or why there is none.
    pub upstream: Result<Arc<Upstream>, String>,
}

/// Counts as a connected client until it is dropped.
pub struct ClientPermit {
    pub id: u64,
    pub backend: Arc<Backend>,
    pub worker: Arc<Mailbox>,
    health: Arc<Health>,
}

impl Mailbox {
    pub fn new(registry: &mio::Registry, token: mio::Token) -> io::Result<Arc<Self>> {
        let waker = mio::Waker::new(registry, token)?;
        Ok(Arc::new(Self { messages: Mutex::default(), waker, clients: AtomicUsize::new(0) }))
    }

    pub fn send(&self, message: Message) {
        let mut messages = self.messages.lock();
        messages.push(message);
        let is_first = messages.len() == 1;
        drop(messages);
        if is_first {
            _ = self.waker.wake();
        }
    }

    pub fn take_all(&self) -> Vec<Message> {
        std::mem::take(&mut self.messages.lock())
    }
}

impl ClientPermit {
    pub fn new(backend: Arc<Backend>, worker: Arc<Mailbox>, health: Arc<Health>) -> Self {
        health.clients.fetch_add(1, Relaxed);
        backend.clients.fetch_add(1, Relaxed);
        worker.clients.fetch_add(1, Relaxed);
        Self { id: health.connections_accepted.fetch_add(1, Relaxed) + 1, backend, worker, health }
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        self.health.clients.fetch_sub(1, Relaxed);
        self.backend.clients.fetch_sub(1, Relaxed);
        self.worker.clients.fetch_sub(1, Relaxed);
    }
}
