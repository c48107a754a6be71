//! Saves a copy of each protected key before a command deletes or changes it, and records a gap
//! where there is none.

mod copy;
mod inside_exec;
mod record;
mod rules;
mod size;

pub use copy::{CopyFailure, CopyKeys};
pub use inside_exec::CopyInsideExec;
pub use record::{KeyCopy, RecordKind};
pub use rules::{Need, Reason, UndoRules, Writer};
