//! A connection in a worker's event loop, with or without TLS.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
    os::fd::{AsRawFd, OwnedFd},
};

use mio::{Interest, Registry, Token, event::Event, unix::SourceFd};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio_rustls::rustls;

/// Events are edge-triggered, so it remembers what the last ones said.
pub struct Socket {
    inner: socket2::Socket,
    tls: Option<Box<rustls::Connection>>,
    token: Token,
    pub is_readable: bool,
    /// The peer has closed its side, so a short read does not mean that nothing is left.
    pub has_hung_up: bool,
    pub is_at_eof: bool,
    /// The worker will read it without waiting for an event.
    pub is_listed: bool,
    is_watched_for_writing: bool,
}

impl Socket {
    /// `socket` must not block.
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            inner: socket.into().into(),
            tls: None,
            token: Token(0),
            is_readable: false,
            has_hung_up: false,
            is_at_eof: false,
            is_listed: false,
            is_watched_for_writing: false,
        }
    }

    /// The handshake may have read some of the peer's first data too.
    pub fn with_tls(self, tls: rustls::Connection) -> Self {
        Self { tls: Some(Box::new(tls)), is_readable: true, ..self }
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.token = token;
        registry.register(&mut SourceFd(&self.inner.as_raw_fd()), token, Interest::READABLE)
    }

    /// Moves the socket's events to another token, and asks for both kinds.
    pub fn reregister(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        (self.token, self.is_watched_for_writing) = (token, true);
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.reregister(&mut SourceFd(&self.inner.as_raw_fd()), token, interest)
    }

    #[inline]
    pub fn handle_event(&mut self, event: &Event) {
        self.has_hung_up |= event.is_read_closed() || event.is_error();
        self.is_readable |= (event.is_readable() || self.has_hung_up) && !self.is_at_eof;
    }

    /// `None` if nothing has come. An error ends the stream just as EOF does, so both give no bytes.
    #[inline]
    pub fn read<'a>(&mut self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = match &mut self.tls {
            None => recv(&self.inner, &mut *buffer, RecvFlags::empty())
                .map(|(length, _)| length)
                .map_err(Into::into),
            Some(tls) => read_tls(tls, &self.inner, buffer),
        };
        let length = match length {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            length => Some(length.unwrap_or(0)),
        };
        self.is_at_eof = length == Some(0);
        self.is_readable = length.is_some_and(|length| {
            length == buffer.len() || (length > 0 && (self.has_hung_up || self.tls.is_some()))
        });
        length.map(|length| &buffer[..length])
    }

    /// Writes as much as the socket takes now, and returns how much that was, or `None` for an error.
    #[inline]
    pub fn write(&mut self, bytes: &[u8], registry: &Registry) -> Option<usize> {
        let written = match &mut self.tls {
            None if bytes.is_empty() => return Some(0),
            None => send(&self.inner, bytes, SendFlags::empty()).map_err(Into::into),
            Some(tls) => write_tls(tls, &self.inner, bytes),
        };
        let written = match written {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            written => written.ok()?,
        };
        if (written < bytes.len() || self.has_unsent()) && !self.is_watched_for_writing {
            self.reregister(registry, self.token).ok()?;
        }
        Some(written)
    }

    /// The socket itself, unless its bytes are encrypted.
    #[cfg(target_os = "linux")]
    pub fn plain(&self) -> Option<&socket2::Socket> {
        self.tls.is_none().then_some(&self.inner)
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether TLS holds records that the socket has not taken.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Shuts the socket down for writing. Returns false if records must be sent first.
    pub fn shut_down(&mut self, registry: &Registry) -> bool {
        self.tls.iter_mut().for_each(|tls| tls.send_close_notify());
        let is_flushed = self.write(&[], registry).is_none() || !self.has_unsent();
        if is_flushed {
            _ = self.inner.shutdown(Shutdown::Write);
        }
        is_flushed
    }
}

fn read_tls(
    tls: &mut rustls::Connection,
    mut socket: &socket2::Socket,
    buffer: &mut [u8],
) -> io::Result<usize> {
    let mut filled = 0;
    loop {
        match tls.reader().read(&mut buffer[filled..]) {
            Ok(length @ 1..) => filled += length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                match tls.read_tls(&mut socket) {
                    Ok(_) => _ = tls.process_new_packets().map_err(io::Error::other)?,
                    Err(_) if filled > 0 => return Ok(filled),
                    Err(error) => return Err(error),
                }
            }
            _ => return Ok(filled),
        }
    }
}

fn write_tls(
    tls: &mut rustls::Connection,
    mut socket: &socket2::Socket,
    bytes: &[u8],
) -> io::Result<usize> {
    let mut taken = 0;
    loop {
        taken += tls.writer().write(&bytes[taken..])?;
        if !tls.wants_write() {
            return Ok(taken);
        }
        match tls.write_tls(&mut socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(taken),
            written => written?,
        };
    }
}
