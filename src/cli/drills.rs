//! Tells how many faults the drills of a run have injected.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    guard::{Policy, TeamRule},
    observe::printable,
    report::style::{CAUTION, counted},
};

/// It keeps counting while the policy is in use.
pub struct DrillCounts {
    seed: Option<u64>,
    drills: Vec<(Arc<str>, String, Arc<AtomicU64>)>,
}

impl DrillCounts {
    pub fn of(policy: &Policy) -> Self {
        let drills = policy.drills().map(|rule| {
            let details = rule.team.as_deref().map(TeamRule::details).unwrap_or_default();
            (rule.info.id.clone(), details.join(", "), rule.injected.clone())
        });
        Self { seed: policy.drill_seed, drills: drills.collect() }
    }

    /// Prints nothing without `--drills`.
    pub fn print(&self) {
        let Some(seed) = self.seed else { return };
        let total = self.drills.iter().map(|(.., count)| count.load(Relaxed)).sum();
        let faults = counted(total, "fault");
        anstream::eprintln!("\nDrills injected {faults}, with --seed {seed}.");
        for (id, details, count) in &self.drills {
            let (count, details) = (count.load(Relaxed), printable(details));
            let remark = if count == 0 { ", so it has tested nothing" } else { "" };
            anstream::eprintln!("  {id} ({details}): {count}{CAUTION}{remark}{CAUTION:#}");
        }
    }
}
