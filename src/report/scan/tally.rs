//! Sums up the keys of a scan in fixed memory.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use clap::ValueEnum;

use super::model::{
    DatabaseRow, FailOn, Gap, KeyRow, PolicyRow, ScanReport, ShapeRow, Usage, Warning,
};
use crate::{
    config::units::show_size,
    guard::{ShapeFolder, TtlPolicies, has_word, is_named_like_a_lock, job_queue_under, shape},
    report::{
        style::{counted, quoted},
        suggest::{ShapeFacts, ttl_config},
        table::{Table, ranked},
    },
};

const MAX_TYPES_OF_SHAPE: usize = 8;
const HOUR_MS: u64 = 3_600_000;

pub struct Key<'a> {
    pub db: u32,
    pub name: &'a [u8],
    /// The reply to TYPE, unless that was refused.
    pub kind: Option<&'a [u8]>,
    pub expiry: Expiry,
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    /// Milliseconds from now.
    In(i64),
    None,
    /// It has none, though the policy of this index covers it.
    Due(usize),
    /// It has just been given the TTL of the policy of this index.
    Attached(usize),
    Unknown,
}

pub struct Tally {
    /// The most rows in each list.
    limit: usize,
    big_key: u64,
    folder: ShapeFolder,
    shape: String,
    shapes: Table<ShapeUse>,
    databases: BTreeMap<u32, Usage>,
    biggest_keys: BTreeSet<KeyRow>,
    big_keys: u64,
    locks: BTreeSet<KeyRow>,
    lock_count: u64,
    policies: Vec<PolicyRow>,
    unexamined: Errors,
    failed_expiries: Errors,
    gaps: Vec<(Gap, String)>,
}

#[derive(Default)]
struct ShapeUse {
    usage: Usage,
    kinds: Vec<Vec<u8>>,
    /// Keys that have neither an expiry nor a policy that gives them one.
    without_policy: u64,
    longest_ttl_ms: u64,
    must_stay: bool,
}

/// A count of error replies, with the text of the first.
#[derive(Default)]
struct Errors(Option<(u64, String)>);

impl Tally {
    pub fn new(limit: usize, big_key: u64, policies: Vec<PolicyRow>) -> Self {
        Self {
            limit,
            big_key,
            folder: ShapeFolder::default(),
            shape: String::new(),
            shapes: Table::new(ShapeUse::weight),
            databases: BTreeMap::new(),
            biggest_keys: BTreeSet::new(),
            big_keys: 0,
            locks: BTreeSet::new(),
            lock_count: 0,
            policies,
            unexamined: Errors::default(),
            failed_expiries: Errors::default(),
            gaps: Vec::new(),
        }
    }

    pub fn keys(&self) -> u64 {
        self.databases.values().map(|usage| usage.keys).sum()
    }

    pub fn add(&mut self, key: &Key) {
        let lacks_expiry = key.expires() == Some(false);
        let usage = Usage { keys: 1, bytes: key.bytes, without_expiry: lacks_expiry.into() };
        self.databases.entry(key.db).or_default().add(usage);

        let is_lock = key.is_lock_without_own_expiry();
        let must_stay = is_lock || key.may_be_a_queue();
        self.folder.write_shape(key.name, &mut self.shape);
        let shape = self.shapes.entry(self.shape.as_bytes(), ShapeUse::default);
        shape.usage.add(usage);
        shape.add_kind(key.kind.unwrap_or(b"?"));
        shape.must_stay |= must_stay;
        match key.expiry {
            Expiry::In(millis) => shape.longest_ttl_ms = shape.longest_ttl_ms.max(millis as u64),
            Expiry::None => shape.without_policy += 1,
            Expiry::Due(policy) | Expiry::Attached(policy) => {
                let row = &mut self.policies[policy];
                *(if lacks_expiry { &mut row.without_expiry } else { &mut row.attached }) += 1;
                row.queues_and_locks += u64::from(must_stay);
            }
            Expiry::Unknown => shape.must_stay = true,
        }

        if is_lock && lacks_expiry {
            self.lock_count += 1;
            keep_biggest(&mut self.locks, key, self.limit);
        }
        if let Some(bytes) = key.bytes {
            self.big_keys += u64::from(bytes > self.big_key);
            keep_biggest(&mut self.biggest_keys, key, self.limit);
        }
    }

