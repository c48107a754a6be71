//! Times in JSON, for `#[serde(with = "rfc3339")]`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{
    Deserializer, Serializer,
    de::{Error, Visitor},
};

/// The nearest time from 1970 to 9999. Formatting any other time would panic.
pub fn clamp(time: SystemTime) -> SystemTime {
    const END_OF_9999: Duration = Duration::from_millis(253_402_300_799_999);
    time.clamp(UNIX_EPOCH, UNIX_EPOCH + END_OF_9999)
}

pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}

pub fn serialize_option<S: Serializer>(
    time: &Option<SystemTime>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => serialize(time, serializer),
        None => serializer.serialize_none(),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
    deserializer.deserialize_str(TimeVisitor)
}

/// Parses the text in place, which spares a report one allocation for each record.
struct TimeVisitor;

impl Visitor<'_> for TimeVisitor {
    type Value = SystemTime;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an RFC 3339 time")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<SystemTime, E> {
        // The first parser is fast but takes only UTC, and a log stack may have changed the offset.
        let time = humantime::parse_rfc3339(text)
            .or_else(|_| chrono::DateTime::parse_from_rfc3339(text).map(SystemTime::from))
            .map_err(E::custom)?;
        if clamp(time) == time { Ok(time) } else { Err(E::custom("not a time from 1970 to 9999")) }
    }
}
