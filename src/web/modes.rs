//! Which services and rules are only observed.

use std::sync::Arc;

use serde::Serialize;

use super::api::PolicyView;
use crate::{
    config::units::MODES,
    guard::{Action, Glob, Matcher, Mode, Policy, Service},
};

#[derive(Serialize)]
pub struct ServiceView {
    pub name: Arc<str>,
    pub owner: Option<Arc<str>>,
    /// `observe` if any of its clients can be observed.
    pub mode: &'static str,
    /// Others of its clients are enforced.
    pub mixed: bool,
}

pub fn services(policy: &Policy) -> Vec<ServiceView> {
    let mut services = Vec::<ServiceView>::new();
    for (position, entry) in policy.services().iter().enumerate() {
        for mode in possible_modes(policy, position).into_iter().map(|mode| MODES.name(mode)) {
            match services.iter_mut().find(|known| known.name == entry.name) {
                Some(known) if known.mode == mode => {}
                Some(known) => (known.mode, known.mixed) = (MODES.name(Mode::Observe), true),
                None => services.push(ServiceView {
                    name: entry.name.clone(),
                    owner: Service::owner_of(&entry.name, policy.services()),
                    mode,
                    mixed: false,
                }),
            }
        }
    }
    services
}

/// The class and the text of the header's badge.
pub fn badge(
    &PolicyView { mode, ref services, ref rules, .. }: &PolicyView,
) -> (&'static str, String) {
    const NAMED: usize = 3;
    let services = services.iter().filter(|it| it.mode != mode || it.mixed);
    let name =
        |it: &ServiceView| format!("{}{}", it.name, if it.mixed { " (in part)" } else { "" });
    let rules = rules.iter().filter(|it| it.action != Action::Off);
    let rules = rules.filter(|it| it.mode.is_some_and(|own| own != mode));
    let mut others = services.map(name).chain(rules.map(|it| format!("the rule {}", it.id)));
    let mut names = Vec::from_iter(others.by_ref().take(NAMED)).join(", ");
    names.extend(
        Some(others.count()).filter(|&more| more > 0).map(|more| format!(" and {more} more")),
    );
    match (mode == MODES.name(Mode::Enforce), names.is_empty()) {
        (true, true) => ("off", "Enforcing".into()),
        (true, false) => ("warn", format!("Enforcing, but observing {names}")),
        (false, true) => ("warn", "Observing only".into()),
        (false, false) => ("warn", format!("Observing, but enforcing {names}")),
    }
}

/// An entry that tests the client's name and has no mode leaves the mode to later entries.
fn possible_modes(policy: &Policy, position: usize) -> Vec<Mode> {
    let entries = &policy.services()[position..];
    let (own, mut modes) = (&entries[0].matcher, Vec::new());
    let deciding = entries.iter().filter(|it| it.mode.is_some() || it.matcher.clients.is_empty());
    for entry in deciding.filter(|entry| may_overlap(own, &entry.matcher)) {
        modes.push(entry.mode.unwrap_or(policy.mode));
        if includes(&entry.matcher, own) {
            return modes;
        }
    }
    modes.push(policy.mode);
    modes
}

/// Whether one client can match both.
fn may_overlap(a: &Matcher, b: &Matcher) -> bool {
    fn overlap<T>(a: &[T], b: &[T], meet: impl Fn(&T, &T) -> bool) -> bool {
        a.is_empty() || b.is_empty() || a.iter().any(|a| b.iter().any(|b| meet(a, b)))
    }
    let may_continue = |glob: &Glob, other: &Glob| {
        let other = other.to_string();
        glob.may_match_after(other.split(['*', '?', '[', '\\']).next().unwrap_or("").as_bytes())
    };
    overlap(&a.users, &b.users, String::eq)
        && overlap(&a.endpoints, &b.endpoints, String::eq)
        && overlap(&a.addresses, &b.addresses, |a, b| a.contains(b) || b.contains(a))
        && overlap(&a.clients, &b.clients, |a, b| may_continue(a, b) && may_continue(b, a))
}

/// Whether `outer` is sure to match every client that `inner` matches.
fn includes(outer: &Matcher, inner: &Matcher) -> bool {
    fn all_in<T>(outer: &[T], inner: &[T], holds: impl Fn(&T, &T) -> bool) -> bool {
        let is_held = |inner| outer.iter().any(|outer| holds(outer, inner));
        outer.is_empty() || (!inner.is_empty() && inner.iter().all(is_held))
    }
    all_in(&outer.users, &inner.users, String::eq)
        && all_in(&outer.endpoints, &inner.endpoints, String::eq)
        && all_in(&outer.addresses, &inner.addresses, |outer, inner| outer.contains(inner))
        && all_in(&outer.clients, &inner.clients, Glob::eq)
}
