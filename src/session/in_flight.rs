//! The commands that await a reply, in order.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use bytes::{Buf, BytesMut};

use super::{buffer, expiry::Tracking};
use crate::{
    command::{Command, Role, Spec, UNKNOWN},
    guard::{Script, UsedException, Verdict},
    resp::{encode_bulk, encode_header},
};

/// A longer request is remembered with its values cut to [`KEPT_OF_VALUE`] bytes.
pub const KEPT_WHOLE: usize = 2048;
const KEPT_OF_VALUE: usize = 64;

/// Keeps each command as bytes, to be read again only if its reply turns out to be of interest.
#[derive(Debug, Default)]
pub struct InFlight {
    pending: VecDeque<Pending>,
    journal: BytesMut,
}

#[derive(Debug)]
pub struct Pending {
    pub spec: &'static Spec,
    pub sent_at: Instant,
    /// The request's length as the client sent it.
    pub size: u32,
    journal_length: u32,
    pub handling: Handling,
    pub may_block: bool,
    pub reported_waiting: bool,
    pub notes: Option<Box<Notes>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handling {
    /// The reply passes on, and changes nothing.
    Relay,
    /// The reply passes on, and may change the connection's state or what TTLs are owed.
    Study,
    /// A marker went in the command's place.
    Refused,
    /// This many confirmations are still due; 0 means one for each subscription.
    Confirmations(u32),
    /// The replies are SCAN pages.
    Walk,
    /// The proxy's own command, whose reply the client never sees.
    Errand(Errand),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    /// Does the server let this stranger in without a password?
    ProtectedMode,
    /// Do the tighter limits before login apply?
    LoginLimits,
    /// Will CLIENT REPLY be obeyed? Its own success has no reply.
    ReplyMode,
    ServerId,
    Asking,
    Expiry,
}

/// What only a few commands carry.
#[derive(Debug, Default)]
pub struct Notes {
    pub verdict: Option<Verdict>,
    pub exception: Option<UsedException>,
    pub script: Option<Arc<Script>>,
    pub watch_reply: bool,
    pub tracking: Option<Tracking>,
}

impl Pending {
    #[inline]
    pub fn new(command: &Command, handling: Handling, now: Instant) -> Self {
        Self {
            spec: command.spec,
            size: command.bytes().len() as u32,
            ..Self::unnamed(handling, now)
        }
    }

    #[inline]
    fn unnamed(handling: Handling, sent_at: Instant) -> Self {
        let (may_block, reported_waiting) = (false, false);
        Self {
            spec: UNKNOWN,
            sent_at,
            size: 0,
            journal_length: 0,
            handling,
            may_block,
            reported_waiting,
            notes: None,
        }
    }

    pub fn tracking(&self) -> Option<Tracking> {
        self.notes.as_ref()?.tracking
    }
}

impl InFlight {
    #[inline]
    pub fn push(&mut self, command: &Command, pending: Pending) {
        let start = self.journal.len();
        if command.bytes().len() <= KEPT_WHOLE {
            self.journal.extend_from_slice(command.bytes());
        } else {
            self.journal_abridged(command);
        }
        self.pending
            .push_back(Pending { journal_length: (self.journal.len() - start) as u32, ..pending });
    }

    /// For a command that is kept whole, and whose bytes follow by [`push_bytes`](Self::push_bytes).
    #[inline]
    pub fn push_ahead_of_bytes(&mut self, pending: Pending) {
        self.pending.push_back(Pending { journal_length: pending.size, ..pending });
    }

    #[inline]
    pub fn push_bytes(&mut self, requests: &[u8]) {
        self.journal.extend_from_slice(requests);
    }

    pub fn push_errand(&mut self, errand: Errand, now: Instant) {
        self.pending.push_back(Pending::unnamed(Handling::Errand(errand), now));
    }

    #[inline]
    pub fn front(&self) -> Option<&Pending> {
        self.pending.front()
    }

    pub fn front_mut(&mut self) -> Option<&mut Pending> {
        self.pending.front_mut()
    }

    /// The head, and its request.
    #[inline]
    pub fn peek(&self) -> Option<(&Pending, &[u8])> {
        self.front().map(|head| (head, &self.journal[..head.journal_length as usize]))
    }

    #[inline]
    pub fn discard(&mut self, count: usize) {
        let heads = std::iter::from_fn(|| self.pending.pop_front()).take(count);
        let length = heads.map(|head| head.journal_length as usize).sum();
        buffer::consume(&mut self.journal, length);
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.pending.iter()
    }

    pub fn pop(&mut self) -> Option<(Pending, BytesMut)> {
        let head = self.pending.pop_front()?;
        let request = self.journal.split_to(head.journal_length as usize);
        Some((head, request))
    }

    pub fn move_front_to(&mut self, other: &mut Self) {
        if let Some(head) = self.pending.pop_front() {
            other.journal.extend_from_slice(&self.journal[..head.journal_length as usize]);
            self.journal.advance(head.journal_length as usize);
            other.pending.push_back(head);
        }
    }

    pub fn restart_clocks(&mut self, at: Instant) {
        self.pending.iter_mut().for_each(|pending| pending.sent_at = at);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.journal.len() + self.pending.len() * size_of::<Pending>()
    }

    pub fn trim(&mut self) {
        buffer::shrink(&mut self.journal);
        if self.pending.len() <= 1 {
            self.pending.shrink_to_fit();
        }
    }

    fn journal_abridged(&mut self, command: &Command) {
        let is_login = matches!(command.spec.role, Role::Auth | Role::Hello);
        let mut keys = command.key_positions().peekable();
        encode_header(&mut self.journal, b'*', command.arg_count());
        for (position, arg) in command.args().enumerate() {
            let whole = keys.next_if_eq(&position).is_some() || is_login;
            encode_bulk(
                &mut self.journal,
                if whole { arg } else { &arg[..arg.len().min(KEPT_OF_VALUE)] },
            );
        }
    }
}
