//! What is to become of a command that has been judged.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::{buffer, state::ReplyMode};
use crate::{
    command::Command,
    guard::{Plan, Rewrite, Script},
    procedure::ttl::TtlNote,
    resp::encode_request,
};

/// A command's plan, and all that was found out for it. For most commands it stays empty.
#[derive(Default)]
pub struct Decision {
    pub plan: Plan,
    pub script: Option<Arc<Script>>,
    pub ttl: Option<TtlNote>,
    /// The most that the numbers in the reply to WAIT or WAITAOF may be.
    pub durable: Option<Box<[i64]>>,
    /// The proxy's own reply, with the number of its elements. Nothing is then sent.
    pub answer: Option<(Bytes, u64)>,
}

impl Decision {
    /// Whether the server is sent the command as the client sent it.
    #[inline]
    pub fn keeps_request(&self) -> bool {
        self.plan.keeps_request() && !self.ttl.as_ref().is_some_and(TtlNote::overrides)
    }

    /// Whether a rule acted on the command, or would have without an exception.
    #[inline]
    pub fn has_verdict(&self) -> bool {
        self.plan.verdict.is_some() || self.plan.exception.is_some()
    }

    /// What is kept with the command until it is answered.
    #[inline]
    pub fn unless_empty(self: Box<Self>) -> Option<Box<Self>> {
        let is_empty = matches!(
            &*self,
            Self { plan, script: None, ttl: None, durable: None, answer: None } if plan.is_empty()
        );
        (!is_empty).then_some(self)
    }

    /// Appends what the server is to be sent for the command. With `counts_replies`, the server is
    /// never told to stop answering: CLIENT REPLY only asks whether the client may, and
    /// [`Output`](super::output::Output) drops the replies.
    pub fn encode(&self, command: &Command, counts_replies: bool, out: &mut BytesMut) {
        let mut digits = itoa::Buffer::new();
        match (&self.plan.rewrite, &self.ttl) {
            _ if let Some(request) = &self.plan.replacement => buffer::append(out, request),
            (&Some(Rewrite::AppendExpiry(millis)), _) => {
                buffer::reserve(out, command.bytes().len() + 64);
                command.encode_extended(&[b"PX", digits.format(millis).as_bytes()], out);
            }
            (Some(Rewrite::Rename(name)), _) => encode_with(command, 0, name.as_bytes(), out),
            (&Some(Rewrite::SetNumber { at, number }), _) => {
                encode_with(command, at, digits.format(number).as_bytes(), out)
            }
            (_, Some(note)) if note.overrides() => note.encode_override(command, out),
            _ if counts_replies && ReplyMode::asked_by(command).is_some() => {
                encode_with(command, 2, b"ON", out)
            }
            _ => buffer::append(out, command.bytes()),
        }
    }
}

/// Appends the command with one argument replaced.
pub fn encode_with(command: &Command, at: usize, new: &[u8], out: &mut BytesMut) {
    let args = command.args().enumerate();
    encode_request(out, args.map(|(index, old)| if index == at { new } else { old }));
}
