//! How findings leave the guard.

use std::{fmt, time::Instant};

use redis_protocol::resp2::types::OwnedFrame;

use super::{Action, Client, RuleInfo};

/// Takes what the rules find.
pub trait Witness {
    fn sighting(&mut self, sighting: &Sighting);

    /// Asks for the probe to be run once it is due. It may be dropped under load.
    fn probe(&mut self, probe: Probe);
}

/// One occurrence of a finding. Its texts are formatted only if someone wants them.
pub struct Sighting<'a> {
    pub rule: &'a RuleInfo,
    pub action: Action,
    /// False in observe mode, where the action is what would have happened.
    pub enforced: bool,
    pub command: &'static str,
    /// The key itself. Show only its [`shape`](super::shape).
    pub key: Option<&'a [u8]>,
    pub client: &'a Client,
    /// What happened, in a clause with no values and no final stop.
    pub detail: &'a dyn fmt::Display,
    /// The command without its values.
    pub example: &'a dyn fmt::Display,
}

/// A finding that is not yet confirmed.
#[derive(Debug, Clone)]
pub struct Suspicion {
    pub rule: RuleInfo,
    pub action: Action,
    pub enforced: bool,
    pub command: &'static str,
    pub key: Option<Box<[u8]>>,
    pub client: Client,
    pub example: String,
}

/// A question for the server, asked later on a side connection with the client's own rights.
pub struct Probe {
    pub due: Instant,
    pub question: Vec<Vec<u8>>,
    pub suspicion: Suspicion,
    pub(super) interpret: Interpret,
}

/// Returns the finding's detail if the answer confirms it. It may correct the suspicion.
type Interpret = Box<dyn FnOnce(Option<&OwnedFrame>, &mut Suspicion) -> Option<String> + Send>;

impl Probe {
    /// `answer` is `None` if the server could not be asked.
    pub fn conclude(mut self, answer: Option<&OwnedFrame>, witness: &mut dyn Witness) {
        if let Some(detail) = (self.interpret)(answer, &mut self.suspicion) {
            let Suspicion { rule, action, enforced, command, key, client, example } =
                &self.suspicion;
            witness.sighting(&Sighting {
                rule,
                action: *action,
                enforced: *enforced,
                command,
                key: key.as_deref(),
                client,
                detail: &detail,
                example,
            });
        }
    }
}
