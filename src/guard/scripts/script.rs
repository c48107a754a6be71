//! What a script or a function does.

use std::{fmt, sync::Arc};

use sha1::{Digest, Sha1};

use crate::{
    command::{Access, COMMANDS, Command, CommandBuf, Keys, Role, ScriptRole, Spec},
    lua::{Analysis, Call, KeySource, KeyUse, Word},
};

pub type Sha = [u8; 20];

/// A script's analysis, with its calls looked up in the command table.
#[derive(Debug)]
pub struct Script {
    /// For a function, that of its library. `None` for a function that was never seen.
    pub sha: Option<Sha>,
    pub analysis: Analysis,
    /// It may delete or expire what KEYS or SCAN returns. Few scripts do, and the others skip those checks.
    pub deletes_by_pattern: bool,
    /// The row of each of the analysis's calls, unless the caller's arguments decide it.
    literal_calls: Vec<Option<&'static Spec>>,
    /// The same for its uses of keys.
    literal_uses: Vec<Option<&'static Spec>>,
    pub(in crate::guard) functions: Vec<(ScriptName, Arc<Script>)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ScriptName {
    Sha(Sha),
    /// In lower case.
    Function(Box<[u8]>),
}

/// How a command refers to its code.
#[derive(Debug)]
pub enum ScriptSource<'a> {
    Text(&'a [u8]),
    Name(ScriptName),
}

impl<'a> ScriptSource<'a> {
    pub fn of(command: &Command<'a>) -> Option<Self> {
        let Role::Script(role) = command.spec.role else { return None };
        Some(match role {
            ScriptRole::Eval => Self::Text(command.arg(1)?),
            ScriptRole::Load | ScriptRole::LoadLibrary => {
                Self::Text(command.args().skip(2).last()?)
            }
            ScriptRole::EvalSha => {
                Self::Name(ScriptName::Sha(hex::FromHex::from_hex(command.arg(1)?).ok()?))
            }
            ScriptRole::CallFunction => Self::Name(ScriptName::function(command.arg(1)?)),
            ScriptRole::DropLibraries | ScriptRole::Exists => return None,
        })
    }

    pub fn name(&self) -> ScriptName {
        match self {
            Self::Text(text) => ScriptName::Sha(Sha1::digest(text).into()),
            Self::Name(name) => name.clone(),
        }
    }
}

impl ScriptName {
    fn function(name: &[u8]) -> Self {
        Self::Function(name[..name.len().min(256)].to_ascii_lowercase().into())
    }
}

impl Script {
    const UNSEEN: &str = "its text has not passed through this proxy";

    /// Stands for code that could be neither seen nor read back.
    pub fn unseen(name: &ScriptName) -> Self {
        let sha = if let ScriptName::Sha(sha) = name { Some(*sha) } else { None };
        Self::new(sha, Analysis { unchecked: Some(Self::UNSEEN), ..Analysis::default() })
    }

    pub fn is_unseen(&self) -> bool {
        self.analysis.unchecked == Some(Self::UNSEEN)
    }

    /// The line and the command of each call, when `command` runs the script. The command is `None`
    /// where only running the script would tell.
    pub fn calls<'a>(
        &'a self,
        command: Command<'a>,
    ) -> impl Iterator<Item = (u32, Option<&'static Spec>)> {
        let calls = self.analysis.calls.iter().zip(&self.literal_calls);
        calls.map(move |(call, literal)| {
            (call.line, literal.or_else(|| resolve(&call.name, call.first.as_ref(), Some(command))))
        })
    }

