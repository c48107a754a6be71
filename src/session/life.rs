//! How far a session is from its end, and when the server is told that its client has hung up.

use std::time::{Duration, Instant};

use crate::resp::ProtocolError;

/// A client that closes after waiting this long for a reply has given up. One that closes sooner has
/// only finished sending, and expects its commands to run.
pub const GIVES_UP_AFTER: Duration = Duration::from_millis(200);

/// How long a blocking command may hold up what the proxy has yet to send for a departed client.
/// It is short, because a job that the command takes meanwhile is lost.
const BLOCKED_GRACE: Duration = Duration::from_millis(100);

/// How long any other command may. What is unsent is dropped then, so a slow server must not look
/// paused.
const SILENT_GRACE: Duration = Duration::from_secs(2);

/// A consumer of a busy queue gets its job within this time, and is closed between two commands.
const DRAIN_GRACE: Duration = Duration::from_millis(300);

pub const CLOSED_BY_CLIENT: &str = "closed by the client";

#[derive(Debug, Default)]
pub struct Life {
    pub stage: Stage,
    /// When the client closed its side, and whether it had given up waiting.
    eof: Option<(Instant, bool)>,
    /// When a byte last came from the client or went to it. Here and below, pushes do not count
    /// while a command blocks.
    pub client_active_at: Option<Instant>,
    /// When a byte last came from the server, perhaps for the proxy's own sake.
    pub server_active_at: Option<Instant>,
    pub commands: u64,
    pub is_established: bool,
    /// It has ended for want of a server.
    pub has_failed: bool,
}

/// A reason is the one that the audit log gives.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Open,
    /// The proxy is stopping, and closes the client between two commands.
    Draining,
    /// Further input is ignored. The error is sent once the earlier commands are answered.
    Closing(&'static str, Option<ProtocolError>),
    /// The server has been told that the client has hung up, and sends what it still has.
    HungUp(&'static str, Option<ProtocolError>),
    Ended(&'static str),
}

/// What the router has to know of a session's [`Stage`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// The server should see the client hang up. That ends a command that is blocked or paused, which
    /// would otherwise take a job that nobody receives, or run beside its retry.
    HangingUp,
    /// With whether the client has yet to be sent its last replies.
    Ended {
        has_output: bool,
    },
}

impl Life {
    #[inline]
    pub fn takes_requests(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Draining)
    }

    /// Whether commands can still be sent.
    #[inline]
    pub fn is_running(&self) -> bool {
        !matches!(self.stage, Stage::HungUp(..) | Stage::Ended(_))
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open) && self.eof.is_none()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    pub fn expects_input(&self) -> bool {
        self.takes_requests() && self.eof.is_none()
    }

    #[inline]
    pub fn eof_at(&self) -> Option<Instant> {
        self.eof.map(|(at, _)| at)
    }

    #[inline]
    pub fn phase(&self, hangs_up: bool, has_output: bool) -> Phase {
        match self.stage {
            Stage::Ended(_) => Phase::Ended { has_output },
            _ if hangs_up => Phase::HangingUp,
            _ => Phase::Running,
        }
    }

    /// With `is_waiting`, the server has yet to begin answering a command.
    pub fn note_eof(&mut self, is_waiting: bool, now: Instant) {
        let has_given_up =
            is_waiting && self.client_active_at.is_some_and(|at| now >= at + GIVES_UP_AFTER);
        self.eof.get_or_insert((now, has_given_up));
    }

    pub fn stop_input(&mut self, reason: &'static str, error: Option<ProtocolError>) {
        if self.takes_requests() {
            self.stage = Stage::Closing(reason, error);
        }
    }

    /// The reason and the last error of a session that ends of its own accord.
    pub fn own_ending(&self) -> (&'static str, Option<ProtocolError>) {
        match self.stage {
            Stage::Closing(reason, error) | Stage::HungUp(reason, error) => (reason, error),
            Stage::Ended(reason) => (reason, None),
            Stage::Open | Stage::Draining => (CLOSED_BY_CLIENT, None),
        }
    }

    /// When to pass the hang-up on, while the server has yet to begin answering a command.
    pub fn hang_up_at(
        &self,
        asked_at: Instant,
        is_blocked: bool,
        has_unsent: bool,
    ) -> Option<Instant> {
        let grace = match self.eof {
            None if is_blocked && self.stage == Stage::Draining => DRAIN_GRACE,
            None => return None,
            _ if !has_unsent => Duration::ZERO,
            _ if is_blocked => BLOCKED_GRACE,
            Some((_, true)) => GIVES_UP_AFTER,
            _ => SILENT_GRACE,
        };
        let active_at = self.client_active_at.max(self.server_active_at);
        Some(active_at.map_or(asked_at, |at| at.max(asked_at)) + grace)
    }
}
