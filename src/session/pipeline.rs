//! What has been sent for a client and what is about to be, with the state that it will meet.

use std::time::Instant;

use super::{
    Context,
    batch::{Batch, Needs, Placement, Request},
    decision::Decision,
    in_flight::{Handling, InFlight, Pending},
    refusal::NumberedErrors,
    state::{ClientState, NextCommand},
    transaction::Transaction,
    wait::{Durability, may_be_certain_write},
};
use crate::{
    command::{Command, Role, Sharing},
    guard::{Client, Mode, Replies, Share},
    procedure::{
        Ask, CopyInsideExec, FAILING_EXEC, Framing, Procedure, Route, Scheduled, ttl::TtlTracker,
    },
    resp::encode_request,
};

/// A larger batch gains nothing from sharing a connection, and would delay the other clients.
const MAX_SHARED_COMMANDS: usize = 256;
const MAX_SHARED_BYTES: usize = 32 * 1024;

/// A scheduled procedure does not queue behind more of the client's commands than this.
const MAX_AHEAD_OF_PROCEDURE: usize = 256;

#[derive(Default)]
pub struct Pipeline {
    pub state: ClientState,
    pub transaction: Transaction,
    pub durability: Durability,
    pub ttls: Option<Box<TtlTracker>>,
    /// What the open transaction copies for undo by itself.
    pub copies: Option<Box<CopyInsideExec>>,
    pub batch: Batch,
    /// The commands in the batch are the last of these.
    pub in_flight: InFlight,
    pub numbered_errors: NumberedErrors,
    /// A refusal has been sent since every command was last answered.
    pub has_refusals: bool,
    /// Nothing more may be sent on its connection.
    pub is_closed: bool,
}

impl Pipeline {
    pub fn new(state: ClientState) -> Self {
        Self { state, ..Self::default() }
    }

    #[inline]
    pub fn client(&self) -> &Client {
        &self.state.client
    }

    #[inline]
    pub fn counts_replies(&self) -> bool {
        self.client().replies == Replies::Counted
    }

