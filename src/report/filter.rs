//! Chooses the records that a report is about.

use std::{fmt, net::IpAddr, time::SystemTime};

use ipnet::IpNet;

use super::{Period, input::AuditRecord, style::quoted};
use crate::{
    command::{self, COMMANDS, Effect, Spec},
    config::Mistake,
    guard::{Glob, PLACEHOLDERS, rules, shape},
    observe::{Finding, payload::may_return_value},
};

/// Passes a record if every field that is set has a value that matches.
#[derive(Debug, Default, Clone)]
pub struct Filter {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub services: Vec<String>,
    pub endpoints: Vec<String>,
    pub users: Vec<String>,
    pub clients: Vec<Pattern>,
    pub addresses: Vec<IpNet>,
    pub dbs: Vec<u32>,
    pub rules: Vec<String>,
    pub commands: Vec<CommandFilter>,
    pub keys: Vec<Pattern>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CommandFilter {
    /// In upper case. `CONFIG` stands for each of its subcommands.
    Named(String),
    /// Whatever can return a key's value, or part of it.
    Reads,
    Writes,
    /// Whatever can remove a key.
    Deletes,
}

/// A glob for keys or client names.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    glob: Glob,
    /// For logs and findings that have only shapes: `cart:42` finds `cart:{id}`.
    shape_glob: Glob,
}

impl Filter {
    /// Whether it selects by anything other than time.
    pub fn picks_commands(&self) -> bool {
        let by_sender = [
            self.services.len(),
            self.endpoints.len(),
            self.users.len(),
            self.clients.len(),
            self.addresses.len(),
            self.dbs.len(),
        ];
        self.is_search() || by_sender.iter().any(|&count| count > 0)
    }

    /// Whether it picks out single commands rather than all the traffic of a time or a sender.
    pub(super) fn is_search(&self) -> bool {
        !self.commands.is_empty() || !self.keys.is_empty() || !self.rules.is_empty()
    }

    /// The filter as one would type it. `None` if it passes everything.
    pub(super) fn describe(&self) -> Option<String> {
        fn each<T: fmt::Display>(flag: &str, values: impl IntoIterator<Item = T>) -> Vec<String> {
            values.into_iter().map(|value| format!("--{flag} {value}")).collect()
        }
        let flags = [
            each("since", self.since.map(humantime::format_rfc3339_seconds)),
            each("until", self.until.map(humantime::format_rfc3339_seconds)),
            each("service", &self.services),
            each("endpoint", &self.endpoints),
            each("user", &self.users),
            each("client", &self.clients),
            each("addr", &self.addresses),
            each("db", &self.dbs),
            each("rule", &self.rules),
            each("key", &self.keys),
            each("command", &self.commands),
        ];
        Some(flags.concat().join(" ")).filter(|text| !text.is_empty())
    }

    /// The rules and commands that are not built in. Each is mistyped, unless a record names it.
    pub(super) fn unknown_names(&self) -> Vec<(String, Mistake)> {
        let rules = self.rules.iter().filter(|id| rules::find(id).is_none()).map(|id| {
            (id.clone(), Mistake::unknown("rule", id, rules::ALL.iter().map(|rule| rule.id)))
        });
        let commands = self.commands.iter().filter_map(|filter| match filter {
            CommandFilter::Named(name)
                if !COMMANDS.iter().any(|spec| filter.passes(spec.name, spec, None)) =>
            {
                let names = COMMANDS.iter().map(|spec| spec.name);
                Some((name.clone(), Mistake::unknown("command", name, names)))
            }
            _ => None,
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
            && any_of(&self.commands, |filter| match filter {
                CommandFilter::Named(name) => !spec_of(name).writes(),
                CommandFilter::Reads => true,
                CommandFilter::Writes | CommandFilter::Deletes => false,
            })
    }

    pub(super) fn asks_for_deletes(&self) -> bool {
        self.commands.iter().any(|filter| match filter {
            CommandFilter::Named(name) => matches!(spec_of(name).effect, Effect::Deletes(_)),
            filter => *filter == CommandFilter::Deletes,
        })
    }

    pub(super) fn passes(&self, record: &AuditRecord, spec: &Spec) -> bool {
        self.passes_apart_from_keys(record, spec)
            && (self.keys.is_empty()
                || spec.damage().is_some()
                || self.wanted_keys(record).next().is_some()
                || self.wants_prefix(record))
    }

    pub(super) fn passes_apart_from_keys(&self, record: &AuditRecord, spec: &Spec) -> bool {
        let (rule, excepted) = (record.rule.as_deref(), record.excepted_rule());
        self.passes_time(record.time())
            && is_among(&self.services, record.service.as_deref())
            && is_among(&self.endpoints, record.endpoint.as_deref())
            && is_among(&self.users, record.user.as_deref())
            && self.passes_client(record.name.as_deref())
            && (self.addresses.is_empty() || record.ip().is_some_and(|ip| self.passes_address(ip)))
            && self.passes_db(record, spec)
            && (is_among(&self.rules, rule) || is_among(&self.rules, excepted))
            && any_of(&self.commands, |filter| filter.passes(record.command(), spec, Some(record)))
    }

    pub(super) fn passes_db(&self, record: &AuditRecord, spec: &Spec) -> bool {
        any_of(&self.dbs, |&db| record.db == Some(db) || reaches_every_db(spec))
    }

    pub(super) fn passes_finding(&self, finding: &Finding) -> bool {
        let Finding { sender, command, client_names, addresses, .. } = finding;
        let spec = spec_of(command);
        let names_key = |key: &Pattern| {
            finding.shape.as_ref().is_some_and(|shape| key.matches_shape(shape.as_bytes()))
        };
        self.passes_time(finding.last)
            && is_among(&self.services, sender.service.as_deref())
            && is_among(&self.endpoints, sender.endpoint.as_deref())
            && is_among(&self.users, sender.user.as_deref())
            && (self.passes_client(sender.name.as_deref())
                || client_names.iter().any(|name| self.passes_client(Some(name))))
            && (self.addresses.is_empty()
                || sender.ip.iter().chain(addresses).any(|&ip| self.passes_address(ip)))
            && any_of(&self.dbs, |&wanted| finding.db.is_none_or(|db| db == wanted))
            && is_among(&self.rules, Some(&finding.rule))
            && any_of(&self.commands, |filter| filter.passes(command, spec, None))
            && (spec.damage().is_some() || any_of(&self.keys, names_key))
    }

    pub(super) fn passes_policy(&self, record: &AuditRecord) -> bool {
        self.passes_time(record.time())
            && (record.endpoint.is_none() || is_among(&self.endpoints, record.endpoint.as_deref()))
    }

    /// The record's keys that match; all of them if no key was asked for.
    pub(super) fn wanted_keys<'a>(
        &self,
        record: &'a AuditRecord,
    ) -> impl Iterator<Item = &'a [u8]> {
        let is_shape = !record.shapes.is_empty();
        record.keys_or_shapes().iter().map(|key| &**key).filter(move |key| {
            any_of(&self.keys, |wanted| {
                if is_shape { wanted.matches_shape(key) } else { wanted.glob.matches(key) }
            })
        })
    }

