//! The requests of a scenario, the data that they need, and the exact replies that they must get.
//!
//! A value holds its key's number, and a write stores the value that is already there. Every reply
//! is thus known in advance, and one that reaches the wrong client is noticed.

use std::fmt;

use anyhow::Result;

use crate::wire::{Batch, array, bulk};

pub const KEY_PREFIX: &str = "cache:item:";
pub const PASSWORD: &str = "benchmark";
pub const SCRIPT: &str = "return redis.call('GET', KEYS[1])";

#[derive(Clone, Copy)]
pub struct Traffic {
    pub operation: Operation,
    pub clients: usize,
    /// Operations in one pipeline.
    pub depth: usize,
    pub keys: usize,
    pub value_bytes: usize,
    pub resp3: bool,
    /// Each connection starts with AUTH and SELECT.
    pub logs_in: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Get,
    Set,
    SetExpiring,
    Mix,
    Hset,
    /// INCRBY 0, so that the reply is known.
    Count,
    /// SET NX PX, of a lock that has expired by its next turn.
    Lock,
    Transaction,
    Script,
    Range {
        elements: usize,
    },
}

impl Traffic {
    pub const fn of(operation: Operation) -> Self {
        Self {
            operation,
            clients: 50,
            depth: 1,
            keys: 10_000,
            value_bytes: 64,
            resp3: false,
            logs_in: false,
        }
    }

    pub fn seed(&self, server: &mut redis::Connection) -> Result<()> {
        let mut pipeline = redis::pipe();
        for number in 0..self.keys {
            match self.operation {
                Operation::Hset => pipeline.hset(key(number), "field", self.value(number)),
                Operation::Count => pipeline.set(key(number), number + 1),
                Operation::Range { elements } => {
                    pipeline.rpush(key(number), self.values(elements).collect::<Vec<_>>())
                }
                _ => pipeline.set(key(number), self.value(number)),
            };
        }
        Ok(pipeline.exec(server)?)
    }

    /// Batches that together visit every key, in a fixed, scattered order.
    pub fn batches(&self) -> Vec<Batch> {
        let mut numbers: Vec<usize> = (0..self.keys).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        let script_sha = redis::Script::new(SCRIPT).get_hash().to_owned();
        let mut batches = vec![Batch::default(); self.keys.div_ceil(self.depth)];
        for turn in 0..batches.len() * self.depth {
            let number = numbers[turn % self.keys];
            self.append(&mut batches[turn / self.depth], turn, number, &script_sha);
        }
        batches
    }

    /// What a new connection sends first, each with a round trip of its own.
    pub fn login(&self) -> Vec<Batch> {
        let commands = [["AUTH", PASSWORD], ["SELECT", "1"]].into_iter().filter(|_| self.logs_in);
        commands.map(|command| Batch::of(&command, "+OK\r\n")).collect()
    }

    /// Runs the script by its text, as a client does before it can use the SHA.
    pub fn load_script(&self) -> Batch {
        Batch::of(&["EVAL", SCRIPT, "1", &key(0)], &bulk(&self.value(0)))
    }

    fn append(&self, batch: &mut Batch, turn: usize, number: usize, script_sha: &str) {
        let (key, value) = (&key(number), &self.value(number));
        match self.operation {
            Operation::Set => batch.push(&["SET", key, value], "+OK\r\n"),
            Operation::SetExpiring => {
                let seconds = &(3600 + number % 600).to_string();
                batch.push(&["SET", key, value, "EX", seconds], "+OK\r\n");
            }
            Operation::Mix if turn % 10 == 9 => batch.push(&["SET", key, value], "+OK\r\n"),
            Operation::Get | Operation::Mix => batch.push(&["GET", key], &bulk(value)),
            Operation::Hset => batch.push(&["HSET", key, "field", value], ":0\r\n"),
            Operation::Count => batch.push(&["INCRBY", key, "0"], &format!(":{}\r\n", number + 1)),
            Operation::Lock => {
                let name = &format!("lock:{number}");
                batch.push(&["SET", name, "t", "NX", "PX", "10"], "+OK\r\n")
            }
            Operation::Transaction => {
                batch.push(&["MULTI"], "+OK\r\n");
                batch.push(&["SET", key, value], "+QUEUED\r\n");
                batch.push(&["GET", key], "+QUEUED\r\n");
                batch.push(&["EXEC"], &format!("*2\r\n+OK\r\n{}", bulk(value)));
            }
            Operation::Script => batch.push(&["EVALSHA", script_sha, "1", key], &bulk(value)),
            Operation::Range { elements } => {
                batch.push(&["LRANGE", key, "0", "-1"], &array(self.values(elements)));
            }
        }
    }

    fn values(&self, count: usize) -> impl ExactSizeIterator<Item = String> {
        (0..count).map(|number| self.value(number))
    }

    fn value(&self, number: usize) -> String {
        let digits = number.to_string();
        "v".repeat(self.value_bytes - digits.len()) + &digits
    }
}

/// All keys have the same length.
pub fn key(number: usize) -> String {
    format!("{KEY_PREFIX}{number:07}")
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation {
            Operation::Get => write!(out, "GET"),
            Operation::Set => write!(out, "SET"),
            Operation::SetExpiring => write!(out, "SET with EX"),
            Operation::Mix => write!(out, "Nine GETs to one SET"),
            Operation::Hset => write!(out, "HSET"),
            Operation::Lock => write!(out, "SET NX PX of a lock"),
            Operation::Count => write!(out, "INCRBY"),
            Operation::Transaction => write!(out, "MULTI, SET, GET and EXEC in one write"),
            Operation::Script => write!(out, "EVALSHA of a script that reads one key"),
            Operation::Range { elements } => write!(out, "LRANGE of {elements} elements"),
        }?;
        let Self { clients, depth, keys, value_bytes, resp3, .. } = self;
        let protocol = if *resp3 { " over RESP3" } else { "" };
        write!(out, "{protocol} (clients {clients}, depth {depth}, keys {keys}, ")?;
        write!(out, "values {value_bytes} bytes)")
    }
}
