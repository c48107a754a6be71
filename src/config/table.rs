//! Reads TOML tables field by field, keeping the place of every value for diagnostics.
//!
//! Values reach their parsers as text, so `db = 3` and `db = "3"` mean the same, and flags share
//! the parsers. A field that no parser has read is reported as unknown.

use std::ops::Range;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{Mistake, diagnostic::nearest};

pub type Parsed<T> = Result<T, Mistake>;

pub struct TomlTable<'a> {
    entries: &'a DeTable<'a>,
    /// The dotted name, with a final dot unless this is the top level.
    path: String,
    span: Range<usize>,
    known_fields: Vec<&'static str>,
}

/// Parses `text` and hands its top level to `read`.
pub fn read_document<T>(text: &str, read: impl FnOnce(&mut TomlTable) -> Parsed<T>) -> Parsed<T> {
    let document = DeTable::parse(text).map_err(|error| syntax_mistake(text, &error))?;
    TomlTable::visit(document.get_ref(), String::new(), 0..0, read)
}

impl<'a> TomlTable<'a> {
    pub fn get<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        self.field(name).map(|value| scalar(name, value, parse)).transpose()
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.get(name).is_some()
    }

    /// The number of `[[name]]` entries.
    pub fn count(&self, name: &str) -> usize {
        self.entries
            .get(name)
            .and_then(|value| value.get_ref().as_array())
            .map_or(0, |list| list.len())
    }

    pub fn require<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Parsed<T> {
        self.get(name, parse)?.ok_or_else(|| self.missing(name))
    }

    /// Replaces `setting` if the field is there.
    pub fn set<T>(
        &mut self,
        name: &'static str,
        setting: &mut T,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Parsed<()> {
        if let Some(value) = self.get(name, parse)? {
            *setting = value;
        }
        Ok(())
    }

    /// One value or a list of them. Empty only if the field is absent.
    pub fn list<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let Some(value) = self.field(name) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list);
        if items.is_empty() {
            let empty = Mistake::new(format!("`{name}` is an empty list"));
            return Err(self.locate(name, empty.help("give it a value, or leave the field out")));
        }
        items.iter().map(|item| scalar(name, item, &parse)).collect()
    }

    /// Reads `[name]`.
    pub fn section<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut TomlTable) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        let Some(value) = self.field(name) else { return Ok(None) };
        let path = format!("{}{name}", self.path);
        let Some(entries) = value.get_ref().as_table() else {
            let mistake = Mistake::new(format!("`{name}` must be a table"));
            return Err(self.locate(name, mistake.help(format!("put its fields under [{path}]"))));
        };
        TomlTable::visit(entries, path + ".", value.span(), read).map(Some)
    }

    /// Reads each `[[name]]`.
    pub fn each(
        &mut self,
        name: &'static str,
        mut read: impl FnMut(&mut TomlTable) -> Parsed<()>,
    ) -> Parsed<()> {
        let Some(value) = self.field(name) else { return Ok(()) };
        let not_entries = || {
            let mistake = Mistake::new(format!("`{name}` must be a list of entries"));
            self.locate(
                name,
                mistake.help(format!("start each with [[{name}]], in double brackets")),
            )
        };
        value.get_ref().as_array().ok_or_else(not_entries)?.iter().try_for_each(|entry| {
            let entries = entry.get_ref().as_table().ok_or_else(not_entries)?;
            TomlTable::visit(entries, format!("{name}."), entry.span(), &mut read)
        })
    }

    /// Gives a mistake the position of a field, or of the table if it has no such field.
    pub fn locate(&self, name: &str, mistake: Mistake) -> Mistake {
        mistake.at(Some(self.entries.get(name).map_or(self.span.clone(), Spanned::span)))
    }

    /// The error for a required field that is absent. It names a misspelling if there is one.
    pub fn missing(&self, name: &'static str) -> Mistake {
        match self.unknown_fields().find(|(key, _)| nearest(key, [name]).is_some()) {
            Some((key, span)) => Mistake::unknown("field", key, [name]).at(Some(span)),
            None => self.locate(name, Mistake::new(format!("`{name}` is missing"))),
        }
    }

    /// Fails on the first field that no parser has read. Every table ends with this check.
    pub fn reject_unknown_fields(&self) -> Parsed<()> {
        let Some((key, span)) = self.unknown_fields().min_by_key(|(_, span)| span.start) else {
            return Ok(());
        };
        let kind = if self.path == "rules." { "rule" } else { "field" };
        let mistake = Mistake::unknown(kind, key, self.known_fields.iter().copied()).at(Some(span));
        if !self.path.is_empty() && TOP_LEVEL.contains(&key) {
            return Err(mistake.help(format!("move `{key}` above the first [table] of the file")));
        }
        Err(mistake.hiding_value(nearest(key, self.known_fields.iter().copied()).is_none()))
    }

    fn visit<T>(
        entries: &'a DeTable<'a>,
        path: String,
        span: Range<usize>,
        read: impl FnOnce(&mut TomlTable) -> Parsed<T>,
    ) -> Parsed<T> {
        let mut table = Self { entries, path, span, known_fields: Vec::new() };
        let value = read(&mut table)?;
        table.reject_unknown_fields().map(|()| value)
    }

    fn field(&mut self, name: &'static str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.known_fields.push(name);
        self.entries.get(name)
    }

    fn unknown_fields(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let keys = self.entries.keys().map(|key| (&**key.get_ref(), key.span()));
        keys.filter(|(key, _)| !self.known_fields.contains(key))
    }
}

/// Top-level fields. Written at the end of a file, they become part of its last table by mistake.
const TOP_LEVEL: &[&str] = &[
    "listen",
    "upstream",
    "mode",
    "workers",
    "share",
    "protected_mode",
    "proxy_protocol",
    "reuse_port",
];

/// Text pasted from a web page or a word processor may hold characters that look like plain ones.
fn syntax_mistake(text: &str, error: &toml::de::Error) -> Mistake {
    let mistake = Mistake::new(format!("not valid TOML: {}", error.message())).at(error.span());
    let is_lookalike = |c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’".contains(*c));
    let (before, after) =
        text.split_at(text.floor_char_boundary(error.span().unwrap_or(0..0).start));
    let line_start = before.rsplit('\n').take(1);
    match line_start.chain(after.lines().take(1)).flat_map(str::chars).find(is_lookalike) {
        Some(c) => mistake.help(format!("retype U+{:04X} as a plain space or quote", u32::from(c))),
        None => mistake,
    }
}

fn scalar<T>(
    name: &str,
    value: &Spanned<DeValue>,
    parse: impl FnOnce(&str) -> Parsed<T>,
) -> Parsed<T> {
    let parsed = match value.get_ref() {
        DeValue::String(text) => parse(text),
        DeValue::Integer(number) => parse(&number.to_string()),
        DeValue::Float(number) => parse(number.as_str()),
        DeValue::Boolean(flag) => parse(&flag.to_string()),
        DeValue::Datetime(time) => parse(&time.to_string()),
        other => Err(Mistake::new(format!(
            "`{name}` takes text or a number, and this is a TOML {}",
            other.type_str()
        ))),
    };
    parsed.map_err(|mistake| mistake.at(Some(value.span())))
}
