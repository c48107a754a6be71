//! Reads audit logs and MONITOR captures into one report.

use std::{
    fmt,
    io::{self, Read},
};

use foldhash::HashMap;

use super::{
    Filter, Report,
    filter::spec_of,
    lines::Lines,
    listing::Listing,
    monitor::{Capture, MonitorLine},
    record::{Event, Record},
    traffic::TrafficTally,
};
use crate::{
    guard::Policy,
    observe::{Finding, FindingKey},
};

/// Several times what one run of the proxy can have. Past it, findings are counted together.
const MAX_FINDINGS: usize = 30_000;

/// Its memory does not grow with what it reads.
pub struct Digest {
    capture: Capture,
    sums: Sums,
}

/// A line that could not be read.
#[derive(Debug)]
pub struct Damage<'a> {
    pub place: Place<'a>,
    pub cause: String,
}

#[derive(Debug, Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: u64,
}

struct Sums {
    filter: Filter,
    findings: HashMap<FindingKey, Finding>,
    traffic: TrafficTally,
    listing: Option<Listing>,
}

impl Digest {
    /// `policy` judges MONITOR captures. At most `limit` of the commands that pass `filter` are listed.
    pub fn new(policy: Policy, filter: Filter, limit: usize) -> Self {
        let listing = (!filter.is_empty()).then(|| Listing::new(limit));
        let sums =
            Sums { filter, findings: HashMap::default(), traffic: TrafficTally::new(), listing };
        Self { capture: Capture::new(policy), sums }
    }

    /// Reads all of `input`, and tells `damaged` of each line that it skips. Returns how many
    /// records it took; fails if it skipped every line.
    pub fn read(
        &mut self,
        file: &str,
        input: impl Read,
        mut damaged: impl FnMut(Damage),
    ) -> io::Result<u64> {
        let mut lines = Lines::new(input)?;
        let (mut good, mut bad) = (0_u64, 0_u64);
        for line in 1.. {
            let place = Place { file, line };
            let (result, is_last) = match lines.next() {
                Ok(None) => break,
                // What redis-cli prints before and after a capture.
                Ok(Some(b"" | b"OK" | b"+OK" | b"^C")) => continue,
                Ok(Some(text)) => (self.take_line(text, place), false),
                Err(error) if good == 0 => return Err(error),
                Err(error) => (Err(format!("cannot read from here on: {error}")), true),
            };
            good += u64::from(result.is_ok());
            if let Err(cause) = result {
                bad += 1;
                damaged(Damage { place, cause });
            }
            if is_last {
                break;
            }
        }
        self.sums.traffic.totals.damaged_lines += bad;
        if good == 0 && bad > 0 {
            let message = "it is neither an audit log nor a MONITOR capture";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(good)
    }

    pub fn finish(mut self) -> Report {
        self.capture.findings().into_iter().for_each(|finding| self.sums.add_finding(finding));
        let Sums { filter, findings, traffic, listing } = self.sums;
        // A search hides the EXPIRE or the pop that the rankings and their advice depend on.
        let traffic = match filter.is_search() {
            true => traffic.totals,
            false => traffic.finish(&self.capture.policy.ttls),
        };
        Report {
            traffic: Some(traffic),
            matches: listing.map(Listing::finish),
            ..Report::from_findings(findings.into_values().collect())
        }
    }

    fn take_line(&mut self, text: &[u8], place: Place) -> Result<(), String> {
        if !text.starts_with(b"{")
            && let Some(line) = MonitorLine::parse(text)
        {
            return Ok(self.capture.take(&line, |record| self.sums.add_command(record, place))?);
        }
        let cause = match Record::parse(text) {
            Ok(record) => {
                self.sums.add(record, place);
                return Ok(());
            }
            Err(cause) if text.starts_with(b"{") => cause,
            Err(_) => "neither an audit record nor a line of MONITOR".into(),
        };
        // On stdout the proxy cannot mend a torn line, so the next run's first record follows it.
        let last = memchr::memmem::rfind(text, b"{\"v\":").filter(|&start| start > 0);
        if let Some(Ok(record)) = last.map(|start| Record::parse(&text[start..])) {
            self.sums.add(record, place);
        }
        Err(cause)
    }
}

impl Sums {
    fn add(&mut self, record: Record, place: Place) {
        let (filter, totals) = (&self.filter, &mut self.traffic.totals);
        let passes = || u64::from(!filter.is_search() && filter.passes(&record, spec_of("")));
        match record.event {
            Event::Command | Event::Waiting => _ = self.add_command(&record, place),
            Event::Unknown => totals.unknown_records += 1,
            Event::Connect => totals.connections += passes(),
            Event::Login if record.failed() => totals.failed_logins += passes(),
            // The lost records are older than their gap record, so `--until` cannot rule them out.
            Event::Gap if filter.since.is_none_or(|since| record.time >= since) => {
                totals.lost_records = totals.lost_records.saturating_add(record.lost);
            }
            _ => {
                if let Some(finding) = record.finding.filter(|found| filter.passes_finding(found)) {
                    self.add_finding(Finding { count: record.added, ..*finding });
                }
            }
        }
    }

    /// Returns whether the command passes the filter.
    fn add_command(&mut self, record: &Record, place: Place) -> bool {
        let spec = spec_of(record.command());
        if !self.filter.passes(record, spec) {
            return false;
        }
        if let Some(listing) = &mut self.listing {
            listing.add(record, spec, &self.filter, place);
        }
        if record.event == Event::Command {
            self.traffic.count(record, spec);
        }
        true
    }

    fn add_finding(&mut self, mut finding: Finding) {
        if self.findings.len() >= MAX_FINDINGS && !self.findings.contains_key(&finding.key()) {
            finding = finding.for_all_others();
        }
        let is_full = self.findings.len() >= 2 * MAX_FINDINGS;
        match self.findings.get_mut(&finding.key()) {
            Some(known) => {
                known.count = known.count.saturating_add(finding.count);
                known.first = known.first.min(finding.first);
                known.last = known.last.max(finding.last);
            }
            // No proxy has this many rules.
            None if is_full => self.traffic.totals.damaged_lines += 1,
            None => _ = self.findings.insert(finding.key(), finding),
        }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}
