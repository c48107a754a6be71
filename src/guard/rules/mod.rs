//! The built-in rules, a file each, with their reference text and their tests.

mod flush;
mod keys;
mod missing_ttl;
mod nx_without_expiry;
mod server_admin;
mod ttl_escaped;
mod ttl_removed;
mod unbounded_script;
mod unchecked_script;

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
];

pub static KEYS: &Rule = &keys::RULE;
pub static MISSING_TTL: &Rule = &missing_ttl::RULE;

pub fn find(id: &str) -> Option<&'static Rule> {
    ALL.iter().copied().find(|rule| rule.id == id)
}
