//! Everything that happens to a session other than requests and replies, and how it ends.

use std::time::Instant;

use super::{
    Backlog, Context, HIGH_WATER, Pause, Session, TaskResult, Traffic,
    batch::Batch,
    in_flight::{Handling, InFlight, Pending},
    life::{CLOSED_BY_CLIENT, GIVES_UP_AFTER, Stage},
    output::Output,
    reporting::report_long_wait,
    requests::Input,
};
use crate::{
    command::Role,
    guard::{Client, ConnectionEvent, Plan, fingerprint_of},
    procedure::Scheduled,
};

const CLOSED_BY_SERVER: &str = "closed by the server";

pub enum Event<'a> {
    /// The client has sent all that it will. Complete commands still run, and are answered.
    ClientEof,
    /// The connection that held the client's state has closed.
    ServerEof,
    /// The session cannot go on, for this reason. The client is sent the error, unless it could take
    /// that for the reply to a command that may have run.
    Failed {
        reason: &'static str,
        error: Option<&'a str>,
    },
    /// The server has answered a new connection with this error, and has run nothing.
    Refused(&'a str),
    /// More is buffered than may be, and all of it is dropped.
    Overflow(&'a str),
    /// The server has refused this client's connection for being at `maxclients`.
    ServerFull,
    /// A connection that carried the client's writes has closed, or serves another client now.
    WritesLost {
        were_shared: bool,
    },
    /// The hang-up has been passed on, as [`Phase::HangingUp`](super::Phase) asked.
    HungUp,
    /// The proxy is stopping.
    Drain,
    /// Another second has passed.
    Sweep,
    Task(TaskResult),
    Scheduled(Scheduled),
}

impl Event<'_> {
    /// The client has hung up, and has no connection of its own on which to pass that on.
    pub const ABANDONED: Self = Self::Failed { reason: CLOSED_BY_CLIENT, error: None };
}

/// What is left of a session.
pub struct Ending {
    pub client: Client,
    pub reason: &'static str,
    /// The server closed the connection on a command that it had not answered.
    pub was_cut_off: bool,
}

impl Session {
    pub(crate) fn handle_event(&mut self, event: Event, cx: &mut Context) {
        match event {
            Event::ClientEof => self.life.note_eof(self.asked_at().is_some(), cx.now),
            Event::ServerEof => self.handle_server_eof(cx),
            Event::Failed { reason, error } => {
                let is_clear = self.pipeline.has_sent_nothing() && !self.frames.has_begun();
                if let Some(error) = error.filter(|_| is_clear && !self.life.has_ended()) {
                    self.output.error(error.as_bytes());
                }
                self.life.has_failed |= !self.life.has_ended();
                self.end(reason);
            }
            Event::Refused(error) => {
                self.pipeline.batch.replies = self.pipeline.in_flight.len();
                let (reason, error) = ("the server refused the connection", Some(error));
                self.handle_event(Event::Failed { reason, error }, cx);
            }
            Event::Overflow(error) => {
                let is_clear = self.pipeline.is_idle() && self.output.is_empty();
                self.output = Output::default();
                if is_clear && !self.frames.has_begun() {
                    self.output.error(error.as_bytes());
                }
                self.end("over a buffer limit");
            }
            Event::ServerFull => _ = self.report_connection(ConnectionEvent::ServerFull, cx),
            Event::WritesLost { were_shared } => self.handle_writes_lost(were_shared, cx),
            Event::HungUp => {
                let (reason, error) = self.life.own_ending();
                let is_waiting = |head: &Pending| !(head.may_block || head.is_internal());
                self.life.has_failed |= self.pipeline.in_flight.front().is_some_and(is_waiting);
                (self.life.stage, self.pipeline.is_closed) = (Stage::HungUp(reason, error), true);
                self.drop_unsent();
            }
            Event::Drain => {
                if self.life.stage == Stage::Open && !self.runner.is_background() {
                    self.life.stage = Stage::Draining;
                }
                // They come back, to be due no later than the stop.
                self.runner.hand_over_sleeping(cx);
            }
            Event::Sweep => self.sweep(cx),
            Event::Task(result) => self.runner.handle_task_result(result, &mut self.pipeline, cx),
            Event::Scheduled(scheduled) => self.runner.adopt(scheduled, cx),
        }
    }

