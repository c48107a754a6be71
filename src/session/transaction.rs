//! Transactions. EXEC's array is read as a header and then one frame for each queued command, so
//! that each gets the treatment that it would get outside.

use foldhash::HashSet;

use super::{
    Context, Session,
    in_flight::{InFlight, Pending},
};
use crate::{
    command::{Effect, Role},
    resp::{Reply, RequestReader, parse_integer},
};

/// As the server's replies have confirmed it.
#[derive(Default)]
pub enum Transaction {
    #[default]
    None,
    Open(Box<Open>),
    /// The elements of EXEC's reply are arriving, one for each of these commands.
    Executing(Box<InFlight>),
}

#[derive(Default)]
pub struct Open {
    queued: InFlight,
    /// A command was refused, so EXEC will abort.
    has_failed: bool,
}

impl Transaction {
    pub fn begin() -> Self {
        Self::Open(Box::default())
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open(_))
    }

    #[inline]
    pub fn is_executing(&self) -> bool {
        matches!(self, Self::Executing(_))
    }

    /// Ends the transaction, and returns its commands.
    pub fn take_queue(&mut self) -> InFlight {
        match std::mem::take(self) {
            Self::None => InFlight::default(),
            Self::Open(open) => open.queued,
            Self::Executing(queued) => *queued,
        }
    }

    /// The queued requests, if discarding the transaction and queuing them again changes nothing.
    pub fn requeueable(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let Self::Open(open) = self else { return None };
        let is_exact = !open.has_failed && open.queued.iter().all(|queued| queued.is_verbatim());
        is_exact.then(|| open.queued.commands().map(|(_, request)| request))
    }

    /// The keys to which a queued RENAME or MOVE takes a value.
    pub fn destinations(&self) -> HashSet<Vec<u8>> {
        let Self::Open(open) = self else { return HashSet::default() };
        let destination = |(queued, request): (&Pending, &[u8])| {
            let position = match queued.spec.effect {
                Effect::Renames => 2,
                Effect::Moves => 1,
                _ => return None,
            };
            Some(RequestReader::default().reread(request)?.arg(position)?.to_vec())
        };
        open.queued.commands().filter_map(destination).collect()
    }

    /// The database that the last queued SELECT names.
    pub fn selected_db(&self) -> Option<u32> {
        let Self::Open(open) = self else { return None };
        let commands = open.queued.commands();
        let (_, select) = commands.filter(|(queued, _)| queued.spec.role == Role::Select).last()?;
        parse_integer(RequestReader::default().reread(select)?.arg(1)?)?.try_into().ok()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Open(open) => open.queued.bytes(),
            Self::Executing(queued) => queued.bytes(),
        }
    }
}

impl Session {
    /// Whether the server has answered a MULTI and not yet its EXEC.
    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        !matches!(self.transaction, Transaction::None)
    }

    pub(super) fn awaits_exec(&self) -> bool {
        let is_exec = self.in_flight.front().is_some_and(|head| head.spec.role == Role::Exec);
        is_exec && self.transaction.is_open()
    }

    /// Follows a reply that comes while a transaction is open, and says whether it is done with.
    pub(super) fn handle_in_transaction(
        &mut self,
        role: Role,
        reply: &Reply,
        cx: &mut Context,
    ) -> bool {
        let Transaction::Open(open) = &mut self.transaction else { return false };
        if reply.is_queued() {
            self.output.extend_from_slice(reply.bytes());
            self.in_flight.move_front_to(&mut open.queued);
            if role == Role::Select {
                self.state.client.db = None;
            } else if role.changes_conversation() || role == Role::ReplyMode {
                self.stop_counting(cx);
            }
        } else if role == Role::Exec && !reply.is_unknown_command() {
            self.state.has_run_exec |= !reply.is_error();
            self.handle_exec(reply, cx);
        } else {
            open.has_failed |= reply.is_error();
            if matches!(role, Role::Discard | Role::Reset) && !reply.is_error() {
                self.abort_transaction(Some(b"-DISCARDED\r\n"), cx);
            }
            return false;
        }
        true
    }

    /// A refused EXEC ends the transaction, and any other refusal makes EXEC abort.
    pub(super) fn handle_refused_in_transaction(&mut self, role: Role, cx: &mut Context) {
        match &mut self.transaction {
            _ if role == Role::Exec => self.abort_transaction(Some(b"-EXECABORT\r\n"), cx),
            Transaction::Open(open) => open.has_failed = true,
            _ => {}
        }
    }

    /// The server drops the open transaction of a connection that closes.
    pub(super) fn discard_if_never_executed(&mut self, cx: &mut Context) {
        let may_run = self.in_flight.iter().any(|pending| pending.spec.role == Role::Exec);
        if self.transaction.is_open() && !may_run {
            self.abort_transaction(None, cx);
        }
    }

    #[inline]
    pub(super) fn finish_exec_if_complete(&mut self, cx: &mut Context) {
        if matches!(&self.transaction, Transaction::Executing(queued) if queued.is_empty()) {
            self.transaction = Transaction::None;
            self.conclude_head(&Reply::new(b"*0\r\n"), cx);
        }
    }

    fn handle_exec(&mut self, reply: &Reply, cx: &mut Context) {
        let Some(length) = reply.array_length() else {
            self.abort_transaction(Some(b"-EXECABORT\r\n"), cx);
            return self.answer(reply, cx);
        };
        self.output.extend_from_slice(reply.bytes());
        let mut queued = self.leave_transaction();
        let is_countable = length == queued.len();
        queued.restart_clocks(self.in_flight.front().map_or(cx.now, |exec| exec.sent_at));
        self.transaction = Transaction::Executing(Box::new(queued));
        if is_countable { self.finish_exec_if_complete(cx) } else { self.stop_counting(cx) }
    }

    /// Ends a transaction whose commands will not run, and reports them with this error, if any.
    fn abort_transaction(&mut self, error: Option<&[u8]>, cx: &mut Context) {
        let mut queued = self.leave_transaction();
        while let Some((pending, request)) = queued.pop() {
            pending.give_back_ttl_claim(cx);
            self.report(&pending, &request, error.map(Reply::new).as_ref(), cx);
        }
    }

    fn leave_transaction(&mut self) -> InFlight {
        self.state.is_watching = false;
        self.state.set_db(self.state.db);
        self.transaction.take_queue()
    }
}
