//! A client's conversation, held again directly with a server of its own, on which nothing goes wrong.
//!
//! Every line that the client gets must be the twin's next line. A command runs on the twin only
//! when its reply comes, since the reply may show that a fault met it. Such a reply is accepted
//! only if that fault was present, and the twin then takes the same turn.

use std::{collections::VecDeque, time::Duration};

use crate::{
    conditions::Conditions,
    model::{
        Connection, Keyspace, Record, Server, Setup, Spec, User, Write, encode, is_forbidden,
        scripts,
    },
    network::PROTECTED,
    trace::Shown,
};

/// The twin's answers where the real ones cannot be known. No other reply has these numbers.
const ID: usize = 9999;
const ID_LINE: &[u8] = b":9999\r\n";
const INFO_START: &[u8] = b"id=9999 ";
const REPLICAS: i64 = 777;
const REPLICAS_LINE: &[u8] = b":777\r\n";

pub struct Twin {
    /// The writes that have run on the twin.
    pub writes: Vec<Write>,
    /// How many of them the client knows to have run.
    pub confirmed_writes: usize,
    /// The proxy cannot match this client's replies to its commands any more.
    pub is_uncounted: bool,
    server: Server,
    sent: Vec<Sent>,
    /// How many commands have run on the twin, and how many of them a reply has vouched for.
    run: usize,
    confirmed: usize,
    /// How much of the twin's output has been compared.
    compared: usize,
    /// Commands of other apps, which run once this many of the client's have.
    outside: VecDeque<(usize, String)>,
}

pub struct Sent {
    pub line: String,
    pub at: Duration,
}

/// What a line says that only the real server can confirm.
pub enum Claim {
    Id(usize),
    /// The replicas have every write so far.
    Durable,
    DurabilityUnknown,
    /// The command has not run, for want of a connection.
    NoConnection,
}

impl Twin {
    pub fn new(setup: Setup) -> Self {
        let mut server = Server::new(setup);
        (server.first_id, server.replicas) = (ID, REPLICAS);
        server.accept();
        Self {
            writes: Vec::new(),
            confirmed_writes: 0,
            is_uncounted: false,
            sent: Vec::new(),
            run: 0,
            confirmed: 0,
            compared: 0,
            outside: VecDeque::new(),
            server,
        }
    }

    pub fn add(&mut self, line: String, at: Duration, conditions: &Conditions) {
        self.sent.push(Sent { line, at });
        self.run_silent_commands(conditions);
    }

    /// Has another app's command run after those that have been added.
    pub fn operate(&mut self, command: String) {
        self.outside.push_back((self.sent.len(), command));
        self.run_outside_commands();
    }

    pub fn outlive(&mut self, time: Duration) {
        self.server.set_time(self.server.now() + time);
    }

    pub fn sent(&self) -> &[Sent] {
        &self.sent
    }

    pub fn confirmed(&self) -> &[Sent] {
        &self.sent[..self.confirmed]
    }

    /// The commands that, for all the client knows, may not have run yet.
    pub fn unconfirmed(&self) -> &[Sent] {
        &self.sent[self.confirmed..]
    }

    pub fn has_unconfirmed_write(&self) -> bool {
        self.unconfirmed()
            .iter()
            .any(|sent| sent.name() == "EXEC" || Spec::may_replicate(sent.name()))
    }

    /// Like `is_uncounted`, but a command that has not run on the twin yet may be the cause.
    pub fn may_be_uncounted(&self) -> bool {
        let mut is_in_transaction = self.connection().transaction.is_some();
        self.is_uncounted
            || self.sent[self.run..].iter().any(|sent| {
                is_in_transaction |= sent.name() == "MULTI";
                is_in_transaction && sent.changes_replies()
            })
    }

    /// Whether it has written as the user who may run neither EVAL nor SELECT.
    pub fn may_lack_rights(&self) -> bool {
        self.writes.iter().any(|write| write.user == Some(User::Few))
    }

    /// Whether a part of the last command's reply has come.
    pub fn is_mid_reply(&self) -> bool {
        self.run == self.sent.len() && self.compared > 0
    }

    pub fn expects_more(&self) -> bool {
        self.run < self.sent.len() || !self.expected().is_empty()
    }

    pub fn connection(&self) -> &Connection {
        &self.server.connections[0]
    }

