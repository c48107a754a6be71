//! Admits clients while there is room, and deals them out to the workers.

use std::{
    io,
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpStream, UnixStream};

use super::{
    backend::{Backend, Target},
    dialer::within,
    endpoint::Endpoint,
    environment::Environment,
    listener::{Accepted, BACKLOG, Listener},
    mailbox::{Arrival, ClientPermit, Mailbox, Message, Port},
    proxy_header,
    socket::Socket,
    stream::Stream,
    throttle::Throttle,
};
use crate::config::Address;

/// Descriptors kept back for lanes, the pool, listeners and files.
const RESERVED_DESCRIPTORS: u64 = 256;

/// The first worker accepts, and keeps a client unless it has this many more than another worker.
/// Short connections then need no hand-over, and find their server connection in the same pool.
const IMBALANCE: usize = 2;

pub struct Acceptor {
    env: Arc<Environment>,
    workers: Vec<Arc<Mailbox>>,
    /// How many are left for clients and their connections.
    descriptors: u64,
    warnings: Throttle,
}

/// Closing a listener resets the connections in its backlog, so they are admitted first.
struct OpenPort {
    acceptor: Arc<Acceptor>,
    port: Arc<Port>,
}

impl Acceptor {
    pub fn new(env: Arc<Environment>, workers: Vec<Arc<Mailbox>>) -> Self {
        let limit = raise_descriptor_limit();
        let descriptors = limit.saturating_sub(RESERVED_DESCRIPTORS.min(limit / 2));
        if descriptors / 2 < env.config.limits.clients as u64 {
            tracing::info!(
                "the limit of {limit} open files allows {} clients with a connection each",
                descriptors / 2
            );
        }
        Self { env, workers, descriptors, warnings: Throttle::default() }
    }

    pub fn bind(&self, address: &Address) -> anyhow::Result<Listener> {
        Listener::bind(address, self.env.config.reuse_port)
    }

    /// Has clients accepted until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: Listener, backend: Arc<Backend>) {
        let open = OpenPort { acceptor: self, port: Arc::new(Port { listener, backend }) };
        open.acceptor.workers[0].send(Message::Listen(Arc::downgrade(&open.port)));
        std::future::pending().await
    }

    /// Returns the client if it is ready for the first worker. Any other reaches its worker by mail.
    pub fn admit(self: &Arc<Self>, accepted: Accepted, backend: &Arc<Backend>) -> Option<Arrival> {
        let health = &self.env.outputs.telemetry.health;
        let clients = health.clients.load(Relaxed);
        if clients >= self.env.config.limits.clients as u64
            || !self.has_descriptors(clients, backend)
        {
            health.connections_refused.fetch_add(1, Relaxed);
            self.warnings.warn(format_args!("turning clients away: {clients} are connected, the most that limits.clients and open files allow"));
            _ = socket2::Socket::from(accepted.socket)
                .send(b"-ERR max number of clients reached\r\n");
            return None;
        }
        let load =
            |worker: usize| self.workers[worker].clients.load(Relaxed) + IMBALANCE * worker.min(1);
        let worker = (0..self.workers.len()).min_by_key(|&worker| load(worker)).unwrap_or(0);
        let permit =
            ClientPermit::new(backend.clone(), self.workers[worker].clone(), health.clone());
        let config = &backend.endpoint.config;
        match backend.target() {
            Target::Server(upstream) if !config.proxy_protocol && config.tls.identity.is_none() => {
                let Accepted { socket, peer, local } = accepted;
                let arrival = Arrival {
                    socket: Socket::new(socket),
                    permit,
                    peer,
                    origin: None,
                    local,
                    upstream: Ok(upstream),
                };
                if worker == 0 {
                    return Some(arrival);
                }
                self.workers[worker].send(Message::Serve(arrival));
            }
            _ => self.env.background.spawn(self.clone().prepare(accepted, permit)),
        }
        None
    }

    pub fn warn(&self, error: &io::Error) {
        self.warnings.warn(format_args!("cannot accept a connection: {error}"));
    }

    /// A client takes a second descriptor for its connection, unless its server has no room for one.
    fn has_descriptors(&self, clients: u64, backend: &Backend) -> bool {
        let in_use = clients + self.env.outputs.telemetry.health.upstream_connections.load(Relaxed);
        let is_full = || match backend.target() {
            Target::Server(upstream) => {
                backend.endpoint.capacity_of(&upstream, &self.env.config).is_nearly_full()
            }
            _ => false,
        };
        clients < self.descriptors / 2 || (in_use < self.descriptors / 4 * 3 && is_full())
    }

    /// Does the handshakes, and waits until the client's server is known.
    async fn prepare(
        self: Arc<Self>,
        Accepted { socket, peer, local }: Accepted,
        permit: ClientPermit,
    ) {
        let handshakes = shake_hands(socket, peer.is_some(), &permit.backend.endpoint);
        match within(self.env.config.limits.connect_timeout, handshakes).await {
            Ok((socket, origin)) => {
                let (upstream, worker) = (permit.backend.upstream().await, permit.worker.clone());
                worker.send(Message::Serve(Arrival {
                    socket,
                    permit,
                    peer,
                    origin,
                    local,
                    upstream,
                }));
            }
            Err(error) => self.warnings.warn(format_args!("a client's handshake failed: {error}")),
        }
    }
}

impl Drop for OpenPort {
    fn drop(&mut self) {
        let Port { listener, backend } = &*self.port;
        let waiting = std::iter::from_fn(|| listener.accept().ok()).take(BACKLOG);
        for arrival in waiting.filter_map(|accepted| self.acceptor.admit(accepted, backend)) {
            self.acceptor.workers[0].send(Message::Serve(arrival));
        }
    }
}

/// Returns the socket, and the client's address if a load balancer gave it.
async fn shake_hands(
    socket: OwnedFd,
    is_tcp: bool,
    endpoint: &Endpoint,
) -> io::Result<(Socket, Option<SocketAddr>)> {
    let mut stream = match is_tcp {
        true => Stream::Tcp(TcpStream::from_std(socket.into())?),
        false => Stream::Unix(UnixStream::from_std(socket.into())?),
    };
    let origin =
        if endpoint.config.proxy_protocol { proxy_header::read(&mut stream).await? } else { None };
    Ok((endpoint.tls.accept(stream).await?.into_socket()?, origin))
}

/// Returns the limit that is then in force.
fn raise_descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, yet refuses more than this.
    let wanted = maximum.unwrap_or(10_240).max(current.unwrap_or(0));
    _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
