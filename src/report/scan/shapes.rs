//! Counts a scan's keys by shape, and suggests policies for the shapes.

use std::collections::BTreeMap;

use super::model::{ShapeRow, Usage};
use crate::{
    guard::{ShapeFolder, TtlPolicies},
    report::{
        counts::{BoundedMap, ranked},
        style::quoted,
        suggest::{ShapeFacts, ttl_config},
    },
};

const MAX_TYPES_OF_SHAPE: usize = 8;
const HOUR_MS: u64 = 3_600_000;

pub struct Shapes {
    folder: ShapeFolder,
    /// A buffer for the key at hand.
    shape: String,
    shapes: BoundedMap<ShapeTotals>,
    /// The same keys by their first word, which accounts for the shapes that a full table forgets.
    prefixes: BoundedMap<ShapeTotals>,
}

#[derive(Default, Clone)]
pub struct ShapeTotals {
    pub usage: Usage,
    pub kinds: Vec<Vec<u8>>,
    /// Keys that have neither an expiry nor a policy that gives them one.
    pub without_policy: u64,
    pub longest_ttl_ms: u64,
    /// Some key may be a queue or a lock.
    pub must_stay: bool,
}

impl Shapes {
    pub fn new() -> Self {
        let table = || BoundedMap::new(ShapeTotals::weight);
        let (folder, shape) = Default::default();
        Self { folder, shape, shapes: table(), prefixes: table() }
    }

    pub fn add(&mut self, key: &[u8], kind: &[u8], used: &ShapeTotals) {
        self.folder.write_shape(key, &mut self.shape);
        let shape = self.shape.as_bytes();
        for (table, name) in [(&mut self.shapes, shape), (&mut self.prefixes, first_word(shape))] {
            let entry = table.entry(name, ShapeTotals::default);
            entry.merge(used);
            entry.add_kind(kind);
        }
    }

    /// Returns all shapes by name, and whether some had to be summed up by their first word.
    pub fn finish(&self) -> (BTreeMap<String, ShapeTotals>, bool) {
        let mut forgotten: BTreeMap<_, _> =
            self.prefixes.iter().map(|(prefix, used)| (prefix, used.clone())).collect();
        let mut shapes = BTreeMap::<_, ShapeTotals>::new();
        // Shapes that were counted before one of their positions was folded are merged here.
        let mut add = |shape: &[u8], used| {
            let shape = self.folder.refold(&String::from_utf8_lossy(shape));
            shapes.entry(shape).or_default().merge(used);
        };
        for (shape, used) in self.shapes.iter() {
            add(shape, used);
            forgotten.entry(first_word(shape)).and_modify(|rest| rest.subtract(used));
        }
        forgotten.retain(|_, rest| rest.usage.keys > 0);
        forgotten.iter().for_each(|(prefix, rest)| add(&[prefix, &b"{id}..."[..]].concat(), rest));
        (shapes, !forgotten.is_empty())
    }
}

impl ShapeTotals {
    pub fn into_row((shape, mut used): (String, Self)) -> ShapeRow {
        used.kinds.sort();
        let types = used.kinds.iter().map(|kind| quoted(kind)).collect();
        ShapeRow { shape, types, usage: used.usage }
    }

    fn weight(&self) -> u64 {
        self.usage.bytes.unwrap_or(self.usage.keys)
    }

    fn merge(&mut self, other: &Self) {
        self.usage.add(other.usage);
        other.kinds.iter().for_each(|kind| self.add_kind(kind));
        self.without_policy += other.without_policy;
        self.longest_ttl_ms = self.longest_ttl_ms.max(other.longest_ttl_ms);
        self.must_stay |= other.must_stay;
    }

    fn subtract(&mut self, part: &Self) {
        let Usage { keys, bytes, without_expiry, expiry_unknown } = &mut self.usage;
        *keys = keys.saturating_sub(part.usage.keys);
        *bytes = bytes.map(|bytes| bytes.saturating_sub(part.usage.bytes.unwrap_or(0)));
        *without_expiry = without_expiry.saturating_sub(part.usage.without_expiry);
        *expiry_unknown = expiry_unknown.saturating_sub(part.usage.expiry_unknown);
        self.without_policy = self.without_policy.saturating_sub(part.without_policy);
    }

    fn add_kind(&mut self, kind: &[u8]) {
        if self.kinds.len() < MAX_TYPES_OF_SHAPE && self.kinds.iter().all(|known| known != kind) {
            self.kinds.push(kind.into());
        }
    }
}

/// The start of a shape, with its first word and the character after that.
fn first_word(shape: &[u8]) -> &[u8] {
    // In a shape, whatever is not ASCII is a letter.
    let is_letter = |byte: u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    let ends_word =
        |pair: &[u8]| is_letter(pair[0]) && !(is_letter(pair[1]) || pair[1].is_ascii_digit());
    &shape[..shape.windows(2).position(ends_word).map_or(0, |at| at + 2)]
}

pub fn suggest(shapes: &BTreeMap<String, ShapeTotals>, policies: &TtlPolicies) -> String {
    let facts = |(shape, used): (&String, &ShapeTotals)| {
        // Only what is left of each TTL is known, so it may lengthen the default but not shorten
        // it.
        let hours = Some(used.longest_ttl_ms.div_ceil(HOUR_MS)).filter(|&hours| hours > 24);
        ShapeFacts {
            shape: shape.clone(),
            lacks_expiry: used.without_policy > 0,
            must_stay: used.must_stay,
            longest_ttl_ms: (hours.unwrap_or(0) * HOUR_MS) as i64,
            ..ShapeFacts::default()
        }
    };
    let has_policy = |shape: &str| {
        policies.all().iter().any(|policy| shape.as_bytes().starts_with(&policy.prefix))
    };
    let candidates = shapes.iter().filter(|(shape, used)| !used.must_stay && !has_policy(shape));
    let without_expiry =
        ranked(candidates.map(|(shape, used)| (shape.clone(), used.without_policy)));
    ttl_config(&without_expiry, &shapes.iter().map(facts).collect::<Vec<_>>(), policies)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_beyond_the_table_keep_their_totals_and_their_queues() {
        let mut shapes = Shapes::new();
        let usage = Usage { keys: 1, bytes: Some(50), without_expiry: 1, expiry_unknown: 0 };
        let used = ShapeTotals { usage, without_policy: 1, ..ShapeTotals::default() };
        let queue = Usage { bytes: Some(1), ..usage };
        shapes.add(
            b"geo:inbox",
            b"list",
            &ShapeTotals { usage: queue, must_stay: true, ..used.clone() },
        );
        let word = |n: usize| ["ba", "de", "ki", "lo", "mu", "na", "pe", "ri", "so", "tu"][n % 10];
        for n in 0..60_000 {
            let path = [1, 10, 100, 1000, 10_000].map(|unit| word(n / unit)).join(":");
            shapes.add(format!("geo:{path}:{n}").as_bytes(), b"string", &used);
        }
        let (shapes, has_overflowed) = shapes.finish();
        assert!(has_overflowed && !shapes.contains_key("geo:inbox"));
        assert!(shapes["geo:{id}..."].usage.keys > 20_000);
        assert_eq!(shapes.values().map(|used| used.usage.keys).sum::<u64>(), 60_001);
        assert_eq!(suggest(&shapes, &TtlPolicies::default()), "");
    }
}
