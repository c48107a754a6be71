//! Reads audit logs and MONITOR captures into one report.

use super::{
    Filter, Report,
    completeness::Completeness,
    described::Describer,
    draft::DraftJudge,
    filter::spec_of,
    findings::FindingTally,
    input::{AuditRecord, Event, LogReader, MonitorLine, Place, RecordJoiner},
    listing::MatchCollector,
    monitor::Capture,
    traffic::TrafficTally,
};
use crate::{command::Spec, config::Mistake, guard::Policy, observe::Finding, session::AuditLevel};

/// Builds a [`Report`] from the lines that it reads, in bounded memory.
pub struct Digest {
    capture: Capture,
    parts: RecordJoiner,
    sums: Sums,
}

struct Sums {
    filter: Filter,
    describer: Describer,
    findings: FindingTally,
    traffic: TrafficTally,
    completeness: Completeness,
    listing: Option<MatchCollector>,
    draft: Option<DraftJudge>,
    /// The filter's rules and commands that are not built in, and that no record has named so far.
    unknown_names: Vec<(String, Mistake)>,
}

impl Digest {
    /// `policy` judges MONITOR captures. With a `limit`, the commands that pass `filter` are
    /// listed.
    pub fn new(policy: Policy, filter: Filter, limit: Option<usize>) -> Self {
        let sums = Sums {
            unknown_names: filter.unknown_names(),
            filter,
            describer: Describer::default(),
            findings: FindingTally::default(),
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
        let captured = self.capture.findings();
        captured.iter().for_each(|finding| self.sums.note_names([Some(&finding.rule)]));
        let Sums { filter, findings, traffic, completeness, listing, draft, unknown_names, .. } =
            self.sums;
        let (mut findings, inexact) = findings.finish(&filter, completeness.start());
        findings.extend(captured.into_iter().filter(|it| filter.passes_rule(Some(&it.rule))));
        // A search hides the EXPIRE or the pop that the rankings and their advice depend on.
        let mut traffic = traffic.finish(&self.capture.policy.ttls, !filter.is_search());
        traffic.missing_records = completeness.missing_records();
        let matches = listing.map(MatchCollector::finish);
        let found_nothing = matches.as_ref().is_some_and(|matches| matches.total == 0);
        let typos = unknown_names.iter().map(|(_, mistake)| format!("No record has the {mistake}"));
        let notices = completeness.notices(&filter, &traffic, found_nothing);
        Report {
            notices: typos.chain(notices).chain(inexact).collect(),
            filter: filter.describe(),
            traffic: Some(traffic),
            matches,
            draft: draft.and_then(DraftJudge::finish),
            ..Report::from_findings(findings)
        }
    }
}

impl LogReader for Digest {
    fn record(&mut self, record: &AuditRecord, text: &[u8], place: Place) {
        self.sums.completeness.add_line(record, place);
        self.parts.add(record, text, place, |record, place| self.sums.add(record, place));
    }

    fn monitor_line(&mut self, line: &MonitorLine, place: Place) -> Result<(), String> {
        self.sums.completeness.add_time(line.time);
        Ok(self.capture.take(line, |record| self.sums.add_captured_command(record, place))?)
    }

    fn damaged_line(&mut self, _: Place) {
        self.sums.traffic.totals.damaged_lines += 1;
    }
}

impl Sums {
    fn add(&mut self, record: &AuditRecord, place: Place) {
        let (filter, totals) = (&self.filter, &mut self.traffic.totals);
        let passes =
            || u64::from(!filter.is_search() && filter.passes_command(record, spec_of("")));
        match record.event {
            Event::Command | Event::Waiting | Event::Continued if record.cmd.is_some() => {
                self.add_recorded_command(record, place);
            }
            Event::Unknown => totals.unknown_records += 1,
            Event::Connect => totals.connections += passes(),
            Event::Login if record.failed() => totals.failed_logins += passes(),
            Event::Policy if filter.passes_policy(record) => self.traffic.add_policy(record),
            Event::Endpoint => self.traffic.add_endpoint(record),
            // The lost records are older than their gap record, so `--until` cannot rule them out.
            Event::Gap if filter.since.is_none_or(|since| record.time() >= since) => {
                totals.lost_records = totals.lost_records.saturating_add(record.lost);
            }
            _ => {
                if let Some(finding) = &record.finding {
                    self.note_names([Some(&finding.rule)]);
                    let added = Finding { count: record.added, ..Finding::clone(finding) };
                    let is_kept = self.findings.add_finding(added, &self.filter);
                    self.traffic.totals.damaged_lines += u64::from(!is_kept);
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
        let (passes_apart_from_rule, passes) = self.select(record, spec, place);
        let may_give_finding = record.verdict.is_some() || self.filter.splits_findings();
        if record.event != Event::Command || !(passes || may_give_finding) {
            return;
        }
        // A search for a key rejects nearly every command, and their shapes would triple its time.
        let with_shapes = passes_apart_from_rule
            || record.verdict.is_some()
            || self.filter.matcher.keys.is_empty();
        let command = self.describer.describe(record, spec, with_shapes);
        if may_give_finding {
            self.findings.add_command(&command, passes_apart_from_rule, &self.filter);
        }
        if passes {
            self.traffic.count(&command);
            self.draft.iter_mut().for_each(|draft| draft.judge(record, spec));
        }
    }

    /// Returns whether the command's findings belong in the report.
    fn add_captured_command(&mut self, record: &AuditRecord, place: Place) -> bool {
        let spec = spec_of(record.command());
        let (passes_apart_from_rule, passes) = self.select(record, spec, place);
        if passes {
            self.traffic.count(&self.describer.describe(record, spec, true));
        }
        passes_apart_from_rule
    }

    /// Lists the command if it passes the filter. Returns whether it does apart from `--rule`, and
    /// with it. A command can give findings of other rules than the one that its record names.
    fn select(&mut self, record: &AuditRecord, spec: &'static Spec, place: Place) -> (bool, bool) {
        let rules = [record.rule.as_deref(), record.excepted_rule()];
        self.note_names([record.cmd.as_deref(), rules[0], rules[1]]);
        let has_rule = rules.iter().any(|&rule| self.filter.passes_rule(rule));
        if !self.filter.passes_command(record, spec) {
            return (false, false);
        } else if !self.filter.passes_keys(record, spec) {
            if has_rule && record.event != Event::Waiting && record.may_lack_keys(spec) {
                self.completeness.add_undeclared_use(record, place);
            }
            return (false, false);
        } else if !has_rule {
            return (true, false);
        }
        if let Some(listing) = &mut self.listing {
            listing.add(record, spec, &self.filter, place);
        }
        (true, true)
    }

    fn note_names<const N: usize>(&mut self, names: [Option<&str>; N]) {
        self.unknown_names.retain(|(unknown, _)| !names.contains(&Some(unknown)));
    }
}
