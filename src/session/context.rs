//! What a session borrows from its surroundings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, Instant},
};

use super::{
    AuditLevel, Counters, Limits, Observer, question::LearnedCommands, reporting::Sampler,
};
use crate::{
    command::Spec,
    guard::{Policy, RecentMap, Scripts},
    resp::RequestReader,
};

/// Lent to a session for one call.
pub struct Context<'a> {
    pub now: Instant,
    pub policy: &'a Policy,
    pub shared: &'a Shared,
    pub worker: &'a mut WorkerState,
    pub observer: &'a mut dyn Observer,
    /// The audit log is required and cannot be written, so every command is refused.
    pub audit_failed: bool,
}

/// Keeps clients from learning a way round the proxy.
pub trait Addresses: std::fmt::Debug + Send + Sync {
    /// What to send instead of a whole reply that names servers: that of a
    /// [`Topology`](crate::command::Role::Topology) command, or with no `command`, a redirection.
    fn translate(&self, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>>;
}

/// What all sessions of the process share.
#[derive(Debug)]
pub struct Shared {
    pub limits: Limits,
    pub audit: AuditLevel,
    pub scripts: Scripts,
    /// How often a client has been told that the server is busy or loading.
    pub unavailable_replies: AtomicU64,
    /// The keys whose present TTL is the proxy's, not the app's. At most about 40 MB.
    pub(super) attachments: RecentMap<()>,
    pub(super) commands: LearnedCommands,
    /// Redis 6.2 has no `PEXPIRE ... NX`.
    pub(super) lacks_expire_options: AtomicBool,
    /// Each walk holds a clone, so the count of clones is the count of walks.
    pub(super) walks: Arc<()>,
    /// A command name that no server knows and no client can guess.
    pub(super) marker: String,
}

impl Shared {
    pub fn new(limits: Limits, audit: AuditLevel) -> Self {
        Self {
            limits,
            audit,
            scripts: Scripts::default(),
            unavailable_replies: AtomicU64::new(0),
            attachments: RecentMap::new(1_200_000, Duration::from_secs(30)),
            commands: LearnedCommands::default(),
            lacks_expire_options: AtomicBool::new(false),
            walks: Arc::new(()),
            marker: format!("respguard-refused-{:016x}-", fastrand::u64(..)),
        }
    }
}

/// What the sessions of one worker share.
#[derive(Debug, Default)]
pub struct WorkerState {
    pub counters: Counters,
    pub(super) sampler: Sampler,
    /// Reads a command again when its reply has come.
    pub(super) reader: RequestReader,
}

impl WorkerState {
    /// Call a few times a second.
    pub fn handle_tick(&mut self) {
        self.sampler.relax();
    }
}
