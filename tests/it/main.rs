//! The binary against real servers, a module for each topic.

mod guardrails;
mod http;
mod rules;
pub mod support;
