//! Divides a budget among the proxies.
//!
//! Each proxy has an equal share of a spender's budget until that spender is busy on one of them.
//! Then all work out the same shares from each other's claims. A proxy lowers its share at once, but
//! raises it only by what the others have given up, so the shares add up to no more than the
//! budget and a small reserve.

use std::{cmp::Reverse, collections::BTreeMap, time::Instant};

use serde::{Deserialize, Serialize};

use crate::guard::{MAX_BUSY_SPENDERS, Portion, SharedBudget, Shares, Spender, Usage};

/// The part of an equal share that a proxy keeps, however busy the spender is elsewhere.
const RESERVE: f64 = 0.1;

/// What one proxy wants and has of one spender's budget.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    spender: Spender,
    wanted: u32,
    used: u32,
    share: u32,
}

/// Each other proxy's claims on one budget.
#[derive(Default)]
pub struct Others<'a> {
    pub running: Vec<&'a [Claim]>,
    /// What these have used counts until it is a period old.
    pub stopped: Vec<&'a [Claim]>,
}

/// The other proxies' claims for one spender.
#[derive(Default)]
struct Rivals<'a> {
    /// A running proxy that has made no claim holds an equal share.
    running: Vec<&'a Claim>,
    used_by_stopped: u64,
}

/// Sets this proxy's shares of the budget, and returns the claims that it must now publish.
/// `previous` are those that it returned last.
pub fn divide(
    budget: &dyn SharedBudget,
    previous: &[Claim],
    others: &Others,
    now: Instant,
) -> Vec<Claim> {
    let mut spenders = others.by_spender();
    for spender in previous.iter().map(|it| it.spender.clone()).chain(budget.take_busy()) {
        spenders.entry(spender).or_default();
    }
    let (rate, proxies) = (budget.rate(), others.running.len() + 1);
    let (old, mut shares) = (budget.shares(), Shares::equal(rate, proxies as u32));
    let division = Division { whole: rate.count.get().into(), proxies, equal: &shares };

    let mut busy = Vec::new();
    for (spender, rivals) in spenders {
        let share = old.as_deref().unwrap_or(&shares).of_spender(&spender);
        let mut claim = Claim::new(budget.usage(&spender, now), spender, share);
        claim.share = division.share(&claim, &rivals);
        if division.is_needed(&claim, &rivals) {
            busy.push((claim, rivals));
        }
    }
    busy.sort_by_key(|(claim, rivals)| Reverse(rivals.wanted().sum::<u64>() + claim.wanted()));
    busy.truncate(MAX_BUSY_SPENDERS);
    for (claim, rivals) in &busy {
        let fleet_factor = 1.0 + rivals.used() as f64 / f64::from(claim.used.max(1));
        shares.set(&claim.spender, Portion { share: claim.share, fleet_factor });
    }
    budget.set_shares(shares);
    // Workers may have spent more of a share before it was lowered.
    let claims = busy.into_iter().map(|(claim, _)| claim);
    claims.map(|it| Claim { used: narrow(budget.usage(&it.spender, now).used), ..it }).collect()
}

struct Division<'a> {
    whole: u64,
    proxies: usize,
    equal: &'a Shares,
}

impl Division<'_> {
    /// What this proxy should have, as far as the others do not hold it.
    fn share(&self, own: &Claim, rivals: &Rivals) -> u32 {
        let left = self.whole.saturating_sub(rivals.used_by_stopped);
        let mut wanted: Vec<_> = [own.wanted()].into_iter().chain(rivals.wanted()).collect();
        wanted.resize(self.proxies, 0);
        let fair = match wanted.iter().any(|&wanted| wanted >= self.equal.busy_from()) {
            true => fair_share(left, &wanted),
            false => left / self.proxies as u64,
        };
        let silent = (self.proxies - 1).saturating_sub(rivals.running.len()) as u64;
        let held: u64 = rivals.running.iter().map(|it| u64::from(it.share.max(it.used))).sum();
        let free = left.saturating_sub(held + silent * u64::from(self.equal.equal_share()));
        let reserve = (f64::from(self.equal.equal_share()) * RESERVE) as u32;
        narrow(fair.min(free)).max(reserve).max(1)
    }

    /// Whether the spender must not yet go back to equal shares.
    fn is_needed(&self, own: &Claim, rivals: &Rivals) -> bool {
        let (busy_from, equal) = (self.equal.busy_from(), self.equal.equal_share());
        let is_busy = |claim: &Claim| claim.wanted() >= busy_from || claim.share > equal;
        is_busy(own)
            || rivals.running.iter().any(|claim| is_busy(claim))
            || rivals.used_by_stopped >= busy_from
    }
}

/// The first proxy's part of `whole`, given what each proxy wants. One of them wants something.
fn fair_share(whole: u64, wanted: &[u64]) -> u64 {
    let (mut left, proxies) = (whole as f64, wanted.len() as f64);
    let reserve = left / proxies * RESERVE;
    let mut needs: Vec<_> = wanted.iter().map(|&wanted| (wanted as f64).max(reserve)).collect();
    let own = needs[0];
    // The smaller needs are met in full, and the larger ones divide the rest equally.
    needs.sort_by(f64::total_cmp);
    for (met, need) in needs.into_iter().enumerate() {
        let level = left / (proxies - met as f64);
        if need >= level {
            return own.min(level).ceil() as u64;
        }
        left -= need;
    }
    // Half of what nobody wants goes where the spender is busy, and half to all alike.
    let busyness = wanted[0] as f64 / wanted.iter().sum::<u64>() as f64;
    (own + left * (busyness + 1.0 / proxies) / 2.0).ceil() as u64
}

impl Claim {
    fn new(Usage { asked, used }: Usage, spender: Spender, share: u32) -> Self {
        // A client that is delayed asks for no more than it gets, so a full share counts as too small.
        let is_full = used.saturating_mul(10) >= u64::from(share) * 9;
        let wanted = if is_full { asked.max(u64::from(share) * 2) } else { asked };
        Self { spender, wanted: narrow(wanted), used: narrow(used), share }
    }

    fn wanted(&self) -> u64 {
        self.wanted.into()
    }
}

impl<'a> Others<'a> {
    fn by_spender(&self) -> BTreeMap<Spender, Rivals<'a>> {
        let mut spenders = BTreeMap::<_, Rivals>::new();
        for claim in self.running.iter().copied().flatten() {
            spenders.entry(claim.spender.clone()).or_default().running.push(claim);
        }
        for claim in self.stopped.iter().copied().flatten() {
            spenders.entry(claim.spender.clone()).or_default().used_by_stopped +=
                u64::from(claim.used);
        }
        spenders
    }
}

impl Rivals<'_> {
    fn wanted(&self) -> impl Iterator<Item = u64> {
        self.running.iter().map(|claim| claim.wanted())
    }

    fn used(&self) -> u64 {
        self.running.iter().map(|claim| u64::from(claim.used)).sum::<u64>() + self.used_by_stopped
    }
}

fn narrow(amount: u64) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests;
