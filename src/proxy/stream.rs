//! A connection of any kind while it is on tokio: for a handshake, or for an internal connection.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsStream;

use super::socket::Socket;

pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<Stream>>),
}

trait Transport: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport for T {}

impl Stream {
    pub fn tcp(stream: TcpStream) -> io::Result<Self> {
        set_tcp_options(&SockRef::from(&stream))?;
        Ok(Self::Tcp(stream))
    }

    pub fn tls(stream: TlsStream<Self>) -> Self {
        Self::Tls(Box::new(stream))
    }

    pub fn unix(stream: UnixStream) -> Self {
        Self::Unix(stream)
    }

    /// Hands the connection over to a worker.
    pub fn into_socket(self) -> io::Result<Socket> {
        Ok(match self {
            Self::Tcp(stream) => Socket::new(stream.into_std()?),
            Self::Unix(stream) => Socket::new(stream.into_std()?),
            Self::Tls(stream) => match *stream {
                TlsStream::Client(stream) => {
                    let (stream, tls) = stream.into_inner();
                    stream.into_socket()?.with_tls(tls.into())
                }
                TlsStream::Server(stream) => {
                    let (stream, tls) = stream.into_inner();
                    stream.into_socket()?.with_tls(tls.into())
                }
            },
        })
    }

    fn transport(self: Pin<&mut Self>) -> Pin<&mut dyn Transport> {
        Pin::new(match self.get_mut() {
            Self::Tcp(stream) => stream,
            Self::Unix(stream) => stream,
            Self::Tls(stream) => &mut **stream,
        })
    }
}

/// Keepalive finds peers that vanished, without ever dropping one that is only idle. Accepted
/// sockets inherit these options from their listener.
pub fn set_tcp_options(socket: &socket2::Socket) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(10));
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&keepalive)
}

/// Whether a peer is on this host. `None` is a Unix socket.
pub fn is_local(peer: Option<SocketAddr>) -> bool {
    peer.is_none_or(|peer| peer.ip().to_canonical().is_loopback() || peer.ip().is_unspecified())
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.transport().poll_read(task, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.transport().poll_write(task, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.transport().poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.transport().poll_shutdown(task)
    }
}
