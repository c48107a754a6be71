//! The `[audit]` section.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    table::{Parsed, TomlTable},
    units::{self, AUDIT_KEYS, AUDIT_LEVELS, DAY, TERABYTE},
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
    /// The most rotated files that are kept.
    pub keep: usize,
    /// A rotated file is deleted once its last record is this old.
    pub max_age: Option<Duration>,
    /// The most disk space that the rotated files take.
    pub max_total: Option<u64>,
    /// Whether rotated files are gzipped.
    pub compress: bool,
    /// Holds the secret with which batches are sealed.
    pub key_file: Option<PathBuf>,
}

const DEFAULT_MAX_SIZE: u64 = 256 << 20;
/// Unless a limit is set, the rotated files may take the space of this many uncompressed ones.
const DEFAULT_TOTAL_FILES: u64 = 10;
const MAX_KEEP: usize = 10_000;

impl AuditConfig {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            level: AuditLevel::All,
            key_shapes: false,
            required: false,
            max_size: DEFAULT_MAX_SIZE,
            keep: MAX_KEEP,
            max_age: None,
            max_total: Some(DEFAULT_TOTAL_FILES * DEFAULT_MAX_SIZE),
            compress: true,
            key_file: None,
        }
    }

    /// The settings in one line, for `respguard check`.
    pub fn describe(&self) -> String {
        let level = AUDIT_LEVELS.name(self.level);
        let keys = if self.key_shapes { "key shapes" } else { "full keys" };
        let required = if self.required { ", required" } else { "" };
        let key = if self.key_file.is_some() { ", sealed with a key" } else { "" };
        if units::is_stdio(&self.path) {
            return format!("stdout, level {level}, {keys}{required}{key}");
        }
        let (path, size) = (self.path.display(), units::show_size(self.max_size));
        let limits = [
            (self.keep < MAX_KEEP).then(|| self.keep.to_string()),
            self.max_age.map(|age| humantime::format_duration(age).to_string()),
            self.max_total.map(units::show_size),
        ];
        let limits: Vec<_> = limits.into_iter().flatten().collect();
        let keep = if limits.is_empty() { "all".into() } else { limits.join(" or ") };
        let gzipped = if self.compress { " and gzipped" } else { "" };
        format!(
            "{path}, level {level}, {keys}{required}{key}, rotated at {size}{gzipped}, {keep} kept"
        )
    }
}

/// `flag` is the path from `--audit`, which overrides the one in the file.
pub fn read(table: &mut TomlTable, flag: Option<PathBuf>, folder: &Path) -> Parsed<AuditConfig> {
    let in_file = table.get("path", |text| match text {
        "-" => Ok(text.into()),
        _ => units::file(text, folder),
    })?;
    let path = flag.or(in_file).ok_or_else(|| table.missing("path"))?;
    let mut audit = AuditConfig::new(path);
    table.set("level", &mut audit.level, |text| AUDIT_LEVELS.parse(text))?;
    table.set("keys", &mut audit.key_shapes, |text| AUDIT_KEYS.parse(text))?;
    table.set("required", &mut audit.required, units::boolean)?;
    table.set("max_size", &mut audit.max_size, |text| units::size(text, 1024..=TERABYTE))?;
    let keep = table.get("keep", |text| units::number(text, 1..=MAX_KEEP))?;
    audit.keep = keep.unwrap_or(MAX_KEEP);
    audit.max_age = table.get("max_age", |text| units::time(text, 3650 * DAY))?;
    audit.max_total = table.get("max_total", |text| units::size(text, 1024..=1024 * TERABYTE))?;
    if keep.is_none() && audit.max_age.is_none() {
        audit.max_total.get_or_insert(DEFAULT_TOTAL_FILES * audit.max_size);
    }
    table.set("compress", &mut audit.compress, units::boolean)?;
    audit.key_file = table.get("key_file", |text| units::file(text, folder))?;
    Ok(audit)
}
