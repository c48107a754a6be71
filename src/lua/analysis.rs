//! The result of analysing a script.

use crate::command::Spec;

/// What a script, or one function of a library, does. Holds no policy, so it can be cached by SHA.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Analysis {
    /// The distinct Redis calls, in source order.
    pub calls: Vec<Call>,
    pub loops: Vec<Loop>,
    pub key_uses: Vec<KeyUse>,
    pub writes: Vec<Write>,
    /// For a library: each registered function by lower-case name, with the code that it reaches.
    pub functions: Vec<(String, Analysis)>,
    /// The script declares the `no-writes` flag, so Redis stops any write.
    pub no_writes: bool,
    /// Why part of the script could not be read.
    pub unchecked: Option<&'static str>,
}

impl Analysis {
    /// How many calls, loops and uses of keys it holds, which is a measure of its size.
    pub fn fact_count(&self) -> usize {
        self.calls.len() + self.loops.len() + self.key_uses.len() + self.writes.len()
    }
}

/// One `redis.call` or `redis.pcall`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub line: u32,
    /// The command name, as far as the source tells.
    pub name: Word,
    /// The first argument, which may be a subcommand.
    pub first: Option<Word>,
}

/// A word of a call.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Word {
    Literal(Box<[u8]>),
    /// `ARGV[n]`, counted from 1.
    Argv(usize),
    /// `KEYS[n]`, counted from 1.
    Key(usize),
    /// `ARGV[i]` for an index that varies. A [`Call`] never has it.
    AnyArgv,
    /// `KEYS[i]` for an index that varies. Only a [`Write`] has it.
    AnyKey,
    /// The operands of `..`, in order. A [`Call`] never has it.
    Joined(Box<[Word]>),
    Unknown,
}

impl Word {
    /// Whether the script's caller chooses it.
    pub fn is_given(&self) -> bool {
        matches!(self, Self::Argv(_) | Self::Key(_))
    }
}

/// A call that may delete keys, expire them, or read them through SORT.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyUse {
    pub line: u32,
    /// The command name. A SET or GETEX with an absolute expiry appears as EXPIREAT or PEXPIREAT.
    pub name: Word,
    /// The argument after the key, in case the command is of the EXPIRE family.
    pub expiry: Option<Expiry>,
    pub keys: KeySource,
}

/// An argument of a call, which names a key that the call may write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// The command name, and its row if the source names one that the table has.
    pub name: Word,
    pub spec: Option<&'static Spec>,
    /// The first argument is at 1.
    pub position: usize,
    /// The second argument, in case the command is of the EXPIRE family.
    pub expiry: Option<Expiry>,
    pub key: Word,
    /// The keys are what KEYS or SCAN returns for `key`.
    pub is_pattern: bool,
}

impl Write {
    /// Stands for writes that were not recorded.
    pub(super) const UNKNOWN: Self = Self {
        name: Word::Unknown,
        spec: None,
        position: 1,
        expiry: None,
        key: Word::Unknown,
        is_pattern: false,
    };
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Expiry {
    /// What the time can be.
    pub times: Vec<Word>,
    /// The script tests the time or chooses among several, so it may not use the one it is given.
    pub is_conditional: bool,
}

/// Where a call's keys come from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KeySource {
    /// What KEYS, or a SCAN to the end, returns for this pattern.
    Matching(Word),
    /// What SCAN returns. `count` is unknown if one run may read several pages.
    ScanPage { pattern: Word, count: Word },
    /// ARGV gives the whole name, or a part of it.
    Argument { word: Word, is_whole: bool },
    /// What may be the pattern of a BY or GET.
    SortPattern(Word),
    /// A declared key, a constant, or a name that the script computes.
    Other,
}

/// A loop whose work has no bound.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Loop {
    pub line: u32,
    pub kind: LoopKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoopKind {
    /// A constant condition and no exit.
    Endless,
    /// Runs until a key is empty, with no cap.
    Drain,
    /// Runs until a SCAN cursor returns to 0, with no cap.
    FullScan,
    /// Reads one range after another until one is empty, with no cap.
    Paging,
    /// A numeric loop with a huge constant bound.
    HugeCount,
    /// Visits a whole collection; a hazard only in a script that is also measured slow.
    WholeCollection,
}

impl LoopKind {
    /// Why the loop has no bound, as a clause to follow "line 3: ".
    pub fn reason(self) -> &'static str {
        match self {
            Self::Endless => "the loop's condition never changes and nothing breaks out of it",
            Self::Drain => "the loop runs until a key is empty, with no cap on its rounds",
            Self::FullScan => {
                "the loop runs until the SCAN cursor returns to 0, with no cap on its rounds"
            }
            Self::Paging => {
                "the loop reads page after page until one is empty, with no cap on its rounds"
            }
            Self::HugeCount => "the loop counts through a million rounds or more",
            Self::WholeCollection => "the loop visits a whole collection, however large it grows",
        }
    }
}
