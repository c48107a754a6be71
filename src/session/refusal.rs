//! Refusals travel in band: a command that no server knows goes in the refused one's place, and
//! its error is swapped for ours. Redis then keeps the order, aborts an open transaction and
//! honours CLIENT REPLY.

use std::collections::VecDeque;

use bytes::BytesMut;
use memchr::memmem;

use super::{Context, Session, in_flight::Handling};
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
    fn send(&mut self, text: Option<String>, marker: &str, upstream: &mut BytesMut) {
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
        self.texts.shrink_to(self.texts.len() * 4);
        let mut swapped = BytesMut::new();
        encode_error(&mut swapped, text.as_bytes());
        Some(swapped)
    }

    /// Its marker was answered with another error.
    pub fn forget_oldest(&mut self) {
        self.texts.pop_front();
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.texts.len() * 256
    }
}

impl Session {
    /// The refusals that no rule and no exception has a say in.
    #[inline]
    pub(super) fn own_refusal(&self, command: &Command, cx: &Context) -> Option<String> {
        let text = match command.spec.role {
            // These only give state up, which a client must always be able to do.
            Role::Quit | Role::Discard | Role::Reset => return None,
            _ if cx.audit_failed => {
                "ERR respguard[audit]: the audit log is required and cannot be written"
            }
            Role::Topology if self.client().replies == Replies::Uncounted => {
                "ERR respguard[cluster]: addresses cannot be rewritten on a connection whose replies are uncounted"
            }
            _ => return fixed_refusal(command),
        };
        Some(text.into())
    }

    pub(super) fn send_refusal(
        &mut self,
        command: &Command,
        text: String,
        cx: &Context,
    ) -> Handling {
        let replies = self.client().replies;
        self.batch.is_exclusive = true;
        // An EXEC that fails ends the transaction, as the client expects of any answer to EXEC.
        if command.spec.role == Role::Exec {
            self.state.forecast(command);
            match replies {
                Replies::Counted => self.send_ignored(&FAILING_EXEC, cx),
                _ => encode_request(&mut self.batch.bytes, FAILING_EXEC),
            }
        }
        if command.spec.role != Role::Exec || replies == Replies::Counted {
            let text = (replies != Replies::Off).then_some(text);
            self.refusals.send(text, &cx.shared.marker, &mut self.batch.bytes);
        }
        self.state.use_up_skip();
        Handling::Refused
    }
}

/// Ends a transaction without running it, whatever the user's rights.
pub(super) const FAILING_EXEC: [&[u8]; 2] = [b"EXEC", b"respguard"];

/// The error for a command that is refused under every policy and in every state.
#[inline]
pub fn fixed_refusal(command: &Command) -> Option<String> {
    if command.hides_its_name() {
        Some("ERR unknown command, with a NUL byte in its name".into())
    } else if command.spec.role == Role::Relocates {
        // Clients take this for a server without the feature, and so are never sent elsewhere.
        let subcommand = command.arg(1)?.escape_ascii();
        Some(format!("ERR unknown subcommand '{subcommand}'. Try CLIENT HELP."))
    } else {
        None
    }
}
