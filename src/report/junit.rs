//! The report as JUnit XML: a suite for each rule and a case for each finding.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::Report;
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
    // Many CI systems take a file without cases for a broken one.
    if report.findings.is_empty() {
        let mut suite = TestSuite::new("respguard");
        suite.add_test_case(TestCase::new("no findings", TestCaseStatus::success()));
        junit.add_test_suite(suite);
    }
    out.write_all(junit.to_string().map_err(io::Error::other)?.as_bytes())
}

fn case(finding: &Finding, report: &Report) -> TestCase {
    let (sender, origin, count) = (&finding.sender, finding.origin(), finding.count);
    let allow: String = finding
        .allow()
        .iter()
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
        format!("{example}\nclient: {origin}\ncount: {count}\nharm: {harm}\nfix: {fix}{allow}");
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
