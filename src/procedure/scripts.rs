//! Finds out what a script or a function does, so that what one proxy refuses the next refuses too.
//!
//! The server cannot show a script's text, and a client may call it by SHA through a proxy that never
//! saw that. So when a script that some arguments would get refused enters the server's cache, a marker
//! enters with it: a script that is only a comment, derived from the SHA. A proxy that finds the marker
//! answers NOSCRIPT, on which the client sends the text.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use sha1::{Digest, Sha1};

use super::{Answers, Ask, Context, Database, Input, Procedure, Step, Task, TaskResult};
use crate::{
    guard::{Client, Script, ScriptName, ScriptSource, Sha, fingerprint_of},
    resp::Reply,
};

/// No script has this SHA, so the server answers for it as for one that it lacks.
pub const ABSENT_SHA: &[u8] = b"0000000000000000000000000000000000000000";

const NOSCRIPT: &str = "NOSCRIPT No matching script. Please use EVAL.";

const UNREADABLE: &str = "ERR respguard[unchecked-script]: the code could not be read back from the \
    server, which this connection's state does not allow. Call it once outside MULTI.";

#[derive(Debug, Clone)]
pub enum Code {
    /// It may stand for code that could not be seen.
    Found(Arc<Script>),
    /// The server lacks the script, and one that is loaded in the meantime must not run unchecked.
    Absent,
    /// With the error for a client that the policy is enforced on, and what is assumed for any other.
    Unknown(String, Arc<Script>),
}

/// Finds the code that a command runs or loads, where the proxy does not know it already.
pub struct FindCode {
    next: Option<Step>,
    stage: Stage,
    name: ScriptName,
    /// EVALSHA or EVALSHA_RO, whichever the client sent.
    command: &'static str,
    client: Client,
    /// What the code was some time ago.
    stale: Option<Arc<Script>>,
    pub code: Option<Code>,
}

#[derive(Clone, Copy)]
enum Stage {
    LookingForMarker,
    /// For a user who may not run SCRIPT EXISTS.
    CallingMarker,
    /// With whether the server is known to hold the script.
    ReadingBack(bool),
    Analysing,
}

impl FindCode {
    pub fn new(
        source: ScriptSource,
        command: &'static str,
        stale: Option<Arc<Script>>,
        client: &Client,
        cx: &Context,
    ) -> Self {
        // The text may be long, and its analysis finds its SHA off the worker.
        let (name, text) = match source {
            ScriptSource::Text(text) => (ScriptName::Function(Box::default()), Some(text)),
            ScriptSource::Name(name) => (name, None),
        };
        let (stage, client) = (Stage::Analysing, client.clone());
        let mut this = Self { next: None, stage, name, command, client, stale, code: None };
        this.next = Some(match (text, this.name.clone()) {
            (Some(text), _) => Step::Run(Task::AnalyseScript(text.into())),
            (_, ScriptName::Sha(sha)) if cx.was_denied("SCRIPT EXISTS", &this.client) => {
                this.call_marker(&sha)
            }
            (_, ScriptName::Sha(sha)) => {
                let (marker, sha) = (marker_sha(&sha), hex::encode(sha));
                let words = [&b"SCRIPT"[..], b"EXISTS", marker.as_bytes(), sha.as_bytes()];
                this.ask(Stage::LookingForMarker, &words)
            }
            (_, ScriptName::Function(_)) => this.read_back(false, cx),
        });
        this
    }

    fn handle_answers(&mut self, answers: &Answers, cx: &mut Context) -> Step {
        let Some(reply) = answers.first() else {
            return match (&self.stale, &self.name) {
                (Some(_), _) => self.assume(false, cx),
                (None, ScriptName::Sha(_)) => self.refuse(NOSCRIPT.into()),
                (None, ScriptName::Function(_)) => self.refuse(UNREADABLE.into()),
            };
        };
        let exists = |at| reply.elements().nth(at).and_then(|it| it.integer()) == Some(1);
        match (self.stage, reply.error_code(), self.name.clone()) {
            // The command would get the same error now, but might run unchecked a moment later.
            (_, code, _) if reply.is_unavailable() || code == Some(b"NOAUTH") => {
                self.refuse(reply.error_text())
            }
            (Stage::LookingForMarker, Some(_), ScriptName::Sha(sha)) => self.call_marker(&sha),
            (Stage::LookingForMarker, ..) if !exists(1) => self.finish(Code::Absent),
            (Stage::LookingForMarker, ..) if !exists(0) => self.read_back(true, cx),
            (Stage::CallingMarker, Some(b"NOSCRIPT"), _) => self.read_back(false, cx),
            (Stage::CallingMarker, Some(_), _) => self.refuse(reply.error_text()),
            (Stage::LookingForMarker | Stage::CallingMarker, ..) => self.refuse(NOSCRIPT.into()),
            (Stage::ReadingBack(is_held), Some(code), name) => {
                let is_sha = matches!(name, ScriptName::Sha(_));
                cx.shared.lacks_script_show.fetch_or(is_sha && code == b"ERR", Relaxed);
                self.read_otherwise(is_held, cx)
            }
            _ => self.analyse(match reply.bulk() {
                Some(text) => Task::AnalyseScript(text.into()),
                None => Task::AnalyseLibraries(libraries(&reply)),
            }),
        }
    }

    fn call_marker(&mut self, sha: &Sha) -> Step {
        self.ask(Stage::CallingMarker, &[self.command.as_bytes(), marker_sha(sha).as_bytes(), b"0"])
    }

