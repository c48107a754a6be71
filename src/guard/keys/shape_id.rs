//! Lets rules group keys by shape.

use std::{cell::RefCell, time::Instant};

use foldhash::HashMap;

use crate::guard::{RecentMap, ShapeFolder, fingerprint, fingerprint_of, with_shape};

/// Bounds the table of folded shapes, which is emptied when it is full.
const REMEMBERED: usize = 1024;

thread_local! {
    /// Each worker learns for itself, so that shaping a key takes no lock.
    static SHAPER: RefCell<Shaper> = RefCell::default();
}

#[derive(Default)]
struct Shaper {
    folder: ShapeFolder,
    /// The fingerprints of recent shapes before and after folding, which costs more than shaping.
    folded: HashMap<u64, u64>,
}

/// The same for all keys of one folded shape.
pub fn shape_fingerprint(db: Option<u32>, key: &[u8]) -> u64 {
    SHAPER.with_borrow_mut(|Shaper { folder, folded }| {
        if folded.len() >= REMEMBERED {
            folded.clear();
        }
        with_shape(key, |unfolded, id| {
            let id = fingerprint_of((folder.folds(), db, id));
            *folded.entry(id).or_insert_with(|| fingerprint(db, folder.learn(unfolded).as_bytes()))
        })
    })
}

impl RecentMap<()> {
    /// Whether no key of this shape came lately. Limits checks to one for each shape and lifetime.
    pub fn is_new_shape(&self, db: Option<u32>, key: &[u8], now: Instant) -> bool {
        self.insert_new(shape_fingerprint(db, key), (), now)
    }
}
