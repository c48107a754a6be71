//! The writer's thread: what it writes, and what it does while the disk fails.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use foldhash::HashMap;

use super::{
    file::LogFile,
    line::{Line, count_lines},
    queue::Queue,
};
use crate::{
    config::{AuditConfig, units::AUDIT_LEVELS},
    observe::{Finding, FindingKey, printable::printable_json},
};

/// How soon a failing disk is tried again when no record comes.
const RETRY: Duration = Duration::from_millis(200);
/// A required log keeps this much for a failing disk: the commands that were under way.
const MAX_HELD: usize = 32 << 20;

pub struct Writer {
    file: LogFile,
    queue: Arc<Queue>,
    required: bool,
    outage: Option<Outage>,
    /// The latest snapshot, until all of it is recorded.
    findings: Vec<Finding>,
    recorded_counts: HashMap<FindingKey, u64>,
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
            findings: Vec::new(),
            recorded_counts: HashMap::default(),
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
                tracing::error!(%error, "cannot reopen the audit log; writing on to the old file");
            }
            self.try_to_recover();
            for batch in work.batches {
                self.write(&batch);
                self.queue.finish(batch);
            }
            if let Some(findings) = work.findings {
                self.findings = findings;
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

    /// Each record stands alone and says how much it adds to the count, so any set of files sums up.
    fn record_findings(&mut self) {
        let mut record = Vec::new();
        while let (None, Some(finding)) = (&self.outage, self.findings.last()) {
            let recorded = self.recorded_counts.entry(finding.key()).or_default();
            if finding.count > *recorded {
                record.clear();
                Line::begin(&mut record, SystemTime::now(), "finding")
                    .number("added", finding.count - *recorded)
                    .name("finding")
                    .raw(printable_json(finding).as_bytes())
                    .end();
                if let Err(error) = self.file.append(&mut &record[..]) {
                    return self.begin_outage(&error);
                }
                *recorded = finding.count;
            }
            self.findings.pop();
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
        // The path may lead to a better disk by now. If it cannot be opened, the old file may do.
        _ = self.file.reopen();
        if outage.settle(&mut self.file).is_ok() {
            tracing::warn!(lost = outage.lost, "the audit log can be written again");
            self.outage = None;
            self.queue.failing.store(false, Relaxed);
        }
    }

    fn stop(mut self) {
        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "stop").end();
        self.write(&record);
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
    fn settle(&mut self, file: &mut LogFile) -> io::Result<()> {
        let mut unwritten = &self.held[..];
        let result = file.append(&mut unwritten);
        self.held.drain(..self.held.len() - unwritten.len());
        result?;

        let mut record = Vec::new();
        Line::begin(&mut record, SystemTime::now(), "gap")
            .number("lost", self.lost)
            .time("since", self.since)
            .text("reason", &self.cause)
            .end();
        file.next_number += self.lost;
        file.append(&mut &record[..]).inspect_err(|_| file.next_number -= self.lost)
    }
}
