//! What the clients say.

use arbitrary::Arbitrary;
use respguard_fuzz::{Words, canonical};

#[derive(Debug, Arbitrary)]
pub enum Line {
    Get(Key),
    Set(Key),
    Incr(Key),
    Del(Key),
    Rename(Key, Key),
    Expire(Key),
    Echo(Vec<u8>),
    Keys,
    Wait,
    Multi,
    Exec,
    Discard,
    Watch(Key),
    Select(u8),
    Hello { resp3: bool },
    Auth { is_right: bool },
    Reset,
    Subscribe { to_two: bool },
    Unsubscribe,
    ReplyOn,
    ReplyOff,
    ReplySkip,
    Empty,
    Flush,
    FlushByScript,
    FlushBehindNul,
    ConfigSet,
}

#[derive(Debug, Arbitrary, Clone, Copy)]
pub struct Key(u8);

#[derive(Debug, Arbitrary, Clone, Copy)]
pub enum Spelling {
    Canonical,
    LowerCase,
    Inline,
    /// Redis does not look at the two bytes after a payload.
    BadTerminator,
}

impl Line {
    /// `serial` makes each value unlike any other.
    pub fn words(&self, client: usize, serial: usize) -> Words {
        let name = |Key(number): &Key| {
            format!("{}:{}:{client}", ["cache", "plain"][usize::from(number % 2)], number / 2 % 2)
        };
        let line = match self {
            Self::Get(key) => format!("GET {}", name(key)),
            Self::Set(key) => format!("SET {} {client}{serial}000", name(key)),
            Self::Incr(key) => format!("INCR {}", name(key)),
            Self::Del(key) => format!("DEL {}", name(key)),
            Self::Rename(from, to) => format!("RENAME {} {}", name(from), name(to)),
            Self::Expire(key) => format!("PEXPIRE {} 60000", name(key)),
            Self::Echo(payload) => return vec![b"ECHO".into(), payload.clone()],
            Self::Keys => format!("KEYS *:{client}"),
            Self::Wait => "WAIT 1 50".into(),
            Self::Multi => "MULTI".into(),
            Self::Exec => "EXEC".into(),
            Self::Discard => "DISCARD".into(),
            Self::Watch(key) => format!("WATCH {}", name(key)),
            Self::Select(db) => format!("SELECT {}", db % 3),
            Self::Hello { resp3 } => format!("HELLO {}", if *resp3 { 3 } else { 2 }),
            Self::Auth { is_right } => {
                format!("AUTH {}", if *is_right { "right" } else { "wrong" })
            }
            Self::Reset => "RESET".into(),
            Self::Subscribe { to_two } => format!("SUBSCRIBE a {}", if *to_two { "b" } else { "" }),
            Self::Unsubscribe => "UNSUBSCRIBE".into(),
            Self::ReplyOn => "CLIENT REPLY ON".into(),
            Self::ReplyOff => "CLIENT REPLY OFF".into(),
            Self::ReplySkip => "CLIENT REPLY SKIP".into(),
            Self::Empty => String::new(),
            Self::Flush => "FLUSHALL".into(),
            Self::FlushByScript => "EVAL redis.call('flushall') 0".into(),
            Self::FlushBehindNul => "FLUSHALL\0x".into(),
            Self::ConfigSet => "CONFIG set dir /".into(),
        };
        line.split_whitespace().map(Vec::from).collect()
    }
}

impl Spelling {
    pub fn write(self, mut words: Words) -> Vec<u8> {
        match self {
            Self::Inline => {
                let quote = |word: &Vec<u8>| {
                    let escaped: String =
                        word.iter().map(|byte| format!("\\x{byte:02x}")).collect();
                    format!("\"{escaped}\" ")
                };
                (words.iter().map(quote).collect::<String>() + "\n").into()
            }
            Self::LowerCase => {
                words.iter_mut().take(1).for_each(|name| name.make_ascii_lowercase());
                canonical(&words)
            }
            Self::BadTerminator if !words.is_empty() => {
                [canonical(&words).strip_suffix(b"\r\n").unwrap(), b"*1"].concat()
            }
            Self::Canonical | Self::BadTerminator => canonical(&words),
        }
    }
}
