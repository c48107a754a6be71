//! Chooses the records that a report is about, with the matcher of the configuration.

use std::{fmt, time::SystemTime};

use super::{
    Period,
    input::{AuditRecord, client_of},
    style::quoted,
};
use crate::{
    command::{self, COMMANDS, Effect, Spec},
    config::Mistake,
    guard::{CommandPattern, Glob, Matcher, PLACEHOLDERS, any_of, rules, shape},
    observe::{Finding, Sender, payload::may_return_value},
};

/// A finding record with this many of a service's client names or addresses may lack others.
const FULL_EXAMPLES: usize = 5;

/// Passes a record if every field that is set has a value that matches.
#[derive(Debug, Default, Clone)]
pub struct Filter {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub rules: Vec<String>,
    pub matcher: Matcher,
}

/// How many of a finding's occurrences pass, as far as the finding itself shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Passing {
    None,
    Unknown,
    Some,
    All,
}

impl Filter {
    /// Whether it selects by anything other than time.
    pub fn picks_commands(&self) -> bool {
        !self.rules.is_empty() || self.matcher != Matcher::default()
    }

    /// Whether it picks out single commands rather than all the traffic of a time or a sender.
    pub(super) fn is_search(&self) -> bool {
        let Matcher { commands, keys, .. } = &self.matcher;
        !commands.is_empty() || !keys.is_empty() || !self.rules.is_empty()
    }

    /// Whether it can pass some of the commands behind one finding and not the others.
    pub(super) fn splits_findings(&self) -> bool {
        let Matcher { keys, dbs, clients, addresses, .. } = &self.matcher;
        keys.len() + dbs.len() + clients.len() + addresses.len() > 0
    }

    /// The filter as one would type it. `None` if it passes everything.
    pub(super) fn describe(&self) -> Option<String> {
        fn each<T: fmt::Display>(flag: &str, values: impl IntoIterator<Item = T>) -> Vec<String> {
            let show = |value: T| format!("--{flag} {}", quoted(value.to_string().as_bytes()));
            values.into_iter().map(show).collect()
        }
        let matcher = &self.matcher;
        let flags = [
            each("since", self.since.map(humantime::format_rfc3339_seconds)),
            each("until", self.until.map(humantime::format_rfc3339_seconds)),
            each("service", &matcher.services),
            each("endpoint", &matcher.endpoints),
            each("user", &matcher.users),
            each("client", &matcher.clients),
            each("addr", &matcher.addresses),
            each("db", &matcher.dbs),
            each("rule", &self.rules),
            each("key", &matcher.keys),
            each("command", &matcher.commands),
        ];
        Some(flags.concat().join(" ")).filter(|text| !text.is_empty())
    }

    /// The rules and commands that are not built in. Each is mistyped, unless a record names it.
    pub(super) fn unknown_names(&self) -> Vec<(String, Mistake)> {
        let rules = self.rules.iter().filter(|id| rules::find(id).is_none()).map(|id| {
            (id.clone(), Mistake::unknown("rule", id, rules::ALL.iter().map(|rule| rule.id)))
        });
        let commands = self.matcher.commands.iter().filter_map(|pattern| {
            let CommandPattern::Other(name) = pattern else { return None };
            let names = COMMANDS.iter().map(|spec| spec.name);
            Some((name.clone(), Mistake::unknown("command", name, names)))
        });
        rules.chain(commands).collect()
    }

    pub(super) fn overlaps(&self, period: Period) -> bool {
        self.since.is_none_or(|since| period.last >= since)
            && self.until.is_none_or(|until| period.first <= until)
    }

    /// Whether it can pass a command that level `writes` does not record.
    pub(super) fn may_pass_reads(&self) -> bool {
        self.rules.is_empty()
            && any_of(&self.matcher.commands, |pattern| match pattern {
                CommandPattern::Known(spec) => !spec.writes(),
                pattern => *pattern == CommandPattern::Reads,
            })
    }

    pub(super) fn asks_for_deletes(&self) -> bool {
        self.matcher.commands.iter().any(|pattern| match pattern {
            CommandPattern::Known(spec) => matches!(spec.effect, Effect::Deletes(_)),
            pattern => *pattern == CommandPattern::Deletes,
        })
    }

    pub(super) fn passes_time(&self, time: SystemTime) -> bool {
        self.overlaps(Period { first: time, last: time })
    }

    pub(super) fn passes_rule(&self, rule: Option<&str>) -> bool {
        any_of(&self.rules, |wanted| Some(wanted.as_str()) == rule)
    }

    /// Tests everything but the rule and the keys.
    pub(super) fn passes_command(&self, record: &AuditRecord, spec: &Spec) -> bool {
        self.passes_time(record.time())
            && self.passes_name(record.command(), spec, Some(record))
            && any_of(&self.matcher.dbs, |&db| record.db == Some(db) || reaches_every_db(spec))
            && (!self.picks_senders() || self.passes_sender(record.sender()))
    }

    pub(super) fn passes_keys(&self, record: &AuditRecord, spec: &Spec) -> bool {
        self.matcher.keys.is_empty()
            || spec.damage().is_some()
            || self.wanted_keys(record).next().is_some()
            || self.wants_prefix(record)
    }

