//! What a session tells the rest of the proxy about the traffic.

use std::time::Duration;

use super::Traffic;
use crate::{
    command::{Access, Command},
    guard::{Client, FindingSink, Script, UsedException, Verdict},
    resp::Reply,
};

pub trait Observer: FindingSink {
    /// A command has ended, answered or not. Called once for each command that the
    /// [`AuditLevel`] covers.
    fn command(&mut self, exchange: &Exchange);

    /// A command that the [`AuditLevel`] covers has waited long for its reply, and still does.
    fn waiting(&mut self, exchange: &Exchange);

    /// An answered command that was drawn at random, and stands for `weight` commands.
    fn sample(&mut self, exchange: &Exchange, weight: u32);

    /// Redis has answered a login as `user`. `client` is the client afterwards.
    fn login(&mut self, client: &Client, user: &[u8], accepted: bool);

    /// The undo store has no copy of a key that this client is writing. `cause` names no key.
    fn copy_failed(&mut self, client: &Client, cause: &str);

    /// What a client has sent and received lately. Called about once a second, and when it leaves.
    fn traffic(&mut self, _client: &Client, _traffic: Traffic) {}

    /// The server has answered one of the proxy's own commands, sent with this client's rights.
    fn looked_up(&mut self, _client: &Client, _command: &'static str, _reply: Reply) {}
}

/// A command and what came of it.
#[derive(Debug, Clone, Copy)]
pub struct Exchange<'a> {
    /// As the client sent it. Keys are whole; long values have been cut short.
    pub command: Command<'a>,
    /// The script that it runs or loads, if a rule needed to know.
    pub script: Option<&'a Script>,
    pub client: &'a Client,
    /// The request's length in bytes.
    pub size: usize,
    pub verdict: Option<&'a Verdict>,
    pub exception: Option<&'a UsedException>,
    /// `None` if the outcome is unknown. A queued command has the reply that EXEC gave it, or else
    /// the error `EXECABORT` or `DISCARDED`.
    pub reply: Option<Reply<'a>>,
    pub latency: Duration,
}

impl Exchange<'_> {
    pub(crate) fn is_audited(&self, level: AuditLevel) -> bool {
        level.covers(self.command.spec.access, self.verdict.is_some() || self.exception.is_some())
    }
}

/// Which commands [`Observer::command`] hears of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AuditLevel {
    Off,
    /// Those on which a rule acted.
    Findings,
    /// Those too that change data or the server, or may.
    Writes,
    All,
}

impl AuditLevel {
    #[inline]
    pub(crate) fn covers(self, access: Access, has_verdict: bool) -> bool {
        match self {
            Self::Off => false,
            Self::Findings => has_verdict,
            Self::Writes => has_verdict || matches!(access, Access::Write | Access::Admin),
            Self::All => true,
        }
    }
}
