//! How findings leave the guard.

use std::{fmt, time::Instant};

use redis_protocol::resp2::types::OwnedFrame;

use super::{Action, Client, RuleInfo, Sha};

/// Takes what the rules find.
pub trait FindingSink {
    fn occurrence(&mut self, occurrence: &Occurrence);

    /// Asks for the probe to be run once it is due. It may be dropped under load.
    fn defer(&mut self, probe: DeferredCheck);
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

/// A question for the server, asked later on a side connection with the client's own rights.
pub struct DeferredCheck {
    pub due: Instant,
    pub question: Vec<Vec<u8>>,
    pub pending: PendingFinding,
    pub(super) interpret: Interpret,
}

/// Returns the finding's detail if the answer confirms it. It may correct the suspicion.
type Interpret = Box<dyn FnOnce(Option<&OwnedFrame>, &mut PendingFinding) -> Option<String> + Send>;

impl DeferredCheck {
    /// `answer` is `None` if the server could not be asked.
    pub fn conclude(mut self, answer: Option<&OwnedFrame>, sink: &mut dyn FindingSink) {
        if let Some(detail) = (self.interpret)(answer, &mut self.pending) {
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
