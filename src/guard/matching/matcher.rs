//! The matcher that `[[allow]]`, `[[rule]]` and `[[service]]` share.

use std::fmt;

use ipnet::IpNet;

use crate::{
    command::{Access, Effect, Role, Spec},
    guard::{Call, Client, Glob, Reach, RuleInput, Sha},
};

/// Matches when every field that is not empty has a value that matches.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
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

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CommandPattern {
    /// A row of the table. `CONFIG` stands for each of its subcommands.
    Known(&'static Spec),
    /// A command that the table lacks, such as a module's.
    Other(String),
    Reads,
    /// What changes data or the server, or may: unknown commands and scripts that write count.
    Writes,
    /// What can make a key go away.
    Deletes,
}

impl Matcher {
    /// Matches as a rule does: any key will do, and so will a fact that is unknown. Returns the
    /// calls that match.
    pub fn select_all<'a>(
        &self,
        input: &RuleInput<'a>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> impl Iterator<Item = Call<'a>> {
        let reaches_key = || input.reaches(|reach| reach.may_match(&self.keys));
        let matches = self.matches_sender(input, true) && (self.keys.is_empty() || reaches_key());
        matches.then(|| input.calls()).into_iter().flatten().filter(move |call| {
            any_of(&self.commands, |pattern| pattern.selects(call, input, unix_millis))
        })
    }

    /// The first call of [`select_all`](Self::select_all).
    pub fn select<'a>(
        &self,
        input: &RuleInput<'a>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> Option<Call<'a>> {
        self.select_all(input, unix_millis).next()
    }

    /// Matches as an exception does: on all of the keys, and on confirmed facts only. `called` is
    /// the command inside a script that the finding is about.
    pub fn excepts(
        &self,
        input: &RuleInput,
        called: Option<&Call>,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> bool {
        let command = input.command;
        let keys_match = || match command.key_pattern() {
            Some(pattern) => Reach::Key(pattern).must_match(&self.keys),
            None => {
                command.spec.role != Role::Unknown
                    && input.reaches(|_| true)
                    && !input.reaches(|reach| !reach.must_match(&self.keys))
            }
        };
        let covers = |pattern: &CommandPattern| {
            pattern.describes(input, unix_millis)
                || input.calls().take(1).chain(called.copied()).any(|call| pattern.names(&call))
        };
        self.matches_sender(input, false)
            && (self.keys.is_empty() || keys_match())
            && any_of(&self.commands, covers)
            && (self.dbs.is_empty()
                || !self.harms_other_databases(called.map_or(command.spec, |call| call.spec)))
    }

    /// Whether [`select`](Self::select) can match any such command.
    pub fn may_select(&self, spec: &Spec) -> bool {
        any_of(&self.commands, |pattern| match pattern {
            _ if matches!(spec.role, Role::Script(_)) || spec.is_outside_table() => true,
            CommandPattern::Known(_) => pattern.names_row(spec),
            CommandPattern::Other(_) => false,
            CommandPattern::Reads => spec.access == Access::Read,
            CommandPattern::Writes => spec.writes(),
            CommandPattern::Deletes => spec.may_delete() || spec.may_delete_by_option(),
        })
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

    /// Each field that is set, as in `command FLUSHDB or FLUSHALL`.
    pub fn conditions(&self) -> Vec<String> {
        fn field(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Option<String> {
            let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
            (!values.is_empty()).then(|| format!("{name} {}", values.join(" or ")))
        }
        let fields = [
            field("command", &self.commands),
            field("key", &self.keys),
            field("db", &self.dbs),
            field("user", &self.users),
            field("client", &self.clients),
            field("addr", &self.addresses),
            field("service", &self.services),
            field("endpoint", &self.endpoints),
            field("script", self.scripts.iter().map(hex::encode)),
        ];
        fields.into_iter().flatten().collect()
    }

    /// Whether the command harms other databases than the selected one, and is not named.
    fn harms_other_databases(&self, spec: &Spec) -> bool {
        matches!(spec.name, "FLUSHALL" | "SWAPDB")
            && !self.commands.iter().any(|pattern| pattern.names_row(spec))
    }

    fn matches_sender(&self, input: &RuleInput, unknown_matches: bool) -> bool {
        let sha = input.script.and_then(|script| script.sha);
        self.matches_client(input.client, unknown_matches)
            && any_of(&self.dbs, |&wanted| input.db().map_or(unknown_matches, |db| db == wanted))
            && any_of(&self.scripts, |&wanted| sha == Some(wanted))
    }
}

impl RuleInput<'_> {
    /// The database that the request works in. It is unknown if a script selects another.
    pub fn db(&self) -> Option<u32> {
        self.client.db.filter(|_| !self.script.is_some_and(|script| script.selects(self.command)))
    }
}

impl Reach<'_> {
    /// Whether the key may match any of the patterns.
    pub(in crate::guard) fn may_match(self, globs: &[Glob]) -> bool {
        globs.iter().any(|glob| match self {
            Self::Key(key) | Self::Argument(key) => glob.matches(key),
            Self::Prefix(prefix) => glob.may_match_after(prefix),
        })
    }

    /// Whether the key is sure to match one of the patterns.
    pub(in crate::guard) fn must_match(self, globs: &[Glob]) -> bool {
        globs.iter().any(|glob| match self {
            Self::Key(key) | Self::Argument(key) => glob.matches(key),
            Self::Prefix(prefix) => glob.matches_all_after(prefix),
        })
    }
}

impl CommandPattern {
    /// Whether the pattern is the name of the command.
    pub(in crate::guard) fn names(&self, call: &Call) -> bool {
        match self {
            Self::Other(name) => {
                call.first_word().is_some_and(|word| word.eq_ignore_ascii_case(name.as_bytes()))
            }
            _ => self.names_row(call.spec),
        }
    }

    /// Whether the pattern is the name of this row of the table, or of its container.
    pub fn names_row(&self, spec: &Spec) -> bool {
        matches!(self, Self::Known(known) if spec.belongs_to(known))
    }

    fn selects(
        &self,
        call: &Call,
        input: &RuleInput,
        unix_millis: impl Fn() -> i64 + Copy,
    ) -> bool {
        let is_unchecked =
            || input.script.is_some_and(|script| script.analysis.unchecked.is_some());
        match (self, call.command()) {
            (Self::Known(_) | Self::Other(_), _) => self.names(call),
            // A script that writes may read as well, and so may a command of which nothing is known.
            (Self::Reads, None) => {
                input.runs_script()
                    && (call.spec.access == Access::Read || call.spec.role == Role::Unknown)
            }
            (Self::Reads, Some(_)) => {
                self.describes(input, unix_millis)
                    || call.spec.role == Role::Unknown
                    || (input.runs_script() && is_unchecked())
            }
            (_, command) => command.is_some() && self.describes(input, unix_millis),
        }
    }

    /// Whether the pattern is a class that the request as a whole belongs to.
    fn describes(&self, input: &RuleInput, unix_millis: impl Fn() -> i64 + Copy) -> bool {
        let writes = || matches!(input.access(), Access::Write | Access::Admin);
        match (self, input.script.filter(|_| input.runs_script())) {
            (Self::Known(_) | Self::Other(_), _) => false,
            (Self::Reads, _) => input.access() == Access::Read,
            (Self::Writes, _) => writes(),
            (Self::Deletes, None) => input.command.may_delete(unix_millis()),
            (Self::Deletes, Some(script)) => {
                // The options of a call inside a script are unknown, except for the expiry of a key.
                let may_delete = |spec: &Spec| {
                    let sets_expiry = matches!(spec.effect, Effect::Sets | Effect::MayExpire);
                    spec.may_delete() || (spec.may_delete_by_option() && !sets_expiry)
                };
                let deletes = || {
                    input.script_calls().any(|call| may_delete(call.spec))
                        || input.script_deletions(unix_millis()).any(|it| it.is_certain)
                };
                writes() && (script.analysis.unchecked.is_some() || deletes())
            }
        }
    }
}

impl fmt::Display for CommandPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Known(spec) => spec.name,
            Self::Other(name) => name,
            Self::Reads => "@read",
            Self::Writes => "@write",
            Self::Deletes => "@delete",
        })
    }
}

/// True also if there are no values, since a field that is not set matches everything.
pub fn any_of<T>(values: &[T], matches: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}
