//! The bytes of a script as Lua 5.1 reads them: shebang, strings, comments and numbers.

use bstr::ByteSlice;

use super::budget::Budget;

const MAX_SOURCE: usize = 8 << 20;
/// Bytes outside strings and comments. The parser needs a few hundred bytes of memory for each.
const MAX_CODE: usize = 512 << 10;
/// From this level on, tools that count it in a byte disagree with Lua on where the string ends.
const MAX_BRACKET_LEVEL: usize = 256;
const TOO_LARGE: &str = "it is too large to analyse";

/// Whether the shebang line has `flags=no-writes`.
pub fn declares_no_writes(source: &[u8]) -> bool {
    shebang(source)
        .fields_with(|c| c.is_ascii_whitespace())
        .filter_map(|field| field.strip_prefix(b"flags="))
        .any(|flags| flags.split_str(",").any(|flag| flag == b"no-writes"))
}

/// A copy of the source for the parser, with every token at its own offset.
///
/// The grammar is for a later Lua, and fails on some code that Redis accepts: `'\.'`, a raw NUL,
/// `goto` as a name. So comments become spaces, strings become `"   "`, and later keywords are
/// respelled. Names and strings are then read from the source itself.
pub fn mask(source: &[u8], budget: &mut Budget) -> Option<Vec<u8>> {
    if source.len() > MAX_SOURCE {
        budget.give_up(TOO_LARGE);
        return None;
    }
    let mut masked = vec![b' '; source.len()];
    let mut at = shebang(source).len();
    let mut code = 0;
    while let Some(rest @ [first, ..]) = source.get(at..) {
        budget.spend(1)?;
        if let Some(comment) = rest.strip_prefix(b"--") {
            at += 2 + long_bracket_len(comment, budget)
                .unwrap_or_else(|| comment.find_byteset(b"\r\n").unwrap_or(comment.len()));
        } else if first.is_ascii_whitespace() {
            at += rest.iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        } else if let Some(len) = quoted_len(rest).or_else(|| long_bracket_len(rest, budget)) {
            masked[at] = b'"';
            masked[at + len - 1] = b'"';
            at += len;
            code += 2;
        } else {
            let len = rest.iter().take_while(|byte| is_name_byte(**byte)).count().max(1);
            masked[at..at + len].copy_from_slice(&rest[..len]);
            if matches!(&rest[..len], b"goto" | b"global") {
                masked[at] = b'_';
            }
            at += len;
            code += len;
        }
        if code > MAX_CODE {
            budget.give_up(TOO_LARGE);
            return None;
        }
    }
    Some(masked)
}

/// The value of a string literal, given with its quotes or brackets.
pub fn string(literal: &[u8]) -> Vec<u8> {
    let edge = bracket_level(literal).map_or(1, |level| level + 2);
    let body = literal.get(edge..literal.len().saturating_sub(edge)).unwrap_or_default();
    if edge > 1 {
        return body[newline_len(body)..].to_vec();
    }
    let mut value = Vec::with_capacity(body.len());
    let mut rest = body;
    while let Some((plain, escaped)) = rest.split_once_str(b"\\") {
        value.extend_from_slice(plain);
        let (byte, len) = escape(escaped);
        value.extend(byte);
        rest = &escaped[len..];
    }
    value.extend_from_slice(rest);
    value
}

pub fn number(text: &[u8]) -> Option<f64> {
    let text = text.to_str().ok()?;
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok().map(|n| n as f64),
        None => text.parse().ok(),
    }
}

fn shebang(source: &[u8]) -> &[u8] {
    source.lines().next().filter(|line| line.starts_with(b"#!")).unwrap_or_default()
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// The length of the quoted string that starts `text`. An unfinished one ends with its line.
fn quoted_len(text: &[u8]) -> Option<usize> {
    let quote = *text.first().filter(|byte| matches!(byte, b'"' | b'\''))?;
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += 1;
        if byte == quote || byte == b'\n' {
            break;
        }
        if byte == b'\\' {
            at += escape(&text[at..]).1;
        }
    }
    Some(at)
}

/// The length of the long bracket that starts `text`. An unfinished one takes all the rest.
fn long_bracket_len(text: &[u8], budget: &mut Budget) -> Option<usize> {
    let level = bracket_level(text)?;
    if level >= MAX_BRACKET_LEVEL {
        budget.give_up("it has a long bracket of level 256 or more");
    }
    let close = [b"]", &text[1..=level], b"]"].concat();
    Some(text[close.len()..].find(&close).map_or(text.len(), |at| at + 2 * close.len()))
}

fn bracket_level(text: &[u8]) -> Option<usize> {
    let rest = text.strip_prefix(b"[")?;
    let level = rest.iter().take_while(|byte| **byte == b'=').count();
    (rest.get(level) == Some(&b'[')).then_some(level)
}

/// The byte that the text after a backslash stands for, and how much of the text that takes.
fn escape(text: &[u8]) -> (Option<u8>, usize) {
    let byte = match text.first() {
        None => return (None, 0),
        Some(b'0'..=b'9') => {
            let len = text.iter().take(3).take_while(|byte| byte.is_ascii_digit()).count();
            return (text[..len].to_str().ok().and_then(|digits| digits.parse().ok()), len);
        }
        Some(b'\n' | b'\r') => return (Some(b'\n'), newline_len(text)),
        Some(b'a') => 7,
        Some(b'b') => 8,
        Some(b't') => b'\t',
        Some(b'n') => b'\n',
        Some(b'v') => 11,
        Some(b'f') => 12,
        Some(b'r') => b'\r',
        Some(other) => *other,
    };
    (Some(byte), 1)
}

fn newline_len(text: &[u8]) -> usize {
    match text {
        [b'\r', b'\n', ..] | [b'\n', b'\r', ..] => 2,
        [b'\r' | b'\n', ..] => 1,
        _ => 0,
    }
}
