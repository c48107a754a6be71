//! Finds a key's size, so that no DUMP blocks the server, and without blocking it either.
//!
//! MEMORY USAGE looks at the first few elements and assumes that the others are like them, which for
//! uneven ones is far off. Looking at all of them would take too long for a huge key.

use crate::{procedure::Ask, resp::Reply};

const FIRST_SAMPLES: &[u8] = b"1024";

/// An element takes at least 8 bytes, so a key that is estimated below this was sampled whole.
const EXACT_BELOW: u64 = 8 * 1024;

/// This takes the server a few milliseconds. One sample of a list is a node of up to 8 KB.
const MOST_SAMPLES: &[u8] = b"65536";

/// What an element counts as where only a key's length is known.
const ELEMENT_BYTES: u64 = 128;

/// The stages of a key, in order. Each but the last two says what is asked next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    Unknown,
    Estimated(u64),
    /// MEMORY USAGE is refused, so the key's type and length must do.
    Untyped,
    /// With the command that gives its length.
    Uncounted(&'static str),
    Known(u64),
    Missing,
}

impl Size {
    pub fn add_question(self, key: &[u8], ask: Ask) -> Ask {
        match self {
            Self::Unknown => ask.and(&[b"MEMORY", b"USAGE", key, b"SAMPLES", FIRST_SAMPLES]),
            Self::Estimated(_) => ask.and(&[b"MEMORY", b"USAGE", key, b"SAMPLES", MOST_SAMPLES]),
            Self::Untyped => ask.and(&[b"TYPE", key]),
            Self::Uncounted(command) => ask.and(&[command.as_bytes(), key]),
            Self::Known(_) | Self::Missing => ask,
        }
    }

    /// `None` after an error that ends the search, and for a type that has no length.
    pub fn after(self, reply: Reply) -> Option<Self> {
        let number = reply.integer().and_then(|number| u64::try_from(number).ok());
        Some(match (self, reply.error_code()) {
            (Self::Unknown, Some(b"ERR" | b"NOPERM")) => Self::Untyped,
            (_, Some(_)) => return None,
            _ if reply.is_nil() => Self::Missing,
            (Self::Unknown, _) if number? >= EXACT_BELOW => Self::Estimated(number?),
            (Self::Untyped, _) => match reply.bytes().trim_ascii_end() {
                b"+none" => Self::Missing,
                b"+string" => Self::Uncounted("STRLEN"),
                b"+list" => Self::Uncounted("LLEN"),
                b"+hash" => Self::Uncounted("HLEN"),
                b"+set" => Self::Uncounted("SCARD"),
                b"+zset" => Self::Uncounted("ZCARD"),
                b"+stream" => Self::Uncounted("XLEN"),
                _ => return None,
            },
            (Self::Uncounted(command), _) if command != "STRLEN" => {
                Self::Known(number?.saturating_mul(ELEMENT_BYTES))
            }
            _ => Self::Known(number?),
        })
    }

    /// The server's work on the next question grows with this.
    pub fn bytes(self) -> u64 {
        match self {
            Self::Estimated(bytes) | Self::Known(bytes) => bytes,
            _ => 0,
        }
    }
}
