//! A pipelined connection that knows its database.

use std::io;

use bytes::BytesMut;

use crate::{
    observe::printable,
    proxy::InternalConnection,
    resp::{Reply, encode_request},
};

/// Takes one pipeline at a time: `push` each command, `send`, and then `receive`.
pub struct AdminConnection {
    connection: InternalConnection,
    db: u32,
    requests: BytesMut,
    awaited: usize,
}

/// The replies to one pipeline.
#[derive(Default)]
pub struct PipelineReplies {
    bytes: BytesMut,
    ends: Vec<usize>,
}

impl AdminConnection {
    pub fn new(connection: InternalConnection) -> Self {
        Self { connection, db: 0, requests: BytesMut::new(), awaited: 0 }
    }

    pub fn db(&self) -> u32 {
        self.db
    }

    /// The inner error is the server's refusal. SELECT is never pipelined: if it failed, the
    /// commands behind it would run in another database.
    pub async fn select(&mut self, db: u32) -> io::Result<Result<(), String>> {
        if db != self.db {
            let replies = self.call(&[b"SELECT", db.to_string().as_bytes()]).await?;
            if replies.first().is_error() {
                return Ok(Err(error_text(replies.first())));
            }
            self.db = db;
        }
        Ok(Ok(()))
    }

    /// Sends one command and waits for its reply.
    pub async fn call(&mut self, words: &[&[u8]]) -> io::Result<PipelineReplies> {
        self.push(words);
        self.exchange().await
    }

    /// Sends the pipeline and waits for its replies.
    pub async fn exchange(&mut self) -> io::Result<PipelineReplies> {
        self.send().await?;
        self.receive().await
    }

    pub fn push(&mut self, words: &[&[u8]]) {
        encode_request(&mut self.requests, words);
        self.awaited += 1;
    }

    pub async fn send(&mut self) -> io::Result<()> {
        self.connection.send(&mut self.requests).await
    }

    pub async fn receive(&mut self) -> io::Result<PipelineReplies> {
        let (mut replies, awaited) =
            (PipelineReplies::default(), std::mem::take(&mut self.awaited));
        self.connection.receive(awaited, &mut replies.bytes, &mut replies.ends).await?;
        Ok(replies)
    }
}

impl PipelineReplies {
    pub fn iter(&self) -> impl Iterator<Item = Reply<'_>> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| Reply::new(&self.bytes[start..end]))
    }

    /// The reply is empty if the pipeline had no command.
    pub fn first(&self) -> Reply<'_> {
        self.iter().next().unwrap_or(Reply::new(b""))
    }
}

/// The text of an error reply. "Unknown command" quotes the arguments, which may hold a value.
pub fn error_text(error: Reply) -> String {
    let text = String::from_utf8_lossy(error.bytes());
    let text = text.split(", with args").next().unwrap_or_default();
    printable(text.trim_start_matches('-').trim_end()).to_string()
}
