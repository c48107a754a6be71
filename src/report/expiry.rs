//! Finds the key shapes that are written without expiry.

use super::{filter::removes_elements, record::Record, suggest::ShapeFacts};
use crate::{
    command::{Effect, Role, Spec},
    guard::{Action, rules},
};

/// What was done to the keys of one shape.
#[derive(Debug, Default)]
pub struct ShapeUse {
    pub uses: u64,
    /// Writes that left the key with no expiry, such as a plain SET.
    replacements: u64,
    /// Writes that kept whatever expiry the key had, such as HSET.
    updates: u64,
    /// EXPIRE and its like, each of which may make up for a replacement.
    later_expiries: u64,
    has_expiries: bool,
    longest_ttl_ms: i64,
    /// Used as a queue, or written by a script that may be one.
    must_stay: bool,
    is_scripted: bool,
}

impl ShapeUse {
    /// Notes a use as the command's key at `position`.
    pub fn note(&mut self, record: &Record, spec: &Spec, position: usize) {
        self.uses += 1;
        self.must_stay |= serves_a_queue(spec);
        if record.failed() || record.noop {
            return;
        }
        if let Some(ttl) = record.ttl_ms {
            self.has_expiries = true;
            self.longest_ttl_ms = self.longest_ttl_ms.max(ttl);
            let is_later = matches!(spec.effect, Effect::Expires | Effect::MayExpire);
            self.later_expiries += u64::from(is_later);
        } else if record.rule_that(Action::Rewrite) == Some(rules::MISSING_TTL.id) {
            self.has_expiries = true;
        } else {
            match (spec.effect, position) {
                (Effect::Sets, _) if record.keepttl => self.updates += 1,
                (Effect::Sets, _)
                | (Effect::Replaces | Effect::Restores, 0)
                | (Effect::Stores, 1) => {
                    self.replacements += 1;
                }
                (Effect::Updates(_), 0) if !removes_elements(spec) => self.updates += 1,
                (Effect::Opaque, _) => (self.must_stay, self.is_scripted) = (true, true),
                _ => {}
            }
        }
    }

    /// An app that ever sets an expiry may set it once for many updates, and a script may set any.
    pub fn without_expiry(&self) -> u64 {
        let updates = if self.has_expiries || self.is_scripted { 0 } else { self.updates };
        self.replacements.saturating_sub(self.later_expiries) + updates
    }

    pub fn facts(&self, shape: String) -> ShapeFacts {
        let Self { must_stay, longest_ttl_ms, .. } = *self;
        let lacks_expiry = self.without_expiry() > 0;
        ShapeFacts { shape, lacks_expiry, must_stay, longest_ttl_ms, needs_grace: false }
    }

    /// A queue that was forgotten could be offered a TTL, so queues are forgotten last.
    pub fn weight(&self) -> u64 {
        if self.must_stay { u64::MAX } else { self.uses }
    }
}

/// A log may show only a queue's producers, so pushing counts as much as popping.
fn serves_a_queue(spec: &Spec) -> bool {
    matches!(spec.role, Role::Blocking | Role::StreamRead)
        || spec.effect == Effect::Pops
        || matches!(
            spec.name,
            "LPUSH" | "RPUSH" | "LPOP" | "RPOP" | "LMOVE" | "RPOPLPUSH" | "SPOP" | "ZPOPMIN"
        )
        || matches!(spec.name, "ZPOPMAX" | "XADD" | "XACK" | "XCLAIM" | "XAUTOCLAIM")
}
