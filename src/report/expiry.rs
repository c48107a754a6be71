//! Finds the key shapes that are written without expiry, and the `[[ttl]]` blocks that are safe.

use std::time::Duration;

use super::{Count, filter::removes_elements, record::Record};
use crate::{
    command::{Effect, Role, Spec},
    guard::{Action, TtlPolicies, is_named_like_a_lock, job_queue_under, rules},
    observe::printable,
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

    /// A queue that was forgotten could be offered a TTL, so queues are forgotten last.
    pub fn weight(&self) -> u64 {
        if self.must_stay { u64::MAX } else { self.uses }
    }
}

/// A block for each bare shape whose prefix reaches no queue, lock, script's key or present policy.
pub fn suggest(bare: &[Count], shapes: &[(String, &ShapeUse)], policies: &TtlPolicies) -> String {
    let mut prefixes: Vec<&str> = Vec::new();
    let mut blocks = Vec::new();
    for prefix in bare.iter().filter_map(|shape| prefix_of(&shape.name)) {
        // `job:{id}:wait` may well begin with `job:x`, so compare only what is literal in both.
        let may_reach = |shape: &str| {
            shape.starts_with(prefix) || literal_start(shape).is_some_and(|s| prefix.starts_with(s))
        };
        let is_unsafe = job_queue_under(prefix.as_bytes()).is_some()
            || shapes.iter().any(|(shape, used)| {
                may_reach(shape) && (used.must_stay || is_named_like_a_lock(shape.as_bytes()))
            });
        let has_policy =
            policies.all().iter().any(|policy| prefix.as_bytes().starts_with(&policy.prefix));
        if !is_unsafe && !has_policy && !prefixes.contains(&prefix) {
            prefixes.push(prefix);
            let covered = shapes.iter().filter(|(shape, _)| shape.starts_with(prefix));
            blocks.push(block(prefix, &covered.collect::<Vec<_>>()));
        }
    }
    blocks.join("\n")
}

fn block(prefix: &str, covered: &[&(String, &ShapeUse)]) -> String {
    const NAMED: usize = 4;
    let mut names: Vec<_> =
        covered.iter().take(NAMED).map(|(shape, _)| printable(shape).to_string()).collect();
    if covered.len() > NAMED {
        names.push(format!("{} more", covered.len() - NAMED));
    }
    let bare = covered.iter().filter(|(_, used)| used.without_expiry() > 0);
    let longest = bare.map(|(_, used)| used.longest_ttl_ms).max().unwrap_or(0);
    let (seconds, origin) = match (longest as u64).div_ceil(1000) {
        seconds @ 1..=31_536_000 => (seconds, "the longest that the app itself sets here"),
        _ => (24 * 3600, "a guess: choose how stale these may get"),
    };
    let ttl = match seconds {
        _ if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        _ => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    };
    let names = names.join(", ");
    format!("[[ttl]]  # covers {names}\nprefix = \"{prefix}\"\nttl = \"{ttl}\"  # {origin}\n")
}

/// What all keys of the shape begin with. `None` for a lone key, which cannot pile up.
fn prefix_of(shape: &str) -> Option<&str> {
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
    literal_start(shape).filter(|prefix| {
        prefix.bytes().all(is_plain) && prefix.bytes().any(|byte| byte.is_ascii_alphabetic())
    })
}

fn literal_start(shape: &str) -> Option<&str> {
    let end = ["{id}", "{ip}", "{email}"].iter().filter_map(|mark| shape.find(mark)).min()?;
    Some(&shape[..end]).filter(|start| !start.is_empty())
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
