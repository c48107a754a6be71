//! The words that the log, the reports and the dashboard share.

use crate::guard::Action;

/// What was done about a finding, or in observe mode what would have been.
pub struct ActionWords {
    /// Starts an entry of a report, as in `blocked[flush]`.
    pub tag: &'static str,
    /// The title of a tile or a card on a page.
    pub label: &'static str,
    /// Starts a line of the log, as in "rewrote `KEYS *`".
    pub verb: &'static str,
}

impl ActionWords {
    pub fn of(action: Action, enforced: bool) -> Self {
        let (tag, label, verb) = match (action, enforced) {
            (Action::Block, true) => ("blocked", "Blocked", "blocked"),
            (Action::Block, false) => ("would block", "Would block", "would block"),
            (Action::Rewrite, true) => ("rewritten", "Rewritten", "rewrote"),
            (Action::Rewrite, false) => ("would rewrite", "Would rewrite", "would rewrite"),
            (Action::Delay, true) => ("delayed", "Delayed", "delayed"),
            (Action::Delay, false) => ("would delay", "Would delay", "would delay"),
            (Action::Warn | Action::Drill | Action::Off, _) => ("warning", "Warned", "saw"),
        };
        Self { tag, label, verb }
    }
}
