//! What the guard tells a session to do with a command.

use std::{sync::Arc, time::Duration};

use super::Action;

/// What is to become of a command.
#[derive(Debug, Default)]
pub struct Plan {
    /// The error to answer with instead of running the command.
    pub refusal: Option<String>,
    pub rewrite: Option<Rewrite>,
    /// The most forceful finding.
    pub verdict: Option<Verdict>,
    /// The first `[[allow]]` entry that kept a rule from acting.
    pub exception: Option<UsedException>,
    pub watch_reply: bool,
}

impl Plan {
    /// Whether the command is to be sent as it is.
    #[inline]
    pub fn keeps_request(&self) -> bool {
        self.refusal.is_none() && matches!(self.rewrite, None | Some(Rewrite::AttachExpiry))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                refusal: None,
                rewrite: None,
                verdict: None,
                exception: None,
                watch_reply: false
            }
        )
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub rule: Arc<str>,
    pub action: Action,
    /// False in observe mode.
    pub enforced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rewrite {
    /// Answer KEYS by a SCAN walk.
    Walk(WalkLimits),
    /// Append `PX` with this many milliseconds.
    AppendExpiry(u64),
    /// Once the reply shows which keys were written, give them their policy's TTL.
    AttachExpiry,
    /// Send the same arguments under this name.
    Rename(&'static str),
    /// Send this number as the argument at this position.
    SetNumber { at: usize, number: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WalkLimits {
    pub timeout: Duration,
    pub result_bytes: usize,
    pub at_once: usize,
    /// The most keys with which KEYS itself may run.
    pub small_database: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UsedException {
    pub rule: Arc<str>,
    pub reason: Arc<str>,
}
