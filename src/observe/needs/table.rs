//! The commands that rules and features send, and what is lost when the server refuses them.

use super::State::{self, Off, Reduced};
use crate::guard::Action;

/// A command that respguard sends for itself.
#[derive(Debug, PartialEq, Eq)]
pub struct InternalCommand {
    /// As the command table spells it.
    pub name: &'static str,
    /// Arguments with which it changes nothing and costs little, so that `doctor` can try it.
    pub trial: &'static [&'static str],
    /// The proxy sends it with its own login, if it has one.
    pub takes_own_login: bool,
}

/// Stands in a trial for a key that does not exist.
pub const ABSENT_KEY: &str = "<key>";

#[derive(Debug)]
pub struct Need {
    /// The ids of rules, or the names of [`FEATURES`].
    pub features: &'static [&'static str],
    /// All of them are needed.
    pub commands: &'static [&'static InternalCommand],
    pub condition: Condition,
    /// The features' state without one of the commands.
    pub state: State,
    /// What a user then notices, as a sentence.
    pub loss: &'static str,
}

/// When a need holds.
#[derive(Debug)]
pub enum Condition {
    Always,
    /// The rule has this action.
    Action(Action),
    /// The server lets the user run this command.
    Allowed(&'static InternalCommand),
    /// The server refuses this command, which is preferred.
    Refused(&'static InternalCommand),
}

pub const LANES: &str = "lanes";
pub const REUSE: &str = "connection-reuse";
pub const FUNCTIONS: &str = "function-checks";
pub const UNKNOWN_COMMANDS: &str = "module-commands";
pub const EXPIRY_FIGURES: &str = "expiry-figures";
pub const NODE_LIST: &str = "node-list";
pub const UNDO: &str = "undo";
pub const RESTORE: &str = "restore";

/// The features that are not rules.
pub const FEATURES: [&str; 8] =
    [LANES, REUSE, FUNCTIONS, UNKNOWN_COMMANDS, EXPIRY_FIGURES, NODE_LIST, UNDO, RESTORE];

/// In the order of the table in `docs/managed.md`, which a test holds against this one.
pub static NEEDS: &[Need] = &[
    Need {
        features: &["slow-command"],
        commands: &[SLOWLOG_GET],
        condition: Condition::Always,
        state: Off,
        loss: "Slow commands are not reported.",
    },
    Need {
        features: &["unbounded-script"],
        commands: &[SLOWLOG_GET],
        condition: Condition::Always,
        state: Reduced,
        loss: "A slow loop over a whole collection is not reported.",
    },
    Need {
        features: &["eviction-policy"],
        commands: &[INFO],
        condition: Condition::Always,
        state: Off,
        loss: "The server's eviction policy is not checked.",
    },
    Need {
        features: &["server-full"],
        commands: &[INFO],
        condition: Condition::Always,
        state: Reduced,
        loss: "Evictions are not reported.",
    },
    Need {
        features: &["slow-subscriber"],
        commands: &[INFO],
        condition: Condition::Always,
        state: Reduced,
        loss: "A subscriber that was killed is reported too.",
    },
    Need {
        features: &["noisy-service"],
        commands: &[INFO],
        condition: Condition::Always,
        state: Reduced,
        loss: "The server's time is estimated instead of measured.",
    },
    Need {
        features: &["keys"],
        commands: &[&command("SCAN", &["0", "COUNT", "1"])],
        condition: Condition::Action(Action::Rewrite),
        state: Reduced,
        loss: "KEYS is refused instead of rewritten.",
    },
    Need {
        features: &["keys"],
        commands: &[&command("MULTI", &[]), &command("DISCARD", &[]), DBSIZE],
        condition: Condition::Action(Action::Rewrite),
        state: Reduced,
        loss: "KEYS may be refused, or forwarded while the database is small.",
    },
    Need {
        features: &["mass-delete"],
        commands: &[DBSIZE],
        condition: Condition::Action(Action::Warn),
        state: Reduced,
        loss: "It also reports deletes that new keys make up for.",
    },
    Need {
        features: &["missing-ttl"],
        commands: &[&command("PEXPIRE", &[ABSENT_KEY, "3600000"])],
        condition: Condition::Action(Action::Rewrite),
        state: Reduced,
        loss: "Only a plain SET gets its policy's TTL.",
    },
    Need {
        features: &["missing-ttl"],
        commands: &[&command("EVAL", &[NOT_LUA, "0"])],
        condition: Condition::Action(Action::Rewrite),
        state: Reduced,
        loss: "A key that moves to another database gets no TTL, nor on Redis 6.2 one that is updated.",
    },
    Need {
        features: &["missing-ttl", "ttl-removed", "growing-collection"],
        commands: &[PTTL],
        condition: Condition::Always,
        state: Reduced,
        loss: "Cases that depend on a key's present expiry are missed.",
    },
    Need {
        features: &["ttl-escaped", "counter-without-expiry", "synchronized-expiry", EXPIRY_FIGURES],
        commands: &[PTTL],
        condition: Condition::Always,
        state: Off,
        loss: "No key's expiry can be checked.",
    },
    Need {
        features: &["growing-collection"],
        commands: &[LLEN, SCARD, ZCARD, HLEN],
        condition: Condition::Always,
        state: Reduced,
        loss: "Collections of that type are not measured.",
    },
    Need {
        features: &["uncapped-stream"],
        commands: &[XLEN],
        condition: Condition::Always,
        state: Off,
        loss: "Streams are not measured.",
    },
    Need {
        features: &["unacked-messages"],
        commands: &[&command("XPENDING", &[ABSENT_KEY, "group"])],
        condition: Condition::Always,
        state: Off,
        loss: "Pending messages are not counted.",
    },
    Need {
        features: &["blocking-del"],
        commands: &[&command("UNLINK", &[ABSENT_KEY])],
        condition: Condition::Action(Action::Rewrite),
        state: Off,
        loss: "Each DEL fails, since it is sent as UNLINK.",
    },
    Need {
        features: &[LANES],
        commands: &[&command("HELLO", &[]), &command("CLIENT INFO", &[])],
        condition: Condition::Always,
        state: Off,
        loss: "Each client uses its own connection, which takes more CPU.",
    },
    Need {
        features: &[REUSE],
        commands: &[&command("RESET", &[])],
        condition: Condition::Always,
        state: Off,
        loss: "A server connection is closed when its client leaves.",
    },
    Need {
        features: &[FUNCTIONS],
        commands: &[FUNCTION_LIST],
        condition: Condition::Allowed(&command("FCALL", &["not a name", "0"])),
        state: Reduced,
        loss: "Rules see only the functions that were loaded through this proxy.",
    },
    Need {
        features: &[UNKNOWN_COMMANDS],
        commands: &[&command("COMMAND INFO", &["GET"])],
        condition: Condition::Always,
        state: Off,
        loss: "The keys and effects of a module's or a renamed command stay unknown.",
    },
    Need {
        features: &[NODE_LIST],
        commands: &[&check("CLUSTER NODES", &[])],
        condition: Condition::Refused(&check("CLUSTER SHARDS", &[])),
        state: Reduced,
        loss: "A node has no port until a reply to a client names it.",
    },
    Need {
        features: &[UNDO],
        commands: &[DUMP, PTTL],
        condition: Condition::Always,
        state: Off,
        loss: "No copy can be made, so deletes of protected keys are refused.",
    },
    Need {
        features: &[UNDO],
        commands: &[MEMORY_USAGE],
        condition: Condition::Always,
        state: Reduced,
        loss: "A key's size is estimated from its type and length.",
    },
    Need {
        features: &[UNDO],
        commands: &[TYPE, STRLEN, LLEN, SCARD, ZCARD, HLEN, XLEN],
        condition: Condition::Refused(MEMORY_USAGE),
        state: Off,
        loss: "Protected keys of that type cannot be measured, so their deletes are refused.",
    },
    Need {
        features: &[RESTORE],
        commands: &[RESTORE_KEY, &command("EXISTS", &[ABSENT_KEY])],
        condition: Condition::Always,
        state: Off,
        loss: "`respguard restore` needs another login.",
    },
];

pub const FUNCTION_LIST: &InternalCommand = &check("FUNCTION LIST", &["LIBRARYNAME", "not a name"]);
pub const DUMP: &InternalCommand = &command("DUMP", &[ABSENT_KEY]);
pub const RESTORE_KEY: &InternalCommand = &command("RESTORE", &[ABSENT_KEY, "0", "not a dump"]);

const SLOWLOG_GET: &InternalCommand = &check("SLOWLOG GET", &["0"]);
const INFO: &InternalCommand = &check("INFO", &["memory"]);
const DBSIZE: &InternalCommand = &command("DBSIZE", &[]);
const PTTL: &InternalCommand = &command("PTTL", &[ABSENT_KEY]);
const MEMORY_USAGE: &InternalCommand = &command("MEMORY USAGE", &[ABSENT_KEY]);
const TYPE: &InternalCommand = &command("TYPE", &[ABSENT_KEY]);
const STRLEN: &InternalCommand = &command("STRLEN", &[ABSENT_KEY]);
const LLEN: &InternalCommand = &command("LLEN", &[ABSENT_KEY]);
const SCARD: &InternalCommand = &command("SCARD", &[ABSENT_KEY]);
const ZCARD: &InternalCommand = &command("ZCARD", &[ABSENT_KEY]);
const HLEN: &InternalCommand = &command("HLEN", &[ABSENT_KEY]);
const XLEN: &InternalCommand = &command("XLEN", &[ABSENT_KEY]);

/// The server does not keep a script that fails to compile.
const NOT_LUA: &str = "(";

const fn command(name: &'static str, trial: &'static [&'static str]) -> InternalCommand {
    InternalCommand { name, trial, takes_own_login: false }
}

/// A command that only reads, and names no key.
const fn check(name: &'static str, trial: &'static [&'static str]) -> InternalCommand {
    InternalCommand { name, trial, takes_own_login: true }
}

/// Whether the table says that this rule or feature needs the command.
pub fn lists(feature: &str, command: &InternalCommand) -> bool {
    NEEDS.iter().any(|need| need.features.contains(&feature) && need.commands.contains(&command))
}

impl InternalCommand {
    /// Every command that a need or its condition names, some more than once.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        NEEDS.iter().flat_map(|need| {
            let in_condition = match need.condition {
                Condition::Allowed(command) | Condition::Refused(command) => Some(command),
                Condition::Always | Condition::Action(_) => None,
            };
            need.commands.iter().copied().chain(in_condition)
        })
    }

    pub fn find(name: &str) -> Option<&'static Self> {
        Self::all().find(|command| command.name == name)
    }

    /// The word of `ACL SETUSER` that allows it.
    pub fn acl_word(&self) -> String {
        format!("+{}", self.name.to_lowercase().replace(' ', "|"))
    }
}
