//! One client's conversation, as a state machine with no sockets and no clock.
//!
//! Bytes and answers enter by `handle_*`; the caller then drains [`Session::output`] to the client,
//! [`Session::upstream`] to the server, and [`Session::poll_question`] to a side connection.
//!
//! Every command that is sent joins one queue, and each reply belongs to its head. All else rests
//! on one move: where a command must know the state that earlier ones leave, the session stops
//! taking requests until that queue is empty.

mod buffer;
mod context;
mod expiry;
mod in_flight;
mod lane;
mod limits;
mod observer;
mod question;
mod refusal;
mod replies;
mod reporting;
mod requests;
mod routine;
mod sharing;
mod state;
mod subscriptions;
mod transaction;
mod walk;

pub use context::{Addresses, Context, Shared, WorkerState};
pub use lane::{Lane, LaneBroken};
pub use limits::Limits;
pub use observer::{AuditLevel, Counters, Exchange, Observer};
pub use question::{Question, Response};
pub use sharing::{LaneKey, ServerId};

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;

use self::{
    expiry::Expiries,
    in_flight::{Errand, InFlight},
    refusal::Refusals,
    replies::PartialFrame,
    sharing::Sharing,
    state::State,
    walk::Walk,
};
use crate::{
    guard::Client,
    resp::{ProtocolError, ReplyScanner, RequestReader, encode_error},
};

/// Past this many unsent bytes, the side that produces them is not read.
const HIGH_WATER: usize = 256 * 1024;

/// How long a blocking command may hold up the rest of a departed client's work.
const BLOCKED_GRACE: Duration = Duration::from_millis(100);

const CLOSED_BY_SERVER: &str = "closed by the server";

#[derive(Debug)]
pub struct Session {
    client: Client,
    state: State,
    addresses: Arc<dyn Addresses>,

    reader: RequestReader,
    /// Requests that have not been taken yet.
    input: BytesMut,
    input_end: Option<InputEnd>,
    /// When the client closed its side.
    eof_at: Option<Instant>,
    pause: Option<Until>,
    upstream: BytesMut,

    in_flight: InFlight,
    /// The commands of the open transaction.
    queued: InFlight,

    scanner: ReplyScanner,
    frame: PartialFrame,
    output: BytesMut,
    /// While TTLs are owed, only this much of the output may be sent.
    releasable: Option<usize>,

    refusals: Refusals,
    sharing: Sharing,
    expiries: Option<Box<Expiries>>,
    walk: Option<Box<Walk>>,
    question: Option<Question>,
    response: Option<Response>,
    ending: Option<&'static str>,
}

/// What ends a pause in taking requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Until {
    /// Every command is answered and every TTL attached.
    Idle,
    /// The question has been answered.
    Response,
    /// The requests taken so far have been sent.
    Sent,
}

/// Why whatever else the client sends is ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum InputEnd {
    Closed,
    Invalid(ProtocolError),
}

