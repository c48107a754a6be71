//! Just enough of Redis to hold a conversation. It checks every request that it is sent.

use std::collections::{BTreeMap, BTreeSet};

use redis_protocol::resp2::decode::decode;
use respguard_fuzz::{Words, blob, canonical, words_of};

/// Stands for every refusal when conversations are compared.
pub const REFUSED: &str = "-refused";

/// The answers to WAIT. No other command is answered with these numbers.
pub const DURABLE: &str = ":777";
pub const NOT_DURABLE: &str = ":770";

/// A database, a key and a command.
pub type Write = (u8, String, String);

/// Each client has keys of its own, which end in its number, so no reply depends on the schedule.
#[derive(Default)]
pub struct Store {
    pub keys: BTreeMap<(u8, String), Entry>,
    /// The clients' writes that have changed something.
    pub writes: Vec<Write>,
    /// How many of them the replicas have.
    pub replicated: usize,
}

#[derive(Default)]
pub struct Entry {
    value: u64,
    pub expires: bool,
}

#[derive(Default)]
pub struct Peer {
    pub db: u8,
    pub resp3: bool,
    /// Replies that the proxy has not read yet.
    pub output: Vec<u8>,
    /// Something has happened after which the proxy cannot match replies to commands.
    pub is_uncounted: bool,
    /// The `offset` at each WAIT.
    pub waits: Vec<usize>,
    /// How many writes there had been after this connection's last one.
    offset: usize,
    input: Vec<u8>,
    queue: Option<Vec<Words>>,
    is_doomed: bool,
    channels: BTreeSet<String>,
    is_off: bool,
    skips: bool,
    skips_next: bool,
}

impl Peer {
    pub fn receive(&mut self, bytes: &[u8], store: &mut Store) {
        self.input.extend_from_slice(bytes);
        while let Some((frame, length)) = decode(&self.input).expect("only RESP goes upstream") {
            let words = words_of(frame);
            assert_eq!(self.input.drain(..length).as_slice(), canonical(&words));
            assert!(!is_forbidden(&words), "{words:?} went upstream");
            self.take(words, store);
        }
    }

    pub fn is_silent(&self) -> bool {
        self.is_off || self.skips
    }

    /// Whether a command would run at once, and be answered.
    pub fn is_plain(&self) -> bool {
        !self.is_silent() && self.queue.is_none() && self.channels.is_empty()
    }

    pub fn has_queued_a_missing_db(&self) -> bool {
        self.queue.iter().flatten().any(|words| words.last().is_some_and(|db| db == b"2"))
    }

    pub fn take(&mut self, words: Words, store: &mut Store) {
        if let Some(name) = words.first().map(|name| text(name).to_uppercase()) {
            self.dispatch(&name, words, store);
        }
        self.skips = std::mem::take(&mut self.skips_next);
    }

    fn dispatch(&mut self, name: &str, words: Words, store: &mut Store) {
        let changes_conversation =
            matches!(name, "AUTH" | "HELLO" | "RESET" | "SELECT" | "SUBSCRIBE" | "UNSUBSCRIBE");
        self.is_uncounted |= self.is_silent()
            && (changes_conversation || matches!(name, "MULTI" | "EXEC" | "DISCARD" | "WATCH"));
        let is_subscriber = !self.resp3 && !self.channels.is_empty();
        if is_forbidden(&words) || name.starts_with("RESPGUARD") {
            self.is_doomed = true;
            let unknown = format!("-ERR unknown command '{}'", text(&words[0]));
            self.line(if is_forbidden(&words) { REFUSED } else { &unknown });
        } else if is_subscriber && !matches!(name, "SUBSCRIBE" | "UNSUBSCRIBE" | "RESET") {
            self.line(&format!("-ERR Can't execute '{name}' while subscribed"));
        } else if let Some(queue) = &mut self.queue
            && !matches!(name, "MULTI" | "EXEC" | "DISCARD" | "WATCH" | "RESET")
        {
            queue.push(words);
            self.is_uncounted |= name == "CLIENT" || (changes_conversation && name != "SELECT");
            self.line("+QUEUED");
        } else {
            self.run(&words, store);
        }
    }

