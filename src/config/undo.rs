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
    pub keys: Vec<Glob>,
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
        keep: table.get("keep", |text| units::time(text, 365 * DAY))?.unwrap_or(DAY),
        max_size: table.get("max_size", size)?.unwrap_or(1 << 30),
        max_key: table.get("max_key", size)?.unwrap_or(8 << 20),
    };
    if undo.keys.is_empty() { Err(table.missing("keys")) } else { Ok(undo) }
}