    /// Counts a key whose type or expiry the server would not tell.
    pub fn add_unexamined(&mut self, error: impl FnOnce() -> String) {
        self.unexamined.add(error);
    }

    pub fn add_failed_expiry(&mut self, error: impl FnOnce() -> String) {
        self.failed_expiries.add(error);
    }

    pub fn add_gap(&mut self, gap: Gap, notice: String) {
        if self.gaps.iter().all(|(_, known)| *known != notice) {
            self.gaps.push((gap, notice));
        }
    }

    pub fn finish(mut self, servers: Vec<String>, applied: bool, ttls: &TtlPolicies) -> ScanReport {
        let mut total = Usage::default();
        self.databases.values().for_each(|&usage| total.add(usage));
        let shapes = self.folded_shapes();
        // A queue in the part that was not reached could get a TTL from a suggestion.
        let has_failed = self.gaps.iter().any(|&(gap, _)| gap == Gap::Failure);
        let ttl_config = if has_failed { String::new() } else { suggest(&shapes, ttls) };

        if shapes.values().map(|shape| shape.usage.keys).sum::<u64>() < total.keys {
            let notice = "There are too many shapes to count, so their figures may be too low.";
            self.add_gap(Gap::Shapes, notice.into());
        }
        self.gaps.extend(self.unexamined.gap(Gap::Keys, "could not be examined"));
        self.gaps.extend(self.failed_expiries.gap(Gap::Failure, "could not be given a TTL"));
        self.policies.retain(|policy| policy.attached + policy.without_expiry > 0);
        let warnings = self.warnings(ttl_config.matches("[[ttl]]").count() as u64);

        let distinct_shapes = shapes.len();
        let mut shapes: Vec<_> = shapes.into_iter().map(ShapeUse::into_row).collect();
        shapes.sort_by_key(|row| Reverse((row.usage.bytes, row.usage.keys)));
        shapes.truncate(self.limit);
        let (gaps, notices) = self.gaps.into_iter().unzip();
        let databases = self.databases.into_iter().map(|(db, usage)| DatabaseRow { db, usage });
        ScanReport {
            servers,
            notices,
            gaps,
            total,
            databases: databases.collect(),
            distinct_shapes,
            shapes,
            biggest_keys: self.biggest_keys.into_iter().rev().collect(),
            locks_without_expiry: self.locks.into_iter().rev().collect(),
            ttl_config,
            applied,
            policies: self.policies,
            warnings,
        }
    }

    /// Merges the shapes that were counted before one of their positions was folded.
    fn folded_shapes(&self) -> BTreeMap<String, ShapeUse> {
        let mut folded = BTreeMap::<_, ShapeUse>::new();
        for (shape, used) in self.shapes.iter() {
            let merged =
                folded.entry(self.folder.refold(&String::from_utf8_lossy(shape))).or_default();
            merged.usage.add(used.usage);
            used.kinds.iter().for_each(|kind| merged.add_kind(kind));
            merged.without_policy += used.without_policy;
            merged.longest_ttl_ms = merged.longest_ttl_ms.max(used.longest_ttl_ms);
            merged.must_stay |= used.must_stay;
        }
        folded
    }

