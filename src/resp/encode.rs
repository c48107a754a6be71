//! Writes canonical RESP.

use bytes::{BufMut, BytesMut};

/// Appends a request made of `words`.
pub fn encode_request(
    out: &mut BytesMut,
    words: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: Clone>,
) {
    let words = words.into_iter();
    out.reserve(words.clone().map(|word| word.as_ref().len() + 16).sum());
    encode_header(out, b'*', words.clone().count());
    words.for_each(|word| encode_bulk(out, word.as_ref()));
}

/// A request made of `words`.
pub fn encoded(words: &[impl AsRef<[u8]>]) -> BytesMut {
    let mut out = BytesMut::new();
    encode_request(&mut out, words);
    out
}

/// Appends a line such as `*3` or `$5`.
#[inline]
pub fn encode_header(out: &mut BytesMut, kind: u8, length: usize) {
    if length < 10 {
        return out.extend_from_slice(&[kind, b'0' + length as u8, b'\r', b'\n']);
    }
    out.put_u8(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

#[inline]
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
