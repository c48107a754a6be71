//! Keeps every line short enough for log shippers, which truncate at about 8 KB.

use serde::Serialize;
use serde_json::Value;

use super::{line::Line, seal::MAX_ADDED_BYTES};
use crate::observe::printable::printable_json;

/// The longest line. It leaves room for a syslog header within rsyslog's default of 8,096 bytes.
pub const MAX_LINE: usize = 7_680;
/// The longest record before the writer numbers and seals it.
pub const MAX_RECORD: usize = MAX_LINE - MAX_ADDED_BYTES;
/// The most that follows a list in its record.
const AFTER_LIST: usize = 70;

/// A record whose list may need several lines. Each line repeats the other fields, so that a search
/// for one key finds who sent it.
pub struct LongRecord<'a> {
    /// The `time` field, as JSON.
    pub time: &'a [u8],
    pub event: &'a str,
    /// The fields apart from the time, the event and the list, as JSON.
    pub fields: &'a [u8],
    pub list: &'a str,
}

impl LongRecord<'_> {
    /// Writes one record if the list fits in it, and `continued` records for the rest if not.
    pub fn write(
        &self,
        items: impl Iterator<Item = impl AsRef<[u8]>>,
        count: usize,
        out: &mut Vec<u8>,
    ) {
        let fixed =
            self.time.len() + self.fields.len() + r#","event":"continued","changes":["#.len();
        let room = MAX_RECORD.saturating_sub(fixed + AFTER_LIST).max(64);
        let (mut list, mut json, mut part) = (Vec::new(), Vec::new(), 1);
        for (index, item) in items.enumerate() {
            let mut rest = item.as_ref();
            loop {
                let taken = encode_start(rest, room, &mut json);
                if !list.is_empty() && list.len() + 1 + json.len() > room {
                    self.write_part(&mut part, &list, Some((count - index, false)), out);
                    list.clear();
                }
                list.extend((!list.is_empty()).then_some(b','));
                list.extend_from_slice(&json);
                rest = &rest[taken..];
                if rest.is_empty() {
                    break;
                }
                self.write_part(&mut part, &list, Some((count - index, true)), out);
                list.clear();
            }
        }
        self.write_part(&mut part, &list, None, out);
    }

    /// `more` is how many items follow, and whether the last one here is only the start of one.
    fn write_part(
        &self,
        part: &mut u64,
        list: &[u8],
        more: Option<(usize, bool)>,
        out: &mut Vec<u8>,
    ) {
        let mut line = Line(out);
        line.raw(self.time).word("event", if *part == 1 { self.event } else { "continued" });
        line.raw(self.fields);
        if !list.is_empty() {
            line.name(self.list).raw(b"[").raw(list).raw(b"]");
        }
        if *part > 1 || more.is_some() {
            line.number("part", *part);
        }
        if let Some((remaining, is_split)) = more {
            line.flag("more", true).flag("split", is_split);
            if matches!(self.list, "keys" | "shapes") {
                line.number("keys_omitted", remaining);
            }
        }
        line.end();
        *part += 1;
    }
}

/// The JSON of `value`, with its longest strings cut until it takes at most `room` bytes.
pub fn json_within(value: &impl Serialize, room: usize) -> String {
    let mut json = printable_json(value);
    if json.len() > room {
        let mut value = serde_json::to_value(value).unwrap_or_default();
        while json.len() > room
            && let Some(text) = longest_string(&mut value).filter(|text| text.len() > 16)
        {
            text.truncate(text.floor_char_boundary(text.len() / 2));
            text.push_str("...");
            json = printable_json(&value);
        }
    }
    json
}

fn longest_string(value: &mut Value) -> Option<&mut String> {
    match value {
        Value::String(text) => Some(text),
        Value::Array(items) => {
            items.iter_mut().filter_map(longest_string).max_by_key(|text| text.len())
        }
        Value::Object(fields) => {
            fields.values_mut().filter_map(longest_string).max_by_key(|text| text.len())
        }
        _ => None,
    }
}

/// Encodes as much of `item` as fits in `room` bytes of JSON, and returns how much that was.
fn encode_start(item: &[u8], room: usize, json: &mut Vec<u8>) -> usize {
    let mut length = item.len().min(room - 2);
    loop {
        // A cut inside a character would turn both pieces into hex.
        let is_inside = |at: &usize| item.get(*at).is_some_and(|byte| byte & 0xc0 == 0x80);
        length = (length.saturating_sub(3)..=length)
            .rfind(|at| !is_inside(at))
            .filter(|&at| at > 0)
            .unwrap_or(length);
        json.clear();
        Line(json).bytes(&item[..length]);
        if json.len() <= room {
            return length;
        }
        length = length * room / (json.len() + 16);
    }
}
