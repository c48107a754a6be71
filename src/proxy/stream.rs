//! A connection of any kind.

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

/// TCP has a variant of its own, since it needs neither a box nor flushing.
pub enum Stream {
    Tcp(TcpStream),
    Other(Box<dyn Transport>),
}

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

impl Stream {
    /// Keepalive finds peers that vanished, without ever dropping one that is only idle.
    pub fn tcp(stream: TcpStream) -> io::Result<Self> {
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(60))
            .with_interval(Duration::from_secs(10));
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Self::Tcp(stream))
    }

    pub fn tls(stream: tokio_rustls::TlsStream<Self>) -> Self {
        Self::Other(Box::new(stream))
    }

    pub fn unix(stream: UnixStream) -> Self {
        Self::Other(Box::new(stream))
    }

    /// Writes as much as the socket takes now, and returns how much that was.
    #[inline]
    pub fn send(&mut self, task: &mut Context, bytes: &[u8]) -> io::Result<usize> {
        let mut sent = 0;
        while sent < bytes.len() {
            match Pin::new(&mut *self).poll_write(task, &bytes[sent..])? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(written) => sent += written,
                Poll::Pending => return Ok(sent),
            }
        }
        // TLS may still hold records back, from this call or an earlier one.
        if let Self::Other(stream) = self {
            _ = Pin::new(stream).poll_flush(task)?;
        }
        Ok(sent)
    }

    /// Reads into `buffer`. An error ends a stream just as EOF does, so both give no bytes.
    #[inline]
    pub fn receive<'a>(&mut self, task: &mut Context, buffer: &'a mut [u8]) -> Poll<&'a [u8]> {
        let mut space = ReadBuf::new(buffer);
        let length = Pin::new(self).poll_read(task, &mut space).map(|_| space.filled().len());
        length.map(|length| &buffer[..length])
    }

    #[inline]
    fn transport(self: Pin<&mut Self>) -> Pin<&mut dyn Transport> {
        Pin::new(match self.get_mut() {
            Self::Tcp(stream) => stream,
            Self::Other(stream) => &mut **stream,
        })
    }
}

/// Whether a peer is on this host. `None` is a Unix socket.
pub fn is_local(peer: Option<SocketAddr>) -> bool {
    peer.is_none_or(|peer| peer.ip().to_canonical().is_loopback() || peer.ip().is_unspecified())
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.transport().poll_read(task, buffer)
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.transport().poll_write(task, bytes)
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.transport().poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.transport().poll_shutdown(task)
    }
}
