//! A guardrail proxy for Redis and Valkey.
//!
//! Imports point one way: `cli → proxy → session → guard → command → resp`. The last four have no
//! sockets and no clock, so tests drive them in memory and `explain` uses the code that serves.

pub mod cli;
pub mod command;
pub mod config;
pub mod guard;
pub mod observe;
pub mod proxy;
pub mod resp;
pub mod session;