    /// Reports the commands whose outcome will never be known, and gives up its procedures.
    pub(crate) fn close(mut self, cx: &mut Context) -> Ending {
        let (reason, _) = self.life.own_ending();
        let (in_flight, unsent) = (&self.pipeline.in_flight, self.pipeline.batch.replies);
        let was_cut_off = reason == CLOSED_BY_SERVER && !in_flight.is_empty();
        // The server drops the open transaction of a connection that closes.
        let sent = in_flight.len().saturating_sub(unsent);
        let may_run = in_flight.iter().take(sent).any(|pending| pending.spec.role == Role::Exec);
        if self.pipeline.transaction.is_open() && !may_run {
            self.outcomes().abort_transaction(None, cx);
        }
        self.outcomes().abandon_commands(unsent, reason, cx);
        self.pipeline.ttls.iter_mut().for_each(|ttls| ttls.hand_over(cx));
        self.runner.hand_over_sleeping(cx);
        if !self.runner.is_background() {
            self.report_traffic(cx);
            if self.life.has_failed {
                self.report_connection(ConnectionEvent::Failed, cx);
            }
            let (commands, was_established) = (self.life.commands, self.life.is_established);
            self.report_connection(ConnectionEvent::Closed { commands, was_established }, cx);
        }
        Ending { client: self.pipeline.state.client, reason, was_cut_off }
    }

    pub(super) fn end(&mut self, reason: &'static str) {
        if !self.life.has_ended() {
            self.life.stage = Stage::Ended(reason);
        }
        self.drop_unsent();
    }

    #[inline]
    pub(super) fn wants_requests(&self, now: Instant) -> bool {
        // A first command that blocks has no reply to show the login, but a refusal comes at once.
        let may_be_let_in = || {
            self.pipeline.state.is_logged_in
                || (self.is_blocked() && self.pipeline.batch.is_empty())
        };
        let may_wait = || match self.input.pause {
            Some(Pause::Delayed { .. }) => true,
            Some(_) if !may_be_let_in() => true,
            // Unread replies never stop requests, since clients write whole pipelines before they read.
            Some(_) => !self.output.is_full() && self.stalls_at().is_none_or(|at| now < at),
            None => false,
        };
        let is_full = (self.input.len() > HIGH_WATER && may_wait())
            || self.pipeline.batch.bytes.len() >= HIGH_WATER;
        let is_drained = matches!(self.life.stage, Stage::Draining) && self.is_between_requests();
        self.life.eof_at().is_none() && !(is_full || is_drained)
    }

    /// When a client with a long backlog must be read again although the server is silent. Its
    /// hang-up would otherwise stay hidden behind the bytes that have not been read.
    #[inline]
    pub(super) fn stalls_at(&self) -> Option<Instant> {
        // The server reads all that a blocked client sends, which may have to finish writing first.
        let is_far_ahead = || self.input.len() > self.input.most_ahead && !self.is_blocked();
        if self.input.len() <= HIGH_WATER || is_far_ahead() {
            return None;
        }
        let asked_at = self.asked_at()?;
        Some(
            self.life.server_active_at.map_or(asked_at, |at| at.max(asked_at)) + GIVES_UP_AFTER / 2,
        )
    }

    #[inline]
    pub(super) fn hang_up_at(&self) -> Option<Instant> {
        if self.life.is_open() || !self.life.is_running() {
            return None;
        }
        // Uncounted replies have all come only when the server closes.
        if !self.pipeline.counts_replies() {
            return self.life.eof_at().filter(|_| self.has_sent_all());
        }
        // The replies may call for TTLs or copies.
        let has_unsent = !self.has_sent_all()
            || self.pipeline.awaits_internal()
            || self.pipeline.ttls.is_some()
            || self.pipeline.copies.is_some()
            || self.runner.backlog() == Backlog::Required;
        match self.life.eof_at() {
            // The command could take a job even while the client is slow to read what came before.
            Some(at) if self.is_blocked() && !has_unsent => Some(at),
            _ => self.life.hang_up_at(self.asked_at()?, self.is_blocked(), has_unsent),
        }
    }

    #[inline]
    pub(super) fn end_if_done(&mut self, cx: &Context) {
        if self.pipeline.is_closed && self.life.is_running() {
            return self.end("its transaction could not be restored");
        } else if self.life.is_open() || self.life.has_ended() {
            return;
        } else if !self.life.is_running() {
            // If the hang-up went to a lane, the end of the client's own connection never comes.
            if self.pipeline.counts_replies() && self.pipeline.is_idle() && !self.frames.has_begun()
            {
                self.output.release();
                self.end_of_own_accord();
            }
            return;
        }
        let is_idle = self.is_settled() && self.has_sent_all() && !self.frames.has_begun();
        let is_drained = self.life.stage == Stage::Draining && self.is_between_requests();
        if is_idle && (is_drained || !self.life.takes_requests()) {
            self.life.note_eof(false, cx.now);
        }
        if is_idle && !self.life.expects_input() && self.pipeline.counts_replies() {
            self.end_of_own_accord();
        }
    }

