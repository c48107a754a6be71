//! Writes the JSON of a record directly, since serde would cost several times as much per command.

use std::time::SystemTime;

use crate::observe::printable::printable_json;

/// Appends fields to a record. Field names are not escaped.
pub struct Line<'a>(pub &'a mut Vec<u8>);

impl<'a> Line<'a> {
    /// Starts a record, apart from the version, number and instance that the writer puts in front.
    pub fn begin(out: &'a mut Vec<u8>, time: SystemTime, event: &str) -> Self {
        let mut line = Self(out);
        line.time("time", time).word("event", event);
        line
    }

    #[inline(always)]
    pub fn raw(&mut self, json: &[u8]) -> &mut Self {
        self.0.extend_from_slice(json);
        self
    }

    #[inline(always)]
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.raw(b",\"").raw(name.as_bytes()).raw(b"\":")
    }

    #[inline(always)]
    pub fn number(&mut self, name: &str, number: impl itoa::Integer) -> &mut Self {
        self.name(name).raw(itoa::Buffer::new().format(number).as_bytes())
    }

    /// For text of our own, which needs no escapes.
    #[inline(always)]
    pub fn word(&mut self, name: &str, word: &str) -> &mut Self {
        self.name(name).raw(b"\"").raw(word.as_bytes()).raw(b"\"")
    }

    pub fn text(&mut self, name: &str, text: impl AsRef<[u8]>) -> &mut Self {
        self.name(name).bytes(text.as_ref())
    }

    /// For a name or a reason, which is cut so that the other fields of a record still fit in a line.
    pub fn short(&mut self, name: &str, text: &str) -> &mut Self {
        self.name(name).short_value(text)
    }

    pub fn short_value(&mut self, mut text: &str) -> &mut Self {
        const MAX_JSON: usize = 512;
        let start = self.0.len();
        text = &text[..text.floor_char_boundary(MAX_JSON - 2)];
        while self.bytes(text.as_bytes()).0.len() - start > MAX_JSON {
            self.0.truncate(start);
            text = &text[..text.floor_char_boundary(text.len() * 3 / 4)];
        }
        self
    }

    pub fn optional(&mut self, name: &str, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.short(name, text),
            None => self,
        }
    }

    /// A field that is left out unless it is true.
    #[inline(always)]
    pub fn flag(&mut self, name: &str, is_set: bool) -> &mut Self {
        if is_set { self.name(name).raw(b"true") } else { self }
    }

    pub fn time(&mut self, name: &str, time: SystemTime) -> &mut Self {
        let time = humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH));
        self.word(name, &time.to_string())
    }

    /// A string if the bytes are UTF-8, and otherwise `{"hex":"..."}`.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        if are_plain(bytes) {
            self.raw(b"\"").raw(bytes).raw(b"\"")
        } else if let Ok(text) = str::from_utf8(bytes) {
            self.raw(printable_json(&text).as_bytes())
        } else {
            self.raw(b"{\"hex\":\"").raw(hex::encode(bytes).as_bytes()).raw(b"\"}")
        }
    }

    #[inline(always)]
    pub fn end(&mut self) {
        self.raw(b"}\n");
    }
}

pub fn count_lines(records: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', records).count() as u64
}

/// Whether the bytes need no escape. It checks eight at a time, the last of them perhaps twice.
#[inline(always)]
fn are_plain(bytes: &[u8]) -> bool {
    let is_plain = |&byte: &u8| (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\');
    let check = |chunk: &[u8; 8]| chunk.iter().fold(true, |plain, byte| plain & is_plain(byte));
    match bytes.last_chunk() {
        Some(last) => check(last) && bytes.as_chunks().0.iter().all(check),
        None => bytes.iter().all(is_plain),
    }
}
