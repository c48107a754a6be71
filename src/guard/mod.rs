//! Judges commands: a [`Policy`] and a command go in, a [`Plan`] and findings come out.

mod client;
mod detectors;
mod example;
mod finding;
mod input;
mod keys;
mod load;
mod matching;
mod origin;
mod plan;
mod policy;
pub mod rules;
mod scripts;
mod tables;
mod team;

pub use client::{Client, Credentials, Mode, Replies};
pub use detectors::{LANE_NAME, SlowLog};
pub use example::Example;
pub use finding::{DeferredCheck, FindingSink, Occurrence, PendingFinding, RuleInfo};
pub use input::RuleInput;
pub use keys::{
    Glob, PLACEHOLDERS, ShapeFolder, has_word, is_named_like_a_job, is_named_like_a_lock, shape,
    shape_fingerprint, with_shape, write_shape,
};
pub use load::ServerLoad;
pub use matching::{Call, CommandPattern, Matcher, Reach, any_of};
pub use origin::Origin;
pub use plan::{Plan, Rewrite, UsedException, Verdict, WalkLimits};
pub use policy::{
    Action, ActiveRule, Check, ConnectionEvent, Exception, ExceptionUses, Exceptions, Policy,
    Raise, Rule, RuleContext, Service, Setting, Settings, Share, TimedReply, Trigger, TtlPolicies,
    TtlPolicy, Value, WallClock, job_queue_under,
};
pub use scripts::{Script, ScriptName, ScriptSource, Scripts, Sha, WrittenName};
pub use tables::{
    Allowance, Budget, MAX_BUSY_SPENDERS, Portion, Rate, RecentMap, SharedBudget, Shares, Spender,
    Tallies, Tally, TallyRow, Usage, fingerprint, fingerprint_of, use_fixed_fingerprints,
};
pub use team::{Drill, Fault, Injection, RateLimit, RateScope, RateUnit, ServerError, TeamRule};

#[cfg(test)]
pub(crate) mod testing;
