//! What the proxy tells people: findings, the audit log, metrics and the dashboard.

mod findings;
mod health;

pub use findings::{Finding, Findings, Sender};
pub use health::Health;
