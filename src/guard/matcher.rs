//! The matcher that `[[allow]]` and `[[rule]]` share.

use std::fmt;

use ipnet::IpNet;

use super::{Client, Glob, RuleInput, Sha};
use crate::command::{Access, Role, Spec};

/// Matches when every field that is not empty has a value that matches.
#[derive(Debug, Default, Clone)]
pub struct Matcher {
    pub commands: Vec<CommandPattern>,
    pub keys: Vec<Glob>,
    pub dbs: Vec<u32>,
    pub users: Vec<String>,
    pub clients: Vec<Glob>,
    pub addresses: Vec<IpNet>,
    pub scripts: Vec<Sha>,
    pub services: Vec<String>,
    pub endpoints: Vec<String>,
}

/// An `[[allow]]` entry.
#[derive(Debug, Clone)]
pub struct Exception {
    pub matcher: Matcher,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CommandPattern {
    /// A row of the table. `CONFIG` stands for each of its subcommands.
    Known(&'static Spec),
    /// A command that the table lacks, such as a module's.
    Other(String),
    Reads,
    /// What changes data or the server, or may: unknown commands and scripts that write count.
    Writes,
}

impl Matcher {
    /// Matches as a rule does: any key will do, and so will a fact that is unknown.
    pub fn selects(&self, input: &RuleInput) -> bool {
        let command = input.command;
        let calls = |pattern: &CommandPattern| {
            let mut calls = input.script.into_iter().flat_map(|script| script.calls(command));
            calls.any(|(_, called)| called.is_some_and(|called| pattern.names(called)))
        };
        // Nearly every module's command has its key first.
        let likely_key = command.arg(1).filter(|_| command.spec.role == Role::Unknown);
        let keys = || command.keys().chain(likely_key);
        any_of(&self.commands, |pattern| pattern.matches(input) || calls(pattern))
            && any_of(&self.keys, |glob| keys().any(|key| glob.matches(key)))
            && self.matches_sender(input, true)
    }

    /// Matches as an exception does: on all of the keys, and on confirmed facts only. `called` is
    /// the command inside a script that the finding is about.
    pub fn excepts(&self, input: &RuleInput, called: Option<&Spec>) -> bool {
        let command = input.command;
        let covered = |key| self.keys.iter().any(|glob| glob.matches(key));
        let keys_match = || match command.name() {
            "KEYS" => command.arg(1).is_some_and(covered),
            _ => command.first_key().is_some() && command.keys().all(covered),
        };
        let names_call =
            |pattern: &CommandPattern| called.is_some_and(|called| pattern.names(called));
        any_of(&self.commands, |pattern| pattern.matches(input) || names_call(pattern))
            && (self.keys.is_empty() || keys_match())
            && (self.dbs.is_empty() || !self.overreaches(called.unwrap_or(command.spec)))
            && self.matches_sender(input, false)
    }

    /// Whether [`selects`](Self::selects) can hold for any such command.
    pub fn may_select(&self, spec: &Spec) -> bool {
        any_of(&self.commands, |pattern| match pattern {
            _ if matches!(spec.role, Role::Script(_)) => true,
            CommandPattern::Known(_) => pattern.names(spec),
            CommandPattern::Other(_) => spec.role == Role::Unknown,
            CommandPattern::Reads => spec.access == Access::Read,
            CommandPattern::Writes => matches!(spec.access, Access::Write | Access::Admin),
        })
    }

    /// Whether the command harms other databases than the selected one, and is not named.
    fn overreaches(&self, spec: &Spec) -> bool {
        matches!(spec.name, "FLUSHALL" | "SWAPDB")
            && !self.commands.iter().any(|pattern| pattern.names(spec))
    }

    fn matches_sender(&self, input: &RuleInput, unknown_matches: bool) -> bool {
        let (client, script) = (input.client, input.script);
        let db =
            || client.db.filter(|_| !script.is_some_and(|script| script.selects(input.command)));
        any_of(&self.dbs, |&wanted| db().map_or(unknown_matches, |db| db == wanted))
            && self.matches_client(client, unknown_matches)
            && any_of(&self.scripts, |sha| script.is_some_and(|script| script.sha == Some(*sha)))
    }

    /// Whether the fields that describe a connection match.
    pub fn matches_client(&self, client: &Client, unknown_matches: bool) -> bool {
        let address = client.address.map(|address| address.ip().to_canonical());
        let name = client.name.as_deref().unwrap_or("").as_bytes();
        // The service follows from the user, so it is unknown whenever the user is.
        let may_be_any = unknown_matches && client.user.is_none();
        any_of(&self.users, |user| may_be_any || client.user.as_deref() == Some(user))
            && any_of(&self.services, |name| may_be_any || client.service.as_deref() == Some(name))
            && any_of(&self.endpoints, |name| client.endpoint.as_deref() == Some(name))
            && any_of(&self.clients, |glob| glob.matches(name))
            && any_of(&self.addresses, |net| address.is_some_and(|address| net.contains(&address)))
    }
}

impl CommandPattern {
    fn matches(&self, input: &RuleInput) -> bool {
        let command = input.command;
        match self {
            Self::Known(_) => self.names(command.spec),
            Self::Other(name) => command.is_option(0, name),
            Self::Reads => input.access() == Access::Read,
            Self::Writes => matches!(input.access(), Access::Write | Access::Admin),
        }
    }

    fn names(&self, spec: &Spec) -> bool {
        let Self::Known(known) = self else { return false };
        spec.name
            .strip_prefix(known.name)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    }
}

impl fmt::Display for CommandPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Known(spec) => spec.name,
            Self::Other(name) => name,
            Self::Reads => "@read",
            Self::Writes => "@write",
        })
    }
}

fn any_of<T>(values: &[T], matches: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}
