//! The binary against real servers, a module for each topic.

mod cli;
mod config;
mod guardrails;
mod http;
mod rules;
pub mod support;
