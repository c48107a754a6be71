//! Keys: strings and lists, with expiry.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{DATABASES, Record, resp::Reply};

#[derive(Default)]
pub struct Keyspace {
    pub databases: [BTreeMap<String, Entry>; DATABASES],
    /// How many writes there have been.
    pub offset: u64,
    pub(super) now: Duration,
    /// The keys that have changed, and those that were deleted, since the server last asked.
    pub(super) touched: Vec<(usize, String)>,
    pub(super) deleted: Vec<Record>,
    /// The offset before the running command or transaction.
    began_at: u64,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub value: Value,
    /// The TTL as it was given, and when it ends.
    pub expiry: Option<(Duration, Duration)>,
    written_at: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    Text(String),
    List(VecDeque<String>),
}

impl Entry {
    fn dump(&self) -> String {
        match &self.value {
            Value::Text(text) => text.clone(),
            Value::List(items) => format!("{items:?}"),
        }
    }
}

impl Keyspace {
    pub(super) fn begin_command(&mut self) {
        self.began_at = self.offset;
    }

    pub(super) fn get(&mut self, db: usize, key: &str) -> Option<&mut Entry> {
        let (keys, now) = (&mut self.databases[db], self.now);
        if keys.get(key)?.expiry.is_some_and(|(_, end)| end < now) {
            keys.remove(key);
        }
        keys.get_mut(key)
    }

    pub(super) fn run(&mut self, db: usize, words: &[&str]) -> Reply {
        match *words {
            ["DBSIZE"] => Reply::Integer(self.databases[db].len() as i64),
            ["KEYS", pattern] => Reply::Array(self.matching(db, pattern).collect()),
            ["SCAN", cursor, "MATCH", pattern, "COUNT", _] => self.scan(db, cursor, pattern),
            ["MEMORY", "USAGE", key, ..] => {
                self.get(db, key).map_or(Reply::Nil, |it| Reply::Integer(it.dump().len() as i64))
            }
            ["SET", key, text, ref options @ ..] => {
                let expiry = match *options {
                    [] => None,
                    ["PX", millis] => self.expiry(millis),
                    _ => panic!("the model lacks SET with {options:?}"),
                };
                self.put(db, key, Value::Text(text.into()), expiry);
                Reply::OK
            }
            ["RENAME", from, to] => match self.get(db, from).cloned() {
                None => Reply::error("ERR no such key"),
                Some(_) if from == to => Reply::OK,
                Some(Entry { value, expiry, .. }) => {
                    self.delete(db, to);
                    self.remove(db, from);
                    self.put(db, to, value, expiry);
                    Reply::OK
                }
            },
            ["DEL", key] => Reply::Integer(self.delete(db, key).into()),
            ["PEXPIRE", key, millis] | ["PEXPIRE", key, millis, "NX"] => {
                let expiry = self.expiry(millis);
                self.set_expiry(db, key, expiry, |old| words.len() == 3 || old.is_none())
            }
            ["PERSIST", key] => self.set_expiry(db, key, None, |old| old.is_some()),
            [_, key, ..] => self.run_on_value(db, key, words),
            _ => panic!("the model lacks {words:?}"),
        }
    }

