//! A record of the audit log, borrowed from its line wherever it has no escapes.

use std::{
    borrow::Cow,
    fmt,
    net::SocketAddr,
    ops::Deref,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};

use crate::{
    audit::FORMAT_VERSION,
    guard::Action,
    observe::{Finding, Sender, rfc3339},
};

/// Fields that a later release added are ignored.
#[derive(Debug, Deserialize)]
pub struct Record<'a> {
    pub v: u32,
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    pub event: Event,
    pub conn: Option<u64>,
    #[serde(borrow)]
    pub addr: Option<Text<'a>>,
    pub user: Option<Text<'a>>,
    pub name: Option<Text<'a>>,
    pub lib: Option<Text<'a>>,
    pub db: Option<u32>,
    pub cmd: Option<Text<'a>>,
    #[serde(default)]
    pub keys: Vec<Key<'a>>,
    #[serde(default)]
    pub shapes: Vec<Key<'a>>,
    pub ttl_ms: Option<i64>,
    #[serde(default)]
    pub keepttl: bool,
    pub verdict: Option<Action>,
    pub rule: Option<Text<'a>>,
    pub enforced: Option<bool>,
    pub outcome: Option<Text<'a>>,
    #[serde(default)]
    pub noop: bool,
    #[serde(default)]
    pub lost: u64,
    #[serde(default)]
    pub added: u64,
    pub finding: Option<Box<Finding>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Command,
    Waiting,
    Connect,
    Login,
    Finding,
    Gap,
    Disconnect,
    Start,
    Stop,
    /// One that a later release added.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A string, or `{"hex":"..."}`.
#[derive(Debug)]
pub struct Key<'a>(pub Cow<'a, [u8]>);

impl<'a> Record<'a> {
    /// The error quotes nothing of the line, since a damaged one may hold anything.
    pub fn parse(line: &'a [u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            v: u32,
        }
        let line = str::from_utf8(line).map_err(|_| "the record is not UTF-8")?;
        let error = match serde_json::from_str::<Self>(line) {
            Ok(record) if record.v == FORMAT_VERSION => return record.checked(),
            other => other.err(),
        };
        Err(match (serde_json::from_str(line), error) {
            (Ok(Version { v }), _) if v != FORMAT_VERSION => {
                format!("the record has format version {v}; this release reads {FORMAT_VERSION}")
            }
            (_, Some(error)) if error.is_eof() => "the record is cut short".into(),
            (Ok(_), Some(error)) if let Some(field) = field_before(line, error.column()) => {
                format!("`{field}` is not as the proxy writes it, or a field is missing")
            }
            (_, error) => {
                format!("not an audit record (column {})", error.map_or(1, |error| error.column()))
            }
        })
    }

    /// A command about which nothing else is known yet.
    pub fn of_command(name: Cow<'a, str>) -> Self {
        Self {
            v: FORMAT_VERSION,
            time: UNIX_EPOCH,
            event: Event::Command,
            conn: None,
            addr: None,
            user: None,
            name: None,
            lib: None,
            db: None,
            cmd: Some(Text(name)),
            keys: Vec::new(),
            shapes: Vec::new(),
            ttl_ms: None,
            keepttl: false,
            verdict: None,
            rule: None,
            enforced: None,
            outcome: None,
            noop: false,
            lost: 0,
            added: 0,
            finding: None,
        }
    }

    pub fn command(&self) -> &str {
        self.cmd.as_deref().unwrap_or_default()
    }

    pub fn keys_or_shapes(&self) -> &[Key<'a>] {
        if self.shapes.is_empty() { &self.keys } else { &self.shapes }
    }

    pub fn failed(&self) -> bool {
        !matches!(self.outcome.as_deref(), None | Some("ok" | "unknown"))
    }

    /// The rule that did this to the command, as opposed to one that would have.
    pub fn rule_that(&self, action: Action) -> Option<&str> {
        let acted = self.verdict == Some(action) && self.enforced != Some(false);
        self.rule.as_deref().filter(|_| acted)
    }

    pub fn sender(&self) -> Sender {
        let [user, name, library] =
            [&self.user, &self.name, &self.lib].map(|text| text.as_deref().map(Into::into));
        let address = self.addr.as_deref().and_then(|address| address.parse::<SocketAddr>().ok());
        let ip = address.map(|address| address.ip().to_canonical());
        Sender { user, name, library, ip, ..Sender::default() }
    }

    fn checked(self) -> Result<Self, String> {
        match self.event {
            Event::Command | Event::Waiting if self.cmd.is_none() => Err("no `cmd` field".into()),
            Event::Finding if self.finding.is_none() => Err("no `finding` field".into()),
            _ => Ok(self),
        }
    }
}

/// The name of the last field that starts before this column.
fn field_before(line: &str, column: usize) -> Option<&str> {
    let name = line.get(..column)?.rsplit_once("\":")?.0.rsplit_once('"')?.1;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    (is_plain && name.len() <= 16).then_some(name)
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Deref for Key<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Key<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(KeyVisitor).map(Key)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Cow<'de, [u8]>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.as_bytes().into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.as_bytes().to_vec().into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        match map.next_entry::<&str, &str>()? {
            Some(("hex", digits)) => hex::decode(digits).map(Into::into).map_err(de::Error::custom),
            _ => Err(de::Error::missing_field("hex")),
        }
    }
}
