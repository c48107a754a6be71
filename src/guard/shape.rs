//! A key's shape: the key with ids, hashes, addresses and numbers replaced.

/// A shape is printable ASCII, and at most about this long.
const MAX_LENGTH: usize = 120;

/// A key may be huge, and is shaped on the worker.
const READ_OF_KEY: usize = 1024;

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
    for part in key.split_inclusive(|&byte| is_separator(byte)) {
        if out.len() > MAX_LENGTH {
            out.truncate(MAX_LENGTH);
            return out.push_str("...");
        }
        let separator = part.last().copied().filter(|&byte| is_separator(byte));
        write_segment(&part[..part.len() - usize::from(separator.is_some())], out);
        out.extend(separator.map(char::from));
    }
}

fn is_separator(byte: u8) -> bool {
    matches!(
        byte,
        b':' | b'/' | b'|' | b' ' | b'{' | b'}' | b'=' | b',' | b'#' | b';' | b'*' | b'?'
    ) || matches!(byte, b'(' | b')' | b'[' | b']')
}

/// Keeps the leading words of a segment. From the first id on, all of it may be one token.
fn write_segment(segment: &[u8], out: &mut String) {
    if !segment.is_empty() && segment.iter().all(u8::is_ascii_digit) {
        return out.push_str("{id}");
    } else if segment.contains(&b'@') {
        return out.push_str("{email}");
    } else if segment.contains(&b'.') && std::str::from_utf8(segment).is_ok_and(is_ipv4) {
        return out.push_str("{ip}");
    }
    let is_joiner = |byte: &u8| matches!(byte, b'.' | b'-' | b'_' | b'~');
    let mut after_number = false;
    for part in segment.split_inclusive(is_joiner) {
        let joiner = part.last().copied().filter(is_joiner);
        let word = &part[..part.len() - usize::from(joiner.is_some())];
        let digits = word.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let letters = &word[..word.len() - digits];
        if out.len() > MAX_LENGTH || !is_word(letters, word) {
            out.truncate(out.len() - if after_number { "{id}-".len() } else { 0 });
            return out.push_str("{id}");
        } else if after_number && letters.is_empty() && digits > 0 {
            out.pop();
        } else {
            let is_version = letters.len() == 1 && digits == 1;
            let kept = if is_version { word } else { letters };
            out.extend(kept.iter().copied().map(char::from));
            after_number = digits > 0 && !is_version;
            out.push_str(if after_number { "{id}" } else { "" });
        }
        out.extend(joiner.map(char::from));
    }
}

fn is_ipv4(text: &str) -> bool {
    text.parse::<std::net::Ipv4Addr>().is_ok()
}

/// Whether `letters`, which is `word` without its trailing digits, reads like something a person wrote.
fn is_word(letters: &[u8], word: &[u8]) -> bool {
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
            ("", ""),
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
        for unit in ["ab:", "ab-", "1-x-"] {
            assert!(shape(unit.repeat(10_000).as_bytes()).len() < 160);
        }
    }
}
