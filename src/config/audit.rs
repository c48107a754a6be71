//! The `[audit]` section.

use std::path::{Path, PathBuf};

use super::{
    Overrides,
    server::file,
    table::{Parsed, Table},
    units::{self, AUDIT_KEYS, AUDIT_LEVELS, TERABYTE},
};
use crate::session::AuditLevel;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditConfig {
    /// `-` is stdout.
    pub path: PathBuf,
    pub level: AuditLevel,
    /// Record shapes instead of keys.
    pub key_shapes: bool,
    /// Refuse commands while they cannot be recorded.
    pub required: bool,
    /// The size at which the file is rotated.
    pub max_size: u64,
    /// How many rotated files are kept.
    pub keep: usize,
}

impl AuditConfig {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            level: AuditLevel::All,
            key_shapes: false,
            required: false,
            max_size: 256 << 20,
            keep: 10,
        }
    }

    /// The settings in one line, for `respguard check`.
    pub fn describe(&self) -> String {
        let level = AUDIT_LEVELS.name(self.level);
        let keys = if self.key_shapes { "key shapes" } else { "full keys" };
        let required = if self.required { ", required" } else { "" };
        if super::is_stdio(&self.path) {
            return format!("stdout, level {level}, {keys}{required}");
        }
        let (path, size, keep) = (self.path.display(), units::show_size(self.max_size), self.keep);
        format!("{path}, level {level}, {keys}{required}, rotated at {size}, {keep} kept")
    }
}

pub fn read(table: &mut Table, overrides: &Overrides, folder: &Path) -> Parsed<AuditConfig> {
    let in_file = table.get("path", |text| match text {
        "-" => Ok(text.into()),
        _ => file(text, folder),
    })?;
    let path = overrides.audit.clone().or(in_file).ok_or_else(|| table.missing("path"))?;
    let mut audit = AuditConfig::new(path);
    table.set("level", &mut audit.level, |text| AUDIT_LEVELS.parse(text))?;
    table.set("keys", &mut audit.key_shapes, |text| AUDIT_KEYS.parse(text))?;
    table.set("required", &mut audit.required, units::boolean)?;
    table.set("max_size", &mut audit.max_size, |text| units::size(text, 1024..=TERABYTE))?;
    table.set("keep", &mut audit.keep, |text| units::number(text, 1..=10_000))?;
    Ok(audit)
}