    /// SORT only reads the keys that its patterns name.
    fn wants_prefix(&self, record: &AuditRecord) -> bool {
        let is_wanted =
            |prefix: &[u8]| self.keys.iter().any(|key| key.glob.may_match_after(prefix));
        record.prefixes.iter().any(|prefix| is_wanted(prefix))
            && any_of(&self.commands, |filter| {
                matches!(filter, CommandFilter::Reads | CommandFilter::Named(_))
            })
    }

    pub(super) fn passes_time(&self, time: SystemTime) -> bool {
        self.overlaps(Period { first: time, last: time })
    }

    fn passes_client(&self, name: Option<&str>) -> bool {
        any_of(&self.clients, |wanted| wanted.glob.matches(name.unwrap_or_default().as_bytes()))
    }

    fn passes_address(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.contains(&ip))
    }
}

impl CommandFilter {
    /// `record` is `None` when a finding is filtered.
    fn passes(&self, name: &str, spec: &Spec, record: Option<&AuditRecord>) -> bool {
        match self {
            Self::Named(wanted) => name
                .strip_prefix(wanted.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(' ')),
            Self::Reads => {
                may_return_value(spec)
                    || (spec.name == "SET" && record.is_some_and(AuditRecord::returned_old_value))
            }
            Self::Writes => spec.writes(),
            Self::Deletes => {
                // A record does not say whether COPY or RESTORE had REPLACE.
                spec.may_delete()
                    || matches!(spec.effect, Effect::Copies | Effect::Restores)
                    || record.and_then(|record| record.ttl_ms).is_some_and(|ttl| ttl <= 0)
            }
        }
    }
}

impl std::str::FromStr for CommandFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_uppercase().as_str() {
            "@READ" => Ok(Self::Reads),
            "@WRITE" => Ok(Self::Writes),
            "@DELETE" => Ok(Self::Deletes),
            group if group.starts_with('@') => Err("the groups are @read, @write and @delete"),
            name => Ok(Self::Named(command::find(name).map_or(name, |spec| spec.name).into())),
        }
    }
}

impl fmt::Display for CommandFilter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(&quoted(name.as_bytes())),
            Self::Reads => f.write_str("@read"),
            Self::Writes => f.write_str("@write"),
            Self::Deletes => f.write_str("@delete"),
        }
    }
}

impl Pattern {
    pub fn new(pattern: &[u8]) -> Self {
        Self {
            text: quoted(pattern),
            glob: Glob::new(pattern),
            shape_glob: Glob::new(shape(pattern)),
        }
    }

    /// A shape from the proxy may have a placeholder where the pattern has a word.
    fn matches_shape(&self, shape: &[u8]) -> bool {
        let segments = |text| <[u8]>::split(text, |&byte| byte == b':');
        let (wanted, found) = (segments(self.text.as_bytes()), segments(shape));
        let is_placeholder =
            |found: &[u8]| PLACEHOLDERS.iter().any(|mark| mark.as_bytes() == found);
        self.glob.matches(shape)
            || self.shape_glob.matches(shape)
            || (wanted.clone().count() == found.clone().count()
                && wanted.zip(found).enumerate().all(|(at, (wanted, found))| {
                    wanted == found || (at > 0 && is_placeholder(found))
                }))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub(super) fn spec_of(name: &str) -> &'static Spec {
    command::find(name).unwrap_or(command::UNKNOWN)
}

pub(super) fn reaches_every_db(spec: &Spec) -> bool {
    matches!(spec.name, "FLUSHALL" | "SWAPDB")
}

fn is_among(wanted: &[String], value: Option<&str>) -> bool {
    any_of(wanted, |wanted| Some(wanted.as_str()) == value)
}

/// True also if nothing is wanted, since a filter that is not set passes everything.
pub fn any_of<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(matches)
}
