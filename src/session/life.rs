//! How a session ends: the client or the server hangs up, a limit is passed, or the proxy stops.

use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::{Context, HIGH_WATER, Session, Until, state::Framing};
use crate::{
    guard::{ConnectionEvent, Replies},
    resp::{ProtocolError, encode_error},
};

/// How long a blocking command may hold up a departed client's TTLs.
const BLOCKED_GRACE: Duration = Duration::from_millis(100);

/// The same for its later commands. They are dropped then, so a slow server must not look blocked.
const BLOCKED_GRACE_FOR_COMMANDS: Duration = Duration::from_secs(2);

/// A consumer of a busy queue gets its job within this time, and is closed between two commands.
const DRAIN_GRACE: Duration = Duration::from_millis(300);

const UNANSWERED_AFTER: Duration = Duration::from_secs(60);

const CLOSED_BY_SERVER: &str = "closed by the server";

#[derive(Debug, Default)]
pub struct Life {
    stage: Stage,
    /// When the client closed its side.
    pub(super) eof_at: Option<Instant>,
    pub(super) commands: u64,
    is_established: bool,
    /// How many of the last commands were certainly never sent, once the session has ended.
    pub(super) unsent: u16,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Stage {
    #[default]
    Open,
    /// The proxy is stopping, and closes the client between two commands.
    Draining,
    /// Further input is ignored. The error is sent once the earlier commands are answered.
    Closing(Option<ProtocolError>),
    /// With the reason that the audit log gives.
    Ended(&'static str),
}

impl Life {
    #[inline]
    pub fn takes_requests(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Draining)
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open && self.eof_at.is_none()
    }

    #[inline]
    pub fn has_not_ended(&self) -> bool {
        !matches!(self.stage, Stage::Ended(_))
    }

    pub fn stop_input(&mut self, error: Option<ProtocolError>) {
        if self.takes_requests() {
            self.stage = Stage::Closing(error);
        }
    }
}

impl Session {
    /// The client has sent all that it will. Complete commands still run, and are answered.
    pub fn handle_client_eof(&mut self, now: Instant) {
        self.life.eof_at.get_or_insert(now);
    }

    /// The proxy is stopping.
    pub fn handle_drain(&mut self) {
        if self.life.stage == Stage::Open {
            self.life.stage = Stage::Draining;
        }
    }

    /// The connection has been half-closed, as [`wants_half_close`](Self::wants_half_close) asked.
    pub fn handle_half_close(&mut self) {
        self.life.stop_input(None);
        (self.input, self.pause, self.state.is_pinned) = (BytesMut::new(), None, true);
    }

    /// The connection that held the client's state, or its commands, has closed.
    pub fn handle_server_eof(&mut self) {
        if matches!(self.life.stage, Stage::Closing(_)) {
            // The server has run these commands, and their TTLs follow on another connection.
            self.held_from = None;
        }
        match self.life.stage {
            Stage::Closing(Some(error)) if self.is_idle() => {
                self.end_with_error("protocol error", &error.text())
            }
            _ if self.life.takes_requests() && self.life.eof_at.is_none() => {
                self.end(CLOSED_BY_SERVER)
            }
            _ => self.end("closed by the client"),
        }
    }

    /// More is buffered than may be. The client is told, unless it could take `error` for the reply
    /// to a command that may have run.
    pub fn handle_overflow(&mut self, error: &str) {
        let can_tell = self.is_idle() && self.output.is_empty() && !self.frame.has_begun();
        (self.output, self.held_from) = (BytesMut::new(), None);
        if can_tell {
            encode_error(&mut self.output, error.as_bytes());
        }
        self.end("over a buffer limit");
    }

    /// Ends a session that has sent nothing since its last reply.
    pub fn end_with_error(&mut self, reason: &'static str, error: &[u8]) {
        encode_error(&mut self.output, error);
        self.end(reason);
    }

    /// Ends the session, with the reason that the audit log will give.
    pub fn end(&mut self, reason: &'static str) {
        if self.ending().is_none() {
            self.life.stage = Stage::Ended(reason);
            let unsent = if self.batch.is_exclusive { 0 } else { self.batch.replies };
            self.life.unsent = unsent.try_into().unwrap_or(u16::MAX);
        }
        (self.input, self.partial, self.pause) = (BytesMut::new(), None, None);
        (self.batch, self.walk, self.deletes) = Default::default();
    }

    /// Call every few milliseconds while [`wants_tick`](Self::wants_tick).
    pub fn handle_tick(&mut self, cx: &mut Context) {
        self.start_walk_in_turn(cx);
    }

