//! Keeps a fault that affects every connection from filling the log.

use std::{
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Logs at most one warning a second.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn warn(&self, message: impl fmt::Display) {
        let mut last = self.0.lock();
        if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
            *last = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}
