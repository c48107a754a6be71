//! The undo store: copies of deleted and changed keys, in a folder. `docs/undo.md` describes the files.
//!
//! A worker encodes [`Record`]s into a batch and hands it to the [`Store`], whose thread appends it
//! to a file that no other proxy writes. `respguard restore` reads the files with a [`Reader`].

mod folder;
mod format;
mod reader;
mod store;
mod sync;
mod writer;

pub use folder::files_in;
pub use format::{ANY_DB, FORMAT_VERSION, Kind, Record};
pub use reader::{Damage, Entry, Reader};
pub use store::Store;

#[cfg(test)]
mod tests;
