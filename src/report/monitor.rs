//! Judges a capture of `redis-cli MONITOR` with the rules that the proxy serves with.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use bstr::ByteSlice;

use super::{
    record::{Key, Record, Text},
    table::Table,
};
use crate::{
    audit::{ttl_millis, unix_millis},
    command::{Command, Expiry, Role, ScriptRole},
    guard::{
        Client, DeferredCheck, FindingSink, Mode, Occurrence, Policy, RuleInput, Script,
        ScriptSource, Scripts,
    },
    observe::{Finding, Findings},
    resp::{Read, RequestLimits, RequestReader},
};

/// A line such as `1798887159.216680 [0 10.0.0.7:51234] "del" "cart:1"`.
pub struct MonitorLine<'a> {
    time: SystemTime,
    db: u32,
    peer: &'a str,
    words: &'a [u8],
}

pub struct Capture {
    pub policy: Policy,
    findings: Findings,
    scripts: Scripts,
    /// By address.
    clients: Table<Peer>,
    clients_seen: u64,
    /// Who ran the latest script, and so the calls that follow it.
    script_caller: String,
    script_is_unchecked: bool,
    /// The first line's time, and the instant that stands for it before the rules.
    start: Option<(SystemTime, Instant)>,
    reader: RequestReader,
    inline: Vec<u8>,
}

struct Peer {
    client: Client,
    last_seen: SystemTime,
}

impl<'a> MonitorLine<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (head, words) = line.split_once_str("] \"")?;
        let words = &line[line.len() - words.len() - 1..];
        let (time, origin) = head.to_str().ok()?.trim_start_matches('+').split_once(" [")?;
        let (db, peer) = origin.split_once(' ')?;
        let (seconds, micros) = time.split_once('.').filter(|(_, micros)| micros.len() == 6)?;
        let time = Duration::from_secs(seconds.parse::<u32>().ok()?.into())
            + Duration::from_micros(micros.parse().ok()?);
        Some(Self { time: UNIX_EPOCH + time, db: db.parse().ok()?, peer, words })
    }
}

impl Capture {
    pub fn new(mut policy: Policy) -> Self {
        policy.mode = Mode::Observe;
        Self {
            policy,
            findings: Findings::default(),
            scripts: Scripts::default(),
            clients: Table::new(|peer| unix_millis(peer.last_seen) as u64),
            clients_seen: 0,
            script_caller: String::new(),
            script_is_unchecked: false,
            start: None,
            reader: RequestReader::default(),
            inline: Vec::new(),
        }
    }

    /// Shows the command to `wanted` as a record, and keeps its findings if that says so.
    pub fn take(
        &mut self,
        line: &MonitorLine,
        wanted: impl FnOnce(&Record) -> bool,
    ) -> Result<(), &'static str> {
        // MONITOR quotes words as an inline command does.
        self.inline.clear();
        self.inline.extend_from_slice(line.words);
        self.inline.push(b'\n');
        let Ok(Read::Request(request, _)) = self.reader.read(&self.inline, &RequestLimits::NONE)
        else {
            self.reader = RequestReader::default();
            return Err("the command's quotes do not balance");
        };
        let command = Command::new(request);
        let (first_time, start) = *self.start.get_or_insert_with(|| (line.time, Instant::now()));
        let now = start + line.time.duration_since(first_time).unwrap_or_default();

        let in_script = line.peer == "lua";
        let address = if in_script { &self.script_caller } else { line.peer };
        let peer = self.clients.entry(address.as_bytes(), || {
            self.clients_seen += 1;
            let client = Client::new(self.clients_seen, address.parse().ok());
            Peer { client: Client { user: None, ..client }, last_seen: line.time }
        });
        (peer.last_seen, peer.client.db) = (line.time, Some(line.db));
        let client = &mut peer.client;
        let is_wanted = wanted(&record(&command, client, address, line.time));

        // A script's calls were judged with its text. Without that, a flush is still a flush.
        if !in_script || (self.script_is_unchecked && command.name().starts_with("FLUSH")) {
            let script = script_of(&command, &self.scripts, now);
            let script = script.as_deref();
            let input = RuleInput { command, client, now, script, db_size: None };
            let findings = is_wanted.then_some(&self.findings);
            self.policy.judge_request(&input, &mut Notes { findings, time: line.time });
            if input.runs_script() {
                line.peer.clone_into(&mut self.script_caller);
                self.script_is_unchecked =
                    script.is_none_or(|script| script.analysis.unchecked.is_some());
            }
        }
        follow(&command, client);
        Ok(())
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.findings.snapshot()
    }
}

struct Notes<'a> {
    findings: Option<&'a Findings>,
    time: SystemTime,
}

impl FindingSink for Notes<'_> {
    fn occurrence(&mut self, occurrence: &Occurrence) {
        if let Some(findings) = self.findings {
            findings.record(occurrence, self.time, |_| {});
        }
    }

    fn defer(&mut self, probe: DeferredCheck) {
        probe.conclude(None, self);
    }
}

fn record<'a>(
    command: &Command<'a>,
    client: &'a Client,
    address: &'a str,
    time: SystemTime,
) -> Record<'a> {
    // MONITOR shows only what Redis ran, so a name that the table lacks is still a command's.
    let name = match (command.spec.role, command.arg(0)) {
        (Role::Unknown, Some(name)) => name.to_str_lossy().to_ascii_uppercase().into(),
        _ => Cow::Borrowed(command.name()),
    };
    let text = |text: &'a Option<Arc<str>>| text.as_deref().map(|text| Text(text.into()));
    let expiry = command.expiry();
    Record {
        time,
        addr: Some(Text(address.into())),
        name: text(&client.name),
        lib: text(&client.library),
        db: client.db,
        keys: command.keys().map(|key| Key(key.into())).collect(),
        ttl_ms: ttl_millis(expiry, unix_millis(time)),
        keepttl: expiry == Expiry::Keep,
        ..Record::of_command(name)
    }
}

fn script_of(command: &Command, scripts: &Scripts, now: Instant) -> Option<Arc<Script>> {
    let script = scripts.resolve(&ScriptSource::of(command)?, Instant::now);
    if command.spec.role == Role::Script(ScriptRole::LoadLibrary) {
        scripts.insert_functions(&script, now);
    }
    Some(script)
}

/// Applies what the command does to its connection. There are no replies, so it is taken to succeed.
fn follow(command: &Command, client: &mut Client) {
    let text = |word: Option<&[u8]>| {
        word.filter(|word| !word.is_empty())
            .map(|word| word[..word.len().min(256)].to_str_lossy().into())
    };
    match command.spec.role {
        Role::SetName => client.name = text(command.arg(2)),
        Role::SetInfo if command.is_option(2, "LIB-NAME") => client.library = text(command.arg(3)),
        Role::Hello if command.hello().name.is_some() => client.name = text(command.hello().name),
        Role::Multi => client.in_transaction = true,
        Role::Watch => client.watching = true,
        Role::Unwatch => client.watching = false,
        Role::Exec | Role::Discard | Role::Reset => {
            (client.in_transaction, client.watching) = (false, false);
        }
        _ => {}
    }
}
