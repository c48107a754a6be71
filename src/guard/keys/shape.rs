//! A key's shape: the key with ids, hashes, addresses and numbers replaced.

pub(super) const ID: &str = "{id}";
const IP: &str = "{ip}";
const EMAIL: &str = "{email}";

/// What a shape can have in place of a part of the key.
pub const PLACEHOLDERS: [&str; 3] = [ID, IP, EMAIL];

/// A shape has only printable ASCII and letters, and at most about this many bytes.
const MAX_LENGTH: usize = 120;

/// A key may be huge, and is shaped on the worker.
pub(super) const READ_OF_KEY: usize = 1024;

/// `session:3f9a0c1e` gives `session:{id}`.
pub fn shape(key: &[u8]) -> String {
    let mut shape = String::new();
    write_shape(key, &mut shape);
    shape
}

/// Like [`shape`], into a buffer that can be used again.
pub fn write_shape(key: &[u8], out: &mut String) {
    out.clear();
    let key = &key[..key.len().min(READ_OF_KEY)];
    let (version, mut rest) = key.split_at(django_version_length(key));
    out.extend(version.iter().copied().map(char::from));
    let (mut next, mut in_query) = (Segment::Any, false);
    while !rest.is_empty() {
        if out.len() > MAX_LENGTH {
            out.truncate(out.floor_char_boundary(MAX_LENGTH));
            return out.push_str("...");
        }
        let end = match next {
            Segment::LongValue => memchr::memchr(b'&', rest),
            _ => rest.iter().position(|&byte| is_separator(byte)),
        };
        let (segment, separator) = (&rest[..end.unwrap_or(rest.len())], end.map(|at| rest[at]));
        rest = rest.get(segment.len() + 1..).unwrap_or_default();

        let delays_secret = next == Segment::Secret && (segment.is_empty() || is_kind(segment));
        if next == Segment::Any || delays_secret || segment.is_empty() {
            write_segment(segment, out);
        } else {
            out.push_str(placeholder(segment).unwrap_or(ID));
        }
        out.extend(separator.map(char::from));

        in_query |= separator == Some(b'?');
        next = match separator {
            Some(b'=') if in_query || names_a_secret(segment) => Segment::LongValue,
            Some(b'=') => Segment::Value,
            Some(_) if delays_secret || names_a_secret(segment) => Segment::Secret,
            _ => Segment::Any,
        };
    }
}

/// What the text before a segment says about it.
#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Any,
    /// It follows `=`.
    Value,
    /// It follows `=` in a URL's query or after a secret's name, and may hold any byte but `&`.
    LongValue,
    /// It follows a name such as `password:`.
    Secret,
}

#[inline]
pub(super) fn is_separator(byte: u8) -> bool {
    // A table costs a fraction of the comparisons, and every byte of a key comes here.
    static IS_SEPARATOR: [bool; 256] = {
        let (mut table, mut rest) = ([false; 256], b":/| {}=,#;*?()[]&".as_slice());
        while let [first, others @ ..] = rest {
            (table[*first as usize], rest) = (true, others);
        }
        table
    };
    IS_SEPARATOR[usize::from(byte)]
}

fn is_joiner(byte: &u8) -> bool {
    matches!(byte, b'.' | b'-' | b'_' | b'~')
}

/// The length of the `:1:` with which Django begins its keys. That number is a version, not an id.
fn django_version_length(key: &[u8]) -> usize {
    match key {
        [b':', b'0'..=b'9', b':', ..] => 3,
        [b':', b'0'..=b'9', b'0'..=b'9', b':', ..] => 4,
        _ => 0,
    }
}

fn names_a_secret(segment: &[u8]) -> bool {
    const NAMES: [&str; 9] = [
        "password",
        "passwd",
        "passphrase",
        "pwd",
        "secret",
        "token",
        "apikey",
        "api_key",
        "api-key",
    ];
    NAMES.iter().any(|name| {
        let start = segment.len().checked_sub(name.len());
        start.is_some_and(|start| segment[start..].eq_ignore_ascii_case(name.as_bytes()))
    })
}

/// Whether the segment says what kind of secret follows, as in `token:refresh:<secret>`.
fn is_kind(segment: &[u8]) -> bool {
    const KINDS: [&str; 8] =
        ["access", "refresh", "reset", "revoked", "blacklist", "bucket", "user", "lock"];
    KINDS.iter().any(|kind| segment.eq_ignore_ascii_case(kind.as_bytes()))
}

/// The placeholder for a segment that is a number or an address as a whole.
fn placeholder(segment: &[u8]) -> Option<&'static str> {
    if !segment.is_empty() && segment.iter().all(u8::is_ascii_digit) {
        Some(ID)
    } else if segment.contains(&b'@') {
        Some(EMAIL)
    } else {
        (segment.contains(&b'.') && str::from_utf8(segment).is_ok_and(is_ipv4)).then_some(IP)
    }
}

