//! The binary against real servers, a module for each topic.

mod audit;
mod cli;
mod config;
mod guardrails;
mod http;
mod report;
mod rules;
pub mod support;
