//! Refusals travel in band: a command that no server knows goes in the refused one's place, and
//! its error is swapped for ours. Redis then keeps the order, aborts an open transaction and
//! honours CLIENT REPLY.

use std::collections::VecDeque;

use bytes::BytesMut;
use memchr::memmem;

use super::{Context, Session};
use crate::{
    command::{Command, Role},
    guard::Replies,
    resp::{encode_error, encode_request},
};

#[derive(Debug, Default)]
pub struct Refusals {
    /// The texts of the markers sent, the last of which has the number `sent`.
    texts: VecDeque<String>,
    sent: u64,
}

impl Refusals {
    /// `text` is `None` where no reply will come.
    pub fn send(&mut self, text: Option<String>, marker: &str, upstream: &mut BytesMut) {
        self.sent += u64::from(text.is_some());
        self.texts.extend(text);
        encode_request(upstream, [format!("{marker}{}", self.sent).as_bytes()]);
    }

    /// Our error, if `error` is about a marker. Others, such as NOAUTH, pass.
    pub fn swap(&mut self, error: &[u8], marker: &str) -> Option<BytesMut> {
        let after = &error[memmem::find(error, marker.as_bytes())? + marker.len()..];
        let digits = after.split(|byte| !byte.is_ascii_digit()).next()?;
        let later = self.sent.checked_sub(str::from_utf8(digits).ok()?.parse().ok()?)?;
        let due = self.texts.len().checked_sub(usize::try_from(later).ok()?)?;
        let text = self.texts.drain(..due).next_back()?;
        let mut swapped = BytesMut::new();
        encode_error(&mut swapped, text.as_bytes());
        Some(swapped)
    }

    /// Its marker was answered with another error.
    pub fn forget_oldest(&mut self) {
        self.texts.pop_front();
    }

    pub fn bytes(&self) -> usize {
        self.texts.len() * 256
    }

    pub fn trim(&mut self) {
        self.texts.shrink_to_fit();
    }
}

impl Session {
    /// The refusals that no rule and no exception has a say in.
    pub(super) fn own_refusal(&self, command: &Command, cx: &Context) -> Option<String> {
        let text = match command.spec.role {
            _ if command.hides_its_name() => "ERR unknown command, with a NUL byte in its name",
            Role::Quit => return None,
            _ if cx.audit_failed => {
                "ERR respguard[audit]: the audit log is required and cannot be written"
            }
            Role::Wait if self.sharing.may_have_shared_writes(cx.policy) => {
                "NOPERM respguard[share]: with share = \"all\" writes travel on shared connections, so the \
                 answer would overstate what is durable. Set share = \"reads\"."
            }
            Role::Topology if self.client.replies == Replies::Uncounted => {
                "ERR respguard[cluster]: addresses cannot be rewritten on a connection whose replies are uncounted"
            }
            _ => return None,
        };
        Some(text.into())
    }
}
