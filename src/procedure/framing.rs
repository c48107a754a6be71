//! Checks that there is still one reply for each command.
//!
//! Servers send the text of some errors as it is, such as one that a script raises, so a line break in
//! it makes more than one reply. The check is a command whose reply must hold a random word.

use memchr::memmem;

use super::{Ask, Context, Input, Procedure, Route, Step};
use crate::guard::Client;

/// Whether each frame from the server is known to answer the command that it is taken for.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Sound,
    InDoubt,
    /// Still in doubt, since the server answers nothing before a login.
    AwaitsLogin,
    Broken,
}

pub struct FramingCheck {
    word: String,
    /// A command that no server knows needs no right, and is named in its error even while the server
    /// is busy. It counts as an error in the server's statistics, so ECHO is tried first.
    is_echo: bool,
    pub framing: Framing,
    /// The server has run ECHO, which shows that it lets the client in.
    pub was_echoed: bool,
}

impl FramingCheck {
    pub fn new(client: &Client, cx: &mut Context) -> Self {
        let word = format!("respguard-check-{:016x}", cx.worker.rng.u64(..));
        let is_echo = !cx.was_denied("ECHO", client);
        Self { word, is_echo, framing: Framing::InDoubt, was_echoed: false }
    }
}

impl Procedure for FramingCheck {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        if let Input::Answers(answers) = input {
            let holds_word = |bytes| memmem::find(bytes, self.word.as_bytes()).is_some();
            self.framing = match answers.first() {
                Some(reply) if holds_word(reply.bytes()) => {
                    self.was_echoed = !reply.is_error();
                    Framing::Sound
                }
                Some(reply) if reply.error_code() == Some(b"NOAUTH") => Framing::AwaitsLogin,
                Some(reply) if reply.is_error() && self.is_echo => Framing::InDoubt,
                _ => Framing::Broken,
            };
            if self.framing != Framing::InDoubt {
                return Step::Done;
            }
            // The error may have been a stray frame, and the reply to ECHO must not pass for the next.
            (self.word, self.is_echo) =
                (format!("respguard-{:016x}", cx.worker.rng.u64(..)), false);
        }
        let words = [b"ECHO", self.word.as_bytes()];
        Step::Ask(Ask::new(&words[usize::from(!self.is_echo)..]).by(Route::Own))
    }
}
