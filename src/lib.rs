//! A guardrail proxy for Redis and Valkey.
//!
//! A module imports only from those above it in this table. The first seven have no sockets and no
//! clock, so tests drive them in memory and `explain` uses the code that serves. A module is
//! public only if a test or the binary needs it.
//!
//! | Module | Job |
//! |---|---|
//! | [`resp`] | Finds where requests and replies end |
//! | [`command`] | The one table of commands |
//! | [`lua`] | Analyses scripts |
//! | [`guard`] | The policy and its rules: a command in, a plan and findings out |
//! | `procedure` | What the proxy asks of the server for itself: look-ups, TTLs, KEYS, copies |
//! | [`session`] | One client: its state and its replies, in order |
//! | [`upstream`] | The connections to one server: which client uses which, pooled or shared |
//! | [`config`] | The configuration file: its schema, diagnostics and reload |
//! | [`observe`] | Findings, traffic figures and health |
//! | [`audit`] | The audit log |
//! | [`undo`] | The store of deleted and changed keys |
//! | `fleet` | What several proxies share through a Redis of their own |
//! | `report` | Audit logs and captures, as text, JSON, JUnit or HTML |
//! | `web` | The dashboard and the HTTP endpoint |
//! | `proxy` | Sockets, threads, TLS, Sentinel and Cluster |
//! | `admin` | `scan` and `restore`, which talk to the servers directly |
//! | [`cli`] | A file for each subcommand |

// Nothing that a peer sends may cause a panic, and stdout may be the audit log.
#![warn(clippy::unwrap_used, clippy::print_stdout)]

mod admin;
pub mod audit;
pub mod cli;
#[warn(clippy::disallowed_methods)]
pub mod command;
pub mod config;
mod fleet;
#[warn(clippy::disallowed_methods)]
pub mod guard;
#[warn(clippy::disallowed_methods)]
pub mod lua;
pub mod observe;
#[warn(clippy::disallowed_methods)]
mod procedure;
mod proxy;
mod report;
#[warn(clippy::disallowed_methods)]
pub mod resp;
#[warn(clippy::disallowed_methods)]
pub mod session;
pub mod undo;
#[warn(clippy::disallowed_methods)]
pub mod upstream;
mod web;
