//! Reads audit logs and MONITOR captures into one report.

use foldhash::HashMap;

use super::{
    Filter, Report,
    completeness::Completeness,
    databases::DatabaseUse,
    draft::DraftJudge,
    filter::spec_of,
    input::{AuditRecord, Event, LogReader, MonitorLine, Place, RecordJoiner},
    listing::MatchCollector,
    monitor::Capture,
    traffic::TrafficTally,
};
use crate::{
    config::Mistake,
    guard::{Policy, ShapeFolder},
    observe::{Finding, FindingKey},
    session::AuditLevel,
};

/// More than a proxy keeps at one time. Past it, findings are counted together.
const MAX_FINDINGS: usize = 30_000;

/// Builds a [`Report`] from the lines that it reads, in bounded memory.
pub struct Digest {
    capture: Capture,
    parts: RecordJoiner,
    sums: Sums,
}

struct Sums {
    filter: Filter,
    findings: HashMap<FindingKey, Finding>,
    traffic: TrafficTally,
    completeness: Completeness,
    listing: Option<MatchCollector>,
    draft: Option<DraftJudge>,
    databases: DatabaseUse,
    /// The filter's rules and commands that are not built in, and that no record has named so far.
    unknown_names: Vec<(String, Mistake)>,
}

impl Digest {
    /// `policy` judges MONITOR captures. With a `limit`, the commands that pass `filter` are
    /// listed.
    pub fn new(policy: Policy, filter: Filter, limit: Option<usize>) -> Self {
        let sums = Sums {
            unknown_names: filter.unknown_names(),
            databases: DatabaseUse::new(),
            filter,
            findings: HashMap::default(),
            traffic: TrafficTally::new(),
            completeness: Completeness::default(),
            listing: limit.map(MatchCollector::new),
            draft: None,
        };
        Self { capture: Capture::new(policy), parts: RecordJoiner::default(), sums }
    }

    /// Also judges audit records under these policies, each given with its endpoint's name.
    pub fn judge_under(&mut self, policies: Vec<(Option<String>, Policy)>) {
        self.sums.draft = Some(DraftJudge::new(policies));
    }

    pub fn finish(mut self) -> Report {
        self.parts.finish(|record, place| self.sums.add(record, place));
        let sums = &mut self.sums;
        let db_notice = sums.databases.narrow(&mut sums.findings, &sums.filter);
        self.capture.findings().into_iter().for_each(|finding| self.sums.add_finding(finding));
        self.sums.fold_findings();
        let Sums { filter, findings, traffic, completeness, listing, draft, unknown_names, .. } =
            self.sums;
        // A search hides the EXPIRE or the pop that the rankings and their advice depend on.
        let mut traffic = traffic.finish(&self.capture.policy.ttls, !filter.is_search());
        traffic.missing_records = completeness.missing_records();
        let matches = listing.map(MatchCollector::finish);
        let found_nothing = matches.as_ref().is_some_and(|matches| matches.total == 0);
        let typos = unknown_names.iter().map(|(_, mistake)| format!("No record has the {mistake}"));
        let notices = completeness.notices(&filter, &traffic, found_nothing);
        Report {
            notices: typos.chain(notices).chain(db_notice).collect(),
            filter: filter.describe(),
            traffic: Some(traffic),
            matches,
            draft: draft.and_then(DraftJudge::finish),
            ..Report::from_findings(findings.into_values().collect())
        }
    }
}

impl LogReader for Digest {
    fn record(&mut self, record: AuditRecord, text: &[u8], place: Place) {
        self.sums.completeness.add_line(&record, place);
        self.parts.add(record, text, place, |record, place| self.sums.add(record, place));
    }

    fn monitor_line(&mut self, line: &MonitorLine, place: Place) -> Result<(), String> {
        self.sums.completeness.add_time(line.time);
        Ok(self.capture.take(line, |record| self.sums.add_command(record, place))?)
    }

    fn damaged_line(&mut self, _: Place) {
        self.sums.traffic.totals.damaged_lines += 1;
    }
}

impl Sums {
    fn add(&mut self, record: AuditRecord, place: Place) {
        let (filter, totals) = (&self.filter, &mut self.traffic.totals);
        let passes = || u64::from(!filter.is_search() && filter.passes(&record, spec_of("")));
        match record.event {
            Event::Command | Event::Waiting | Event::Continued if record.cmd.is_some() => {
                self.add_recorded_command(&record, place);
            }
            Event::Unknown => totals.unknown_records += 1,
            Event::Connect => totals.connections += passes(),
            Event::Login if record.failed() => totals.failed_logins += passes(),
            Event::Policy if filter.passes_policy(&record) => self.traffic.add_policy(&record),
            Event::Endpoint => self.traffic.add_endpoint(&record),
            // The lost records are older than their gap record, so `--until` cannot rule them out.
            Event::Gap if filter.since.is_none_or(|since| record.time() >= since) => {
                totals.lost_records = totals.lost_records.saturating_add(record.lost);
            }
            _ => {
                if let Some(finding) = record.finding.filter(|found| filter.passes_finding(found)) {
                    self.add_finding(Finding { count: record.added, ..*finding });
                }
            }
        }
    }

    fn add_recorded_command(&mut self, record: &AuditRecord, place: Place) {
        let spec = spec_of(record.command());
        let needs = match record.verdict.is_some() || record.exception.is_some() {
            true => AuditLevel::Findings,
            false if spec.writes() => AuditLevel::Writes,
            false => AuditLevel::All,
        };
        self.completeness.add_command(record, needs);
        self.databases.add(record, spec, &self.filter);
        if self.add_command(record, place)
            && let (Some(draft), Event::Command) = (&mut self.draft, record.event)
        {
            draft.judge(record, spec);
        }
    }

    /// Returns whether the command passes the filter.
    fn add_command(&mut self, record: &AuditRecord, place: Place) -> bool {
        let spec = spec_of(record.command());
        self.note_names([record.cmd.as_deref(), record.rule.as_deref(), record.excepted_rule()]);
        if !self.filter.passes(record, spec) {
            if record.event != Event::Waiting
                && record.may_lack_keys(spec)
                && self.filter.passes_apart_from_keys(record, spec)
            {
                self.completeness.add_undeclared_use(record, place);
            }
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

    fn note_names<const N: usize>(&mut self, names: [Option<&str>; N]) {
        self.unknown_names.retain(|(unknown, _)| !names.contains(&Some(unknown)));
    }

    /// The proxy merges findings when a position of their shape folds, but it has recorded some
    /// before.
    fn fold_findings(&mut self) {
        let mut findings: Vec<_> = self.findings.drain().map(|(_, finding)| finding).collect();
        Finding::sort(&mut findings);
        let mut folder = ShapeFolder::default();
        for shape in findings.iter().filter_map(|finding| finding.shape.as_deref()) {
            folder.learn(shape);
        }
        for mut finding in findings {
            finding.refold(&folder);
            self.add_finding(finding);
        }
    }

    fn add_finding(&mut self, mut finding: Finding) {
        self.note_names([Some(&finding.rule)]);
        if self.findings.len() >= MAX_FINDINGS && !self.findings.contains_key(&finding.key()) {
            finding = finding.for_all_others();
        }
        let is_full = self.findings.len() >= 2 * MAX_FINDINGS;
        match self.findings.get_mut(&finding.key()) {
            Some(known) => known.merge(finding),
            // No proxy has this many rules.
            None if is_full => self.traffic.totals.damaged_lines += 1,
            None => _ = self.findings.insert(finding.key(), finding),
        }
    }
}
