//! Redis's glob patterns: `*`, `?`, `[a-z]`, `[^a]` and `\` escapes, on bytes.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Glob(Box<[u8]>);

impl Glob {
    pub fn new(pattern: impl AsRef<[u8]>) -> Self {
        Self(pattern.as_ref().into())
    }

    /// Takes at most pattern × text steps, since only the latest `*` is ever retried.
    pub fn matches(&self, mut text: &[u8]) -> bool {
        let mut pattern = &self.0[..];
        let mut latest_star: Option<(&[u8], &[u8])> = None;
        loop {
            match (pattern, text) {
                ([b'*'], _) | ([], []) => return true,
                ([b'*', rest @ ..], _) => (pattern, latest_star) = (rest, Some((rest, text))),
                (_, [byte, tail @ ..]) if let Some(rest) = match_one(pattern, *byte) => {
                    (pattern, text) = (rest, tail);
                }
                _ => {
                    let Some((rest, [_, tail @ ..])) = latest_star else { return false };
                    (pattern, text, latest_star) = (rest, tail, Some((rest, tail)));
                }
            }
        }
    }

    /// Whether some text that starts with `prefix` can match.
    pub fn may_match_after(&self, prefix: &[u8]) -> bool {
        let mut pattern = &self.0[..];
        for &byte in prefix {
            match (pattern, match_one(pattern, byte)) {
                ([b'*', ..], _) => return true,
                (_, Some(rest)) => pattern = rest,
                (_, None) => return false,
            }
        }
        true
    }

    /// Whether every text that starts with `prefix` matches.
    pub fn matches_all_after(&self, prefix: &[u8]) -> bool {
        self.elements().last() == Some(Element::Star) && self.matches(prefix)
    }

    /// The runs of plain bytes. Every text that matches contains each of them.
    pub fn literals(&self) -> Vec<Vec<u8>> {
        let mut runs = vec![Vec::new()];
        for element in self.elements() {
            match (element, runs.last_mut()) {
                (Element::Byte(byte), Some(run)) => run.push(byte),
                _ => runs.push(Vec::new()),
            }
        }
        runs.retain(|run| !run.is_empty());
        runs
    }

    fn elements(&self) -> impl Iterator<Item = Element> {
        let mut pattern = &self.0[..];
        std::iter::from_fn(move || {
            let element;
            (element, pattern) = match pattern {
                [] => return None,
                [b'*', rest @ ..] => (Element::Star, rest),
                [b'?', rest @ ..] => (Element::Choice, rest),
                [b'[', b'^', class @ ..] | [b'[', class @ ..] => {
                    (Element::Choice, search_class(class, 0).1)
                }
                [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (Element::Byte(*byte), rest),
            };
            Some(element)
        })
    }
}

#[derive(PartialEq)]
enum Element {
    Byte(u8),
    /// `?` or a class.
    Choice,
    Star,
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        bstr::BStr::new(&self.0).fmt(f)
    }
}

/// The rest of the pattern, if its first element matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (matched, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = search_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => search_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    matched.then_some(rest)
}

fn search_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (low, high, rest) = match class {
            [] => return (found, class),
            [b']', rest @ ..] => return (found, rest),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [only, rest @ ..] => (only, only, rest),
        };
        found |= (*low..=*high).contains(&byte);
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_read_as_in_redis() {
        for (pattern, text, matches) in [
            ("billing:*", "billing:a/b", true),
            ("{tag}*", "{tag}:1", true),
            ("*a*b", "xaxbxb", true),
            ("*a*b", "xaxbx", false),
            ("h?llo", "hllo", false),
            ("[z-a]x", "mx", true),
            ("[^a-c]", "b", false),
            ("[\\]]", "]", true),
            ("[ab", "b", true),
            ("a\\*", "ab", false),
            ("a\\", "a\\", true),
            ("", "", true),
        ] {
            assert_eq!(Glob::new(pattern).matches(text.as_bytes()), matches, "{pattern} {text}");
        }
    }

    #[test]
    fn many_stars_do_not_explode() {
        assert!(!Glob::new("a*".repeat(50) + "b").matches(&[b'a'; 10_000]));
    }
}
