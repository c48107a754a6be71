//! What an event of a worker's loop is about.

use mio::Token;

use crate::upstream::{ClientId, ConnectionId, Peer};

const KIND_BITS: u32 = 3;
const POSITION_BITS: u32 = usize::BITS / 2 + 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Mailbox,
    Port(usize),
    Closing(usize),
    /// With the position of its server in the worker's list.
    Peer(usize, Peer),
}

impl Source {
    #[inline]
    pub fn token(self) -> Token {
        let (kind, server, position) = match self {
            Self::Peer(server, Peer::Client(ClientId(position))) => (0, server, position),
            Self::Peer(server, Peer::Server(ConnectionId(position))) => (1, server, position),
            Self::Port(position) => (2, 0, position),
            Self::Closing(position) => (3, 0, position),
            Self::Mailbox => (4, 0, 0),
        };
        Token((server << POSITION_BITS | position) << KIND_BITS | kind)
    }

    #[inline]
    pub fn of(Token(token): Token) -> Self {
        let (server, position) =
            (token >> KIND_BITS >> POSITION_BITS, token >> KIND_BITS & ((1 << POSITION_BITS) - 1));
        match token & ((1 << KIND_BITS) - 1) {
            0 => Self::Peer(server, Peer::Client(ClientId(position))),
            1 => Self::Peer(server, Peer::Server(ConnectionId(position))),
            2 => Self::Port(position),
            3 => Self::Closing(position),
            _ => Self::Mailbox,
        }
    }
}
