//! Lets rules group keys by shape.

use std::{cell::RefCell, time::Instant};

use super::{
    recent::{RecentMap, fingerprint, fingerprint_of},
    shape::write_shape,
    shape_folder::ShapeFolder,
};

thread_local! {
    /// Each worker learns for itself, so that shaping a key takes no lock.
    static FOLDER: RefCell<ShapeFolder> = RefCell::default();
    static SHAPE: RefCell<String> = RefCell::default();
}

/// The same for all keys of one folded shape.
pub fn shape_fingerprint(db: Option<u32>, key: &[u8]) -> u64 {
    SHAPE.with_borrow_mut(|shape| {
        FOLDER.with_borrow_mut(|folder| folder.write_shape(key, shape));
        fingerprint(db, shape.as_bytes())
    })
}

impl RecentMap<()> {
    /// Whether no key of this shape came lately. Limits checks to one for each shape and lifetime.
    pub fn is_new_shape(&self, db: Option<u32>, key: &[u8], now: Instant) -> bool {
        // Folding costs more than shaping, and most keys stop at the first test.
        let unfolded = SHAPE.with_borrow_mut(|shape| {
            write_shape(key, shape);
            fingerprint_of(("unfolded", db, &shape))
        });
        self.insert_new(unfolded, (), now) && self.insert_new(shape_fingerprint(db, key), (), now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guard::testing::{name, start_of_time};

    #[test]
    fn keys_that_differ_by_a_name_soon_count_as_one_shape() {
        let seen = RecentMap::new(4096, Duration::from_secs(60));
        let is_new = |n: &usize| {
            seen.is_new_shape(Some(0), format!("session:{}", name(*n)).as_bytes(), start_of_time())
        };
        assert_eq!((0..500).filter(is_new).count(), 32);
    }
}
