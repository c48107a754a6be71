//! Shapes a key only once for all who ask in turn, and so a run of keys such as `user:1`, `user:2`.

use std::cell::RefCell;

use super::shape::{READ_OF_KEY, write_shape};
use crate::guard::fingerprint_of;

/// Gives `work` the same as [`shape`](super::shape()), and its fingerprint. It must not call this again.
#[inline]
pub fn with_shape<R>(key: &[u8], work: impl FnOnce(&str, u64) -> R) -> R {
    thread_local!(static LAST: RefCell<LastShape> = RefCell::new(LastShape::new()));
    LAST.with_borrow_mut(|last| {
        let key = &key[..key.len().min(READ_OF_KEY)];
        if !last.fits(key) {
            last.replace(key);
        }
        work(&last.shape, last.id)
    })
}

struct LastShape {
    /// The key, or only its start if any number after that gives the same shape.
    stem: Vec<u8>,
    takes_number: bool,
    shape: String,
    id: u64,
}

impl LastShape {
    fn new() -> Self {
        Self { stem: Vec::new(), takes_number: false, shape: String::new(), id: fingerprint_of("") }
    }

    #[inline]
    fn fits(&self, key: &[u8]) -> bool {
        key.strip_prefix(&self.stem[..]).is_some_and(|rest| {
            rest.is_empty() != self.takes_number && rest.iter().all(u8::is_ascii_digit)
        })
    }

    fn replace(&mut self, key: &[u8]) {
        write_shape(key, &mut self.shape);
        self.id = fingerprint_of(self.shape.as_str());
        let digits = key.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let stem = &key[..key.len() - digits];
        // After `=`, a colon may be part of a value and not a separator.
        self.takes_number = digits > 0 && stem.ends_with(b":") && !stem.contains(&b'=');
        self.stem.clear();
        self.stem.extend_from_slice(if self.takes_number { stem } else { key });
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
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let stem: String = (0..rng.usize(..6)).map(|_| rng.choice(parts).unwrap()).collect();
            for _ in 0..4 {
                let end = rng.choice([":7", ":12345678", ":", ":7x", "7", "300", ""]).unwrap();
                let key = format!("{stem}{end}");
                let found = with_shape(key.as_bytes(), |shape, _| shape.to_owned());
                assert_eq!(found, shape(key.as_bytes()), "{key}");
            }
        }
    }
}
