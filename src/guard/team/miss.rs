//! Makes a read miss by sending it for keys that do not exist. The server then gives the reply its
//! exact shape, in either protocol and inside a transaction.

use std::borrow::Cow;

use bytes::BytesMut;
use crc16::{State, XMODEM};
use redis_protocol::redis_keyslot;

use crate::{
    command::{Access, Command, Keys},
    guard::RuleInput,
    resp::{self, RequestReader},
};

const MARKER: &str = ":respguard-miss-";

/// Whether the request would change nothing if its keys were missing, and is used as a read.
pub(super) fn only_reads(input: &RuleInput) -> bool {
    let command = input.command;
    match command.spec.keys {
        Keys::StoreOption { .. } => command.keys().count() == 1,
        _ => input.access() == Access::Read || matches!(command.name(), "GETEX" | "HGETEX"),
    }
}

/// The request with an absent name for each key that `hides` picks. `earlier` is what another drill
/// has made of it.
pub(super) fn hide_keys(
    command: Command,
    earlier: Option<BytesMut>,
    hides: impl Fn(&[u8]) -> bool,
) -> BytesMut {
    let mut reader = RequestReader::default();
    let earlier = earlier.as_ref().and_then(|bytes| reader.reread(bytes));
    let mut words: Vec<_> = earlier.unwrap_or(command.request).args().map(Cow::from).collect();
    for (at, key) in command.key_positions().zip(command.keys()).filter(|(_, key)| hides(key)) {
        words[at] = absent_name(key).into();
    }
    resp::encoded(&words)
}

/// A name that no app uses, in the key's cluster slot.
///
/// It starts and ends with the key, so any ACL pattern with a `*` that matches the key matches it
/// too. Braces can make that impossible, and then it only ends with the key.
fn absent_name(key: &[u8]) -> Vec<u8> {
    let names = [key, b""].into_iter().flat_map(|start| {
        ('a'..='h').map(move |attempt| {
            let mut name = [start, format!("{MARKER}{attempt}").as_bytes()].concat();
            // Bytes that are followed by their own checksum add nothing to the checksum of the rest.
            name.extend(State::<XMODEM>::calculate(&name).to_be_bytes());
            name.extend(key);
            name
        })
    });
    let slot = redis_keyslot(key);
    names.into_iter().find(|name| redis_keyslot(name) == slot).unwrap_or_else(|| MARKER.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{command::CommandBuf, guard::Glob};

    #[test]
    fn an_absent_name_keeps_the_slot() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let key = Vec::from_iter((0..rng.usize(..9)).map(|_| b"ab:{}\xff"[rng.usize(..6)]));
            let name = absent_name(&key);
            assert!(name != key && redis_keyslot(&name) == redis_keyslot(&key), "{key:?}");
        }
    }

    #[test]
    fn an_absent_name_matches_the_patterns_that_allow_the_key() {
        for id in 0..2000 {
            for key in [format!("user:{id}:cart"), format!("user:{{{id}}}:cart")] {
                let name = absent_name(key.as_bytes());
                assert!(Glob::new("user:*:cart").matches(&name), "{key}");
            }
        }
    }

    #[test]
    fn two_drills_each_hide_their_own_keys() {
        let mut buffer = CommandBuf::from_line("MGET a b c");
        let command = buffer.command();
        let first = hide_keys(command, None, |key| key == b"a");
        let both = hide_keys(command, Some(first), |key| key == b"c");
        assert_eq!(both, resp::encoded(&[b"MGET", &*absent_name(b"a"), b"b", &absent_name(b"c")]));
    }
}
