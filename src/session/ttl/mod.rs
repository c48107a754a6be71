//! Gives keys under a policy their TTL, without changing what the app sees.
//!
//! The reply to a write shows which keys may now lack a TTL. Replies are held back until one batch
//! of internal commands has attached it. A counter's TTL is delayed instead, so that the app can
//! set its own first, and so is that of a write without a reply. Where it is not known
//! whose expiry a key has, the key is kept.

mod commands;
mod memory;
mod note;
mod pending;
mod requests;
mod writes;

pub use memory::TtlMemory;
pub use note::TtlNote;
pub use pending::PendingTtl;
pub use requests::may_concern;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{Context, Session};
use crate::guard::{Client, Replies};

/// A batch of tracked commands ends at this size.
const MAX_BATCH: usize = 4096;

/// A command without a reply is taken to have run this long after it was sent.
const UNANSWERED_RUNS_WITHIN: Duration = Duration::from_millis(500);

/// Exists while commands that concern a TTL are under way. Keys are known by their fingerprints.
#[derive(Default)]
pub struct Ttls {
    /// Commands tracked since the session was last idle outside a transaction.
    tracked: usize,
    /// One of them may give a key a policy's TTL, which only its reply will show.
    may_attach_unseen: bool,
    /// One of them may carry a policy's TTL to any key, so every write is tracked.
    tracks_all: bool,
    /// The keys whose expiry the open transaction may change. For one that it only renames, the
    /// key that has that expiry now.
    changed: HashMap<u64, Option<Box<[u8]>>>,
    /// What is to be sent once nothing is in flight.
    due: HashMap<u64, PendingTtl>,
    /// What has been sent, in order.
    sent: VecDeque<PendingTtl>,
    /// A copy of the client, for findings that come later.
    client: Option<Arc<Client>>,
}

impl Session {
    /// Whether internal commands wait to be sent on this session's connection, or to be answered.
    #[inline]
    pub(super) fn has_ttls_due(&self) -> bool {
        self.held_from.is_some() || self.has_unsent_ttls()
    }

    #[inline]
    pub(super) fn has_unsent_ttls(&self) -> bool {
        self.ttls.as_ref().is_some_and(|ttls| !ttls.due.is_empty())
            && self.client().replies != Replies::Uncounted
    }

    /// Call when nothing is in flight. Sends what is due, or else releases the replies.
    #[inline]
    pub(super) fn settle_ttls(&mut self, cx: &mut Context) {
        let Some(ttls) = self.ttls.as_mut().filter(|_| self.life.has_not_ended()) else { return };
        if self.state.client.replies == Replies::Uncounted {
            // What is due stays for a while, since the client's next commands may change it.
            if ttls.tracked >= MAX_BATCH {
                self.hand_over_ttls(cx);
            }
            return self.held_from = None;
        }
        if !ttls.due.is_empty() {
            let due = std::mem::take(&mut ttls.due).into_values();
            self.with_replies_on(cx, |session, cx| due.for_each(|ttl| session.send_ttl(ttl, cx)));
        }
        if self.in_flight.is_empty() {
            self.held_from = None;
            // A command that has been tracked may still wait for its copy.
            self.ttls.take_if(|_| !self.transaction.is_open() && self.deletes.is_none());
        }
    }

    /// Leaves what is due to another session, since this one would get no reply.
    pub(super) fn hand_over_ttls(&mut self, cx: &mut Context) {
        for ttl in self.ttls.take().into_iter().flat_map(|ttls| ttls.due.into_values()) {
            match PendingTtl::may_delay(cx) {
                true => ttl.delay(cx.now + UNANSWERED_RUNS_WITHIN, cx),
                false => ttl.report_failure("too many keys wait for theirs", cx),
            }
        }
    }

    /// The replies to what has been sent will not be recognised, so another session sends it again.
    pub(super) fn abandon_sent_ttls(&mut self, cx: &mut Context) {
        let sent = self.ttls.iter_mut().flat_map(|ttls| ttls.sent.drain(..));
        sent.for_each(|ttl| ttl.delay(cx.now, cx));
    }

    /// Leaves what this session cannot finish to another, or with no `retries`, reports it.
    pub(super) fn abandon_ttls(&mut self, retries: bool, cx: &mut Context) {
        let Some(ttls) = self.ttls.take() else { return };
        for ttl in ttls.due.into_values().chain(ttls.sent) {
            match retries {
                true => ttl.delay(cx.now, cx),
                false => ttl.report_failure("the server could not be reached", cx),
            }
        }
    }
}
