//! Learns which positions of a key shape hold names, and replaces those by `{id}`.
//!
//! One key cannot show that the `ann` of `cache:user:ann` is an id. Many keys that differ at that
//! position can.

use std::mem::take;

use foldhash::{HashMap, HashSet};

use super::{shape::ID, shape::is_separator};
use crate::guard::{PLACEHOLDERS, fingerprint_of, write_shape};

/// A position folds once it has had this many different words.
const MAX_WORDS: usize = 32;
/// The limit at the start of a key and before an id, where a large app has many kinds of key.
const MAX_KINDS: usize = 128;
/// With more words than this in all, counting starts again. Folded positions stay folded.
const MAX_REMEMBERED: usize = 50_000;
const MAX_FOLDS: usize = 8192;

/// Makes shapes in which a position with many different words is `{id}`. It takes at most 3 MB.
#[derive(Debug, Default)]
pub struct ShapeFolder {
    /// The fingerprint of each position and word that has been counted.
    seen: HashSet<u64>,
    /// How many different words each position has had.
    counts: HashMap<u64, usize>,
    folded: HashSet<u64>,
    /// Holds the unfolded shape, to spare an allocation for each key.
    scratch: String,
}

/// A word of a shape, and where it stands.
struct Word<'a> {
    text: &'a str,
    /// The fingerprint of the text before the word and of the punctuation after it.
    position: u64,
    limit: usize,
}

impl ShapeFolder {
    /// Learns from the key, and returns its shape.
    pub fn shape(&mut self, key: &[u8]) -> String {
        let mut shape = String::new();
        self.write_shape(key, &mut shape);
        shape
    }

    /// Like [`shape`](Self::shape), into a buffer that can be used again.
    pub fn write_shape(&mut self, key: &[u8], out: &mut String) {
        let mut unfolded = take(&mut self.scratch);
        write_shape(key, &mut unfolded);
        fold(&unfolded, out, |word| self.count(word));
        self.scratch = unfolded;
    }

    /// Like [`shape`](Self::shape), where only the key's shape is known.
    pub fn learn(&mut self, shape: &str) -> String {
        let mut folded = String::new();
        fold(shape, &mut folded, |word| self.count(word));
        folded
    }

    /// Brings a shape that was made earlier up to date, without learning from it.
    pub fn refold(&self, shape: &str) -> String {
        let mut folded = String::new();
        fold(shape, &mut folded, |word| self.folded.contains(&word.position));
        folded
    }

    /// How many positions have folded. When it goes up, earlier shapes need [`refold`](Self::refold).
    pub fn folds(&self) -> usize {
        self.folded.len()
    }

    /// Counts the word, and returns whether its position is folded.
    fn count(&mut self, word: &Word) -> bool {
        if self.folded.contains(&word.position) {
            return true;
        }
        if self.seen.len() >= MAX_REMEMBERED {
            self.seen.clear();
            self.counts.clear();
        }
        if !self.seen.insert(fingerprint_of((word.position, word.text))) {
            return false;
        }
        let count = self.counts.entry(word.position).or_default();
        *count += 1;
        *count >= word.limit && self.folded.len() < MAX_FOLDS && self.folded.insert(word.position)
    }
}

/// Copies `shape` to `out`. A folded word takes the rest of its segment with it, so that
/// `post:my-first-post` becomes `post:{id}`.
fn fold(shape: &str, out: &mut String, mut is_folded: impl FnMut(&Word) -> bool) {
    out.clear();
    let mut tokens = Tokens(shape);
    while let Some(token) = tokens.next() {
        let is_word = token.starts_with(char::is_alphanumeric);
        if is_word && is_folded(&Word::new(out, token, tokens.0)) {
            out.push_str(ID);
            tokens.skip_segment();
        } else {
            out.push_str(token);
        }
    }
}

