//! What each sender may use of a rate. With a store for the fleet, that is this proxy's share of it.

use std::{
    collections::BTreeSet,
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Rate, RecentMap, Window, fingerprint_of};
use crate::guard::{Client, origin::ip};

/// The most spenders of one budget that have a share of their own. The others have an equal one.
pub const MAX_BUSY_SPENDERS: usize = 256;

/// An account for each spender. All workers share it.
pub struct Budget<M> {
    rate: Rate,
    accounts: RecentMap<Account<M>>,
    /// `None` without a store.
    shares: ArcSwapOption<Shares>,
    /// The spenders that have become busy since the last exchange with the store.
    busy: Mutex<BTreeSet<Spender>>,
}

/// Those who use one account. Unlike a fingerprint, it means the same on every proxy.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Spender<Name = String> {
    pub service: Option<Name>,
    pub user: Option<Name>,
    pub ip: Option<IpAddr>,
    /// Clients that may not be logged in must not use up a user's budget.
    pub may_lack_login: bool,
}

/// Counts what one spender has used.
pub trait Meter: Default + Send {
    fn used(&mut self, rate: Rate, now: Instant) -> u64;

    /// Keeps what has been used when the rate changes. `asked` is the demand of the last period.
    fn change_rate(&mut self, _from: Rate, _to: Rate, _asked: u64, _now: Instant) {}
}

/// A [`Budget`] as the exchange with the store sees it.
pub trait SharedBudget: Sync {
    fn rate(&self) -> Rate;
    fn take_busy(&self) -> BTreeSet<Spender>;
    fn usage(&self, spender: &Spender, now: Instant) -> Usage;
    fn shares(&self) -> Option<Arc<Shares>>;
    fn set_shares(&self, shares: Shares);
}

/// One spender's figures on this proxy.
#[derive(Debug, Default, Clone, Copy)]
pub struct Usage {
    /// What it asked for in the last period, whether it got it or not.
    pub asked: u64,
    pub used: u64,
}

/// How much of a budget this proxy may use.
#[derive(Debug)]
pub struct Shares {
    equal: u32,
    busy: HashMap<u64, Portion>,
}

/// This proxy's part of one spender's budget.
#[derive(Debug, Clone, Copy)]
pub struct Portion {
    pub share: u32,
    /// See [`Budget::fleet_factor`].
    pub fleet_factor: f64,
}

#[derive(Default)]
struct Account<M> {
    meter: M,
    /// It is boxed so that a proxy without a store does not pay for its size.
    demand: Option<Box<Demand>>,
}

struct Demand {
    asked: Window,
    /// The rate by which the meter last counted.
    share: Rate,
}

impl<M: Meter> Budget<M> {
    /// Remembers spenders as a [`RecentMap`] does. One that is forgotten starts afresh.
    pub fn new(rate: Rate, capacity: usize, lifetime: Duration) -> Self {
        let accounts = RecentMap::new(capacity, lifetime);
        Self { rate, accounts, shares: ArcSwapOption::empty(), busy: Mutex::default() }
    }

    /// Notes that `amount` is asked for, and lets `charge` take it under this proxy's share.
    pub fn spend<R>(
        &self,
        spender: Spender<&str>,
        amount: u64,
        now: Instant,
        charge: impl FnOnce(&mut M, Rate) -> R,
    ) -> R {
        let id = fingerprint_of(spender);
        self.accounts.upsert(id, now, |account| {
            let Some(shares) = &*self.shares.load() else {
                return charge(&mut account.meter, self.rate);
            };
            let demand = account.follow_share(shares.of(id), self.rate, now);
            let asked = demand.asked.add(amount.min(u32::MAX.into()), self.rate.period, now);
            if asked >= shares.busy_from() && !shares.busy.contains_key(&id) {
                self.note_busy(spender);
            }
            let share = demand.share;
            charge(&mut account.meter, share)
        })
    }

    /// Lets `give_back` return `amount`, which was spent a moment ago.
    pub fn refund(
        &self,
        spender: Spender<&str>,
        amount: u64,
        now: Instant,
        give_back: impl FnOnce(&mut M, Rate),
    ) {
        self.accounts.modify(fingerprint_of(spender), now, |Account { meter, demand }| {
            demand.iter_mut().for_each(|demand| demand.asked.subtract(amount));
            give_back(meter, demand.as_ref().map_or(self.rate, |demand| demand.share));
        });
    }

    /// What this proxy has for a spender that is not busy. Without a store it is the whole rate.
    pub fn equal_share(&self) -> u32 {
        self.shares.load().as_ref().map_or(self.rate.count.get(), |shares| shares.equal)
    }

