//! The commands that a request runs: itself, and those that its script calls.

use std::fmt;

use crate::{
    command::{Command, Keys, Role, Spec, UNKNOWN},
    guard::{RuleInput, Script, scripts::word_text},
    lua::{self, Word},
};

/// One command that a request runs.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    /// [`UNKNOWN`] also where only running the script would tell.
    pub spec: &'static Spec,
    request: Command<'a>,
    /// `None` for the request itself.
    site: Option<(&'a Script, &'a lua::Call)>,
}

/// A key that a request may touch.
#[derive(Debug, Clone, Copy)]
pub enum Reach<'a> {
    Key(&'a [u8]),
    /// An argument that may be a key, and may as well be a value that must not be shown.
    Argument(&'a [u8]),
    /// Any key that starts with this.
    Prefix(&'a [u8]),
}

impl<'a> RuleInput<'a> {
    /// The request itself, followed by the calls in the script that it runs or loads.
    pub fn calls(&self) -> impl Iterator<Item = Call<'a>> + use<'a> {
        let request = self.command;
        std::iter::once(Call { spec: request.spec, request, site: None }).chain(self.script_calls())
    }

    pub fn script_calls(&self) -> impl Iterator<Item = Call<'a>> + use<'a> {
        let request = self.command;
        self.script.into_iter().flat_map(move |script| {
            script.calls(request).zip(&script.analysis.calls).map(move |((_, spec), site)| Call {
                spec: spec.unwrap_or(UNKNOWN),
                request,
                site: Some((script, site)),
            })
        })
    }

    /// Whether `test` holds for any key that the request may touch.
    pub fn reaches(&self, mut test: impl FnMut(Reach<'a>) -> bool) -> bool {
        let command = self.command;
        if command.spec.role == Role::Unknown {
            return command.args().skip(1).map(Reach::Argument).any(test);
        }
        command.keys().map(Reach::Key).any(&mut test)
            || command.sort_prefixes().map(Reach::Prefix).any(&mut test)
            || (self.script_calls().filter(|_| self.runs_script()))
                .filter_map(|call| call.undeclared_key())
                .map(Reach::Key)
                .any(&mut test)
            || (self.runs_script() && self.script_reaches(test))
    }
}

impl<'a> Call<'a> {
    /// The command with its arguments, unless a script calls it.
    pub fn command(&self) -> Option<Command<'a>> {
        self.site.is_none().then_some(self.request)
    }

    /// The first word as it was written, if that is known.
    pub fn first_word(&self) -> Option<&'a [u8]> {
        match self.site {
            None => self.request.arg(0),
            // Redis reads the name only up to a NUL.
            Some((_, site)) => self.text_of(&site.name)?.split(|&byte| byte == 0).next(),
        }
    }

    /// The subject of a finding's detail, to be followed by a verb: `FLUSHALL`, or
    /// `line 3 of script 1f0c… calls FLUSHALL, which`.
    pub fn subject(self, name: impl fmt::Display) -> impl fmt::Display {
        fmt::from_fn(move |f| match self.site {
            None => name.fmt(f),
            Some((script, site)) => write!(f, "line {} of {script} calls {name}, which", site.line),
        })
    }

    /// A key that the script takes from its own text or from ARGV, instead of from KEYS.
    fn undeclared_key(&self) -> Option<&'a [u8]> {
        let first = self.site?.1.first.as_ref().filter(|word| !matches!(word, Word::Key(_)))?;
        self.text_of(first).filter(|_| matches!(self.spec.keys, Keys::Range { first: 1, .. }))
    }

    fn text_of(&self, word: &'a Word) -> Option<&'a [u8]> {
        word_text(word, Some(self.request))
    }
}

/// Displays as [`subject`](Call::subject) with the command's name.
impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.subject(self.spec.name).fmt(f)
    }
}