impl Session {
    /// With `needs_password`, the client is turned away if the server would let it in without one.
    pub fn new(
        client: Client,
        addresses: Arc<dyn Addresses>,
        needs_password: bool,
        now: Instant,
    ) -> Self {
        let mut session = Self {
            state: State::new(&client),
            client,
            addresses,
            reader: RequestReader::default(),
            input: BytesMut::new(),
            input_end: None,
            eof_at: None,
            pause: None,
            upstream: BytesMut::new(),
            in_flight: InFlight::default(),
            queued: InFlight::default(),
            scanner: ReplyScanner::default(),
            frame: PartialFrame::default(),
            output: BytesMut::new(),
            releasable: None,
            refusals: Refusals::default(),
            sharing: Sharing::new(now),
            expiries: None,
            walk: None,
            question: None,
            response: None,
            ending: None,
        };
        if needs_password {
            session.run_errand(Errand::ProtectedMode, &[b"HELLO"], now);
            session.pause = Some(Until::Idle);
        }
        session
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The client has sent all that it will. Complete commands still run, and are answered.
    pub fn handle_client_eof(&mut self, cx: &mut Context) {
        self.eof_at.get_or_insert(cx.now);
        self.abandon_if_blocked(cx);
    }

    pub fn handle_upstream_eof(&mut self) {
        if let Some(InputEnd::Invalid(error)) = self.input_end
            && self.is_upstream_finished()
        {
            encode_error(&mut self.output, &error.text());
            return self.end("protocol error");
        }
        self.end(if self.input_end.is_some() || self.eof_at.is_some() {
            "closed by the client"
        } else {
            CLOSED_BY_SERVER
        });
    }

    /// The proxy is shutting down. Hangs up once that cuts neither a command nor a transaction
    /// short, and says whether this call did. Call again as the session moves on.
    pub fn handle_drain(&mut self, cx: &mut Context) -> bool {
        let stops = self.eof_at.is_none() && self.is_between_requests() && self.is_idle();
        if stops {
            self.handle_client_eof(cx);
        }
        stops
    }

    /// More is buffered than may be. The client is told, unless it could take `error` for the reply
    /// to a command that may have run.
    pub fn handle_overflow(&mut self, error: &str) {
        if self.is_idle() && self.output.is_empty() && !self.frame.has_begun() {
            encode_error(&mut self.output, error.as_bytes());
        } else {
            (self.output, self.releasable) = (BytesMut::new(), None);
        }
        self.end("over a buffer limit");
    }

    /// Ends the session, with the reason that the audit log will give.
    pub fn end(&mut self, reason: &'static str) {
        self.ending.get_or_insert(reason);
        (self.input, self.input_end) = (BytesMut::new(), Some(InputEnd::Closed));
    }

    /// Call a few times a second.
    pub fn handle_tick(&mut self, cx: &mut Context) {
        self.abandon_if_blocked(cx);
        self.report_long_wait(cx);
    }

    /// Call once, last. Reports the commands whose outcome will never be known.
    pub fn handle_close(&mut self, cx: &mut Context) {
        self.abandon_all(cx);
    }

    /// Goes on with whatever was waiting, and says whether anything was. Call after sending
    /// [`upstream`](Self::upstream).
    #[inline]
    pub fn resume(&mut self, cx: &mut Context) -> bool {
        if self.in_flight.is_empty() {
            self.settle_expiries(cx);
            self.state.correct_forecast(&mut self.client);
        }
        let over = match self.pause {
            Some(Until::Idle) => self.is_idle(),
            Some(Until::Sent) => self.upstream.is_empty(),
            Some(Until::Response) | None => false,
        };
        if over {
            self.pause = None;
            self.take_buffered(cx);
        }
        over
    }

    /// What may be sent to the client now.
    #[inline]
    pub fn output(&self) -> &[u8] {
        &self.output[..self.releasable.unwrap_or(self.output.len())]
    }

    #[inline]
    pub fn advance_output(&mut self, sent: usize) {
        buffer::consume(&mut self.output, sent);
        self.releasable = self.releasable.map(|releasable| releasable - sent);
    }

    /// Unread replies never stop requests: clients write whole pipelines before they read.
    pub fn wants_requests(&self) -> bool {
        let hoards_before_login =
            !self.state.logged_in && self.pause.is_some() && self.input.len() > HIGH_WATER;
        self.eof_at.is_none() && self.upstream.len() < HIGH_WATER && !hoards_before_login
    }

    /// For a slow reader the backlog stays in Redis, as it would without a proxy.
    pub fn wants_replies(&self) -> bool {
        self.output().len() < HIGH_WATER && !self.is_on_lane()
    }

    /// Whether the client's own connection should now be half-closed.
    pub fn is_upstream_finished(&self) -> bool {
        let done = match self.input_end {
            Some(InputEnd::Invalid(_)) => self.is_idle(),
            _ => {
                self.eof_at.is_some()
                    && (self.is_idle() || !(self.tracks_expiries() || self.is_on_lane()))
            }
        };
        done && self.pause.is_none() && self.upstream.is_empty()
    }

    /// Why the session is over, once it is. What [`output`](Self::output) holds is still due.
    pub fn ending(&self) -> Option<&'static str> {
        self.ending
    }

    /// Whether the server closed the connection on a command that it had not answered.
    pub fn was_cut_off(&self) -> bool {
        self.ending == Some(CLOSED_BY_SERVER) && !self.in_flight.is_empty()
    }

    /// Whether taking no more requests would cut neither a command nor a transaction short. A
    /// blocked client is still read, to notice if it hangs up.
    pub fn is_between_requests(&self) -> bool {
        self.input.is_empty() && !self.client.in_transaction && !self.is_blocked()
    }

    /// Whether every command is answered and every TTL attached.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.releasable.is_none()
    }

    /// The bytes held for this client.
    #[inline]
    pub fn buffered(&self) -> usize {
        let buffers =
            self.input.len() + self.upstream.len() + self.output.len() + self.frame.kept();
        let queues = self.in_flight.bytes() + self.queued.bytes() + self.refusals.bytes();
        buffers + queues + self.reader.bytes() + self.walk.as_ref().map_or(0, |walk| walk.bytes())
    }

    /// Frees every buffer that is empty.
    pub fn trim(&mut self) {
        [&mut self.input, &mut self.upstream, &mut self.output]
            .into_iter()
            .for_each(buffer::shrink);
        self.reader.trim();
        self.in_flight.trim();
        self.queued.trim();
        self.refusals.trim();
        self.expiries.take_if(|expiries| expiries.is_unused());
    }

    /// Whether the next reply depends on another client, and so may never come.
    fn is_blocked(&self) -> bool {
        self.in_flight.front().is_some_and(|head| head.may_block) && !self.state.in_transaction
    }

    /// Redis drops a blocked client that hangs up, or it would hand an element to nobody.
    fn abandon_if_blocked(&mut self, cx: &mut Context) {
        let waited =
            self.in_flight.front().map(|head| cx.now.saturating_duration_since(head.sent_at));
        if self.eof_at.is_some() && self.is_blocked() && waited >= Some(BLOCKED_GRACE) {
            self.end("closed by the client");
        }
    }
}

#[cfg(test)]
mod tests;
