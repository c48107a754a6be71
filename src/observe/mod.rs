//! What the proxy tells people: findings, the audit log, metrics and the dashboard.

pub mod audit;
mod findings;
mod health;
pub mod http;
mod page;
mod printable;
mod recorder;
pub mod report;
mod rfc3339;
pub mod traffic;
mod wording;

pub use findings::{Finding, Findings, Sender};
pub use health::Health;
pub use printable::printable;
pub use recorder::{FINDINGS_TARGET, Observatory, Recorder};
pub use traffic::Traffic;
