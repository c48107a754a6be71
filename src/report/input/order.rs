//! Puts the files of a log in the order in which they were written, whatever their names.

use std::{fs::File, io::Seek, time::SystemTime};

use super::{AuditRecord, LogReader, MonitorLine, Place, lines::Lines, take_line};

/// How many lines of other output may come before a file's first record.
const SEARCHED_LINES: usize = 100;

/// Orders files by the time of their first record, and the files of one log by its number. Pipes
/// and captures keep their order, and come last.
pub fn sort_oldest_first<T>(files: Vec<(T, File)>) -> Vec<(T, File)> {
    let mut files: Vec<_> = files.into_iter().map(|file| (first_record(&file.1), file)).collect();
    files.sort_by_key(|(first, _)| (first.is_none(), first.as_ref().map(|first| first.time)));
    let logs: Vec<_> =
        files.iter().map(|(first, _)| Some(first.as_ref()?.log_id.clone())).collect();
    // A clock can step back, so within one log only the numbers are reliable.
    files.sort_by_cached_key(|(first, _)| {
        let log = first.as_ref().map(|first| &first.log_id);
        (logs.iter().position(|id| id.as_ref() == log), first.as_ref().map(|first| first.number))
    });
    files.into_iter().map(|(_, file)| file).collect()
}

struct FirstRecord {
    time: SystemTime,
    log_id: String,
    number: Option<u64>,
}

/// Keeps the record of the line that it is given.
impl LogReader for Option<FirstRecord> {
    fn record(&mut self, record: &AuditRecord, _: &[u8], _: Place) {
        let (time, log_id) = (record.time(), record.log_id().into());
        *self = Some(FirstRecord { time, log_id, number: record.seq });
    }

    fn monitor_line(&mut self, _: &MonitorLine, _: Place) -> Result<(), String> {
        Ok(())
    }

    fn damaged_line(&mut self, _: Place) {}
}

fn first_record(mut file: &File) -> Option<FirstRecord> {
    let start =
        file.metadata().ok().filter(|file| file.is_file()).and(file.stream_position().ok())?;
    let first = Lines::new(file).ok().and_then(|mut lines| {
        (0..SEARCHED_LINES).find_map(|_| {
            let mut first = None;
            take_line(&mut first, lines.next().ok()??, Place { file: "", line: 0 }).ok()?;
            first
        })
    });
    file.seek(std::io::SeekFrom::Start(start)).ok().and(first)
}
