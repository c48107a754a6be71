//! What a session must find out elsewhere before it can judge a command.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use super::{Context, Session, Until, requests::NotYet};
use crate::{
    command::{self, Access, Command, Effect, Keys, Role, Spec, Success, UNKNOWN},
    guard::{RecentMap, Script, ScriptName, ScriptSource, fingerprint_of},
};

/// Hashing a longer script would hold up the worker's other clients.
const LONGEST_HASHED_HERE: usize = 128 * 1024;

/// Those for the server go over a side connection that is logged in as the client.
#[derive(Debug, PartialEq, Eq)]
pub enum Question {
    /// What does this Lua do? Answered by [`Response::Script`], as is the next.
    Analyse(Box<[u8]>),
    /// What is the code behind this name?
    ReadBack(ScriptName),
    /// Would Redis let this client run KEYS? Answered by [`Response::Frame`] with its refusal.
    MayRunKeys,
    /// Answered by [`Response::Frame`].
    Ask(Vec<Vec<u8>>),
}

#[derive(Debug)]
pub enum Response {
    Script(Arc<Script>),
    /// `None` if the server could not be asked.
    Frame(Option<OwnedFrame>),
}

impl Session {
    /// Nothing more is taken from the client until [`handle_response`](Self::handle_response).
    pub fn poll_question(&mut self) -> Option<Question> {
        self.question.take()
    }

    pub fn handle_response(&mut self, response: Response, cx: &mut Context) {
        if self.walk.is_some() {
            self.handle_walk_permission(response, cx);
            self.resume(cx);
        } else if self.pause == Some(Until::Response) {
            (self.response, self.pause) = (Some(response), None);
            self.take_buffered(cx);
        }
    }

    pub(super) fn script_of(
        &mut self,
        command: &Command,
        cx: &Context,
    ) -> Result<Option<Arc<Script>>, NotYet> {
        let Some(source) =
            ScriptSource::of(command).filter(|_| cx.policy.concerns_request(command))
        else {
            return Ok(None);
        };
        if let Some(Response::Script(script)) = &self.response {
            return Ok(Some(script.clone()));
        }
        let known = match source {
            ScriptSource::Text(text) if text.len() > LONGEST_HASHED_HERE => None,
            _ => cx.shared.scripts.get(&source.name(), cx.now),
        };
        match (source, known) {
            (ScriptSource::Text(_), Some((script, _))) if !script.is_unseen() => Ok(Some(script)),
            (ScriptSource::Text(text), _) => Err(self.ask(Question::Analyse(text.into()))),
            (ScriptSource::Name(_), Some((script, false))) => Ok(Some(script)),
            (ScriptSource::Name(name), _) => Err(self.ask(Question::ReadBack(name))),
        }
    }

    pub(super) fn db_size_for(
        &mut self,
        command: &Command,
        cx: &Context,
    ) -> Result<Option<u64>, NotYet> {
        match &self.response {
            _ if !cx.policy.needs_db_size(command, &self.client) => Ok(None),
            Some(Response::Frame(Some(OwnedFrame::Integer(size)))) => Ok(u64::try_from(*size).ok()),
            Some(_) => Ok(None),
            None => Err(self.ask(Question::Ask(vec![b"DBSIZE".into()]))),
        }
    }

    /// Has the server describe a command that the table lacks, if it may write under a TTL policy.
    pub(super) fn identify<'a>(
        &mut self,
        command: Command<'a>,
        cx: &Context,
    ) -> Result<Command<'a>, NotYet> {
        let name = command.arg(0).unwrap_or_default();
        let is_worth_asking = command.spec.role == Role::Unknown
            && name.len() <= 64
            && !command.hides_its_name()
            && command.args().skip(1).any(|arg| cx.policy.ttls.may_cover(arg));
        if !is_worth_asking {
            return Ok(command);
        }
        // One who is refused the answer must not keep it from the others.
        let asker = (&self.client.user, self.client.credentials.is_some());
        let (commands, id) =
            (&cx.shared.commands, fingerprint_of((asker, name.to_ascii_uppercase())));
        if let Some(Response::Frame(info)) =
            self.response.take_if(|response| matches!(response, Response::Frame(_)))
        {
            commands.by_name.insert(
                id,
                info.and_then(|info| commands.describe(&info)).unwrap_or(UNKNOWN),
                cx.now,
            );
        }
        match commands.by_name.get(id, cx.now) {
            Some(spec) => Ok(Command { spec, ..command }),
            None => {
                Err(self.ask(Question::Ask(vec![b"COMMAND".into(), b"INFO".into(), name.into()])))
            }
        }
    }

    fn ask(&mut self, question: Question) -> NotYet {
        self.question = Some(question);
        self.pause(Until::Response)
    }
}

/// Rows for modules' commands, made from what COMMAND INFO says.
#[derive(Debug)]
pub struct LearnedCommands {
    by_name: RecentMap<&'static Spec>,
    /// Rows live as long as the process, so each is made once.
    rows: Mutex<Vec<&'static Spec>>,
}

impl LearnedCommands {
    const MAX_ROWS: usize = 1024;

    fn describe(&self, info: &OwnedFrame) -> Option<&'static Spec> {
        let OwnedFrame::Array(entries) = info else { return None };
        let OwnedFrame::Array(entry) = entries.first()? else { return None };
        let [
            name,
            _,
            OwnedFrame::Array(flags),
            OwnedFrame::Integer(first @ 1..),
            OwnedFrame::Integer(last),
            OwnedFrame::Integer(step @ 1..),
            ..,
        ] = &entry[..]
        else {
            return None;
        };
        let name = name.as_str()?.to_ascii_uppercase();
        // A renamed command goes by its first name.
        if let Some(spec) = command::find(&name).filter(|spec| spec.role.is_self_contained()) {
            return Some(spec);
        }
        let mut rows = self.rows.lock();
        if let Some(row) = rows.iter().find(|row| row.name == name) {
            return Some(row);
        }
        let has = |flag| flags.iter().any(|found| found.as_str() == Some(flag));
        let keys = Keys::Range {
            first: (*first).try_into().ok()?,
            last: (*last).try_into().ok()?,
            step: (*step).try_into().ok()?,
        };
        let role = if has("blocking") { Role::Blocking } else { Role::Plain };
        let (access, effect) = match has("write") {
            true => (Access::Write, Effect::UpdatesAll(Success::NotEmpty)),
            false => (Access::Read, Effect::None),
        };
        (rows.len() < Self::MAX_ROWS).then(|| {
            let row = &*Box::leak(Box::new(Spec {
                id: UNKNOWN.id,
                name: name.leak(),
                access,
                role,
                keys,
                effect,
            }));
            rows.push(row);
            row
        })
    }
}

impl Default for LearnedCommands {
    fn default() -> Self {
        Self { by_name: RecentMap::new(4096, Duration::from_secs(60)), rows: Mutex::default() }
    }
}
