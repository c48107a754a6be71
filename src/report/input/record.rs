//! A record of the audit log, borrowed from its line wherever it has no escapes.

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, SocketAddr},
    ops::Deref,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};

use crate::{
    audit::{FORMAT_VERSION, Seal, log_id, may_use_undeclared_keys},
    command::{Role, Spec},
    guard::{Action, Client},
    observe::{Finding, Sender, payload::EMPTY_REPLY, rfc3339},
};

/// Fields that a later release added are ignored.
#[derive(Debug, Default, Deserialize)]
pub struct AuditRecord<'a> {
    pub v: u32,
    pub seq: Option<u64>,
    pub instance: Option<RecordedText<'a>>,
    pub time: Timestamp,
    pub event: Event,
    pub conn: Option<u64>,
    #[serde(borrow)]
    pub addr: Option<RecordedText<'a>>,
    pub endpoint: Option<RecordedText<'a>>,
    pub service: Option<RecordedText<'a>>,
    pub user: Option<RecordedText<'a>>,
    pub name: Option<RecordedText<'a>>,
    pub lib: Option<RecordedText<'a>>,
    pub db: Option<u32>,
    pub cmd: Option<RecordedText<'a>>,
    #[serde(default)]
    pub keys: Vec<RecordedBytes<'a>>,
    #[serde(default)]
    pub shapes: Vec<RecordedBytes<'a>>,
    #[serde(default)]
    pub keys_omitted: u64,
    #[serde(default)]
    pub prefixes: Vec<RecordedBytes<'a>>,
    #[serde(default)]
    pub all_keys: bool,
    #[serde(default)]
    pub args: Vec<RecordedBytes<'a>>,
    pub ttl_ms: Option<i64>,
    #[serde(default)]
    pub keepttl: bool,
    pub verdict: Option<Action>,
    pub rule: Option<RecordedText<'a>>,
    pub enforced: Option<bool>,
    pub exception: Option<Box<RecordedException>>,
    #[serde(default, rename = "in")]
    pub size_in: u64,
    #[serde(default, rename = "out")]
    pub size_out: u64,
    pub deleted: Option<u64>,
    pub us: Option<u64>,
    /// Only a capture shows SET's GET option.
    #[serde(skip)]
    pub asks_old_value: bool,
    pub outcome: Option<RecordedText<'a>>,
    #[serde(default)]
    pub noop: bool,
    #[serde(default)]
    pub lost: u64,
    #[serde(default)]
    pub added: u64,
    pub finding: Option<Box<Finding>>,
    pub level: Option<RecordedText<'a>>,
    pub upstream: Option<RecordedText<'a>>,
    pub hash: Option<RecordedText<'a>>,
    pub reason: Option<RecordedText<'a>>,
    #[serde(default)]
    pub changes: Vec<RecordedBytes<'a>>,
    pub part: Option<u64>,
    #[serde(default)]
    pub more: bool,
    #[serde(default)]
    pub split: bool,
    pub seal: Option<Box<Seal>>,
}

#[derive(Debug, Deserialize)]
pub struct RecordedException {
    pub rule: String,
    pub reason: String,
}

#[derive(Debug, Deserialize)]
pub struct Timestamp(#[serde(with = "rfc3339")] SystemTime);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    #[default]
    Command,
    Waiting,
    Continued,
    Policy,
    Endpoint,
    Connect,
    Login,
    Finding,
    Gap,
    Disconnect,
    Start,
    Stop,
    Drill,
    /// One that a later release added.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Deserialize)]
pub struct RecordedText<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A string, or `{"hex":"..."}`.
#[derive(Debug)]
pub struct RecordedBytes<'a>(pub Cow<'a, [u8]>);

