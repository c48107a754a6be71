//! Decides which keys without expiry get a TTL, and how long it is.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use crate::{
    audit::unix_millis,
    guard::{Matcher, Policy, TtlPolicies, TtlPolicy, any_of, rules},
    report::scan::PolicyRow,
};

pub struct TtlPlan<'a> {
    policies: &'a TtlPolicies,
    /// The `[[allow]]` entries that keep certain keys from getting a TTL.
    exceptions: Vec<&'a Matcher>,
    spread: Option<Duration>,
}

impl<'a> TtlPlan<'a> {
    pub fn new(policy: &'a Policy, spread: Option<Duration>) -> Self {
        let rule = policy.rules().iter().find(|rule| *rule.info.id == *rules::MISSING_TTL.id);
        let now = || unix_millis(SystemTime::now());
        let exceptions = (rule.iter().flat_map(|rule| rule.exceptions.iter()))
            .filter(|exception| !exception.keep_rewrite && !exception.has_ended(now))
            .map(|exception| &exception.matcher)
            .filter(|matcher| !matcher.keys.is_empty() || !matcher.dbs.is_empty());
        Self { policies: &policy.ttls, exceptions: exceptions.collect(), spread }
    }

    /// An empty row for each policy. The other methods name a policy by its index here.
    pub fn rows(&self) -> Vec<PolicyRow> {
        let row = |policy: &TtlPolicy| {
            let (shortest_ttl_ms, longest_ttl_ms) = self.millis(policy).into_inner();
            let prefix = String::from_utf8_lossy(&policy.prefix).into_owned();
            PolicyRow {
                prefix,
                db: policy.db,
                shortest_ttl_ms,
                longest_ttl_ms,
                ..PolicyRow::default()
            }
        };
        self.policies.all().iter().map(row).collect()
    }

    /// The index of the policy that gives this key a TTL.
    pub(super) fn covering(&self, db: u32, key: &[u8]) -> Option<usize> {
        let policy = self.policies.covering(Some(db), key)?;
        // Who wrote the key is unknown, so an exception's other conditions are taken to hold.
        let is_excepted = self.exceptions.iter().any(|matcher| {
            any_of(&matcher.keys, |glob| glob.matches(key)) && any_of(&matcher.dbs, |&it| it == db)
        });
        self.policies.all().element_offset(policy).filter(|_| !is_excepted)
    }

    pub(super) fn random_ttl_millis(&self, policy: usize) -> u64 {
        fastrand::u64(self.millis(&self.policies.all()[policy]))
    }

    /// All keys get their TTL at almost the same time, so they need more spread than a policy's
    /// jitter.
    fn millis(&self, policy: &TtlPolicy) -> RangeInclusive<u64> {
        let ttl = policy.ttl.unwrap_or_default();
        let spread = self.spread.unwrap_or(policy.jitter.max(ttl / 2));
        ttl.as_millis() as u64..=(ttl + spread).as_millis() as u64
    }
}