    fn run(&mut self, words: &Words, store: &mut Store) {
        let mut texts: Vec<_> = words.iter().map(|word| text(word)).collect();
        texts[0].make_ascii_uppercase();
        match texts.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["ECHO", _] => self.say(&blob('$', &words[1])),
            ["INFO", _] => {
                self.say(&blob('$', b"run_id:1\r\nconnected_clients:1\r\nmaxclients:99\r\n"))
            }
            ["CONFIG", "GET", "timeout"] => self.say(&canonical(&["timeout".into(), "0".into()])),
            ["CONFIG", "GET", "maxmemory-clients"] => self.line("*0"),
            ["CONFIG", "GET", name] => self.say(&canonical(&[name.into(), "normal 0 0 0".into()])),
            ["WAIT", ..] => {
                self.waits.push(self.offset);
                self.line(if self.offset <= store.replicated { DURABLE } else { NOT_DURABLE });
            }
            ["AUTH", "right"] => self.line("+OK"),
            ["AUTH", _] => self.line("-WRONGPASS invalid username-password pair"),
            ["HELLO"] => self.line("*2\r\n$7\r\nversion\r\n$1\r\n8"),
            ["HELLO", version, ..] => {
                self.resp3 = version == "3";
                self.line(if self.resp3 { "%1\r\n+proto\r\n:3" } else { "*2\r\n+proto\r\n:2" });
            }
            ["SELECT", db @ ("0" | "1")] => {
                self.db = db.parse().unwrap();
                self.line("+OK");
            }
            ["SELECT", _] => self.line("-ERR DB index is out of range"),
            ["RESET"] => {
                (self.db, self.resp3, self.queue, self.is_off) = (0, false, None, false);
                self.channels.clear();
                self.line("+RESET");
            }
            ["CLIENT", "REPLY", "OFF"] => self.is_off = true,
            ["CLIENT", "REPLY", "SKIP"] => self.skips_next = !self.is_off,
            ["CLIENT", "REPLY", "ON"] => {
                (self.is_off, self.skips) = (false, false);
                self.line("+OK");
            }
            ["SUBSCRIBE", ref channels @ ..] => channels.iter().for_each(|&channel| {
                self.channels.insert(channel.into());
                self.confirm("subscribe", Some(channel));
            }),
            ["UNSUBSCRIBE"] if self.channels.is_empty() => self.confirm("unsubscribe", None),
            ["UNSUBSCRIBE"] => {
                while let Some(channel) = self.channels.pop_first() {
                    self.confirm("unsubscribe", Some(&channel));
                }
            }
            ["EXEC", _] => {
                self.queue = None;
                self.line("-EXECABORT Transaction discarded because of: wrong number of arguments");
            }
            [name @ ("MULTI" | "WATCH" | "DISCARD" | "EXEC"), ..] => self.transact(name, store),
            ref command => {
                let (before, reply) = (store.writes.len(), store.run(self.db, command));
                if store.writes.len() > before {
                    self.offset = store.writes.len();
                }
                self.say(if self.resp3 && reply == b"$-1\r\n" { b"_\r\n" } else { &reply });
            }
        }
    }

    fn transact(&mut self, name: &str, store: &mut Store) {
        match (name, self.queue.take()) {
            ("MULTI", None) => {
                (self.queue, self.is_doomed) = (Some(vec![]), false);
                self.line("+OK");
            }
            ("WATCH", None) | ("DISCARD", Some(_)) => self.line("+OK"),
            ("EXEC", Some(_)) if self.is_doomed => self.line("-EXECABORT Transaction discarded"),
            ("EXEC", Some(queue)) => {
                self.line(&format!("*{}", queue.len()));
                queue.iter().for_each(|words| self.run(words, store));
            }
            (_, queue) => {
                self.queue = queue;
                self.line(&format!("-ERR {name} is out of place"));
            }
        }
    }

    fn confirm(&mut self, kind: &str, channel: Option<&str>) {
        self.line(if self.resp3 { ">3" } else { "*3" });
        self.say(&blob('$', kind.as_bytes()));
        self.say(&channel.map_or(b"$-1\r\n".into(), |channel| blob('$', channel.as_bytes())));
        self.line(&format!(":{}", self.channels.len()));
    }

    fn line(&mut self, line: &str) {
        self.say(format!("{line}\r\n").as_bytes());
    }

    fn say(&mut self, bytes: &[u8]) {
        if !self.is_silent() {
            self.output.extend_from_slice(bytes);
        }
    }
}

