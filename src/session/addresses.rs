//! Keeps clients from learning a way round the proxy.

use crate::{
    command::{Command, Spec},
    guard::Client,
};

/// How one client is told of servers.
pub trait Addresses: std::fmt::Debug + Send + Sync {
    /// What to send instead of a whole reply that names servers: that of a
    /// [`Topology`](crate::command::Role::Topology) command, or with no `command`, a redirection.
    fn translate(&self, client: &Client, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>>;

    /// The proxy's own reply to a topology command outside a transaction. Nothing is then sent.
    fn answer(&self, _command: &Command, _resp3: bool) -> Option<Vec<u8>> {
        None
    }

    /// What to send instead of NOAUTH, or of any error of AUTH or HELLO, outside a transaction.
    fn answer_refused(&self, _command: &Command) -> Option<Vec<u8>> {
        None
    }
}
