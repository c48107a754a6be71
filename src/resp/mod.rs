//! The wire protocol: finds where requests and replies end without copying or decoding them.

mod encode;
mod inline;
mod reply;
mod request;
mod scanner;

pub use encode::{encode_bulk, encode_error, encode_extended, encode_header, encode_request};
pub use inline::split as split_inline;
pub use reply::Reply;
pub use request::{ProtocolError, Read, Request, RequestLimits, RequestReader};
pub use scanner::{Garbled, ReplyScanner};

/// Reads an integer as strictly as Redis does: no sign but `-`, no padding, no overflow.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        [b'0'] => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
