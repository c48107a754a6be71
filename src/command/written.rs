//! Which of its keys a command writes, as opposed to those that it only reads.

use std::{iter::StepBy, ops::Range};

use super::{Command, Effect, Expiry, Keys, Spec};

impl Spec {
    /// The positions, among a command's keys, of those that it may write.
    #[inline]
    fn written_keys(&self) -> Range<usize> {
        match self.effect {
            _ if !self.writes() => 0..0,
            Effect::Replaces | Effect::Updates(_) => 0..1,
            Effect::Stores | Effect::Copies => 1..2,
            _ => 0..usize::MAX,
        }
    }

    /// The arguments that may name a key that it writes, where the arguments themselves are unknown,
    /// as in a script. The key of a STORE option is not among them.
    pub fn written_arguments(&self) -> StepBy<Range<usize>> {
        let (first, keys, step) = match self.keys {
            Keys::Range { first, last: ..0, step } => (first, usize::MAX, step),
            Keys::Range { first, last, step } => (first, (last as u8 + 1 - first).into(), step),
            Keys::Counted { count, step } => (count + 1, usize::MAX, step),
            Keys::StoreCounted => (1, 1, 1),
            Keys::Migrate => (3, 1, 1),
            Keys::None | Keys::Pattern | Keys::StoreOption { .. } | Keys::Streams => (0, 0, 1),
        };
        let (Range { start, end }, step) = (self.written_keys(), usize::from(step));
        let position = |key: usize| key.saturating_mul(step).saturating_add(first.into());
        (position(start)..position(end.min(keys))).step_by(step)
    }
}

impl<'a> Command<'a> {
    /// The keys that the command may create, change or delete. For a script, see its analysis.
    #[inline]
    pub fn written_keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let only_reads = self.spec.effect == Effect::MayExpire
            && self.name() == "GETEX"
            && self.expiry() == Expiry::Unnamed;
        let wanted = if only_reads { 0..0 } else { self.spec.written_keys() };
        self.keys().skip(wanted.start).take(wanted.len())
    }
}

#[cfg(test)]
mod tests {
    use crate::command::CommandBuf;

    #[test]
    fn sources_are_not_written() {
        for (line, expected) in [
            ("MSET a 1 b 2", "a b"),
            ("HDEL a f", "a"),
            ("HEXPIRE a 1 FIELDS 1 f", "a"),
            ("LMOVE a b LEFT LEFT", "a b"),
            ("RENAME a b", "a b"),
            ("COPY a b", "b"),
            ("SUNIONSTORE to a b", "to"),
            ("ZUNIONSTORE to 2 a b", "to"),
            ("BITOP AND to a", "to"),
            ("PFMERGE to a", "to"),
            ("GETEX a PERSIST", "a"),
            ("GET a", ""),
            ("SORT a", ""),
        ] {
            let mut buffer = CommandBuf::from_line(line);
            let command = buffer.command();
            let keys: Vec<_> = command.written_keys().collect();
            assert_eq!(keys.join(&b' '), expected.as_bytes(), "{line}");
            let arguments = command.spec.written_arguments().map_while(|at| command.arg(at));
            assert_eq!(arguments.collect::<Vec<_>>(), keys, "{line}");
        }
    }
}
