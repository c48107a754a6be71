//! Looks into a reply without decoding it.

use redis_protocol::resp2::types::OwnedFrame;

use super::{ReplyScanner, parse_integer};

/// A reply, or the start of one that was too long to keep.
#[derive(Debug, Clone, Copy)]
pub struct Reply<'a> {
    bytes: &'a [u8],
    /// The whole reply's length in bytes.
    pub size: usize,
    /// How many values it holds at any depth, apart from itself.
    pub element_count: u64,
}

impl<'a> Reply<'a> {
    /// A whole frame whose elements nobody counted.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::measured(bytes, bytes.len(), 0)
    }

    pub fn measured(start: &'a [u8], size: usize, element_count: u64) -> Self {
        Self { bytes: start, size, element_count }
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn is_error(&self) -> bool {
        matches!(self.bytes, [b'-' | b'!', ..])
    }

    #[inline]
    pub fn is_nil(&self) -> bool {
        matches!(self.bytes, [b'_', ..] | [b'$' | b'*', b'-', ..])
    }

    pub fn is_queued(&self) -> bool {
        self.bytes == b"+QUEUED\r\n"
    }

    pub fn is_unknown_command(&self) -> bool {
        self.bytes.starts_with(b"-ERR unknown command")
    }

    /// Whether the server runs no command at the moment, and soon may.
    pub fn is_unavailable(&self) -> bool {
        matches!(self.error_code(), Some(b"BUSY" | b"LOADING" | b"MASTERDOWN"))
    }

    /// An error's first word, such as `WRONGTYPE`.
    #[inline]
    pub fn error_code(&self) -> Option<&'a [u8]> {
        self.line(b"-")?.split(|&byte| byte == b' ').next()
    }

    /// An error's whole text, or nothing.
    pub fn error_text(&self) -> String {
        String::from_utf8_lossy(self.line(b"-").unwrap_or_default()).into()
    }

    pub fn integer(&self) -> Option<i64> {
        parse_integer(self.line(b":")?)
    }

    /// The payload of a bulk string, or the text of a verbatim one.
    pub fn bulk(&self) -> Option<&'a [u8]> {
        let header = self.line(b"$=")?;
        let length = usize::try_from(parse_integer(header)?).ok()?;
        let format = if self.bytes[0] == b'=' { "txt:".len() } else { 0 };
        self.bytes.get(header.len() + 3..)?.get(format..length)
    }

    /// The length in the header of an array, set or push.
    pub fn array_length(&self) -> Option<usize> {
        parse_integer(self.line(b"*~>")?)?.try_into().ok()
    }

    /// The elements of an array, set or push, or the keys and values of a map in turn.
    pub fn elements(&self) -> impl Iterator<Item = Reply<'a>> + use<'a> {
        let body = self.line(b"*~>%").and_then(|header| self.bytes.get(header.len() + 3..));
        let mut rest = body.unwrap_or_default();
        let mut scanner = ReplyScanner::default();
        std::iter::from_fn(move || {
            let length = scanner.scan(rest).ok()??;
            rest.split_off(..length).map(Reply::new)
        })
    }

    /// A value of a map, or of an array that lists names and values in turn.
    pub fn field(&self, name: &str) -> Option<Reply<'a>> {
        let mut elements = self.elements();
        std::iter::from_fn(|| elements.next().zip(elements.next()))
            .find(|(found, _)| found.bulk() == Some(name.as_bytes()))
            .map(|(_, value)| value)
    }

    /// A field of the reply to INFO.
    pub fn info_field(&self, name: &str) -> Option<&'a str> {
        let mut lines = str::from_utf8(self.bulk()?).ok()?.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// The reply as RESP2 would give it, so that its reader need not know the client's protocol.
    pub fn decode(&self) -> OwnedFrame {
        self.decode_within(16)
    }

    fn decode_within(&self, depth: u8) -> OwnedFrame {
        match self.bytes.first() {
            _ if self.is_nil() || depth == 0 => OwnedFrame::Null,
            Some(b'-') => OwnedFrame::Error(self.error_text()),
            Some(b'*' | b'~' | b'%') => OwnedFrame::Array(
                self.elements().map(|value| value.decode_within(depth - 1)).collect(),
            ),
            _ if let Some(number) = self.integer() => OwnedFrame::Integer(number),
            _ if let Some(text) = self.line(b"+") => OwnedFrame::SimpleString(text.into()),
            _ => self
                .bulk()
                .or(self.line(b",(#"))
                .map_or(OwnedFrame::Null, |text| OwnedFrame::BulkString(text.into())),
        }
    }

    /// The first line without its type byte, if that is one of `kinds`.
    #[inline]
    fn line(&self, kinds: &[u8]) -> Option<&'a [u8]> {
        let (kind, rest) = self.bytes.split_first()?;
        kinds.contains(kind).then(|| rest.split(|&byte| byte == b'\r').next())?
    }
}
