//! A connection that carries the small batches of many clients, and hands each its own replies.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};

use super::{Context, ServerId, Session};
use crate::resp::ReplyScanner;

/// Past this many unsent bytes the server is not keeping up, and batches take their own connections.
const MAX_UNSENT: usize = 1 << 20;

/// `R` identifies a rider: a client with a batch on the lane.
#[derive(Debug)]
pub struct Lane<R> {
    server: ServerId,
    unsent: BytesMut,
    /// Each with the number of replies that are still due to it.
    riders: VecDeque<(R, usize)>,
    scanner: ReplyScanner,
    is_mid_reply: bool,
}

/// The server sent something that nobody waits for.
#[derive(Debug, PartialEq, Eq)]
pub struct LaneBroken;

impl<R> Lane<R> {
    pub fn new(server: ServerId) -> Self {
        let (unsent, riders, scanner) = Default::default();
        Self { server, unsent, riders, scanner, is_mid_reply: false }
    }

    /// Takes the batch of a session that [wants](Session::wants_lane) this lane, and says whether it did.
    #[inline]
    pub fn board(&mut self, rider: R, session: &mut Session, cx: &mut Context) -> bool {
        let replies = (self.unsent.len() < MAX_UNSENT)
            .then(|| session.move_batch(self.server, &mut self.unsent, cx));
        replies.flatten().map(|replies| self.riders.push_back((rider, replies))).is_some()
    }

    pub fn unsent(&self) -> &[u8] {
        &self.unsent
    }

    pub fn advance(&mut self, sent: usize) {
        if sent == self.unsent.len() { self.unsent.clear() } else { self.unsent.advance(sent) }
    }

    /// Whose replies come next.
    pub fn next_rider(&self) -> Option<&R> {
        self.riders.front().map(|(rider, _)| rider)
    }

    /// Gives the [next rider](Self::next_rider)'s session its part of `bytes`, and returns the rest.
    /// The lane does the counting, so the replies of a client that has gone reach nobody.
    #[inline]
    pub fn deliver<'a>(
        &mut self,
        mut bytes: &'a [u8],
        mut session: Option<&mut Session>,
        cx: &mut Context,
    ) -> Result<&'a [u8], LaneBroken> {
        let (_, due) = self.riders.front_mut().ok_or(LaneBroken)?;
        while *due > 0 {
            match bytes.first() {
                None => return Ok(bytes),
                Some(b'>') if !self.is_mid_reply => return Err(LaneBroken),
                Some(_) => {}
            }
            if let Some((count @ 1.., length)) =
                session.as_mut().map(|session| session.relay_run(bytes, *due, cx))
            {
                (bytes, *due) = (&bytes[length..], *due - count);
                continue;
            }
            let end = self.scanner.scan(bytes).map_err(|_| LaneBroken)?;
            let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
            if let Some(session) = &mut session {
                session.handle_piece(piece, end.map(|_| self.scanner.elements()), cx);
            }
            (bytes, self.is_mid_reply) = (rest, end.is_none());
            *due -= usize::from(end.is_some());
        }
        self.riders.pop_front();
        if let Some(session) = session {
            session.leave_lane(cx);
        }
        Ok(bytes)
    }

    pub fn into_riders(self) -> impl Iterator<Item = R> {
        self.riders.into_iter().map(|(rider, _)| rider)
    }
}
