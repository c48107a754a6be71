//! The commands that are ready to be sent, and which connections may carry them.

use bytes::BytesMut;

use super::buffer;
use crate::command::{Access, Role, Sharing, Spec};

/// Commands that have been judged, or that a procedure has made. Only a session can make one, and a
/// connection sends no other.
#[derive(Debug)]
pub struct Request {
    bytes: BytesMut,
    replies: usize,
}

/// What a request needs of the connection that carries it.
#[derive(Debug, Default, Clone, Copy)]
pub struct Needs {
    pub placement: Placement,
    pub has_writes: bool,
    /// It holds more than look-ups of single values, and so may keep the server busy.
    pub may_be_slow: bool,
    /// It may change the user, and some servers leave a failed login unanswered behind another command.
    pub is_login: bool,
    /// It may keep its connection from others for any length of time.
    pub holds_connection: bool,
    /// Its reply shows the client the connection's id.
    pub reveals_id: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// The client's own connection, and no other.
    #[default]
    Own,
    /// Any connection with the same profile that carries no writes. It may be sent again.
    SharedRead,
    /// Any connection with the same profile. Its replies are small, and it is never sent again.
    SharedWrite,
    /// The connection that carried the client's earlier writes.
    EarlierWrites,
}

#[derive(Debug)]
pub struct Batch {
    pub(super) bytes: BytesMut,
    /// How many commands in flight are in it.
    pub(super) replies: usize,
    /// What all of its commands allow.
    pub(super) sharing: Sharing,
    pub(super) needs: Needs,
    /// It relies on a flag that an earlier command set on the connection.
    pub(super) follows_flag: bool,
}

impl Request {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Exact unless its placement is the client's own connection.
    pub fn replies(&self) -> usize {
        self.replies
    }

    pub fn into_bytes(self) -> BytesMut {
        self.bytes
    }
}

impl Batch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Counts a command whose bytes are added apart.
    #[inline(always)]
    pub fn count(&mut self, spec: &Spec, sharing: Sharing) {
        self.replies += 1;
        self.sharing = self.sharing.and(sharing);
        self.needs.has_writes |= spec.access == Access::Write;
        self.needs.may_be_slow |= spec.role != Role::Short;
    }

    #[inline]
    pub fn append(&mut self, requests: &[u8]) {
        buffer::append(&mut self.bytes, requests);
    }

    #[inline]
    pub fn take(&mut self) -> Request {
        let Self { bytes, replies, .. } = std::mem::take(self);
        Request { bytes, replies }
    }
}

impl Default for Batch {
    #[inline]
    fn default() -> Self {
        let (bytes, needs) = Default::default();
        Self { bytes, replies: 0, sharing: Sharing::Either, needs, follows_flag: false }
    }
}
