//! Reads and writes the plain values of the configuration: words, numbers, sizes and times.

use std::{
    fmt::Display,
    num::NonZeroU32,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use chrono::{DateTime, Utc};
use secrecy::SecretString;

use super::{Mistake, table::Parsed};
use crate::{
    guard::{Action, Mode, Rate, RateUnit, Share, Value},
    session::AuditLevel,
};

/// The words that a field takes, and what each stands for.
pub struct Words<T: 'static>(pub &'static str, pub &'static [(&'static str, T)]);

pub const MODES: Words<Mode> =
    Words("mode", &[("enforce", Mode::Enforce), ("observe", Mode::Observe)]);
pub const SHARES: Words<Share> =
    Words("choice", &[("off", Share::Off), ("reads", Share::Reads), ("all", Share::All)]);
pub const AUDIT_LEVELS: Words<AuditLevel> = Words(
    "level",
    &[("findings", AuditLevel::Findings), ("writes", AuditLevel::Writes), ("all", AuditLevel::All)],
);
/// Whether the audit log records shapes.
pub const AUDIT_KEYS: Words<bool> = Words("choice", &[("full", false), ("shape", true)]);

pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
pub(super) const TERABYTE: u64 = 1 << 40;

impl<T: Copy + PartialEq> Words<T> {
    pub fn parse(&self, text: &str) -> Parsed<T> {
        choose(self.0, text, self.1)
    }

    pub fn name(&self, value: T) -> &'static str {
        self.1.iter().find(|word| word.1 == value).map_or("", |word| word.0)
    }
}

/// A size in the largest unit that writes it exactly.
pub fn show_size(bytes: u64) -> String {
    let exact = |&(_, shift): &(&str, u32)| bytes > 0 && bytes.trailing_zeros() >= shift;
    let (unit, shift) =
        [("gb", 30), ("mb", 20), ("kb", 10)].into_iter().find(exact).unwrap_or(("b", 0));
    format!("{}{unit}", bytes >> shift)
}

/// A rule's setting as one would write it, without quotes.
pub fn show_value(value: Value) -> String {
    match value {
        Value::Count(count) => count.to_string(),
        Value::Bytes(bytes) => show_size(bytes),
        Value::Percent(percent) => format!("{percent}%"),
        Value::Time(time) => humantime::format_duration(time).to_string(),
        Value::Rate(rate) => rate.to_string(),
    }
}

pub fn workers(text: &str) -> Parsed<usize> {
    number(text, 1..=1024)
}

/// A rule's setting, of the same type as its default.
pub(super) fn value_like(default: Value, text: &str) -> Parsed<Value> {
    Ok(match default {
        Value::Count(_) => Value::Count(number(text, 1..=u64::from(u32::MAX))?),
        Value::Bytes(_) => Value::Bytes(size(text, 1..=TERABYTE)?),
        Value::Percent(_) => Value::Percent(number(text.trim().trim_end_matches('%'), 1..=100)?),
        Value::Time(_) => Value::Time(time(text, 30 * DAY)?),
        Value::Rate(_) => Value::Rate(rate(text)?),
    })
}

pub(super) fn choose<T: Copy>(kind: &str, text: &str, words: &[(&str, T)]) -> Parsed<T> {
    let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found
        .map(|&(_, value)| value)
        .ok_or_else(|| Mistake::unknown(kind, text, words.iter().map(|&(word, _)| word)))
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(Mistake::new("expected true or false")),
    }
}

/// Text that is shown in logs and replies, and so must be one line.
pub(super) fn line(text: &str) -> Parsed<String> {
    match text.trim() {
        "" => Err(Mistake::new("this must not be empty")),
        text if text.contains(char::is_control) => Err(Mistake::new("this must be one line")),
        text => Ok(text.to_owned()),
    }
}

/// A name that goes into error replies and metric labels.
pub fn name(text: &str) -> Parsed<String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain && (1..=64).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(Mistake::new("expected 1 to 64 letters, digits, dashes, dots or underscores"))
    }
}

/// One of the `names` that the file's `[[kind]]` entries define.
pub(super) fn defined(kind: &str, text: &str, names: &[String]) -> Parsed<String> {
    let found = names.iter().find(|name| *name == text.trim());
    found.cloned().ok_or_else(|| undefined(kind, text, names))
}

pub(super) fn undefined(kind: &str, text: &str, names: &[String]) -> Mistake {
    let unknown = Mistake::unknown(kind, text, names.iter().map(String::as_str));
    if names.is_empty() { unknown.help(format!("the file has no [[{kind}]]")) } else { unknown }
}

pub(super) fn secret(text: &str) -> Parsed<SecretString> {
    line(text).map(|_| text.into())
}

pub(super) fn database(text: &str) -> Parsed<u32> {
    number(text, 0..=i32::MAX as u32)
}

