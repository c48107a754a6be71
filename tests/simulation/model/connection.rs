//! What the server ties to a connection.

use std::{collections::BTreeSet, time::Duration};

use super::{Access, Cause, User};

#[derive(Debug, Default)]
pub struct Connection {
    /// Requests that have not run yet.
    pub input: Vec<u8>,
    /// Replies that have not been written to the socket.
    pub output: Vec<u8>,
    pub closed: Option<Cause>,
    /// `None` until it has logged in.
    pub user: Option<User>,
    pub db: usize,
    pub is_resp3: bool,
    pub name: Option<String>,
    pub transaction: Option<Transaction>,
    pub watched: Vec<(usize, String)>,
    pub channels: BTreeSet<String>,
    pub blocked: Option<Blocked>,
    pub(super) library: String,
    /// What MODULE.KEEP was given. RESET does not clear it.
    pub(super) kept: Option<String>,
    pub(super) is_watch_broken: bool,
    pub(super) replies: Replies,
    /// How many writes the server had made after this connection's last one.
    pub(super) offset: u64,
    pub(super) used_at: Duration,
}

#[derive(Debug, Default)]
pub struct Transaction {
    pub(super) queued: Vec<Vec<String>>,
    pub(super) is_aborted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Blocked {
    /// CLIENT PAUSE holds the first command in the input.
    Paused,
    Pop(String),
    Wait(Option<Duration>),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Replies {
    #[default]
    On,
    Off,
    /// CLIENT REPLY SKIP is running.
    SkipNext,
    Skip,
}

impl Connection {
    pub(super) fn new(access: Access, now: Duration) -> Self {
        let user = match access {
            Access::Open => Some(User::Default),
            Access::Password => None,
            Access::Certificate => Some(User::App),
        };
        Self { user, used_at: now, ..Self::default() }
    }

    pub fn is_silent(&self) -> bool {
        self.replies != Replies::On
    }

    /// Whether its open transaction has queued a RENAME of another key to this one.
    pub fn renames_to(&self, key: &str) -> bool {
        let mut queued = self.transaction.iter().flat_map(|it| &it.queued);
        queued.any(|words| words[0] == "RENAME" && words[1] != key && words[2] == key)
    }

    pub fn is_subscriber(&self) -> bool {
        !self.is_resp3 && !self.channels.is_empty()
    }

    /// Whether it has state that no replay of a login could give to another connection.
    pub fn has_state(&self) -> bool {
        self.transaction.is_some()
            || self.blocked.is_some()
            || self.kept.is_some()
            || !(self.watched.is_empty() && self.channels.is_empty())
    }

    pub(super) fn is_ready(&self) -> bool {
        self.closed.is_none() && self.blocked.is_none()
    }

    pub(super) fn end_command(&mut self) {
        self.replies = match self.replies {
            Replies::SkipNext => Replies::Skip,
            Replies::Skip => Replies::On,
            replies => replies,
        };
    }

    /// Clears the watches too.
    pub(super) fn end_transaction(&mut self) -> Option<Transaction> {
        self.unwatch();
        self.transaction.take()
    }

    pub(super) fn unwatch(&mut self) {
        self.watched.clear();
        self.is_watch_broken = false;
    }
}