    /// How many times as much the spender has used in the fleet as on this proxy.
    pub fn fleet_factor(&self, spender: Spender<&str>) -> f64 {
        let shares = self.shares.load();
        let portion = shares.as_ref().and_then(|shares| shares.busy.get(&fingerprint_of(spender)));
        portion.map_or(1.0, |portion| portion.fleet_factor)
    }

    /// Whether there is a store.
    pub fn is_shared(&self) -> bool {
        self.shares.load().is_some()
    }

    /// Follows a limit in a message, and says whether it is this proxy's or the fleet's.
    pub fn scope(&self, spender: Spender<&str>) -> impl fmt::Display + use<'_, M> {
        let id = fingerprint_of(spender);
        fmt::from_fn(move |f| match &*self.shares.load() {
            None => f.write_str("on this proxy"),
            Some(shares) if shares.of(id) >= self.rate.count.get() => f.write_str("in the fleet"),
            Some(shares) => write!(f, "in the fleet, of which this proxy has {}", shares.of(id)),
        })
    }

    fn note_busy(&self, spender: Spender<&str>) {
        let mut busy = self.busy.lock();
        if busy.len() < MAX_BUSY_SPENDERS {
            busy.insert(spender.owned());
        }
    }
}

impl<M: Meter> SharedBudget for Budget<M> {
    fn rate(&self) -> Rate {
        self.rate
    }

    fn take_busy(&self) -> BTreeSet<Spender> {
        std::mem::take(&mut self.busy.lock())
    }

    fn usage(&self, spender: &Spender, now: Instant) -> Usage {
        let (id, mut usage) = (fingerprint_of(spender), Usage::default());
        let share = self.shares().map_or(self.rate.count.get(), |shares| shares.of(id));
        self.accounts.modify(id, now, |account| {
            let Demand { asked, share } = account.follow_share(share, self.rate, now);
            let (asked, share) = (asked.total(share.period, now), *share);
            // A small share pays off a debt slowly, but after a period the fleet has paid it.
            usage = Usage { asked, used: account.meter.used(share, now).min(asked) };
        });
        usage
    }

    fn shares(&self) -> Option<Arc<Shares>> {
        self.shares.load_full()
    }

    fn set_shares(&self, shares: Shares) {
        self.shares.store(Some(Arc::new(shares)));
    }
}

impl<M: Meter> Account<M> {
    /// Moves the meter to the present share of the `whole` rate.
    fn follow_share(&mut self, share: u32, whole: Rate, now: Instant) -> &mut Demand {
        let demand = self.demand.get_or_insert_with(|| {
            let mut asked = Window::default();
            asked.add(self.meter.used(whole, now), whole.period, now);
            Box::new(Demand { asked, share: whole })
        });
        let share = Rate::new(share, whole.period);
        if share != demand.share {
            self.meter.change_rate(demand.share, share, demand.asked.total(whole.period, now), now);
            demand.share = share;
        }
        demand
    }
}

impl Shares {
    /// Gives every spender an equal share of the rate, and at least 1.
    pub fn equal(rate: Rate, proxies: u32) -> Self {
        let equal = (rate.count.get() / proxies.max(1)).max(1);
        Self { equal, busy: HashMap::default() }
    }

    pub fn equal_share(&self) -> u32 {
        self.equal
    }

    /// From this demand on, a spender is busy, and the fleet works out shares for it.
    pub fn busy_from(&self) -> u64 {
        (self.equal / 4).max(1).into()
    }

    pub fn set(&mut self, spender: &Spender, portion: Portion) {
        self.busy.insert(fingerprint_of(spender), portion);
    }

    pub fn of_spender(&self, spender: &Spender) -> u32 {
        self.of(fingerprint_of(spender))
    }

    fn of(&self, id: u64) -> u32 {
        self.busy.get(&id).map_or(self.equal, |portion| portion.share)
    }
}

impl<'a> Spender<&'a str> {
    /// The client's service, or else its address and user.
    pub fn origin_of(client: &'a Client) -> Self {
        let origin = match client.service.as_deref() {
            Some(service) => Self { service: Some(service), ..Self::default() },
            None => Self { user: client.user.as_deref(), ..Self::address_of(client) },
        };
        Self { may_lack_login: client.may_lack_login, ..origin }
    }

    pub fn address_of(client: &Client) -> Self {
        Self { ip: ip(client), ..Self::default() }
    }

    /// The result has the same fingerprint.
    fn owned(self) -> Spender {
        let Self { service, user, ip, may_lack_login } = self;
        Spender { service: service.map(Into::into), user: user.map(Into::into), ip, may_lack_login }
    }
}

impl Meter for Window {
    fn used(&mut self, rate: Rate, now: Instant) -> u64 {
        self.total(rate.period, now)
    }
}