pub(super) fn number<T>(text: &str, range: RangeInclusive<T>) -> Parsed<T>
where
    T: FromStr + PartialOrd + Display,
{
    text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        Mistake::new(format!("expected a whole number from {} to {}", range.start(), range.end()))
    })
}

/// Reads as redis.conf does: `1k` is 1,000 bytes and `1kb` is 1,024.
pub fn size(text: &str, range: RangeInclusive<u64>) -> Parsed<u64> {
    let not_a_size = || Mistake::new("expected a size").help(r#"write "512kb", "64mb" or "2gb""#);
    let text = text.trim().to_ascii_lowercase();
    let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u32 = match unit {
        "" | "b" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "kb" | "kib" => 1 << 10,
        "mb" | "mib" => 1 << 20,
        "gb" | "gib" => 1 << 30,
        _ => return Err(not_a_size()),
    };
    let bytes = amount.trim().parse::<f64>().map_err(|_| not_a_size())? * f64::from(unit);
    Some(bytes as u64).filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        let (least, most) = (show_size(*range.start()), show_size(*range.end()));
        Mistake::new(format!("expected a size from {least} to {most}"))
    })
}

/// A time with its unit, from a millisecond to `longest`.
pub fn time(text: &str, longest: Duration) -> Parsed<Duration> {
    const EXAMPLES: &str = r#"write "100ms", "30s", "5m", "12h" or "7d""#;
    if text.trim().parse::<f64>().is_ok_and(|number| number > 0.0) {
        return Err(Mistake::new("this time needs a unit").help(EXAMPLES));
    }
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        let ambiguous = Mistake::new("`M` could mean minutes or months");
        return Err(ambiguous.help("write `min` or `months`"));
    }
    let time = humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| Mistake::new("expected a time").help(EXAMPLES))?;
    if time < Duration::from_millis(1) || time > longest {
        let longest = humantime::format_duration(longest);
        return Err(Mistake::new(format!("expected a time from 1ms to {longest}")));
    }
    Ok(time)
}

pub(super) fn rate(text: &str) -> Parsed<Rate> {
    rate_of(text, |count| number(count, NonZeroU32::MIN..=NonZeroU32::MAX))
}

/// A rate of commands, or of bytes as in `5mb/s`.
pub(super) fn rate_with_unit(text: &str) -> Parsed<(Rate, RateUnit)> {
    if !text.split('/').take(1).any(|amount| amount.trim_end().ends_with(['b', 'B'])) {
        return Ok((rate(text)?, RateUnit::Commands));
    }
    let bytes = |amount: &str| size(amount, 1..=3 << 30).map(|bytes| bytes as u32);
    let rate = rate_of(text, |amount| Ok(bytes(amount)?.try_into().unwrap_or(NonZeroU32::MIN)))?;
    Ok((rate, RateUnit::Bytes))
}

fn rate_of(text: &str, amount: impl Fn(&str) -> Parsed<NonZeroU32>) -> Parsed<Rate> {
    let (count, period) = text.split_once('/').ok_or_else(|| {
        Mistake::new("expected a rate").help(r#"write "10/s", "600/min" or "100/10s""#)
    })?;
    let period = period.trim();
    let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
    Ok(Rate { count: amount(count)?, period: time(&format!("{one}{period}"), 30 * DAY)? })
}

/// A date and time with its offset, since the file may be read in any time zone.
pub(super) fn date_time(text: &str) -> Parsed<DateTime<Utc>> {
    let parsed = DateTime::parse_from_rfc3339(text.trim())
        .or_else(|_| DateTime::parse_from_str(text.trim(), "%Y-%m-%dT%H:%M%#z"));
    parsed.map(Into::into).map_err(|_| {
        Mistake::new("expected a date, a time and a time zone")
            .help("write 2027-01-02T15:00:00Z, or 2027-01-02T16:00:00+01:00")
    })
}

/// `off`, or one of the `allowed` actions.
pub(super) fn action(text: &str, allowed: &[Action]) -> Parsed<Action> {
    let words = |actions: &[Action]| -> Vec<_> {
        [Action::Off].iter().chain(actions).map(|&action| (action.as_str(), action)).collect()
    };
    let all = words(&[Action::Warn, Action::Delay, Action::Rewrite, Action::Block]);
    let allowed = words(allowed);
    choose("action", text, &allowed).map_err(|unknown| {
        let Ok(action) = choose("action", text, &all) else { return unknown };
        let names: Vec<_> = allowed.iter().map(|&(name, _)| name).collect();
        Mistake::new(format!("this rule cannot {action}"))
            .help(format!("its actions are: {}", names.join(", ")))
    })
}

/// A relative path starts at `folder`.
pub fn file(text: &str, folder: &Path) -> Parsed<PathBuf> {
    let path = line(text).map_err(|_| Mistake::new("expected the path of a file"))?;
    Ok(folder.join(path))
}

/// Whether the path is `-`, which stands for stdin or stdout.
pub fn is_stdio(path: &Path) -> bool {
    path == Path::new("-")
}
