//! What the router keeps for each session.

use std::time::{Duration, Instant};

use super::connection::ServerId;
use crate::session::{HIGH_WATER, Profile, Session};

/// A session, and how its commands travel.
pub struct Member {
    pub session: Session,
    pub origin: Origin,
    pub lease: Lease,
    /// Since when it has waited for a connection.
    pub waiting_since: Option<Instant>,
    /// The lane that carries its batch at the moment.
    pub lane: Option<usize>,
    /// The lane that WAIT has to ask about its writes.
    pub write_lane: Option<usize>,
    /// The server that its lease reaches, or last reached.
    pub server: ServerId,
    /// From then on its next batch takes its lease, so that the server does not find that idle.
    pub lease_due_at: Instant,
    pub has_shared_since_lease: bool,
    /// Goes up with each batch that gets small replies, and far down after a large one.
    pub credit: i8,
    pub reply_bytes: usize,
    /// Its requests that its lease has not written yet.
    pub unsent: usize,
    pub joined_at: Instant,
    /// The connection that is not read until this client has taken some of its replies.
    pub stops_reading: Option<usize>,
    pub waits_to_read: bool,
    pub is_ticking: bool,
    pub buffered: usize,
    pub end: End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Client,
    /// A client from another host, in protected mode, until the server has asked it for a password.
    Remote,
    /// A client to which nothing more can be written. Its commands are still seen through.
    Gone,
    /// A look-up for the client with the session's id.
    Lookup,
    Jobs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    NotYet,
    /// The session has ended, and the client last took some of its output at this time.
    Flushing(Instant),
    /// The client's socket is closed. Replies on a lane may still be due.
    Closed,
}

impl Member {
    pub fn has_client(&self) -> bool {
        !matches!(self.origin, Origin::Lookup | Origin::Jobs)
    }

    /// A batch that waits for the client to read its replies from a lane must not stop its requests.
    #[inline]
    pub fn wants_requests(&self) -> bool {
        let waits_for_client = self.lane.is_some() && !self.wants_replies();
        self.session.wants_requests()
            && (self.session.batch().bytes.len() < HIGH_WATER || waits_for_client)
    }

    /// For a slow reader the backlog stays in the server, as it would without a proxy.
    #[inline]
    pub fn wants_replies(&self) -> bool {
        self.session.output().len() < HIGH_WATER
    }
}

/// A member's hold on a connection of its own.
pub enum Lease {
    /// The member has had no connection yet.
    New,
    Held(Held),
    /// The member has lost its connection, and its state is replayed on the next.
    Reclaimed(Box<Reclaimed>),
}

pub struct Held {
    pub connection: usize,
    /// What the member had before. It goes back to that if this connection fails before its first use.
    pub before: Option<Box<Lease>>,
    /// When it last sent writes here.
    pub wrote_at: Option<Instant>,
}

pub struct Reclaimed {
    pub profile: Profile,
    /// [`Capacity::epoch`](super::Capacity) at the time.
    pub epoch: u32,
    /// The server closed the connection after it had been idle for this long.
    pub unexplained: Option<Duration>,
}

impl Lease {
    #[inline]
    pub fn connection(&self) -> Option<usize> {
        if let Self::Held(held) = self { Some(held.connection) } else { None }
    }
}