impl<'a> AuditRecord<'a> {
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
            (_, Some(error)) if let Some(field) = missing_field(&error) => {
                format!("no `{field}` field")
            }
            (_, Some(error))
                if error.is_data()
                    && let Some(field) = field_before(line, error.column()) =>
            {
                let expected =
                    if field == "time" { "an RFC 3339 time" } else { "as the proxy writes it" };
                format!("`{field}` is not {expected}")
            }
            (_, error) => {
                format!("not an audit record (column {})", error.map_or(1, |error| error.column()))
            }
        })
    }

    /// A command about which nothing else is known yet.
    pub fn of_command(time: SystemTime, name: Cow<'a, str>) -> Self {
        Self { time: Timestamp(time), cmd: Some(RecordedText(name)), ..Self::default() }
    }

    /// Adds the list of the record's next part.
    pub fn continued_by(mut self, next: Self) -> Self {
        let lists = [
            (&mut self.keys, next.keys),
            (&mut self.shapes, next.shapes),
            (&mut self.args, next.args),
            (&mut self.changes, next.changes),
        ];
        for (list, more) in lists {
            let mut more = more.into_iter();
            if let Some(start) = list.last_mut().filter(|_| self.split) {
                start.0.to_mut().extend(more.next().iter().flat_map(|rest| rest.iter()));
            }
            list.extend(more);
        }
        Self { split: next.split, keys_omitted: next.keys_omitted, ..self }
    }

    pub fn time(&self) -> SystemTime {
        self.time.0
    }

    /// Empty for a record of release 0.1.0.
    pub fn log_id(&self) -> &str {
        log_id(self.instance.as_deref().unwrap_or_default())
    }

    pub fn excepted_rule(&self) -> Option<&str> {
        Some(&self.exception.as_ref()?.rule)
    }

    /// Whether a SET had the GET option. Its reply is then longer than `+OK` or nil.
    pub fn returned_old_value(&self) -> bool {
        self.asks_old_value || (self.size_out > EMPTY_REPLY && !self.failed())
    }

    pub fn ip(&self) -> Option<IpAddr> {
        Some(self.addr.as_deref()?.parse::<SocketAddr>().ok()?.ip().to_canonical())
    }

    pub fn command(&self) -> &str {
        self.cmd.as_deref().unwrap_or_default()
    }

    pub fn keys_or_shapes(&self) -> &[RecordedBytes<'a>] {
        if self.shapes.is_empty() { &self.keys } else { &self.shapes }
    }

    /// Whether the command may have used keys that the record does not name.
    pub fn may_lack_keys(&self, spec: &Spec) -> bool {
        if may_use_undeclared_keys(spec) {
            // A script that ends in an error may have run some of its calls.
            let never_ran = self.rule_that(Action::Block).is_some()
                || matches!(self.outcome.as_deref(), Some("NOSCRIPT" | "NOAUTH" | "MOVED"));
            !self.all_keys && !never_ran
        } else {
            spec.role == Role::Unknown && self.keys_or_shapes().is_empty() && !self.failed()
        }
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
        let [names @ .., _host] = self.sender_fields();
        let [service, endpoint, user, name, library] = names.map(|text| text.map(Into::into));
        Sender { service, endpoint, user, name, library, ip: self.ip() }
    }

    /// The texts that [`sender`](Self::sender) depends on.
    pub fn sender_fields(&self) -> [Option<&str>; 6] {
        let [service, endpoint, user, name, library, address] =
            [&self.service, &self.endpoint, &self.user, &self.name, &self.lib, &self.addr]
                .map(Option::as_deref);
        let host = address.and_then(|address| Some(address.rsplit_once(':')?.0));
        [service, endpoint, user, name, library, host]
    }

    fn checked(self) -> Result<Self, String> {
        match self.event {
            Event::Command | Event::Waiting if self.cmd.is_none() => Err("no `cmd` field".into()),
            Event::Finding if self.finding.is_none() => Err("no `finding` field".into()),
            _ => Ok(self),
        }
    }
}

/// A recorded sender, as the configuration's matcher takes it.
pub fn client_of(Sender { service, endpoint, user, name, library, ip }: Sender) -> Client {
    let address = ip.map(|ip| SocketAddr::new(ip, 0));
    Client { service, endpoint, user, name, library, ..Client::new(0, address) }
}

impl Default for Timestamp {
    fn default() -> Self {
        Self(UNIX_EPOCH)
    }
}

/// The name in serde's message comes from the types here, never from the line.
fn missing_field(error: &serde_json::Error) -> Option<String> {
    Some(error.to_string().strip_prefix("missing field `")?.split_once('`')?.0.into())
}

/// The name of the last field that starts before this column.
fn field_before(line: &str, column: usize) -> Option<&str> {
    let name = line.get(..column)?.rsplit_once("\":")?.0.rsplit_once('"')?.1;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    (is_plain && name.len() <= 16).then_some(name)
}

impl Deref for RecordedText<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Deref for RecordedBytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for RecordedBytes<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BytesVisitor).map(RecordedBytes)
    }
}

struct BytesVisitor;

impl<'de> Visitor<'de> for BytesVisitor {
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
