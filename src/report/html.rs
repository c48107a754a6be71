//! The report as one self-contained page, with the dashboard's look.

use std::io::{self, Write};

use askama::Template;

use super::{
    Report,
    outline::{Conclusion, Kind, Row, Section},
    page::{self, Bar, BarList, FindingList, ListStyle, Summary, format},
};

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let list = |id, findings| FindingList::new(id, findings, ListStyle::REPORT);
    let known = report.baseline.as_ref().map_or(&[][..], |baseline| &baseline.known);
    let page = ReportPage {
        report,
        summary: summary(report),
        findings: list("findings", &report.findings[..]),
        known: list("known", known),
        sections: report.sections(),
    };
    page.write_into(out)
}

#[derive(Template)]
#[template(path = "report.html")]
struct ReportPage<'a> {
    report: &'a Report,
    summary: Summary,
    findings: FindingList<'a>,
    known: FindingList<'a>,
    sections: Vec<Section>,
}

impl ReportPage<'_> {
    fn of_kind(&self, kind: Kind) -> Vec<&Section> {
        self.sections.iter().filter(|section| section.kind == kind).collect()
    }
}

fn summary(report: &Report) -> Summary {
    let findings = &report.findings;
    let enforced = findings.is_empty() || findings.iter().any(|finding| finding.enforced);
    let Conclusion { headline, explanation, .. } = report.conclusion();
    let mut summary = Summary { headline, explanation, ..Summary::new(findings, None, enforced) };
    if let Some(traffic) = &report.traffic {
        summary.tiles.push(("plain", "Errors", format::count(traffic.errors)));
    }
    summary
}

fn bars(section: &Section) -> BarList {
    let bar = |row: &Row| Bar::plain(&row.text, row.figure.clone(), row.count as f64);
    let bars = BarList::new(section.id, section.title, "", section.rows.iter().map(bar).collect());
    BarList { note: section.note.clone(), ..bars }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::super::*;
    use crate::{
        guard::Action,
        observe::{Finding, Sender},
    };

    const HOSTILE: &str = "<img src=x>\"\u{202e}";

    fn html(report: &Report) -> String {
        let mut html = Vec::new();
        report.write(ReportFormat::Html, &mut html).unwrap();
        String::from_utf8(html).unwrap()
    }

    #[test]
    fn whatever_a_log_holds_stays_text() {
        let text = || HOSTILE.to_owned();
        let [service, endpoint, user, name, library] = [(); 5].map(|()| Some(HOSTILE.into()));
        let sender = Sender { service, endpoint, user, name, library, ip: None };
        let counts = || vec![NamedCount { name: text(), count: 1 }];
        let mut report = Report::from_findings(vec![Finding {
            rule: HOSTILE.into(),
            action: Action::Block,
            enforced: false,
            command: text(),
            shape: Some(text()),
            db: None,
            script: Some(text()),
            sender: sender.clone(),
            addresses: Vec::new(),
            client_names: vec![HOSTILE.into()],
            count: 12_345,
            first: UNIX_EPOCH,
            last: UNIX_EPOCH,
            detail: text(),
            example: text(),
            harm: HOSTILE.into(),
            fix: HOSTILE.into(),
        }]);
        report.traffic = Some(Totals {
            busiest_commands: counts(),
            busiest_clients: counts(),
            busiest_shapes: counts(),
            without_expiry: counts(),
            ttl_config: "prefix = \"<img src=x>\"".into(),
            ..Totals::default()
        });
        let (args, exception, instance) = (vec![text()], Some(text()), Some(text()));
        let (source, keys, outcome) = (text(), vec![text()], Some(text()));
        let listed = vec![Match {
            source,
            sender,
            args,
            exception,
            instance,
            keys,
            outcome,
            time: UNIX_EPOCH,
            command: text(),
            connection: None,
            db: None,
            more_keys: 0,
        }];
        report.matches = Some(Matches { total: 1, listed, ..Matches::default() });

        report.run = Some(Run { command: text(), exit_code: 0 });
        report.filter = Some(text());
        report.notices = vec![text()];
        report.unused_exceptions = vec![text()];
        report.draft =
            Some(Draft { changed: 1, blocked: 1, changes: counts(), not_judged: vec![text()] });
        let known = report.findings.clone();
        report.baseline = Some(BaselineComparison { known, ..BaselineComparison::default() });

        let html = html(&report);
        assert!(html.contains("Would block") && html.contains("12.3k times"), "{html}");
        assert!(html.contains(r"&#60;img src=x&#62;&#34;\u{202e}"), "{html}");
        assert!(!html.contains("<img") && !html.contains('\u{202e}'), "{html}");
    }

    #[test]
    fn a_report_needs_no_other_file_and_without_traffic_is_not_all_clear() {
        let mut report = Report::from_findings(Vec::new());
        report.traffic = Some(Totals { commands: 1, ..Totals::default() });
        assert!(html(&report).contains("All clear"));
        for outside in ["<script", "<link", "href=", "src=", "url("] {
            assert!(!html(&report).contains(outside), "{outside}");
        }
        report.traffic = Some(Totals::default());
        assert!(html(&report).contains("No traffic") && !html(&report).contains("All clear"));
    }

    #[test]
    fn a_report_names_its_filter_and_says_when_a_list_is_cut() {
        let mut report = Report::from_findings(Vec::new());
        report.filter = Some("--key cart:42".into());
        report.traffic = Some(Totals::default());
        let empty = html(&report);
        assert!(empty.contains("--key cart:42") && empty.contains("Nothing matches"), "{empty}");
        assert!(!empty.contains("No client has sent") && !empty.contains("The first"), "{empty}");

        let traffic = report.traffic.as_mut().unwrap();
        traffic.busiest_shapes = vec![NamedCount { name: "k".into(), count: 1 }; 10];
        traffic.distinct.shapes = 42;
        assert!(html(&report).contains("The first 10 of 42."));
    }
}
