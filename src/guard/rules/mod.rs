//! The built-in rules, a file each, with their reference text and their tests.

mod big_reply;
mod big_value;
mod blocking_del;
mod cache_stampede;
mod counter_without_expiry;
mod eviction_policy;
mod flush;
mod hot_key;
mod keys;
mod lossy_queue;
mod missing_ttl;
mod monitor;
mod nx_without_expiry;
mod script_churn;
mod server_admin;
mod slow_command;
mod synchronized_expiry;
mod ttl_escaped;
mod ttl_removed;
mod unbounded_script;
mod uncapped_stream;
mod unchecked_script;
mod unsafe_unlock;

use super::Rule;

pub static ALL: &[&Rule] = &[
    &keys::RULE,
    &flush::RULE,
    &server_admin::RULE,
    &nx_without_expiry::RULE,
    &unbounded_script::RULE,
    &missing_ttl::RULE,
    &ttl_removed::RULE,
    &ttl_escaped::RULE,
    &unchecked_script::RULE,
    &unsafe_unlock::RULE,
    &counter_without_expiry::RULE,
    &big_value::RULE,
    &big_reply::RULE,
    &uncapped_stream::RULE,
    &hot_key::RULE,
    &cache_stampede::RULE,
    &synchronized_expiry::RULE,
    &script_churn::RULE,
    &slow_command::RULE,
    &monitor::RULE,
    &eviction_policy::RULE,
    &blocking_del::RULE,
    &lossy_queue::RULE,
];

pub static KEYS: &Rule = &keys::RULE;
pub static MISSING_TTL: &Rule = &missing_ttl::RULE;

pub fn find(id: &str) -> Option<&'static Rule> {
    ALL.iter().copied().find(|rule| rule.id == id)
}
