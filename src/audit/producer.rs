//! Turns one worker's traffic into records. It never records a value.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use super::{
    arguments,
    line::Line,
    queue::{BUFFER_BYTES, Queue},
    split::{LongRecord, MAX_RECORD},
    undeclared::{UndeclaredKeys, may_use_undeclared_keys},
};
use crate::{
    command::{Command, Effect, Expiry, Role},
    guard::{Client, Injection, shape, write_shape},
    resp::Reply,
    session::Exchange,
};

const CACHED_CLIENTS: usize = 4096;

#[derive(Debug)]
pub struct Producer {
    queue: Arc<Queue>,
    records: Vec<u8>,
    /// Set if shapes are recorded instead of keys.
    shape: Option<String>,
    unix_millis: i64,
    time_field: Vec<u8>,
    /// The JSON of recent clients' fields, indexed by the client's id modulo the length.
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
        self.begin("disconnect", client).short("reason", reason);
        self.end();
    }

    /// `user` is the name that the client gave, if it is known to be a user's and not a password.
    pub fn login(&mut self, client: &Client, user: Option<&[u8]>, accepted: bool) {
        let mut line = self.begin("login", client);
        if let Some(user) = user {
            line.short("as", &String::from_utf8_lossy(user));
        }
        line.word("outcome", if accepted { "ok" } else { "refused" });
        self.end();
    }

    /// A command that has ended, answered or not.
    pub fn command(&mut self, exchange: &Exchange) {
        self.request("command", exchange, write_outcome);
    }

    /// A command that has waited long for its reply, and still does.
    pub fn waiting(&mut self, exchange: &Exchange) {
        self.request("waiting", exchange, |_, _| {});
    }

    /// It names only the first key's shape. The command has its own record, if it gets that far.
    pub fn drill(&mut self, &Injection { rule, fault, client, command }: &Injection) {
        let shape = command.first_key().map(shape);
        let mut line = self.begin("drill", client);
        line.short("rule", rule).word("fault", fault.action());
        line.short("cmd", command.name()).optional("shape", shape.as_deref());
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

    #[inline(always)]
    fn request(
        &mut self,
        event: &str,
        exchange: &Exchange,
        outcome: impl Fn(&mut Line, &Exchange),
    ) {
        let Exchange { command, reply, .. } = exchange;
        let start = self.records.len();
        let mut line = self.begin(event, exchange.client);
        match confirmed_name(command, reply.as_ref()) {
            Some(name) => line.text("cmd", name.to_ascii_uppercase()),
            None if command.spec.is_outside_table() => line.short("cmd", command.name()),
            None => line.word("cmd", command.name()),
        };
        let mut line = Line(&mut self.records);
        let keys_start = line.0.len();
        write_keys(&mut line, command, &mut self.shape, start + MAX_RECORD);
        let keys = keys_start..line.0.len();
        write_request(&mut line, exchange, self.unix_millis);
        outcome(&mut line, exchange);
        line.number("us", exchange.latency.as_micros() as u64);
        if may_use_undeclared_keys(command.spec) {
            let undeclared = UndeclaredKeys::of(exchange, self.shape.is_some());
            undeclared.write(&mut line);
            if !undeclared.keys.is_empty() {
                self.records.drain(keys);
                return self.rewrite_with_long_list(start, event, exchange, &undeclared.keys);
            }
        }
        if line.0.len() + 2 > start + MAX_RECORD || arguments::are_recorded(command.spec) {
            self.records.drain(keys);
            return self.rewrite_with_long_list(start, event, exchange, &[]);
        }
        self.end();
    }

    /// Replaces the unfinished record at `start`, which has no list, with as many as its list needs.
    #[cold]
    fn rewrite_with_long_list(
        &mut self,
        start: usize,
        event: &str,
        exchange: &Exchange,
        undeclared: &[&[u8]],
    ) {
        let fields_start = start + self.time_field.len() + r#","event":"""#.len() + event.len();
        let fields = self.records.split_off(fields_start);
        self.records.truncate(start);
        let record = |list| LongRecord { time: &self.time_field, event, fields: &fields, list };
        let (command, out) = (&exchange.command, &mut self.records);
        let count = command.keys().count() + undeclared.len();
        let keys = command.keys().chain(undeclared.iter().copied());
        if arguments::are_recorded(command.spec) {
            let args = arguments::allowed(exchange, self.shape.is_some());
            record("args").write(args.iter(), args.len(), out);
        } else if self.shape.is_some() {
            record("shapes").write(keys.map(shape), count, out);
        } else {
            record("keys").write(keys, count, out);
        }
        self.flush_if_full();
    }

    #[inline(always)]
    fn end(&mut self) {
        Line(&mut self.records).end();
        self.flush_if_full();
    }

    #[inline(always)]
    fn flush_if_full(&mut self) {
        if self.records.len() >= BUFFER_BYTES {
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
        let Client { endpoint, service, user, name, library, .. } = client;
        let names = [
            ("endpoint", endpoint),
            ("service", service),
            ("user", user),
            ("name", name),
            ("lib", library),
        ];
        for (field, text) in names {
            line.optional(field, text.as_deref());
        }
        if let Some(db) = client.db {
            line.number("db", db);
        }
    }
}

/// A record's `ttl_ms`: how long the key has left, however the command spells that.
#[inline]
pub fn ttl_millis(expiry: Expiry, unix_millis: i64) -> Option<i64> {
    match expiry {
        Expiry::In(millis) => Some(millis),
        Expiry::At(at) => Some(at.saturating_sub(unix_millis)),
        Expiry::Unnamed | Expiry::Keep | Expiry::Persist => None,
    }
}

#[inline]
pub fn unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// Stops once the buffer is longer than `limit`, since the caller then writes the keys another way.
#[inline(always)]
fn write_keys(line: &mut Line, command: &Command, shape: &mut Option<String>, limit: usize) {
    if let Some(key) = command.arg(1).filter(|_| command.spec.has_one_key() && shape.is_none()) {
        line.raw(b",\"keys\":[").bytes(&key[..key.len().min(MAX_RECORD)]).raw(b"]");
        return;
    }
    let start = line.0.len();
    for mut key in command.keys() {
        match (line.0.len() == start, &shape) {
            (true, None) => line.raw(b",\"keys\":["),
            (true, Some(_)) => line.raw(b",\"shapes\":["),
            (false, _) => line.raw(b","),
        };
        if let Some(shape) = shape {
            write_shape(key, shape);
            key = shape.as_bytes();
        }
        if line.bytes(&key[..key.len().min(MAX_RECORD)]).0.len() > limit {
            break;
        }
    }
    if line.0.len() > start {
        line.raw(b"]");
    }
}

#[inline(always)]
fn write_request(line: &mut Line, exchange: &Exchange, unix_millis: i64) {
    if exchange.command.spec.effect != Effect::None {
        let expiry = exchange.command.expiry();
        if let Some(millis) = ttl_millis(expiry, unix_millis) {
            line.number("ttl_ms", millis);
        }
        line.flag("keepttl", expiry == Expiry::Keep);
    }
    if let Some(verdict) = exchange.verdict {
        line.word("verdict", verdict.action.as_str()).short("rule", &verdict.rule);
        if !verdict.enforced {
            line.name("enforced").raw(b"false");
        }
    }
    if let Some(exception) = exchange.exception {
        line.name("exception").raw(b"{\"rule\":").short_value(&exception.rule);
        line.short("reason", &exception.reason).raw(b"}");
    }
    line.number("in", exchange.size);
}

#[inline(always)]
fn write_outcome(line: &mut Line, exchange: &Exchange) {
    let command = &exchange.command;
    let Some(reply) = &exchange.reply else {
        line.word("outcome", "unknown");
        return;
    };
    line.number("out", reply.size);
    if reply.is_error() {
        line.word("outcome", command.error_code(reply));
    } else if changed_nothing(command, reply) {
        line.word("outcome", "ok").flag("noop", true);
    } else {
        line.word("outcome", "ok");
        if matches!(command.spec.effect, Effect::Deletes(_)) {
            line.number("deleted", reply.integer().unwrap_or(1));
        }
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
