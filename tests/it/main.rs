//! The binary against real servers, a module for each topic.

mod guardrails;
pub mod support;
