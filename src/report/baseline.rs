//! Tells new findings from those that an earlier report already had.

use std::{collections::BTreeMap, fs::File, io, path::Path};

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
        let is_in = |findings: &[Finding], others: &[Finding]| -> Vec<bool> {
            let mut shapes = BTreeMap::<_, Vec<&str>>::new();
            for other in others {
                shapes
                    .entry(cause(other))
                    .or_default()
                    .push(other.shape.as_deref().unwrap_or_default());
            }
            shapes.values_mut().for_each(|shapes| {
                shapes.sort_unstable();
                shapes.dedup();
            });
            let has_match = |finding: &Finding| {
                let shape = finding.shape.as_deref().unwrap_or_default();
                shapes.get(&cause(finding)).is_some_and(|shapes| {
                    shapes.binary_search(&shape).is_ok()
                        || shapes.iter().any(|other| are_alike(shape, other))
                })
            };
            findings.iter().map(has_match).collect()
        };
        let (is_known, came_again) =
            (is_in(&report.findings, &self.0), is_in(&self.0, &report.findings));
        let (known, new) = partition(std::mem::take(&mut report.findings), is_known);
        let (_, fixed) = partition(self.0, came_again);
        let [new_count, known_count, fixed_count] =
            [&new, &known, &fixed].map(|list| grouped(list.len() as u64));
        let summary = format!("{new_count} new, {known_count} known, {fixed_count} fixed");
        (report.findings, report.baseline) =
            (new, Some(BaselineComparison { summary, known, fixed }));
    }
}

/// What stays the same from run to run. Addresses, client names and counts do not.
fn cause(finding: &Finding) -> ([Option<&str>; 5], Option<u32>) {
    let Finding { rule, command, db, script, sender, .. } = finding;
    let (service, user) = (sender.service.as_deref(), sender.named_user());
    ([Some(rule), Some(command), script.as_deref(), service, user], *db)
}

/// Whether two shapes differ only in one later segment, where one of them has `{id}`. A word
/// stays in the shape until its position has taken many, and so does a random id that reads like one.
fn are_alike(a: &str, b: &str) -> bool {
    const SEPARATORS: [char; 2] = [':', '/'];
    let (a, b) = (a.split(SEPARATORS), b.split(SEPARATORS));
    let mut differences = a.clone().zip(b.clone()).enumerate().filter(|(_, (a, b))| a != b);
    a.count() == b.count()
        && differences.next().is_some_and(|(at, (a, b))| at > 0 && (a == "{id}" || b == "{id}"))
        && differences.next().is_none()
}

fn partition(findings: Vec<Finding>, is_first: Vec<bool>) -> (Vec<Finding>, Vec<Finding>) {
    let mut is_first = is_first.into_iter();
    findings.into_iter().partition(|_| is_first.next() == Some(true))
}
