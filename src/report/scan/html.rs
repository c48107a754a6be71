//! A scan's report as one self-contained page, with the dashboard's look.

use std::io::{self, Write};

use askama::Template;

use super::model::{KeyRow, ScanReport, ShapeRow};
use crate::report::{
    page::{self, Bar, BarList, ShapeTable, ShapeTableRow, Summary, format},
    shapes::Usage,
};

#[derive(Template)]
#[template(path = "scan.html")]
struct ScanPage<'a> {
    report: &'a ScanReport,
    summary: Summary,
    shapes: ShapeTable<'a>,
    rankings: Vec<BarList>,
}

pub fn write(report: &ScanReport, out: &mut dyn Write) -> io::Result<()> {
    let warnings = report.warnings.len() as u64;
    let summary = Summary {
        headline: report.headline(),
        explanation: format!("On {}.", report.place()),
        saw_nothing: report.total.keys == 0,
        tiles: vec![
            ("plain", "Key shapes", format::count(report.distinct_shapes as u64)),
            ("plain", "Without expiry", report.total.percent_without_expiry()),
            (if warnings == 0 { "off" } else { "warn" }, "Warnings", format::count(warnings)),
        ],
    };
    let key = |row: &KeyRow| {
        let figure = row.bytes.map(format::bytes).unwrap_or_default();
        Bar::code(&row.key, figure, row.bytes.unwrap_or(0) as f64).with_note(row.note())
    };
    let part = |name: &str, usage: Usage| {
        Bar::plain(name, usage.bytes.map(format::bytes).unwrap_or_default(), usage.weight() as f64)
            .with_note(format::plural(usage.keys, "key"))
    };
    let nodes = report.nodes.iter().filter(|_| report.servers.len() > 1);
    let databases = report.databases.iter().map(|row| part(&format!("db {}", row.db), row.usage));
    let locks = report.locks_without_expiry.iter().map(key).collect();
    let rankings = [
        ("nodes", "Nodes", nodes.map(|row| part(&row.address, row.usage)).collect(), 0),
        ("locks", "Locks without expiry", locks, report.distinct_locks),
        (
            "biggest",
            "Biggest keys",
            report.biggest_keys.iter().map(key).collect(),
            report.total.keys,
        ),
        ("databases", "Databases", databases.collect(), 0),
    ];
    let ranking =
        |(id, title, bars, all)| BarList::new(id, title, "Memory", bars).cut_from(all as usize);
    let rankings = rankings.into_iter().map(ranking).filter(|list| !list.bars.is_empty());
    let rows = report.shapes.iter().map(shape_row).collect();
    let shapes = ShapeTable { figure_heading: "Memory", bar_heading: "Without expiry", rows };
    ScanPage { report, summary, shapes, rankings: rankings.collect() }.write_into(out)
}

fn shape_row(ShapeRow { shape, types, usage }: &ShapeRow) -> ShapeTableRow<'_> {
    ShapeTableRow {
        id: format::id(shape),
        shape,
        note: format!("{} · {}", format::plural(usage.keys, "key"), types.join(", ")),
        figure: usage.size(),
        layers: vec![("primary", 1.0), ("warn", usage.share_without_expiry())],
        bar_label: usage.percent_without_expiry(),
    }
}
