//! Compares findings with those of an earlier report, to find the new ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::Path,
};

use encoding_rs_io::DecodeReaderBytes;
use serde::Deserialize;

use super::{BaselineComparison, Report, style::grouped};
use crate::observe::Finding;

/// The findings of an earlier report in JSON.
#[derive(Debug, Clone)]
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
        let known = report.baseline.into_iter().flat_map(|comparison| comparison.known);
        Ok(Self(report.findings.into_iter().chain(known).collect()))
    }

    /// Leaves only the new findings in `report.findings`, so that only they can fail it.
    pub fn apply(self, report: &mut Report) {
        let current = std::mem::take(&mut report.findings);
        let (earlier, present) = (FindingIndex::new(&self.0), FindingIndex::new(&current));
        let fixed: Vec<_> = self.0.iter().filter(|it| !present.has(it)).cloned().collect();
        let (known, new): (Vec<_>, Vec<_>) = current.into_iter().partition(|it| earlier.has(it));
        let [new_count, known_count, fixed_count] =
            [&new, &known, &fixed].map(|list| grouped(list.len() as u64));
        let summary = format!("{new_count} new, {known_count} known, {fixed_count} fixed");
        (report.findings, report.baseline) =
            (new, Some(BaselineComparison { summary, known, fixed }));
    }
}

/// The shapes of a report's findings, by the rest of their identity.
struct FindingIndex<'a>(BTreeMap<Identity<'a>, BTreeSet<&'a str>>);

impl<'a> FindingIndex<'a> {
    fn new(findings: &'a [Finding]) -> Self {
        let mut index = BTreeMap::<_, BTreeSet<_>>::new();
        for finding in findings {
            let shape = finding.shape.as_deref().unwrap_or_default();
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
type Identity<'a> = ([Option<&'a str>; 5], Option<u32>);

fn identity(finding: &Finding) -> Identity<'_> {
    let Finding { rule, command, db, script, sender, .. } = finding;
    let (service, user) = (sender.service.as_deref(), sender.named_user());
    ([Some(rule), Some(command), script.as_deref(), service, user], *db)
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
