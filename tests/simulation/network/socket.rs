//! One TCP connection between a worker and a client or the server.

use std::{fmt, time::Duration};

use bytes::BytesMut;

use super::worker::Peer;

pub struct Socket {
    pub worker: usize,
    /// What the router knows it by, until the router closes it.
    pub peer: Option<Peer>,
    pub remote: Remote,
    pub to_proxy: Pipe,
    pub from_proxy: Pipe,
    /// The router does not want to read, and will say when it does.
    pub is_paused: bool,
    /// The router has more to write than there was room for.
    pub is_full: bool,
    /// A write of the proxy's has failed.
    pub has_failed: bool,
    /// The proxy has written to it, or resumed reading it, while the other side's end was on its way.
    pub has_crossed_end: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remote {
    Client(usize),
    Server(usize),
}

/// One direction of a socket.
#[derive(Default)]
pub struct Pipe {
    pub bytes: BytesMut,
    /// The writer has shut it down.
    pub is_closed: bool,
    /// The reader has read the end, or has gone.
    pub is_over: bool,
    /// A read is on the agenda.
    pub is_due: bool,
    /// Nothing arrives until then.
    pub stalled_until: Duration,
}

impl Socket {
    pub fn new(worker: usize, peer: Peer, remote: Remote) -> Self {
        Self {
            worker,
            peer: Some(peer),
            remote,
            to_proxy: Pipe::default(),
            from_proxy: Pipe::default(),
            is_paused: false,
            is_full: false,
            has_failed: false,
            has_crossed_end: false,
        }
    }
}

impl Pipe {
    pub fn is_readable(&self) -> bool {
        !self.is_over && (self.is_closed || !self.bytes.is_empty())
    }

    /// Returns whether a read is to be put on the agenda.
    pub fn becomes_due(&mut self) -> bool {
        self.is_readable() && !std::mem::replace(&mut self.is_due, true)
    }

    /// No bytes mean the end.
    pub fn read(&mut self, count: usize) -> BytesMut {
        self.is_over = self.bytes.is_empty();
        self.bytes.split_to(count)
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Client(number) => write!(out, "client {number}"),
            Self::Server(position) => write!(out, "connection {position}"),
        }
    }
}
