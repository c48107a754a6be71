//! Rates, and the allowance that one sender has under a rate.

use std::{
    fmt,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use super::Meter;

/// Keeps a debt within what an instant can hold. It is longer than any period.
const LONGEST_REFILL: Duration = Duration::from_hours(24 * 365);

/// A burst of `count` passes at once, and then `count` in each `period`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Duration,
}

/// A token bucket. It starts full.
#[derive(Debug, Default, Clone, Copy)]
pub struct Allowance {
    /// When the bucket will be full again.
    full_at: Option<Instant>,
    /// When the debt of the latest reservation is paid.
    last_turn: Option<Instant>,
    /// What had been used when the rate last changed.
    used_before: u64,
}

impl Rate {
    /// A `count` of 0 is taken as 1.
    pub const fn new(count: u32, period: Duration) -> Self {
        let count = if let Some(count) = NonZeroU32::new(count) { count } else { NonZeroU32::MIN };
        Self { count, period }
    }

    fn time_for(self, amount: u64) -> Duration {
        let nanos = self.period.as_nanos() * u128::from(amount) / u128::from(self.count.get());
        Duration::from_nanos(nanos.min(LONGEST_REFILL.as_nanos()) as u64)
    }
}

/// Displays as the configuration has it: `1000/min` or `100/10s`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let period = humantime::format_duration(self.period).to_string();
        let period = match &*period {
            "1s" => "s",
            "1m" => "min",
            "1h" => "h",
            other => other,
        };
        write!(f, "{}/{period}", self.count)
    }
}

impl Allowance {
    /// Takes all of `amount` and returns true, or takes nothing.
    pub fn take(&mut self, rate: Rate, amount: u64, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |full_at| full_at.max(now)) + rate.time_for(amount);
        let fits = amount <= rate.count.get().into() && full_at <= now + rate.period;
        if fits {
            self.full_at = Some(full_at);
        }
        fits
    }

    /// Takes `amount` even if that leaves a debt, and returns when the debt will be paid.
    pub fn reserve(&mut self, rate: Rate, amount: u64, now: Instant) -> Instant {
        let refilling = (self.refilling(now) + rate.time_for(amount)).min(LONGEST_REFILL);
        self.full_at = Some(now + refilling);
        *self.last_turn.insert(now + refilling.saturating_sub(rate.period))
    }

    pub fn refund(&mut self, rate: Rate, amount: u64) {
        self.full_at = self.full_at.and_then(|at| at.checked_sub(rate.time_for(amount)));
    }

    fn refilling(&self, now: Instant) -> Duration {
        self.full_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now))
    }
}

impl Meter for Allowance {
    /// A debt does not count, since its commands are still waiting.
    fn used(&mut self, rate: Rate, now: Instant) -> u64 {
        let count = u64::from(rate.count.get());
        let missing = self.refilling(now).div_duration_f64(rate.period) * count as f64;
        (missing.round() as u64).min(count.max(self.used_before))
    }

    fn change_rate(&mut self, from: Rate, to: Rate, asked: u64, now: Instant) {
        self.used_before = self.used(from, now).min(asked);
        let is_awaited = self.last_turn.is_some_and(|turn| turn > now);
        let longest = if is_awaited { LONGEST_REFILL } else { to.time_for(asked) };
        let factor = f64::from(from.count.get()) / f64::from(to.count.get());
        self.full_at = Some(now + self.refilling(now).mul_f64(factor).min(longest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::start_of_time;

    #[test]
    fn an_amount_is_taken_whole_or_not_at_all() {
        let (rate, start) = (Rate::new(1000, Duration::from_secs(60)), start_of_time());
        let mut allowance = Allowance::default();
        for (seconds, amount, fits) in [
            (0, 1001, false),
            (0, 900, true),
            (0, 101, false),
            (0, 100, true),
            (0, 1, false),
            (30, 501, false),
            (30, 500, true),
            (3600, 1000, true),
            (3600, u64::MAX, false),
        ] {
            let now = start + Duration::from_secs(seconds);
            assert_eq!(allowance.take(rate, amount, now), fits, "{amount} after {seconds} s");
        }
    }
}
