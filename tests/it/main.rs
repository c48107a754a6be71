//! The binary against real servers, a module for each topic.

mod audit;
mod cli;
mod commands;
mod config;
mod forwarding;
mod guardrails;
mod http;
mod keys;
mod lanes;
mod report;
mod rules;
mod scripts;
pub mod support;
mod ttl;
mod ttl_model;
