//! Compares findings with those of an earlier report, to find the new ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::Path,
    time::UNIX_EPOCH,
};

use encoding_rs_io::DecodeReaderBytes;
use serde::Deserialize;

use super::{BaselineComparison, Report, Totals, style::grouped};
use crate::{
    guard::Raise,
    observe::{Finding, Findings},
};

/// The findings of an earlier report in JSON.
#[derive(Debug, Default, Clone)]
pub struct Baseline(Vec<Finding>);

#[derive(Deserialize)]
struct EarlierReport {
    findings: Vec<Finding>,
    /// A report that had a baseline itself lists its known findings here.
    baseline: Option<EarlierComparison>,
}

#[derive(Deserialize)]
struct EarlierComparison {
    known: Vec<Finding>,
    #[serde(default)]
    unchecked: Vec<Finding>,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self, String> {
        let text =
            File::open(path).and_then(|file| io::read_to_string(DecodeReaderBytes::new(file)));
        let text = text.map_err(|error| format!("cannot read it: {error}"))?;
        let report: EarlierReport = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| {
                format!("it is not a report in JSON, as `--report known.json` writes one: {error}")
            })?;
        let known =
            report.baseline.into_iter().flat_map(|it| it.known.into_iter().chain(it.unchecked));
        Ok(Self(report.findings.into_iter().chain(known).collect()))
    }

    /// Leaves only the new findings in `report.findings`, so that only they can fail it.
    pub fn apply(self, report: &mut Report) {
        let can_show_fixes = can_show_fixes(report);
        let current = std::mem::take(&mut report.findings);
        let (earlier, present) = (FindingIndex::new(&self.0), FindingIndex::new(&current));
        let absent: Vec<_> = self.0.into_iter().filter(|it| !present.has(it)).collect();
        let (fixed, unchecked) =
            if can_show_fixes { (absent, Vec::new()) } else { (Vec::new(), absent) };
        let (known, new): (Vec<_>, Vec<_>) = current.into_iter().partition(|it| earlier.has(it));
        let count = |list: &[Finding]| grouped(list.len() as u64);
        let mut summary =
            format!("{} new, {} known, {} fixed", count(&new), count(&known), count(&fixed));
        if !unchecked.is_empty() {
            summary += &format!(", {} not checked", count(&unchecked));
        }
        (report.findings, report.baseline) =
            (new, Some(BaselineComparison { summary, known, fixed, unchecked }));
    }

    /// Raises the findings that this baseline lacks.
    pub fn raise_new(&self, findings_per_rule: usize) -> Raise {
        let (known, findings) = (FindingIndex::new(&self.0), Findings::default());
        findings.raise_limit(findings_per_rule);
        Raise(Box::new(move |occurrence| {
            let mut is_new = false;
            findings.record(occurrence, UNIX_EPOCH, |finding| is_new = !known.has(finding));
            is_new
        }))
    }
}

/// A finding that is absent from a part of the traffic may still be in the rest.
fn can_show_fixes(report: &Report) -> bool {
    let is_whole = |it: &Totals| [it.lost_records, it.missing_records, it.damaged_lines] == [0; 3];
    report.saw_traffic()
        && report.filter.is_none()
        && !report.command_failed()
        && report.traffic.iter().all(is_whole)
}

/// The shapes of a report's findings, by the rest of their identity.
struct FindingIndex(BTreeMap<Identity, BTreeSet<String>>);

impl FindingIndex {
    fn new(findings: &[Finding]) -> Self {
        let mut index = BTreeMap::<_, BTreeSet<_>>::new();
        for finding in findings {
            let shape = finding.shape.clone().unwrap_or_default();
            index.entry(identity(finding)).or_default().insert(shape);
        }
        Self(index)
    }

    fn has(&self, finding: &Finding) -> bool {
        let shape = finding.shape.as_deref().unwrap_or_default();
        self.0.get(&identity(finding)).is_some_and(|shapes| {
            shapes.contains(shape) || shapes.iter().any(|other| are_alike(shape, other))
        })
    }
}

/// What stays the same from run to run. Addresses, client names and counts do not.
type Identity = ([Option<String>; 5], Option<u32>);

fn identity(finding: &Finding) -> Identity {
    let Finding { rule, command, db, script, sender, .. } = finding;
    let (service, user) = (sender.service.as_deref(), sender.named_user());
    let parts = [Some(&**rule), Some(command), script.as_deref(), service, user];
    (parts.map(|part| part.map(Into::into)), *db)
}

/// Whether two shapes differ only in one later segment, where one of them has `{id}`. A position
/// becomes `{id}` only after many different words, so two runs may give one key different shapes.
fn are_alike(a: &str, b: &str) -> bool {
    const SEPARATORS: [char; 2] = [':', '/'];
    let (a, b) = (a.split(SEPARATORS), b.split(SEPARATORS));
    let mut differences = a.clone().zip(b.clone()).enumerate().filter(|(_, (a, b))| a != b);
    a.count() == b.count()
        && differences.next().is_some_and(|(at, (a, b))| at > 0 && (a == "{id}" || b == "{id}"))
        && differences.next().is_none()
}
