//! What the server tells the checks. Every key and channel ends in the number of its owner.

use std::time::Duration;

use super::{User, scripts};

/// Clients give their keys at least this TTL, and policies less.
pub const APP_TTL: Duration = Duration::from_hours(2);

#[derive(Debug)]
pub enum Record {
    /// A command has come that only this client, and never the proxy, would send.
    Used { connection: usize, owner: usize, name: String },
    /// A client's write has run. `offset` counts the server's writes, up to the connection's last.
    Wrote { connection: usize, owner: usize, write: Write, offset: u64 },
    /// A command has deleted a key, which no earlier command of its transaction had written.
    Deleted { db: usize, key: String, dump: String },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    pub user: Option<User>,
    pub db: usize,
    pub command: String,
}

/// Why a connection has closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The peer has closed its side, or sent QUIT.
    HungUp,
    Killed,
    Timeout,
    OutputLimit,
    Full,
}

/// The number after the last colon, as in `cache:a:3` and `jobs:3.17`.
pub fn owner_of(key: &str) -> Option<usize> {
    key.rsplit_once(':')?.1.split('.').next()?.parse().ok()
}

/// The client that must have sent this command, if the proxy never sends one like it.
pub fn sender_of(words: &[&str]) -> Option<usize> {
    match *words {
        ["PEXPIRE", _, millis, ..] if millis.parse().is_ok_and(is_policy_ttl) => None,
        ["PTTL" | "PERSIST" | "DUMP" | "KEYS" | "LLEN" | "TYPE" | "ECHO", ..] => None,
        ["EVAL", script, ..] if scripts::is_the_proxys(script) => None,
        ["EVAL" | "EVALSHA", _, _, key, ..] | [_, key, ..] => owner_of(key),
        _ => None,
    }
}

/// A write as the checks compare it: without the expiry that SET may gain, and with no long word.
pub fn summary(words: &[&str]) -> String {
    let kept = if words.first() == Some(&"SET") { 3 } else { words.len() };
    let mut summary = String::with_capacity(48);
    for word in words.iter().take(kept) {
        summary.push_str(&word[..word.len().min(24)]);
        summary.push(' ');
    }
    summary
}

fn is_policy_ttl(millis: u64) -> bool {
    Duration::from_millis(millis) < APP_TTL
}
