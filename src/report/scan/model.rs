//! The result of a scan. Its fields are those of the JSON format.

use std::time::Duration;

use serde::Serialize;

use crate::{
    observe::printable,
    report::{
        page::format::{self, percent},
        shapes::Usage,
        style::{counted, time_span},
    },
};

#[derive(Debug, Clone, Serialize)]
pub struct ScanReport {
    pub servers: Vec<String>,
    /// Sentences that say what the scan could not see or do.
    pub notices: Vec<String>,
    #[serde(skip)]
    pub(super) gaps: Vec<Gap>,
    #[serde(flatten)]
    pub total: Usage,
    /// The servers that could be reached.
    pub nodes: Vec<NodeRow>,
    pub databases: Vec<DatabaseRow>,
    pub distinct_shapes: usize,
    /// The largest first.
    pub shapes: Vec<ShapeRow>,
    pub biggest_keys: Vec<KeyRow>,
    pub locks_without_expiry: Vec<KeyRow>,
    /// How many such locks there are, listed or not.
    pub distinct_locks: u64,
    /// `[[ttl]]` blocks that are ready to paste. Empty if none is safe.
    pub ttl_config: String,
    /// Whether `--apply` was given.
    pub applied: bool,
    /// The policies under which keys had no expiry.
    pub policies: Vec<PolicyRow>,
    pub warnings: Vec<Warning>,
}

/// A way in which a scan covers less than everything.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gap {
    /// The user asked for less.
    Chosen,
    /// Some shapes are summed up together.
    Shapes,
    Sizes,
    /// The server would not show some keys or databases.
    Keys,
    Failure,
}

#[derive(Debug, Clone, Serialize)]
pub struct NodeRow {
    pub address: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Debug, Clone, Serialize)]
pub struct DatabaseRow {
    pub db: u32,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Debug, Clone, Serialize)]
pub struct ShapeRow {
    pub shape: String,
    pub types: Vec<String>,
    #[serde(flatten)]
    pub usage: Usage,
}

/// Ordered by size.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct KeyRow {
    pub bytes: Option<u64>,
    pub db: u32,
    /// Quoted as `redis-cli` reads it, if need be.
    pub key: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// `None` if that is unknown.
    pub expires: Option<bool>,
}

#[derive(Debug, Default, Clone, Serialize)]
pub struct PolicyRow {
    pub prefix: String,
    pub db: Option<u32>,
    pub shortest_ttl_ms: u64,
    pub longest_ttl_ms: u64,
    /// Keys that were given a TTL.
    pub attached: u64,
    /// Keys that still have none.
    pub without_expiry: u64,
    /// How many of either look like queues or locks.
    pub queues_and_locks: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Warning {
    #[serde(skip)]
    pub(super) kind: WarningKind,
    pub name: String,
    pub count: u64,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum WarningKind {
    /// Keys under a [[ttl]] policy that have no expiry
    MissingTtl,
    /// Keys without expiry for which a [[ttl]] policy is suggested
    NoPolicy,
    /// Locks that never expire
    LockWithoutExpiry,
    /// Keys over --big-key
    BigKey,
    /// One hash tag keeps too many of a cluster's keys on one node
    CrowdedHashTag,
}

impl ScanReport {
    /// Also fails if the scan could not get the data that a chosen warning needs.
    pub fn fails(&self, fail_on: &[WarningKind]) -> bool {
        self.warnings.iter().any(|warning| fail_on.contains(&warning.kind))
            || self.gaps.iter().any(|gap| match gap {
                Gap::Chosen | Gap::Shapes => false,
                Gap::Sizes => fail_on.contains(&WarningKind::BigKey),
                Gap::Keys => !fail_on.is_empty(),
                Gap::Failure => true,
            })
    }

    /// `12,000 keys, 1.5 MB`.
    pub(super) fn headline(&self) -> String {
        let bytes = self.total.bytes.map(|bytes| format!(", {}", format::bytes(bytes)));
        counted(self.total.keys, "key") + &bytes.unwrap_or_default()
    }

    pub(super) fn place(&self) -> String {
        match &self.servers[..] {
            [server] => printable(server).to_string(),
            servers => format!("{} primaries", servers.len()),
        }
    }
}

impl Usage {
    /// Among the keys whose expiry is known.
    pub(super) fn share_without_expiry(&self) -> f64 {
        self.without_expiry as f64 / self.keys.saturating_sub(self.expiry_unknown).max(1) as f64
    }

    pub(super) fn percent_without_expiry(&self) -> String {
        match self.expiry_unknown >= self.keys.max(1) {
            true => "?".into(),
            false => percent(self.share_without_expiry()),
        }
    }

    pub(super) fn size(&self) -> String {
        self.bytes.map_or("?".into(), format::bytes)
    }
}

impl KeyRow {
    /// `hash, db 0, no expiry`.
    pub(super) fn note(&self) -> String {
        let expiry = if self.expires == Some(false) { ", no expiry" } else { "" };
        format!("{}, db {}{expiry}", self.kind, self.db)
    }
}

impl PolicyRow {
    /// What was done under this policy, or would be, in a sentence.
    pub(super) fn sentence(&self, applied: bool) -> String {
        let show = |millis: u64| {
            let millis = if millis > 60_000 { millis - millis % 1000 } else { millis };
            time_span(Duration::from_millis(millis))
        };
        let (keys, verb) = match applied {
            true => (counted(self.attached, "key"), "got"),
            false => (counted(self.without_expiry, "key"), "would get"),
        };
        let db = self.db.map(|db| format!(" in db {db}")).unwrap_or_default();
        let (shortest, longest) = (show(self.shortest_ttl_ms), show(self.longest_ttl_ms));
        let caution = match self.queues_and_locks {
            0 => String::new(),
            count => {
                format!(" Caution: {} of them may be a queue or a lock.", counted(count, "key"))
            }
        };
        let prefix = printable(&self.prefix);
        format!("{keys} under \"{prefix}\"{db} {verb} a TTL from {shortest} to {longest}.{caution}")
    }
}
