//! A connection for internal commands, and for `scan` and `restore`.

use std::{io, time::Duration};

use bytes::BytesMut;
use redis_protocol::resp2::{decode::decode, types::OwnedFrame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    dialer::{Dialer, within},
    stream::Stream,
};
use crate::{
    config::Upstream,
    guard::{Client, Credentials},
    resp::{Reply, ReplyScanner, encode_request},
};

const MAX_REPLY: usize = 64 << 20;

/// Sends one command or one pipeline at a time, in RESP2.
pub struct InternalConnection {
    stream: Stream,
    timeout: Duration,
}

/// An error reply. Only its code is kept, since its text may repeat a password.
#[derive(Debug, thiserror::Error)]
#[error("{command} was answered with {code}")]
pub struct Refused {
    command: String,
    pub code: String,
}

impl InternalConnection {
    pub async fn open(
        dialer: &Dialer,
        upstream: &Upstream,
        login: Option<&Credentials>,
    ) -> io::Result<Self> {
        let stream = dialer.dial(upstream).await?.0;
        let mut connection = Self { stream, timeout: dialer.timeout };
        if let Some(login) = login {
            connection.require(&login.auth_command()).await?;
        }
        Ok(connection)
    }

    /// Uses the client's own login and database, so it has no rights that the client lacks.
    pub async fn open_as(
        dialer: &Dialer,
        upstream: &Upstream,
        client: &Client,
    ) -> io::Result<Self> {
        let (Some(_), Some(db)) = (&client.user, client.db) else {
            return Err(io::Error::other("the client's user or database is unknown"));
        };
        let mut connection = Self::open(dialer, upstream, client.credentials.as_deref()).await?;
        if db != 0 {
            connection.require(&[b"SELECT", db.to_string().as_bytes()]).await?;
        }
        Ok(connection)
    }

    /// Sets how long a write, or the replies to it, may take.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Returns the decoded reply, which may be an error.
    pub async fn ask(&mut self, words: &[&[u8]]) -> io::Result<OwnedFrame> {
        let frame = decode(&self.exchange(words).await?).ok().flatten();
        frame.map(|(frame, _)| frame).ok_or_else(not_resp)
    }

    /// Returns the reply's bytes. An error reply is a failure.
    pub async fn require(&mut self, words: &[&[u8]]) -> io::Result<BytesMut> {
        let reply = self.exchange(words).await?;
        match Reply::new(&reply).error_code() {
            Some(code) => Err(io::Error::other(Refused {
                command: words[0].escape_ascii().to_string(),
                code: code.escape_ascii().to_string(),
            })),
            None => Ok(reply),
        }
    }

    /// Waits without a timeout until the server sends a message.
    pub async fn await_push(&mut self) -> io::Result<()> {
        match self.stream.read(&mut [0; 1024]).await? {
            0 => Err(closed()),
            _ => Ok(()),
        }
    }

    async fn exchange(&mut self, words: &[&[u8]]) -> io::Result<BytesMut> {
        let mut bytes = BytesMut::new();
        encode_request(&mut bytes, words);
        self.send(&mut bytes).await?;
        self.receive(1, &mut bytes, &mut Vec::new()).await?;
        Ok(bytes)
    }

    /// Sends encoded commands, and leaves `requests` empty.
    pub async fn send(&mut self, requests: &mut BytesMut) -> io::Result<()> {
        within(self.timeout, async {
            self.stream.write_all_buf(requests).await?;
            self.stream.flush().await
        })
        .await
    }

    /// Fills `bytes` with the `awaited` replies to all that was sent, and `ends` with their ends.
    pub async fn receive(
        &mut self,
        awaited: usize,
        bytes: &mut BytesMut,
        ends: &mut Vec<usize>,
    ) -> io::Result<()> {
        bytes.clear();
        ends.clear();
        let (mut scanner, mut scanned) = (ReplyScanner::default(), 0);
        within(self.timeout, async {
            while ends.len() < awaited {
                if bytes.len() > MAX_REPLY {
                    return Err(io::Error::other("the server's answer is too large"));
                } else if scanned == bytes.len() {
                    bytes.reserve(16 * 1024);
                    if self.stream.read_buf(bytes).await? == 0 {
                        return Err(closed());
                    }
                }
                let length = scanner.scan(&bytes[scanned..]).map_err(|_| not_resp())?;
                scanned = length.map_or(bytes.len(), |length| scanned + length);
                ends.extend(length.map(|_| scanned));
            }
            Ok(())
        })
        .await
    }
}

impl Refused {
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

/// The value of a field, in an answer that lists names and values in turn.
pub fn field<'a>(answer: &'a OwnedFrame, name: &str) -> Option<&'a OwnedFrame> {
    let OwnedFrame::Array(items) = answer else { return None };
    let is_named = |pair: &&[OwnedFrame]| matches!(&pair[0], OwnedFrame::BulkString(found) if found == name.as_bytes());
    items.chunks_exact(2).find(is_named).map(|pair| &pair[1])
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection")
}

fn not_resp() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server's answer is not RESP")
}
