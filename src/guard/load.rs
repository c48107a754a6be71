//! How much of a server's time its heaviest sender has taken.

use std::time::Duration;

/// What the sender with the most server time did in the last few seconds.
#[derive(Debug, Clone)]
pub struct ServerLoad {
    pub period: Duration,
    /// The server's time for this sender, and for all others of this proxy.
    pub seconds: f64,
    pub others_seconds: f64,
    /// How much later than on an idle server the others' replies came, on average.
    pub others_wait: Duration,
    /// How often it sent the command or script on which it spent the most time.
    pub calls: f64,
    /// The key shape on which that command spent the most.
    pub shape: Option<String>,
    /// The figures are estimates that the server's INFO has not confirmed.
    pub is_rough: bool,
}

impl ServerLoad {
    /// The part of the period, from 0 to 1, in which the server worked for this sender.
    pub fn part_of_time(&self) -> f64 {
        self.seconds / self.period.as_secs_f64()
    }
}
