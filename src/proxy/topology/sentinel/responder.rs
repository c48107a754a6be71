//! Answers a client that takes the proxy for a Sentinel, so that it finds the proxy as its primary.
//!
//! Such a client has no login for the server. What it sends first still goes there, since nothing
//! tells it from an ordinary client yet. Only where the server refuses that is it answered here.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::BytesMut;
use secrecy::ExposeSecret;
use subtle::ConstantTimeEq;

use crate::{
    command::{Command, Spec},
    config::{Address, SentinelConfig},
    guard::Client,
    proxy::topology::{error_reply, standalone::HiddenAddresses},
    resp::{encode_bulk, encode_header, encoded},
    session::Addresses,
};

const OK: &[u8] = b"+OK\r\n";

/// One client's view of the Sentinels.
#[derive(Debug)]
pub struct Responder {
    config: Arc<SentinelConfig>,
    /// The host and port that this client is told, unless it came by a Unix socket.
    primary: Option<(String, u16)>,
    /// Its HELLO 3 was answered here, so the server and the session still assume RESP2.
    has_resp3: AtomicBool,
    /// It has asked something that only a Sentinel answers.
    has_asked: AtomicBool,
    is_subscribed: AtomicBool,
}

impl Responder {
    /// `reached` is the address on which the client reached `listen`.
    pub fn new(config: Arc<SentinelConfig>, listen: &Address, reached: Option<IpAddr>) -> Self {
        let primary = match (&config.announce, listen, reached) {
            (Some(Address::Tcp { host, port }), ..) => Some((host.clone(), *port)),
            (_, Address::Tcp { port, .. }, Some(ip)) => Some((ip.to_string(), *port)),
            _ => None,
        };
        let (has_resp3, has_asked, is_subscribed) = Default::default();
        Self { config, primary, has_resp3, has_asked, is_subscribed }
    }

    fn sentinel(&self, command: &Command, resp3: bool) -> Vec<u8> {
        let Some((host, port)) = &self.primary else {
            return error_reply("ERR respguard[sentinel]: a Unix socket needs `announce`");
        };
        let (name, port) = (&*self.config.primary, &*port.to_string());
        // Clients can ask for a least number of Sentinels, and the proxy speaks for all of its own.
        let others = self.config.sentinels.len().saturating_sub(1).to_string();
        let state = [
            ("name", name),
            ("ip", host),
            ("port", port),
            ("flags", "master"),
            ("role-reported", "master"),
            ("num-slaves", "0"),
            ("num-other-sentinels", &others),
        ];
        let subcommand = command.arg(1).unwrap_or_default().to_ascii_uppercase();
        let is_known = command.arg(2) == Some(name.as_bytes());
        match &subcommand[..] {
            b"MASTERS" | b"PRIMARIES" => [b"*1\r\n", &*map(&state, resp3)].concat(),
            b"GET-MASTER-ADDR-BY-NAME" | b"GET-PRIMARY-ADDR-BY-NAME" => match (is_known, resp3) {
                (true, _) => encoded(&[host.as_str(), port]).into(),
                (false, true) => b"_\r\n".into(),
                (false, false) => b"*-1\r\n".into(),
            },
            b"MASTER" | b"PRIMARY" | b"REPLICAS" | b"SLAVES" | b"SENTINELS" if !is_known => {
                error_reply("ERR No such master with that name")
            }
            b"MASTER" | b"PRIMARY" => map(&state, resp3).into(),
            b"REPLICAS" | b"SLAVES" | b"SENTINELS" => b"*0\r\n".into(),
            _ => error_reply(
                "ERR respguard[sentinel]: the proxy only says where the primary is. \
                Send other commands to a Sentinel.",
            ),
        }
    }

