//! `respguard report --verify`: checks the seals and the numbers of audit logs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use serde::Serialize;

use super::{
    Period,
    input::{AuditRecord, Event, LogReader, MonitorLine, Place, Sequence, SequenceStep},
    style::{BAD, BOLD, CAUTION, GOOD, counted},
};
use crate::{
    audit::{MAX_BATCH_BYTES, Seal, SealKey},
    observe::printable,
};

const MAX_PROBLEMS: usize = 100;
const MAX_LOGS: usize = 2_000;

#[derive(Debug, Serialize)]
pub struct Verification {
    /// Whether there is a log and no problem.
    pub intact: bool,
    /// Whether the seals were checked with a key.
    pub keyed: bool,
    pub problems: Vec<String>,
    pub logs: Vec<LogSummary>,
}

#[derive(Debug, Default, Serialize)]
pub struct LogSummary {
    pub instance: String,
    pub verified_records: u64,
    pub period: Option<Period>,
    /// Compare it with a copy that is kept elsewhere to show that the log's end was not removed.
    pub last_hash: Option<String>,
    /// Facts that limit what was verified, but are no sign of tampering.
    pub notes: Vec<String>,
}

pub struct Verifier {
    keys: Vec<SealKey>,
    /// By id.
    logs: BTreeMap<String, Chain>,
    problems: Problems,
    /// A damaged line since the last record. A crash leaves one just before a `start`, or at the
    /// end.
    damaged: Option<String>,
}

#[derive(Default)]
struct Problems {
    listed: Vec<String>,
    unlisted: u64,
}

/// One log, as far as it has been read.
#[derive(Default)]
struct Chain {
    summary: LogSummary,
    sequence: Sequence,
    batch: Option<OpenBatch>,
    /// Where the latest record is.
    last_place: (String, u64),
    has_stopped: bool,
    /// The ids of the keys that were needed and not given. `None` is a seal without a key.
    wrong_keys: BTreeSet<Option<String>>,
    /// Records without a seal have been reported, and no seal has come since.
    is_unsealed: bool,
    /// The lines of batches that lack records or have them out of order. They are reported last,
    /// since only the end of the log shows which records are missing.
    disordered: Vec<String>,
}

/// The records since the last seal.
struct OpenBatch {
    lines: Vec<u8>,
    records: u64,
    first_number: u64,
    first_place: (String, u64),
    /// Its sequence numbers show that records were removed or reordered, which is reported
    /// separately.
    is_disordered: bool,
    /// It follows a `stop`, or holds one. No crash leaves such a batch.
    is_at_stop: bool,
}

impl Verifier {
    /// With any `keys`, a seal without a key is a problem, since anybody can make one.
    pub fn new(keys: Vec<SealKey>) -> Self {
        Self { keys, logs: BTreeMap::new(), problems: Problems::default(), damaged: None }
    }

    pub fn finish(mut self) -> Verification {
        let mut logs = Vec::new();
        for mut chain in self.logs.into_values() {
            chain.drop_unsealed(&mut self.problems);
            chain.sequence.describe_holes().for_each(|hole| self.problems.add(hole));
            for lines in &chain.disordered {
                self.problems.add(format!("So the records in {lines} cannot be verified."));
            }
            if chain.summary.last_hash.is_none() {
                continue;
            } else if !chain.has_stopped {
                let (file, line) = &chain.last_place;
                chain.note(format!(
                    "It ends at {file}:{line} without a stop record: the proxy is still running or \
                     crashed, or later records were not given."
                ));
            }
            logs.push(chain.summary);
        }
        let Problems { listed: mut problems, unlisted } = self.problems;
        problems
            .extend((unlisted > 0).then(|| format!("And {}.", counted(unlisted, "more problem"))));
        if logs.is_empty() && problems.is_empty() {
            problems.push("There is no record to verify.".into());
        }
        Verification { intact: problems.is_empty(), keyed: !self.keys.is_empty(), problems, logs }
    }
}

