//! Use and expiry by key shape, from the commands of a log or from the keys of a scan.

use std::collections::BTreeMap;

use serde::Serialize;

use super::counts;
use crate::{guard::ShapeFolder, observe::traffic::Ranking};

const MAX_TYPES_OF_SHAPE: usize = 8;

pub struct Shapes {
    pub folder: ShapeFolder,
    shapes: Ranking<(String, ShapeTotals)>,
    /// The same keys by their first word, which accounts for the shapes that a full table forgets.
    prefixes: Ranking<(String, ShapeTotals)>,
}

/// A scan adds one for each key, and a log one for each key of each command.
#[derive(Debug, Default, Clone)]
pub struct ShapeTotals {
    pub usage: Usage,
    /// The replies to TYPE.
    pub kinds: Vec<Vec<u8>>,
    /// Keys that have neither an expiry nor a policy, or writes that left one so, such as a SET.
    pub untimed: u64,
    /// Commands such as EXPIRE, each of which may follow one of those writes.
    pub later_expiries: u64,
    /// Writes that kept whatever expiry the key had, such as HSET.
    pub updates: u64,
    /// The updates of keys that had been given no expiry so far, and those of them whose key was
    /// given one or deleted later. Both are estimates once keys are sampled.
    pub early_updates: u64,
    pub covered_updates: u64,
    pub has_expiries: bool,
    /// The longest TTL that the app gives such keys; 0 if it gives none.
    pub longest_ttl_ms: u64,
    /// Some key may be a queue or a lock, which a TTL would harm.
    pub must_stay: bool,
    /// The app asks for a key's TTL right after writing it, and may then set its own.
    pub needs_grace: bool,
    pub is_scripted: bool,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Usage {
    pub keys: u64,
    /// By MEMORY USAGE; `None` if no key could be measured.
    pub bytes: Option<u64>,
    pub without_expiry: u64,
    /// Keys whose expiry the server would not tell.
    pub expiry_unknown: u64,
}

impl Shapes {
    pub fn new() -> Self {
        Self { folder: ShapeFolder::default(), shapes: counts::large(), prefixes: counts::large() }
    }

    /// `shape` comes from [`folder`](Self::folder).
    pub fn add(&mut self, shape: &str, used: &ShapeTotals, kind: Option<&[u8]>) {
        for (table, name) in [(&mut self.shapes, shape), (&mut self.prefixes, first_word(shape))] {
            let totals = counts::add(table, name, used.usage.weight());
            totals.merge(used);
            kind.inspect(|kind| totals.add_kind(kind));
        }
    }

    /// Returns all shapes by name, and whether some had to be summed up by their first word.
    pub fn finish(self) -> (BTreeMap<String, ShapeTotals>, bool) {
        let mut forgotten = BTreeMap::from_iter(self.prefixes.into_items());
        let mut shapes = BTreeMap::<_, ShapeTotals>::new();
        // Shapes that were counted before one of their positions was folded are merged here.
        let mut add = |shape: &str, used: &ShapeTotals| {
            shapes.entry(self.folder.refold(shape)).or_default().merge(used);
        };
        for (shape, used) in self.shapes.into_items() {
            add(&shape, &used);
            forgotten.get_mut(first_word(&shape)).into_iter().for_each(|rest| rest.subtract(&used));
        }
        forgotten.retain(|_, rest| rest.usage.keys > 0);
        forgotten.iter().for_each(|(prefix, rest)| add(&format!("{prefix}{{id}}..."), rest));
        (shapes, !forgotten.is_empty())
    }
}

impl ShapeTotals {
    /// One expiry covers all the updates of its key, and a script may set any.
    pub fn without_expiry(&self) -> u64 {
        let updates = match (self.is_scripted, self.has_expiries) {
            (true, _) => 0,
            (false, true) => {
                self.early_updates.saturating_sub(self.covered_updates).min(self.updates)
            }
            (false, false) => self.updates,
        };
        self.untimed.saturating_sub(self.later_expiries) + updates
    }

    fn merge(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
        other.kinds.iter().for_each(|kind| self.add_kind(kind));
        self.longest_ttl_ms = self.longest_ttl_ms.max(other.longest_ttl_ms);
        self.has_expiries |= other.has_expiries;
        self.must_stay |= other.must_stay;
        self.needs_grace |= other.needs_grace;
        self.is_scripted |= other.is_scripted;
    }

    fn subtract(&mut self, part: &Self) {
        self.combine(part, u64::saturating_sub);
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        self.usage.combine(other.usage, &operation);
        self.untimed = operation(self.untimed, other.untimed);
        self.later_expiries = operation(self.later_expiries, other.later_expiries);
        self.updates = operation(self.updates, other.updates);
        self.early_updates = operation(self.early_updates, other.early_updates);
        self.covered_updates = operation(self.covered_updates, other.covered_updates);
    }

    fn add_kind(&mut self, kind: &[u8]) {
        if self.kinds.len() < MAX_TYPES_OF_SHAPE && self.kinds.iter().all(|known| known != kind) {
            self.kinds.push(kind.into());
        }
    }
}

impl Usage {
    pub(super) fn add(&mut self, other: Self) {
        self.combine(other, u64::saturating_add);
    }

    /// The memory if it is known, and otherwise the count.
    pub(super) fn weight(&self) -> u64 {
        self.bytes.unwrap_or(self.keys)
    }

    fn combine(&mut self, other: Self, operation: impl Fn(u64, u64) -> u64) {
        self.keys = operation(self.keys, other.keys);
        self.without_expiry = operation(self.without_expiry, other.without_expiry);
        self.expiry_unknown = operation(self.expiry_unknown, other.expiry_unknown);
        let bytes = other.bytes.map(|bytes| operation(self.bytes.unwrap_or(0), bytes));
        self.bytes = bytes.or(self.bytes);
    }
}

/// The start of a shape, with its first word and the character after that.
fn first_word(shape: &str) -> &str {
    // In a shape, whatever is not ASCII is a letter.
    let is_letter = |byte: u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    let ends_word =
        |pair: &[u8]| is_letter(pair[0]) && !(is_letter(pair[1]) || pair[1].is_ascii_digit());
    &shape[..shape.as_bytes().windows(2).position(ends_word).map_or(0, |at| at + 2)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{guard::TtlPolicies, report::suggest::suggest};

    #[test]
    fn shapes_beyond_the_table_keep_their_totals_and_their_queues() {
        let mut shapes = Shapes::new();
        let usage = Usage { keys: 1, bytes: Some(50), without_expiry: 1, expiry_unknown: 0 };
        let used = ShapeTotals { usage, untimed: 1, ..ShapeTotals::default() };
        let usage = Usage { bytes: Some(1), ..usage };
        shapes.add("geo:inbox", &ShapeTotals { usage, must_stay: true, ..used.clone() }, None);
        let word = |n: usize| ["ba", "de", "ki", "lo", "mu", "na", "pe", "ri", "so", "tu"][n % 10];
        for n in 0..60_000 {
            let path = [1, 10, 100, 1000, 10_000].map(|unit| word(n / unit)).join(":");
            shapes.add(&format!("geo:{path}:{{id}}"), &used, None);
        }
        let (shapes, has_overflowed) = shapes.finish();
        assert!(has_overflowed && !shapes.contains_key("geo:inbox"));
        assert!(shapes["geo:{id}..."].usage.keys > 20_000);
        assert_eq!(shapes.values().map(|used| used.usage.keys).sum::<u64>(), 60_001);
        assert_eq!(suggest(&shapes, &TtlPolicies::default(), 10), (String::new(), 0));
    }
}
