//! The log on disk: numbers records, appends them, and rotates the file.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use super::{
    FORMAT_VERSION,
    line::{Line, count_lines},
};
use crate::config::{AuditConfig, is_stdio};

#[derive(Debug)]
pub struct LogFile {
    pub next_number: u64,
    config: AuditConfig,
    file: File,
    /// The file ends in the middle of a line.
    is_torn: bool,
    rotation_fails: bool,
    numbered: Vec<u8>,
}

impl LogFile {
    pub fn open(config: &AuditConfig) -> io::Result<Self> {
        let path = &config.path;
        let (file, is_torn) = open(path)?;
        let last_number = last_number(path).or_else(|| last_number(&rotated(path, 1)));
        Ok(Self {
            next_number: last_number.unwrap_or(0).saturating_add(1),
            config: config.clone(),
            file,
            is_torn,
            rotation_fails: false,
            numbered: Vec::new(),
        })
    }

    pub fn reopen(&mut self) -> io::Result<()> {
        // Opening a pipe waits for a reader, and with that for ever if the reader has gone.
        let is_pipe = |metadata: fs::Metadata| metadata.file_type().is_fifo();
        if !is_stdio(&self.config.path) && !fs::metadata(&self.config.path).is_ok_and(is_pipe) {
            (self.file, self.is_torn) = open(&self.config.path)?;
        }
        Ok(())
    }

