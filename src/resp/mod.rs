//! The wire protocol: finds where requests and replies end without copying or decoding them.

mod encode;
mod inline;
mod reply;
mod request;
mod scanner;

pub use encode::{encode_bulk, encode_error, encode_header, encode_request, encoded};
pub use inline::split as split_inline;
pub use reply::Reply;
pub use request::{ProtocolError, Read, Request, RequestLimits, RequestReader};
pub use scanner::{Garbled, ReplyScanner, flat_frame};

/// Reads an integer as strictly as Redis does: no sign but `-`, no padding, no overflow.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = match text {
        [b'0'] => return Some(0),
        [b'1'..=b'9', ..] => (1, text),
        [b'-', b'1'..=b'9', ..] => (-1, &text[1..]),
        _ => return None,
    };
    digits.iter().try_fold(0i64, |number, digit| {
        let digit = digit.is_ascii_digit().then(|| i64::from(digit - b'0'))?;
        number.checked_mul(10)?.checked_add(sign * digit)
    })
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
