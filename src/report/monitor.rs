//! Judges a capture of `redis-cli MONITOR` with the proxy's rules.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Instant, SystemTime},
};

use bstr::ByteSlice;

use super::{
    counts,
    input::{AuditRecord, MonitorLine, RecordedBytes, RecordedText},
};
use crate::{
    audit::{ttl_millis, unix_millis},
    command::{Command, Expiry, Role, ScriptRole},
    guard::{
        Client, DeferredCheck, FindingSink, Occurrence, Policy, RuleInput, Script, ScriptSource,
        Scripts, fingerprint_of,
    },
    observe::{Finding, Findings, traffic::Ranking},
    resp::{Read, Reply, RequestLimits, RequestReader},
    session::ClientState,
};

pub struct Capture {
    pub policy: Policy,
    findings: Findings,
    scripts: Scripts,
    /// By address.
    clients: Ranking<ClientState>,
    clients_seen: u64,
    /// The address that ran the latest script. The script's calls are counted for it.
    script_caller: String,
    script_is_unchecked: bool,
    /// The first line's time, and the instant that the rules are given for it.
    start: Option<(SystemTime, Instant)>,
    reader: RequestReader,
    inline: Vec<u8>,
}

impl Capture {
    pub fn new(mut policy: Policy) -> Self {
        policy.observe_only();
        Self {
            policy,
            findings: Findings::default(),
            scripts: Scripts::default(),
            clients: counts::large(),
            clients_seen: 0,
            script_caller: String::new(),
            script_is_unchecked: false,
            start: None,
            reader: RequestReader::default(),
            inline: Vec::new(),
        }
    }

    /// Passes the command to `wanted` as a record, and keeps its findings if that returns true.
    pub fn take(
        &mut self,
        line: &MonitorLine,
        wanted: impl FnOnce(&AuditRecord) -> bool,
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

        self.policy.clock.set(now, unix_millis(line.time));

        let in_script = line.peer == "lua";
        let address = if in_script { &self.script_caller } else { line.peer };
        let peer = self.clients.add(fingerprint_of(address), 1.0, || {
            self.clients_seen += 1;
            ClientState::new(Client::new(self.clients_seen, address.parse().ok()))
        });
        let client = &mut peer.client;
        // MONITOR shows the database of each command, and hides who logged in.
        (client.db, client.user, client.credentials) = (Some(line.db), None, None);
        self.policy.identify(client);
        // Nothing in a capture was refused or rewritten, whatever the service's mode is.
        client.mode = None;
        let is_wanted = wanted(&record(&command, client, address, line.time));

        // A script's calls were judged with its text. Without the text, only its flushes are
        // judged.
        if !in_script || (self.script_is_unchecked && command.name().starts_with("FLUSH")) {
            let script = script_of(&command, &self.scripts, now);
            let script = script.as_deref();
            let input = RuleInput { command, client, now, script, db_size: None };
            let findings = is_wanted.then_some(&self.findings);
            self.policy.judge_request(&input, &mut CaptureSink { findings, time: line.time });
            if input.runs_script() {
                line.peer.clone_into(&mut self.script_caller);
                self.script_is_unchecked =
                    script.is_none_or(|script| script.analysis.unchecked.is_some());
            }
        }
        // A capture has no replies, so each command is taken to succeed.
        peer.forecast(&command);
        peer.learn(&command, &Reply::new(b"+OK\r\n"));
        Ok(())
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.findings.snapshot()
    }
}

struct CaptureSink<'a> {
    findings: Option<&'a Findings>,
    time: SystemTime,
}

impl FindingSink for CaptureSink<'_> {
    fn occurrence(&mut self, occurrence: &Occurrence) {
        if let Some(findings) = self.findings {
            findings.record(occurrence, self.time, |_| {});
        }
    }

    fn defer(&mut self, check: DeferredCheck) {
        check.conclude(None, self);
    }
}

fn record<'a>(
    command: &Command<'a>,
    client: &'a Client,
    address: &'a str,
    time: SystemTime,
) -> AuditRecord<'a> {
    // MONITOR shows only what Redis ran, so a name that the table lacks is still a command's.
    let name = match (command.spec.role, command.arg(0)) {
        (Role::Unknown, Some(name)) => name.to_str_lossy().to_ascii_uppercase().into(),
        _ => Cow::Borrowed(command.name()),
    };
    let text = |text: &'a Option<Arc<str>>| text.as_deref().map(|text| RecordedText(text.into()));
    let expiry = command.expiry();
    AuditRecord {
        service: text(&client.service),
        size_in: command.bytes().len() as u64,
        asks_old_value: command.set_options().is_some_and(|options| options.returns_old),
        addr: Some(RecordedText(address.into())),
        name: text(&client.name),
        lib: text(&client.library),
        db: client.db,
        keys: command.keys().map(|key| RecordedBytes(key.into())).collect(),
        prefixes: command.sort_prefixes().map(|prefix| RecordedBytes(prefix.into())).collect(),
        // A capture has a line for each call of a script.
        all_keys: true,
        ttl_ms: ttl_millis(expiry, unix_millis(time)),
        keepttl: expiry == Expiry::Keep,
        ..AuditRecord::of_command(time, name)
    }
}

fn script_of(command: &Command, scripts: &Scripts, now: Instant) -> Option<Arc<Script>> {
    let script = scripts.resolve(&ScriptSource::of(command)?, Instant::now);
    if command.spec.role == Role::Script(ScriptRole::LoadLibrary) {
        scripts.insert_functions(&script, now);
    }
    Some(script)
}