    /// Each use of keys whose command is known when `command` runs the script.
    pub(in crate::guard) fn key_uses<'a>(
        &'a self,
        command: Command<'a>,
    ) -> impl Iterator<Item = (&'static Spec, &'a KeyUse)> {
        let uses = self.analysis.key_uses.iter().zip(&self.literal_uses);
        uses.filter_map(move |(it, literal)| {
            Some((literal.or_else(|| resolve(&it.name, None, Some(command)))?, it))
        })
    }

    /// Whether some arguments make the script call a command for which `test` holds. A name that
    /// the script computes does not count, since no rule can act on it.
    pub fn may_call(&self, test: impl Fn(&Spec) -> bool) -> bool {
        self.analysis.calls.iter().zip(&self.literal_calls).any(|(call, literal)| {
            match (literal, resolve(&call.name, None, None)) {
                (Some(spec), _) => test(spec),
                (None, Some(container)) => {
                    COMMANDS.iter().any(|row| row.belongs_to(container) && test(row))
                }
                (None, None) => call.name.is_given() && COMMANDS.iter().any(&test),
            }
        })
    }

    /// Whether some arguments make the script use a key that the rules can tell, and that is not in KEYS.
    pub fn may_reach_undeclared_keys(&self) -> bool {
        let names_key = |(call, literal): (&Call, &Option<&Spec>)| {
            matches!(call.first, Some(Word::Literal(_) | Word::Argv(_)))
                && literal.is_none_or(|spec| spec.keys != Keys::None)
        };
        self.analysis.calls.iter().zip(&self.literal_calls).any(names_key)
            || self.analysis.key_uses.iter().any(|it| match it.keys {
                KeySource::Argument { is_whole, .. } => is_whole,
                ref source => *source != KeySource::Other,
            })
    }

    pub fn may_write(&self, command: Command) -> bool {
        let writes = |called: &Spec| matches!(called.access, Access::Write | Access::Admin);
        !self.analysis.no_writes
            && (self.analysis.unchecked.is_some()
                || self.calls(command).any(|(_, called)| called.is_none_or(writes)))
    }

    pub fn selects(&self, command: Command) -> bool {
        self.calls(command)
            .any(|(_, called)| called.is_some_and(|called| called.role == Role::Select))
    }

    pub(in crate::guard) fn new(sha: Option<Sha>, mut analysis: Analysis) -> Self {
        let function = |(name, analysis): (String, _)| {
            (ScriptName::function(name.as_bytes()), Arc::new(Self::new(sha, analysis)))
        };
        let functions = std::mem::take(&mut analysis.functions).into_iter().map(function).collect();
        let literal_calls = analysis
            .calls
            .iter()
            .map(|call| {
                let spec = resolve(&call.name, call.first.as_ref(), None)?;
                let has_subcommands = spec.role == Role::Container;
                (!(has_subcommands && call.first.as_ref().is_some_and(Word::is_given)))
                    .then_some(spec)
            })
            .collect();
        let literal_uses =
            analysis.key_uses.iter().map(|it| resolve(&it.name, None, None)).collect();
        let deletes_by_pattern = (analysis.key_uses.iter())
            .any(|it| matches!(it.keys, KeySource::Matching(_) | KeySource::ScanPage { .. }));
        Self { sha, analysis, deletes_by_pattern, literal_calls, literal_uses, functions }
    }

    pub(in crate::guard) fn weight(&self) -> u64 {
        let functions: u64 = self.functions.iter().map(|(_, function)| function.weight()).sum();
        functions + 400 + 100 * self.analysis.fact_count() as u64
    }
}

/// Displays as `script` and the whole SHA, ready for an `[[allow]]` entry.
impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.sha {
            Some(sha) => write!(f, "script {}", hex::encode(sha)),
            None => f.write_str("the function"),
        }
    }
}

/// Whether a KEYS or SCAN pattern matches every key.
pub fn matches_every_key(pattern: &[u8]) -> bool {
    let mut others = pattern.iter().filter(|&&byte| byte != b'*');
    pattern.contains(&b'*') && matches!((others.next(), others.next()), (None | Some(b'?'), None))
}

fn resolve(name: &Word, first: Option<&Word>, command: Option<Command>) -> Option<&'static Spec> {
    let text = |word| {
        let whole = word_text(word, command)?;
        Some(whole.iter().copied().take(64).take_while(|&byte| byte != 0).collect::<Vec<u8>>())
    };
    let words = [text(name)?, first.and_then(text).unwrap_or_default()];
    Some(CommandBuf::new(&words).command().spec)
}

/// The word's text, from the source or from the command that runs the script.
pub fn word_text<'a>(word: &'a Word, command: Option<Command<'a>>) -> Option<&'a [u8]> {
    let key_count = || usize::try_from(command?.integer(2)?).ok();
    let offset = match word {
        Word::Literal(text) => return Some(text),
        Word::Key(position) => key_count().map(|_| *position)?,
        Word::Argv(position) => key_count()?.checked_add(*position)?,
        Word::AnyArgv | Word::AnyKey | Word::Joined(_) | Word::Unknown => return None,
    };
    command?.arg(offset.checked_add(2)?)
}