/// Keeps the words before a segment's first id, and those of its [`suffix`].
fn write_segment(segment: &[u8], out: &mut String) {
    // Most segments are one plain word, which needs none of the steps below.
    if segment.iter().all(u8::is_ascii_lowercase) && is_word(segment, segment) {
        return out.push_str(str::from_utf8(segment).unwrap_or(ID));
    } else if let Some(placeholder) = placeholder(segment) {
        return out.push_str(placeholder);
    }
    let (mut after_number, mut rest) = (false, segment);
    for part in segment.split_inclusive(is_joiner) {
        let joiner = part.last().copied().filter(is_joiner);
        let word = &part[..part.len() - usize::from(joiner.is_some())];
        let digits = word.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let letters = &word[..word.len() - digits];
        if out.len() > MAX_LENGTH || starts_with_uuid(rest) || !is_word(letters, word) {
            out.truncate(out.len() - if after_number { "{id}-".len() } else { 0 });
            out.push_str(ID);
            let room = MAX_LENGTH.saturating_sub(out.len());
            return out.extend(suffix(rest).iter().copied().take(room).map(char::from));
        } else if after_number && letters.is_empty() && digits > 0 {
            out.pop();
        } else {
            let is_version = letters.len() == 1 && digits == 1;
            let kept = if is_version { word } else { letters };
            out.push_str(str::from_utf8(kept).unwrap_or(ID));
            after_number = digits > 0 && !is_version;
            out.push_str(if after_number { ID } else { "" });
        }
        out.extend(joiner.map(char::from));
        rest = &rest[part.len()..];
    }
}

/// The lower-case words that end a text which begins with an id. Random tokens hold `-` and `_`, so
/// those begin a suffix only after a UUID or a hash.
fn suffix(text: &[u8]) -> &[u8] {
    let hex_length =
        || text.iter().take_while(|&byte| byte.is_ascii_hexdigit() || *byte == b'-').count();
    let (mut start, mut end) = (text.len(), text.len());
    while let Some(joiner) = text[..end].iter().rposition(is_joiner) {
        let word = &text[joiner + 1..end];
        if !word.iter().all(u8::is_ascii_lowercase)
            || word.iter().all(u8::is_ascii_hexdigit)
            || !is_word(word, word)
        {
            break;
        }
        if text[joiner] == b'.' || joiner <= hex_length() {
            start = joiner;
        }
        end = joiner;
    }
    &text[start..]
}

/// Some parts of a UUID read like numbers or words, so it is recognised as a whole.
fn starts_with_uuid(text: &[u8]) -> bool {
    text.len() >= 36
        && text[..36].iter().enumerate().all(|(at, byte)| match at {
            8 | 13 | 18 | 23 => *byte == b'-',
            _ => byte.is_ascii_hexdigit(),
        })
}

fn is_ipv4(text: &str) -> bool {
    text.parse::<std::net::Ipv4Addr>().is_ok()
}

/// Whether `letters`, which is `word` without its trailing digits, reads like something a person wrote.
fn is_word(letters: &[u8], word: &[u8]) -> bool {
    if !letters.is_ascii() {
        return str::from_utf8(letters).is_ok_and(is_non_ascii_word);
    }
    let (mut capitals, mut consonants, mut is_hex) = (0, 0, true);
    for &letter in letters {
        let is_vowel = matches!(letter | 0x20, b'a' | b'e' | b'i' | b'o' | b'u' | b'y');
        consonants = if is_vowel { 0 } else { consonants + 1 };
        capitals += usize::from(letter.is_ascii_uppercase());
        is_hex &= letter.is_ascii_hexdigit();
        if !letter.is_ascii_alphabetic() || consonants > 5 {
            return false;
        }
    }
    let (length, has_digits) = (letters.len(), word.len() > letters.len());
    let is_hash = is_hex && word.len() >= if has_digits { 4 } else { 8 };
    let is_camel_case = capitals <= if has_digits { length / 4 } else { length.div_ceil(3) };
    length == 0
        || (length <= 24 && !is_hash && (is_camel_case || (capitals == length && length <= 12)))
}

