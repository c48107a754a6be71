//! Recent traffic as plain data, which can be sent elsewhere and merged with that of other proxies.

use std::{collections::BTreeMap, hash::Hash, sync::Arc};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{EndpointShape, Point, Ranked, TtlCoverage, ranking::LISTED};
use crate::{guard::fingerprint_of, observe::Sender};

/// How many shapes that are written without expiry, or may be, are listed ahead of the busiest.
const LISTED_WITHOUT_EXPIRY: usize = 50;

/// Unless they say otherwise, the lists cover the last minute, busiest first.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Overview {
    pub history: Vec<Point>,
    pub server_time: ByServerTime,
    pub commands: Vec<Ranked<CommandName>>,
    pub clients: Vec<Ranked<Sender>>,
    pub hot_keys: Vec<Ranked<HotKeyRow>>,
    /// Those that are written without expiry come first, and then those that may be.
    pub shapes: Vec<Ranked<ShapeCoverage>>,
    /// For how many shapes the server has confirmed writes without expiry. `shapes` may list fewer.
    pub shapes_without_expiry: usize,
    /// How many more shapes have writes that name no expiry, and have not been checked.
    pub shapes_unchecked: usize,
    pub bytes_written: ByBytes,
    pub bytes_read: ByBytes,
}

/// Senders and their commands, ranked by the microseconds of the server's time that they took.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct ByServerTime {
    pub clients: Vec<Ranked<Sender>>,
    pub commands: Vec<Ranked<SentCommand>>,
    /// Most of the time was estimated without the server's INFO.
    pub rough: bool,
}

/// One sender's use of a command on one key shape.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SentCommand {
    pub sender: Sender,
    pub command: Arc<str>,
    /// That of the first key.
    pub shape: Option<String>,
}

