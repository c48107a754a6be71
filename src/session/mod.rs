//! One client, as a state machine with no sockets, no clock and no server connection of its own.
//!
//! Requests enter by [`Session::handle_requests`]. Each is judged, and what is to be sent for it joins
//! the next [`Request`]. The caller sends that on a connection that its [`Placement`] allows and that
//! has the session's [`Profile`], and gives the replies to [`Session::handle_replies`]. Everything else
//! that can happen is an [`Event`]. After any input the caller calls [`Session::advance`], and acts on
//! the [`Status`].
//!
//! Every command that is sent joins one queue, and each reply belongs to its head. Where a command
//! depends on the outcome of earlier ones, or on a procedure, the session pauses and later takes the
//! same command again.

mod addresses;
mod batch;
mod buffer;
mod decision;
mod events;
mod frames;
mod held;
mod in_flight;
mod judge;
mod life;
mod outcomes;
mod output;
mod pipeline;
mod refusal;
mod replies;
mod reporting;
mod requests;
mod runner;
mod schedule;
mod state;
mod subscriptions;
mod transaction;
mod ttl;
mod wait;

pub use addresses::Addresses;
pub(crate) use batch::{Needs, Placement, Request};
pub(crate) use events::{Ending, Event};
pub(crate) use life::Phase;
pub use refusal::fixed_refusal;
pub(crate) use schedule::Backlog;
pub use state::ClientState;
pub(crate) use state::Profile;

pub use crate::procedure::{
    AuditLevel, Context, Counters, Exchange, KeyCopy, Limits, Observer, Pace, Shared, Task,
    TaskResult, Traffic, UndoRules, WorkerState,
};

use std::{sync::Arc, time::Instant};

use self::{
    decision::Decision, frames::Frames, held::HeldWrites, life::Life, outcomes::Outcomes,
    output::Output, pipeline::Pipeline, replies::Receiver, requests::Input, runner::Runner,
};
use crate::{
    guard::Client,
    procedure::{Framing, FramingCheck},
};

/// Past this many unsent bytes, the side that produces them is not read.
pub(crate) const HIGH_WATER: usize = 256 * 1024;

/// An idle session owns no buffer: each is freed as soon as it is empty.
#[derive(Default)]
pub struct Session {
    input: Input,
    /// What has been decided for the request at the start of the input, while that is paused.
    decided: Option<Box<Decision>>,
    held: Option<Box<HeldWrites>>,
    pipeline: Pipeline,
    runner: Runner,
    frames: Frames,
    output: Output,
    life: Life,
    traffic: Traffic,
    addresses: Option<Arc<dyn Addresses>>,
}

/// What a session needs of its surroundings.
pub(crate) struct Status {
    pub phase: Phase,
    /// The bytes that it holds.
    pub buffered: usize,
    pub wants_requests: bool,
    pub wants_replies: bool,
    /// It can go on once its request has been taken.
    pub is_paused: bool,
    /// When to advance it again, if nothing else happens.
    pub deadline: Option<Instant>,
    /// No command is unanswered, and none is waiting to be sent.
    pub is_idle: bool,
    /// Nothing has been sent that is unanswered, and any connection with its profile would do.
    pub can_change_connection: bool,
    /// Its connection could carry the procedures that it leaves behind.
    pub can_run_procedures: bool,
    pub backlog: Backlog,
    /// A WAIT would have to ask a connection other than its own.
    pub has_writes_elsewhere: bool,
}

/// Why no request is taken, and so what ends that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pause {
    /// Until every command is answered, and every procedure that it must wait for has finished.
    Unsettled,
    /// Until the batch has been taken.
    Unsent,
    /// By a rule, until this time or until the policy with this fingerprint is replaced.
    Delayed { until: Instant, policy: u64 },
}

impl Session {
    pub fn new(client: Client, addresses: Option<Arc<dyn Addresses>>) -> Self {
        Self { pipeline: Pipeline::new(ClientState::new(client)), addresses, ..Self::default() }
    }

