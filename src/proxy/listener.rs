//! Listening sockets.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::{fs::FileTypeExt, net::UnixStream},
    },
    path::Path,
};

use anyhow::Context as _;
use mio::{
    Interest, Registry, Token,
    net::{TcpListener, UnixListener},
    unix::SourceFd,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use super::stream::set_tcp_options;
use crate::config::Address;

pub const BACKLOG: usize = 4096;

pub struct Listener {
    socket: ListeningSocket,
    pub address: Address,
}

enum ListeningSocket {
    /// With the address that it is bound to.
    Tcp(TcpListener, IpAddr),
    Unix(UnixListener),
}

/// A new connection, which does not block.
pub struct Accepted {
    pub socket: OwnedFd,
    /// `None` on a Unix socket, like the next.
    pub peer: Option<SocketAddr>,
    /// The address on which the client reached the proxy.
    pub local: Option<IpAddr>,
}

impl Listener {
    pub fn bind(address: &Address, reuse_port: bool) -> anyhow::Result<Self> {
        let bind = || {
            let socket = listen(&resolve(address)?, reuse_port)?;
            io::Result::Ok(match socket.local_addr()?.as_socket() {
                Some(bound) => Self {
                    socket: ListeningSocket::Tcp(TcpListener::from_std(socket.into()), bound.ip()),
                    address: bound.into(),
                },
                None => Self {
                    socket: ListeningSocket::Unix(UnixListener::from_std(socket.into())),
                    address: address.clone(),
                },
            })
        };
        bind().with_context(|| format!("cannot listen on {address}"))
    }

    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.as_fd().as_raw_fd()), token, Interest::READABLE)
    }

    /// Costs much less than an `accept` that finds nothing, for which Linux allocates a socket.
    pub fn may_have_more(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    pub fn accept(&self) -> io::Result<Accepted> {
        Ok(match &self.socket {
            ListeningSocket::Tcp(listener, bound) => {
                let (stream, peer) = listener.accept()?;
                let local = if bound.is_unspecified() { stream.local_addr()?.ip() } else { *bound };
                Accepted {
                    socket: stream.into(),
                    peer: Some(peer),
                    local: Some(local.to_canonical()),
                }
            }
            ListeningSocket::Unix(listener) => {
                Accepted { socket: listener.accept()?.0.into(), peer: None, local: None }
            }
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.socket {
            ListeningSocket::Tcp(listener, _) => listener.as_fd(),
            ListeningSocket::Unix(listener) => listener.as_fd(),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            _ = fs::remove_file(path);
        }
    }
}

pub fn bind_tcp(address: SocketAddr, reuse_port: bool) -> io::Result<tokio::net::TcpListener> {
    tokio::net::TcpListener::from_std(listen(&address.into(), reuse_port)?.into())
}

fn listen(address: &SockAddr, reuse_port: bool) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if address.domain() != Domain::UNIX {
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(reuse_port)?;
        set_tcp_options(&socket)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG as i32)?;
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
