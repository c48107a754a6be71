//! What each rule and feature needs of the server.
//!
//! One table feeds `respguard doctor`, which tries every command, the running proxy's
//! [`Refusals`], and the manual.

mod refusals;
pub mod table;

pub use refusals::Refusals;
pub use table::InternalCommand;

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::Serialize;

use self::table::{Condition, NEEDS, Need};
use crate::{
    config::{EndpointConfig, ServerConfig, Topology},
    guard::{Action, Policy, Share},
    observe::printable,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Working,
    Reduced,
    Off,
}

/// Why the server does not run a command, whatever its arguments are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// The user's ACL forbids it.
    NotAllowed,
    /// The server lacks it, or has renamed or disabled it.
    Unknown,
}

/// Rules and features that do not fully work for one user, for one reason.
#[derive(Debug, Clone, Serialize)]
pub struct Impairment {
    pub features: Vec<&'static str>,
    pub state: State,
    pub user: Arc<str>,
    /// A clause, such as "user app may not run INFO".
    pub reason: String,
    pub loss: &'static str,
    /// The words of `ACL SETUSER` that help.
    pub acl: Vec<String>,
    /// It is enough to grant them to the proxy's own login.
    pub takes_own_login: bool,
}

/// The settings outside the policy that turn features on.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    has_undo: bool,
    has_http: bool,
    is_cluster: bool,
}

impl Setup {
    pub fn of(server: &ServerConfig, endpoint: &EndpointConfig) -> Self {
        Self {
            has_undo: server.undo.is_some(),
            has_http: server.http.is_some(),
            is_cluster: matches!(endpoint.topology, Topology::Cluster(_)),
        }
    }

    /// Whether the running proxy uses this rule or feature.
    pub fn uses(self, policy: &Policy, feature: &str) -> bool {
        match feature {
            table::LANES | table::REUSE => policy.share != Share::Off,
            table::FUNCTIONS | table::UNKNOWN_COMMANDS => true,
            table::EXPIRY_FIGURES => self.has_http,
            table::NODE_LIST => self.is_cluster,
            table::UNDO => self.has_undo,
            table::RESTORE => false,
            "missing-ttl" | "ttl-escaped" if policy.ttls.is_empty() => false,
            rule => action_of(policy, rule) != Action::Off,
        }
    }
}

/// What does not work for `user`, in use or not. `refusal` says how the server answers a command.
pub fn impairments(
    policy: &Policy,
    user: &Arc<str>,
    refusal: impl Fn(&InternalCommand) -> Option<Refusal>,
) -> Vec<Impairment> {
    let holds = |need: &&Need| match need.condition {
        Condition::Always => true,
        Condition::Action(action) => need.features.iter().any(|id| action_of(policy, id) == action),
        Condition::Allowed(command) => refusal(command).is_none(),
        Condition::Refused(command) => refusal(command).is_some(),
    };
    let mut found = Vec::new();
    for need in NEEDS.iter().filter(holds) {
        for kind in [Refusal::NotAllowed, Refusal::Unknown] {
            let commands = need.commands.iter().copied();
            let refused: Vec<_> = commands.filter(|&it| refusal(it) == Some(kind)).collect();
            found
                .extend((!refused.is_empty()).then(|| Impairment::new(need, user, kind, &refused)));
        }
    }
    found
}

/// A short text for each reason: what it impairs, and the fix.
pub fn summarize(impairments: &[Impairment]) -> Vec<String> {
    let mut effects = BTreeMap::<_, Vec<_>>::new();
    for impairment in impairments {
        let states =
            impairment.features.iter().map(|name| format!("{name} is {}", impairment.state));
        effects
            .entry((impairment.capitalized_reason(), impairment.fix()))
            .or_default()
            .extend(states);
    }
    let text =
        |((reason, fix), states): (_, Vec<_>)| format!("{reason}, so {}.{fix}", states.join(", "));
    effects.into_iter().map(text).collect()
}

fn action_of(policy: &Policy, id: &str) -> Action {
    let rule = policy.rules().iter().find(|rule| &*rule.info.id == id);
    rule.map_or(Action::Off, |rule| rule.action)
}

