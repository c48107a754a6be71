//! The built-in rules, a file each, with their reference text and their tests.

use super::Rule;

/// Declares each module and lists its `RULE`, so that no rule is compiled and yet left out.
/// `cargo fmt` does not look inside a macro; `make format` reaches these files.
macro_rules! rules {
    ($($module:ident,)*) => {
        $(mod $module;)*

        /// In the order of the reference.
        pub static ALL: &[&Rule] = &[$(&$module::RULE),*];
    };
}

rules! {
    keys,
    flush,
    mass_delete,
    server_admin,
    nx_without_expiry,
    unbounded_script,
    missing_ttl,
    ttl_removed,
    ttl_escaped,
    expiry_unit,
    unchecked_script,
    unsafe_unlock,
    lock_expired,
    counter_without_expiry,
    big_value,
    big_reply,
    uncapped_stream,
    growing_collection,
    unacked_messages,
    hot_key,
    cache_stampede,
    synchronized_expiry,
    script_churn,
    slow_command,
    noisy_service,
    repeated_error,
    slow_subscriber,
    monitor,
    eviction_policy,
    server_full,
    connection_churn,
    too_many_clients,
    blocking_del,
    lossy_queue,
}

pub static KEYS: &Rule = &keys::RULE;
pub static MISSING_TTL: &Rule = &missing_ttl::RULE;
pub static TOO_MANY_CLIENTS: &Rule = &too_many_clients::RULE;
pub static UNCHECKED_SCRIPT: &Rule = &unchecked_script::RULE;
pub static NOISY_SERVICE: &Rule = &noisy_service::RULE;
pub use noisy_service::offered_rate;

pub fn find(id: &str) -> Option<&'static Rule> {
    ALL.iter().copied().find(|rule| rule.id == id)
}