    /// A session without a client, which runs procedures with that client's login and database.
    pub(crate) fn background(client: &Client) -> Self {
        let Client { user, credentials, was_reset, node, .. } = client.clone();
        let client = Client {
            user,
            credentials,
            was_reset,
            node,
            db: client.db.or(Some(0)),
            ..Client::new(0, None)
        };
        let mut session = Self::new(client, None);
        (session.pipeline.state.is_logged_in, session.runner) = (true, Runner::background());
        session
    }

    pub(crate) fn state(&self) -> &ClientState {
        &self.pipeline.state
    }

    /// Takes the next bytes of the replies to its requests, and of what its own connection pushes.
    #[inline]
    pub(crate) fn handle_replies(&mut self, bytes: &[u8], cx: &mut Context) {
        let blocked_with = self.is_blocked().then(|| self.pipeline.in_flight.len());
        let Self { frames, pipeline, output, runner, traffic, addresses, .. } = self;
        let addresses = addresses.as_deref();
        let mut receiver = Receiver { frames, pipeline, output, runner, traffic, addresses };
        if self.life.has_ended() || receiver.read(bytes, cx).is_err() {
            self.pipeline.is_closed = true;
            self.end("the server's reply is not RESP");
        }
        // Pushes go on while a command blocks, and must not put off a hang-up.
        if blocked_with != Some(self.pipeline.in_flight.len()) {
            self.life.server_active_at = Some(cx.now);
        }
    }

    /// Goes on with whatever was waiting, as far as it can.
    #[inline]
    pub(crate) fn advance(&mut self, cx: &mut Context) {
        while self.life.is_running() {
            self.settle(cx);
            let was_preparing = self.runner.is_preparing();
            self.runner.poll(&mut self.pipeline, self.life.eof_at(), cx);
            if was_preparing && !self.runner.is_preparing() {
                continue;
            }
            match self.input.pause {
                // A client that has left is sent no command that a rule delays.
                Some(Pause::Delayed { .. }) if self.life.eof_at().is_some() => self.drop_input(),
                Some(Pause::Unsettled) if self.is_settled() => {}
                Some(Pause::Unsent) if self.pipeline.batch.is_empty() => {}
                Some(Pause::Delayed { until, .. }) if cx.now >= until || !self.life.is_open() => {}
                _ => break,
            }
            self.input.pause = None;
            self.take_buffered(cx);
        }
        self.end_if_done(cx);
    }

    /// What the next request needs of a connection, if there is one.
    #[inline]
    pub(crate) fn peek_request(&self, cx: &Context) -> Option<Needs> {
        // A reply from another connection must not land in the middle of a push.
        let is_between_frames = !self.frames.has_begun();
        let may_share = is_between_frames && self.output.is_empty() && self.life.is_open();
        let needs = (!self.pipeline.batch.is_empty()).then(|| self.pipeline.needs(may_share, cx));
        needs.filter(|needs| is_between_frames || needs.placement != Placement::EarlierWrites)
    }

    /// With `is_shared`, it goes on a connection other than the client's own.
    #[inline]
    pub(crate) fn take_request(&mut self, is_shared: bool) -> Request {
        self.pipeline.take_request(is_shared)
    }

    /// Lets `write` send what is due to the client. It returns how much it sent.
    #[inline]
    pub(crate) fn transmit(&mut self, now: Instant, write: impl FnOnce(&[u8]) -> usize) {
        let sent = write(self.output.due());
        if sent > 0 {
            // A blocked command's reply can only have been kept waiting by a full output.
            if !self.is_blocked() || self.output.is_full() {
                self.life.client_active_at = Some(now);
            }
            self.output.advance(sent);
            self.traffic.bytes_out += sent as u64;
        }
    }

