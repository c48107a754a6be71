//! Refusals travel in band: a command that no server knows goes in the refused one's place, and
//! its error is swapped for ours. Redis then keeps the order, and asks for a login first if it would.

use bytes::BytesMut;
use memchr::memmem;

use super::Context;
use crate::{
    command::{Command, Role},
    guard::{Client, Replies},
    resp::{encode_request, parse_integer},
};

const MARKER: &str = "respguard-refused";

/// What Redis answers to an EXEC after a command was refused.
pub const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";

/// Past this many different errors, a client whose replies are uncounted gets the server's.
const MAX_NUMBERED: usize = 256;

/// The errors of a client whose replies are uncounted. A marker's reply cannot be known by its place
/// there, so its name carries the error's number, which the server quotes.
#[derive(Default)]
pub struct NumberedErrors(Vec<String>);

impl NumberedErrors {
    /// `error` is given where the marker needs a number.
    pub fn encode_marker(&mut self, error: Option<&String>, out: &mut BytesMut) {
        let Some(error) = error else { return encode_request(out, [MARKER]) };
        let number = self.0.iter().position(|known| known == error).unwrap_or(self.0.len());
        if number == self.0.len() && number < MAX_NUMBERED {
            self.0.push(error.clone());
        }
        encode_request(out, [format!("{MARKER}-{number}")]);
    }

    /// Our error, if the server's is about a marker.
    pub fn find(&self, error: &[u8]) -> Option<&String> {
        let after = error.get(memmem::find(error, MARKER.as_bytes())? + MARKER.len() + 1..)?;
        let digits = after.split(|byte| !byte.is_ascii_digit()).next()?;
        self.0.get(usize::try_from(parse_integer(digits)?).ok()?)
    }
}

/// The refusals that no rule and no exception has a say in.
#[inline]
pub fn own_refusal(command: &Command, client: &Client, cx: &Context) -> Option<String> {
    let text = match command.spec.role {
        // These only give state up, which a client must always be able to do.
        Role::Quit | Role::Discard | Role::Reset => return None,
        _ if cx.audit_failed => {
            "ERR respguard[audit]: the audit log is required and cannot be written"
        }
        Role::Topology if client.replies == Replies::Uncounted => {
            "ERR respguard[cluster]: addresses cannot be rewritten on a connection whose replies are uncounted"
        }
        _ => return fixed_refusal(command),
    };
    Some(text.into())
}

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