impl Store {
    fn run(&mut self, db: u8, command: &[&str]) -> Vec<u8> {
        let at = |key: &str| (db, key.to_owned());
        if let [name @ ("SET" | "INCR" | "DEL" | "RENAME"), key, ..] = *command
            && (matches!(name, "SET" | "INCR") || self.keys.contains_key(&at(key)))
        {
            self.writes.push((db, key.into(), name.into()));
        }
        let integer = |number: u64| format!(":{number}\r\n").into_bytes();
        match *command {
            ["GET", key] => (self.keys.get(&at(key)))
                .map_or(b"$-1\r\n".into(), |entry| blob('$', entry.value.to_string().as_bytes())),
            ["SET", key, value, ref expiry @ ..] => {
                let entry = Entry { value: value.parse().unwrap(), expires: !expiry.is_empty() };
                self.keys.insert(at(key), entry);
                b"+OK\r\n".into()
            }
            ["INCR", key] => {
                let entry = self.keys.entry(at(key)).or_default();
                entry.value += 1;
                integer(entry.value)
            }
            ["DEL", key] => integer(self.keys.remove(&at(key)).is_some().into()),
            ["RENAME", from, to] => match self.keys.remove(&at(from)) {
                Some(entry) => {
                    self.keys.insert(at(to), entry);
                    b"+OK\r\n".into()
                }
                None => b"-ERR no such key\r\n".into(),
            },
            ["PEXPIRE", key, _] => integer(self.set_expiry(at(key), true).is_some().into()),
            ["PEXPIRE", key, _, "NX"] => {
                integer((self.set_expiry(at(key), true) == Some(false)).into())
            }
            ["PERSIST", key] => integer((self.set_expiry(at(key), false) == Some(true)).into()),
            ["PTTL", key] => match self.keys.get(&at(key)) {
                Some(Entry { expires: true, .. }) => integer(60_000),
                Some(_) => b":-1\r\n".into(),
                None => b":-2\r\n".into(),
            },
            ["EVAL", _, "1", key, db, name, millis] => {
                let command = [name, key, millis, "NX"];
                self.run(db.parse().unwrap(), &command[..if name == "PEXPIRE" { 4 } else { 2 }])
            }
            ["DBSIZE"] => integer(1),
            ["KEYS", pattern] => canonical(&self.matching(db, pattern)),
            // Two keys a page, each page starting with the last key of the one before.
            ["SCAN", cursor, "MATCH", pattern, "COUNT", _] => {
                let (keys, start) = (self.matching(db, pattern), cursor.parse().unwrap());
                let next = if start + 2 < keys.len() { start + 1 } else { 0 };
                let page = canonical(&keys[start..keys.len().min(start + 2)]);
                [b"*2\r\n".into(), blob('$', next.to_string().as_bytes()), page].concat()
            }
            _ => panic!("nobody should have sent {command:?}"),
        }
    }

    /// Returns whether the key had an expiry, if it exists.
    fn set_expiry(&mut self, key: (u8, String), expires: bool) -> Option<bool> {
        self.keys.get_mut(&key).map(|entry| std::mem::replace(&mut entry.expires, expires))
    }

    fn matching(&self, db: u8, pattern: &str) -> Words {
        let found = self.keys.keys().filter(|(at, key)| *at == db && key.ends_with(&pattern[1..]));
        found.map(|(_, key)| key.clone().into()).collect()
    }
}

fn is_forbidden(words: &Words) -> bool {
    let name = words.first().map(|name| text(name).to_uppercase()).unwrap_or_default();
    name.contains('\0')
        || name == "FLUSHALL"
        || (name == "CONFIG" && words[1] == b"set")
        || (name == "EVAL" && text(&words[1]).contains("flushall"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