    /// Lets `splice` move up to so many bytes of a string from the server straight to the client, if
    /// one is under way. It returns how many it moved, and so does this.
    #[inline]
    pub(crate) fn splice(&mut self, cx: &Context, splice: impl FnOnce(usize) -> usize) -> usize {
        // What the client has no room for comes back as replies, and is buffered.
        let most = self.frames.skippable().min(cx.spare_bytes());
        if most == 0 || !self.output.is_clear() || self.life.has_ended() {
            return 0;
        }
        let moved = splice(most);
        if moved > 0 {
            self.frames.skip(moved);
            self.traffic.bytes_out += moved as u64;
            self.life.client_active_at = Some(cx.now);
        }
        moved
    }

    /// The caller uses a few fields, and the others are then never computed.
    #[inline(always)]
    pub(crate) fn status(&self, now: Instant) -> Status {
        let (pipeline, hang_up_at) = (&self.pipeline, self.hang_up_at());
        let delayed_to = match self.input.pause {
            Some(Pause::Delayed { until, .. }) => Some(until),
            _ => None,
        };
        let [hang_up, stall] = [hang_up_at, self.stalls_at()].map(|at| at.filter(|&at| at > now));
        let times = [delayed_to, self.runner.deadline(now), hang_up, stall];
        let is_between_replies = pipeline.has_sent_nothing() && !self.frames.has_begun();
        Status {
            phase: self.life.phase(hang_up_at.is_some_and(|at| at <= now), self.output.has_due()),
            buffered: self.input.bytes()
                + self.held.as_ref().map_or(0, |held| held.bytes())
                + pipeline.bytes()
                + self.runner.bytes()
                + self.frames.bytes()
                + self.output.bytes(),
            wants_requests: self.wants_requests(now),
            // For a slow reader the backlog stays in the server, as it would without a proxy.
            wants_replies: !self.output.is_full() || pipeline.awaits_internal(),
            is_paused: self.input.pause.is_some(),
            deadline: times.into_iter().flatten().min().filter(|_| self.life.is_running()),
            is_idle: pipeline.is_idle() && pipeline.batch.is_empty() && !self.frames.has_begun(),
            can_change_connection: is_between_replies && pipeline.is_replayable(),
            can_run_procedures: is_between_replies && pipeline.can_outlive_client(),
            backlog: self.runner.backlog(),
            has_writes_elsewhere: pipeline.durability.is_elsewhere,
        }
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.output.has_due()
    }

    fn outcomes(&mut self) -> Outcomes<'_> {
        Outcomes {
            pipeline: &mut self.pipeline,
            output: &mut self.output,
            runner: &mut self.runner,
        }
    }

    /// Whether the state is exactly what the next command will meet.
    #[inline]
    fn is_settled(&self) -> bool {
        self.pipeline.is_settled() && !self.runner.is_preparing()
    }

    /// Does what was waiting for every command to be answered.
    #[inline]
    fn settle(&mut self, cx: &mut Context) {
        if !self.pipeline.is_idle() || self.runner.is_preparing() {
            return;
        }
        self.pipeline.correct_forecast();
        if self.pipeline.must_check_framing() && !self.check_framing(cx) {
            return;
        }
        for scheduled in self.pipeline.take_due_ttls(cx) {
            self.runner.start(scheduled, &mut self.pipeline, cx);
        }
        if self.pipeline.is_idle() {
            self.output.release();
            // A command that has been tracked may still wait for its copy, or be delayed.
            let is_waiting = self.held.is_some() || self.decided.is_some();
            let is_open = self.pipeline.transaction.is_open();
            self.pipeline.ttls.take_if(|_| !(is_open || is_waiting));
        }
    }

    /// Returns whether the check has ended, and the session goes on.
    #[cold]
    fn check_framing(&mut self, cx: &mut Context) -> bool {
        let state = &mut self.pipeline.state;
        match self.runner.take::<FramingCheck>() {
            None => self.runner.prepare(FramingCheck::new(&state.client, cx), cx.now),
            Some(check) if check.framing == Framing::Broken => {
                self.end("the server sent more replies than were asked for")
            }
            Some(check) => {
                state.is_logged_in &= check.framing != Framing::AwaitsLogin;
                state.is_logged_in |= check.was_echoed;
                state.framing = check.framing;
                return true;
            }
        }
        false
    }
}
