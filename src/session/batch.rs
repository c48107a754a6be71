//! The commands that are ready to be sent, and which connections may carry them.

use bytes::BytesMut;

use super::{Context, Session, buffer};
use crate::{
    command::{Access, Keys, Role, ScriptRole, Spec},
    guard::{Script, Share},
    resp::RequestReader,
};

#[derive(Debug, Default)]
pub struct Batch {
    pub bytes: BytesMut,
    /// How many replies it asks for. Exact unless the batch is exclusive.
    pub replies: usize,
    has_reads: bool,
    pub has_writes: bool,
    /// Some reply has no known bound.
    is_unbounded: bool,
    /// It needs a connection that no other client uses.
    pub is_exclusive: bool,
    /// It is a login, which some servers leave unanswered if it fails behind another command.
    pub is_login: bool,
    pub(super) has_wait: bool,
    /// It asks how durable the client's writes on a lane are, and must take that lane.
    pub needs_write_lane: bool,
    transactions: Transactions,
}

/// What a batch holds of MULTI and EXEC.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Transactions {
    #[default]
    None,
    /// The last MULTI has no EXEC behind it.
    Open,
    Whole,
}

impl Batch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether large replies could hold up others on a lane. Reads count only beside writes, since
    /// the other batches on a lane for writes cannot be sent again.
    #[inline]
    pub fn must_prove_small(&self) -> bool {
        self.is_unbounded || (self.has_reads && self.has_writes)
    }

    #[inline]
    pub fn has_transaction(&self) -> bool {
        self.transactions != Transactions::None
    }

    /// A whole transaction that writes may take the lane for writes. One that only reads takes no
    /// lane: half of it could not be sent again like other reads, and it must not wait behind writes.
    #[inline]
    fn needs_own_connection(&self, has_run_exec: bool) -> bool {
        match self.transactions {
            Transactions::None => self.is_exclusive,
            Transactions::Open => true,
            Transactions::Whole => self.is_exclusive || !(self.has_writes && has_run_exec),
        }
    }

    /// Counts a command whose bytes are added apart.
    #[inline]
    pub(super) fn count(&mut self, spec: &Spec, script: Option<&Script>) {
        self.replies += 1;
        self.has_reads |= spec.access == Access::Read;
        self.has_writes |= spec.access == Access::Write;
        match spec.role {
            Role::Short => {}
            // A module's command may keep state on its connection.
            Role::Plain
                if !matches!(spec.keys, Keys::None | Keys::Pattern) && !spec.is_outside_table() =>
            {
                self.is_unbounded = true;
                self.is_exclusive |= spec.keys == Keys::Migrate;
            }
            // An error of the script's own could reach other clients as their replies.
            // A function's name does not fix its code, so any function may raise one.
            Role::Script(ScriptRole::Eval | ScriptRole::EvalSha)
                if script.is_some_and(|script| !script.may_raise) =>
            {
                self.is_unbounded = true
            }
            Role::Multi => self.transactions = Transactions::Open,
            Role::Exec if self.transactions == Transactions::Open => {
                (self.transactions, self.is_unbounded) = (Transactions::Whole, true)
            }
            role => (self.is_exclusive, self.has_wait) = (true, role == Role::Wait),
        }
    }
}

impl Session {
    #[inline]
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Whether the policy and the session's state let a lane carry the batch.
    #[inline]
    pub fn may_share(&self, cx: &Context) -> bool {
        let batch = &self.batch;
        let is_allowed = match batch.has_writes {
            true => cx.policy.share == Share::All && !self.has_waited(),
            false => cx.policy.share >= Share::Reads,
        };
        is_allowed
            && self.is_batch_independent()
            && self.output().is_empty()
            && self.is_enforced(cx)
    }

    /// Whether the batch needs nothing of a connection but the profile, and overtakes no command.
    #[inline]
    pub fn is_batch_independent(&self) -> bool {
        let is_alone = self.in_flight.len() == self.batch.replies && !self.frame.has_begun();
        // A lane stays authenticated when the server gains a password, so the server must have
        // accepted this client itself.
        is_alone
            && self.state.is_logged_in
            && !self.batch.needs_own_connection(self.state.has_run_exec)
            && self.is_replayable()
    }

    #[inline]
    pub fn take_batch(&mut self) -> Batch {
        self.durability.is_answered = self.batch.has_wait;
        std::mem::take(&mut self.batch)
    }

    /// Takes back reads that a lane will not answer. The first `answered` of them it did.
    pub fn send_again(&mut self, mut requests: BytesMut, answered: usize) {
        let mut reader = RequestReader::default();
        for _ in 0..answered {
            let length = reader.reread(&requests).map_or(0, |request| request.bytes().len());
            buffer::consume(&mut requests, length);
        }
        requests.extend_from_slice(&self.batch.bytes);
        (self.batch.bytes, self.batch.is_exclusive) = (requests, true);
    }
}
