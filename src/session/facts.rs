//! What only the server can tell about a command. A failure to find out is never remembered for
//! another user, and never taken for the permissive answer.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Context, NotYet, Session, Task, lookup::Topic, state::ReplyMode};
use crate::{
    command::{Command, Described, LearnedCommands},
    guard::{Action, Replies, Script, ScriptName, ScriptSource, fingerprint_of, rules},
    resp::Reply,
};

/// Hashing a longer script would hold up the worker's other clients.
const LONGEST_HASHED_HERE: usize = 128 * 1024;

/// The code that a command runs or loads, or else the error to refuse it with.
type Code = Result<Option<Arc<Script>>, String>;

impl Session {
    /// Whether the server lets this client run commands.
    pub(super) fn confirm_login(&mut self, cx: &mut Context) -> Result<bool, NotYet> {
        self.wait_until_idle()?;
        if !self.state.is_logged_in && self.can_send_internal() {
            let hello = self.look_up(Topic::Login, cx, |lookup| lookup.ask(&[b"HELLO"]))?;
            let code = hello.reply(0).and_then(|reply| reply.error_code());
            self.state.is_logged_in = code != Some(b"NOAUTH");
            return Ok(self.state.is_logged_in);
        }
        Ok(self.state.is_logged_in || !cx.shared.needs_password.load(Relaxed))
    }