/// Only letters pass, so no control or direction mark reaches a terminal or a page.
fn is_non_ascii_word(word: &str) -> bool {
    // Unicode counts these as letters, but they are invisible.
    const FILLERS: [char; 4] = ['\u{115f}', '\u{1160}', '\u{3164}', '\u{ffa0}'];
    let (length, capitals) = (word.chars().count(), word.matches(char::is_uppercase).count());
    (2..=24).contains(&length)
        && word.len() <= 48
        && (capitals <= length.div_ceil(3) || capitals == length)
        && word.chars().all(|letter| letter.is_alphabetic() && !FILLERS.contains(&letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_and_ids_go() {
        for (key, expected) in [
            ("session:42", "session:{id}"),
            ("user123:profile", "user{id}:profile"),
            ("api:v2:userProfile:7:feed", "api:v2:userProfile:{id}:feed"),
            ("celery-task-meta-550e8400-e29b-41d4-a716-446655440000", "celery-task-meta-{id}"),
            ("t:12345678-1234-41d4-a716-446655440000", "t:{id}"),
            ("stat:2027-01-02", "stat:{id}"),
            ("order_17_items", "order_{id}_items"),
            ("sess:Xk3-fine_Qz9", "sess:{id}"),
            ("sess:kqzvbnmwrtxa", "sess:{id}"),
            ("sess:aXbYcZdQeR", "sess:{id}"),
            ("OTP:JBSWYDPEHPKAXOPE", "OTP:{id}"),
            ("rate:10.0.0.1:ann@example.com", "rate:{ip}:{email}"),
            ("{cart:9}:deadbeef", "{cart:{id}}:{id}"),
            ("k:\x1b[31m<b>\"", "k:{id}[{id}"),
            ("user:*", "user:*"),
            ("корзина:7:menü_заказ12:订单", "корзина:{id}:menü_заказ{id}:订单"),
            ("k:é\u{202e}a:é\u{9b}a:é\u{3164}:é<b>:😀😀", "k:{id}:{id}:{id}:{id}:{id}"),
            ("token:пароль", "token:{id}"),
            ("", ""),
        ] {
            assert_eq!(shape(key.as_bytes()), expected);
        }
    }

    #[test]
    fn words_after_an_id_stay() {
        const UUID: &str = "550e8400-e29b-41d4-a716-446655440000";
        for (key, expected) in [
            (format!("{UUID}.reply.celery.pidbox"), "{id}.reply.celery.pidbox"),
            (format!("job-{UUID}-result_lock"), "job-{id}-result_lock"),
            ("12345678-1234-41d4-a716-446655440000.reply".into(), "{id}.reply"),
            ("img:Xk3_Qz9.thumb.png".into(), "img:{id}.thumb.png"),
            ("sess:Xk3Qz9_fine".into(), "sess:{id}"),
            ("jwt:eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI3In0.SflKxw".into(), "jwt:{id}"),
            ("t:3f9a-beef".into(), "t:{id}"),
        ] {
            assert_eq!(shape(key.as_bytes()), expected);
        }
    }

    #[test]
    fn every_uuid_and_hash_has_the_same_shape() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            // Digits are drawn often, since parts with only digits are the hard case.
            let mut hex = |length| -> String {
                let radix = [10, 11, 16][rng.usize(..3)];
                (0..length).map(|_| rng.digit(radix)).collect()
            };
            for id in [[8, 4, 4, 4, 12].map(&mut hex).join("-"), hex(32)] {
                assert_eq!(shape(format!("s:{id}").as_bytes()), "s:{id}", "{id}");
                assert_eq!(shape(format!("job-{id}.reply").as_bytes()), "job-{id}.reply", "{id}");
            }
        }
    }

    #[test]
    fn djangos_version_stays() {
        assert_eq!(shape(b":1:product:7"), ":1:product:{id}");
        assert_eq!(shape(b":123456:product"), ":{id}:product");
    }

    #[test]
    fn a_secret_that_reads_like_a_word_is_hidden() {
        for (key, expected) in [
            ("page:/login?password=word", "page:/login?password={id}"),
            ("page:/login?user=ann&pw=open:sesame&x=", "page:/login?user={id}&pw={id}&x="),
            ("dsn:host=db;Password=open;sesame", "dsn:host={id};Password={id}"),
            ("search:q=shoes:page:2", "search:q={id}:page:{id}"),
            ("rate:ip=10.0.0.1", "rate:ip={ip}"),
            ("apiToken:sesame:owner", "apiToken:{id}:owner"),
            ("password:reset:sesame", "password:reset:{id}"),
            ("secret::{sesame}", "secret::{{id}}"),
            ("token:*", "token:*"),
        ] {
            assert_eq!(shape(key.as_bytes()), expected);
        }
    }

    #[test]
    fn only_the_start_of_a_huge_key_is_read() {
        assert_eq!(shape(format!("blob:{}:tail", "7".repeat(5000)).as_bytes()), "blob:{id}");
    }

    #[test]
    fn a_shape_is_short() {
        for unit in ["ab:", "ab-", "1-x-", "X9z.word", "a=b&", "a:订单:", "яя-"] {
            assert!(shape(unit.repeat(10_000).as_bytes()).len() < 180);
        }
    }
}
