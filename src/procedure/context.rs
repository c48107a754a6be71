//! What a session and its procedures borrow from their surroundings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    AuditLevel, Counters, Observer, Scheduled, Task, TaskResult, UndoRules, keys_queue::WalkQueue,
    sampler::Sampler, ttl::TtlMemory,
};
use crate::{
    command::{LearnedCommands, Spec},
    guard::{Client, Policy, RecentMap, Scripts, fingerprint_of},
    resp::{Reply, RequestLimits, RequestReader},
};

/// The most that one worker's sleeping procedures may hold. Past it, TTLs get no grace period.
const MAX_SLEEPING_BYTES: usize = 32 << 20;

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

/// The bounds on what one client can make the proxy hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub request: RequestLimits,
    /// The most bytes that may be buffered for one client, in both directions together.
    pub client_buffer: usize,
}

/// What all sessions of an endpoint share.
pub struct Shared {
    pub limits: Limits,
    pub audit: AuditLevel,
    pub undo: Option<UndoRules>,
    pub scripts: Scripts,
    /// The proxy has a login of its own, with which it can read functions back.
    pub has_own_login: bool,
    /// How often a client has been told that the server is busy or loading.
    pub unavailable_replies: AtomicU64,
    /// How often a client has been shown the ids of all connections.
    pub(crate) client_lists: AtomicU32,
    pub(crate) ttls: TtlMemory,
    pub(crate) commands: LearnedCommands,
    /// The names that the server has lately said that it has no command for.
    pub(super) absent_commands: RecentMap<()>,
    /// The commands that the server has lately refused to a user. Asking again would only fill its
    /// ACL LOG. Another user may be allowed to ask, so the user is part of the key.
    denied: RecentMap<()>,
    /// Whether some arguments would get a script refused, for each script and policy.
    pub(super) refusable_scripts: RecentMap<bool>,
    /// Redis 6.2 has no `PEXPIRE ... NX`.
    pub(super) lacks_expire_options: AtomicBool,
    /// Only Valkey has SCRIPT SHOW.
    pub(super) lacks_script_show: AtomicBool,
    pub(super) walks: Arc<WalkQueue>,
}

/// What the sessions of one worker share.
pub struct WorkerState {
    pub counters: Counters,
    pub(crate) rng: Rng,
    /// What the session that was called last needs done.
    pub(crate) tasks: Vec<Task>,
    /// What it has found out for other clients, by their ids.
    pub(crate) results: Vec<(u64, TaskResult)>,
    /// What it has left for later, or for another session.
    pub(crate) scheduled: Vec<Scheduled>,
    /// What the procedures that sleep in its sessions hold.
    pub sleeping_bytes: usize,
    /// All clients together hold a good part of what they may.
    pub is_short_of_memory: bool,
    /// The proxy is stopping, and no required procedure sleeps beyond this.
    pub(crate) stops_by: Option<Instant>,
    /// A reply has shown that the server is a replica, so a new client may be meant for another.
    pub(crate) met_replica: bool,
    /// Writes are sampled apart, so that a flood of reads does not hide them.
    samplers: [Sampler; 2],
    pub(crate) request_reader: Option<Box<RequestReader>>,
    /// Reads a command again when its reply has come.
    pub(crate) journal_reader: Option<Box<RequestReader>>,
    /// When a WAIT was last allowed to block a connection that clients share.
    pub(super) wait_blocked_at: Option<Instant>,
}

impl Context<'_> {
    #[inline]
    pub fn unix_millis(&self, at: Instant) -> i64 {
        self.policy.clock.unix_millis(at)
    }

    /// How much may be read for a client that could as well stay in a socket. It is small enough
    /// never to be the reason that a client is closed.
    #[inline]
    pub(crate) fn spare_bytes(&self) -> usize {
        const MOST: usize = 32 << 20;
        match self.worker.is_short_of_memory {
            true => 0,
            false => MOST.min(self.shared.limits.client_buffer / 16),
        }
    }

    /// Whether the server has lately refused this command to the client's user.
    pub(super) fn was_denied(&self, command: &str, client: &Client) -> bool {
        self.shared.denied.get(fingerprint_of((command, &client.user)), self.now).is_some()
    }

    /// Takes in the reply to an internal command.
    pub(crate) fn note_answer(&mut self, spec: &'static Spec, client: &Client, reply: &Reply) {
        if reply.error_code() == Some(b"NOPERM") && client.user.is_some() {
            self.shared.denied.insert_new(fingerprint_of((spec.name, &client.user)), (), self.now);
        }
        self.observer.looked_up(client, spec.name, *reply);
    }
}

impl Shared {
    pub fn new(limits: Limits, audit: AuditLevel, undo: Option<UndoRules>) -> Self {
        Self {
            limits,
            audit,
            undo,
            scripts: Scripts::default(),
            has_own_login: false,
            unavailable_replies: AtomicU64::new(0),
            client_lists: AtomicU32::new(0),
            ttls: TtlMemory::default(),
            commands: LearnedCommands::default(),
            absent_commands: RecentMap::new(4096, Duration::from_secs(5)),
            denied: RecentMap::new(4096, Duration::from_secs(5)),
            refusable_scripts: RecentMap::new(4096, Duration::from_hours(1)),
            lacks_expire_options: AtomicBool::new(false),
            lacks_script_show: AtomicBool::new(false),
            walks: Arc::default(),
        }
    }
}

impl WorkerState {
    /// Everything that the core leaves to chance follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            counters: Counters::default(),
            rng: Rng::with_seed(seed),
            tasks: Vec::new(),
            results: Vec::new(),
            scheduled: Vec::new(),
            sleeping_bytes: 0,
            is_short_of_memory: false,
            stops_by: None,
            met_replica: false,
            samplers: Default::default(),
            request_reader: None,
            journal_reader: None,
            wait_blocked_at: None,
        }
    }

    /// Call ten times a second.
    pub fn handle_tick(&mut self) {
        self.samplers.iter_mut().for_each(Sampler::relax);
        // A huge request may have left them large.
        (self.request_reader, self.journal_reader) = (None, None);
    }

    /// How many commands this answered one stands for, if it is drawn.
    #[inline]
    pub(crate) fn draw_sample(&mut self, spec: &Spec) -> Option<u32> {
        self.samplers[usize::from(spec.writes())].draw(&mut self.rng)
    }

    #[inline]
    pub(super) fn draws_next_write(&self) -> bool {
        self.samplers[1].draws_next()
    }

    /// A check may use only half of the room, so that checks never crowd TTLs out.
    pub(crate) fn has_room_to_sleep(&self, is_required: bool) -> bool {
        self.sleeping_bytes < if is_required { MAX_SLEEPING_BYTES } else { MAX_SLEEPING_BYTES / 2 }
    }
}

/// Redis's own defaults, so that nothing that works directly is refused.
impl Default for Limits {
    fn default() -> Self {
        let request = RequestLimits { args: 16 << 20, arg_bytes: 512 << 20, bytes: 1 << 30 };
        Self { request, client_buffer: 2 << 30 }
    }
}
