//! Shapes a run of keys such as `user:1`, `user:2` only once.

use super::shape::{READ_OF_KEY, write_shape};
use crate::guard::fingerprint_of;

/// The shape of the latest key. It saves the work for a key that differs only in a final number.
#[derive(Debug, Default)]
pub struct LastShape {
    /// The key without its final number. It is empty for any other key.
    stem: Vec<u8>,
    shape: String,
    /// A fingerprint of the shape.
    id: u64,
}

impl LastShape {
    /// Gives the same as [`shape`](super::shape()), and its fingerprint.
    #[inline]
    pub fn of(&mut self, key: &[u8]) -> (&str, u64) {
        let is_number = |rest: &[u8]| !rest.is_empty() && rest.iter().all(u8::is_ascii_digit);
        let is_known = !self.stem.is_empty()
            && key.len() <= READ_OF_KEY
            && key.strip_prefix(&self.stem[..]).is_some_and(is_number);
        if !is_known {
            self.replace(key);
        }
        (&self.shape, self.id)
    }

    fn replace(&mut self, key: &[u8]) {
        write_shape(key, &mut self.shape);
        self.id = fingerprint_of(self.shape.as_str());
        self.stem.clear();
        let digits = key.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let stem = &key[..key.len() - digits];
        // After `=`, a colon may be part of a value and not a separator.
        if digits > 0 && key.len() <= READ_OF_KEY && stem.ends_with(b":") && !stem.contains(&b'=') {
            self.stem.extend_from_slice(stem);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::shape;

    #[test]
    fn the_shape_never_depends_on_the_key_before() {
        let long = "word:".repeat(110);
        let parts = [":", ":", "1", "10.0.0.", "user", "v", "token", "?a=", "&", "-", "@", &long];
        let (mut rng, mut last) = (fastrand::Rng::with_seed(1), LastShape::default());
        for _ in 0..3000 {
            let stem: String = (0..rng.usize(..6)).map(|_| rng.choice(parts).unwrap()).collect();
            for _ in 0..4 {
                let end = rng.choice([":7", ":12345678", ":", ":7x", "7", "300", ""]).unwrap();
                let key = format!("{stem}{end}");
                assert_eq!(last.of(key.as_bytes()).0, shape(key.as_bytes()), "{key}");
            }
        }
    }
}