    /// Whether this is a CLIENT REPLY OFF or SKIP that takes effect. Its success has no reply, so
    /// CLIENT REPLY ON is tried first.
    #[inline]
    pub(super) fn will_silence(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<bool, NotYet> {
        let asks = matches!(ReplyMode::asked_by(command), Some(ReplyMode::Skip | ReplyMode::Off));
        if !asks || self.state.reply_mode() != ReplyMode::On || self.transaction.is_open() {
            return Ok(false);
        }
        let words: [&[u8]; 3] = [b"CLIENT", b"REPLY", b"ON"];
        let trial = self.look_up(Topic::ReplyMode, cx, |lookup| lookup.ask(&words))?;
        let is_obeyed = trial.reply(0).is_some_and(|reply| !reply.is_error());
        self.state.is_logged_in |= is_obeyed;
        Ok(is_obeyed)
    }

    /// Gives a command that the table lacks the name, keys and access that the server reports.
    #[inline]
    pub(super) fn describe(
        &mut self,
        command: &mut Command,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        let Some(name) = LearnedCommands::name_to_ask(command) else { return Ok(()) };
        let id = fingerprint_of(name);
        let needs_asking = cx.shared.commands.get(*command).is_none()
            && cx.shared.absent_commands.get(id, cx.now).is_none()
            && !self.was_denied(Topic::Command, cx);
        if needs_asking {
            let lookup = self
                .look_up(Topic::Command, cx, |lookup| lookup.ask(&[b"COMMAND", b"INFO", name]))?;
            if let Some(info) = lookup.reply(0) {
                self.note_denial(Topic::Command, &info, cx);
                if cx.shared.commands.learn(name, &info) == Described::Absent {
                    cx.shared.absent_commands.insert(id, (), cx.now);
                }
            }
        }
        *command = cx.shared.commands.get(*command).unwrap_or(*command);
        Ok(())
    }

    pub(super) fn script_of(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<Code, NotYet> {
        let Some(source) = ScriptSource::of(command) else { return Ok(Ok(None)) };
        let analysed = self.preparation.as_ref().and_then(|kept| kept.analysed.clone());
        if let Some(script @ Some(_)) = analysed {
            return Ok(Ok(script));
        }
        let known = match source {
            ScriptSource::Text(text) if text.len() > LONGEST_HASHED_HERE => None,
            _ => cx.shared.scripts.get(&source.name(), cx.now),
        };
        match (source, known) {
            (_, Some((script, false))) => Ok(Ok(Some(script))),
            (ScriptSource::Text(text), _) => {
                Err(self.start_task(Task::AnalyseScript(text.into()), cx))
            }
            (ScriptSource::Name(name), _) if analysed.is_some() => Ok(Ok(Some(unseen(&name)))),
            (ScriptSource::Name(name), stale) => {
                self.read_back(name, stale.map(|(code, _)| code), cx)
            }
        }
    }

    /// The number of keys in the database, if the verdict depends on it.
    #[inline]
    pub(super) fn db_size_for(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<Option<u64>, NotYet> {
        let client = self.client();
        let is_needed = client.in_transaction
            && command.spec.lists_keys()
            && client.replies == Replies::Counted
            && self.is_enforced(cx)
            && cx.policy.enforces(rules::KEYS).is_some_and(|rule| rule.action == Action::Rewrite);
        if is_needed { self.db_size(cx) } else { Ok(None) }
    }

    pub(super) fn db_size(&mut self, cx: &mut Context) -> Result<Option<u64>, NotYet> {
        let size = self.look_up(Topic::DbSize, cx, |lookup| lookup.ask(&[b"DBSIZE"]))?;
        Ok(size.reply(0).and_then(|reply| reply.integer()?.try_into().ok()))
    }

    /// Asks the server for the code behind a name. `stale` is what it was some time ago.
    fn read_back(
        &mut self,
        name: ScriptName,
        stale: Option<Arc<Script>>,
        cx: &mut Context,
    ) -> Result<Code, NotYet> {
        let best_known = || Ok(Ok(Some(stale.clone().unwrap_or_else(|| unseen(&name)))));
        let is_sha = matches!(name, ScriptName::Sha(_));
        if (is_sha && cx.shared.lacks_script_show.load(Relaxed)) || self.was_denied(Topic::Code, cx)
        {
            return best_known();
        }
        let lookup = self.look_up(Topic::Code, cx, |lookup| match &name {
            ScriptName::Sha(sha) => lookup.ask(&[b"SCRIPT", b"SHOW", hex::encode(sha).as_bytes()]),
            ScriptName::Function(_) => lookup.ask(&[b"FUNCTION", b"LIST", b"WITHCODE"]),
        })?;
        let Some(reply) = lookup.reply(0) else {
            if stale.is_some() || !self.is_enforced(cx) {
                return best_known();
            }
            return Ok(Err(
                "ERR respguard[unchecked-script]: the code could not be read back from the \
                server, which this connection's state does not allow. Call it once outside MULTI."
                    .into(),
            ));
        };
        match (reply.error_code(), reply.bulk()) {
            (None, Some(text)) => Err(self.start_task(Task::AnalyseScript(text.into()), cx)),
            (None, None) => Err(self.start_task(Task::AnalyseLibraries(libraries(&reply)), cx)),
            // The command would get the same error now, but might run unchecked a moment later.
            (Some(b"BUSY" | b"LOADING" | b"MASTERDOWN"), _) if self.is_enforced(cx) => {
                Ok(Err(reply.error_text()))
            }
            (Some(code), _) => {
                cx.shared.lacks_script_show.fetch_or(is_sha && code == b"ERR", Relaxed);
                self.note_denial(Topic::Code, &reply, cx);
                best_known()
            }
        }
    }

    pub(super) fn was_denied(&self, topic: Topic, cx: &Context) -> bool {
        cx.shared.denied.get(fingerprint_of((topic, &self.client().user)), cx.now).is_some()
    }

    pub(super) fn note_denial(&self, topic: Topic, reply: &Reply, cx: &Context) {
        if reply.error_code() == Some(b"NOPERM") && self.client().user.is_some() {
            cx.shared.denied.insert_new(fingerprint_of((topic, &self.client().user)), (), cx.now);
        }
    }
}

fn unseen(name: &ScriptName) -> Arc<Script> {
    Arc::new(Script::unseen(name))
}

/// The source of each library in the reply to FUNCTION LIST WITHCODE.
fn libraries(list: &Reply) -> Vec<Box<[u8]>> {
    list.elements()
        .filter_map(|library| library.field("library_code")?.bulk())
        .map(Box::from)
        .collect()
}
