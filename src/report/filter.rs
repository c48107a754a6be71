//! Chooses the records that a report is about.

use std::time::SystemTime;

use super::record::Record;
use crate::{
    command::{self, Access, Effect, Role, Spec},
    guard::{Glob, shape},
    observe::Finding,
};

/// Passes a record if every field that is set has a value that matches.
#[derive(Debug, Default, Clone)]
pub struct Filter {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub users: Vec<String>,
    pub commands: Vec<CommandFilter>,
    pub keys: Vec<KeyFilter>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CommandFilter {
    /// In upper case. `CONFIG` stands for each of its subcommands.
    Named(String),
    Reads,
    Writes,
    /// Whatever can make a key go away.
    Deletes,
}

#[derive(Debug, Clone)]
pub struct KeyFilter {
    glob: Glob,
    /// For logs and findings that have only shapes: `cart:42` finds `cart:{id}`.
    shape_glob: Glob,
}

impl Filter {
    pub(super) fn is_empty(&self) -> bool {
        self.since.is_none() && self.until.is_none() && self.users.is_empty() && !self.is_search()
    }

    /// Whether it picks out single commands rather than a stretch of the traffic.
    pub(super) fn is_search(&self) -> bool {
        !self.commands.is_empty() || !self.keys.is_empty()
    }

    pub(super) fn passes_time(&self, time: SystemTime) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time <= until)
    }

    pub(super) fn passes(&self, record: &Record, spec: &Spec) -> bool {
        let names_key = || self.wanted_keys(record).next().is_some();
        self.passes_time(record.time)
            && self.passes_user(record.user.as_deref())
            && self.passes_command(record.command(), spec, record.ttl_ms)
            && (self.keys.is_empty() || spec.damage().is_some() || names_key())
    }

    pub(super) fn passes_finding(&self, finding: &Finding) -> bool {
        let spec = spec_of(&finding.command);
        let shape = finding.shape.as_deref().map(str::as_bytes);
        let names_key = |filter: &KeyFilter| shape.is_some_and(|shape| filter.matches(shape, true));
        self.passes_time(finding.last)
            && self.passes_user(finding.sender.user.as_deref())
            && self.passes_command(&finding.command, spec, None)
            && (self.keys.is_empty() || spec.damage().is_some() || self.keys.iter().any(names_key))
    }

    /// The record's keys that match; all of them if no key was asked for.
    pub(super) fn wanted_keys<'a>(&self, record: &'a Record) -> impl Iterator<Item = &'a [u8]> {
        let is_shape = !record.shapes.is_empty();
        record.keys_or_shapes().iter().map(|key| &**key).filter(move |key| {
            self.keys.is_empty() || self.keys.iter().any(|filter| filter.matches(key, is_shape))
        })
    }

    fn passes_user(&self, user: Option<&str>) -> bool {
        self.users.is_empty() || self.users.iter().any(|wanted| Some(wanted.as_str()) == user)
    }

    fn passes_command(&self, name: &str, spec: &Spec, ttl_ms: Option<i64>) -> bool {
        self.commands.is_empty()
            || self.commands.iter().any(|filter| match filter {
                CommandFilter::Named(wanted) => name
                    .strip_prefix(wanted.as_str())
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(' ')),
                CommandFilter::Reads => spec.access == Access::Read,
                CommandFilter::Writes => writes(spec),
                CommandFilter::Deletes => may_delete(spec) || ttl_ms.is_some_and(|ttl| ttl <= 0),
            })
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

impl KeyFilter {
    pub fn new(pattern: &[u8]) -> Self {
        Self { glob: Glob::new(pattern), shape_glob: Glob::new(shape(pattern)) }
    }

    fn matches(&self, key: &[u8], is_shape: bool) -> bool {
        self.glob.matches(key) || (is_shape && self.shape_glob.matches(key))
    }
}

pub(super) fn spec_of(name: &str) -> &'static Spec {
    command::find(name).unwrap_or(command::UNKNOWN)
}

pub(super) fn writes(spec: &Spec) -> bool {
    matches!(spec.access, Access::Write | Access::Admin)
}

/// Whether the command takes elements out of a collection, which goes away with its last one.
pub(super) fn removes_elements(spec: &Spec) -> bool {
    writes(spec)
        && ["POP", "REM", "DEL", "TRIM", "MOVE"].iter().any(|verb| spec.name.contains(verb))
}

fn may_delete(spec: &Spec) -> bool {
    use Effect::*;
    // A store whose result is empty deletes its destination.
    matches!(spec.effect, Deletes(_) | Expires | Renames | Moves | Replaces | Stores | Opaque)
        || spec.name == "MIGRATE"
        || spec.role == Role::Unknown
        || spec.damage().is_some()
        || (removes_elements(spec) && spec.effect != None)
}
