//! Reads what a key is for from its name.

/// Whether one of `words`, or its plural, is a whole word of the key, in any case: `lock` is in
/// `jobLock:7` and `JOB_LOCKS`, but not in `block` or `lockout`.
#[inline(always)]
pub fn has_word(key: &[u8], words: &[&str]) -> bool {
    let same_word = |a: &u8, b: &u8| {
        b.is_ascii_lowercase() && a.is_ascii_alphabetic()
            || b.is_ascii_uppercase() && a.is_ascii_uppercase()
    };
    let key = &key[..key.len().min(256)];
    let is_word_at = |at: usize| {
        let found = key[at..].chunk_by(same_word).next().unwrap_or_default();
        let ([singular @ .., b's' | b'S'] | singular) = found;
        (at == 0 || !same_word(&key[at - 1], &key[at]))
            && words.iter().any(|word| singular.eq_ignore_ascii_case(word.as_bytes()))
    };
    // Most bytes fail the first test, which is much cheaper than the second.
    let is_initial = |byte: u8| words.iter().any(|word| word.as_bytes()[0] == byte | 0x20);
    key.iter().enumerate().any(|(at, &byte)| is_initial(byte) && is_word_at(at))
}

pub fn is_named_like_a_lock(key: &[u8]) -> bool {
    has_word(key, &["lock", "redlock", "mutex"])
}

pub fn is_named_like_a_job(key: &[u8]) -> bool {
    has_word(key, &["job", "task", "queue", "bull", "celery", "dramatiq", "huey", "sidekiq"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_count() {
        for key in ["lock", "jobLock:7", "JOB_LOCKS", "a~lock", "lock7", "LockOwner"] {
            assert!(has_word(key.as_bytes(), &["lock"]), "{key}");
        }
        for key in ["", "block:7", "CLOCK", "lockout", "account:locked", "unlocks"] {
            assert!(!has_word(key.as_bytes(), &["lock"]), "{key}");
        }
    }
}
