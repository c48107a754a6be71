//! What the targets share.

use redis_protocol::resp2::types::OwnedFrame;

/// A command's name and arguments.
pub type Words = Vec<Vec<u8>>;

/// Cuts `bytes` into pieces whose lengths are one more than those in `cuts`, over and over.
pub fn pieces<'a>(mut bytes: &'a [u8], cuts: &'a [u8; 4]) -> impl Iterator<Item = &'a [u8]> {
    cuts.iter().cycle().map_while(move |&cut| {
        bytes.split_off(..bytes.len().min(usize::from(cut) + 1)).filter(|piece| !piece.is_empty())
    })
}

/// An array of bulk strings, written without the proxy's encoder.
pub fn canonical(words: &[Vec<u8>]) -> Vec<u8> {
    let header = format!("*{}\r\n", words.len()).into_bytes();
    header.into_iter().chain(words.iter().flat_map(|word| blob('$', word))).collect()
}

pub fn blob(kind: char, payload: &[u8]) -> Vec<u8> {
    [format!("{kind}{}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat()
}

pub fn words_of(request: OwnedFrame) -> Words {
    let OwnedFrame::Array(words) = request else { panic!("{request:?} is not an array") };
    let bytes = |word| match word {
        OwnedFrame::BulkString(bytes) => bytes,
        other => panic!("{other:?} is not a bulk string"),
    };
    words.into_iter().map(bytes).collect()
}
