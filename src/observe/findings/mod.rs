//! Findings: each distinct problem that a rule found, with a count.

mod allow;
mod counted;
mod covered;
mod finding;
mod instances;
mod table;

pub use finding::{Finding, FindingKey};
pub use instances::is_client;
pub use table::{Findings, VerdictKind};

#[cfg(test)]
mod tests;
