//! Escapes text from clients, so that it cannot control a terminal.

use std::fmt::{self, Write};

use serde::Serialize;

/// Displays text with escapes such as `\n` and `\u{1b}` for whatever is not printable.
pub fn printable(text: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        text.chars().try_for_each(|character| match is_printable(character) {
            true => f.write_char(character),
            false => write!(f, "{}", character.escape_debug()),
        })
    })
}

/// One line of JSON in which whatever is not printable is a `\u` escape.
pub fn printable_json(value: &impl Serialize) -> String {
    escape_json(&serde_json::to_string(value).expect("its maps have strings for keys"))
}

/// Escapes the characters that JSON allows but that are not printable. Outside strings, JSON has
/// only line breaks.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character == '\n' || is_printable(character) {
            escaped.push(character);
        } else {
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units);
            escaped.extend(units.iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    escaped
}

/// False for controls, and for invisible characters such as those that reverse the writing
/// direction.
pub fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~') || character.escape_debug().len() == 1
}