impl LogReader for Verifier {
    fn record(&mut self, record: &AuditRecord, text: &[u8], place: Place) {
        let (id, problems) = (record.log_id(), &mut self.problems);
        let damaged = self.damaged.take();
        if let Some(place) =
            damaged.as_ref().filter(|_| !matches!(record.event, Event::Start | Event::Gap))
        {
            problems.add(format!("{place} is damaged, and is not where a crash cut the log."));
        }
        if !self.logs.contains_key(id) {
            if self.logs.len() == MAX_LOGS {
                return problems
                    .add(format!("{place} belongs to one log too many. Verify fewer at once."));
            }
            self.logs.insert(id.into(), Chain::default());
        }
        let Some(chain) = self.logs.get_mut(id) else { return };
        if record.event == Event::Start {
            chain.restart(record, place, damaged.is_some(), problems);
        }
        chain.add(record, place, problems);
        match &record.seal {
            Some(seal) => chain.check_seal(seal, text, &self.keys, problems),
            None => chain.keep_unsealed(text, problems),
        }
        chain.has_stopped = record.event == Event::Stop;
    }

    fn monitor_line(&mut self, _: &MonitorLine, _: Place) -> Result<(), String> {
        Err("a MONITOR capture has no seals".into())
    }

    fn damaged_line(&mut self, place: Place) {
        self.damaged.get_or_insert_with(|| place.to_string());
    }
}

impl Chain {
    /// A new run continues from the last seal, so whatever is unsealed before it stays so.
    fn restart(
        &mut self,
        start: &AuditRecord,
        place: Place,
        follows_torn_line: bool,
        problems: &mut Problems,
    ) {
        self.drop_unsealed(problems);
        if self.summary.last_hash.is_some() && !self.has_stopped {
            self.note(format!(
                "The proxy crashed before {place}, so its last records may be lost."
            ));
        }
        // The record that the crash cut short keeps its number.
        let torn = start.seq.and_then(|number| number.checked_sub(1));
        if let Some(torn) =
            torn.filter(|&torn| follows_torn_line && self.sequence.last() == torn.checked_sub(1))
        {
            self.sequence.add_range(torn, torn, place);
        }
    }

    fn add(&mut self, record: &AuditRecord, place: Place, problems: &mut Problems) {
        let number = record.seq.unwrap_or(0);
        let step = self.sequence.add(record, number, place);
        match step {
            _ if record.instance.is_none() => self.sequence = Sequence::default(),
            SequenceStep::Late => {
                problems.add(format!("Record {number} at {place} is out of order."))
            }
            SequenceStep::Repeated => {
                problems.add(format!("Record {number} appears again at {place}."))
            }
            SequenceStep::First => record
                .instance
                .as_deref()
                .unwrap_or_default()
                .clone_into(&mut self.summary.instance),
            SequenceStep::Next | SequenceStep::AfterHole => {}
        }
        if record.event == Event::Gap && record.lost > 0 {
            self.note(format!(
                "The proxy could not write {} before {place}.",
                counted(record.lost, "record")
            ));
        }
        Period::extend(&mut self.summary.period, record.time());
        place.file.clone_into(&mut self.last_place.0);
        self.last_place.1 = place.line;
        let batch = self.batch.get_or_insert_with(|| OpenBatch {
            lines: Vec::new(),
            records: 0,
            first_number: number,
            first_place: (place.file.into(), place.line),
            is_disordered: false,
            is_at_stop: self.has_stopped,
        });
        batch.records += 1;
        batch.is_disordered |= !matches!(step, SequenceStep::First | SequenceStep::Next);
        batch.is_at_stop |= record.event == Event::Stop;
    }

    fn keep_unsealed(&mut self, text: &[u8], problems: &mut Problems) {
        let Some(batch) = &mut self.batch else { return };
        batch.lines.extend_from_slice(text);
        batch.lines.push(b'\n');
        // A stream can hold the start of a failed batch as well as the batch that seals it.
        if batch.lines.len() > 4 * MAX_BATCH_BYTES {
            self.report_unsealed(problems);
        }
    }