    fn warnings(&self, suggestions: u64) -> Vec<Warning> {
        let due = self.policies.iter().map(|policy| policy.without_expiry).sum();
        let over = format!("over {}", show_size(self.big_key));
        let warning = |(kind, count, noun, rest): (FailOn, u64, &str, &str)| {
            let name = kind.to_possible_value()?.get_name().to_owned();
            let detail = format!("{} {rest}", counted(count, noun));
            (count > 0).then_some(Warning { kind, name, count, detail })
        };
        [
            (FailOn::MissingTtl, due, "key", "under a policy but without expiry; see --apply"),
            (FailOn::NoPolicy, suggestions, "suggested [[ttl]] block", "for keys without expiry"),
            (FailOn::LockWithoutExpiry, self.lock_count, "lock", "that a crash would leave held"),
            (FailOn::BigKey, self.big_keys, "key", &over),
        ]
        .into_iter()
        .filter_map(warning)
        .collect()
    }
}

impl Key<'_> {
    fn expires(&self) -> Option<bool> {
        match self.expiry {
            Expiry::In(_) | Expiry::Attached(_) => Some(true),
            Expiry::None | Expiry::Due(_) => Some(false),
            Expiry::Unknown => None,
        }
    }

    /// Most libraries keep a lock in a string, and Redisson in a hash.
    fn is_lock_without_own_expiry(&self) -> bool {
        matches!(self.kind, Some(b"string" | b"hash")) && self.is_named(is_named_like_a_lock)
    }

    /// A scan cannot see how a key is used, so every type that can serve as a queue counts.
    fn may_be_a_queue(&self) -> bool {
        matches!(self.kind, None | Some(b"list" | b"stream" | b"zset"))
            || self.is_named(|name| {
                has_word(name, &["queue", "job"]) || job_queue_under(name).is_some()
            })
    }

    /// Always false for a key with its own expiry, which no policy would change. The shape must pass
    /// too, since among a million random tokens some spell any short word.
    fn is_named(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        !matches!(self.expiry, Expiry::In(_))
            && test(self.name)
            && test(shape(self.name).as_bytes())
    }
}

impl Expiry {
    pub fn due_policy(self) -> Option<usize> {
        if let Self::Due(policy) = self { Some(policy) } else { None }
    }
}

impl ShapeUse {
    /// A queue that was forgotten could be offered a TTL, so queues are forgotten last.
    fn weight(&self) -> u64 {
        if self.must_stay { u64::MAX } else { self.usage.bytes.unwrap_or(self.usage.keys) }
    }

    fn add_kind(&mut self, kind: &[u8]) {
        if self.kinds.len() < MAX_TYPES_OF_SHAPE && self.kinds.iter().all(|known| known != kind) {
            self.kinds.push(kind.into());
        }
    }

    fn into_row((shape, mut used): (String, Self)) -> ShapeRow {
        used.kinds.sort();
        let types = used.kinds.iter().map(|kind| quoted(kind)).collect();
        ShapeRow { shape, types, usage: used.usage }
    }
}

impl Errors {
    fn add(&mut self, error: impl FnOnce() -> String) {
        self.0.get_or_insert_with(|| (0, error())).0 += 1;
    }

    fn gap(&self, gap: Gap, what: &str) -> Option<(Gap, String)> {
        let (count, first) = self.0.as_ref()?;
        Some((gap, format!("{} {what}. The first error: {first}", counted(*count, "key"))))
    }
}

fn keep_biggest(rows: &mut BTreeSet<KeyRow>, key: &Key, limit: usize) {
    if rows.len() < limit || rows.first().is_some_and(|smallest| key.bytes > smallest.bytes) {
        let (bytes, db, kind) = (key.bytes, key.db, quoted(key.kind.unwrap_or(b"?")));
        rows.insert(KeyRow { bytes, db, key: quoted(key.name), kind, expires: key.expires() });
    }
    if rows.len() > limit {
        rows.pop_first();
    }
}

fn suggest(shapes: &BTreeMap<String, ShapeUse>, policies: &TtlPolicies) -> String {
    let facts = |(shape, used): (&String, &ShapeUse)| {
        // Only what is left of each TTL is known, so it may lengthen the default but not shorten it.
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
