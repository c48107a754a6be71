//! What a session borrows from its surroundings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, Instant},
};

use super::{
    AuditLevel, Counters, Job, Observer, Task, in_flight::Pending, notes::Notes, sampler::Sampler,
    ttl::TtlMemory, walk_queue::WalkQueue,
};
use crate::{
    command::{Command, LearnedCommands, Spec},
    guard::{Glob, Policy, RecentMap, Scripts},
    resp::{RequestLimits, RequestReader},
};

/// Lent to a session for one call.
pub struct Context<'a> {
    pub now: Instant,
    pub policy: &'a Policy,
    pub shared: &'a Shared,
    pub worker: &'a mut WorkerState,
    pub observer: &'a mut dyn Observer,
    /// The audit log is required and cannot be written, so commands are refused.
    pub audit_failed: bool,
}

/// Keeps clients from learning a way round the proxy.
pub trait Addresses: std::fmt::Debug + Send + Sync {
    /// What to send instead of a whole reply that names servers: that of a
    /// [`Topology`](crate::command::Role::Topology) command, or with no `command`, a redirection.
    fn translate(&self, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>>;
}

/// The bounds on what one client can make the proxy hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub request: RequestLimits,
    /// The most bytes that may be buffered for one client, in both directions together.
    pub client_buffer: usize,
}

/// Which keys undo protects.
#[derive(Debug, Clone)]
pub struct UndoRules {
    pub keys: Vec<Glob>,
    /// The most memory that a key may take on the server.
    pub max_key: u64,
}

/// What all sessions of an endpoint share.
pub struct Shared {
    pub limits: Limits,
    pub audit: AuditLevel,
    pub undo: Option<UndoRules>,
    pub scripts: Scripts,
    /// How often a client has been told that the server is busy or loading.
    pub unavailable_replies: AtomicU64,
    /// The server asked the latest new connection for a password.
    pub needs_password: AtomicBool,
    pub(super) ttls: TtlMemory,
    pub(super) commands: LearnedCommands,
    /// The names that the server has lately said that it has no command for.
    pub(super) absent_commands: RecentMap<()>,
    /// The look-ups that the server has lately refused to a user. Asking again would only fill its
    /// ACL LOG. Another user may be allowed to ask, so the user is part of the key.
    pub(super) denied: RecentMap<()>,
    /// The users who have sent WAIT or WAITAOF.
    pub(super) waiting_users: RecentMap<()>,
    /// Redis 6.2 has no `PEXPIRE ... NX`.
    pub(super) lacks_expire_options: AtomicBool,
    /// Only Valkey has SCRIPT SHOW.
    pub(super) lacks_script_show: AtomicBool,
    pub(super) walks: Arc<WalkQueue>,
    /// A command name that no server knows and no client can guess.
    pub(super) marker: String,
}

/// What the sessions of one worker share.
#[derive(Default)]
pub struct WorkerState {
    pub counters: Counters,
    /// What the session that was called last needs done.
    pub tasks: Vec<Task>,
    /// What is to be sent later, whether its client stays or not.
    pub jobs: Vec<Job>,
    /// The bytes that the jobs of this worker hold until they are sent.
    pub job_bytes: usize,
    /// A reply has shown that the server is a replica, so a new client may be meant for another.
    pub met_replica: bool,
    pub(super) sampler: Sampler,
    pub(super) empty_notes: Option<Box<Notes>>,
    pub(super) request_reader: Option<Box<RequestReader>>,
    /// Reads a command again when its reply has come.
    journal_reader: Option<Box<RequestReader>>,
    /// When a WAIT was last allowed to block a lane.
    pub(super) lane_blocked_at: Option<Instant>,
}

impl Context<'_> {
    #[inline]
    pub fn unix_millis(&self, at: Instant) -> i64 {
        self.policy.clock.unix_millis(at)
    }

    /// Parses the request of a command that was in flight, for `work`.
    #[inline]
    pub(super) fn reread<R>(
        &mut self,
        pending: &Pending,
        request: &[u8],
        work: impl FnOnce(&Command, &mut Self) -> R,
    ) -> Option<R> {
        let mut reader = self.worker.journal_reader.take().unwrap_or_default();
        let command = reader
            .reread(request)
            .map(|request| Command { spec: pending.spec, request: request.sent_as(pending.size) });
        let result = command.map(|command| work(&command, self));
        self.worker.journal_reader = Some(reader);
        result
    }
}

impl Shared {
    pub fn new(limits: Limits, audit: AuditLevel, undo: Option<UndoRules>) -> Self {
        Self {
            limits,
            audit,
            undo,
            scripts: Scripts::default(),
            unavailable_replies: AtomicU64::new(0),
            needs_password: AtomicBool::new(false),
            ttls: TtlMemory::default(),
            commands: LearnedCommands::default(),
            absent_commands: RecentMap::new(4096, Duration::from_secs(5)),
            denied: RecentMap::new(4096, Duration::from_secs(5)),
            waiting_users: RecentMap::new(4096, Duration::from_hours(24 * 7)),
            lacks_expire_options: AtomicBool::new(false),
            lacks_script_show: AtomicBool::new(false),
            walks: Arc::default(),
            marker: format!("respguard-refused-{:016x}-", fastrand::u64(..)),
        }
    }
}

impl WorkerState {
    /// Empty notes are kept for the next command, which saves allocating and filling new ones.
    #[inline]
    pub(super) fn unless_empty(&mut self, notes: Box<Notes>) -> Option<Box<Notes>> {
        if !notes.is_empty() {
            return Some(notes);
        }
        self.empty_notes = Some(notes);
        None
    }

    /// Call ten times a second.
    pub fn handle_tick(&mut self) {
        self.sampler.relax();
        // A huge request may have left them large.
        (self.request_reader, self.journal_reader) = (None, None);
    }
}

/// Redis's own defaults, so that nothing that works directly is refused.
impl Default for Limits {
    fn default() -> Self {
        let request = RequestLimits { args: 16 << 20, arg_bytes: 512 << 20, bytes: 1 << 30 };
        Self { request, client_buffer: 2 << 30 }
    }
}
