//! Finds a command's row by name, through a hash table built at compile time.

use super::{Spec, table::ROWS};

/// Every command that the proxy knows.
pub static COMMANDS: [Spec; ROWS.len()] = {
    let mut rows = [ROWS[0]; ROWS.len()];
    let mut id = 0;
    while id < rows.len() {
        rows[id] = Spec { id, ..ROWS[id] };
        id += 1;
    }
    rows
};

/// The row of every command that has no other.
pub static UNKNOWN: &Spec = &COMMANDS[0];

/// Looks up a name as people write it: `get`, `CONFIG SET` or `config|set`.
pub fn find(name: &str) -> Option<&'static Spec> {
    let mut words = name.split([' ', '|']).filter(|word| !word.is_empty()).map(str::as_bytes);
    by_words(words.next()?, words.next()).filter(|_| words.next().is_none())
}

#[inline]
pub(super) fn by_words(name: &[u8], subcommand: Option<&[u8]>) -> Option<&'static Spec> {
    let mut slot = hash(0, name);
    if let Some(subcommand) = subcommand {
        slot = hash(hash(slot, b" "), subcommand);
    }
    loop {
        let spec = match SLOTS[slot % SLOT_COUNT] {
            0 => return None,
            id => &COMMANDS[usize::from(id)],
        };
        let matches = match (strip_word(spec.name.as_bytes(), name), subcommand) {
            (Some([]), None) => true,
            (Some([b' ', rest @ ..]), Some(word)) => strip_word(rest, word) == Some(&[]),
            _ => false,
        };
        if matches {
            return Some(spec);
        }
        slot = slot.wrapping_add(1);
    }
}

const SLOT_COUNT: usize = 4096;

static SLOTS: [u16; SLOT_COUNT] = {
    let mut slots = [0; SLOT_COUNT];
    let mut id = 1;
    while id < ROWS.len() {
        let mut slot = hash(0, ROWS[id].name.as_bytes()) % SLOT_COUNT;
        while slots[slot] != 0 {
            slot = (slot + 1) % SLOT_COUNT;
        }
        slots[slot] = id as u16;
        id += 1;
    }
    slots
};

/// Ignores case, and whatever is past the length of any real name.
const fn hash(mut state: usize, word: &[u8]) -> usize {
    let mut index = 0;
    while index < word.len() && index < 64 {
        state = state.wrapping_mul(33).wrapping_add((word[index] | 0x20) as usize);
        index += 1;
    }
    state
}

#[inline]
fn strip_word<'a>(name: &'a [u8], word: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = name.split_at_checked(word.len())?;
    let same = |(&ours, theirs): (&u8, &u8)| ours == theirs.to_ascii_uppercase() && ours != b' ';
    start.iter().zip(word).all(same).then_some(rest)
}
