//! RESP, written without the proxy's code.

use std::borrow::Cow;

pub enum Reply {
    Nothing,
    Status(&'static str),
    Error(Cow<'static, str>),
    Integer(i64),
    Bulk(String),
    /// A verbatim string in RESP3.
    Text(String),
    Nil,
    NilArray,
    Array(Vec<Reply>),
    /// Only the header. The elements are sent one at a time.
    ArrayOf(usize),
    Map(Vec<(&'static str, Reply)>),
    Push(Vec<Reply>),
}

impl Reply {
    pub const OK: Self = Self::Status("OK");

    pub fn error(text: impl Into<Cow<'static, str>>) -> Self {
        Self::Error(text.into())
    }

    pub fn bulk(text: &str) -> Self {
        Self::Bulk(text.into())
    }

    pub fn bulk_or_nil(text: Option<impl Into<String>>) -> Self {
        text.map_or(Self::Nil, |text| Self::Bulk(text.into()))
    }

    pub fn encode(&self, is_resp3: bool, out: &mut Vec<u8>) {
        match self {
            Self::Nothing => {}
            Self::Status(text) => line(b'+', text, out),
            Self::Error(text) => line(b'-', text, out),
            Self::Integer(number) => header(b':', *number, out),
            Self::Text(text) if is_resp3 => blob(b'=', &format!("txt:{text}"), out),
            Self::Bulk(text) | Self::Text(text) => blob(b'$', text, out),
            Self::Nil | Self::NilArray if is_resp3 => line(b'_', "", out),
            Self::Nil => header(b'$', -1, out),
            Self::NilArray => header(b'*', -1, out),
            Self::ArrayOf(length) => header(b'*', *length, out),
            Self::Array(elements) | Self::Push(elements) => {
                let is_push = is_resp3 && matches!(self, Self::Push(_));
                header(if is_push { b'>' } else { b'*' }, elements.len(), out);
                elements.iter().for_each(|element| element.encode(is_resp3, out));
            }
            Self::Map(fields) => {
                match is_resp3 {
                    true => header(b'%', fields.len(), out),
                    false => header(b'*', fields.len() * 2, out),
                }
                for (name, value) in fields {
                    blob(b'$', name, out);
                    value.encode(is_resp3, out);
                }
            }
        }
    }
}

/// Appends a command, whose words are separated by spaces, as canonical RESP.
pub fn encode(command: &str, out: &mut Vec<u8>) {
    let words = || command.split_terminator(' ');
    header(b'*', words().count(), out);
    words().for_each(|word| blob(b'$', word, out));
}

/// The words of the first request and its length, once it is whole. Panics unless it is canonical.
pub fn parse(bytes: &[u8]) -> Option<(Vec<&str>, usize)> {
    let mut rest = bytes;
    let count = take_length(b'*', &mut rest)?;
    let mut words = Vec::with_capacity(count);
    for _ in 0..count {
        let length = take_length(b'$', &mut rest)?;
        let word = rest.split_off(..length + 2)?.strip_suffix(b"\r\n");
        words.push(str::from_utf8(word.expect("only canonical RESP goes upstream")).unwrap());
    }
    Some((words, bytes.len() - rest.len()))
}

fn take_length(kind: u8, bytes: &mut &[u8]) -> Option<usize> {
    let line = bytes.split_off(..=bytes.iter().position(|&byte| byte == b'\n')?)?;
    match line {
        [first, digits @ .., b'\r', b'\n']
            if *first == kind
                && matches!(digits, [b'0'] | [b'1'..=b'9', ..])
                && digits.iter().all(u8::is_ascii_digit) =>
        {
            Some(digits.iter().fold(0, |number, digit| number * 10 + usize::from(digit - b'0')))
        }
        _ => panic!("only canonical RESP goes upstream, and not {}", line.escape_ascii()),
    }
}

fn blob(kind: u8, text: &str, out: &mut Vec<u8>) {
    header(kind, text.len(), out);
    out.extend_from_slice(text.as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn header(kind: u8, number: impl itoa::Integer, out: &mut Vec<u8>) {
    line(kind, itoa::Buffer::new().format(number), out);
}

fn line(kind: u8, text: &str, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend_from_slice(text.as_bytes());
    out.extend_from_slice(b"\r\n");
}
