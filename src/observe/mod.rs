//! What the proxy knows about its traffic and about itself: findings, traffic figures and health.

mod findings;
mod health;
pub mod needs;
pub mod payload;
pub mod printable;
pub mod rfc3339;
mod sender;
mod services;
pub mod traffic;
pub mod wording;

pub use findings::{Finding, FindingKey, Findings, VerdictKind, is_client};
pub use health::Health;
pub use printable::printable;
pub use sender::Sender;
pub use services::ServiceTotals;
pub use traffic::Traffic;

use std::sync::Arc;

/// Everything that the workers report to.
#[derive(Clone, Default)]
pub struct Telemetry {
    pub findings: Arc<Findings>,
    pub traffic: Arc<Traffic>,
    pub services: Arc<ServiceTotals>,
    pub health: Arc<Health>,
}

/// A hundred different words that a key's shape keeps until their position is folded.
#[cfg(test)]
fn test_names() -> impl Iterator<Item = String> {
    let letters = || "klmnprstvz".chars();
    letters().flat_map(move |first| letters().map(move |second| format!("{first}a{second}o")))
}
