//! The writer's thread: what it writes, and what it does while the disk fails.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use super::{
    file::LogFile,
    line::{Line, count_lines},
    queue::Queue,
    split::{MAX_RECORD, json_within},
};
use crate::config::{AuditConfig, units::AUDIT_LEVELS};

/// How soon a failing disk is tried again when no record comes.
const RETRY: Duration = Duration::from_millis(200);
/// While the disk fails, a required log keeps this much in memory for the commands in flight.
const MAX_HELD: usize = 32 << 20;
/// A log stack keeps only recent records, so those that name the servers are repeated this often.
const ENDPOINT_INTERVAL: Duration = Duration::from_hours(1);

pub struct Writer {
    file: LogFile,
    queue: Arc<Queue>,
    required: bool,
    outage: Option<Outage>,
    /// The fields of each `endpoint` record.
    endpoints: Vec<Vec<u8>>,
    /// When, and in which generation of the file, they were last written.
    endpoints_written: (Instant, u64),
}

struct Outage {
    since: SystemTime,
    cause: String,
    /// Records that wait for the disk. They are older than the lost ones.
    held: Vec<u8>,
    lost: u64,
}

impl Writer {
    /// Writes the first record at once, so that a disk that fails is known before any client comes.
    pub fn start(file: LogFile, config: &AuditConfig, queue: Arc<Queue>) -> Self {
        let mut writer = Self {
            file,
            queue,
            required: config.required,
            outage: None,
            endpoints: Vec::new(),
            endpoints_written: (Instant::now(), 0),
        };
        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "start")
            .word("respguard", env!("CARGO_PKG_VERSION"))
            .number("pid", std::process::id())
            .word("level", AUDIT_LEVELS.name(config.level))
            .end();
        writer.write(&record);
        writer
    }

    pub fn run(mut self) {
        loop {
            let work = self.queue.take(RETRY);
            if work.reopen
                && let Err(error) = self.file.reopen()
            {
                tracing::error!(%error, "cannot reopen the audit log; writing to the old file");
            }
            self.try_to_recover();
            self.write(&endpoint_records(&work.endpoints));
            self.endpoints.extend(work.endpoints);
            for buffer in work.buffers {
                self.write(&buffer);
                self.queue.recycle(buffer);
                self.repeat_endpoints();
            }
            self.record_findings();
            if work.is_last {
                return self.stop();
            }
        }
    }

    fn write(&mut self, mut records: &[u8]) {
        if self.outage.is_none()
            && let Err(error) = self.file.append(&mut records)
        {
            self.begin_outage(&error);
        }
        let Some(outage) = &mut self.outage else { return };
        if self.required && outage.lost == 0 && outage.held.len() + records.len() <= MAX_HELD {
            outage.held.extend_from_slice(records);
        } else {
            let lost = count_lines(records);
            outage.lost += lost;
            self.queue.lost.fetch_add(lost, Relaxed);
        }
    }

    /// Repeats the `endpoint` records in each new file, so that any file names its servers.
    fn repeat_endpoints(&mut self) {
        let (time, generation) = self.endpoints_written;
        let is_due = generation != self.file.generation || time.elapsed() > ENDPOINT_INTERVAL;
        if is_due
            && self.outage.is_none()
            && self.file.append(&mut &endpoint_records(&self.endpoints)[..]).is_ok()
        {
            self.endpoints_written = (Instant::now(), self.file.generation);
        }
    }

    /// Each record says how much it adds to the count, so any set of files can be summed. While
    /// the disk fails, findings wait in the queue, and no count is lost.
    fn record_findings(&mut self) {
        if self.outage.is_some() {
            return;
        }
        let (mut findings, mut records) = (self.queue.take_findings(), Vec::new());
        for (finding, added) in &findings {
            Line::begin(&mut records, SystemTime::now(), "finding")
                .optional("endpoint", finding.sender.endpoint.as_deref())
                .number("added", *added)
                .name("finding")
                .raw(json_within(finding, MAX_RECORD - 700).as_bytes())
                .end();
        }
        let mut unwritten = &records[..];
        if let Err(error) = self.file.append(&mut unwritten) {
            self.queue
                .add_findings(findings.split_off(findings.len() - count_lines(unwritten) as usize));
            self.begin_outage(&error);
        }
    }

    fn begin_outage(&mut self, error: &io::Error) {
        let effect = if self.required { "commands are refused" } else { "records are lost" };
        tracing::error!(%error, "cannot write the audit log; {effect} until it can be written");
        self.queue.failing.store(true, Relaxed);
        let (since, cause) = (SystemTime::now(), error.to_string());
        self.outage = Some(Outage { since, cause, held: Vec::new(), lost: 0 });
    }

    fn try_to_recover(&mut self) {
        let Some(outage) = &mut self.outage else { return };
        // The path may lead to another file by now. If that cannot be opened, the old one is tried.
        _ = self.file.reopen();
        if outage.end(&mut self.file).is_ok() {
            tracing::warn!(lost = outage.lost, "the audit log can be written again");
            self.outage = None;
            self.queue.failing.store(false, Relaxed);
        }
    }

    fn stop(mut self) {
        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "stop").end();
        self.write(&record);
        self.queue.mark_finished();
        if let Some(outage) = &self.outage {
            let held = count_lines(&outage.held);
            self.queue.lost.fetch_add(held, Relaxed);
            tracing::error!(lost = outage.lost + held, "the audit log ends with records unwritten");
        } else if let Err(error) = self.file.sync() {
            tracing::error!(%error, "cannot flush the audit log to disk");
        }
    }
}

impl Outage {
    /// Writes what was held, and then the gap record, whose number skips those of the lost records.
    fn end(&mut self, file: &mut LogFile) -> io::Result<()> {
        let mut unwritten = &self.held[..];
        let result = file.append(&mut unwritten);
        self.held.drain(..self.held.len() - unwritten.len());
        result?;

        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "gap")
            .number("lost", self.lost)
            .time("since", self.since)
            .short("reason", &self.cause)
            .end();
        file.append_after_gap(self.lost, &mut &record[..])
    }
}

fn endpoint_records(endpoints: &[Vec<u8>]) -> Vec<u8> {
    let mut records = Vec::new();
    for fields in endpoints {
        Line::begin(&mut records, SystemTime::now(), "endpoint").raw(fields).end();
    }
    records
}
