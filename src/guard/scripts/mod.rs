//! What scripts and functions do, and which of them are known.

mod cache;
mod reach;
mod script;
mod writes;

pub use cache::Scripts;
pub(super) use reach::{Deletion, joined_text, texts};
pub use script::{Script, ScriptName, ScriptSource, Sha};
pub(super) use script::{matches_every_key, word_text};
pub use writes::WrittenName;
