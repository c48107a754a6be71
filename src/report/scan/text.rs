//! A scan's report for a terminal.

use std::io::{self, Write};

use super::model::{KeyRow, ScanReport};
use crate::{
    observe::printable,
    report::{
        page::format,
        shapes::Usage,
        style::{BOLD, CAUTION, DIM, GOOD, LABEL, grouped, write_ttl_config},
    },
};

pub fn write(report: &ScanReport, out: &mut dyn Write) -> io::Result<()> {
    let share = report.total.percent_without_expiry();
    let (headline, place) = (report.headline(), report.place());
    let of = if report.total.expiry_unknown > 0 { " of those examined" } else { "" };
    write!(out, "{BOLD}{headline}{BOLD:#} on {place}")?;
    if report.total.keys > 0 {
        write!(out, ", {share}{of} without expiry")?;
    }
    writeln!(out)?;
    for notice in &report.notices {
        writeln!(out, "{CAUTION}{notice}{CAUTION:#}")?;
    }
    writeln!(out)?;
    if report.servers.len() > 1 {
        let rows = report.nodes.iter().map(|row| (row.usage, String::new(), row.address.clone()));
        write_usage("Nodes", ["", "address"], rows.collect(), out)?;
    }
    if report.databases.len() > 1 {
        let rows =
            report.databases.iter().map(|row| (row.usage, String::new(), row.db.to_string()));
        write_usage("Databases", ["", "db"], rows.collect(), out)?;
    }
    let order = if report.total.bytes.is_some() { "memory" } else { "count" };
    let title = format!("Key shapes by {order}");
    let title = cut_title(&title, report.shapes.len(), report.distinct_shapes as u64);
    let rows = report.shapes.iter().map(|row| (row.usage, row.types.join(","), row.shape.clone()));
    write_usage(&title, ["type", "shape"], rows.collect(), out)?;
    write_keys("Biggest keys", &report.biggest_keys, report.total.keys, out)?;
    write_keys("Locks without expiry", &report.locks_without_expiry, report.distinct_locks, out)?;
    write_ttl_config(&report.ttl_config, out)?;

    if !report.policies.is_empty() {
        let title = if report.applied { "TTLs attached" } else { "What --apply would do" };
        writeln!(out, "{LABEL}{title}{LABEL:#}")?;
        for policy in &report.policies {
            writeln!(out, "  {}", policy.sentence(report.applied))?;
        }
        writeln!(out)?;
    } else if report.applied {
        writeln!(out, "0 keys needed a TTL.\n")?;
    }
    for warning in &report.warnings {
        writeln!(out, "{CAUTION}warning[{}]{CAUTION:#}: {}", warning.name, warning.detail)?;
    }
    if report.warnings.is_empty() && report.notices.is_empty() {
        writeln!(out, "{GOOD}No warnings.{GOOD:#}")?;
    }
    Ok(())
}

/// Each row has its figures and two columns of text.
fn write_usage(
    title: &str,
    [kind, name]: [&str; 2],
    rows: Vec<(Usage, String, String)>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some(width) = rows.iter().map(|row| row.1.len().max(kind.len())).max() else {
        return Ok(());
    };
    writeln!(out, "{LABEL}{title}{LABEL:#}")?;
    writeln!(out, "{DIM}       memory         keys  no expiry  {kind:width$}  {name}{DIM:#}")?;
    for (usage, kind, name) in rows {
        let (size, keys, share) =
            (usage.size(), grouped(usage.keys), usage.percent_without_expiry());
        writeln!(out, "  {size:>11}  {keys:>11}  {share:>9}  {kind:width$}  {}", printable(&name))?;
    }
    writeln!(out)
}

fn write_keys(title: &str, rows: &[KeyRow], all: u64, out: &mut dyn Write) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out, "{LABEL}{}{LABEL:#}", cut_title(title, rows.len(), all))?;
    for row in rows {
        let size = row.bytes.map_or("?".into(), format::bytes);
        writeln!(out, "  {size:>11}  {}  {DIM}{}{DIM:#}", row.key, row.note())?;
    }
    writeln!(out)
}

fn cut_title(title: &str, shown: usize, all: u64) -> String {
    if all > shown as u64 { format!("{title}: {shown} of {}", grouped(all)) } else { title.into() }
}
