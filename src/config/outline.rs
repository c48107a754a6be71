//! A policy as lines of text, from which its hash and the list of its changes are made.

use std::collections::BTreeSet;

use bstr::BStr;
use humantime::format_duration;

use super::units::{MODES, SHARES, show_value};
use crate::guard::{ActiveRule, Mode, Policy, Service, TtlPolicy, rules};

/// Depends on the policy alone, and not on the layout or the comments of its file.
pub fn hash(policy: &Policy) -> String {
    let text: String = lines(policy).into_iter().map(|line| line + "\n").collect();
    blake3::hash(text.as_bytes()).to_hex()[..12].to_owned()
}

/// Each line of the outline that only one of the two has, after `- ` or `+ `.
pub fn changes(old: &Policy, new: &Policy) -> Vec<String> {
    let (old, new) = (lines(old), lines(new));
    let removed = old.difference(&new).map(|line| format!("- {line}"));
    removed.chain(new.difference(&old).map(|line| format!("+ {line}"))).collect()
}

/// The drills, in the form of [`changes`].
pub fn drills(policy: &Policy) -> Vec<String> {
    policy.drills().map(|rule| format!("+ {}", rule_line(rule))).collect()
}

/// A built-in rule's settings or the conditions of a `[[rule]]`, and its mode.
pub fn rule_details(rule: &ActiveRule) -> Vec<String> {
    let settings = rules::find(&rule.info.id).into_iter().flat_map(|rule| rule.settings);
    let settings = settings
        .map(|setting| format!("{} {}", setting.name, show_value(rule.settings.value(setting))));
    let conditions = rule.team.iter().flat_map(|team| team.details());
    settings.chain(conditions).chain(rule.mode.map(show_mode)).collect()
}

/// A service's conditions, its mode and its limit.
pub fn service_details(service: &Service) -> Vec<String> {
    let limit = service.max_clients.map(|limit| format!("max_clients {limit}"));
    let conditions = service.matcher.conditions().into_iter();
    conditions.chain(service.mode.map(show_mode)).chain(limit).collect()
}

fn show_mode(mode: Mode) -> String {
    format!("mode {}", MODES.name(mode))
}

fn lines(policy: &Policy) -> BTreeSet<String> {
    let mut lines =
        BTreeSet::from([show_mode(policy.mode), format!("share {}", SHARES.name(policy.share))]);
    for rule in policy.rules() {
        let id = &rule.info.id;
        lines.insert(rule_line(rule));
        lines.extend(rule.exceptions.iter().map(|exception| format!("allow {id}, {exception}")));
    }
    // The first service that matches wins, so their order is part of the policy.
    let mut previous = None;
    for service in policy.services() {
        let after = previous.replace(&service.name).map(|name| format!(", after {name}"));
        let details = service_details(service).join(", ");
        lines.insert(format!("service {}{}: {details}", service.name, after.unwrap_or_default()));
    }
    lines.extend(policy.ttls.all().iter().map(ttl_line));
    lines
}

fn rule_line(rule: &ActiveRule) -> String {
    let mut parts = vec![rule.action.to_string()];
    parts.extend(rule_details(rule));
    parts.extend(rule.team.iter().map(|team| format!("message {:?}", team.message)));
    format!("rule {}: {}", rule.info.id, parts.join(", "))
}

fn ttl_line(policy: &TtlPolicy) -> String {
    let db = policy.db.map_or(String::new(), |db| format!(" in db {db}"));
    let ttl = policy.ttl.map_or("none".into(), |ttl| format_duration(ttl).to_string());
    let (jitter, grace) = (format_duration(policy.jitter), format_duration(policy.grace));
    format!("ttl {:?}{db}: {ttl}, jitter {jitter}, grace {grace}", BStr::new(&policy.prefix))
}
