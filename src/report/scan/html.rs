//! A scan's report as one self-contained page, with the dashboard's look.

use std::io::{self, Write};

use askama::Template;

use super::model::{DatabaseRow, KeyRow, ScanReport, ShapeRow};
use crate::report::page::{self, Bar, BarList, ShapeTable, ShapeTableRow, Summary, format};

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
    let database = |DatabaseRow { db, usage }: &DatabaseRow| {
        let length = usage.bytes.unwrap_or(usage.keys) as f64;
        Bar::plain(&format!("db {db}"), usage.bytes.map(format::bytes).unwrap_or_default(), length)
            .with_note(format::plural(usage.keys, "key"))
    };
    let locks = report.locks_without_expiry.iter().map(key).collect();
    let rankings = [
        ("locks", "Locks without expiry", locks),
        ("biggest", "Biggest keys", report.biggest_keys.iter().map(key).collect()),
        ("databases", "Databases", report.databases.iter().map(database).collect()),
    ];
    let ranking = |(id, title, bars)| BarList::new(id, title, "Memory", bars);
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
