//! The choice of route: when a batch may take a shared lane instead of the client's own connection.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;

use super::{Context, Session, buffer, in_flight::Errand};
use crate::{
    command::{Access, Role, Spec},
    guard::{Credentials, Mode, Policy, Share, fingerprint},
    resp::Reply,
};

/// A larger batch gains nothing from merging, and would delay the lane's other clients.
const MAX_COMMANDS: usize = 64;
const MAX_BYTES: usize = 8 * 1024;

/// A client with a reply this large stays off the lanes for a while.
pub const LARGE_REPLY: usize = 8 * 1024;
const AFTER_LARGE_REPLY: Duration = Duration::from_secs(5);

/// The own connection is used this often, so that the server's `timeout` and idle figures stay true.
const OWN_CONNECTION_FRESH: Duration = Duration::from_millis(500);

/// Clients with equal keys cannot tell one another's connections apart. The whole login counts,
/// since an authentication module may choose the user by the password.
#[derive(Debug, Clone, PartialEq)]
pub struct LaneKey {
    login: Option<Arc<Credentials>>,
    db: Option<u32>,
    pub resp3: bool,
}

/// Stands for a server's `run_id`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServerId(u64);

impl ServerId {
    pub const QUESTION: [&[u8]; 2] = [b"INFO", b"server"];

    pub fn from_info(info: &[u8]) -> Option<Self> {
        let mut lines = info.split(|&byte| byte == b'\n');
        lines.find_map(|line| line.strip_prefix(b"run_id:")).map(|id| Self(fingerprint(None, id)))
    }
}

#[derive(Debug)]
pub struct Sharing {
    /// The commands that have been taken and have no route yet.
    batch: Batch,
    on_lane: bool,
    has_shared_writes: bool,
    /// The server has answered a short command on the own connection since the last change of login.
    pub is_proven: bool,
    /// The own connection's server; `None` until asked.
    server: Option<Option<ServerId>>,
    own_fresh_until: Instant,
    barred_until: Instant,
}

#[derive(Debug, Default)]
struct Batch {
    commands: usize,
    has_writes: bool,
    is_private: bool,
}

impl Sharing {
    pub fn new(now: Instant) -> Self {
        Self {
            batch: Batch::default(),
            on_lane: false,
            has_shared_writes: false,
            is_proven: false,
            server: None,
            own_fresh_until: now,
            barred_until: now,
        }
    }

    #[inline]
    pub fn add_to_batch(&mut self, spec: &Spec) {
        self.batch.commands += 1;
        self.batch.has_writes |= spec.access != Access::Read;
        self.batch.is_private |= spec.role != Role::Short;
    }

    pub fn keep_batch_private(&mut self) {
        self.batch.is_private = true;
    }

    #[inline]
    pub fn note_success(&mut self, spec: &Spec, reply: &Reply, now: Instant) {
        if spec.role == Role::Short {
            self.is_proven = true;
            if reply.size >= LARGE_REPLY {
                self.barred_until = now + AFTER_LARGE_REPLY;
            }
        }
    }

    /// Else a lane that was opened before a password was set would let strangers in.
    pub fn require_new_proof(&mut self) {
        self.is_proven = false;
    }

    pub fn learn_server(&mut self, info: &Reply) {
        self.server = Some(ServerId::from_info(info.bytes()));
    }

    pub fn may_have_shared_writes(&self, policy: &Policy) -> bool {
        self.has_shared_writes || (policy.share == Share::All && policy.mode == Mode::Enforce)
    }
}

impl Session {
    /// Whether the waiting batch may take a lane.
    #[inline]
    pub fn wants_lane(&self, cx: &Context) -> bool {
        let (Sharing { batch, .. }, state) = (&self.sharing, &self.state);
        let least_share = if batch.has_writes { Share::All } else { Share::Reads };
        let is_allowed = cx.policy.mode == Mode::Enforce && cx.policy.share >= least_share;
        let is_small =
            (1..=MAX_COMMANDS).contains(&batch.commands) && self.upstream.len() <= MAX_BYTES;
        let is_stateless = !(state.in_transaction
            || state.watching
            || state.is_sticky
            || state.subscriptions.any());
        let is_alone = self.in_flight.len() == batch.commands && !self.frame.has_begun();
        let keeps_up = self.output.is_empty() && cx.now >= self.sharing.barred_until;
        let is_vouched_for = self.client.user.is_some()
            && self.sharing.is_proven
            && cx.now < self.sharing.own_fresh_until;
        is_allowed
            && !batch.is_private
            && is_small
            && is_stateless
            && is_alone
            && keeps_up
            && is_vouched_for
    }

    pub fn lane_key(&self) -> LaneKey {
        LaneKey {
            login: self.client.credentials.clone(),
            db: self.state.db,
            resp3: self.state.resp3,
        }
    }

    #[inline]
    pub fn has_lane_key(&self, key: &LaneKey) -> bool {
        (&self.client.credentials, self.state.db, self.state.resp3)
            == (&key.login, key.db, key.resp3)
    }

    /// Call after [`wants_lane`](Self::wants_lane). Moves the batch to `lane_input` and returns the
    /// number of replies due, unless the own connection may reach another server than the lane.
    #[inline]
    pub(super) fn move_batch(
        &mut self,
        server: ServerId,
        lane_input: &mut BytesMut,
        cx: &mut Context,
    ) -> Option<usize> {
        if self.sharing.server.is_none() {
            self.run_errand(Errand::ServerId, &ServerId::QUESTION, cx.now);
        }
        if self.sharing.server != Some(Some(server)) {
            return None;
        }
        let batch = std::mem::take(&mut self.sharing.batch);
        lane_input.extend_from_slice(&self.upstream);
        self.upstream.clear();
        self.sharing.on_lane = true;
        self.sharing.has_shared_writes |= batch.has_writes;
        cx.worker.counters.shared_commands += batch.commands as u64;
        Some(batch.commands)
    }

    pub(super) fn leave_lane(&mut self, cx: &mut Context) {
        self.sharing.on_lane = false;
        self.resume(cx);
    }

    #[inline]
    pub fn is_on_lane(&self) -> bool {
        self.sharing.on_lane
    }

    /// What is to be sent on the client's own connection. It waits for the replies on a lane.
    #[inline]
    pub fn upstream(&self) -> &[u8] {
        if self.is_on_lane() { &[] } else { &self.upstream }
    }

    /// Settles the batch on the own connection, even if none of it could be sent yet.
    #[inline]
    pub fn advance_upstream(&mut self, sent: usize, now: Instant) {
        buffer::consume(&mut self.upstream, sent);
        self.sharing.batch = Batch::default();
        self.sharing.own_fresh_until = now + OWN_CONNECTION_FRESH;
    }
}
