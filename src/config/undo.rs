//! The `[undo]` section.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    matcher,
    table::{Parsed, TomlTable},
    units::{self, DAY, TERABYTE},
};
use crate::guard::Glob;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UndoConfig {
    /// A folder.
    pub path: PathBuf,
    /// The keys that are copied before they are deleted.
    pub keys: Vec<Glob>,
    /// Those that are copied before any other write as well.
    pub changes: Vec<Glob>,
    /// How long a copy is kept.
    pub keep: Duration,
    /// The most bytes that the folder holds.
    pub max_size: u64,
    /// The most memory that a key may take on the server. DUMP of a larger one would block it.
    pub max_key: u64,
}

pub fn read(table: &mut TomlTable, folder: &Path) -> Parsed<UndoConfig> {
    let size = |text: &str| units::size(text, 1024..=TERABYTE);
    let undo = UndoConfig {
        path: table.require("path", |text| units::file(text, folder))?,
        keys: table.list("keys", matcher::glob)?,
        changes: table.list("changes", matcher::glob)?,
        keep: table.get("keep", |text| units::time(text, 365 * DAY))?.unwrap_or(DAY),
        max_size: table.get("max_size", size)?.unwrap_or(1 << 30),
        max_key: table.get("max_key", size)?.unwrap_or(8 << 20),
    };
    let protects_nothing = undo.keys.is_empty() && undo.changes.is_empty();
    if protects_nothing { Err(table.missing("keys")) } else { Ok(undo) }
}
