//! Judges commands: a [`Policy`] and a command go in, a [`Verdict`] and findings come out.

mod case;
mod client;
mod example;
mod finding;
mod glob;
pub mod lua;
mod matcher;
mod policy;
mod recent;
mod rule;
pub mod rules;
mod script;
mod shape;
mod slow_log;
mod team;
mod ttl;
mod words;

pub use case::{Case, Evidence, Rewrite, Ruling, Verdict, WalkLimits};
pub use client::{Client, Credentials, Replies};
pub use example::Example;
pub use finding::{Probe, Sighting, Suspicion, Witness};
pub use glob::Glob;
pub use matcher::{CommandPattern, Exception, Matcher};
pub use policy::{ActiveRule, Mode, Policy, Share};
pub use recent::{RecentMap, fingerprint, fingerprint_of, shape_fingerprint};
pub use rule::{Action, Answer, Check, Rule, RuleInfo, Setting, Settings, Trigger, Value};
pub use script::{Script, ScriptName, ScriptSource, Scripts, Sha};
pub use shape::{shape, write_shape};
pub use slow_log::SlowLog;
pub use team::{Rate, RateScope, TeamRule};
pub use ttl::{TtlPolicies, TtlPolicy, job_queue_under};
pub use words::{has_word, is_named_like_a_lock};

#[cfg(test)]
pub(crate) mod testing;
