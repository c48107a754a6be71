//! Internal commands whose replies the session needs before it can take a request.
//!
//! A look-up runs in turn on the client's own connection, which stays logged in when a password
//! changes. If the client has turned replies off, they are turned on around it. Inside a transaction,
//! or once replies are uncounted, it runs in a second session with the client's login. If that fails
//! too, a transaction is discarded, and queued again afterwards.

mod running;

use std::{collections::VecDeque, ops::Range, rc::Rc, sync::Arc, time::Instant};

use bytes::BytesMut;

use super::notes::Notes;
use crate::{
    guard::Script,
    resp::{Reply, encode_request},
};

/// What has been found out for the request at the start of the input.
#[derive(Default)]
pub struct Preparation {
    running: Option<Lookup>,
    done: Vec<Rc<Lookup>>,
    /// Set once an analysis has ended, with the script if it was of one.
    pub(super) analysed: Option<Option<Arc<Script>>>,
    pub(super) saved: Option<Result<(), String>>,
    pub(super) waiting_since: Option<Instant>,
    pub(super) notes: Option<Box<Notes>>,
}

/// A request asks about each topic at most once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic {
    Login,
    ReplyMode,
    Command,
    Code,
    DbSize,
    KeysRight,
    Ttls,
    Durability,
    Sizes,
    Dumps,
    Framing,
}

pub struct Lookup {
    topic: Topic,
    /// Each step is sent once the one before is answered.
    steps: VecDeque<(After, BytesMut)>,
    due: usize,
    db: Option<u32>,
    replies: Vec<u8>,
    /// Where each reply stands in `replies`.
    spans: Vec<Range<usize>>,
    follows_asking: bool,
    /// It runs between a DISCARD and a MULTI of its own.
    requeues: bool,
    pub asked_at: Instant,
    pub answered_at: Instant,
}

/// The reply that must end the step before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum After {
    Success,
    Error,
}

impl Topic {
    /// Whether the answer is the same in every database.
    fn is_about_server(self) -> bool {
        matches!(self, Self::Command | Self::Code | Self::KeysRight)
    }
}

impl Lookup {
    pub fn ask(mut self, words: &[&[u8]]) -> Self {
        self.steps.back_mut().into_iter().for_each(|(_, step)| encode_request(step, words));
        self
    }

    pub fn in_db(self, db: Option<u32>) -> Self {
        Self { db, ..self }
    }

    pub fn then(mut self, after: After) -> Self {
        self.steps.push_back((after, BytesMut::new()));
        self
    }

    /// The reply to a command, by its position. `None` if it could not be asked.
    pub fn reply(&self, position: usize) -> Option<Reply<'_>> {
        let span = self.spans.get(position + usize::from(self.requeues))?;
        Some(Reply::new(&self.replies[span.clone()]))
    }
}

impl Preparation {
    pub fn bytes(&self) -> usize {
        let lookups = self.done.iter().map(Rc::as_ref).chain(&self.running);
        lookups.map(|lookup| lookup.replies.len()).sum()
    }

    /// Returns whether a look-up on this topic was under way.
    pub(super) fn cancel(&mut self, topic: Topic) -> bool {
        self.running.take_if(|lookup| lookup.topic == topic).is_some()
    }

    pub(super) fn forget(&mut self, topic: Topic) {
        self.done.retain(|lookup| lookup.topic != topic);
    }
}
