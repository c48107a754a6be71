//! A connection for the proxy's own questions.

use std::{io, time::Duration};

use bytes::BytesMut;
use redis_protocol::resp2::{decode::decode, types::OwnedFrame};
use secrecy::ExposeSecret;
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

/// Asks one thing at a time, in RESP2.
pub struct InternalConnection {
    stream: Stream,
    timeout: Duration,
}

/// The server is there, and said no. The rest of its text may repeat the command, password and all.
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
        let mut side = Self { stream: dialer.dial(upstream).await?.0, timeout: dialer.timeout };
        if let Some(Credentials { user, password }) = login {
            side.require(&[b"AUTH", user, password.expose_secret()]).await?;
        }
        Ok(side)
    }

    /// With the client's own login and database, and so with no rights that the client lacks.
    pub async fn open_as(
        dialer: &Dialer,
        upstream: &Upstream,
        client: &Client,
    ) -> io::Result<Self> {
        let (Some(_), Some(db)) = (&client.user, client.db) else {
            return Err(io::Error::other("the client's user or database is unknown"));
        };
        let mut side = Self::open(dialer, upstream, client.credentials.as_deref()).await?;
        if db != 0 {
            side.require(&[b"SELECT", db.to_string().as_bytes()]).await?;
        }
        Ok(side)
    }

    /// The server's answer, which may be an error frame.
    pub async fn ask(&mut self, words: &[&[u8]]) -> io::Result<OwnedFrame> {
        let frame = decode(&self.exchange(words).await?).ok().flatten();
        frame.map(|(frame, _)| frame).ok_or_else(not_resp)
    }

    /// The server's answer as it came. An error frame is a failure.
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

    /// Waits, for however long, until the server sends something unasked.
    pub async fn await_push(&mut self) -> io::Result<()> {
        match self.stream.read(&mut [0; 1024]).await? {
            0 => Err(closed()),
            _ => Ok(()),
        }
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    async fn exchange(&mut self, words: &[&[u8]]) -> io::Result<BytesMut> {
        within(self.timeout, async {
            let (mut bytes, mut scanner) = (BytesMut::new(), ReplyScanner::default());
            encode_request(&mut bytes, words.iter().copied());
            self.stream.write_all_buf(&mut bytes).await?;
            self.stream.flush().await?;
            loop {
                let scanned = bytes.len();
                bytes.reserve(16 * 1024);
                if self.stream.read_buf(&mut bytes).await? == 0 {
                    return Err(closed());
                } else if scanner.scan(&bytes[scanned..]).map_err(|_| not_resp())?.is_some() {
                    return Ok(bytes);
                } else if bytes.len() > MAX_REPLY {
                    return Err(io::Error::other("the server's answer is too large"));
                }
            }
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
