//! Turns one worker's traffic into records. This file alone decides what of it may be written down.

use std::{sync::Arc, time::SystemTime};

use super::{
    line::Line,
    queue::{BATCH_BYTES, Queue},
    ttl_millis, unix_millis,
};
use crate::{
    command::{Command, Effect, Expiry, Role},
    guard::{Client, write_shape},
    resp::Reply,
    session::Exchange,
};

/// Keys that would make a record longer than this are only counted.
const MAX_KEY_BYTES: usize = 32 << 20;
/// A longer user, client or library name is cut.
const MAX_NAME_CHARS: usize = 256;
const CACHED_CLIENTS: usize = 4096;

#[derive(Debug)]
pub struct Producer {
    queue: Arc<Queue>,
    records: Vec<u8>,
    /// Set if shapes are recorded instead of keys.
    shape: Option<String>,
    unix_millis: i64,
    time_field: Vec<u8>,
    /// By id, modulo the length.
    clients: Vec<ClientFields>,
}

#[derive(Debug, Default, Clone)]
struct ClientFields {
    id_and_revision: Option<(u64, u32)>,
    json: Vec<u8>,
}

impl Producer {
    pub(super) fn new(queue: Arc<Queue>, key_shapes: bool) -> Self {
        let mut producer = Self {
            queue,
            records: Vec::new(),
            shape: key_shapes.then(String::new),
            unix_millis: -1,
            time_field: Vec::new(),
            clients: vec![ClientFields::default(); CACHED_CLIENTS],
        };
        producer.set_time(SystemTime::now());
        producer
    }

    /// Sets the time of the records that follow.
    #[inline]
    pub fn set_time(&mut self, time: SystemTime) {
        let unix_millis = unix_millis(time);
        if unix_millis != self.unix_millis {
            self.unix_millis = unix_millis;
            self.time_field.clear();
            Line(&mut self.time_field).time("time", time);
        }
    }

    pub fn connected(&mut self, client: &Client) {
        self.begin("connect", client);
        self.end();
    }

    pub fn disconnected(&mut self, client: &Client, reason: &str) {
        self.begin("disconnect", client).text("reason", reason);
        self.end();
    }

    /// `user` is whom the client asked to be, if that is known to be a user.
    pub fn login(&mut self, client: &Client, user: Option<&[u8]>, accepted: bool) {
        let mut line = self.begin("login", client);
        if let Some(user) = user {
            line.text("as", &user[..user.len().min(MAX_NAME_CHARS)]);
        }
        line.word("outcome", if accepted { "ok" } else { "refused" });
        self.end();
    }

    /// A command that has ended, answered or not.
    pub fn command(&mut self, exchange: &Exchange) {
        self.begin("command", exchange.client);
        let mut line = self.request(exchange);
        match &exchange.reply {
            None => line.word("outcome", "unknown"),
            Some(reply) if reply.is_error() => {
                line.number("out", reply.size).word("outcome", error_code(&exchange.command, reply))
            }
            Some(reply) => line.number("out", reply.size).word("outcome", "ok"),
        };
        if exchange.reply.is_some_and(|reply| changed_nothing(&exchange.command, &reply)) {
            line.name("noop").raw(b"true");
        }
        line.number("us", exchange.latency.as_micros() as u64);
        self.end();
    }

    /// A command that has waited long for its reply, and still does.
    pub fn waiting(&mut self, exchange: &Exchange) {
        self.begin("waiting", exchange.client);
        self.request(exchange).number("us", exchange.latency.as_micros() as u64);
        self.end();
    }

    /// Hands the records so far to the writer.
    pub fn flush(&mut self) {
        if !self.records.is_empty() {
            self.queue.hand_over(&mut self.records);
        }
    }

    #[inline(always)]
    fn begin(&mut self, event: &str, client: &Client) -> Line<'_> {
        let fields = &mut self.clients[client.id as usize % CACHED_CLIENTS];
        if fields.id_and_revision != Some((client.id, client.revision)) {
            fields.describe(client);
        }
        let mut line = Line(&mut self.records);
        line.raw(&self.time_field).word("event", event).raw(&fields.json);
        line
    }

    fn request(&mut self, exchange: &Exchange) -> Line<'_> {
        let Exchange { command, verdict, size, reply, .. } = exchange;
        let mut line = Line(&mut self.records);
        match confirmed_name(command, reply.as_ref()) {
            Some(name) => line.text("cmd", name.to_ascii_uppercase()),
            None => line.word("cmd", command.name()),
        };
        write_keys(&mut line, command, &mut self.shape);
        if command.spec.effect != Effect::None {
            let expiry = command.expiry();
            if let Some(millis) = ttl_millis(expiry, self.unix_millis) {
                line.number("ttl_ms", millis);
            } else if expiry == Expiry::Keep {
                line.name("keepttl").raw(b"true");
            }
        }
        if let Some(verdict) = verdict {
            line.word("verdict", verdict.action.as_str()).text("rule", &*verdict.rule);
            if !verdict.enforced {
                line.name("enforced").raw(b"false");
            }
        }
        line.number("in", *size);
        line
    }

    #[inline(always)]
    fn end(&mut self) {
        Line(&mut self.records).end();
        if self.records.len() >= BATCH_BYTES {
            self.flush();
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.flush();
    }
}

