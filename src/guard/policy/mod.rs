//! The engine: which rules are in force, when each is called, and what it can do.

mod action;
mod active_rule;
mod check;
mod clock;
mod compiled;
mod context;
mod exception;
mod hooks;
mod raise;
mod refusable;
mod rule;
mod service;
mod service_clients;
mod settings;
mod ttl;

pub use action::Action;
pub use active_rule::ActiveRule;
pub use check::{Check, ConnectionEvent, TimedReply, Trigger};
pub use clock::WallClock;
pub use compiled::{Policy, Share};
pub use context::RuleContext;
pub use exception::{Exception, ExceptionUses, Exceptions};
pub use raise::Raise;
pub use rule::Rule;
pub use service::Service;
pub use settings::{Setting, Settings, Value};
pub use ttl::{TtlPolicies, TtlPolicy, job_queue_under};