    fn read_back(&mut self, is_held: bool, cx: &Context) -> Step {
        let may_ask = |command| !cx.was_denied(command, &self.client);
        match self.name {
            ScriptName::Sha(sha)
                if !cx.shared.lacks_script_show.load(Relaxed) && may_ask("SCRIPT SHOW") =>
            {
                let sha = hex::encode(sha);
                self.ask(Stage::ReadingBack(is_held), &[b"SCRIPT", b"SHOW", sha.as_bytes()])
            }
            ScriptName::Function(_) if may_ask("FUNCTION LIST") => {
                self.ask(Stage::ReadingBack(is_held), &[b"FUNCTION", b"LIST", b"WITHCODE"])
            }
            _ => self.read_otherwise(is_held, cx),
        }
    }

    fn read_otherwise(&mut self, is_held: bool, cx: &Context) -> Step {
        match self.name {
            ScriptName::Function(_) if cx.shared.has_own_login => self.analyse(Task::ReadFunctions),
            // Another user may be allowed to read the script, so only its lack of a marker is kept.
            _ => self.assume(is_held && cx.shared.lacks_script_show.load(Relaxed), cx),
        }
    }

    /// Goes by what the code last was, or else takes it as unseen.
    fn assume(&mut self, remembers: bool, cx: &Context) -> Step {
        let script = self.stale.take().unwrap_or_else(|| self.unseen());
        if remembers {
            cx.shared.scripts.insert(self.name.clone(), script.clone(), cx.now);
        }
        self.finish(Code::Found(script))
    }

    fn ask(&mut self, stage: Stage, words: &[&[u8]]) -> Step {
        self.stage = stage;
        Step::Ask(Ask::new(words).in_db(Database::Any))
    }

    fn analyse(&mut self, task: Task) -> Step {
        self.stage = Stage::Analysing;
        Step::Run(task)
    }

    fn refuse(&mut self, error: String) -> Step {
        let assumed = self.stale.take().unwrap_or_else(|| self.unseen());
        self.finish(Code::Unknown(error, assumed))
    }

    fn finish(&mut self, code: Code) -> Step {
        self.code = Some(code);
        Step::Done
    }

    fn unseen(&self) -> Arc<Script> {
        Arc::new(Script::unseen(&self.name))
    }
}

impl Procedure for FindCode {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        match input {
            Input::Wake => self.next.take().unwrap_or(Step::Done),
            Input::Answers(answers) => self.handle_answers(&answers, cx),
            Input::Task(TaskResult::Analysed(Some(script))) => self.finish(Code::Found(script)),
            Input::Task(_) => {
                self.stale = cx.shared.scripts.get(&self.name, cx.now).map(|(script, _)| script);
                self.assume(false, cx)
            }
        }
    }
}

/// Loads a script's marker. The script's own command is sent only afterwards.
pub struct LoadMarker {
    text: String,
    /// A user who may not run SCRIPT LOAD can fill the cache with EVAL.
    is_eval: bool,
    /// The server's, if the script could enter its cache a moment later without the marker.
    pub error: Option<String>,
}

impl LoadMarker {
    /// `None` for a script that no arguments would get refused.
    pub fn if_needed(script: &Script, cx: &Context) -> Option<Self> {
        let sha = script.sha?;
        let id = fingerprint_of((sha, &cx.policy.hash));
        let may_refuse = cx
            .shared
            .refusable_scripts
            .update(id, cx.now, |known| *known.get_or_insert_with(|| cx.policy.may_refuse(script)));
        may_refuse.then(|| Self { text: marker_text(&sha), is_eval: false, error: None })
    }

    pub fn for_client(self, client: &Client, cx: &Context) -> Self {
        Self { is_eval: cx.was_denied("SCRIPT LOAD", client), ..self }
    }
}

impl Procedure for LoadMarker {
    fn resume(&mut self, input: Input, _: &mut Context) -> Step {
        if let Input::Answers(answers) = input {
            self.error = answers.first().filter(Reply::is_unavailable).map(|it| it.error_text());
            let code = answers.first().and_then(|reply| reply.error_code());
            if std::mem::replace(&mut self.is_eval, true)
                || !matches!(code, Some(b"NOPERM" | b"ERR"))
            {
                return Step::Done;
            }
        }
        let ask = match self.is_eval {
            true => Ask::new(&[b"EVAL", self.text.as_bytes(), b"0"]),
            false => Ask::new(&[b"SCRIPT", b"LOAD", self.text.as_bytes()]),
        };
        Step::Ask(ask.in_db(Database::Any))
    }
}

/// Finds which of these scripts have a marker, so that SCRIPT EXISTS agrees with EVALSHA.
pub struct FindMarked(pub Vec<Sha>);

impl Procedure for FindMarked {
    fn resume(&mut self, input: Input, _: &mut Context) -> Step {
        let Input::Answers(answers) = input else {
            let markers: Vec<_> = self.0.iter().map(marker_sha).collect();
            let mut words = vec![&b"SCRIPT"[..], b"EXISTS"];
            words.extend(markers.iter().map(String::as_bytes));
            return Step::Ask(Ask::new(&words).in_db(Database::Any));
        };
        let mut answers = answers.first().into_iter().flat_map(|reply| reply.elements());
        self.0.retain(|_| answers.next().and_then(|exists| exists.integer()) != Some(0));
        Step::Done
    }
}

/// Every release must derive the same text, since proxies of different versions share a server.
fn marker_text(sha: &Sha) -> String {
    format!("-- respguard: send the text of {}", hex::encode(sha))
}

fn marker_sha(sha: &Sha) -> String {
    hex::encode(Sha1::digest(marker_text(sha)))
}

/// The source of each library in the reply to FUNCTION LIST WITHCODE.
pub fn libraries(list: &Reply) -> Vec<Box<[u8]>> {
    list.elements()
        .filter_map(|library| library.field("library_code")?.bulk())
        .map(Box::from)
        .collect()
}
