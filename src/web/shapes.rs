//! The dashboard's table of key shapes.

use askama::Template;

use crate::{
    observe::traffic::{Overview, Ranked, ShapeCoverage},
    report::page::{ShapeTable, ShapeTableRow, format},
};

#[derive(Template)]
#[template(path = "shapes.html")]
pub struct ShapeCard<'a> {
    shapes: ShapeTable<'a>,
    /// How many shapes that are written without expiry are not among the rows.
    omitted: usize,
}

impl<'a> ShapeCard<'a> {
    pub fn new(traffic: &'a Overview) -> Self {
        let listed = traffic.shapes.iter().filter(|row| row.item.lacks_expiry());
        let rows = traffic.shapes.iter().map(row).collect();
        Self {
            shapes: ShapeTable { figure_heading: "Uses/s", bar_heading: "TTL coverage", rows },
            omitted: traffic.shapes_without_expiry.saturating_sub(listed.count()),
        }
    }
}

fn row(Ranked { item, per_second, .. }: &Ranked<ShapeCoverage>) -> ShapeTableRow<'_> {
    let rest = if item.lacks_expiry() { "warn" } else { "off" };
    let layers = item
        .ttl
        .map(|ttl| vec![(rest, 1.0), ("rewrite", ttl.app + ttl.policy), ("primary", ttl.app)]);
    ShapeTableRow {
        id: format::id(&item.shape),
        shape: &item.shape.shape,
        note: note(item),
        figure: format::rate(*per_second),
        layers: layers.unwrap_or_default(),
        bar_label: coverage(item),
    }
}

fn coverage(shape: &ShapeCoverage) -> String {
    match shape.ttl {
        None if shape.writes == 0 => "No writes seen".into(),
        None => "Keys are soon gone".into(),
        Some(ttl) if ttl.none > 0.0 && ttl.checked == 0 => {
            format!("Up to {} without TTL", format::percent(ttl.none))
        }
        Some(ttl) if ttl.none > 0.0 => format!("{} without TTL", format::percent(ttl.none)),
        Some(ttl) if ttl.policy > 0.0 => format!("{} by policy", format::percent(ttl.policy)),
        Some(_) => "Set by the app".into(),
    }
}

/// The endpoint, and how much evidence the coverage has.
fn note(shape: &ShapeCoverage) -> String {
    let endpoint = shape.shape.endpoint.as_ref().map(|endpoint| format!("on {endpoint}"));
    let writes = (shape.writes > 0).then(|| format::plural(shape.writes, "write"));
    let checked = shape.ttl.and_then(|ttl| match ttl.checked {
        0 => (ttl.app < 1.0).then(|| "not checked".into()),
        checked => Some(format!("{} checked", format::count(checked))),
    });
    [endpoint, writes, checked].into_iter().flatten().collect::<Vec<_>>().join(" · ")
}
