//! Sums up the keys of a scan in fixed memory.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use clap::ValueEnum;

use super::{
    model::{DatabaseRow, Gap, KeyRow, PolicyRow, ScanReport, Usage, Warning, WarningKind},
    shapes::{ShapeTotals, Shapes, suggest},
};
use crate::{
    config::units::show_size,
    guard::{TtlPolicies, has_word, is_named_like_a_lock, job_queue_under, shape},
    report::style::{counted, quoted},
};

pub struct ScannedKey<'a> {
    pub db: u32,
    pub name: &'a [u8],
    /// The reply to TYPE, unless that was refused.
    pub kind: Option<&'a [u8]>,
    pub expiry: KeyExpiry,
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyExpiry {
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
    shapes: Shapes,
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

/// A count of error replies, with the text of the first.
#[derive(Default)]
struct Errors(Option<(u64, String)>);

impl Tally {
    pub fn new(limit: usize, big_key: u64, policies: Vec<PolicyRow>) -> Self {
        Self {
            limit,
            big_key,
            shapes: Shapes::new(),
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

    pub fn add(&mut self, key: &ScannedKey) {
        let lacks_expiry = key.expires() == Some(false);
        let usage = Usage {
            keys: 1,
            bytes: key.bytes,
            without_expiry: lacks_expiry.into(),
            expiry_unknown: key.expires().is_none().into(),
        };
        self.databases.entry(key.db).or_default().add(usage);

        let is_lock = key.is_lock_without_own_expiry();
        let must_stay = is_lock || key.may_be_a_queue();
        let (without_policy, longest_ttl_ms) = match key.expiry {
            KeyExpiry::In(millis) => (0, millis as u64),
            expiry => (u64::from(expiry == KeyExpiry::None), 0),
        };
        let used = ShapeTotals {
            usage,
            kinds: Vec::new(),
            without_policy,
            longest_ttl_ms,
            must_stay: must_stay || key.expiry == KeyExpiry::Unknown,
        };
        self.shapes.add(key.name, key.kind.unwrap_or(b"?"), &used);
        if let KeyExpiry::Due(policy) | KeyExpiry::Attached(policy) = key.expiry {
            let row = &mut self.policies[policy];
            if lacks_expiry {
                row.without_expiry += 1;
            } else {
                row.attached += 1;
            }
            row.queues_and_locks += u64::from(must_stay);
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
        let (shapes, has_overflowed) = self.shapes.finish();
        // A queue in the part that was not reached could get a TTL from a suggestion.
        let has_failed = self.gaps.iter().any(|&(gap, _)| gap == Gap::Failure);
        let ttl_config = if has_failed { String::new() } else { suggest(&shapes, ttls) };

        if has_overflowed {
            let notice = "There are too many shapes to count each. The rest are summed up by their \
                          first word, in rows that end in `{id}...`.";
            self.add_gap(Gap::Shapes, notice.into());
        }
        self.gaps.extend(self.unexamined.gap(Gap::Keys, "could not be examined"));
        self.gaps.extend(self.failed_expiries.gap(Gap::Failure, "could not be given a TTL"));
        self.policies.retain(|policy| policy.attached + policy.without_expiry > 0);
        let warnings = self.warnings(ttl_config.matches("[[ttl]]").count() as u64);

        let distinct_shapes = shapes.len();
        let mut shapes: Vec<_> = shapes.into_iter().map(ShapeTotals::into_row).collect();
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

    fn warnings(&self, suggestions: u64) -> Vec<Warning> {
        let due = self.policies.iter().map(|policy| policy.without_expiry).sum();
        let over = format!("over {}", show_size(self.big_key));
        let warning = |(kind, count, noun, rest): (WarningKind, u64, &str, &str)| {
            let name = kind.to_possible_value()?.get_name().to_owned();
            let detail = format!("{} {rest}", counted(count, noun));
            (count > 0).then_some(Warning { kind, name, count, detail })
        };
        [
            (WarningKind::MissingTtl, due, "key", "under a policy but without expiry; see --apply"),
            (
                WarningKind::NoPolicy,
                suggestions,
                "suggested [[ttl]] block",
                "for keys without expiry",
            ),
            (
                WarningKind::LockWithoutExpiry,
                self.lock_count,
                "lock",
                "that a crash would leave held",
            ),
            (WarningKind::BigKey, self.big_keys, "key", &over),
        ]
        .into_iter()
        .filter_map(warning)
        .collect()
    }
}

impl ScannedKey<'_> {
    fn expires(&self) -> Option<bool> {
        match self.expiry {
            KeyExpiry::In(_) | KeyExpiry::Attached(_) => Some(true),
            KeyExpiry::None | KeyExpiry::Due(_) => Some(false),
            KeyExpiry::Unknown => None,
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

    /// Always false for a key with its own expiry, which no policy would change. The shape must
    /// pass too, since among a million random tokens some spell any short word.
    fn is_named(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        !matches!(self.expiry, KeyExpiry::In(_))
            && test(self.name)
            && test(shape(self.name).as_bytes())
    }
}

impl KeyExpiry {
    pub fn due_policy(self) -> Option<usize> {
        if let Self::Due(policy) = self { Some(policy) } else { None }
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

fn keep_biggest(rows: &mut BTreeSet<KeyRow>, key: &ScannedKey, limit: usize) {
    if rows.len() < limit || rows.first().is_some_and(|smallest| key.bytes > smallest.bytes) {
        let (bytes, db, kind) = (key.bytes, key.db, quoted(key.kind.unwrap_or(b"?")));
        rows.insert(KeyRow { bytes, db, key: quoted(key.name), kind, expires: key.expires() });
    }
    if rows.len() > limit {
        rows.pop_first();
    }
}
