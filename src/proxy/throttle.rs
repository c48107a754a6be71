//! Keeps a fault that affects every connection from filling the log.

use std::{
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::guard::{RecentMap, fingerprint_of};

/// Logs at most one warning a second, and each text at most once a minute.
pub struct Throttle {
    last: Mutex<Option<Instant>>,
    logged: RecentMap<()>,
}

impl Throttle {
    pub fn warn(&self, message: impl fmt::Display) {
        let (mut last, now) = (self.last.lock(), Instant::now());
        if last.is_none_or(|last| now - last >= Duration::from_secs(1)) {
            let message = message.to_string();
            if self.logged.insert_new(fingerprint_of(&message), (), now) {
                *last = Some(now);
                tracing::warn!("{message}");
            }
        }
    }
}

impl Default for Throttle {
    fn default() -> Self {
        Self { last: Mutex::default(), logged: RecentMap::new(1024, Duration::from_mins(1)) }
    }
}
