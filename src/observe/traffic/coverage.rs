//! Whether the keys of one shape get an expiry, judged from the commands alone.

use serde::Serialize;

use crate::{
    command::{Change, Command, Effect},
    guard::Policy,
};

/// Where a shape's writes get their expiry from. The three shares add up to 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Coverage {
    pub app: f64,
    pub policy: f64,
    pub none: f64,
}

/// The weights of one shape's writes.
#[derive(Default)]
pub struct Writes {
    /// Wrote a value together with its expiry.
    timed: f64,
    /// Wrote a value and cleared the expiry.
    replaced: f64,
    /// Wrote and kept whatever expiry there was.
    updated: f64,
    /// Set an expiry afterwards.
    expiries: f64,
    /// The latest key written without expiry, to ask the policy about. It is never shown.
    sink: Vec<u8>,
    witness_db: Option<u32>,
}

/// Longer than any sensible `[[ttl]]` prefix.
const WITNESS_LENGTH: usize = 256;

impl Writes {
    pub fn add(
        &mut self,
        command: &Command,
        db: Option<u32>,
        key: &[u8],
        change: Change,
        weight: f64,
    ) {
        let sum = match (change, command.spec.effect) {
            (Change::Replaced, _) => &mut self.replaced,
            (Change::Updated, _) => &mut self.updated,
            (Change::Settled, Effect::Sets | Effect::Restores) => &mut self.timed,
            (Change::Settled, Effect::Expires) => &mut self.expiries,
            (Change::Settled, Effect::MayExpire) if command.expiry().is_set() => &mut self.expiries,
            _ => return,
        };
        *sum += weight;
        if change != Change::Settled {
            key[..key.len().min(WITNESS_LENGTH)].clone_into(&mut self.sink);
            self.witness_db = db;
        }
    }

    pub fn fade(&mut self, factor: f64) {
        for sum in [&mut self.timed, &mut self.replaced, &mut self.updated, &mut self.expiries] {
            *sum *= factor;
        }
    }

    /// A sample rarely holds both a write and its EXPIRE, so they are matched by number. Each
    /// replacement needs an EXPIRE of its own, while one serves any number of updates.
    pub fn coverage(&self, policy: &Policy) -> Option<Coverage> {
        let app = if self.timed + self.replaced > 0.0 {
            (self.timed + self.expiries.min(self.replaced)) / (self.timed + self.replaced)
        } else if self.expiries > 0.0 {
            1.0
        } else if self.updated > 0.0 {
            0.0
        } else {
            return None;
        };
        let attached =
            policy.attaches_ttls() && policy.ttls.covering(self.witness_db, &self.sink).is_some();
        let (policy, none) = if attached { (1.0 - app, 0.0) } else { (0.0, 1.0 - app) };
        Some(Coverage { app, policy, none })
    }
}
