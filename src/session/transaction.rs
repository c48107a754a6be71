//! Transactions. EXEC's array is read as a header and then one frame for each queued command, so
//! that each gets the treatment that it would get outside.

use foldhash::HashSet;

use super::in_flight::{InFlight, Pending};
use crate::{
    command::{Effect, Role},
    procedure::Ask,
    resp::{RequestReader, parse_integer},
};

/// As the server's replies have confirmed it.
#[derive(Default)]
pub enum Transaction {
    #[default]
    None,
    Open(Box<Open>),
    /// The elements of EXEC's reply are arriving, one for each of these commands. It has this many.
    Executing(Box<InFlight>, u32),
}

#[derive(Default)]
pub struct Open {
    pub queued: InFlight,
    /// The server has refused a command, so EXEC may abort.
    pub has_failed: bool,
    /// The proxy has refused one, so EXEC must.
    pub has_refusal: bool,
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
    pub fn has_refusal(&self) -> bool {
        matches!(self, Self::Open(open) if open.has_refusal)
    }

    #[inline(always)]
    pub fn executing(&self) -> Option<&InFlight> {
        if let Self::Executing(queued, _) = self { Some(queued) } else { None }
    }

    #[inline(always)]
    pub fn executing_mut(&mut self) -> Option<&mut InFlight> {
        if let Self::Executing(queued, _) = self { Some(queued) } else { None }
    }

    /// Ends the transaction, and returns its commands.
    pub fn take_queue(&mut self) -> InFlight {
        match std::mem::take(self) {
            Self::None => InFlight::default(),
            Self::Open(open) => open.queued,
            Self::Executing(queued, _) => *queued,
        }
    }

    /// The queued requests, if discarding the transaction and queuing them again changes nothing.
    pub fn requeueable(&self) -> Option<Ask> {
        let Self::Open(open) = self else { return None };
        let is_exact =
            !(open.has_failed || open.has_refusal) && open.queued.iter().all(Pending::is_verbatim);
        let add = |ask: Ask, (queued, request): (&Pending, _)| ask.and_again(queued.spec, request);
        is_exact.then(|| open.queued.commands().fold(Ask::default(), add))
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

    pub fn flushes_scripts(&self) -> bool {
        let is_flush = |queued: &Pending| queued.spec.name == "SCRIPT FLUSH";
        matches!(self, Self::Open(open) if open.queued.iter().any(is_flush))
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
            Self::Executing(queued, _) => queued.bytes(),
        }
    }
}
