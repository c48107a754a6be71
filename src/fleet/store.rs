//! The store's keys, and the few commands that read and write them.

use std::{io, time::Duration};

use redis_protocol::resp2::types::OwnedFrame;
use serde::{Serialize, de::DeserializeOwned};

use crate::observe::printable;

/// It is part of every key. Raise it when a proxy of an earlier release would misread the store.
const LAYOUT_VERSION: u32 = 1;

/// A hash expires this long after the fleet's last write to it.
pub const WEEK: Duration = Duration::from_hours(7 * 24);
const REPORT_LIFETIME: Duration = Duration::from_mins(1);

pub type Request = Vec<Vec<u8>>;

/// A connection to the store.
pub trait Connection: Send {
    /// Sends the requests as one pipeline, and returns a reply for each.
    fn pipeline(
        &mut self,
        requests: &[Request],
    ) -> impl Future<Output = io::Result<Vec<OwnedFrame>>> + Send;
}

pub struct Store<C> {
    connection: C,
    prefix: String,
    /// The size of the documents that were read or written since [`Store::take_bytes`].
    bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Hash {
    /// A field for each proxy.
    Replicas,
    /// A field for each revision of a record of findings.
    Findings,
}

impl<C: Connection> Store<C> {
    pub fn new(connection: C, fleet: &str) -> Self {
        Self { connection, prefix: format!("respguard:v{LAYOUT_VERSION}:{fleet}:"), bytes: 0 }
    }

    /// Returns the store's time, which is the fleet's one clock, and each replica's document.
    pub(super) async fn read_replicas<T: DeserializeOwned>(
        &mut self,
    ) -> io::Result<(Duration, Vec<(String, T)>)> {
        let requests = [vec![b"TIME".into()], self.request("HGETALL", Hash::Replicas.name(), [])];
        let replies = self.run(&requests).await?;
        let [time, fields] = &replies[..] else { return Err(unexpected()) };
        let number = |frame| text(frame)?.parse().ok();
        let [seconds, micros] = elements(time)? else { return Err(unexpected()) };
        let (seconds, micros) = number(seconds).zip(number(micros)).ok_or_else(unexpected)?;
        let pairs = elements(fields)?.chunks_exact(2);
        let replicas = pairs.filter_map(|pair| Some((text(&pair[0])?, self.parse(&pair[1])?)));
        let time = Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros));
        Ok((time, replicas.collect()))
    }

    pub(super) async fn fields(&mut self, hash: Hash) -> io::Result<Vec<String>> {
        let reply = self.ask(self.request("HKEYS", hash.name(), [])).await?;
        Ok(elements(&reply)?.iter().filter_map(text).collect())
    }

    /// `None` if the field is gone, or holds something else.
    pub(super) async fn read<T: DeserializeOwned>(
        &mut self,
        hash: Hash,
        field: &str,
    ) -> io::Result<Option<T>> {
        let reply = self.ask(self.request("HGET", hash.name(), [field.into()])).await?;
        Ok(self.parse(&reply))
    }

    /// A field of findings is never replaced, so of two proxies that write it the first wins.
    pub(super) async fn write(
        &mut self,
        hash: Hash,
        field: &str,
        document: &impl Serialize,
    ) -> io::Result<()> {
        let command = match hash {
            Hash::Replicas => "HSET",
            Hash::Findings => "HSETNX",
        };
        let document = self.encode(document)?;
        let write = self.request(command, hash.name(), [field.into(), document]);
        let expire = self.request("EXPIRE", hash.name(), [seconds(WEEK)]);
        self.run(&[write, expire]).await.map(drop)
    }

    pub(super) async fn remove(&mut self, hash: Hash, fields: Vec<String>) -> io::Result<()> {
        if !fields.is_empty() {
            self.ask(self.request("HDEL", hash.name(), fields.into_iter().map(Into::into))).await?;
        }
        Ok(())
    }

    /// Writes this proxy's report, and returns those that the `others` have written.
    pub(super) async fn swap_reports<T: Serialize + DeserializeOwned>(
        &mut self,
        (id, report): (&str, &T),
        others: &[String],
    ) -> io::Result<Vec<T>> {
        let key = |id: &str| format!("report:{id}");
        let arguments = [self.encode(report)?, b"EX".into(), seconds(REPORT_LIFETIME)];
        let mut requests = vec![self.request("SET", &key(id), arguments)];
        requests.extend(others.iter().map(|id| self.request("GET", &key(id), [])));
        let replies = self.run(&requests).await?;
        Ok(replies.iter().filter_map(|reply| self.parse(reply)).collect())
    }

    pub(super) fn take_bytes(&mut self) -> usize {
        std::mem::take(&mut self.bytes)
    }

    fn request(
        &self,
        command: &str,
        key: &str,
        arguments: impl IntoIterator<Item = Vec<u8>>,
    ) -> Request {
        let key = format!("{}{key}", self.prefix);
        [command.into(), key.into()].into_iter().chain(arguments).collect()
    }

    async fn ask(&mut self, request: Request) -> io::Result<OwnedFrame> {
        self.run(&[request]).await?.pop().ok_or_else(unexpected)
    }

    /// An error reply is a failure.
    async fn run(&mut self, requests: &[Request]) -> io::Result<Vec<OwnedFrame>> {
        let replies = self.connection.pipeline(requests).await?;
        for (request, reply) in requests.iter().zip(&replies) {
            if let OwnedFrame::Error(error) = reply {
                let (command, error) = (request[0].escape_ascii(), printable(error));
                return Err(io::Error::other(format!("{command} was answered with {error}")));
            }
        }
        Ok(replies)
    }

    fn encode(&mut self, document: &impl Serialize) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(document).inspect(|json| self.bytes += json.len())?)
    }

    fn parse<T: DeserializeOwned>(&mut self, frame: &OwnedFrame) -> Option<T> {
        let OwnedFrame::BulkString(json) = frame else { return None };
        self.bytes += json.len();
        serde_json::from_slice(json).ok()
    }
}

impl Hash {
    fn name(self) -> &'static str {
        match self {
            Self::Replicas => "replicas",
            Self::Findings => "findings",
        }
    }
}

fn seconds(time: Duration) -> Vec<u8> {
    time.as_secs().to_string().into()
}

fn elements(frame: &OwnedFrame) -> io::Result<&[OwnedFrame]> {
    if let OwnedFrame::Array(elements) = frame { Ok(elements) } else { Err(unexpected()) }
}

fn text(frame: &OwnedFrame) -> Option<String> {
    let OwnedFrame::BulkString(bytes) = frame else { return None };
    String::from_utf8(bytes.clone()).ok()
}

fn unexpected() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the answer is not that of a Redis")
}
