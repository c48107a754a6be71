//! The wire protocol: finds where requests and replies end without copying or decoding them.

mod encode;
mod inline;
mod reply;
mod request;
mod scanner;

pub use encode::{
    encode_bulk, encode_error, encode_extended, encode_header, encode_request, encoded,
};
pub use inline::split as split_inline;
pub use reply::Reply;
pub use request::{ProtocolError, Read, Request, RequestLimits, RequestReader};
pub use scanner::{Garbled, ReplyScanner, flat_frame};

/// Reads an integer as strictly as Redis does: no sign but `-`, no padding, no overflow.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        [b'0'] => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

/// Reads a length in its usual spelling from `at` to its CRLF, and returns where the line ends.
#[inline(always)]
fn plain_length(input: &[u8], mut at: usize) -> Option<(usize, usize)> {
    let mut length = usize::from(input.get(at)?.wrapping_sub(b'0'));
    if length > 9 {
        return None;
    }
    loop {
        at += 1;
        match *input.get(at..at + 2)? {
            [b'\r', b'\n'] => return Some((length, at + 2)),
            [digit @ b'0'..=b'9', _] if (1..1 << 24).contains(&length) => {
                length = length * 10 + usize::from(digit - b'0')
            }
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests;
