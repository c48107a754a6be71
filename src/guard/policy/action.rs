//! What a rule does to a command that it flags.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In rising order of force.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Off,
    /// Injects a fault, which is never a finding.
    Drill,
    Warn,
    /// Makes the commands over a rate wait.
    Delay,
    Rewrite,
    Block,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Drill => "drill",
            Self::Warn => "warn",
            Self::Delay => "delay",
            Self::Rewrite => "rewrite",
            Self::Block => "block",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}
