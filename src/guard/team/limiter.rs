//! The allowances of the senders under one `rate`.

use std::{
    fmt,
    time::{Duration, Instant},
};

use crate::guard::{
    Allowance, Budget, Client, Rate, RecentMap, SharedBudget, Spender, fingerprint_of,
};

const CAPACITY: usize = 65_536;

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

/// Remembers at least the 65,536 latest senders, in at most about 15 MB. One that is forgotten
/// starts with a full allowance.
pub(super) struct Limiter {
    pub limit: RateLimit,
    allowances: Budget<Allowance>,
}

impl Limiter {
    pub fn new(limit: RateLimit) -> Self {
        Self { limit, allowances: Budget::new(limit.rate, CAPACITY, lifetime(limit)) }
    }

    /// A table for what else a rule remembers of each sender or client.
    pub fn table<V>(limit: RateLimit) -> RecentMap<V> {
        RecentMap::new(CAPACITY, lifetime(limit))
    }

    /// The same for all clients that share an allowance.
    pub fn sender(&self, client: &Client) -> u64 {
        fingerprint_of(self.spender(client))
    }

    pub fn budget(&self) -> &dyn SharedBudget {
        &self.allowances
    }

    /// The limit, and whether it is this proxy's or the fleet's.
    pub fn describe(&self, client: &Client) -> impl fmt::Display + use<'_> {
        let scope = self.allowances.scope(self.spender(client));
        fmt::from_fn(move |f| write!(f, "{} {scope}", self.limit))
    }

    /// Takes all of `amount` and returns true, or takes nothing.
    pub fn admits(&self, client: &Client, amount: u64, now: Instant) -> bool {
        let take = |allowance: &mut Allowance, share| allowance.take(share, amount, now);
        self.allowances.spend(self.spender(client), amount, now, take)
    }

    /// Takes `amount` even if that leaves a debt, and returns when the debt will be paid.
    pub fn reserve(&self, client: &Client, amount: u64, now: Instant) -> Instant {
        self.allowances.spend(self.spender(client), amount, now, |allowance, share| {
            let (turn, equal) =
                (allowance.reserve(share, amount, now), self.allowances.equal_share());
            // A share that is too small soon grows, but a turn cannot be moved up afterwards.
            match share.count.get() {
                share if share < equal => now + (turn - now) / equal * share,
                _ => turn,
            }
        })
    }

    pub fn refund(&self, client: &Client, amount: u64, now: Instant) {
        let refund = |allowance: &mut Allowance, share| allowance.refund(share, amount);
        self.allowances.refund(self.spender(client), amount, now, refund);
    }

    fn spender<'a>(&self, client: &'a Client) -> Spender<&'a str> {
        match self.limit.per {
            RateScope::Address => Spender::address_of(client),
            RateScope::User => Spender { user: client.user.as_deref(), ..Spender::default() },
            RateScope::Service => Spender::origin_of(client),
            RateScope::All => Spender::default(),
        }
    }
}

/// A sender in debt sends nothing while it waits, and must not be forgotten meanwhile.
fn lifetime(limit: RateLimit) -> Duration {
    limit.rate.period + Duration::from_hours(1)
}
