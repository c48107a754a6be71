//! The rotated files: `audit.jsonl.1` is the newest, and a compressed one ends in `.gz`.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    path::{Path, PathBuf},
    time::SystemTime,
};

use flate2::read::GzDecoder;

use crate::config::{AuditConfig, is_stdio};

#[derive(Debug)]
pub struct RotatedFile {
    pub path: PathBuf,
    pub is_compressed: bool,
    pub metadata: Metadata,
}

impl RotatedFile {
    /// After a crash during compression both forms may exist. The plain one is returned then.
    pub fn numbered(log: &Path, number: usize) -> Option<Self> {
        [false, true].into_iter().find_map(|is_compressed| {
            let path = name(log, number, is_compressed);
            Some(Self { metadata: fs::metadata(&path).ok()?, path, is_compressed })
        })
    }

    /// Newest first. The list ends at the first unused number, so `audit.jsonl.20270102` is not in it.
    pub fn all(log: &Path) -> impl Iterator<Item = Self> {
        (1..).map_while(|number| Self::numbered(log, number))
    }

    /// Removes what a crash during compression left beside the plain file.
    fn remove_duplicate(&self) {
        if !self.is_compressed {
            _ = fs::remove_file(self.path.with_added_extension("gz"));
        }
    }
}

/// Makes the current file number 1, and gives each older one the next number.
pub fn rotate(log: &Path) -> io::Result<()> {
    for (index, file) in RotatedFile::all(log).collect::<Vec<_>>().iter().enumerate().rev() {
        file.remove_duplicate();
        fs::rename(&file.path, name(log, index + 2, file.is_compressed))?;
    }
    fs::rename(log, name(log, 1, false))
}

/// Deletes the oldest rotated files until the rest are within every limit.
pub fn prune(config: &AuditConfig) -> io::Result<()> {
    let mut total = 0;
    let is_kept = |(index, file): &(usize, RotatedFile)| {
        total += file.metadata.len();
        let age = file.metadata.modified().ok().and_then(|written| written.elapsed().ok());
        *index < config.keep
            // The newest file stays whatever its size, so that it can be compressed.
            && config.max_total.is_none_or(|bytes| total <= bytes || *index == 0)
            && config.max_age.zip(age).is_none_or(|(limit, age)| age <= limit)
    };
    let surplus: Vec<_> = RotatedFile::all(&config.path).enumerate().skip_while(is_kept).collect();
    surplus.iter().rev().try_for_each(|(_, file)| {
        file.remove_duplicate();
        fs::remove_file(&file.path)
    })
}

/// The time of the oldest record that is kept. `None` for a stream, and while there is no log.
pub fn oldest_record(config: &AuditConfig) -> Option<SystemTime> {
    if is_stdio(&config.path) {
        return None;
    }
    let oldest = RotatedFile::all(&config.path).last();
    oldest
        .and_then(|file| first_time(&file.path, file.is_compressed))
        .or_else(|| first_time(&config.path, false))
}

/// The time of a regular file's first record.
pub fn first_time(path: &Path, is_compressed: bool) -> Option<SystemTime> {
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let text: Box<dyn Read> =
        if is_compressed { Box::new(GzDecoder::new(file)) } else { Box::new(file) };
    let mut start = Vec::new();
    text.take(512).read_to_end(&mut start).ok()?;
    let start = String::from_utf8_lossy(&start);
    humantime::parse_rfc3339(start.split_once("\"time\":\"")?.1.split_once('"')?.0).ok()
}

fn name(log: &Path, number: usize, is_compressed: bool) -> PathBuf {
    log.with_added_extension(format!("{number}{}", if is_compressed { ".gz" } else { "" }))
}
