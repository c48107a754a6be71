//! The allowances of the senders under one `rate`.

use std::{
    fmt,
    time::{Duration, Instant},
};

use crate::guard::{Allowance, Client, Origin, Rate, RecentMap, fingerprint_of};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    pub rate: Rate,
    pub unit: RateUnit,
    pub per: RateScope,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RateUnit {
    Commands,
    /// Of requests and replies together.
    Bytes,
}

/// Who shares one allowance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RateScope {
    /// The connections from one IP address. Those on a Unix socket count as one address.
    Address,
    User,
    /// Clients without a service count by their address and user.
    Service,
    All,
}

/// Displays as `10 in 1s for each address`.
impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scope = match self.per {
            RateScope::Address => "for each address",
            RateScope::User => "for each user",
            RateScope::Service => "for each service",
            RateScope::All => "for all clients together",
        };
        let unit = if self.unit == RateUnit::Bytes { " bytes" } else { "" };
        let Rate { count, period } = self.rate;
        write!(f, "{count}{unit} in {} {scope}", humantime::format_duration(period))
    }
}

/// Remembers at least the 65,536 latest senders, in at most about 8 MB. One that is forgotten
/// starts with a full allowance.
pub(super) struct Limiter {
    pub limit: RateLimit,
    allowances: RecentMap<Allowance>,
}

impl Limiter {
    pub fn new(limit: RateLimit) -> Self {
        Self { limit, allowances: Self::table(limit) }
    }

    /// A table for what else a rule remembers of each sender or client.
    pub fn table<V>(limit: RateLimit) -> RecentMap<V> {
        // A sender in debt sends nothing while it waits, and must not be forgotten meanwhile.
        RecentMap::new(65_536, limit.rate.period + Duration::from_hours(1))
    }

    /// The same for all clients that share an allowance.
    pub fn sender(&self, client: &Client) -> u64 {
        match self.limit.per {
            RateScope::Address => fingerprint_of(client.address.map(|at| at.ip().to_canonical())),
            RateScope::User => fingerprint_of(&client.user),
            RateScope::Service => Origin::fingerprint(client),
            RateScope::All => 0,
        }
    }

    /// Takes all of `amount` and returns true, or takes nothing.
    pub fn admits(&self, client: &Client, amount: u64, now: Instant) -> bool {
        self.change(client, now, |allowance, rate| allowance.take(rate, amount, now))
    }

    /// Takes `amount` even if that leaves a debt, and returns when the debt will be paid.
    pub fn reserve(&self, client: &Client, amount: u64, now: Instant) -> Instant {
        self.change(client, now, |allowance, rate| allowance.reserve(rate, amount, now))
    }

    pub fn refund(&self, client: &Client, amount: u64, now: Instant) {
        self.change(client, now, |allowance, rate| allowance.refund(rate, amount));
    }

    fn change<R>(
        &self,
        client: &Client,
        now: Instant,
        change: impl FnOnce(&mut Allowance, Rate) -> R,
    ) -> R {
        self.allowances.upsert(self.sender(client), now, |it| change(it, self.limit.rate))
    }
}
