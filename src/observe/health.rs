//! The state of the proxy itself.

use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

#[derive(Debug, Default)]
pub struct Health {
    /// Client connections that are open now.
    pub clients: AtomicU64,
    pub connections_accepted: AtomicU64,
    /// Connections turned away or closed because of a limit.
    pub connections_refused: AtomicU64,
    /// Shared lanes that are open now.
    pub lanes: AtomicU64,
    /// Upstream connections that could not be opened, or that broke.
    pub upstream_errors: AtomicU64,
    /// Bytes buffered for all clients.
    pub buffered_bytes: AtomicU64,
    pub reloads: AtomicU64,
    pub failed_reloads: AtomicU64,
    /// Why the configuration file, as it is now, is not in force.
    pub rejected_config: Mutex<Option<String>>,
    /// The settings that have changed in the file, and take effect only with a restart.
    pub awaiting_restart: Mutex<Vec<&'static str>>,
    /// Lines that were dropped because stderr was not being read.
    pub dropped_log_lines: AtomicU64,
    /// Connections to the server that are open now, lanes included.
    pub upstream_connections: AtomicU64,
    pub upstream_connections_opened: AtomicU64,
    /// The size of the undo store, and its limit. Both are 0 without a store.
    pub undo_bytes: AtomicU64,
    pub undo_max_bytes: AtomicU64,
    pub draining: AtomicBool,
}
