use bytes::BytesMut;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use redis_protocol::resp2::{decode::decode, encode::encode, types::*};

use super::*;

/// Feeds `input` in pieces of `step` bytes, and returns the canonical bytes of each request.
fn read_all(input: &[u8], step: usize) -> Result<Vec<Vec<u8>>, ProtocolError> {
    let limits = RequestLimits { args: 100, arg_bytes: 1000, bytes: 2000 };
    let (mut reader, mut requests) = (RequestReader::default(), Vec::new());
    let (mut start, mut end) = (0, 0);
    loop {
        match reader.read(&input[start..end], &limits)? {
            Read::Request(request, length) => {
                requests.push(request.bytes().to_vec());
                start += length;
            }
            Read::Empty(length) => start += length,
            Read::Partial if end == input.len() => return Ok(requests),
            Read::Partial => end = input.len().min(end + step),
        }
    }
}

fn encoded(args: &[&[u8]]) -> Vec<u8> {
    let mut out = BytesMut::new();
    encode_request(&mut out, args.iter().copied());
    out.to_vec()
}

fn frame_ends(input: &[u8], step: usize) -> Vec<usize> {
    let (mut scanner, mut ends, mut at) = (ReplyScanner::default(), Vec::new(), 0);
    while at < input.len() {
        let piece = &input[at..input.len().min(at + step)];
        let end = scanner.scan(piece).unwrap();
        at += end.unwrap_or(piece.len());
        ends.extend(end.map(|_| at));
    }
    ends
}

#[test]
fn inline_and_sloppy_requests_become_canonical() {
    let cases: [(&[u8], &[&[u8]]); 7] = [
        (b"PING\n", &[b"PING"]),
        (b"\r\n*0\r\n*-5\r\n\x0bGET\tk\x0b\r\r\n", &[b"GET", b"k\x0b"]),
        (b"\"\\x50ING\" a\"b c\" \"\\xZZ\\n\\0\"\n", &[b"PING", b"ab c", b"xZZ\n0"]),
        (b"a 'it\\'s \\n' \"\"\n", &[b"a", b"it's \\n", b""]),
        (b"*1\r\n$4\r\nPINGXX", &[b"PING"]),
        (b"*1\rX$4\rYPING\r\n", &[b"PING"]),
        (b"$4\r\n", &[b"$4"]),
    ];
    for (input, args) in cases {
        for step in [1, 1000] {
            assert_eq!(read_all(input, step), Ok(vec![encoded(args)]), "{}", input.escape_ascii());
        }
    }
}

#[test]
fn bad_requests_name_their_fault() {
    let endless = |start: &[u8]| [start, &[b'1'; 70_000]].concat();
    let cases = [
        (b"\"a\"b\n".to_vec(), ProtocolError::UnbalancedQuotes),
        (b"*01\r\n".to_vec(), ProtocolError::InvalidCount),
        (b"*2147483648\r\n".to_vec(), ProtocolError::InvalidCount),
        (b"*1\r\n$-1\r\n".to_vec(), ProtocolError::InvalidLength),
        (b"*1\r\n$1001\r\n".to_vec(), ProtocolError::InvalidLength),
        (b"*1\r\n\r\n".to_vec(), ProtocolError::ExpectedBulk(b'\r')),
        (endless(b"PING\0\n"), ProtocolError::InlineTooBig),
        (endless(b"*"), ProtocolError::CountLineTooBig),
        (endless(b"*1\r\n$"), ProtocolError::LengthLineTooBig),
        (encoded(&[&[0; 900][..]; 3]), ProtocolError::RequestTooBig),
        (encoded(&[&b""[..]; 101]), ProtocolError::TooManyArgs),
    ];
    for (input, error) in cases {
        assert_eq!(read_all(&input, 7), Err(error));
    }
}

#[test]
fn resp3_frames_end_where_they_should() {
    let deep = ["*1\r\n".repeat(100_000), "_\r\n".into()].concat();
    let frames = [
        "%1\r\n+\r\n~2\r\n,-nan\r\n(12x  3\r\n",
        "|1\r\n+key\r\n#t\r\n=7\r\ntxt:\r\n!\r\n",
        "*2\r\n_\r\n>2\r\n$10\r\ninvalidate\r\n*1\r\n$2\r\nex\r\n_\r\n",
        ">1\r\n*-1\r\n",
        "%0\r\n",
        "-ERR one\n+two\r\r\n",
        &deep,
    ];
    for frame in frames {
        for step in [1, 3, usize::MAX / 2] {
            assert_eq!(
                frame_ends(frame.repeat(2).as_bytes(), step),
                [frame.len(), frame.len() * 2]
            );
        }
    }
}

fn any_frame() -> impl Strategy<Value = OwnedFrame> {
    let leaf = prop_oneof![
        vec(any::<u8>(), 0..120).prop_map(OwnedFrame::BulkString),
        any::<i8>().prop_map(|number| OwnedFrame::Integer(number.into())),
        "[A-Z ]{0,4}".prop_map(OwnedFrame::Error),
        Just(OwnedFrame::SimpleString(b"OK".to_vec())),
        Just(OwnedFrame::Null),
    ];
    leaf.prop_recursive(4, 40, 6, |inner| vec(inner, 0..6).prop_map(OwnedFrame::Array))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_scanner_agrees_with_the_oracle(frames in vec(any_frame(), 1..5), step in 1..300usize) {
        let (mut stream, mut ends) = (Vec::new(), Vec::new());
        for frame in &frames {
            let mut bytes = vec![0; frame.encode_len(false)];
            encode(&mut bytes, frame, false).unwrap();
            stream.extend(bytes);
            ends.push(stream.len());
        }
        prop_assert_eq!(frame_ends(&stream, step), ends);
    }

    #[test]
    fn the_reader_agrees_with_the_oracle(args in vec(vec(any::<u8>(), 0..120), 1..14), step in 1..300usize) {
        let bytes = encoded(&args.iter().map(Vec::as_slice).collect::<Vec<_>>());
        prop_assert_eq!(read_all(&bytes.repeat(2), step), Ok(vec![bytes.clone(); 2]));
        let mut reader = RequestReader::default();
        let read = reader.reread(&bytes).unwrap().args().map(|arg| OwnedFrame::BulkString(arg.to_vec()));
        prop_assert_eq!(decode(&bytes).unwrap().unwrap().0, OwnedFrame::Array(read.collect()));
    }

    #[test]
    fn where_junk_is_cut_makes_no_difference(junk in "([*$][0-2-]{0,2}\r\n|[\r\n\"'\\\\ a\0]){0,20}") {
        prop_assert_eq!(read_all(junk.as_bytes(), 1), read_all(junk.as_bytes(), 1000));
    }
}
