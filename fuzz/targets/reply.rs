//! The reply scanner finds the ends of the frames that were written, however they are cut.

#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use redis_protocol::resp2::decode::decode_range;
use respguard::resp::{Garbled, Reply, ReplyScanner};
use respguard_fuzz::{blob, pieces};

fuzz_target!(|input: ([u8; 4], Vec<Value>, &[u8])| {
    let (cuts, frames, junk) = input;
    let (mut stream, mut expected) = (vec![], vec![]);
    for frame in &frames {
        let start = stream.len();
        let values = frame.write(&mut stream);
        expected.push(Ok((stream.len(), values - 1)));
        let bytes = &stream[start..];
        if frame.is_resp2() {
            assert_eq!(decode_range(bytes).unwrap().unwrap().1, bytes.len());
        }
        frame.check(Reply::new(bytes));
    }
    assert_eq!(scan_all([&stream[..]].into_iter()), expected);
    assert_eq!(scan_all(pieces(&stream, &cuts)), expected);

    // A server may send anything. Nothing read from it may reach past its end.
    scan_all(pieces(junk, &cuts));
    let reply = Reply::new(junk);
    let elements: usize = reply.elements().map(|element| element.size).sum();
    assert!(elements.max(reply.bulk().map_or(0, <[u8]>::len)) <= junk.len());
});

#[derive(Debug, Arbitrary)]
enum Value {
    Ok,
    NilBulk,
    NilArray,
    Error(u8),
    Integer(i64),
    Digit(bool),
    Bulk(Vec<u8>),
    Array(Vec<Value>),
    Null,
    Boolean,
    Double(f32),
    BigNumber(i128),
    Verbatim(Vec<u8>),
    BulkError(Vec<u8>),
    Set(Vec<Value>),
    Map(Vec<[Value; 2]>),
    Attributed(Vec<[Value; 2]>, Box<Value>),
}

impl Value {
    /// Returns how many values it wrote.
    fn write(&self, out: &mut Vec<u8>) -> u64 {
        let line = |text: String| (text + "\r\n").into_bytes();
        let (head, children): (_, &[Value]) = match self {
            Self::Ok => (line("+OK".into()), &[]),
            Self::NilBulk => (line("$-1".into()), &[]),
            Self::NilArray => (line("*-1".into()), &[]),
            Self::Error(byte) => (line(format!("-ERR {}", byte.escape_ascii())), &[]),
            Self::Integer(number) => (line(format!(":{number}")), &[]),
            Self::Digit(is_one) => (line(format!(":{}", u8::from(*is_one))), &[]),
            Self::Bulk(payload) => (blob('$', payload), &[]),
            Self::Array(items) => (line(format!("*{}", items.len())), items),
            Self::Null => (line("_".into()), &[]),
            Self::Boolean => (line("#t".into()), &[]),
            Self::Double(number) => (line(format!(",{number}")), &[]),
            Self::BigNumber(number) => (line(format!("({number}")), &[]),
            Self::Verbatim(text) => (blob('=', &[b"txt:", &text[..]].concat()), &[]),
            Self::BulkError(text) => (blob('!', text), &[]),
            Self::Set(items) => (line(format!("~{}", items.len())), items),
            Self::Map(pairs) => (line(format!("%{}", pairs.len())), pairs.as_flattened()),
            Self::Attributed(pairs, _) => (line(format!("|{}", pairs.len())), pairs.as_flattened()),
        };
        out.extend(head);
        let described = if let Self::Attributed(_, value) = self { Some(&**value) } else { None };
        1 + children.iter().chain(described).map(|child| child.write(out)).sum::<u64>()
    }

    fn is_resp2(&self) -> bool {
        match self {
            Self::Array(items) => items.iter().all(Self::is_resp2),
            Self::Ok | Self::NilBulk | Self::NilArray | Self::Error(_) => true,
            other => matches!(other, Self::Integer(_) | Self::Digit(_) | Self::Bulk(_)),
        }
    }

    fn check(&self, reply: Reply) {
        assert_eq!(reply.is_error(), matches!(self, Self::Error(_) | Self::BulkError(_)));
        assert_eq!(reply.is_nil(), matches!(self, Self::NilBulk | Self::NilArray | Self::Null));
        match self {
            Self::Integer(number) => assert_eq!(reply.integer(), Some(*number)),
            Self::Bulk(payload) => assert_eq!(reply.bulk(), Some(&payload[..])),
            Self::Array(items) | Self::Set(items) => {
                assert_eq!(reply.array_length(), Some(items.len()));
                assert_eq!(reply.elements().count(), items.len());
                items.iter().zip(reply.elements()).for_each(|(item, reply)| item.check(reply));
            }
            _ => {}
        }
    }
}

/// Where each frame ends, and its count of elements.
fn scan_all<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<Result<(usize, u64), Garbled>> {
    let (mut scanner, mut position, mut found) = (ReplyScanner::default(), 0, vec![]);
    for mut piece in pieces {
        while !piece.is_empty() {
            let Ok(end) = scanner.scan(piece) else {
                found.push(Err(Garbled));
                return found;
            };
            let length = end.unwrap_or(piece.len());
            assert!(length > 0);
            (position, piece) = (position + length, &piece[length..]);
            found.extend(end.map(|_| Ok((position, scanner.elements()))));
        }
    }
    found
}
