//! A table of key shapes, each with a figure and a bar that shows its expiry.

use askama::Template;

use super::format;

#[derive(Template)]
#[template(path = "shape_table.html")]
pub struct ShapeTable<'a> {
    pub figure_heading: &'static str,
    pub bar_heading: &'static str,
    pub rows: Vec<ShapeTableRow<'a>>,
}

pub struct ShapeTableRow<'a> {
    /// Lets a live page follow the row when its rank changes.
    pub id: String,
    pub shape: &'a str,
    pub note: String,
    pub figure: String,
    /// Each has a class and a width from 0 to 1, and is drawn over those before it.
    pub layers: Vec<(&'static str, f64)>,
    pub bar_label: String,
}
