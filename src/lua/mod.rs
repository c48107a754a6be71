//! Reads a Lua script and says what it calls and which of its loops have no bound.
//!
//! The stages, in order: `text` hides strings and comments from the parser, `syntax` flattens its
//! tree, `scope` resolves names, `evaluate` finds the values that each expression can hold,
//! `calls`, `key_uses`, `writes` and `loops` interpret those values, and `summary` gathers them for
//! the script and for each function.

mod analysis;
mod budget;
mod calls;
mod code;
mod evaluate;
mod exits;
mod flow;
mod invoke;
mod key_uses;
mod loop_body;
mod loops;
mod scope;
mod summary;
mod syntax;
mod text;
mod value;
mod writes;

#[cfg(test)]
mod tests;

pub use analysis::{Analysis, Call, Expiry, KeySource, KeyUse, Loop, LoopKind, Word, Write};

use budget::Budget;

/// Analyses a script or a function library.
///
/// Work and memory are bounded whatever the source is. `out_of_time` is polled throughout; once it
/// returns true, the analysis stops and is marked [`Analysis::unchecked`].
pub fn analyse(source: &[u8], out_of_time: &mut dyn FnMut() -> bool) -> Analysis {
    summary::summarise(source, &mut Budget::new(source.len(), out_of_time))
}

/// Whether the analysis may take more than about 8 MB. Run such analyses one at a time.
///
/// Memory follows the number of tokens, which varies tenfold among scripts of one length.
pub fn is_large(source: &[u8]) -> bool {
    const MAX_BYTES: usize = 64 << 10;
    const MAX_TOKENS: usize = 14_000;
    let words = source.chunk_by(|a, b| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric());
    source.len() > MAX_BYTES
        || words.filter(|word| !word[0].is_ascii_whitespace()).count() > MAX_TOKENS
}