    fn handle_server_eof(&mut self, cx: &mut Context) {
        if self.life.has_ended() {
            return;
        } else if !self.life.expects_input() {
            // The server has run these commands, and their TTLs follow on another connection.
            self.output.release();
            return self.end_of_own_accord();
        }
        if self.pipeline.state.subscriptions.any() {
            self.report_connection(ConnectionEvent::SubscriberDropped, cx);
        }
        self.life.has_failed = true;
        self.end(CLOSED_BY_SERVER);
    }

    fn handle_writes_lost(&mut self, were_shared: bool, cx: &mut Context) {
        let pipeline = &mut self.pipeline;
        pipeline.durability.is_lost |= !were_shared || pipeline.durability.is_elsewhere;
        pipeline.durability.is_elsewhere &= !were_shared;
        let is_asking =
            |head: &Pending| head.handling == Handling::Preparing && head.spec.role == Role::Wait;
        if were_shared && pipeline.in_flight.front().is_some_and(is_asking) {
            // Nothing else is under way while a request waits for a procedure.
            (pipeline.batch, pipeline.in_flight) = (Batch::default(), InFlight::default());
            self.runner.fail_preparing("the connection is gone", pipeline, cx);
        }
    }

    fn sweep(&mut self, cx: &mut Context) {
        if self.runner.is_background() {
            if self.runner.backlog() == Backlog::None {
                self.end("it has nothing left to do");
            }
            return;
        }
        report_long_wait(&self.pipeline.state.client, &mut self.pipeline.in_flight, cx);
        self.report_traffic(cx);
        // A client that is not read would otherwise never learn that memory is free again.
        self.input.most_ahead = cx.spare_bytes();
        if let Some(Pause::Delayed { until, policy }) = &mut self.input.pause
            && *policy != fingerprint_of(&cx.policy.hash)
        {
            *until = cx.now;
        }
        if !std::mem::replace(&mut self.life.is_established, true) {
            let plan = self.report_connection(ConnectionEvent::Established, cx);
            if plan.disconnects && self.is_settled() && !self.frames.has_begun() {
                plan.refusal.inspect(|error| self.output.error(error.as_bytes()));
                self.end("closed by a rule");
            }
        }
    }

    fn end_of_own_accord(&mut self) {
        let (reason, error) = self.life.own_ending();
        if let Some(error) = error.filter(|_| self.pipeline.is_idle()) {
            self.output.error(&error.text());
        }
        self.end(reason);
    }

    /// The commands in the batch stay in flight, so that their end is reported.
    fn drop_unsent(&mut self) {
        self.drop_input();
        self.pipeline.batch = Batch { replies: self.pipeline.batch.replies, ..Batch::default() };
    }

    pub(super) fn drop_input(&mut self) {
        (self.input, self.decided, self.held) = (Input::default(), None, None);
        self.runner.stop_preparing();
    }

    fn report_connection(&mut self, event: ConnectionEvent, cx: &mut Context) -> Plan {
        cx.policy.identify(&mut self.pipeline.state.client);
        cx.policy.judge_connection(self.pipeline.client(), event, cx.now, cx.observer)
    }

    fn report_traffic(&mut self, cx: &mut Context) {
        if self.traffic != Traffic::default() {
            cx.observer.traffic(self.pipeline.client(), std::mem::take(&mut self.traffic));
        }
    }

    /// When the command was sent that the server could be answering and is not, on any connection.
    fn asked_at(&self) -> Option<Instant> {
        let own = self.pipeline.in_flight.front().map(|head| head.sent_at);
        let asked_at = own.or_else(|| self.runner.relayed_at());
        asked_at.filter(|_| !(self.frames.has_begun() || self.output.is_full()))
    }

    /// Since when the client has waited for a reply. It does not wait for a scheduled procedure.
    pub(crate) fn client_waits_since(&self) -> Option<Instant> {
        let mut in_flight = self.pipeline.in_flight.iter();
        let first = in_flight.find(|it| !it.is_internal() || it.handling == Handling::Preparing);
        first.map(|it| it.sent_at).or(self.input.pause.and(self.life.client_active_at))
    }

    fn has_sent_all(&self) -> bool {
        self.input.pause.is_none() && self.pipeline.batch.is_empty()
    }

    /// Whether the next reply depends on another client, and so may never come.
    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        let may_block = self.pipeline.in_flight.front().is_some_and(|head| head.may_block);
        may_block && !self.pipeline.transaction.is_open()
    }

    /// Whether taking no more requests would cut neither a command nor a transaction short. A
    /// blocked client is still read, to notice if it hangs up.
    fn is_between_requests(&self) -> bool {
        self.input.len() == 0 && !self.pipeline.client().in_transaction && !self.is_blocked()
    }
}
