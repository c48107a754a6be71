//! What is known of a command once it has been judged.

use super::in_flight::Notes;
use crate::guard::Rewrite;

/// A command's plan and all that was found out for it. Nothing is sent without one.
#[derive(Default)]
pub(super) struct Prepared {
    pub refusal: Option<String>,
    pub rewrite: Option<Rewrite>,
    pub notes: Notes,
    /// The command is CLIENT REPLY OFF or SKIP, and the server will obey it.
    pub silences: bool,
}
