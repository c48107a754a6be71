//! Counters and maps of a fixed size, in which rules keep their state.

mod budget;
mod rate;
mod recent;
mod tally;
mod window;

pub use budget::{Budget, MAX_BUSY_SPENDERS, Meter, Portion, SharedBudget, Shares, Spender, Usage};
pub use rate::{Allowance, Rate};
pub use recent::{RecentMap, fingerprint, fingerprint_of, use_fixed_fingerprints};
pub(super) use tally::OtherTallies;
pub use tally::{Tallies, Tally, TallyRow};
pub(super) use window::Window;
