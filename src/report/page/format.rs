//! Numbers, times and untrusted text, as people read them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, SystemTime},
};

use crate::{
    observe::{Sender, printable},
    report::style::{grouped, noun_for, time_span},
};

/// `950`, `9,500`, `95.0k`, `9.50M`.
pub fn count(number: u64) -> String {
    match number {
        0..10_000 => grouped(number),
        10_000..999_500 => three_digits(number as f64 / 1e3) + "k",
        999_500..999_500_000 => three_digits(number as f64 / 1e6) + "M",
        _ => three_digits(number as f64 / 1e9) + "B",
    }
}

/// `1 rule`, `95.0k commands`.
pub fn plural(number: u64, noun: &str) -> String {
    format!("{} {}", count(number), noun_for(number, noun))
}

/// `950 B`, `9.5 KB`, `161 MB`, in the configuration's units of 1024.
pub fn bytes(number: u64) -> String {
    let (mut size, mut unit) = (number as f64, "B");
    for larger in ["KB", "MB", "GB", "TB"] {
        if size >= 999.5 {
            (size, unit) = (size / 1024.0, larger);
        }
    }
    format!("{} {unit}", trimmed(size))
}

/// Says that a list shows only some of its entries. Empty if it shows them all.
pub fn cut(shown: usize, all: usize) -> String {
    if all > shown {
        format!("The first {shown} of {}.", grouped(all as u64))
    } else {
        String::new()
    }
}

pub fn rate(per_second: f64) -> String {
    match per_second {
        ..=0.0 | 9.95.. => count(per_second.round() as u64),
        ..0.05 => "<0.1".into(),
        _ => ((per_second * 10.0).round() / 10.0).to_string(),
    }
}

/// Says 0% and 100% only when that is exact.
pub fn percent(share: f64) -> String {
    match share {
        0.000_001..0.01 => "<1%".into(),
        0.995..0.999_999 => ">99%".into(),
        _ => format!("{:.0}%", share * 100.0),
    }
}

pub fn latency(seconds: f64) -> String {
    match seconds {
        ..0.000_999_5 => format!("{:.0} µs", seconds * 1e6),
        ..0.999_5 => trimmed(seconds * 1e3) + " ms",
        _ => trimmed(seconds) + " s",
    }
}

pub fn duration(seconds: f64) -> String {
    time_span(Duration::from_millis((seconds * 1e3).round() as u64))
}

/// The time that has passed, in its largest unit.
pub fn age(time: SystemTime, now: SystemTime) -> String {
    match now.duration_since(time).unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub fn ago(time: SystemTime, now: SystemTime) -> String {
    let is_recent = now.duration_since(time).unwrap_or_default().as_secs() < 3;
    if is_recent { "just now".into() } else { age(time, now) + " ago" }
}

pub fn utc(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}

pub fn visible(text: &str) -> String {
    printable(text).to_string()
}

/// The best name for a sender, and the rest of what is known about it.
pub fn sender(sender: &Sender) -> (String, String) {
    let mut facts = [
        sender.service.as_deref().map(visible),
        sender.name.as_deref().map(visible),
        sender.ip.map(|ip| ip.to_string()),
        sender.named_user().map(|user| format!("user {}", visible(user))),
        sender.library.as_deref().map(visible),
    ]
    .into_iter()
    .flatten();
    let name = facts.next().unwrap_or_else(|| "unnamed client".into());
    let endpoint = sender.endpoint.as_deref().map(|endpoint| format!("on {}", visible(endpoint)));
    (name, facts.chain(endpoint).collect::<Vec<_>>().join(" · "))
}

/// The name and the value of the dashboard's filter that shows this sender's findings.
pub fn sender_filter(sender: &Sender) -> Option<(&'static str, String)> {
    match (&sender.service, &sender.name) {
        (Some(service), _) => Some(("service", service.to_string())),
        (None, Some(name)) => Some(("client", name.to_string())),
        (None, None) => sender.ip.map(|ip| ("client", ip.to_string())),
    }
}

pub fn sender_link(sender: &Sender) -> Option<String> {
    sender_filter(sender).map(|(filter, value)| link(filter, &value))
}

/// The relative address of the dashboard with this filter.
pub fn link(filter: &str, value: &str) -> String {
    let value: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
    format!("?{filter}={value}")
}

/// An element id that stays the same for as long as `identity` does.
pub fn id(identity: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn three_digits(number: f64) -> String {
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    format!("{number:.decimals$}")
}

fn trimmed(number: f64) -> String {
    let digits = three_digits(number);
    digits.parse::<f64>().map_or(digits, |number| number.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_keeps_to_its_unit_and_shows_0_or_100_percent_only_if_exact() {
        assert_eq!(
            [999, 1005, 10_000, 999_499, 999_500, 12_345_678_901].map(count),
            ["999", "1,005", "10.0k", "999k", "1.00M", "12.3B"]
        );
        assert_eq!([999, 1023, 9728, 161 << 20].map(bytes), ["999 B", "1 KB", "9.5 KB", "161 MB"]);
        assert_eq!([0.0, 0.01, 2.54, 9.96].map(rate), ["0", "<0.1", "2.5", "10"]);
        assert_eq!(
            [0.0, 0.004, 0.5, 0.999, 1.0].map(percent),
            ["0%", "<1%", "50%", ">99%", "100%"]
        );
        assert_eq!(
            [0.000_12, 0.000_999_9, 0.012_34, 2.5].map(latency),
            ["120 µs", "1 ms", "12.3 ms", "2.5 s"]
        );
    }
}
