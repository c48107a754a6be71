//! Whether the keys of one shape get an expiry.
//!
//! A write that names an expiry is known to leave one. For the others only the server knows, since
//! an EXPIRE may follow or the key may have had a TTL before. A sample of them is checked with
//! PTTL.

use serde::{Deserialize, Serialize};

use crate::{
    command::{Change, Effect},
    guard::{Action, rules},
    session::Exchange,
};

/// Where a shape's writes get their expiry from. The three shares add up to 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TtlCoverage {
    pub app: f64,
    pub policy: f64,
    pub none: f64,
    /// How many keys the server was asked about. With 0, `none` is an upper bound.
    pub checked: u64,
}

/// What a write says about its key's expiry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteKind {
    /// It names an expiry along with the value.
    Timed,
    /// It gives an existing key an expiry.
    Expire,
    /// It names none, and a `[[ttl]]` policy was applied to it.
    UnderPolicy,
    Untimed,
}

/// The weights of one shape's writes.
#[derive(Debug, Default)]
pub struct WriteWeights {
    timed: f64,
    expires: f64,
    under_policy: CheckedWrites,
    untimed: CheckedWrites,
    /// How many checks were answered. Unlike the weights, it does not decay.
    checks: u64,
}

/// Writes of one kind, and the results of checking them with PTTL.
#[derive(Debug, Default)]
struct CheckedWrites {
    all: f64,
    /// The writes since the last one that was checked. The next check stands for them.
    since_check: f64,
    with_ttl: f64,
    without_ttl: f64,
    gone: f64,
    /// A check is under way, or has been answered.
    is_asked: bool,
}

impl WriteKind {
    pub fn of(exchange: &Exchange, change: Change) -> Option<Self> {
        let command = &exchange.command;
        let is_under_policy = exchange.verdict.is_some_and(|verdict| {
            verdict.enforced
                && verdict.action == Action::Rewrite
                && *verdict.rule == *rules::MISSING_TTL.id
        });
        match (change, command.spec.effect) {
            (Change::Settled, Effect::Sets | Effect::Restores) => Some(Self::Timed),
            (Change::Settled, Effect::Expires) => Some(Self::Expire),
            (Change::Settled, Effect::MayExpire) if command.expiry().is_set() => Some(Self::Expire),
            (Change::Settled, Effect::Persists) => Some(Self::Untimed),
            // A check would look for the key in the wrong database.
            (Change::Settled, _) | (Change::Received { db: Some(_), .. }, _) => None,
            _ if is_under_policy => Some(Self::UnderPolicy),
            _ => Some(Self::Untimed),
        }
    }
}

impl WriteWeights {
    /// Counts a write. If it should be checked, returns the weight that the check stands for.
    ///
    /// The first `density` writes are checked, and then fewer and fewer, so that a burst of writes
    /// is sampled from start to end. The very first is checked at any density.
    pub fn add(&mut self, write: WriteKind, weight: f64, density: Option<f64>) -> Option<f64> {
        match write {
            WriteKind::Timed => self.timed += weight,
            WriteKind::Expire => self.expires += weight,
            WriteKind::UnderPolicy | WriteKind::Untimed => {}
        }
        let kind = self.checked(write)?;
        kind.all += weight;
        kind.since_check += weight;
        let is_due = fastrand::f64() < density? * weight / kind.all || !kind.is_asked;
        kind.is_asked = true;
        is_due.then(|| std::mem::take(&mut kind.since_check))
    }

    /// Takes the server's reply to PTTL. Without one, the next write is checked instead.
    pub fn add_check(&mut self, write: WriteKind, weight: f64, pttl: Option<i64>) {
        let Some(kind) = self.checked(write) else { return };
        let Some(pttl) = pttl else {
            kind.since_check += weight;
            kind.is_asked = kind.estimate().is_some();
            return;
        };
        match pttl {
            -2 => kind.gone += weight,
            -1 => kind.without_ttl += weight,
            _ => kind.with_ttl += weight,
        }
        self.checks += 1;
    }

    pub fn decay(&mut self, factor: f64) {
        self.weights().for_each(|weight| *weight *= factor);
    }

    pub fn merge(&mut self, mut other: Self) {
        self.weights().zip(other.weights()).for_each(|(weight, other)| *weight += *other);
        self.checks += other.checks;
    }

    /// `None` if every key that was checked is gone.
    pub fn coverage(&self) -> Option<TtlCoverage> {
        // Without a check, each write is taken to need an EXPIRE of its own.
        let matched = self.expires.min(self.untimed.all);
        let (by_app, untimed_none) =
            self.untimed.estimate().unwrap_or((matched, self.untimed.all - matched));
        let (by_policy, policy_none) =
            self.under_policy.estimate().unwrap_or((self.under_policy.all, 0.0));
        // The app's own EXPIRE replaces the TTL of a policy.
        let overridden = (self.expires - matched).min(by_policy);
        let only_expires = if self.untimed.all + self.under_policy.all > 0.0 { 0.0 } else { 1.0 };
        let app = self.timed + by_app + overridden + only_expires * self.expires;
        let (policy, none) = (by_policy - overridden, untimed_none + policy_none);
        let sum = app + policy + none;
        let is_guess = untimed_none > 0.0 && self.untimed.estimate().is_none();
        (sum > 0.0).then(|| TtlCoverage {
            app: app / sum,
            policy: policy / sum,
            none: none / sum,
            checked: if is_guess && policy_none == 0.0 { 0 } else { self.checks },
        })
    }

    fn checked(&mut self, write: WriteKind) -> Option<&mut CheckedWrites> {
        match write {
            WriteKind::Timed | WriteKind::Expire => None,
            WriteKind::UnderPolicy => Some(&mut self.under_policy),
            WriteKind::Untimed => Some(&mut self.untimed),
        }
    }

    fn weights(&mut self) -> impl Iterator<Item = &mut f64> {
        let checked = [&mut self.under_policy, &mut self.untimed].into_iter().flat_map(|kind| {
            let CheckedWrites { all, since_check, with_ttl, without_ttl, gone, is_asked: _ } = kind;
            [all, since_check, with_ttl, without_ttl, gone]
        });
        checked.chain([&mut self.timed, &mut self.expires])
    }
}

impl CheckedWrites {
    /// The weight of the writes whose key has a TTL, and of those whose key has none.
    fn estimate(&self) -> Option<(f64, f64)> {
        let checked = self.with_ttl + self.without_ttl + self.gone;
        let scale = self.all / checked;
        (checked > 0.0).then_some((self.with_ttl * scale, self.without_ttl * scale))
    }
}
