//! Listening sockets, and the loop that accepts from them.

use std::{
    fs, io,
    net::{SocketAddr, ToSocketAddrs},
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context as _;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

use super::{
    Environment,
    admission::{Arrival, ClientPermit},
    backend::Backend,
    upkeep::Throttle,
    worker::Dispatcher,
};
use crate::config::Address;

/// Descriptors kept back for lanes, side connections, listeners and files.
const RESERVED_DESCRIPTORS: u64 = 256;

pub struct Listener {
    socket: ListeningSocket,
    pub address: Address,
}

enum ListeningSocket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn bind(address: &Address, reuse_port: bool) -> anyhow::Result<Self> {
        let bind = || {
            let socket = listen(&resolve(address)?, reuse_port)?;
            io::Result::Ok(match socket.local_addr()?.as_socket() {
                Some(bound) => Self {
                    socket: ListeningSocket::Tcp(TcpListener::from_std(socket.into())?),
                    address: bound.into(),
                },
                None => Self {
                    socket: ListeningSocket::Unix(UnixListener::from_std(socket.into())?),
                    address: address.clone(),
                },
            })
        };
        bind().with_context(|| format!("cannot listen on {address}"))
    }

    async fn accept(&self) -> io::Result<(Socket, Option<SocketAddr>)> {
        Ok(match &self.socket {
            ListeningSocket::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                (stream.into_std()?.into(), Some(peer))
            }
            ListeningSocket::Unix(listener) => {
                (listener.accept().await?.0.into_std()?.into(), None)
            }
        })
    }

    /// Asks the kernel directly, which may know of connections that tokio has not heard of yet.
    fn accept_now(&self) -> io::Result<(Socket, Option<SocketAddr>)> {
        let (socket, peer) = match &self.socket {
            ListeningSocket::Tcp(listener) => SockRef::from(listener).accept()?,
            ListeningSocket::Unix(listener) => SockRef::from(listener).accept()?,
        };
        socket.set_nonblocking(true)?;
        Ok((socket, peer.as_socket()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            _ = fs::remove_file(path);
        }
    }
}

pub fn bind_tcp(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    TcpListener::from_std(listen(&address.into(), reuse_port)?.into())
}

/// Admits clients while there is room, and deals them out to the workers.
pub struct Acceptor {
    env: Arc<Environment>,
    dispatcher: Dispatcher,
    max_clients: u64,
    complaints: Throttle,
}

impl Acceptor {
    pub fn new(env: Arc<Environment>, dispatcher: Dispatcher) -> Self {
        let descriptors = raise_descriptor_limit();
        let affordable = descriptors.saturating_sub(RESERVED_DESCRIPTORS.min(descriptors / 2)) / 2;
        let wanted = env.config.limits.clients as u64;
        if affordable < wanted {
            tracing::info!("the limit of {descriptors} open files allows {affordable} clients");
        }
        Self {
            env,
            dispatcher,
            max_clients: wanted.min(affordable),
            complaints: Throttle::default(),
        }
    }

    pub fn bind(&self, address: &Address) -> anyhow::Result<Listener> {
        Listener::bind(address, self.env.config.reuse_port)
    }

    /// Accepts until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: Listener, backend: Arc<Backend>) {
        let door = Door { acceptor: self, listener, backend };
        loop {
            match door.listener.accept().await {
                Ok(accepted) => door.admit(accepted),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    door.acceptor
                        .complaints
                        .warn(format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }
}

struct Door {
    acceptor: Arc<Acceptor>,
    listener: Listener,
    backend: Arc<Backend>,
}

impl Door {
    fn admit(&self, (socket, peer): (Socket, Option<SocketAddr>)) {
        let Acceptor { env, dispatcher, max_clients, complaints } = &*self.acceptor;
        let health = &env.outputs.telemetry.health;

        if health.clients.load(Relaxed) >= *max_clients {
            health.connections_refused.fetch_add(1, Relaxed);
            complaints.warn(format_args!("turning clients away: {max_clients} are connected, the most that limits.clients and open files allow"));
            _ = socket.send(b"-ERR max number of clients reached\r\n");
            return;
        }
        let (seat, backend) = (ClientPermit::take(health.clone()), self.backend.clone());
        dispatcher.dispatch(Arrival { socket, peer, backend, seat });
    }
}

/// Closing a listener resets the connections in its backlog, so they are taken in first.
impl Drop for Door {
    fn drop(&mut self) {
        let waiting = std::iter::from_fn(|| self.listener.accept_now().ok());
        waiting.take(BACKLOG as usize).for_each(|accepted| self.admit(accepted));
    }
}

const BACKLOG: i32 = 4096;

fn listen(address: &SockAddr, reuse_port: bool) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if address.domain() != Domain::UNIX {
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(reuse_port)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn resolve(address: &Address) -> io::Result<SockAddr> {
    match address {
        Address::Unix(path) => {
            remove_stale_socket(path)?;
            SockAddr::unix(path)
        }
        Address::Tcp { host, port } => {
            // `localhost` may name ::1 first, where a client of 127.0.0.1 would find nobody.
            let found = (host.as_str(), *port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
            found.map(SockAddr::from).ok_or_else(|| io::Error::other("the name has no address"))
        }
    }
}

/// A process that was killed leaves its socket file behind.
fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let is_socket = fs::metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let is_dead = || {
        UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    if is_socket && is_dead() { fs::remove_file(path) } else { Ok(()) }
}

/// Returns the limit that is then in force.
fn raise_descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, yet refuses more than this.
    let wanted = maximum.unwrap_or(10_240).max(current.unwrap_or(0));
    _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
