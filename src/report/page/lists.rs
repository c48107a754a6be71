//! Rankings of commands, clients, keys and key shapes.

use askama::Template;

use super::format;
use crate::observe::traffic::Coverage;

#[derive(Template)]
#[template(path = "bars.html")]
pub struct BarList {
    pub id: &'static str,
    pub title: &'static str,
    /// What the figures are.
    pub unit: &'static str,
    /// Shown in place of an empty list.
    pub empty: &'static str,
    pub bars: Vec<Bar>,
    /// A sentence under the list.
    pub note: String,
}

pub struct Bar {
    name: String,
    is_code: bool,
    note: String,
    figure: String,
    size: f64,
}

#[derive(Template)]
#[template(path = "shapes.html")]
pub struct ShapeTable {
    pub rows: Vec<ShapeRow>,
}

pub struct ShapeRow {
    pub shape: String,
    pub figure: String,
    pub ttl: Option<Coverage>,
}

impl BarList {
    pub fn new(id: &'static str, title: &'static str, unit: &'static str, bars: Vec<Bar>) -> Self {
        Self { id, title, unit, empty: "None.", bars, note: String::new() }
    }

    /// Says that the list is cut, if it has fewer than `all` entries.
    pub fn cut_from(self, all: usize) -> Self {
        Self { note: format::cut(self.bars.len(), all), ..self }
    }

    /// The bar's length as a percentage of the longest.
    fn length(&self, bar: &Bar) -> f64 {
        100.0 * bar.size / self.bars.iter().fold(f64::MIN_POSITIVE, |max, bar| max.max(bar.size))
    }
}

impl Bar {
    pub fn plain(name: &str, figure: String, size: f64) -> Self {
        Self { name: format::visible(name), is_code: false, note: String::new(), figure, size }
    }

    pub fn code(name: &str, figure: String, size: f64) -> Self {
        Self { is_code: true, ..Self::plain(name, figure, size) }
    }

    pub fn with_note(self, note: String) -> Self {
        Self { note, ..self }
    }
}

impl ShapeRow {
    fn verdict(&self) -> String {
        match self.ttl {
            None => "No writes seen".into(),
            Some(ttl) if ttl.none > 0.0 => format!("{} without TTL", format::percent(ttl.none)),
            Some(ttl) if ttl.policy > 0.0 => format!("{} by policy", format::percent(ttl.policy)),
            Some(_) => "Set by the app".into(),
        }
    }
}
