//! The report as JUnit XML: a suite for each rule and a case for each finding.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{FailOn, Report, text};
use crate::observe::{Finding, printable};

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let mut junit = quick_junit::Report::new("respguard");
    if !report.notices.is_empty() {
        let mut case = TestCase::new("the log is incomplete", TestCaseStatus::skipped());
        case.status.set_message(printable(&report.notices.join(" ")).to_string());
        let mut suite = TestSuite::new("log");
        suite.add_test_case(case);
        junit.add_test_suite(suite);
    }
    for findings in report.by_rule() {
        let mut suite = TestSuite::new(printable(&findings[0].rule).to_string());
        suite.add_test_cases(findings.iter().map(|finding| case(finding, report)));
        junit.add_test_suite(suite);
    }
    if let Some(comparison) =
        report.baseline.as_ref().filter(|comparison| !comparison.known.is_empty())
    {
        let mut suite = TestSuite::new("known");
        suite.add_test_cases(comparison.known.iter().map(|finding| {
            let mut known = case(finding, report);
            known.status = TestCaseStatus::skipped();
            known.status.set_message("in the baseline");
            known
        }));
        junit.add_test_suite(suite);
    }
    junit.add_test_suite(overview(report)?);
    out.write_all(junit.to_string().map_err(io::Error::other)?.as_bytes())
}

/// Holds the rest of the report as its output.
fn overview(report: &Report) -> io::Result<TestSuite> {
    let mut output = Vec::new();
    text::write_around(report, &mut anstream::StripStream::new(&mut output), |_| Ok(()))?;
    let mut suite = TestSuite::new("respguard");
    suite.set_system_out(String::from_utf8_lossy(&output));

    let conclusion = report.conclusion();
    let has_failed =
        report.command_failed() || (report.saw_no_client() && report.fail_on != FailOn::Never);
    let mut case = match has_failed {
        true => TestCase::new("the run", TestCaseStatus::non_success(NonSuccessKind::Failure)),
        false if !report.findings.is_empty() => return Ok(suite),
        // Many CI systems take a file without cases for a broken one.
        false if conclusion.is_good => TestCase::new("no findings", TestCaseStatus::success()),
        false => TestCase::new(conclusion.headline.to_lowercase(), TestCaseStatus::skipped()),
    };
    let scope = report.scope().unwrap_or_default();
    case.status.set_message(format!("{}. {}", conclusion.headline, printable(&scope)));
    suite.add_test_case(case);
    Ok(suite)
}

fn case(finding: &Finding, report: &Report) -> TestCase {
    let (sender, origin, count) = (&finding.sender, finding.origin(), finding.count);
    let blocks: String = [finding.limit(), finding.allow()]
        .iter()
        .flatten()
        .flat_map(|block| block.lines())
        .map(|line| format!("\n{}", printable(line)))
        .collect();
    let [rule, command, shape, detail, example, harm, fix] = [
        &*finding.rule,
        &finding.command,
        finding.shape.as_deref().unwrap_or_default(),
        &finding.detail,
        &finding.example,
        &finding.harm,
        &finding.fix,
    ]
    .map(printable);
    let description =
        format!("{example}\nclient: {origin}\ncount: {count}\nharm: {harm}\nfix: {fix}{blocks}");
    let subject = format!("{command} {shape}");
    let name = format!("{}: {} by {sender}", finding.done().tag, subject.trim_end());

    let mut case = TestCase::new(name, TestCaseStatus::success());
    case.set_classname(format!("respguard.{rule}"));
    if finding.action >= report.fail_on.least_action() {
        case.status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        case.status.set_type(finding.action.as_str()).set_message(detail.to_string());
        case.status.set_description(description);
    } else {
        case.set_system_out(format!("{detail}\n{description}"));
    }
    case
}
