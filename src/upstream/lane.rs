//! A lane: a connection that carries the small batches of many clients with the same profile.
//!
//! The server spends far more on a socket read and write than on a command, so a lane pays as soon as
//! several clients are busy. A client gets the replies to its batch only when all of them have come.

use std::{
    borrow::Cow,
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{ClientId, ConnectionId, lanes::LaneKey};
use crate::{
    resp::{Garbled, ReplyScanner, flat_frame},
    session::Request,
};

/// A lane that has been silent for this long takes no batch.
pub const STALLED_AFTER: Duration = Duration::from_millis(50);

/// After this long its reads are sent again elsewhere. A slow one may be what keeps the server busy,
/// and would do so a second time, so that gets far longer.
const READS_GIVEN_UP_AFTER: Duration = Duration::from_millis(300);
const SLOW_READS_GIVEN_UP_AFTER: Duration = Duration::from_secs(10);

/// So that the small replies to writes stay far below any limit that a server has on output.
const MAX_COMMANDS: usize = 8192;

/// Reads whose replies come to more are sent again on their client's own connection, which streams.
const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct Lane {
    pub connection: ConnectionId,
    pub key: LaneKey,
    /// It takes no more batches, and closes once nobody needs it.
    pub is_retired: bool,
    batches: VecDeque<LaneBatch>,
    commands: usize,
    /// When it last brought a reply, or was given a batch while it had none.
    heard_at: Instant,
    scanner: ReplyScanner,
    is_mid_reply: bool,
    /// The replies so far to the first batch.
    partial: Vec<u8>,
}

pub struct LaneBatch {
    /// `None` once its session has ended.
    pub client: Option<ClientId>,
    pub content: Content,
    due: usize,
}

pub enum Content {
    Reads {
        request: Request,
        may_be_slow: bool,
    },
    Writes,
    /// A question about the client's earlier writes.
    Wait,
}

/// The replies to a whole batch.
pub struct Answered<'a> {
    pub client: Option<ClientId>,
    pub replies: Cow<'a, [u8]>,
}

impl Lane {
    pub fn new(connection: ConnectionId, key: LaneKey, now: Instant) -> Self {
        Self {
            connection,
            key,
            is_retired: false,
            batches: VecDeque::new(),
            commands: 0,
            heard_at: now,
            scanner: ReplyScanner::default(),
            is_mid_reply: false,
            partial: Vec::new(),
        }
    }

    #[inline]
    pub fn takes_batches(&self, now: Instant) -> bool {
        self.commands < MAX_COMMANDS && !self.is_stalled(now)
    }

    #[inline]
    pub fn is_stalled(&self, now: Instant) -> bool {
        self.stalls_at().is_some_and(|at| now >= at)
    }

    #[inline]
    pub fn stalls_at(&self) -> Option<Instant> {
        (!self.batches.is_empty()).then(|| self.heard_at + STALLED_AFTER)
    }

    pub fn gives_up_reads(&self, now: Instant) -> bool {
        let is_slow =
            |batch: &LaneBatch| matches!(batch.content, Content::Reads { may_be_slow: true, .. });
        let silence = now.saturating_duration_since(self.heard_at);
        !(self.key.writes || self.batches.is_empty())
            && silence > READS_GIVEN_UP_AFTER
            && (silence > SLOW_READS_GIVEN_UP_AFTER || !self.batches.iter().any(is_slow))
    }

    #[inline]
    pub fn push(&mut self, client: ClientId, replies: usize, content: Content, now: Instant) {
        if self.batches.is_empty() {
            self.heard_at = now;
        }
        self.commands += replies;
        self.batches.push_back(LaneBatch { client: Some(client), content, due: replies });
    }

    /// Moves replies from `bytes`, until the first batch has all of its own. With an error, nothing
    /// more that the lane brings can be used.
    #[inline]
    pub fn read<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        now: Instant,
    ) -> Result<Option<Answered<'a>>, Garbled> {
        let batch = self.batches.front_mut().ok_or(Garbled)?;
        let (mut length, due) = (0, batch.due);
        while batch.due > 0 && length < bytes.len() {
            let rest = &bytes[length..];
            let end = match flat_frame(rest).filter(|_| !self.is_mid_reply) {
                None if !self.is_mid_reply && rest[0] == b'>' => return Err(Garbled),
                None => self.scanner.scan(rest)?,
                end => end,
            };
            (self.is_mid_reply, length) = (end.is_none(), length + end.unwrap_or(rest.len()));
            batch.due -= usize::from(end.is_some());
        }
        (self.commands, self.heard_at) = (self.commands - (due - batch.due), now);
        let (replies, rest) = bytes.split_at(length);
        *bytes = rest;
        if batch.due > 0 || !self.partial.is_empty() {
            self.partial.extend_from_slice(replies);
        }
        if batch.due > 0 {
            return if self.partial.len() > MAX_REPLY_BYTES { Err(Garbled) } else { Ok(None) };
        }
        let replies = match self.partial.is_empty() {
            true => Cow::Borrowed(replies),
            false => Cow::Owned(std::mem::take(&mut self.partial)),
        };
        Ok(self.batches.pop_front().map(|batch| Answered { client: batch.client, replies }))
    }

    /// The client of the batch whose replies have begun to come.
    pub fn client_mid_batch(&self) -> Option<ClientId> {
        self.batches.front().filter(|_| !self.partial.is_empty())?.client
    }

    pub fn forget(&mut self, client: ClientId) {
        self.batches.iter_mut().for_each(|batch| _ = batch.client.take_if(|it| *it == client));
    }

    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.batches.iter().filter_map(|batch| batch.client)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn into_batches(self) -> VecDeque<LaneBatch> {
        self.batches
    }
}