/// Senders and key shapes, ranked by their bytes in the last hour.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct ByBytes {
    pub clients: Vec<Ranked<Sender>>,
    pub shapes: Vec<Ranked<EndpointShape>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandName {
    pub command: Arc<str>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HotKeyRow {
    #[serde(flatten)]
    pub shape: EndpointShape,
    /// Tells keys of one shape apart. It is part of a hash whose seed never leaves the process, so
    /// a guess at the key cannot be checked against it.
    pub tag: String,
    pub db: Option<u32>,
    /// The key's name, only with `[http] keys = "full"`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShapeCoverage {
    #[serde(flatten)]
    pub shape: EndpointShape,
    /// About how many writes the last ten minutes had.
    pub writes: u64,
    /// `None` if nothing was written, or if the keys were gone when they were checked.
    pub ttl: Option<TtlCoverage>,
}

impl Overview {
    /// The traffic of several proxies together. Each has listed only its heaviest entries, so the
    /// sums of the lighter ones can be too low.
    pub fn merge(all: impl IntoIterator<Item = Self>) -> Self {
        let all: Vec<_> = all.into_iter().collect();
        let senders = |list: fn(&Self) -> &Vec<Ranked<Sender>>| {
            top(merge(all.iter().map(list), Sender::app_id, |known, it| known.keep_common(it)))
        };
        let shapes = |list: fn(&Self) -> &Vec<Ranked<EndpointShape>>| {
            top(merge(all.iter().map(list), Clone::clone, |_, _| {}))
        };
        let sent = all.iter().map(|it| &it.server_time.commands);
        // Only its name shows that a key is the same in two proxies.
        let hot_key =
            |it: &HotKeyRow| (it.shape.clone(), it.db, it.key.clone().ok_or(it.tag.clone()));
        let mut merged = Self {
            history: merge_history(all.iter().flat_map(|it| &it.history)),
            server_time: ByServerTime {
                clients: senders(|it| &it.server_time.clients),
                commands: top(merge(sent, SentCommand::id, |_, _| {})),
                rough: all.iter().any(|it| it.server_time.rough),
            },
            commands: top(merge(all.iter().map(|it| &it.commands), Clone::clone, |_, _| {})),
            clients: senders(|it| &it.clients),
            hot_keys: top(merge(all.iter().map(|it| &it.hot_keys), hot_key, |_, _| {})),
            bytes_written: ByBytes {
                clients: senders(|it| &it.bytes_written.clients),
                shapes: shapes(|it| &it.bytes_written.shapes),
            },
            bytes_read: ByBytes {
                clients: senders(|it| &it.bytes_read.clients),
                shapes: shapes(|it| &it.bytes_read.shapes),
            },
            ..Self::default()
        };
        let coverage = all.iter().map(|it| &it.shapes);
        merged.list_shapes(merge(coverage, |it| it.shape.clone(), ShapeCoverage::merge));
        let counts = all.iter().map(|it| it.shapes_without_expiry);
        merged.shapes_without_expiry = counts.fold(merged.shapes_without_expiry, usize::max);
        merged
    }

    /// Counts the shapes that lack an expiry or may. Lists them, and then the busiest others.
    pub(super) fn list_shapes(&mut self, mut rows: Vec<Ranked<ShapeCoverage>>) {
        rows.sort_by(|a, b| {
            (b.item.lacks_expiry().cmp(&a.item.lacks_expiry()))
                .then(b.item.writes_without_expiry().total_cmp(&a.item.writes_without_expiry()))
                .then(b.per_second.total_cmp(&a.per_second))
                .then_with(|| a.item.shape.shape.cmp(&b.item.shape.shape))
        });
        let suspects = rows.partition_point(|row| row.item.writes_without_expiry() > 0.0);
        self.shapes_without_expiry = rows.partition_point(|row| row.item.lacks_expiry());
        self.shapes_unchecked = suspects - self.shapes_without_expiry;
        rows.truncate(suspects + LISTED);
        rows.drain(suspects.min(LISTED_WITHOUT_EXPIRY)..suspects);
        self.shapes = rows;
    }
}

impl SentCommand {
    pub fn id(&self) -> u64 {
        fingerprint_of((self.sender.app_id(), &self.command, &self.shape))
    }
}

impl ShapeCoverage {
    /// Whether the server has confirmed that keys of this shape have no expiry.
    pub fn lacks_expiry(&self) -> bool {
        self.ttl.is_some_and(|ttl| ttl.checked > 0 && ttl.none > 0.0)
    }

    /// Without a check, it is an upper bound.
    fn writes_without_expiry(&self) -> f64 {
        self.ttl.map_or(0.0, |ttl| ttl.none * self.writes as f64)
    }

    fn merge(&mut self, other: &Self) {
        let is_guess = |ttl: TtlCoverage| ttl.checked == 0 && ttl.none > 0.0;
        self.ttl = match (self.ttl, other.ttl) {
            (Some(guess), Some(known)) | (Some(known), Some(guess))
                if is_guess(guess) && known.checked > 0 =>
            {
                Some(known)
            }
            (Some(a), Some(b)) => {
                let mean = |a, b| weighted_mean((a, self.writes as f64), (b, other.writes as f64));
                Some(TtlCoverage {
                    app: mean(a.app, b.app),
                    policy: mean(a.policy, b.policy),
                    none: mean(a.none, b.none),
                    checked: a.checked.saturating_add(b.checked),
                })
            }
            (a, b) => a.or(b),
        };
        self.writes = self.writes.saturating_add(other.writes);
    }
}

/// Sums the entries that have the same key, and lets `combine` merge their items.
fn merge<'a, T: Clone + 'a, K: Eq + Hash>(
    lists: impl Iterator<Item = &'a Vec<Ranked<T>>>,
    key: impl Fn(&T) -> K,
    combine: impl Fn(&mut T, &T),
) -> Vec<Ranked<T>> {
    let (mut merged, mut positions, mut all) = (Vec::<Ranked<T>>::new(), HashMap::default(), 0.0);
    for list in lists {
        // A share is of more than the list shows.
        all += list.iter().find(|it| it.share > 0.0).map_or(0.0, |it| it.total as f64 / it.share);
        for entry in list {
            let position = *positions.entry(key(&entry.item)).or_insert(merged.len());
            match merged.get_mut(position) {
                Some(known) => {
                    known.total = known.total.saturating_add(entry.total);
                    known.per_second += entry.per_second;
                    combine(&mut known.item, &entry.item);
                }
                None => merged.push(entry.clone()),
            }
        }
    }
    merged.iter_mut().for_each(|it| it.share = (it.total as f64 / f64::max(all, 1.0)).min(1.0));
    merged
}

fn top<T>(mut list: Vec<Ranked<T>>) -> Vec<Ranked<T>> {
    list.sort_by_key(|entry| std::cmp::Reverse(entry.total));
    list.truncate(LISTED);
    list
}

/// Quantiles cannot be added, so the median is a mean of medians and the p99 is the highest.
fn merge_history<'a>(points: impl Iterator<Item = &'a Point>) -> Vec<Point> {
    let mut steps = BTreeMap::<u64, Point>::new();
    for point in points {
        let add = |sum: &mut Point| {
            let weights = (sum.commands_per_second, point.commands_per_second);
            let medians = sum.p50_seconds.into_iter().chain(point.p50_seconds);
            sum.p50_seconds = medians.reduce(|a, b| weighted_mean((a, weights.0), (b, weights.1)));
            sum.p99_seconds = sum.p99_seconds.into_iter().chain(point.p99_seconds).reduce(f64::max);
            sum.commands_per_second += point.commands_per_second;
            sum.errors_per_second += point.errors_per_second;
        };
        steps.entry(point.time).and_modify(add).or_insert_with(|| point.clone());
    }
    steps.into_values().collect()
}

/// Each argument is a value and its weight.
fn weighted_mean(a: (f64, f64), b: (f64, f64)) -> f64 {
    if a.1 + b.1 > 0.0 { (a.0 * a.1 + b.0 * b.1) / (a.1 + b.1) } else { a.0 }
}
