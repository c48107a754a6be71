//! Keeps the results of work that a log asks for again and again.

use std::hash::Hash;

use foldhash::HashMap;

use crate::guard::fingerprint_of;

const CAPACITY: usize = 4096;

/// Results by the fingerprint of their input. It pays because a log has millions of commands, but
/// few senders and key shapes. When it is full it starts again.
pub struct Memo<T>(HashMap<u64, T>);

impl<T> Memo<T> {
    /// `input` is all that the result of `work` depends on.
    pub fn get(&mut self, input: impl Hash, work: impl FnOnce() -> T) -> &T {
        if self.0.len() == CAPACITY {
            self.0.clear();
        }
        self.0.entry(fingerprint_of(input)).or_insert_with(work)
    }
}

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_done_once_and_in_fixed_space() {
        let mut memo = Memo::default();
        for input in 0..3 * CAPACITY {
            assert_eq!(*memo.get(input, || input), input);
            assert!(memo.0.len() <= CAPACITY);
        }
        memo.get("again", || 1);
        assert_eq!(*memo.get("again", || 2), 1);
    }
}
