//! One finding, and the key that identifies it.

use std::{fmt, net::IpAddr, sync::Arc, time::SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    guard::{Action, ShapeFolder},
    observe::{Sender, printable, rfc3339, wording::ActionWords},
};

/// How many addresses, and how many client names, a finding keeps as examples.
pub(super) const MAX_EXAMPLES: usize = 5;

/// Stands for the shape and the sender of findings that are counted together.
pub(super) const OTHERS: &str = "(others)";

/// All occurrences with the same [`FindingKey`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Finding {
    pub rule: Arc<str>,
    pub action: Action,
    /// False in observe mode, where the action is what would have happened.
    pub enforced: bool,
    pub command: String,
    pub shape: Option<String>,
    /// The database, for a command that acts on all of it.
    #[serde(default)]
    pub db: Option<u32>,
    /// The SHA of the script, for a rule that judges scripts one by one.
    #[serde(default)]
    pub script: Option<String>,
    /// Always [grouped](Sender::grouped).
    pub sender: Sender,
    /// A few of the addresses that a service sent the command from.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// A few of the client names that a service sent the command under.
    #[serde(default)]
    pub client_names: Vec<Arc<str>>,
    pub count: u64,
    #[serde(with = "rfc3339")]
    pub first: SystemTime,
    #[serde(with = "rfc3339")]
    pub last: SystemTime,
    /// Like `example`, it describes the latest occurrence.
    pub detail: String,
    pub example: String,
    pub harm: Arc<str>,
    pub fix: Arc<str>,
}

/// The fields that identify a finding.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FindingKey {
    pub rule: Arc<str>,
    pub action: Action,
    pub enforced: bool,
    pub command: String,
    pub shape: Option<String>,
    pub sender: Sender,
    pub db: Option<u32>,
    pub script: Option<String>,
}

impl Finding {
    pub fn done(&self) -> ActionWords {
        ActionWords::of(self.action, self.enforced)
    }

    /// The example, with the shape and the database if the example does not show them.
    pub fn subject(&self) -> String {
        let mut subject = self.example.clone();
        if let Some(shape) = self.shape.as_ref().filter(|&shape| !self.example.contains(shape)) {
            subject += &format!(" on {shape}");
        }
        subject.extend(self.db.map(|db| format!(" in db {db}")));
        subject
    }

    /// The sender, with a service's example names and addresses: `checkout (web-1, 10.0.0.7)`.
    pub fn origin(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            let names = self.client_names.iter().map(|name| printable(name).to_string());
            let examples: Vec<_> =
                names.chain(self.addresses.iter().map(IpAddr::to_string)).collect();
            match examples.is_empty() {
                true => write!(f, "{}", self.sender),
                false => write!(f, "{} ({})", self.sender, examples.join(", ")),
            }
        })
    }

    pub fn key(&self) -> FindingKey {
        FindingKey {
            rule: self.rule.clone(),
            action: self.action,
            enforced: self.enforced,
            command: self.command.clone(),
            shape: self.shape.clone(),
            sender: self.sender.clone(),
            db: self.db,
            script: self.script.clone(),
        }
    }

    /// Sorts by action, the strictest first, and then by count.
    pub fn sort(findings: &mut [Self]) {
        findings.sort_by_cached_key(|it| (std::cmp::Reverse((it.action, it.count)), it.key()));
    }

    /// Adds the occurrences of a finding with the same key.
    pub fn merge(&mut self, mut other: Self) {
        if other.last >= self.last {
            std::mem::swap(self, &mut other);
        }
        self.count = self.count.saturating_add(other.count);
        self.first = self.first.min(other.first);
        other.addresses.iter().for_each(|address| add_example(&mut self.addresses, address));
        other.client_names.iter().for_each(|name| add_example(&mut self.client_names, name));
    }

    /// Applies the folds that were learned since the finding was made. Its key may change.
    pub fn refold(&mut self, folder: &ShapeFolder) {
        self.shape = self.shape.as_deref().map(|shape| folder.refold(shape));
        self.example = refold_example(&self.example, folder);
    }

    /// Turns this into the `(others)` finding, which counts those that do not fit in the table.
    pub fn for_all_others(self) -> Self {
        Self {
            command: OTHERS.into(),
            shape: Some(OTHERS.into()),
            db: None,
            script: None,
            sender: Sender { name: Some(OTHERS.into()), ..Sender::default() },
            addresses: Vec::new(),
            client_names: Vec::new(),
            ..self
        }
    }

    pub fn is_for_all_others(&self) -> bool {
        self.shape.as_deref() == Some(OTHERS) && self.sender.name.as_deref() == Some(OTHERS)
    }
}

pub(super) fn add_example<T: PartialEq + Clone>(examples: &mut Vec<T>, example: &T) {
    if examples.len() < MAX_EXAMPLES && !examples.contains(example) {
        examples.push(example.clone());
    }
}

/// Folds the shapes among an example's words. The command's name and options are in upper case.
pub(super) fn refold_example(example: &str, folder: &ShapeFolder) -> String {
    let refold = |word: &str| match word.bytes().all(|byte| byte.is_ascii_uppercase()) {
        true => word.to_owned(),
        false => folder.refold(word),
    };
    example.split(' ').map(refold).collect::<Vec<_>>().join(" ")
}

/// Adds `allow` and `limit`. They follow from the other fields, so older logs gain them too.
impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct WithAllow<'a> {
            #[serde(flatten, with = "Finding")]
            finding: &'a Finding,
            allow: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            limit: Option<String>,
        }
        WithAllow { finding: self, allow: self.allow(), limit: self.limit() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Finding {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}
