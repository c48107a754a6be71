//! Findings: what the rules found, each once, with a count.

mod allow;
mod finding;
mod table;

pub use finding::{Finding, FindingKey};
pub use table::{Findings, VerdictKind};

#[cfg(test)]
mod tests;