impl ClientFields {
    #[cold]
    fn describe(&mut self, client: &Client) {
        self.id_and_revision = Some((client.id, client.revision));
        self.json.clear();
        let mut line = Line(&mut self.json);
        line.number("conn", client.id);
        if let Some(mut address) = client.address {
            address.set_ip(address.ip().to_canonical());
            line.word("addr", &address.to_string());
        }
        let Client { user, name, library, .. } = client;
        for (field, text) in [("user", user), ("name", name), ("lib", library)] {
            if let Some(text) = text {
                line.text(field, text.chars().take(MAX_NAME_CHARS).collect::<String>());
            }
        }
        if let Some(db) = client.db {
            line.number("db", db);
        }
    }
}

fn write_keys(line: &mut Line, command: &Command, shape: &mut Option<String>) {
    let limit = line.0.len() + MAX_KEY_BYTES;
    let (mut written, mut omitted) = (0_u64, 0_u64);
    for mut key in command.keys() {
        if line.0.len() + key.len() > limit {
            omitted += 1;
            continue;
        }
        match (written, &shape) {
            (0, None) => line.raw(b",\"keys\":["),
            (0, Some(_)) => line.raw(b",\"shapes\":["),
            _ => line.raw(b","),
        };
        if let Some(shape) = shape {
            write_shape(key, shape);
            key = shape.as_bytes();
        }
        line.bytes(key);
        written += 1;
    }
    if written > 0 {
        line.raw(b"]");
    }
    if omitted > 0 {
        line.number("keys_omitted", omitted);
    }
}

/// The name of a command that the table lacks, if the reply proves that Redis has it. Any other
/// first word may be a password that was pasted in the wrong place.
#[inline]
fn confirmed_name<'a>(command: &Command<'a>, reply: Option<&Reply>) -> Option<&'a [u8]> {
    const PROOFS: [&[u8]; 4] = [b"-WRONGTYPE", b"-ERR wrong number", b"-EXECABORT", b"-DISCARDED"];
    let reply = reply.filter(|_| command.spec.role == Role::Unknown)?;
    let exists = !reply.is_error() || PROOFS.iter().any(|proof| reply.bytes().starts_with(proof));
    command.arg(0).filter(|name| exists && name.len() <= 64 && name.is_ascii())
}

/// An error's first word if that is a code, and otherwise `error`.
fn error_code<'a>(command: &Command, reply: &Reply<'a>) -> &'a str {
    // A script can make an error of any value, so only these count as codes there.
    const REDIS_CODES: &str = "ASK BUSY CLUSTERDOWN CROSSSLOT DISCARDED ERR EXECABORT LOADING \
        MASTERDOWN MISCONF MOVED NOAUTH NOGROUP NOPERM NOREPLICAS NOSCRIPT OOM READONLY TRYAGAIN \
        WRONGTYPE";
    let is_code = |word: &&str| match command.spec.role {
        Role::Script(_) => REDIS_CODES.split(' ').any(|code| code == *word),
        _ => (2..=16).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_uppercase()),
    };
    let word = reply.error_code().and_then(|word| str::from_utf8(word).ok());
    word.filter(is_code).unwrap_or("error")
}

/// Whether a write succeeded and yet left its keys as they were, like DEL of a missing key.
#[inline]
fn changed_nothing(command: &Command, reply: &Reply) -> bool {
    match command.spec.effect {
        Effect::None | Effect::Opaque => false,
        _ if matches!(reply.bytes(), [b'-' | b'!', ..] | b"+OK\r\n") => false,
        Effect::Deletes(_) => reply.is_nil() || reply.integer() == Some(0),
        _ => {
            let mut changed = false;
            command.for_each_change(Some(reply), |_, _| changed = true);
            !changed
        }
    }
}
