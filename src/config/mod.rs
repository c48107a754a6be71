//! The configuration: its schema, its diagnostics and its reload.

mod address;
mod audit;
mod cgroup;
mod diagnostic;
mod drill;
mod endpoint;
mod fleet;
mod matcher;
mod model;
pub mod outline;
mod overrides;
mod policy;
mod server;
mod service;
mod source;
mod table;
mod team;
mod ttl;
mod undo;
pub mod units;
mod watcher;

pub use address::{
    Address, Upstream, UrlLogin, parse_http, parse_listen, parse_network, split_login,
};
pub use audit::AuditConfig;
pub use cgroup::memory_limit;
pub use diagnostic::{ConfigError, Mistake};
pub use endpoint::credentials;
pub use fleet::FleetConfig;
pub use model::*;
pub use overrides::{Drills, Overrides};
pub use source::{Source, set_clock};
pub use undo::UndoConfig;
pub use units::is_stdio;
pub use watcher::Watcher;
