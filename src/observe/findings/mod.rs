//! Findings: each distinct problem that a rule found, with a count.

mod allow;
mod finding;
mod table;

pub use finding::{Finding, FindingKey};
pub use table::{Findings, VerdictKind};

#[cfg(test)]
mod tests;