    /// Writes `records`. After an error they are the ones that are still unwritten.
    pub fn append(&mut self, records: &mut &[u8]) -> io::Result<()> {
        while !records.is_empty() {
            let room = self.make_room(memchr::memchr(b'\n', records).unwrap_or(0))?;
            if self.is_torn {
                self.file.write_all(b"\n")?;
                self.is_torn = false;
            }
            let (length, count) = self.number(records, room);
            if let Err((written, error)) = write_counted(&self.file, &self.numbered) {
                let whole = self.cut_torn_line(written);
                let end = memchr::memchr_iter(b'\n', records).take(whole as usize).last();
                *records = &records[end.map_or(0, |end| end + 1)..];
                self.next_number += whole;
                return Err(error);
            }
            *records = &records[length..];
            self.next_number += count;
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        if self.file.metadata()?.is_file() { self.file.sync_data() } else { Ok(()) }
    }

    /// Numbers at least one record, and as many as fit. Returns their former length and their count.
    fn number(&mut self, records: &[u8], room: usize) -> (usize, u64) {
        let version = format!("{{\"v\":{FORMAT_VERSION}");
        let (mut start, mut count) = (0, 0);
        self.numbered.clear();
        self.numbered.shrink_to(MAX_WRITE);
        for end in memchr::memchr_iter(b'\n', records) {
            if count > 0 && self.numbered.len() + NUMBER_BYTES + (end - start) > room {
                break;
            }
            Line(&mut self.numbered)
                .raw(version.as_bytes())
                .number("seq", self.next_number + count)
                .raw(&records[start..=end]);
            (start, count) = (end + 1, count + 1);
        }
        (start, count)
    }

    /// Rotates the file if a record of this length would overfill it. Returns how much to write next.
    fn make_room(&mut self, record: usize) -> io::Result<usize> {
        let metadata = self.file.metadata()?;
        if !metadata.is_file() || is_stdio(&self.config.path) {
            return Ok(MAX_WRITE);
        }
        let room = self.config.max_size.saturating_sub(metadata.len());
        let fits = metadata.len() == 0 || room >= (NUMBER_BYTES + record) as u64;
        let was_deleted = metadata.nlink() == 0;
        if fits && !was_deleted {
            return Ok(room.min(MAX_WRITE as u64) as usize);
        }
        match fs::symlink_metadata(&self.config.path) {
            // The link may be /dev/stdout, which is not ours to rename.
            Ok(link) if link.is_symlink() && !was_deleted => return Ok(MAX_WRITE),
            Ok(at_path) if at_path.ino() == metadata.ino() && !self.rotate() => {
                return Ok(MAX_WRITE);
            }
            _ if was_deleted => self.reopen()?,
            // Clients may hold every file descriptor. The old file serves until the next try.
            _ => _ = self.reopen(),
        }
        Ok(self.config.max_size.min(MAX_WRITE as u64) as usize)
    }

    /// Returns whether it worked. If not, a file that outgrows its limit beats lost records.
    fn rotate(&mut self) -> bool {
        let AuditConfig { path, keep, .. } = &self.config;
        let oldest = (1..*keep).find(|&age| !rotated(path, age).exists()).unwrap_or(*keep);
        let result = match oldest {
            0 => fs::remove_file(path),
            _ => (1..oldest)
                .rev()
                .try_for_each(|age| fs::rename(rotated(path, age), rotated(path, age + 1)))
                .and_then(|()| fs::rename(path, rotated(path, 1))),
        };
        if let (Err(error), false) = (&result, self.rotation_fails) {
            tracing::error!(%error, "cannot rotate the audit log, so it grows past its max_size");
        }
        self.rotation_fails = result.is_err();
        result.is_ok()
    }

    /// Tidies up after a write that stopped at `written`. Returns how many records are whole.
    fn cut_torn_line(&mut self, written: usize) -> u64 {
        let written = &self.numbered[..written];
        let torn = written.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
        let cut = || self.file.set_len(self.file.metadata()?.len().saturating_sub(torn));
        self.is_torn = torn > 0 && (is_stdio(&self.config.path) || cut().is_err());
        count_lines(written)
    }
}

/// The time of the oldest record that is kept. `None` for stdout, and while there is no log.
pub fn oldest_record(config: &AuditConfig) -> Option<std::time::SystemTime> {
    let older = (1..).map(|age| rotated(&config.path, age)).take_while(|path| path.exists());
    let path = older.last().unwrap_or(config.path.clone());
    let mut start = [0; 128];
    File::open(Some(path).filter(|path| path.is_file())?).ok()?.read_at(&mut start, 0).ok()?;
    let time = String::from_utf8_lossy(&start);
    humantime::parse_rfc3339(time.split_once("\"time\":\"")?.1.get(..24)?).ok()
}

const MAX_WRITE: usize = 1 << 20;
/// The most that the version, the number and the line break add to a record.
const NUMBER_BYTES: usize = 40;

fn rotated(path: &Path, age: usize) -> PathBuf {
    path.with_added_extension(age.to_string())
}

/// Also tells whether the file ends in the middle of a line.
fn open(path: &Path) -> io::Result<(File, bool)> {
    if is_stdio(path) {
        return Ok((io::stdout().as_fd().try_clone_to_owned()?.into(), false));
    }
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    Ok((file, tail(path, 1).is_some_and(|end| !matches!(end[..], [] | [b'\n']))))
}

/// The number of the file's last record, torn or not.
fn last_number(path: &Path) -> Option<u64> {
    // Inside a string its quotes would be escaped, so no key can pose as this.
    const FIELD: &[u8] = b",\"seq\":";
    [64 << 10, 4 << 20, 256 << 20].into_iter().find_map(|length| {
        let tail = tail(path, length)?;
        memchr::memmem::rfind_iter(&tail, FIELD).find_map(|at| {
            let rest = &tail[at + FIELD.len()..];
            let digits =
                &rest[..memchr::memchr2(b',', b'\n', rest).filter(|&i| rest[i] == b',')?];
            u64::try_from(crate::resp::parse_integer(digits)?).ok()
        })
    })
}

/// The end of a regular file that can be read.
fn tail(path: &Path, length: u64) -> Option<Vec<u8>> {
    let size = fs::metadata(path).ok().filter(|file| file.is_file() && !is_stdio(path))?.len();
    let mut tail = vec![0; size.min(length) as usize];
    File::open(path).ok()?.read_exact_at(&mut tail, size.saturating_sub(length)).ok()?;
    Some(tail)
}

/// Like `write_all`, but a failure says how far it got.
fn write_counted(mut file: &File, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(0) => return Err((written, io::ErrorKind::WriteZero.into())),
            Ok(length) => written += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // A parent such as Node can leave stdout non-blocking. A full pipe is only slow.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            Err(error) => return Err((written, error)),
        }
    }
    Ok(())
}
