//! A command as the rules see it.

use std::time::Instant;

use super::{Client, Script};
use crate::command::{Access, Command, Role, ScriptRole};

/// Everything that a rule may look at.
#[derive(Debug, Clone, Copy)]
pub struct RuleInput<'a> {
    pub command: Command<'a>,
    pub client: &'a Client,
    pub now: Instant,
    /// The code that the command runs or loads.
    pub script: Option<&'a Script>,
    /// The number of keys in the database, where it has been looked up for KEYS.
    pub db_size: Option<u64>,
}

impl RuleInput<'_> {
    /// The command's access; for one that runs a script, what the script does.
    pub fn access(&self) -> Access {
        match (self.command.spec.access, self.script) {
            (Access::Write, Some(script))
                if self.runs_script() && !script.may_write(self.command) =>
            {
                Access::Read
            }
            (access, _) => access,
        }
    }

    /// Whether the command runs code, as opposed to loading it.
    pub fn runs_script(&self) -> bool {
        matches!(
            self.command.spec.role,
            Role::Script(ScriptRole::Eval | ScriptRole::EvalSha | ScriptRole::CallFunction)
        )
    }
}