    pub(super) fn passes_policy(&self, record: &AuditRecord) -> bool {
        let is_wanted = |name: &str| any_of(&self.matcher.endpoints, |wanted| wanted == name);
        self.passes_time(record.time()) && record.endpoint.as_deref().is_none_or(is_wanted)
    }

    /// The record's keys that match; all of them if no key was asked for.
    pub(super) fn wanted_keys<'a>(
        &self,
        record: &'a AuditRecord,
    ) -> impl Iterator<Item = &'a [u8]> {
        let is_shape = !record.shapes.is_empty();
        record.keys_or_shapes().iter().map(|key| &**key).filter(move |key| {
            any_of(&self.matcher.keys, |wanted| {
                wanted.matches(key) || (is_shape && may_match_shape(wanted, key))
            })
        })
    }

    /// Tests everything but the rule and the time.
    pub(super) fn passing(&self, finding: &Finding) -> Passing {
        let (Matcher { keys, dbs, .. }, spec) = (&self.matcher, spec_of(&finding.command));
        let all_or = |passes: bool, otherwise| if passes { Passing::All } else { otherwise };
        let by_name = all_or(self.passes_name(&finding.command, spec, None), Passing::None);
        let by_db = match finding.db {
            Some(db) => all_or(any_of(dbs, |&wanted| wanted == db), Passing::None),
            None => all_or(dbs.is_empty() || reaches_every_db(spec), Passing::Some),
        };
        // `cart:*` covers every key of `cart:{id}`, but `cart:43` may be none of the finding's.
        let covers = |key: &Glob| finding.shape.iter().any(|shape| key.matches(shape.as_bytes()));
        let by_key = all_or(spec.damage().is_some() || any_of(keys, covers), Passing::Unknown);
        by_name.min(by_db).min(by_key).min(self.passing_by_sender(finding))
    }

    fn passing_by_sender(&self, finding: &Finding) -> Passing {
        let Finding { sender, client_names, addresses, .. } = finding;
        let picks_instances = self.matcher.clients.len() + self.matcher.addresses.len() > 0;
        if sender.service.is_none() || !picks_instances {
            return if self.passes_sender(sender.clone()) { Passing::All } else { Passing::None };
        }
        let passes_example = client_names.iter().map(Some).chain([None]).any(|name| {
            (addresses.iter().copied().map(Some).chain([None]))
                .any(|ip| self.passes_sender(Sender { name: name.cloned(), ip, ..sender.clone() }))
        });
        match passes_example {
            true => Passing::Some,
            false if client_names.len().max(addresses.len()) >= FULL_EXAMPLES => Passing::Unknown,
            false => Passing::None,
        }
    }

    fn picks_senders(&self) -> bool {
        let Matcher { services, endpoints, users, clients, addresses, .. } = &self.matcher;
        services.len() + endpoints.len() + users.len() + clients.len() + addresses.len() > 0
    }

    fn passes_sender(&self, sender: Sender) -> bool {
        self.matcher.matches_client(&client_of(sender), false)
    }

    /// A record has no options and no script, so a class takes in whatever may belong to it.
    fn passes_name(&self, name: &str, spec: &Spec, record: Option<&AuditRecord>) -> bool {
        any_of(&self.matcher.commands, |pattern| match pattern {
            CommandPattern::Known(_) => pattern.names_row(spec),
            CommandPattern::Other(wanted) => wanted == name,
            CommandPattern::Reads => {
                may_return_value(spec)
                    || (spec.name == "SET" && record.is_some_and(AuditRecord::returned_old_value))
            }
            CommandPattern::Writes => spec.writes(),
            CommandPattern::Deletes => {
                spec.may_delete()
                    || matches!(spec.effect, Effect::Copies | Effect::Restores)
                    || record.and_then(|record| record.ttl_ms).is_some_and(|ttl| ttl <= 0)
            }
        })
    }

    /// SORT only reads the keys that its patterns name.
    fn wants_prefix(&self, record: &AuditRecord) -> bool {
        let Matcher { keys, commands, .. } = &self.matcher;
        record.prefixes.iter().any(|prefix| keys.iter().any(|key| key.may_match_after(prefix)))
            && any_of(commands, |it| matches!(it, CommandPattern::Reads | CommandPattern::Known(_)))
    }
}

/// For logs that have only shapes: `cart:42` and `cart:ann` both find `cart:{id}`.
fn may_match_shape(pattern: &Glob, found: &[u8]) -> bool {
    let (pattern, found) = (pattern.to_string(), String::from_utf8_lossy(found));
    Glob::new(shape(pattern.as_bytes())).matches(found.as_bytes()) || folds_to(&pattern, &found)
}

/// Whether `folded` is `shape` with placeholders in some of its later segments.
pub(super) fn folds_to(shape: &str, folded: &str) -> bool {
    let (shape, folded) = (shape.split([':', '/']), folded.split([':', '/']));
    let fits = |(at, (word, folded))| word == folded || (at > 0 && PLACEHOLDERS.contains(&folded));
    shape.clone().count() == folded.clone().count() && shape.zip(folded).enumerate().all(fits)
}

pub(super) fn spec_of(name: &str) -> &'static Spec {
    command::find(name).unwrap_or(command::UNKNOWN)
}

fn reaches_every_db(spec: &Spec) -> bool {
    matches!(spec.name, "FLUSHALL" | "SWAPDB")
}
