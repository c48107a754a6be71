//! Which commands may go on a connection that several clients share.

use super::{Command, Effect};

/// The allow-list. It goes by what a command is, never by how its replies have been.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Never,
    /// A read that a pause of writes does not hold. It can be sent again, whatever its reply.
    Read,
    /// A write whose reply is a status, a number, a nil or an error.
    Write,
    /// A read with such a reply, which may therefore go with either.
    Either,
}

impl Sharing {
    /// What two commands allow together.
    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Either, only) | (only, Self::Either) => only,
            _ if self == other => self,
            _ => Self::Never,
        }
    }
}

impl Command<'_> {
    /// Its row's, unless an option makes it answer with a value.
    #[inline(always)]
    pub fn sharing(&self) -> Sharing {
        let may_return_value = self.spec.effect == Effect::Sets
            && self.arg_count() > 3
            && (3..self.arg_count()).any(|at| self.is_option(at, "GET"));
        if may_return_value { Sharing::Never } else { self.spec.sharing }
    }
}
