//! Scripts in, verdicts out.

mod calls;
mod libraries;
mod limits;
mod loops;

use bstr::ByteSlice;

use super::{Analysis, Word, analyse};

fn read(source: impl AsRef<[u8]>) -> Analysis {
    analyse(source.as_ref(), &mut || false)
}

/// The analysis of a script that must be read in full.
#[track_caller]
fn checked(source: impl AsRef<[u8]>) -> Analysis {
    let analysis = read(&source);
    assert_eq!(analysis.unchecked, None, "{:.300}", source.as_ref().to_str_lossy());
    analysis
}

/// The calls as text, such as `GET KEYS[1]`.
fn shown(analysis: &Analysis) -> Vec<String> {
    let words = analysis.calls.iter().map(|call| [Some(&call.name), call.first.as_ref()]);
    words.map(|words| words.into_iter().flatten().map(show).collect::<Vec<_>>().join(" ")).collect()
}

fn calls(analysis: &Analysis, command: &str) -> bool {
    analysis.calls.iter().any(|call| show(&call.name).eq_ignore_ascii_case(command))
}

fn show(word: &Word) -> String {
    match word {
        Word::Literal(text) => text.to_str_lossy().into_owned(),
        Word::Argv(n) => format!("ARGV[{n}]"),
        Word::Key(n) => format!("KEYS[{n}]"),
        Word::AnyKey => "KEYS[i]".to_owned(),
        Word::AnyArgv => "ARGV[i]".to_owned(),
        Word::Joined(parts) => parts.iter().map(show).collect::<Vec<_>>().join(".."),
        Word::Unknown => "?".to_owned(),
    }
}