impl<'a> Word<'a> {
    /// The words that follow are left out of the position, since they may vary too.
    fn new(before: &str, text: &'a str, after: &str) -> Self {
        let mut position = fingerprint_of((before, after.bytes().next()));
        let mut precedes_id = false;
        for token in Tokens(after) {
            if is_placeholder(token) || ends_segment(token) {
                position = fingerprint_of((position, token));
                precedes_id |= is_placeholder(token);
            }
        }
        let is_first = !before.contains(char::is_alphabetic);
        Self { text, position, limit: if is_first || precedes_id { MAX_KINDS } else { MAX_WORDS } }
    }
}

/// Splits a shape into placeholders, words and single other characters.
#[derive(Clone)]
struct Tokens<'a>(&'a str);

impl Tokens<'_> {
    fn skip_segment(&mut self) {
        while self.clone().next().is_some_and(|token| !ends_segment(token)) {
            self.next();
        }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let first = self.0.chars().next()?;
        let length = if first.is_alphanumeric() {
            self.0.find(|c: char| !c.is_alphanumeric()).unwrap_or(self.0.len())
        } else {
            let placeholder = PLACEHOLDERS.into_iter().find(|it| self.0.starts_with(it));
            placeholder.map_or(first.len_utf8(), str::len)
        };
        let (token, rest) = self.0.split_at(length);
        self.0 = rest;
        Some(token)
    }
}

fn is_placeholder(token: &str) -> bool {
    PLACEHOLDERS.contains(&token)
}

fn ends_segment(token: &str) -> bool {
    matches!(token.as_bytes(), &[byte] if is_separator(byte))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::name;

    /// A folder that has seen `count` keys, in which each `#` is a name of its own.
    fn after(count: usize, pattern: &str) -> ShapeFolder {
        let mut folder = ShapeFolder::default();
        for n in 0..count {
            folder.shape(pattern.replace('#', &name(n)).as_bytes());
        }
        folder
    }

    #[test]
    fn a_position_with_many_words_folds() {
        for (pattern, expected) in [
            ("cache:user:#", "cache:user:{id}"),
            ("user:#:profile", "user:{id}:profile"),
            ("follows:#:#", "follows:{id}:{id}"),
            ("session_#", "session_{id}"),
            ("post:#-is-#:7", "post:{id}:{id}"),
            ("#:cart", "{id}:cart"),
            ("{user:#}:feed", "{user:{id}}:feed"),
            (":1:profile:#42", ":1:profile:{id}"),
        ] {
            let key = pattern.replace('#', "zoe");
            assert_eq!(after(300, pattern).shape(key.as_bytes()), expected);
        }
    }

    #[test]
    fn a_few_words_and_many_kinds_of_key_stay() {
        assert_eq!(after(20, "queue:#").shape(b"queue:mail"), "queue:mail");
        assert_eq!(after(100, "app:#:7").shape(b"app:order:7"), "app:order:{id}");
        let mut folder = after(300, "stats:#");
        assert_eq!(folder.shape(b"stats:daily:7"), "stats:daily:{id}");
        assert_eq!(folder.shape(b"other:daily"), "other:daily");
    }

    #[test]
    fn earlier_shapes_can_be_brought_up_to_date() {
        let mut folder = ShapeFolder::default();
        let shapes: Vec<_> =
            (0..50).map(|n| folder.learn(&format!("cache:user:{}", name(n)))).collect();
        assert_eq!((&*shapes[0], folder.folds()), (&*format!("cache:user:{}", name(0)), 1));
        assert!(shapes.iter().all(|shape| folder.refold(shape) == "cache:user:{id}"));
        assert_eq!(folder.refold("é:{email}:"), "é:{email}:");
    }

    #[test]
    fn memory_is_bounded_and_folds_are_kept() {
        let mut folder = after(50, "cache:user:#");
        for n in 0..30_000 {
            folder.shape(
                format!("{}:{}:{}:a:b", name(n % 31), name(n / 31 % 31), name(n / 961)).as_bytes(),
            );
        }
        assert!(folder.seen.len() <= MAX_REMEMBERED && folder.counts.len() <= MAX_REMEMBERED);
        assert_eq!(folder.refold("cache:user:zoe"), "cache:user:{id}");
    }
}
