//! The binary against real servers, a module for each topic.

mod audit;
mod cli;
mod cluster;
mod commands;
mod config;
mod faults;
mod forwarding;
mod guardrails;
mod http;
mod keys;
mod lanes;
mod limits;
mod reload;
mod report;
mod rules;
mod run;
mod scripts;
mod sentinel;
mod shutdown;
mod sockets;
pub mod support;
mod tls;
mod ttl;
mod ttl_model;