    fn run_on_value(&mut self, db: usize, key: &str, words: &[&str]) -> Reply {
        let (entry, now) = (self.get(db, key).cloned(), self.now);
        let expiry = entry.as_ref().and_then(|entry| entry.expiry);
        match (words[0], entry.as_ref()) {
            ("EXISTS", entry) => return Reply::Integer(entry.is_some().into()),
            ("DUMP", entry) => return Reply::bulk_or_nil(entry.map(Entry::dump)),
            ("PTTL", None) => return Reply::Integer(-2),
            ("PTTL", _) => {
                return Reply::Integer(
                    expiry.map_or(-1, |(_, end)| (end - now).as_millis() as i64),
                );
            }
            _ => {}
        }
        match (words[0], entry.map(|entry| entry.value)) {
            ("GET" | "GETDEL" | "LPOP", None) => Reply::Nil,
            ("BLPOP", None) => Reply::NilArray,
            ("LRANGE", None) => Reply::Array(Vec::new()),
            ("PFCOUNT" | "LLEN", None) => Reply::Integer(0),
            ("GET", Some(Value::Text(text))) => Reply::Bulk(text),
            ("GETDEL", Some(Value::Text(text))) => {
                self.delete(db, key);
                Reply::Bulk(text)
            }
            ("INCRBY", old @ (None | Some(Value::Text(_)))) => {
                let old = if let Some(Value::Text(text)) = old { text.parse().unwrap() } else { 0 };
                let sum = old + words[2].parse::<i64>().unwrap();
                self.put(db, key, Value::Text(sum.to_string()), expiry);
                Reply::Integer(sum)
            }
            ("RPUSH", old @ (None | Some(Value::List(_)))) => {
                let mut items = if let Some(Value::List(items)) = old { items } else { [].into() };
                items.push_back(words[2].into());
                let length = items.len() as i64;
                self.put(db, key, Value::List(items), expiry);
                Reply::Integer(length)
            }
            ("LLEN", Some(Value::List(items))) => Reply::Integer(items.len() as i64),
            ("LRANGE", Some(Value::List(items))) => {
                Reply::Array(items.into_iter().map(Reply::Bulk).collect())
            }
            (name @ ("LPOP" | "BLPOP"), Some(Value::List(mut items))) => {
                let item = Reply::bulk_or_nil(items.pop_front());
                match items.is_empty() {
                    true => self.remove(db, key),
                    false => self.put(db, key, Value::List(items), expiry),
                }
                if name == "LPOP" { item } else { Reply::Array(vec![Reply::bulk(key), item]) }
            }
            _ => Reply::error("WRONGTYPE Operation against a key holding the wrong kind of value"),
        }
    }

    /// Only patterns of the form `*suffix` are modelled.
    fn matching(&self, db: usize, pattern: &str) -> impl Iterator<Item = Reply> {
        let suffix = pattern.strip_prefix('*').unwrap();
        let is_alive = |entry: &Entry| entry.expiry.is_none_or(|(_, end)| end >= self.now);
        let keys = self.databases[db].iter();
        keys.filter(move |(key, entry)| key.ends_with(suffix) && is_alive(entry))
            .map(|(key, _)| Reply::bulk(key))
    }

    /// Two keys a page, each page starting with the last key of the one before.
    fn scan(&self, db: usize, cursor: &str, pattern: &str) -> Reply {
        let start: usize = cursor.parse().unwrap();
        let mut keys = self.matching(db, pattern).skip(start);
        let page = keys.by_ref().take(2).collect();
        let next = if keys.next().is_some() { start + 1 } else { 0 };
        Reply::Array(vec![Reply::Bulk(next.to_string()), Reply::Array(page)])
    }

    fn expiry(&self, millis: &str) -> Option<(Duration, Duration)> {
        let ttl = Duration::from_millis(millis.parse().unwrap());
        Some((ttl, self.now + ttl))
    }

    fn set_expiry(
        &mut self,
        db: usize,
        key: &str,
        expiry: Option<(Duration, Duration)>,
        applies: impl Fn(Option<(Duration, Duration)>) -> bool,
    ) -> Reply {
        let Some(entry) = self.get(db, key).filter(|entry| applies(entry.expiry)) else {
            return Reply::Integer(0);
        };
        entry.expiry = expiry;
        self.touch(db, key);
        Reply::Integer(1)
    }

    fn put(&mut self, db: usize, key: &str, value: Value, expiry: Option<(Duration, Duration)>) {
        self.touch(db, key);
        self.databases[db].insert(key.into(), Entry { value, expiry, written_at: self.offset });
    }

    /// Removes a key whose value is lost by that, and returns whether there was one.
    fn delete(&mut self, db: usize, key: &str) -> bool {
        let began_at = self.began_at;
        let Some(entry) = self.get(db, key) else { return false };
        if entry.written_at <= began_at {
            let dump = entry.dump();
            self.deleted.push(Record::Deleted { db, key: key.into(), dump });
        }
        self.remove(db, key);
        true
    }

    fn remove(&mut self, db: usize, key: &str) {
        self.databases[db].remove(key);
        self.touch(db, key);
    }

    fn touch(&mut self, db: usize, key: &str) {
        self.offset += 1;
        self.touched.push((db, key.into()));
    }
}
