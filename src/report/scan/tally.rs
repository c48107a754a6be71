//! Sums up the keys of a scan in fixed memory.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use bstr::ByteSlice;
use clap::ValueEnum;

use super::model::{
    DatabaseRow, Gap, KeyRow, NodeRow, PolicyRow, ScanReport, ShapeRow, Warning, WarningKind,
};
use crate::{
    config::units::show_size,
    guard::{TtlPolicies, fingerprint_of, has_word, is_named_like_a_lock, job_queue_under, shape},
    observe::traffic::Ranking,
    report::{
        counts::RANKED,
        page::format::percent,
        shapes::{ShapeTotals, Shapes, Usage},
        style::{counted, quoted},
        suggest::suggest,
    },
};

const HOUR_MS: u64 = 3_600_000;
/// A hash tag with fewer keys than this is no burden on its node.
const CROWDED_KEYS: u64 = 50;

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
    /// The last is the one being scanned.
    nodes: Vec<NodeRow>,
    /// Each tag, with its node's index.
    hash_tags: Ranking<(String, usize)>,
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
            nodes: Vec::new(),
            hash_tags: Ranking::default(),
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

    /// The keys that follow are on this server.
    pub fn begin_node(&mut self, address: String) {
        self.nodes.push(NodeRow { address, usage: Usage::default() });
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
        self.nodes.last_mut().into_iter().for_each(|node| node.usage.add(usage));
        if let (Some(tag), Some(node)) = (hash_tag(key.name), self.nodes.len().checked_sub(1)) {
            self.hash_tags.add(fingerprint_of(tag), 1.0, || (quoted(tag), node));
        }

        let is_lock = key.is_lock_without_own_expiry();
        let must_stay = is_lock || key.may_be_a_queue();
        // Only what is left of a TTL is known, so it may lengthen the default but not shorten it.
        let longest_ttl_ms = match key.expiry {
            KeyExpiry::In(millis) if millis as u64 > 24 * HOUR_MS => {
                (millis as u64).next_multiple_of(HOUR_MS)
            }
            _ => 0,
        };
        let used = ShapeTotals {
            usage,
            untimed: (key.expiry == KeyExpiry::None).into(),
            longest_ttl_ms,
            must_stay: must_stay || key.expiry == KeyExpiry::Unknown,
            ..ShapeTotals::default()
        };
        let shape = self.shapes.folder.shape(key.name);
        self.shapes.add(&shape, &used, key.kind.or(Some(b"?")));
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
        let (shapes, has_overflowed) = std::mem::replace(&mut self.shapes, Shapes::new()).finish();
        // A queue in the part that was not reached could get a TTL from a suggestion.
        let has_failed = self.gaps.iter().any(|&(gap, _)| gap == Gap::Failure);
        let (ttl_config, suggestions) = if has_failed {
            (String::new(), 0)
        } else {
            suggest(&shapes, ttls, self.limit.max(RANKED))
        };

        if has_overflowed {
            let notice = "There are too many shapes to count each. The rest are summed up by their \
                          first word, in rows that end in `{id}...`.";
            self.add_gap(Gap::Shapes, notice.into());
        }
        self.gaps.extend(self.unexamined.gap(Gap::Keys, "could not be examined"));
        self.gaps.extend(self.failed_expiries.gap(Gap::Failure, "could not be given a TTL"));
        self.policies.retain(|policy| policy.attached + policy.without_expiry > 0);
        let warnings = self.warnings(suggestions as u64, !has_failed);

        let distinct_shapes = shapes.len();
        let mut shapes: Vec<_> = shapes.into_iter().map(shape_row).collect();
        shapes.sort_by_key(|row| Reverse((row.usage.bytes, row.usage.keys)));
        shapes.truncate(self.limit);
        let (gaps, notices) = self.gaps.into_iter().unzip();
        let databases = self.databases.into_iter().map(|(db, usage)| DatabaseRow { db, usage });
        ScanReport {
            servers,
            notices,
            gaps,
            total,
            nodes: self.nodes,
            databases: databases.collect(),
            distinct_shapes,
            shapes,
            biggest_keys: self.biggest_keys.into_iter().rev().collect(),
            locks_without_expiry: self.locks.into_iter().rev().collect(),
            distinct_locks: self.lock_count,
            ttl_config,
            applied,
            policies: self.policies,
            warnings,
        }
    }

    fn warnings(&self, suggestions: u64, is_whole: bool) -> Vec<Warning> {
        let (crowded, place) = self.crowded_hash_tag().filter(|_| is_whole).unwrap_or_default();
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
            (WarningKind::CrowdedHashTag, crowded, "key", &place),
        ]
        .into_iter()
        .filter_map(warning)
        .collect()
    }

    /// The keys of a tag that has over half of all keys, or over twice a node's even share, and a
    /// clause that describes them.
    fn crowded_hash_tag(&self) -> Option<(u64, String)> {
        let largest = self.hash_tags.ranked(0.0).next()?;
        let ((tag, node), nodes) = (largest.item, self.nodes.len() as f64);
        let share = largest.total as f64 / self.keys() as f64;
        let (part, address) = (percent(share), &self.nodes[*node].address);
        let clause = format!(
            "({part} of all) have the hash tag {tag}, so they must all stay on one node, now \
             {address}; tag only the keys that one command uses together"
        );
        let is_crowded =
            nodes > 1.0 && largest.total >= CROWDED_KEYS && share > (2.0 / nodes).min(0.5);
        is_crowded.then_some((largest.total, clause))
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

fn shape_row((shape, mut used): (String, ShapeTotals)) -> ShapeRow {
    used.kinds.sort();
    let types = used.kinds.iter().map(|kind| quoted(kind)).collect();
    ShapeRow { shape, types, usage: used.usage }
}

/// The part of a key that alone decides its slot, with its braces.
fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[key.find_byte(b'{')?..];
    Some(&rest[..=rest.find_byte(b'}')?]).filter(|tag| tag.len() > 2)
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
