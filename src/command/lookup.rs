//! Finds a command's row by name, through a hash table built at compile time.

use super::{Access, Role, Spec, table::ROWS};
use crate::resp::Request;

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

/// The row of a finding that is about a connection, not about a command.
pub static CONNECTION: &Spec = &Spec { name: "(connection)", access: Access::Other, ..ROWS[0] };

/// Looks up a name as people write it: `get`, `CONFIG SET` or `config|set`.
pub fn find(name: &str) -> Option<&'static Spec> {
    let words = name.split([' ', '|']).filter(|word| !word.is_empty()).map(str::as_bytes);
    let words: Vec<_> = words.collect();
    by_words(words.first()?, &words[1..])
}

/// The row of a command that the proxy makes from these words.
pub fn find_words(words: &[&[u8]]) -> &'static Spec {
    match words.first().and_then(|name| by_words(name, &[])) {
        Some(spec) if spec.role == Role::Container => {
            by_words(words[0], words.get(1..2).unwrap_or_default()).unwrap_or(spec)
        }
        spec => spec.unwrap_or(UNKNOWN),
    }
}

/// The row of a container's subcommand, or the container's own if the table has none.
pub(super) fn subcommand(container: &'static Spec, request: Request) -> &'static Spec {
    let (name, Some(second)) = (container.name.as_bytes(), request.arg(1)) else {
        return container;
    };
    // The third word is an option, which Redis compares only up to a NUL.
    let third = request.arg(2).filter(|_| matches!(container.name, "ACL" | "CLUSTER"));
    let third = third.and_then(|word| word.split(|&byte| byte == 0).next());
    third
        .and_then(|third| by_words(name, &[second, third]))
        .or_else(|| by_words(name, &[second]))
        .unwrap_or(container)
}

#[inline(always)]
pub(super) fn by_words(name: &[u8], subcommand: &[&[u8]]) -> Option<&'static Spec> {
    let packed =
        subcommand.iter().fold(pack(0, name), |packed, word| pack(pack(packed, b" "), word));
    let mut index = first_slot(packed);
    loop {
        let slot = &SLOTS[index % SLOT_COUNT];
        let spec = slot.spec?;
        let needs_no_comparison =
            || subcommand.is_empty() && slot.is_short && name.len() == spec.name.len();
        if slot.packed == packed && (needs_no_comparison() || spells(spec, name, subcommand)) {
            return Some(spec);
        }
        index += 1;
    }
}

const SLOT_COUNT: usize = 2048;

#[derive(Clone, Copy)]
struct Slot {
    packed: u64,
    spec: Option<&'static Spec>,
    /// The name is at most eight letters, so `packed` and its length tell it from any other word.
    is_short: bool,
}

static SLOTS: [Slot; SLOT_COUNT] = {
    let mut slots = [Slot { packed: 0, spec: None, is_short: false }; SLOT_COUNT];
    let mut id = 1;
    while id < ROWS.len() {
        let name = ROWS[id].name.as_bytes();
        let (packed, mut letters) = (pack(0, name), 0);
        while letters < name.len() && name[letters].is_ascii_uppercase() {
            letters += 1;
        }
        let mut index = first_slot(packed);
        while slots[index].spec.is_some() {
            index = (index + 1) % SLOT_COUNT;
        }
        slots[index] = Slot {
            packed,
            spec: Some(&COMMANDS[id]),
            is_short: letters == name.len() && letters <= 8,
        };
        id += 1;
    }
    slots
};

/// Keeps the last eight bytes, with letters in upper case. No real word has over 32 bytes.
#[inline(always)]
const fn pack(mut packed: u64, word: &[u8]) -> u64 {
    let mut index = 0;
    while index < word.len() && index < 32 {
        packed = packed << 8 | (word[index] & !0x20) as u64;
        index += 1;
    }
    packed
}

const fn first_slot(packed: u64) -> usize {
    (packed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_COUNT.ilog2())) as usize
}

fn spells(spec: &Spec, name: &[u8], subcommand: &[&[u8]]) -> bool {
    let (ours, theirs) =
        (spec.name.split(' '), [name].into_iter().chain(subcommand.iter().copied()));
    ours.clone().count() == theirs.clone().count()
        && ours.zip(theirs).all(|(ours, theirs)| ours.as_bytes().eq_ignore_ascii_case(theirs))
}
