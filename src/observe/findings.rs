//! The table of findings: each once, with a count.

use std::{cell::RefCell, hash::BuildHasher, net::IpAddr, sync::Arc, time::SystemTime};

use foldhash::{HashMap, quality::RandomState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{rfc3339, wording::Done};
use crate::guard::{Action, Client, Occurrence, write_shape};

/// Past this many findings of one rule, new ones are counted together by action.
const MAX_PER_RULE: usize = 200;

/// All sightings with the same rule, action, command, key shape and sender.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub rule: Arc<str>,
    pub action: Action,
    /// False in observe mode, where the action is what would have happened.
    pub enforced: bool,
    pub command: String,
    pub shape: Option<String>,
    pub sender: Sender,
    pub count: u64,
    #[serde(with = "rfc3339")]
    pub first: SystemTime,
    #[serde(with = "rfc3339")]
    pub last: SystemTime,
    pub detail: String,
    pub example: String,
    pub harm: Arc<str>,
    pub fix: Arc<str>,
}

/// Who sent a command: what an app's connections have in common.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sender {
    pub user: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    pub library: Option<Arc<str>>,
    /// `None` on a Unix socket.
    pub ip: Option<IpAddr>,
}

/// What tells one finding from another.
pub type FindingKey = (Arc<str>, Action, bool, String, Option<String>, Sender);

#[derive(Debug, Default)]
pub struct Findings {
    hasher: RandomState,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    findings: HashMap<u64, Finding>,
    per_rule: HashMap<Arc<str>, usize>,
}

impl Findings {
    /// Counts a sighting, and shows `updated` the finding that it belongs to.
    pub fn record(
        &self,
        occurrence: &Occurrence,
        time: SystemTime,
        updated: impl FnOnce(&Finding),
    ) {
        thread_local!(static SHAPE: RefCell<String> = RefCell::default());
        SHAPE.with_borrow_mut(|shape| {
            write_shape(occurrence.key.unwrap_or_default(), shape);
            let Occurrence { rule, action, enforced, command, client, .. } = *occurrence;
            let kind = (&rule.id, action, enforced);
            let sender = (&client.user, &client.name, &client.library, ip(client));
            let mut id = self.hasher.hash_one((kind, command, &shape, sender));

            let Table { findings, per_rule } = &mut *self.table.lock();
            let mut overflows = false;
            if !findings.contains_key(&id) {
                let size = per_rule.entry(rule.id.clone()).or_default();
                overflows = *size >= MAX_PER_RULE;
                *size += usize::from(!overflows);
                id = if overflows { self.hasher.hash_one(kind) } else { id };
            }
            let finding = findings.entry(id).or_insert_with(|| {
                let finding = Finding::new(occurrence, shape, time);
                if overflows { finding.for_all_others() } else { finding }
            });
            finding.count += 1;
            finding.last = time;
            updated(finding);
        });
    }

    /// Every finding, the most forceful and then the most frequent first.
    pub fn snapshot(&self) -> Vec<Finding> {
        let mut findings: Vec<_> = self.table.lock().findings.values().cloned().collect();
        Finding::sort(&mut findings);
        findings
    }
}

impl Finding {
    pub fn done(&self) -> Done {
        Done::of(self.action, self.enforced)
    }

    /// The example, with the shape in question if the example does not show it.
    pub fn subject(&self) -> String {
        match &self.shape {
            Some(shape) if !self.example.contains(shape) => format!("{} on {shape}", self.example),
            _ => self.example.clone(),
        }
    }

    pub fn key(&self) -> FindingKey {
        let Self { rule, action, enforced, command, shape, sender, .. } = self;
        (rule.clone(), *action, *enforced, command.clone(), shape.clone(), sender.clone())
    }

    /// Puts the most forceful and then the most frequent first.
    pub fn sort(findings: &mut [Self]) {
        findings.sort_by(|a, b| {
            (b.action, b.count).cmp(&(a.action, a.count)).then_with(|| a.key().cmp(&b.key()))
        });
    }

    fn new(occurrence: &Occurrence, shape: &str, time: SystemTime) -> Self {
        Self {
            rule: occurrence.rule.id.clone(),
            action: occurrence.action,
            enforced: occurrence.enforced,
            command: occurrence.command.into(),
            shape: occurrence.key.map(|_| shape.into()),
            sender: Sender::from(occurrence.client),
            count: 0,
            first: time,
            last: time,
            detail: occurrence.detail.to_string(),
            example: occurrence.example.to_string(),
            harm: occurrence.rule.harm.clone(),
            fix: occurrence.rule.fix.clone(),
        }
    }

    pub fn for_all_others(self) -> Self {
        let sender = Sender { name: Some("(others)".into()), ..Sender::default() };
        Self { shape: Some("(others)".into()), sender, ..self }
    }
}

impl From<&Client> for Sender {
    fn from(client: &Client) -> Self {
        let Client { user, name, library, .. } = client;
        Self { user: user.clone(), name: name.clone(), library: library.clone(), ip: ip(client) }
    }
}

/// Displays as `checkout (redis-py) as app from 10.0.0.7`, with control characters escaped.
impl std::fmt::Display for Sender {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", self.name.as_deref().unwrap_or("a client").escape_debug())?;
        if let Some(library) = &self.library {
            write!(f, " ({})", library.escape_debug())?;
        }
        if let Some(user) = self.user.as_deref().filter(|&user| user != "default") {
            write!(f, " as {}", user.escape_debug())?;
        }
        self.ip.map_or(Ok(()), |ip| write!(f, " from {ip}"))
    }
}

fn ip(client: &Client) -> Option<IpAddr> {
    client.address.map(|address| address.ip().to_canonical())
}
