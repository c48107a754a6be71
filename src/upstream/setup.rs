//! The commands that belong to a connection and to no session, and what their replies show.
//!
//! Nothing is emulated. A login is replayed with the client's own password, which the server checks.

use std::collections::VecDeque;

use bytes::BytesMut;

use crate::{
    guard::fingerprint_of,
    resp::{Garbled, Reply, ReplyScanner, encoded},
};

/// The reply to a step is a few kilobytes at most, but a push may come in between.
const LONGEST_FRAME: usize = 16 << 20;

/// The fields of CLIENT INFO in which a new connection and one that has been reset must agree.
const STATE_FIELDS: [&str; 12] = [
    "laddr", "user", "name", "flags", "db", "sub", "psub", "multi", "redir", "resp", "lib-name",
    "lib-ver",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// CLIENT INFO on a new connection.
    Baseline,
    Reset,
    /// CLIENT INFO after RESET, which must show the baseline.
    Verify,
    /// AUTH or HELLO with a password. It goes first in its write, since some servers do not answer a
    /// failed one otherwise.
    LogIn,
    /// Any other part of a profile.
    Replay,
    /// A command that the server must answer without asking for a login.
    RequireOpen,
    /// One that it must refuse without a login.
    RequirePassword,
    /// HELLO, and then CLIENT INFO.
    Role,
    Address,
    /// Any reply shows that the connection is still open.
    Confirm,
    Ignore,
}

/// What a connection was when it was new.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Baseline {
    #[default]
    NotAsked,
    Unknown,
    NeedsLogin,
    /// With a fingerprint of its state. It may be logged in by a certificate.
    Open(u64),
}

/// Which server a connection reaches, and as which user. Behind a load balancer, two may differ.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    #[default]
    NotAsked,
    Unknown,
    /// With a fingerprint of the role alone.
    Partial(u64),
    Known(u64),
}

/// The steps that have not been answered yet.
#[derive(Default)]
pub struct Steps {
    unsent: VecDeque<(Step, BytesMut)>,
    awaited: VecDeque<Step>,
    scanner: ReplyScanner,
    partial: Vec<u8>,
}

impl Step {
    /// Whether a session's commands must wait for the reply, since they could run as another user.
    fn must_precede_requests(self) -> bool {
        !matches!(self, Self::Baseline | Self::Role | Self::Address | Self::Ignore)
    }
}

impl Baseline {
    pub fn of(info: &Reply) -> Self {
        match client_field(info, "user") {
            _ if info.error_code() == Some(b"NOAUTH") => Self::NeedsLogin,
            Some(_) => {
                Self::Open(fingerprint_of(STATE_FIELDS.map(|name| client_field(info, name))))
            }
            None => Self::Unknown,
        }
    }
}

impl Identity {
    pub fn of_role(hello: &Reply) -> Self {
        let role = hello.field("role").and_then(|role| role.bulk());
        role.map_or(Self::Unknown, |role| Self::Partial(fingerprint_of(role)))
    }

    pub fn with_address(self, info: &Reply) -> Self {
        match (self, client_field(info, "laddr"), client_field(info, "user")) {
            (Self::Partial(role), Some(address), Some(user)) => {
                Self::Known(fingerprint_of((role, address, user)))
            }
            _ => Self::Unknown,
        }
    }
}

impl Steps {
    pub fn push(&mut self, step: Step, words: &[&[u8]]) {
        self.unsent.push_back((step, encoded(words)));
    }

    /// Moves the steps that may be sent now to `output`.
    pub fn send(&mut self, output: &mut BytesMut) {
        while let Some((step, request)) =
            self.unsent.pop_front_if(|(step, _)| *step != Step::LogIn || self.awaited.is_empty())
        {
            output.extend_from_slice(&request);
            self.awaited.push_back(step);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.awaited.is_empty()
    }

    pub fn allows_requests(&self) -> bool {
        self.unsent.is_empty() && !self.awaited.iter().any(|step| step.must_precede_requests())
    }

    /// Moves the next frame from `bytes` once all of it has come.
    pub fn take_frame(&mut self, bytes: &mut &[u8]) -> Result<Option<Vec<u8>>, Garbled> {
        let end = self.scanner.scan(bytes)?;
        let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
        self.partial.extend_from_slice(piece);
        *bytes = rest;
        if self.partial.len() > LONGEST_FRAME {
            return Err(Garbled);
        }
        Ok(end.map(|_| std::mem::take(&mut self.partial)))
    }

    /// Removes the step that this frame answers. A push answers none.
    pub fn answered_by(&mut self, frame: &[u8]) -> Option<Step> {
        self.awaited.pop_front_if(|_| !frame.starts_with(b">"))
    }
}

fn client_field<'a>(info: &Reply<'a>, name: &str) -> Option<&'a [u8]> {
    let mut fields = info.bulk()?.split(u8::is_ascii_whitespace);
    fields.find_map(|field| field.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}