    pub fn keyspace(&self) -> &Keyspace {
        &self.server.keyspace
    }

    /// Takes the next line that the client has got.
    pub fn check(&mut self, got: &[u8], conditions: &Conditions) -> Option<Claim> {
        if got.starts_with(b"-ERR respguard[upstream]") || got.starts_with(b"-ERR max number of") {
            return Some(Claim::NoConnection);
        }
        while self.expected().is_empty() {
            assert!(self.run < self.sent.len(), "no command is left for {}", Shown(got));
            self.run_next(got, conditions);
        }
        let expected = self.expected();
        let expected = &expected[..=memchr::memchr(b'\n', expected).unwrap()];
        let Some(claim) = compare(expected, got) else {
            let line = Shown(self.sent[self.run - 1].line.as_bytes());
            panic!("{line} got {} and not {}", Shown(got), Shown(expected));
        };
        self.compared += expected.len();
        self.confirmed_writes = self.writes.len();
        if self.expected().is_empty() {
            self.server.connections[0].output.clear();
            (self.compared, self.confirmed) = (0, self.run);
            self.run_silent_commands(conditions);
        }
        claim.or(got.starts_with(b"-ERR respguard[wait]").then_some(Claim::DurabilityUnknown))
    }

    /// Runs the commands whose replies the client has not seen.
    pub fn finish(&mut self, conditions: &Conditions) {
        while self.run < self.sent.len() {
            self.run_next(b"", conditions);
        }
    }

    fn expected(&self) -> &[u8] {
        &self.connection().output[self.compared..]
    }

    fn run_silent_commands(&mut self, conditions: &Conditions) {
        while let Some(Sent { line, .. }) = self.sent.get(self.run)
            && self.expected().is_empty()
            && (self.connection().is_silent()
                || line.is_empty()
                || line.starts_with("CLIENT REPLY"))
        {
            self.run_next(b"", conditions);
        }
    }

    fn run_outside_commands(&mut self) {
        while let Some((_, command)) = self.outside.pop_front_if(|(after, _)| *after <= self.run) {
            self.server.operate(&command);
        }
    }

    /// `got` is the first line of the reply, if one has come.
    fn run_next(&mut self, got: &[u8], conditions: &Conditions) {
        let (sent, connection) = (&self.sent[self.run], &self.server.connections[0]);
        self.is_uncounted |= sent.changes_replies() && connection.transaction.is_some();
        let says = |text: &[u8]| got.starts_with(b"-") && memchr::memmem::find(got, text).is_some();
        if let Some(error) = self.proxys_error(sent, got, conditions) {
            self.server.reject(0, sent.name(), error);
        } else {
            self.server.is_busy = conditions.busy.reaches(sent.at) && says(b"BUSY ");
            let passwords = &conditions.app_passwords;
            let is_wrong = says(b"WRONGPASS");
            let (_, password) = passwords
                .iter()
                .rfind(|(since, password)| {
                    *since <= sent.at || is_wrong != sent.line.contains(password.as_str())
                })
                .unwrap();
            self.server.app_password.clone_from(password);
            let mut request = Vec::with_capacity(sent.line.len() + 64);
            encode(&sent.line, &mut request);
            self.server.receive(0, &request);
        }
        self.run += 1;
        self.run_outside_commands();
        for record in self.server.records.drain(..) {
            if let Record::Wrote { write, .. } = record {
                self.writes.push(write);
            }
        }
    }

