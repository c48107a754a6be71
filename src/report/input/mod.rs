//! Reads audit logs and MONITOR captures line by line, also as they come back from a log stack.

mod lines;
mod monitor_line;
mod order;
mod parts;
mod record;
mod sequence;

pub use monitor_line::MonitorLine;
pub use order::sort_oldest_first;
pub use parts::RecordJoiner;
pub use record::{AuditRecord, Event, RecordedBytes, RecordedText, client_of};
pub use sequence::{Sequence, SequenceStep};

use std::{
    fmt,
    io::{self, Read},
};

use bstr::ByteSlice;
use serde_json::{Map, Value};

use self::lines::Lines;

/// How every record that the proxy writes begins.
const RECORD_START: &[u8] = b"{\"v\":";

#[derive(Debug, Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: u64,
}

/// A line that could not be read.
#[derive(Debug)]
pub struct DamagedLine<'a> {
    pub place: Place<'a>,
    pub cause: String,
}

/// Takes the lines of one file after another.
pub trait LogReader {
    /// `text` is the record's JSON, without whatever a log stack put around it.
    fn record(&mut self, record: &AuditRecord, text: &[u8], place: Place);

    fn monitor_line(&mut self, line: &MonitorLine, place: Place) -> Result<(), String>;

    fn damaged_line(&mut self, place: Place);

    /// Reads all of `input`, and tells `damaged` of each line that it cannot read. Returns how many
    /// records it took. Fails if there are lines and none of them is a record.
    fn read(
        &mut self,
        file: &str,
        input: impl Read,
        mut damaged: impl FnMut(DamagedLine),
    ) -> io::Result<u64>
    where
        Self: Sized,
    {
        let mut lines = Lines::new(input)?;
        let (mut records, mut has_other_lines, mut first_damage) = (0_u64, false, None);
        for line in 1.. {
            let place = Place { file, line };
            let (result, is_last) = match lines.next() {
                Ok(None) => break,
                // redis-cli prints these before and after a capture.
                Ok(Some(b"" | b"OK" | b"+OK" | b"^C")) => continue,
                Ok(Some(text)) => (take_line(self, text, place), false),
                Err(error) if records == 0 => return Err(error),
                Err(error) => (Err(format!("cannot read from here on: {error}")), true),
            };
            match result {
                Ok(LineKind::Record) => records += 1,
                Ok(LineKind::OtherLine) => has_other_lines = true,
                Err(cause) => {
                    self.damaged_line(place);
                    first_damage.get_or_insert_with(|| format!("line {line}: {cause}"));
                    if let Some(record) =
                        record_after_torn_one(lines.current()).filter(|_| !is_last)
                    {
                        records += u64::from(take_line(self, record, place).is_ok());
                    }
                    damaged(DamagedLine { place, cause });
                }
            }
            if is_last {
                break;
            }
        }
        let unknown = has_other_lines.then(|| {
            "it holds no audit record and no line of MONITOR; the proxy writes records only to the \
             path of --audit or [audit], and not to stderr"
                .into()
        });
        match first_damage.or(unknown).filter(|_| records == 0) {
            Some(cause) => Err(io::Error::new(io::ErrorKind::InvalidData, cause)),
            None => Ok(records),
        }
    }
}

enum LineKind {
    Record,
    /// A line that was never a record, such as one of respguard's own log on stderr.
    OtherLine,
}

fn take_line(reader: &mut impl LogReader, text: &[u8], place: Place) -> Result<LineKind, String> {
    let mut take_record = |json: &[u8]| {
        reader.record(&AuditRecord::parse(json)?, json, place);
        Ok(LineKind::Record)
    };
    if matches!(text, b"[" | b"{" | [b'[', b'{', ..]) {
        return Err(
            "this is a JSON array or indented JSON; `jq -c` writes one record a line".into()
        );
    } else if text.starts_with(b"{") {
        return take_record(text).or_else(|cause| {
            match serde_json::from_slice::<Map<_, _>>(text) {
                Ok(object) if !object.contains_key("seq") && !object.contains_key("v") => {
                    wrapped_record(&object).map_or(Ok(LineKind::OtherLine), take_record)
                }
                _ => Err(cause),
            }
        });
    }
    match (MonitorLine::parse(text), text.find(RECORD_START)) {
        // Syslog and `kubectl logs --prefix` put a header before each line.
        (None, Some(start)) => take_record(&text[start..]),
        (Some(line), _) => reader.monitor_line(&line, place).map(|()| LineKind::Record),
        _ if text.contains_str("\"event\":") || text.contains_str("] \"") => {
            Err("neither a whole audit record nor a whole line of MONITOR".into())
        }
        _ => Ok(LineKind::OtherLine),
    }
}

/// The record in a field of a log stack's own JSON, as Docker, journald and Loki keep it.
fn wrapped_record(object: &Map<String, Value>) -> Option<&[u8]> {
    let fields =
        ["log", "message", "MESSAGE", "line"].iter().filter_map(|name| object.get(*name)?.as_str());
    fields.map(|text| text.as_bytes().trim_ascii()).find(|text| text.starts_with(RECORD_START))
}

/// On stdout, a line that a crash cut short is followed directly by the next run's first record.
fn record_after_torn_one(text: &[u8]) -> Option<&[u8]> {
    let start = text.rfind(RECORD_START).filter(|&start| Some(start) != text.find(RECORD_START))?;
    Some(&text[start..])
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}