    /// Whether every command is answered, internal ones included.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Whether it is idle, and nothing follows from the replies.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_idle() && !self.has_due_ttls() && !self.must_check_framing()
    }

    /// Whether all the commands in flight are still in the batch.
    #[inline]
    pub fn has_sent_nothing(&self) -> bool {
        self.in_flight.len() == self.batch.replies
    }

    #[inline]
    pub fn awaits_internal(&self) -> bool {
        self.in_flight.front().is_some_and(Pending::is_internal)
    }

    #[inline]
    pub fn has_due_ttls(&self) -> bool {
        self.ttls.as_ref().is_some_and(|ttls| ttls.has_due())
    }

    #[inline]
    pub fn must_check_framing(&self) -> bool {
        let is_due = match self.state.framing {
            Framing::InDoubt => true,
            Framing::AwaitsLogin => self.state.is_logged_in,
            Framing::Sound | Framing::Broken => false,
        };
        is_due && self.can_send_internal()
    }

    /// Whether a connection that is given the profile is as good as the present one.
    #[inline]
    pub fn is_replayable(&self) -> bool {
        self.state.is_replayable()
            && matches!(self.transaction, Transaction::None)
            && !(self.batch.follows_flag || self.is_closed)
    }

    /// Whether an internal command that is sent now runs at once, is answered, and disturbs nothing.
    #[inline]
    pub fn can_send_internal(&self) -> bool {
        self.counts_replies()
            && self.state.next_command == NextCommand::Plain
            && !(self.client().in_transaction || self.state.is_subscriber() || self.is_closed)
    }

    pub fn can_outlive_client(&self) -> bool {
        self.can_send_internal()
            && matches!(self.transaction, Transaction::None)
            && self.state.framing == Framing::Sound
            && !(self.state.subscriptions.any() || self.state.has_quit)
    }

    /// Whether a scheduled procedure's commands can go out now, ahead of the client's next request.
    pub fn has_room_for_procedure(&self) -> bool {
        // A script's error may arrive as several replies, and the procedure's would then pass for one.
        let is_quick = |pending: &Pending| {
            let role = pending.spec.role;
            pending.is_internal()
                || (role.is_self_contained()
                    && !(pending.may_block || matches!(role, Role::Script(_))))
        };
        let is_behind_another = self.in_flight.iter().next_back().is_some_and(Pending::is_internal);
        self.can_send_internal()
            && !self.transaction.is_open()
            && self.state.framing == Framing::Sound
            && (is_behind_another
                || (self.in_flight.len() <= MAX_AHEAD_OF_PROCEDURE
                    && self.in_flight.iter().all(is_quick)))
    }

    /// Assumes that a SELECT that waits in a transaction succeeds.
    pub fn db_of_next_command(&self) -> Option<u32> {
        self.client().db.or_else(|| self.transaction.selected_db())
    }

    /// The queue whose head the next reply answers.
    #[inline(always)]
    pub fn awaiting(&self) -> &InFlight {
        self.transaction.executing().unwrap_or(&self.in_flight)
    }

    #[inline(always)]
    pub fn awaiting_mut(&mut self) -> &mut InFlight {
        self.transaction.executing_mut().unwrap_or(&mut self.in_flight)
    }

    /// Returns the commands that were queued.
    pub fn leave_transaction(&mut self) -> InFlight {
        self.state.is_watching = false;
        self.state.set_db(self.state.db);
        self.transaction.take_queue()
    }

    /// Call when nothing is in flight.
    #[inline]
    pub fn correct_forecast(&mut self) {
        self.has_refusals = false;
        self.state.correct_forecast(self.transaction.is_open());
    }

    /// The one place that decides whether a request may leave the client's own connection.
    #[inline]
    pub fn needs(&self, may_share: bool, cx: &Context) -> Needs {
        let (batch, share) = (&self.batch, cx.policy.share);
        // A shared connection stays logged in when the server gains a password, so the server must
        // have accepted this client itself. Nothing else may be in flight, or it could be overtaken.
        let may_share = may_share
            && self.state.is_logged_in
            && self.has_sent_nothing()
            && self.is_replayable()
            && batch.replies <= MAX_SHARED_COMMANDS
            && batch.bytes.len() <= MAX_SHARED_BYTES
            && cx.policy.mode_for(self.client()) == Mode::Enforce;
        let placement = match batch.sharing {
            Sharing::Read | Sharing::Either if may_share && share >= Share::Reads => {
                Placement::SharedRead
            }
            Sharing::Write if may_share && share == Share::All => Placement::SharedWrite,
            _ => batch.needs.placement,
        };
        let holds_connection =
            batch.needs.holds_connection || self.state.is_pinned || self.client().in_transaction;
        Needs { placement, holds_connection, ..batch.needs }
    }

    #[inline]
    pub fn take_request(&mut self, is_shared: bool) -> Request {
        if self.batch.needs.has_writes && self.durability.handle_writes(is_shared) {
            self.in_flight.inspect_last(self.batch.replies, may_be_certain_write);
        }
        self.batch.take()
    }

    /// Call when nothing is in flight. What this connection cannot carry is left to another.
    #[inline]
    pub fn take_due_ttls(&mut self, cx: &mut Context) -> Vec<Scheduled> {
        if !self.has_due_ttls() {
            return Vec::new();
        }
        let (has_room, ttls) = (self.has_room_for_procedure(), self.ttls.get_or_insert_default());
        if !has_room {
            ttls.hand_over(cx);
        }
        ttls.take_due(&self.state.client, cx.now)
    }

    /// Counts a command that goes out as it came and changes nothing about its connection. Its bytes
    /// must be added to the batch and the journal before anything else is sent.
    #[inline(always)]
    pub fn count_simple(
        &mut self,
        command: &Command,
        decision: Option<Box<Decision>>,
        now: Instant,
    ) -> Pending {
        let handling =
            decision.as_ref().map_or(Handling::Relay, |it| self.handling_of(command, it));
        self.batch.count(command.spec, command.sharing());
        Pending::new(command, handling, decision, now)
    }

    /// Adds a command that is to run, and returns what awaits its reply.
    pub fn send(&mut self, command: &Command, decision: Box<Decision>, now: Instant) -> Pending {
        let (role, counts_replies) = (command.spec.role, self.counts_replies());
        decision.encode(command, counts_replies, &mut self.batch.bytes);
        let is_first = self.is_idle();
        let needs = &mut self.batch.needs;
        needs.is_login |= is_first && matches!(role, Role::Auth | Role::Hello | Role::Reset);
        needs.reveals_id |= matches!(role, Role::Hello | Role::Identifies);
        needs.holds_connection |= command.may_block() || role.ties_client_to_connection();
        self.count(command, command.sharing());
        self.state.forecast(command);
        let handling = self.handling_of(command, &decision);
        let mut pending = Pending::new(command, handling, decision.unless_empty(), now);
        pending.may_block = command.may_block();
        pending
    }

    /// Adds a marker in the place of a command whose plan has a refusal.
    pub fn refuse(&mut self, command: &Command, decision: Box<Decision>, now: Instant) -> Pending {
        // An EXEC that fails ends the transaction, as the client expects of any answer to EXEC. Not
        // every server aborts one for an error, and not every user may run DISCARD.
        if command.spec.role == Role::Exec {
            self.send_ignored(&[b"DISCARD"], now);
            self.send_ignored(&FAILING_EXEC, now);
            self.state.forecast(command);
        }
        let error = decision.plan.refusal.as_ref().filter(|_| !self.counts_replies());
        self.numbered_errors.encode_marker(error, &mut self.batch.bytes);
        self.count(command, Sharing::Never);
        self.has_refusals = true;
        Pending::new(command, Handling::Refused, Some(decision), now)
    }

    /// `handling` says who reads the replies.
    pub fn send_ask(&mut self, ask: &Ask, handling: Handling, now: Instant) {
        self.batch.follows_flag |= self.state.next_command != NextCommand::Plain;
        for (spec, request) in ask.commands() {
            if ask.follows_asking {
                self.send_ignored(&[b"ASKING"], now);
            }
            self.batch.count(spec, spec.sharing);
            self.batch.append(request);
            self.in_flight.push_ahead_of_bytes(Pending::internal(spec, handling, now));
        }
        if ask.route == Route::EarlierWrites {
            self.batch.needs.placement = Placement::EarlierWrites;
        }
    }

    /// For an internal command whose reply does not matter.
    pub fn send_ignored(&mut self, words: &[&[u8]], now: Instant) {
        match self.counts_replies() {
            true => self.send_ask(&Ask::new(words), Handling::Ignored, now),
            false => encode_request(&mut self.batch.bytes, words),
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.batch.bytes.len()
            + self.in_flight.bytes()
            + self.transaction.bytes()
            + self.copies.as_ref().map_or(0, |copies| copies.bytes())
    }

    fn count(&mut self, command: &Command, sharing: Sharing) {
        self.batch.follows_flag |= self.state.next_command != NextCommand::Plain;
        self.batch.count(command.spec, sharing);
        self.batch.replies -= usize::from(!self.counts_replies());
    }

    #[inline]
    fn handling_of(&self, command: &Command, decision: &Decision) -> Handling {
        match (command.spec.role, &decision.ttl) {
            (Role::Subscribe(_) | Role::Unsubscribe(_), _) => {
                Handling::Confirmations(command.arg_count() as u32 - 1)
            }
            (Role::Identifies | Role::Wait, _) => Handling::Inspect,
            (role, _) if !(role.is_self_contained() || role == Role::Blocking) => Handling::Inspect,
            (_, Some(note)) if note.has_claim() => Handling::Inspect,
            (_, Some(_)) => Handling::Track,
            (_, None) => Handling::Relay,
        }
    }
}
