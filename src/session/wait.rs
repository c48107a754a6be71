//! Where a client's writes went, as far as WAIT and WAITAOF need to know.
//!
//! Redis measures them against the writes of the connection that sends them. So if another connection
//! carried the client's last writes, that is asked too, and the client gets the lower answer.

use crate::{
    command::{Access, Change, Command, Effect, Spec, Success},
    resp::Reply,
};

pub const UNKNOWN_DURABILITY: &str = "ERR respguard[wait]: the connection that carried this client's last \
    writes is gone, so how durable they are is not known. Write again, and then wait.";

#[derive(Debug, Default)]
pub struct Durability {
    /// Some are on another connection, which can be asked.
    pub is_elsewhere: bool,
    /// Some are on a connection that can no longer be asked.
    pub is_lost: bool,
    /// The client has sent WAIT, and all its writes since take its own connection.
    pub has_waited: bool,
}

impl Durability {
    /// Whether it matters that such a command has certainly been replicated, after the earlier ones.
    #[inline]
    pub fn looks_at(&self, spec: &Spec) -> bool {
        (self.is_lost || (self.is_elsewhere && self.has_waited)) && spec.access == Access::Write
    }

    #[inline]
    pub fn learn(&mut self, command: &Command, reply: &Reply) {
        if self.looks_at(command.spec) && is_certain_write(command, reply) {
            self.is_lost = false;
            self.is_elsewhere &= !self.has_waited;
        }
    }
}

/// Whether the reply proves that the command was replicated. That of DEL or a script does not.
fn is_certain_write(command: &Command, reply: &Reply) -> bool {
    let is_telling = match command.spec.effect {
        Effect::Sets => true,
        Effect::Updates(Success::Always) => reply.integer().is_some(),
        effect => matches!(effect, Effect::Updates(Success::Positive | Success::NotEmpty)),
    };
    let mut has_changed = false;
    command.for_each_change(Some(reply), |_, change| has_changed |= change != Change::Unclear);
    is_telling && has_changed
}
