//! The report as one self-contained page, with the dashboard's look.

use std::io::{self, Write};

use askama::Template;

use super::{
    NamedCount, Report, Totals,
    counts::RANKED,
    page::{self, Bar, BarList, FindingList, ListStyle, Summary, format},
};
use crate::observe::Finding;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let list = |id, findings| FindingList::new(id, findings, ListStyle::REPORT);
    let compared = report.baseline.iter().flat_map(|baseline| {
        [
            ("Known from the baseline", list("known", &baseline.known)),
            ("Fixed since the baseline", list("fixed", &baseline.fixed)),
        ]
    });
    let (by_commands, by_bytes) = report.traffic.as_ref().map(rankings).unwrap_or_default();
    let page = ReportPage {
        report,
        summary: summary(report),
        findings: list("findings", &report.findings),
        compared: compared.filter(|(_, list)| !list.is_empty()).collect(),
        by_commands,
        by_bytes,
    };
    page.write_into(out)
}

#[derive(Template)]
#[template(path = "report.html")]
struct ReportPage<'a> {
    report: &'a Report,
    summary: Summary,
    findings: FindingList<'a>,
    /// The findings that a baseline has, under their headings.
    compared: Vec<(&'static str, FindingList<'a>)>,
    by_commands: Vec<BarList>,
    by_bytes: Vec<BarList>,
}

fn summary(report: &Report) -> Summary {
    let findings: &[Finding] = &report.findings;
    let commands = report.traffic.as_ref().map(|traffic| traffic.commands);
    let enforced = findings.is_empty() || findings.iter().any(|finding| finding.enforced);
    let mut summary = Summary::new(findings, commands, enforced);
    if let Some(traffic) = &report.traffic {
        summary.tiles.push(("plain", "Errors", format::count(traffic.errors)));
    }
    if let Some(baseline) = &report.baseline {
        summary.explanation = format!("{}.", baseline.summary);
    }
    // "All clear" and "No traffic" would claim more than a part of a log can show.
    if summary.saw_nothing && report.filter.is_some() {
        summary.headline = "Nothing matches".into();
        summary.explanation = "No command or finding passes the filter.".into();
    } else if findings.is_empty() && report.baseline.is_some() {
        summary.headline = "No new findings".into();
    } else if findings.is_empty() && (report.filter.is_some() || !report.notices.is_empty()) {
        summary.headline = "No findings".into();
        if summary.saw_nothing {
            summary.explanation = "The log holds no command.".into();
        }
    }
    summary
}

fn cut_shapes(traffic: &Totals) -> String {
    format::cut(traffic.without_expiry.len(), traffic.distinct.shapes_without_expiry as usize)
}

/// The rankings by commands and those by bytes, without the empty ones.
fn rankings(traffic: &Totals) -> (Vec<BarList>, Vec<BarList>) {
    let Totals { distinct, .. } = traffic;
    let by_commands = [
        ("services", "Services", &traffic.busiest_services, distinct.services, false),
        ("endpoints", "Endpoints", &traffic.busiest_endpoints, distinct.endpoints, false),
        ("clients", "Clients", &traffic.busiest_clients, distinct.clients, false),
        ("commands", "Commands", &traffic.busiest_commands, distinct.commands, true),
        ("shapes", "Key shapes", &traffic.busiest_shapes, distinct.shapes, true),
    ];
    let (clients, shapes) = (distinct.clients, distinct.shapes);
    let by_bytes = [
        ("written-by", "Bytes written by", &traffic.clients_by_bytes_written, clients, false),
        ("written-to", "Bytes written to", &traffic.shapes_by_bytes_written, shapes, true),
        ("read-by", "Bytes read by", &traffic.clients_by_bytes_read, clients, false),
        ("read-from", "Bytes read from", &traffic.shapes_by_bytes_read, shapes, true),
    ];
    (lists(&by_commands, "Count", format::count), lists(&by_bytes, "", format::bytes))
}

/// A ranking's id, title and entries, how many entries there are in all, and whether they are code.
type RankingRow<'a> = (&'static str, &'static str, &'a Vec<NamedCount>, u64, bool);

fn lists(rankings: &[RankingRow], unit: &'static str, show: fn(u64) -> String) -> Vec<BarList> {
    let list = |&(id, title, counts, all, is_code): &RankingRow| {
        let new = if is_code { Bar::code } else { Bar::plain };
        let bars =
            counts.iter().map(|NamedCount { name, count }| new(name, show(*count), *count as f64));
        // A shorter ranking is complete, since it leaves out only entries whose count is 0.
        let all = if counts.len() < RANKED { 0 } else { all as usize };
        BarList::new(id, title, unit, bars.collect()).cut_from(all)
    };
    rankings.iter().map(list).filter(|list| !list.bars.is_empty()).collect()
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

        report.filter = Some(text());
        report.notices = vec![text()];
        report.unused_exceptions = vec![text()];
        report.draft = Some(Draft { changed: 1, changes: counts(), not_judged: vec![text()] });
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
