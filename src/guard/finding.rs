//! How findings leave the guard.

use std::{fmt, sync::Arc, time::Instant};

use redis_protocol::resp2::types::OwnedFrame;

use super::{Action, Client, Injection, ServerLoad, Sha};
use crate::command::Command;

/// Takes what the rules find.
pub trait FindingSink {
    fn occurrence(&mut self, occurrence: &Occurrence);

    /// Asks for the check to be run once it is due. It may be dropped under load.
    fn defer(&mut self, check: DeferredCheck);

    /// Hears of a fault that a drill injects.
    fn drill(&mut self, _injection: &Injection) {}

    /// Returns the figures of the last few seconds once, if this client's sender took the most of
    /// its server's time in them, and mostly by this command or script.
    fn take_server_load(&mut self, _client: &Client, _command: &Command) -> Option<ServerLoad> {
        None
    }
}

/// What a finding says about its rule, built in or a team's own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuleInfo {
    pub id: Arc<str>,
    pub harm: Arc<str>,
    pub fix: Arc<str>,
}

/// One occurrence of a finding. Its texts are formatted only if someone wants them.
pub struct Occurrence<'a> {
    pub rule: &'a RuleInfo,
    pub action: Action,
    /// False in observe mode, where the action is what would have happened.
    pub enforced: bool,
    pub command: &'static str,
    /// The key itself. Show only its [`shape`](super::shape).
    pub key: Option<&'a [u8]>,
    pub client: &'a Client,
    /// The script that the command runs or loads.
    pub script: Option<Sha>,
    /// What happened, in a clause with no values and no final stop.
    pub detail: &'a dyn fmt::Display,
    /// The command without its values.
    pub example: &'a dyn fmt::Display,
}

/// A finding that is not yet confirmed.
#[derive(Debug, Clone)]
pub struct PendingFinding {
    pub rule: RuleInfo,
    pub action: Action,
    pub enforced: bool,
    pub command: &'static str,
    pub key: Option<Box<[u8]>>,
    pub client: Client,
    pub script: Option<Sha>,
    pub example: String,
}

/// An internal command that is sent later with the client's own rights, and may confirm a finding.
pub struct DeferredCheck {
    pub due: Instant,
    pub command: Vec<Vec<u8>>,
    pub pending: PendingFinding,
    pub(super) interpret: Interpret,
}

/// Returns the finding's detail if the reply confirms it. It may also change the finding.
type Interpret = Box<dyn FnOnce(Option<&OwnedFrame>, &mut PendingFinding) -> Option<String> + Send>;

impl DeferredCheck {
    /// A check that only passes the reply on, or `None` if there was none.
    pub fn without_finding(
        due: Instant,
        client: Client,
        command: Vec<Vec<u8>>,
        on_reply: impl FnOnce(Option<&OwnedFrame>) + Send + 'static,
    ) -> Self {
        let pending = PendingFinding {
            rule: RuleInfo { id: "".into(), harm: "".into(), fix: "".into() },
            action: Action::Off,
            enforced: false,
            command: "",
            key: None,
            client,
            script: None,
            example: String::new(),
        };
        let interpret: Interpret = Box::new(|reply, _| {
            on_reply(reply);
            None
        });
        Self { due, command, pending, interpret }
    }

    /// Also shows the reply, if there is one, to `inspect`.
    pub fn inspect(self, inspect: impl FnOnce(&OwnedFrame, &Client) + Send + 'static) -> Self {
        let inner = self.interpret;
        let interpret: Interpret = Box::new(|reply, pending| {
            if let Some(reply) = reply {
                inspect(reply, &pending.client);
            }
            inner(reply, pending)
        });
        Self { interpret, ..self }
    }

    /// `reply` is `None` if the command could not be sent or got no reply.
    pub fn conclude(mut self, reply: Option<&OwnedFrame>, sink: &mut dyn FindingSink) {
        if let Some(detail) = (self.interpret)(reply, &mut self.pending) {
            let PendingFinding { rule, action, enforced, command, key, client, script, example } =
                &self.pending;
            sink.occurrence(&Occurrence {
                rule,
                action: *action,
                enforced: *enforced,
                command,
                key: key.as_deref(),
                client,
                script: *script,
                detail: &detail,
                example,
            });
        }
    }
}