    fn check_seal(&mut self, seal: &Seal, text: &[u8], keys: &[SealKey], problems: &mut Problems) {
        let Some(batch) = self.batch.take() else { return };
        let lines = self.lines_of(&batch);
        let previous = self.summary.last_hash.replace(seal.hash.clone());
        let missing_at_start =
            seal.file.map_or(0, |first| batch.first_number.saturating_sub(first));
        let key = keys.iter().find(|key| Some(key.id()) == seal.key);
        self.is_unsealed = false;
        if key.is_none() && (seal.key.is_some() || !keys.is_empty()) {
            if self.wrong_keys.insert(seal.key.clone()) {
                problems.add(match &seal.key {
                    Some(id) => format!("From {lines} on, the seals need the key with id {id}: give it with --key-file."),
                    None => format!("From {lines} on, the seals have no key, so anybody could have made them."),
                });
            }
        } else if previous.is_none() && missing_at_start > 0 {
            problems.add(format!(
                "The file's first {} removed before {lines}.",
                match missing_at_start {
                    1 => "record was".into(),
                    count => format!("{} were", counted(count, "record")),
                }
            ));
        } else if !seal.matches(key, &batch.lines, text) {
            if !batch.is_disordered {
                problems.add(format!("A record in {lines} was edited: the seal does not match."));
            } else if self.disordered.len() < MAX_PROBLEMS {
                self.disordered.push(lines);
            }
        } else if previous.is_some() && previous != seal.prev && !batch.is_disordered {
            problems.add(format!("The chain breaks at {lines}: the batch before it was replaced."));
        } else {
            self.summary.verified_records += batch.records;
        }
        if previous.is_none() && seal.prev.is_some() {
            self.note(format!(
                "It begins at record {}: older records were deleted or not given.",
                batch.first_number
            ));
        }
    }

    /// Deals with records that no seal follows. A crash in the middle of a write leaves a few.
    fn drop_unsealed(&mut self, problems: &mut Problems) {
        let Some(batch) = &self.batch else { return };
        if self.summary.last_hash.is_none()
            || batch.is_at_stop
            || batch.lines.len() > MAX_BATCH_BYTES
        {
            return self.report_unsealed(problems);
        }
        let (records, lines) = (counted(batch.records, "record"), self.lines_of(batch));
        self.note(format!(
            "A write was cut short, as in a crash. It left {records} unverified, in {lines}."
        ));
        self.batch = None;
    }

    fn report_unsealed(&mut self, problems: &mut Problems) {
        let Some(OpenBatch { first_place: (file, line), .. }) = self.batch.take() else { return };
        if !std::mem::replace(&mut self.is_unsealed, true) {
            let cause =
                if self.summary.instance.is_empty() { " Release 0.1.0 wrote none." } else { "" };
            problems.add(format!("The records from {file}:{line} on have no seal.{cause}"));
        }
    }

    /// `audit.jsonl:120-290`
    fn lines_of(&self, batch: &OpenBatch) -> String {
        let ((first_file, first), (file, last)) = (&batch.first_place, &self.last_place);
        match (first_file == file, first == last) {
            (true, true) => format!("{file}:{first}"),
            (true, false) => format!("{file}:{first}-{last}"),
            (false, _) => format!("{first_file}:{first} to {file}:{last}"),
        }
    }

    fn note(&mut self, note: String) {
        if self.summary.notes.len() < MAX_PROBLEMS {
            self.summary.notes.push(note);
        }
    }
}

impl Problems {
    fn add(&mut self, problem: String) {
        match self.listed.len() {
            ..MAX_PROBLEMS => self.listed.push(problem),
            _ => self.unlisted += 1,
        }
    }
}

impl Verification {
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        for problem in &self.problems {
            writeln!(out, "{BAD}Problem:{BAD:#} {}", printable(problem))?;
        }
        for LogSummary { instance, verified_records, period, last_hash, notes } in &self.logs {
            let (instance, records) = (printable(instance), counted(*verified_records, "record"));
            write!(out, "{BOLD}{instance}{BOLD:#}: {records} verified")?;
            if let Some(period) = period {
                write!(out, ", {period}")?;
            }
            writeln!(
                out,
                "\n  last seal: {}",
                printable(last_hash.as_deref().unwrap_or_default())
            )?;
            for note in notes {
                writeln!(out, "  {CAUTION}note:{CAUTION:#} {}", printable(note))?;
            }
        }
        match (self.intact, self.keyed) {
            (false, _) => writeln!(out, "{BAD}Not verified.{BAD:#}"),
            (true, true) => writeln!(
                out,
                "{GOOD}Verified.{GOOD:#} Nobody without the key has edited, removed or reordered a record \
                 between the first and the last seal."
            ),
            (true, false) => writeln!(
                out,
                "{GOOD}Verified{GOOD:#} without a key: there is no damage or plain edit. Anybody who can \
                 write the files could have sealed them again."
            ),
        }
    }
}
