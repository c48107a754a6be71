//! Writes canonical RESP.

use bytes::{BufMut, BytesMut};
use redis_protocol::resp2::{encode::extend_encode_borrowed, types::BorrowedFrame};

use super::Request;

/// Appends a request made of `args`.
pub fn encode_request<'a>(out: &mut BytesMut, args: impl IntoIterator<Item = &'a [u8]>) {
    let args: Vec<_> = args.into_iter().map(BorrowedFrame::BulkString).collect();
    extend_encode_borrowed(out, &BorrowedFrame::Array(&args), false)
        .expect("the encoder grows the buffer to fit");
}

/// A request made of `words`.
pub fn encoded(words: &[impl AsRef<[u8]>]) -> BytesMut {
    let words = words.iter().map(AsRef::as_ref);
    let mut out = BytesMut::with_capacity(words.clone().map(|word| word.len() + 16).sum());
    encode_header(&mut out, b'*', words.len());
    words.for_each(|word| encode_bulk(&mut out, word));
    out
}

/// Appends `request` with more arguments at its end.
pub fn encode_extended(out: &mut BytesMut, request: &Request, more: &[&[u8]]) {
    let header = request.bytes().iter().position(|&byte| byte == b'$').unwrap_or_default();
    encode_header(out, b'*', request.arg_count() + more.len());
    out.extend_from_slice(&request.bytes()[header..]);
    more.iter().for_each(|arg| encode_bulk(out, arg));
}

/// Appends a line such as `*3` or `$5`.
pub fn encode_header(out: &mut BytesMut, kind: u8, length: usize) {
    out.put_u8(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

pub fn encode_bulk(out: &mut BytesMut, payload: &[u8]) {
    encode_header(out, b'$', payload.len());
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

/// Appends an error. Line breaks become spaces, or the text could forge a second reply.
pub fn encode_error(out: &mut BytesMut, text: &[u8]) {
    out.put_u8(b'-');
    out.extend(text.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
    out.extend_from_slice(b"\r\n");
}
