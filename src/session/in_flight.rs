//! The commands that await a reply, in order.

use std::{collections::VecDeque, time::Instant};

use bytes::BytesMut;

use super::{Context, buffer, decision::Decision};
use crate::{
    command::{Command, Role, Spec},
    procedure::ttl::TtlNote,
    resp::{encode_bulk, encode_header},
};

/// A longer request is remembered with its values cut to [`KEPT_OF_VALUE`] bytes.
pub const KEPT_WHOLE: usize = 2048;
const KEPT_OF_VALUE: usize = 64;

/// Keeps each command as bytes, to be read again only if its reply turns out to be of interest.
#[derive(Default)]
pub struct InFlight {
    pending: VecDeque<Pending>,
    journal: BytesMut,
}

pub struct Pending {
    pub spec: &'static Spec,
    pub sent_at: Instant,
    /// The request's length as the client sent it.
    pub size: u32,
    journal_length: u32,
    pub handling: Handling,
    pub may_block: bool,
    pub reported_waiting: bool,
    pub decision: Option<Box<Decision>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handling {
    /// The reply passes on, and changes nothing.
    Relay,
    /// The reply passes on, and shows which keys need a TTL.
    Track,
    /// The reply may change the client's state, or be changed itself.
    Inspect,
    /// A marker went in the command's place.
    Refused,
    /// This many confirmations are still due; 0 means one for each subscription.
    Confirmations(u32),
    /// The proxy sent the command, like the next three, and the client never sees its reply.
    Ignored,
    /// The reply is for the procedure that the client's next request waits for.
    Preparing,
    Scheduled,
    /// The command is queued in the client's transaction, to copy a key for undo.
    Copy,
}

impl Pending {
    #[inline]
    pub fn new(
        command: &Command,
        handling: Handling,
        decision: Option<Box<Decision>>,
        now: Instant,
    ) -> Self {
        let size = command.bytes().len() as u32;
        Self { size, decision, ..Self::internal(command.spec, handling, now) }
    }

    #[inline]
    pub fn internal(spec: &'static Spec, handling: Handling, sent_at: Instant) -> Self {
        Self {
            spec,
            sent_at,
            size: 0,
            journal_length: 0,
            handling,
            may_block: false,
            reported_waiting: false,
            decision: None,
        }
    }

    #[inline]
    pub fn is_internal(&self) -> bool {
        matches!(
            self.handling,
            Handling::Ignored | Handling::Preparing | Handling::Scheduled | Handling::Copy
        )
    }

    pub fn ttl(&self) -> Option<&TtlNote> {
        self.decision.as_ref()?.ttl.as_ref()
    }

    /// Call for a command that will not run; see [`TtlNote::give_back`].
    pub fn give_back_ttl_claim(&self, cx: &Context) {
        if let Some(note) = self.ttl() {
            note.give_back(&cx.shared.ttls, cx.now);
        }
    }

    /// Whether the journal holds exactly what was sent for this command.
    pub fn is_verbatim(&self) -> bool {
        self.size == self.journal_length
            && self.spec.role != Role::ReplyMode
            && !self.is_internal()
            && self.decision.as_ref().is_none_or(|decision| decision.keeps_request())
    }

    /// Parses this command's `request` from the journal, for `work`.
    #[inline]
    pub fn reread<R>(
        &self,
        request: &[u8],
        cx: &mut Context,
        work: impl FnOnce(&Command, &mut Context) -> R,
    ) -> Option<R> {
        let mut reader = cx.worker.journal_reader.take().unwrap_or_default();
        let request = reader.reread(request).map(|request| request.sent_as(self.size));
        let result = request.map(|request| work(&Command { spec: self.spec, request }, cx));
        cx.worker.journal_reader = Some(reader);
        result
    }
}

impl InFlight {
    #[inline]
    pub fn push(&mut self, command: &Command, pending: Pending) {
        let start = self.journal.len();
        if command.bytes().len() <= KEPT_WHOLE {
            buffer::append(&mut self.journal, command.bytes());
        } else {
            self.journal_abridged(command);
        }
        let journal_length = (self.journal.len() - start) as u32;
        self.pending.push_back(Pending { journal_length, ..pending });
    }

    /// For a command whose bytes, if any, follow by [`push_bytes`](Self::push_bytes).
    #[inline(always)]
    pub fn push_ahead_of_bytes(&mut self, pending: Pending) {
        self.pending.push_back(Pending { journal_length: pending.size, ..pending });
    }

    #[inline]
    pub fn push_bytes(&mut self, requests: &[u8]) {
        buffer::append(&mut self.journal, requests);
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
        if count == self.len() {
            return *self = Self::default();
        }
        let heads = std::iter::from_fn(|| self.pending.pop_front()).take(count);
        let length = heads.map(|head| head.journal_length as usize).sum();
        buffer::consume(&mut self.journal, length);
    }

    #[inline]
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Pending> {
        self.pending.iter()
    }

    /// Each command with its request, in order.
    #[inline]
    pub fn commands(&self) -> impl Iterator<Item = (&Pending, &[u8])> {
        let mut rest = &self.journal[..];
        self.iter().map_while(move |pending| {
            Some((pending, rest.split_off(..pending.journal_length as usize)?))
        })
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(Pending, BytesMut)> {
        let head = self.pending.pop_front()?;
        let request = match self.pending.is_empty() {
            true => std::mem::take(self).journal,
            false => self.journal.split_to(head.journal_length as usize),
        };
        Some((head, request))
    }

    pub fn move_front_to(&mut self, other: &mut Self) {
        if let Some((head, request)) = self.pop() {
            other.push_bytes(&request);
            other.pending.push_back(head);
        }
    }

    /// Has the replies to such commands inspected, among the last `count`.
    #[cold]
    pub fn inspect_last(&mut self, count: usize, is_wanted: impl Fn(&Spec) -> bool) {
        for pending in self.pending.iter_mut().rev().take(count) {
            let is_relayed = matches!(pending.handling, Handling::Relay | Handling::Track);
            if is_relayed && is_wanted(pending.spec) {
                pending.handling = Handling::Inspect;
            }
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

    #[inline]
    pub fn bytes(&self) -> usize {
        self.journal.len() + self.pending.len() * size_of::<Pending>()
    }

    /// The queue is allocated anew for each pipeline, and growing it costs more than some spare room.
    #[inline]
    pub fn expect_requests(&mut self, about: usize) {
        if self.pending.capacity() == 0 {
            self.pending.reserve_exact((about + about / 4).min(256));
        }
    }

    fn journal_abridged(&mut self, command: &Command) {
        let is_login = matches!(command.spec.role, Role::Auth | Role::Hello);
        let mut keys = command.key_positions().peekable();
        self.journal.reserve(256);
        encode_header(&mut self.journal, b'*', command.arg_count());
        for (position, arg) in command.args().enumerate() {
            let whole = keys.next_if_eq(&position).is_some() || is_login;
            let kept = if whole { arg } else { &arg[..arg.len().min(KEPT_OF_VALUE)] };
            encode_bulk(&mut self.journal, kept);
        }
    }
}
