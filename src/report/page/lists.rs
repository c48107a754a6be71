//! Rankings of commands, clients, keys and key shapes.

use std::hash::Hash;

use askama::Template;

use super::format;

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
    /// A shell command under the note.
    pub command: &'static str,
}

pub struct Bar {
    id: Option<String>,
    name: String,
    is_code: bool,
    link: Option<String>,
    note: String,
    figure: String,
    size: f64,
}

impl BarList {
    pub fn new(id: &'static str, title: &'static str, unit: &'static str, bars: Vec<Bar>) -> Self {
        Self { id, title, unit, empty: "None.", bars, note: String::new(), command: "" }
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
        let name = format::visible(name);
        Self { id: None, name, is_code: false, link: None, note: String::new(), figure, size }
    }

    pub fn code(name: &str, figure: String, size: f64) -> Self {
        Self { is_code: true, ..Self::plain(name, figure, size) }
    }

    pub fn with_note(self, note: String) -> Self {
        Self { note, ..self }
    }

    pub fn with_link(self, link: Option<String>) -> Self {
        Self { link, ..self }
    }

    /// Lets a live page follow the bar when its rank changes.
    pub fn with_identity(self, identity: impl Hash) -> Self {
        Self { id: Some(format::id(identity)), ..self }
    }
}
