//! One client, as a state machine with no sockets, no clock and no server connection of its own.
//!
//! Requests enter by [`Session::handle_requests`]. Each is judged, and what is to be sent for it
//! joins the [`Batch`]. The caller takes the batch, sends it on any connection that has the
//! session's [`Profile`], and gives the replies to [`Session::handle_replies`]. After every input it
//! calls [`Session::resume`], collects the [`Task`]s and [`Job`]s from the [`WorkerState`], and
//! writes [`Session::output`] to the client.
//!
//! Every command that is sent joins one queue, and each reply belongs to its head. Where a command
//! depends on the outcome of earlier ones, or on a look-up, the session pauses and later takes the
//! same command again.

mod batch;
mod buffer;
mod context;
mod facts;
mod fast_path;
mod framing;
mod in_flight;
mod job;
mod judging;
mod life;
mod lookup;
mod notes;
mod observer;
mod pace;
mod refusal;
mod replies;
mod replies_off;
mod reporting;
mod requests;
mod running_jobs;
mod sampler;
mod sending;
mod state;
mod subscriptions;
mod task;
mod transaction;
mod ttl;
mod undo;
mod wait;
mod walk;
mod walk_queue;

pub use batch::Batch;
pub use context::{Addresses, Context, Limits, Shared, UndoRules, WorkerState};
pub use job::Job;
pub use observer::{AuditLevel, Counters, Exchange, Observer};
pub use pace::Pace;
pub use refusal::fixed_refusal;
pub use state::{ClientState, Profile};
pub use task::{KeyCopy, Task, TaskResult};

use std::{sync::Arc, time::Instant};

use bytes::BytesMut;

use self::{
    in_flight::InFlight, life::Life, lookup::Preparation, refusal::Refusals, replies::PartialFrame,
    transaction::Transaction, ttl::Ttls, undo::HeldDeletes, wait::Durability, walk::Walk,
};
use crate::{
    guard::{Client, Mode},
    resp::{ReplyScanner, RequestReader},
};

/// Past this many unsent bytes, the side that produces them is not read.
pub const HIGH_WATER: usize = 256 * 1024;

/// An idle session owns no buffer: each is freed as soon as it is empty.
#[derive(Default)]
pub struct Session {
    state: ClientState,
    transaction: Transaction,
    durability: Durability,
    life: Life,
    pause: Option<Until>,
    addresses: Option<Arc<dyn Addresses>>,

    /// Requests that have not been taken yet.
    input: BytesMut,
    /// Remembers how far a request that has not all arrived was read.
    partial: Option<Box<RequestReader>>,
    preparation: Option<Box<Preparation>>,
    batch: Batch,
    in_flight: InFlight,

    scanner: ReplyScanner,
    frame: PartialFrame,
    output: BytesMut,
    /// The output from here on waits until TTLs are attached.
    held_from: Option<usize>,

    refusals: Refusals,
    ttls: Option<Box<Ttls>>,
    walk: Option<Box<Walk>>,
    deletes: Option<Box<HeldDeletes>>,
}

/// What ends a pause in taking requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Until {
    /// Every command is answered, internal ones included.
    Idle,
    /// The batch has been taken.
    Sent,
    /// The task has a result.
    Task,
    Time(Instant),
}

/// The request cannot be taken yet, and the session has paused.
struct NotYet;

impl Session {
    pub fn new(client: Client, addresses: Option<Arc<dyn Addresses>>) -> Self {
        Self { state: ClientState::new(client), addresses, ..Self::default() }
    }

    pub fn client(&self) -> &Client {
        &self.state.client
    }

    pub fn state(&self) -> &ClientState {
        &self.state
    }

    /// Goes on with whatever was waiting, and says whether anything was.
    #[inline]
    pub fn resume(&mut self, cx: &mut Context) -> bool {
        if self.in_flight.is_empty() {
            self.settle_ttls(cx);
            self.state.correct_forecast(self.transaction.is_open());
            self.check_framing(cx);
        }
        let is_over = match self.pause {
            Some(Until::Idle) => self.is_idle(),
            Some(Until::Sent) => self.batch.is_empty(),
            Some(Until::Time(time)) => cx.now >= time,
            Some(Until::Task) | None => false,
        };
        if is_over {
            self.pause = None;
            self.take_buffered(cx);
        }
        self.end_if_done(cx);
        is_over
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// What may be sent to the client now.
    #[inline]
    pub fn output(&self) -> &[u8] {
        &self.output[..self.held_from.unwrap_or(self.output.len())]
    }

    #[inline]
    pub fn advance_output(&mut self, sent: usize) {
        buffer::consume(&mut self.output, sent);
        self.held_from = self.held_from.map(|held_from| held_from - sent);
    }

    /// Whether every command is answered, internal ones included.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Whether a connection that is given the session's profile is as good as the present one.
    #[inline]
    pub fn is_replayable(&self) -> bool {
        self.state.is_replayable() && !self.is_in_transaction()
    }

    /// Whether the session needs no connection at the moment.
    #[inline]
    pub fn can_change_connection(&self) -> bool {
        self.is_idle() && self.batch.is_empty() && !self.frame.has_begun() && self.is_replayable()
    }

    /// The bytes held for this client.
    #[inline]
    pub fn buffered(&self) -> usize {
        let buffers = self.input.len() + self.batch.bytes.len() + self.output.len();
        let queues = self.in_flight.bytes() + self.transaction.bytes() + self.refusals.bytes();
        let rare = self.partial.as_ref().map_or(0, |reader| reader.bytes())
            + self.preparation.as_ref().map_or(0, |preparation| preparation.bytes())
            + self.walk.as_ref().map_or(0, |walk| walk.bytes())
            + self.deletes.as_ref().map_or(0, |deletes| deletes.bytes());
        buffers + self.frame.kept() + queues + rare
    }

    #[inline]
    fn is_enforced(&self, cx: &Context) -> bool {
        cx.policy.mode_for(self.client()) == Mode::Enforce
    }

    fn wait_until_idle(&mut self) -> Result<(), NotYet> {
        if self.is_idle() && !self.has_unsent_ttls() {
            Ok(())
        } else {
            Err(self.pause(Until::Idle))
        }
    }

    fn pause(&mut self, until: Until) -> NotYet {
        self.pause = Some(until);
        NotYet
    }
}
