//! The commands that a procedure sends in one step, and their replies.

use std::time::Instant;

use bytes::BytesMut;

use crate::{
    command::{self, Spec},
    resp::{Reply, ReplyScanner, encode_request},
};

/// Commands that are sent together. They must leave their connection as they found it, since the
/// next step may take another.
#[derive(Debug, Default, Clone)]
pub struct Ask {
    requests: BytesMut,
    /// Each command's row, and the length of its request.
    commands: Vec<(&'static Spec, usize)>,
    pub route: Route,
    pub db: Database,
    /// Each command goes behind an ASKING, as the client's own did.
    pub follows_asking: bool,
}

/// Which connections may carry an [`Ask`].
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The client's own, which stays logged in when a password changes. Inside a transaction a second
    /// one with its login, and if that fails, its own between a DISCARD and a new MULTI.
    #[default]
    Any,
    /// The same without the last, which could make the transaction fail.
    Harmless,
    /// Like [`Any`](Self::Any), but never a connection that watches a key.
    Unwatched,
    /// The client's own, whatever its state.
    Own,
    /// The one that carried the client's earlier writes.
    EarlierWrites,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Database {
    /// That of the client's next command.
    #[default]
    Selected,
    Any,
    Number(u32),
}

/// The replies to an [`Ask`]: all of them, or none and a cause.
#[derive(Debug, Clone)]
pub struct Answers {
    replies: Vec<u8>,
    pub failure: Option<&'static str>,
    pub asked_at: Instant,
}

impl Ask {
    pub fn new(words: &[&[u8]]) -> Self {
        Self::default().and(words)
    }

    pub fn and(mut self, words: &[&[u8]]) -> Self {
        let start = self.requests.len();
        encode_request(&mut self.requests, words);
        self.commands.push((command::find_words(words), self.requests.len() - start));
        self
    }

    /// Adds a request that a client sent, and that has been judged.
    pub fn and_again(mut self, spec: &'static Spec, request: &[u8]) -> Self {
        self.requests.extend_from_slice(request);
        self.commands.push((spec, request.len()));
        self
    }

    pub fn by(self, route: Route) -> Self {
        Self { route, ..self }
    }

    pub fn in_db(self, db: Database) -> Self {
        Self { db, ..self }
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    pub fn commands(&self) -> impl Iterator<Item = (&'static Spec, &[u8])> {
        let mut rest = &self.requests[..];
        self.commands
            .iter()
            .map_while(move |&(spec, length)| Some((spec, rest.split_off(..length)?)))
    }
}

impl Answers {
    pub fn new(asked_at: Instant) -> Self {
        Self { replies: Vec::new(), failure: None, asked_at }
    }

    pub fn failed(cause: &'static str, now: Instant) -> Self {
        Self { failure: Some(cause), ..Self::new(now) }
    }

    pub fn push(&mut self, reply: &Reply) {
        self.replies.extend_from_slice(reply.bytes());
    }

    pub fn iter(&self) -> impl Iterator<Item = Reply<'_>> {
        let (mut rest, mut scanner) = (&self.replies[..], ReplyScanner::default());
        std::iter::from_fn(move || {
            let length = scanner.scan(rest).ok()??;
            rest.split_off(..length).map(Reply::new)
        })
    }

    pub fn first(&self) -> Option<Reply<'_>> {
        self.iter().next()
    }

    pub fn bytes(&self) -> usize {
        self.replies.len()
    }
}
