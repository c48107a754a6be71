//! The colours, numbers and lists that every text report uses.

use std::{
    io::{self, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use bstr::ByteSlice;
use humantime::format_duration;

use crate::observe::printable::is_printable;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const LABEL: Style = AnsiColor::Cyan.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Writes suggested `[[ttl]]` blocks under their heading, if there are any.
pub fn write_ttl_config(config: &str, out: &mut dyn Write) -> io::Result<()> {
    if config.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "{LABEL}Where those keys are a cache, paste this into the configuration{LABEL:#}"
    )?;
    writeln!(out, "{}", textwrap::indent(config, "  "))
}

/// `1 key`, `12,000 keys`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {}", grouped(count), noun_for(count, noun))
}

pub(super) fn noun_for(count: u64, noun: &str) -> String {
    if count == 1 { noun.into() } else { format!("{noun}s") }
}

/// `12,000`.
pub fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `45days 12h`. There is no larger unit, since humantime's month is not a whole number of days.
pub fn time_span(time: Duration) -> String {
    let days = time.as_secs() / (24 * 3600);
    let rest = time - Duration::from_hours(24 * days);
    match (days, rest.is_zero()) {
        (0, _) => format_duration(rest).to_string(),
        (_, true) => format!("{days}{}", noun_for(days, "day")),
        (_, false) => format!("{days}{} {}", noun_for(days, "day"), format_duration(rest)),
    }
}

/// A key as `redis-cli` reads it, in quotes if it needs them. A long one is cut.
pub fn quoted(key: &[u8]) -> String {
    const SHOWN_KEY_BYTES: usize = 512;
    let mut shown = String::new();
    for (start, end, character) in key[..key.len().min(SHOWN_KEY_BYTES)].char_indices() {
        let is_text = !character.is_ascii() && character != char::REPLACEMENT_CHARACTER;
        match is_text && is_printable(character) {
            true => shown.push(character),
            false => shown += &key[start..end].escape_ascii().to_string(),
        }
    }
    let is_bare = !key.is_empty() && !shown.contains([' ', '\\']);
    let rest = if key.len() > SHOWN_KEY_BYTES { "..." } else { "" };
    if is_bare { shown + rest } else { format!("\"{shown}\"{rest}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_time_is_given_in_days() {
        let spans = [0, 5, 24, 45 * 24, 400 * 24 + 12].map(Duration::from_hours).map(time_span);
        assert_eq!(spans, ["0s", "5h", "1day", "45days", "400days 12h"]);
    }

    #[test]
    fn only_what_is_not_printable_text_is_escaped() {
        let keys: [&[u8]; 4] =
            ["café:42".as_bytes(), "订单 7".as_bytes(), "a\u{202e}".as_bytes(), b"caf\xe9\n"];
        assert_eq!(
            keys.map(quoted),
            ["café:42", "\"订单 7\"", r#""a\xe2\x80\xae""#, r#""caf\xe9\n""#]
        );
    }
}
