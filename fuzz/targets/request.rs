//! The request reader finds the same requests however the input is cut, and each is canonical RESP.

#![no_main]

use libfuzzer_sys::fuzz_target;
use redis_protocol::resp2::decode::decode;
use respguard::resp::{ProtocolError, Read, RequestLimits, RequestReader};
use respguard_fuzz::{Words, canonical, pieces, words_of};

const LIMITS: RequestLimits = RequestLimits { args: 12, arg_bytes: 200, bytes: 400 };

fuzz_target!(|input: ([u8; 4], &[u8])| {
    let (cuts, bytes) = input;
    assert_eq!(read_all([bytes].into_iter()), read_all(pieces(bytes, &cuts)));

    // Whatever the bytes are, they survive as arguments.
    let words: Words = pieces(bytes, &cuts).take(LIMITS.args).map(Vec::from).collect();
    let request = canonical(&words);
    let fits =
        request.len() <= LIMITS.bytes && words.iter().all(|word| word.len() <= LIMITS.arg_bytes);
    let (found, error) = read_all(pieces(&request, &cuts));
    assert_eq!(error.is_none(), fits);
    assert_eq!(found, Vec::from_iter(fits.then_some((words, request.len()))));
});

/// Each request with the place where it ends, and the error that stopped the reading.
fn read_all<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
) -> (Vec<(Words, usize)>, Option<ProtocolError>) {
    let (mut reader, mut input, mut found, mut taken) =
        (RequestReader::default(), vec![], vec![], 0);
    for piece in pieces {
        input.extend_from_slice(piece);
        loop {
            let (words, length) = match reader.read(&input[taken..], &LIMITS) {
                Err(error) => return (found, Some(error)),
                Ok(Read::Partial) => break,
                Ok(Read::Empty(length)) => (vec![], length),
                Ok(Read::Request(request, length)) => {
                    let words: Words = request.args().map(Vec::from).collect();
                    let (frame, _) = decode(request.bytes()).unwrap().unwrap();
                    assert!(!words.is_empty());
                    assert_eq!(words_of(frame), words);
                    assert_eq!(request.bytes(), canonical(&words));
                    (words, length)
                }
            };
            assert!((1..=input.len() - taken).contains(&length));
            taken += length;
            found.push((words, taken));
        }
    }
    (found, None)
}
