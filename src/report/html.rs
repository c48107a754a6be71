//! The report as one self-contained page, with the dashboard's look.

use std::io::{self, Write};

use askama::Template;

use super::page::{self, Bar, BarList, FindingList, Summary, format};
use super::{Count, Report};

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let findings = &report.findings;
    let commands = report.traffic.as_ref().map(|traffic| traffic.commands);
    let enforced = findings.is_empty() || findings.iter().any(|finding| finding.enforced);
    let mut summary = Summary::new(findings, commands, enforced);
    let mut rankings = Vec::new();
    if let Some(traffic) = &report.traffic {
        summary.tiles.push(("plain", "Errors", format::count(traffic.errors)));
        rankings.extend([
            ranking("clients", "Clients", &traffic.busiest_clients, Bar::plain),
            ranking("commands", "Commands", &traffic.busiest_commands, Bar::code),
            ranking("shapes", "Key shapes", &traffic.busiest_shapes, Bar::code),
        ]);
        rankings.retain(|ranking| !ranking.bars.is_empty());
    }
    Page { report, summary, findings: FindingList::complete(findings), rankings }.write_into(out)
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    summary: Summary,
    findings: FindingList<'a>,
    rankings: Vec<BarList>,
}

fn ranking(
    id: &'static str,
    title: &'static str,
    counts: &[Count],
    bar: fn(&str, String, f64) -> Bar,
) -> BarList {
    let bar = |Count { name, count }: &Count| bar(name, format::count(*count), *count as f64);
    BarList::new(id, title, "Count", counts.iter().map(bar).collect())
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::super::*;

    const HOSTILE: &str = "<img src=x>\"\u{202e}";

    fn html(report: &Report) -> String {
        let mut html = Vec::new();
        report.write(Format::Html, &mut html).unwrap();
        String::from_utf8(html).unwrap()
    }

    #[test]
    fn whatever_a_log_holds_stays_text() {
        let text = || HOSTILE.to_owned();
        let [service, endpoint, user, name, library] = [(); 5].map(|()| Some(HOSTILE.into()));
        let sender = Sender { service, endpoint, user, name, library, ip: None };
        let counts = || vec![Count { name: text(), count: 1 }];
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
        let (source, keys, outcome) = (text(), vec![text()], Some(text()));
        let listed =
            vec![Match { source, sender, keys, outcome, ..Match::new(UNIX_EPOCH, HOSTILE) }];
        report.matches = Some(Matches { total: 1, listed, ..Matches::default() });

        let html = html(&report);
        assert!(html.contains("Would block") && html.contains("12.3k times"), "{html}");
        assert!(html.contains(r"&#60;img src=x&#62;&#34;\u{202e}"), "{html}");
        assert!(!html.contains("<img") && !html.contains('\u{202e}'), "{html}");
    }

    #[test]
    fn a_report_needs_no_other_file_and_never_calls_silence_clear() {
        let mut report = Report::from_findings(Vec::new());
        assert!(html(&report).contains("All clear"));
        for outside in ["<script", "<link", "href=", "src=", "url("] {
            assert!(!html(&report).contains(outside), "{outside}");
        }
        report.traffic = Some(Totals::default());
        assert!(html(&report).contains("No traffic") && !html(&report).contains("All clear"));
    }
}
