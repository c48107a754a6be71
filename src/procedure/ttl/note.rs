//! What is kept with a command that concerns a TTL, until it is answered.

use std::time::Instant;

use bytes::BytesMut;

use super::memory::{Deadline, Owner, TtlMemory};
use crate::{
    command::{Command, ExpireCondition},
    resp::encode_request,
};

/// What the reply to a tracked command is read with.
#[derive(Debug)]
pub struct TtlNote {
    /// Keys that it writes are to get their policy's TTL.
    pub attaches: bool,
    /// It was sent with this TTL of the policy's appended.
    pub appended: Option<u64>,
    /// They get it only after a grace period, whatever their policy says.
    pub needs_grace: bool,
    pub is_quiet: bool,
    pub follows_asking: bool,
    /// Its key has the policy's TTL, and it is to act as on a key with none.
    pub claim: Option<Claim>,
    /// It is a script that may rename or copy a key.
    pub may_rename: bool,
    /// For such a script: the expiries of its keys that may be a policy's.
    pub carried: Vec<Deadline>,
}

#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub id: u64,
    pub deadline: Deadline,
    /// `None` for PERSIST.
    pub condition: Option<ExpireCondition>,
}

impl TtlNote {
    /// Whether the command is to act as if its key did not have the policy's TTL.
    #[inline]
    pub fn has_claim(&self) -> bool {
        self.claim.is_some()
    }

    /// Whether the command is sent in another form for that.
    #[inline]
    pub fn overrides(&self) -> bool {
        self.claim.is_some_and(|claim| claim.condition.is_some())
    }

    pub fn encode_override(&self, command: &Command, out: &mut BytesMut) {
        let args = command.args().enumerate();
        match self.claim.and_then(|claim| claim.condition) {
            None => {}
            Some(ExpireCondition::AppliesToPermanentKey) => {
                let is_condition = |at| at > 1 && command.is_any_option(at, &["NX", "LT", "ENX"]);
                encode_request(out, args.filter(|&(at, _)| !is_condition(at)).map(|(_, arg)| arg))
            }
            // No key's expiry is earlier than this, so it changes nothing and answers 0.
            Some(ExpireCondition::SkipsPermanentKey) => {
                encode_request(out, args.take(2).map(|(_, arg)| arg).chain([&b"0"[..], b"GT"]))
            }
        }
    }

    /// The command did not run, so the TTL that it was to replace is still the policy's.
    pub fn give_back(&self, memory: &TtlMemory, now: Instant) {
        if let Some(Claim { id, deadline, .. }) = self.claim {
            memory.update(id, now, |known| {
                known.expiry.get_or_insert((Owner::Policy, deadline));
            });
        }
    }
}
