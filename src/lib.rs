//! A guardrail proxy for Redis and Valkey.
//!
//! Imports point one way: `cli → proxy → session → guard → command → resp`. The last four have no
//! sockets and no clock, so tests drive them in memory and `explain` uses the code that serves.
//!
//! | Module | Job |
//! |---|---|
//! | [`resp`] | Finds where requests and replies end |
//! | [`command`] | The one table of commands |
//! | [`guard`] | The rules: a command in, a verdict and findings out |
//! | [`session`] | One client's conversation as a state machine |
//! | [`config`] | The configuration file; builds on the four above |
//! | [`observe`] | Findings, the audit log, reports and the dashboard; builds on the five above |
//! | [`proxy`] | Sockets, threads, TLS, Sentinel and Cluster |
//! | [`cli`] | A file for each subcommand |

// Nothing that a peer sends may cause a panic, and stdout may be the audit log.
#![warn(clippy::unwrap_used, clippy::print_stdout)]

pub mod cli;
#[warn(clippy::disallowed_methods)]
pub mod command;
pub mod config;
#[warn(clippy::disallowed_methods)]
pub mod guard;
pub mod observe;
pub mod proxy;
#[warn(clippy::disallowed_methods)]
pub mod resp;
#[warn(clippy::disallowed_methods)]
pub mod session;