impl Refusal {
    /// Reads an error reply's text. Any other error shows that the command itself is allowed.
    pub fn of(error: &str) -> Option<Self> {
        // Managed services word this in their own ways.
        const UNKNOWN: [&str; 4] =
            ["unknown command", "unknown subcommand", "not allowed", "not supported"];
        let error = error.to_ascii_lowercase();
        match error.split(' ').next() {
            Some("noperm") if error.contains("to run") => Some(Self::NotAllowed),
            Some("err") if UNKNOWN.iter().any(|text| error.contains(text)) => Some(Self::Unknown),
            _ => None,
        }
    }
}

impl Impairment {
    fn new(need: &Need, user: &Arc<str>, kind: Refusal, commands: &[&InternalCommand]) -> Self {
        let names = commands.iter().map(|command| command.name).collect::<Vec<_>>().join(", ");
        let (reason, acl) = match kind {
            Refusal::NotAllowed => (
                format!("user {} may not run {names}", printable(user)),
                commands.iter().map(|command| command.acl_word()).collect(),
            ),
            Refusal::Unknown => (format!("the server does not offer {names}"), Vec::new()),
        };
        Self {
            features: need.features.to_vec(),
            state: need.state,
            user: user.clone(),
            reason,
            loss: need.loss,
            acl,
            takes_own_login: commands.iter().all(|command| command.takes_own_login),
        }
    }

    /// The reason, the loss and the fix, in sentences.
    pub fn explanation(&self) -> String {
        format!("{}. {}{}", self.capitalized_reason(), self.loss, self.fix())
    }

    fn capitalized_reason(&self) -> String {
        let (first, rest) = self.reason.split_at_checked(1).unwrap_or_default();
        first.to_uppercase() + rest
    }

    /// A sentence with a space before it, or nothing.
    fn fix(&self) -> String {
        match (self.acl.join(" "), self.takes_own_login) {
            (words, _) if words.is_empty() => String::new(),
            (words, true) => format!(" Grant {words} to the user, or to the proxy's own login."),
            (words, false) => format!(" Grant {words} to the user."),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Working => "working",
            Self::Reduced => "reduced",
            Self::Off => "off",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::rules;

    #[test]
    fn the_table_names_only_real_rules_and_features() {
        for feature in NEEDS.iter().flat_map(|need| need.features) {
            assert!(
                rules::find(feature).is_some() || table::FEATURES.contains(feature),
                "{feature}"
            );
        }
    }

    #[test]
    fn the_manual_has_the_table() {
        let name = |command: &InternalCommand| match command.takes_own_login {
            true => format!("{}\\*", command.name),
            false => command.name.to_owned(),
        };
        let row = |need: &Need| {
            let features: Vec<_> = need.features.iter().map(|id| format!("`{id}`")).collect();
            let commands: Vec<_> = need.commands.iter().map(|command| name(command)).collect();
            let (features, commands) = (features.join(", "), commands.join(", "));
            let start = match need.condition {
                Condition::Action(action) => format!("{features} with `{action}` | {commands}"),
                Condition::Refused(first) => format!("{features} | {}, or {commands}", name(first)),
                Condition::Always | Condition::Allowed(_) => format!("{features} | {commands}"),
            };
            format!("| {start} | {} | {} |\n", need.state, need.loss)
        };
        let table = format!("|---|\n{}", NEEDS.iter().map(row).collect::<String>());
        assert!(
            include_str!("../../../docs/managed.md").ends_with(&table),
            "it should be:\n{table}"
        );
    }

    #[test]
    fn only_a_refusal_of_the_command_itself_counts() {
        use Refusal::{NotAllowed, Unknown};
        for (error, expected) in [
            ("NOPERM User app has no permissions to run the 'info' command", Some(NotAllowed)),
            (
                "NOPERM this user has no permissions to run the 'info' command or its subcommand",
                Some(NotAllowed),
            ),
            ("NOPERM No permissions to access a key", None),
            ("ERR unknown command 'SLOWLOG', with args beginning with: 'GET'", Some(Unknown)),
            ("ERR Unknown subcommand or wrong number of arguments for 'SHARDS'", Some(Unknown)),
            ("ERR DUMP payload version or checksum are wrong", None),
            ("OOM command not allowed when used memory > 'maxmemory'.", None),
            ("BUSY Redis is busy running a script.", None),
        ] {
            assert_eq!(Refusal::of(error), expected, "{error}");
        }
    }
}
