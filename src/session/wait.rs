//! Where a client's writes went, as far as WAIT and WAITAOF need to know.
//!
//! Redis measures them against the writes of the connection that sends them. So if another connection
//! carried the client's last writes, that is asked too, and the client gets the lower answer.

use crate::{
    command::{Change, Command, Effect, Expiry, Spec},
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
    /// The latest writes went to a shared connection.
    were_shared: bool,
}

impl Durability {
    /// Call when writes are sent. Returns whether their replies must be given to [`learn`](Self::learn).
    #[inline]
    pub fn handle_writes(&mut self, are_shared: bool) -> bool {
        (self.were_shared, self.is_elsewhere) = (are_shared, self.is_elsewhere || are_shared);
        self.is_in_doubt()
    }

    /// Replicas that have a write have all earlier ones too, so only its connection need be asked.
    #[inline]
    pub fn learn(&mut self, command: &Command, reply: &Reply) {
        if self.is_in_doubt() && is_certain_write(command, reply) {
            self.is_lost = false;
            self.is_elsewhere &= self.were_shared;
        }
    }

    #[inline]
    fn is_in_doubt(&self) -> bool {
        self.is_lost || (self.is_elsewhere && !self.were_shared)
    }
}

/// Whether the server replicates such a command whenever its reply shows a change. Others, such as
/// SETBIT or a script, may succeed and replicate nothing.
pub fn may_be_certain_write(spec: &Spec) -> bool {
    const UPDATES: [&str; 13] = [
        "INCR", "INCRBY", "DECR", "DECRBY", "HSET", "HMSET", "HINCRBY", "HDEL", "LPUSH", "RPUSH",
        "SADD", "SREM", "XADD",
    ];
    // A reply that is inspected is held whole, so commands that answer with values are left out.
    (spec.effect == Effect::Sets && spec.name != "GETSET") || UPDATES.contains(&spec.name)
}

fn is_certain_write(command: &Command, reply: &Reply) -> bool {
    let mut has_changed = false;
    command.for_each_change(Some(reply), |_, change| has_changed |= change != Change::Unclear);
    // A SET whose expiry has passed writes nothing where there is no key.
    has_changed && may_be_certain_write(command.spec) && !matches!(command.expiry(), Expiry::At(_))
}