    /// HELLO without a version is left to the server: tools send it to learn if a login is needed.
    fn hello(&self, command: &Command) -> Option<Vec<u8>> {
        let hello = command.hello();
        let protocol = hello.protocol.filter(|protocol| matches!(protocol, 2 | 3))?;
        if hello.login.is_some_and(|(user, password)| !self.is_sentinels_login(user, password)) {
            return None;
        }
        self.has_resp3.store(protocol == 3, Relaxed);
        // The version is the oldest that the proxy supports.
        let fields = [("server", "redis"), ("version", "6.2.0"), ("mode", "sentinel")];
        let mut reply = map_header(fields.len() + 3, protocol == 3);
        encode_fields(&mut reply, &fields);
        for (name, kind, number) in
            [("proto", b':', protocol as usize), ("id", b':', 0), ("modules", b'*', 0)]
        {
            encode_bulk(&mut reply, name.as_bytes());
            encode_header(&mut reply, kind, number);
        }
        Some(reply.into())
    }

    fn is_sentinels_login(&self, user: &[u8], password: &[u8]) -> bool {
        self.config.login.as_ref().is_some_and(|login| {
            *login.user == *user && login.password.expose_secret().ct_eq(password).into()
        })
    }

    /// No event ever follows, since the primary's address never changes for a client.
    fn subscribe(&self, command: &Command) -> Option<Vec<u8>> {
        let channels = || command.args().skip(1);
        let is_switch = |channel: &[u8]| channel.ends_with(b"switch-master");
        if !(channels().any(is_switch) || self.has_asked.load(Relaxed)) {
            return None;
        }
        self.has_asked.store(true, Relaxed);
        self.is_subscribed.store(true, Relaxed);
        let mut reply = BytesMut::new();
        for (count, channel) in (1..).zip(channels()) {
            encode_header(&mut reply, if self.has_resp3.load(Relaxed) { b'>' } else { b'*' }, 3);
            encode_bulk(&mut reply, command.name().to_lowercase().as_bytes());
            encode_bulk(&mut reply, channel);
            encode_header(&mut reply, b':', count);
        }
        (!reply.is_empty()).then(|| reply.into())
    }

    fn pong(&self) -> Vec<u8> {
        match self.is_subscribed.load(Relaxed) && !self.has_resp3.load(Relaxed) {
            true => encoded(&["pong", ""]).into(),
            false => b"+PONG\r\n".into(),
        }
    }
}

impl Addresses for Responder {
    fn translate(&self, client: &Client, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>> {
        HiddenAddresses.translate(client, command, reply)
    }

    fn answer(&self, command: &Command, resp3: bool) -> Option<Vec<u8>> {
        (command.name() == "SENTINEL").then(|| {
            self.has_asked.store(true, Relaxed);
            self.sentinel(command, resp3 || self.has_resp3.load(Relaxed))
        })
    }

    fn answer_refused(&self, command: &Command) -> Option<Vec<u8>> {
        match (command.name(), command.arg(1), command.arg(2)) {
            ("HELLO", ..) => self.hello(command),
            ("AUTH", Some(password), None) => {
                self.is_sentinels_login(b"default", password).then(|| OK.into())
            }
            ("AUTH", Some(user), Some(password)) => {
                self.is_sentinels_login(user, password).then(|| OK.into())
            }
            ("CLIENT SETINFO" | "CLIENT SETNAME", ..) => Some(OK.into()),
            ("SUBSCRIBE" | "PSUBSCRIBE", ..) => self.subscribe(command),
            ("PING", None, _) if self.has_asked.load(Relaxed) => Some(self.pong()),
            _ => None,
        }
    }
}

fn map(fields: &[(&str, &str)], resp3: bool) -> BytesMut {
    let mut reply = map_header(fields.len(), resp3);
    encode_fields(&mut reply, fields);
    reply
}

fn map_header(pairs: usize, resp3: bool) -> BytesMut {
    let mut reply = BytesMut::new();
    match resp3 {
        true => encode_header(&mut reply, b'%', pairs),
        false => encode_header(&mut reply, b'*', pairs * 2),
    }
    reply
}

fn encode_fields(reply: &mut BytesMut, fields: &[(&str, &str)]) {
    for (name, value) in fields {
        encode_bulk(reply, name.as_bytes());
        encode_bulk(reply, value.as_bytes());
    }
}
