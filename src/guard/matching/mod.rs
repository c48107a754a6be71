//! Decides whether a request is one that an entry of the configuration names.

mod call;
mod index;
mod matcher;

pub use call::{Call, Reach};
pub(super) use index::MatcherIndex;
pub use matcher::{CommandPattern, Matcher, any_of};
