//! Judges commands: a [`Policy`] and a command go in, a [`Plan`] and findings come out.

mod active_rule;
mod call;
mod client;
mod clock;
mod connections;
mod context;
mod example;
mod exception;
mod finding;
mod glob;
mod growth;
mod hooks;
mod key_sample;
mod matcher;
mod matcher_index;
mod origin;
mod plan;
mod policy;
mod rate;
mod recent;
mod rule;
pub mod rules;
mod script;
mod script_cache;
mod script_keys;
mod service;
mod shape;
mod shape_folder;
mod shape_id;
mod shrinkage;
mod slow_log;
mod team;
mod ttl;
mod window;
mod words;

pub use active_rule::ActiveRule;
pub use call::{Call, Reach};
pub use client::{Client, Credentials, Mode, Replies};
pub use clock::WallClock;
pub use context::{RuleContext, RuleInput};
pub use example::Example;
pub use exception::{Exception, ExceptionUses};
pub use finding::{DeferredCheck, FindingSink, Occurrence, PendingFinding};
pub use glob::Glob;
pub use matcher::{CommandPattern, Matcher};
pub use origin::Origin;
pub use plan::{Plan, Rewrite, UsedException, Verdict, WalkLimits};
pub use policy::{Policy, Share};
pub use rate::{Allowance, Rate};
pub use recent::{RecentMap, fingerprint, fingerprint_of};
pub use rule::{
    Action, Check, ConnectionEvent, Rule, RuleInfo, Setting, Settings, TimedReply, Trigger, Value,
};
pub use script::{Script, ScriptName, ScriptSource, Sha};
pub use script_cache::Scripts;
pub use service::Service;
pub use shape::{PLACEHOLDERS, shape, write_shape};
pub use shape_folder::ShapeFolder;
pub use shape_id::shape_fingerprint;
pub use slow_log::{LANE_NAME, SlowLog};
pub use team::{RateLimit, RateScope, TeamRule};
pub use ttl::{TtlPolicies, TtlPolicy, job_queue_under};
pub use words::{has_word, is_named_like_a_job, is_named_like_a_lock};

#[cfg(test)]
pub(crate) mod testing;
