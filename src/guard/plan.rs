//! What the guard tells a session to do with a command.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;

use super::Action;

/// What is to become of a command.
#[derive(Debug, Default)]
pub struct Plan {
    /// The command, and all behind it, wait until then. The rest of the plan applies afterwards.
    pub delay_until: Option<Instant>,
    /// The error to answer with instead of running the command.
    pub refusal: Option<String>,
    /// Close the client instead of running the command, after the earlier replies and any refusal.
    pub disconnects: bool,
    /// The request to send instead. Only its keys differ, and the plan then has no rewrite.
    pub replacement: Option<BytesMut>,
    pub rewrite: Option<Rewrite>,
    /// The most forceful finding.
    pub verdict: Option<Verdict>,
    /// The first `[[allow]]` entry that kept a rule from acting.
    pub exception: Option<UsedException>,
    pub watch_reply: bool,
}

impl Plan {
    /// Whether the command is not to run at all.
    #[inline]
    pub fn stops_command(&self) -> bool {
        self.refusal.is_some() || self.disconnects
    }

    /// Whether the command is to be sent at once, and as it is.
    #[inline]
    pub fn keeps_request(&self) -> bool {
        !self.stops_command()
            && self.delay_until.is_none()
            && self.replacement.is_none()
            && matches!(self.rewrite, None | Some(Rewrite::AttachExpiry))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                delay_until: None,
                refusal: None,
                disconnects: false,
                replacement: None,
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
