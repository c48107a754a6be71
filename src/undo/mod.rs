//! The undo store: copies of deleted keys, in a folder. `docs/undo.md` describes the files.
//!
//! A worker encodes [`Record`]s into a batch and hands it to the [`Store`], whose thread appends it
//! to a file that no other proxy writes. `respguard restore` reads the files with a [`Reader`].

mod folder;
mod format;
mod reader;
mod store;
mod writer;

pub use folder::files_in;
pub use format::{FORMAT_VERSION, Record};
pub use reader::{Damage, Entry, Reader};
pub use store::Store;

#[cfg(test)]
mod tests;