    /// Call once a second, from about a second after the client has connected.
    pub fn handle_sweep(&mut self, cx: &mut Context) {
        self.report_long_wait(cx);
        self.send_checkpoint_if_overdue(cx);
        self.end_if_never_answered(cx.now);
        if self.client().replies == Replies::Uncounted && !self.client().in_transaction {
            self.hand_over_ttls(cx);
        }
        if !std::mem::replace(&mut self.life.is_established, true) {
            self.report_connection(ConnectionEvent::Established, cx);
        }
    }

    /// Call once, last. Reports the commands whose outcome will never be known.
    pub fn handle_close(&mut self, has_client: bool, cx: &mut Context) {
        self.discard_if_never_executed(cx);
        self.abandon_commands(cx);
        self.abandon_ttls(has_client, cx);
        if has_client {
            let Life { commands, is_established: was_established, .. } = self.life;
            self.report_connection(ConnectionEvent::Closed { commands, was_established }, cx);
        }
    }

    pub fn report_connection(&mut self, event: ConnectionEvent, cx: &mut Context) {
        cx.policy.identify(&mut self.state.client);
        cx.policy.judge_connection(self.client(), event, cx.now, cx.observer);
    }

    /// Unread replies never stop requests, since clients write whole pipelines before they read.
    #[inline]
    pub fn wants_requests(&self) -> bool {
        let is_full_before_login =
            !self.state.is_logged_in && self.pause.is_some() && self.input.len() > HIGH_WATER;
        let is_drained = self.life.stage == Stage::Draining && self.is_between_requests();
        self.life.eof_at.is_none() && !(is_full_before_login || is_drained)
    }

    /// Whether something depends on the time alone.
    #[inline]
    pub fn wants_tick(&self) -> bool {
        !self.life.is_open() || matches!(self.pause, Some(Until::Time(_))) || self.walk.is_some()
    }

    /// Whether the server should see the client hang up. It then sends what it still has and closes.
    /// That ends a blocking command, which would otherwise take a job that nobody receives.
    pub fn wants_half_close(&self, now: Instant) -> bool {
        let blocked_for = self.blocked_since().map(|since| now.saturating_duration_since(since));
        let has_sent_all = self.pause.is_none() && self.batch.is_empty();
        match (self.life.eof_at, blocked_for) {
            (Some(_), Some(time)) if has_sent_all => self.ttls.is_none() || time >= BLOCKED_GRACE,
            (Some(_), Some(time)) => time >= BLOCKED_GRACE_FOR_COMMANDS,
            (None, Some(time)) => self.life.stage == Stage::Draining && time >= DRAIN_GRACE,
            (_, None) => self.is_done(),
        }
    }

    /// Why the session is over, once it is. What [`output`](Self::output) holds is still due.
    #[inline]
    pub fn ending(&self) -> Option<&'static str> {
        if let Stage::Ended(reason) = self.life.stage { Some(reason) } else { None }
    }

    /// Whether the server closed the connection on a command that it had not answered.
    pub fn was_cut_off(&self) -> bool {
        self.ending() == Some(CLOSED_BY_SERVER) && !self.is_idle()
    }

    /// A session with state on its connection ends only when the server has closed that.
    #[inline]
    pub(super) fn end_if_done(&mut self, cx: &Context) {
        if self.life.is_open() {
            return;
        }
        if self.life.stage == Stage::Draining && self.is_between_requests() && self.is_idle() {
            self.handle_client_eof(cx.now);
        }
        if self.is_done() && self.can_change_connection() {
            self.handle_server_eof();
        }
    }

    /// The server may keep refusing to turn replies on, and an error that came as several frames can
    /// swallow later replies.
    fn end_if_never_answered(&mut self, now: Instant) {
        let may_be_lost = self.client().replies == Replies::Off
            || (self.state.framing != Framing::Sound && self.life.eof_at.is_some());
        if may_be_lost
            && self.in_flight.front().is_some_and(|head| now > head.sent_at + UNANSWERED_AFTER)
        {
            self.end("a reply from the server never came");
        }
    }

    fn is_done(&self) -> bool {
        let has_more_input = self.life.takes_requests() && self.life.eof_at.is_none();
        !has_more_input && self.pause.is_none() && self.is_idle() && self.batch.is_empty()
    }

    /// Whether taking no more requests would cut neither a command nor a transaction short. A
    /// blocked client is still read, to notice if it hangs up.
    fn is_between_requests(&self) -> bool {
        self.input.is_empty() && !self.client().in_transaction && self.blocked_since().is_none()
    }

    /// Set if the next reply depends on another client, and so may never come.
    fn blocked_since(&self) -> Option<Instant> {
        let head = self.in_flight.front()?;
        (head.may_block && !self.transaction.is_open()).then_some(head.sent_at)
    }
}
