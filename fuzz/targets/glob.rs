//! The glob matcher agrees with a model that tries every way to match.

#![no_main]

use libfuzzer_sys::fuzz_target;
use respguard::guard::Glob;

fuzz_target!(|input: (&[u8], &[u8])| {
    let (pattern, text) = input;
    assert_eq!(Glob::new(pattern).matches(text), model(pattern, text));

    let escaped: Vec<u8> = text.iter().flat_map(|&byte| [b'\\', byte]).collect();
    assert_eq!(Glob::new(escaped).matches(pattern), pattern == text);
});

fn model(mut pattern: &[u8], text: &[u8]) -> bool {
    // Whether the pattern so far matches the text's first 0, 1, 2... bytes.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    while let Some(&first) = pattern.split_off_first() {
        if first == b'*' {
            (1..reached.len()).for_each(|end| reached[end] |= reached[end - 1]);
        } else {
            let accepted = accepted_bytes(first, &mut pattern);
            let steps =
                reached.iter().zip(text).map(|(&here, &byte)| here && accepted[byte as usize]);
            reached = [false].into_iter().chain(steps).collect();
        }
    }
    reached[text.len()]
}

fn accepted_bytes(first: u8, rest: &mut &[u8]) -> [bool; 256] {
    let mut accepted = [first == b'?'; 256];
    if first != b'[' {
        let escaped = if first == b'\\' { rest.split_off_first() } else { None };
        accepted[*escaped.unwrap_or(&first) as usize] = true;
        return accepted;
    }
    let is_negated = rest.starts_with(b"^");
    *rest = &rest[usize::from(is_negated)..];
    while let Some(&from) = rest.split_off_first().filter(|&&byte| byte != b']') {
        if from == b'\\' && !rest.is_empty() {
            accepted[rest[0] as usize] = true;
            *rest = &rest[1..];
        } else if rest.len() >= 2 && rest[0] == b'-' {
            accepted[from.min(rest[1]) as usize..=from.max(rest[1]) as usize].fill(true);
            *rest = &rest[2..];
        } else {
            accepted[from as usize] = true;
        }
    }
    accepted.map(|listed| listed != is_negated)
}