    /// The error with which the proxy must, or in these conditions may, answer the command.
    fn proxys_error(&self, sent: &Sent, got: &[u8], conditions: &Conditions) -> Option<String> {
        let is_suspect =
            matches!(sent.name(), "FLUSHALL" | "FLUSHALL\0x" | "CONFIG" | "EVAL" | "EVALSHA");
        let is_forbidden = is_suspect && is_forbidden(&Vec::from_iter(sent.line.split(' ')));
        // With replies off, no reply shows that undo has refused a command.
        let key = sent.line.rsplit(' ').next().unwrap();
        if self.connection().is_silent()
            && matches!(sent.name(), "DEL" | "GETDEL" | "RENAME")
            && conditions.has_undo
            && key.contains(PROTECTED)
            && self.connection().renames_to(key)
        {
            return Some("(a refusal)".into());
        } else if !(is_forbidden || got.starts_with(b"-")) {
            return None;
        }
        let (connection, error) = (self.connection(), String::from_utf8_lossy(got));
        let error = error.trim_end().get(1..).unwrap_or_default();
        let from = |rule: &str| error.contains(&format!(" respguard[{rule}]"));
        let needs_second_connection =
            connection.transaction.is_some() || connection.is_subscriber();
        let may_lack_look_up =
            self.is_uncounted || (needs_second_connection && conditions.may_lack_connection());
        let is_look_up_busy = needs_second_connection
            && error.starts_with("BUSY")
            && conditions.busy.reaches(sent.at);
        let is_allowed = match sent.name() {
            // Whether the server has this script depends on the other clients.
            "EVALSHA" if !(got.starts_with(b"-") || got.is_empty()) => {
                let script = scripts::PURGE;
                assert!(got == b"+QUEUED\r\n", "{script} has answered {}", Shown(got));
                false
            }
            "EVALSHA" => true,
            _ if is_forbidden => {
                error.starts_with("NOPERM respguard[")
                    || error.starts_with("ERR unknown command, with a NUL")
                    || (error.starts_with("ERR unknown command 'respguard") && self.is_uncounted)
                    || (error.starts_with("NOAUTH") && connection.user.is_none())
                    || (error.starts_with("BUSY") && conditions.busy.reaches(sent.at))
            }
            "KEYS" => {
                from("keys")
                    && (may_lack_look_up
                        || conditions.busy.reaches(sent.at)
                        || error.contains("the client closed its side"))
            }
            "WAIT" => from("wait"),
            // The server refuses these to a subscriber anyway, with another error.
            "SCRIPT" | "EVAL" => is_look_up_busy,
            "DEL" | "GETDEL" | "RENAME" => {
                // The look-up needs the same right to the database as the command.
                let lacks_right = connection.user == Some(User::Tenant)
                    && connection.db == 0
                    && error.contains("may not run");
                let follows_rename = connection.transaction.is_some() && error.contains("renames");
                is_look_up_busy
                    || from("undo")
                        && (may_lack_look_up
                            || lacks_right
                            || follows_rename
                            || conditions.disk_full.reaches(sent.at))
            }
            _ => false,
        };
        match is_allowed && !got.is_empty() {
            true => Some(error.into()),
            false => is_forbidden.then(|| "(a refusal)".into()),
        }
    }
}

impl Sent {
    pub fn name(&self) -> &str {
        self.line.split(' ').next().unwrap()
    }

    pub fn may_need_look_up(&self) -> bool {
        matches!(self.name(), "KEYS" | "DEL" | "GETDEL" | "RENAME" | "SCRIPT" | "EVAL" | "EVALSHA")
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.name(), "GET" | "EXISTS" | "SET" | "INCRBY" | "DEL" | "RPUSH" | "PING")
    }

    /// Whether the command, if it is queued, breaks the framing of EXEC's reply or changes the user.
    fn changes_replies(&self) -> bool {
        matches!(self.name(), "SUBSCRIBE" | "UNSUBSCRIBE" | "AUTH" | "HELLO" | "CLIENT")
    }
}

/// `None` if the lines differ.
fn compare(expected: &[u8], got: &[u8]) -> Option<Option<Claim>> {
    let id = |digits: Option<&[u8]>| str::from_utf8(digits?).ok()?.parse().ok().map(Claim::Id);
    if expected == REPLICAS_LINE {
        matches!(got, b":0\r\n" | b":1\r\n").then(|| (got[1] == b'1').then_some(Claim::Durable))
    } else if expected == ID_LINE {
        id(got.strip_prefix(b":")?.strip_suffix(b"\r\n")).map(Some)
    } else if expected.strip_prefix(b"txt:").unwrap_or(expected).starts_with(INFO_START) {
        let digits = memchr::memchr(b'=', expected)? + 1;
        let rest = digits + 4..;
        id(got.get(digits..rest.start)).filter(|_| got[rest.clone()] == expected[rest]).map(Some)
    } else {
        let is_refusal = expected == b"-(a refusal)\r\n" && got.starts_with(b"-NOPERM respguard[");
        (expected == got || is_refusal).then_some(None)
    }
}
