//! Finds a command's keys by position, since any value can look like an option.

use std::ops::Range;

use super::{Command, Keys, Spec, options::SORT_OPTIONS};

impl Spec {
    /// Most commands have, and finding it alone costs far less than iterating over keys.
    #[inline]
    pub fn has_one_key(&self) -> bool {
        matches!(self.keys, Keys::Range { first: 1, last: 1, .. })
    }
}

impl<'a> Command<'a> {
    pub fn keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let request = self.request;
        self.key_positions().filter_map(move |index| request.arg(index))
    }

    #[inline(always)]
    pub fn first_key(&self) -> Option<&'a [u8]> {
        match self.spec.keys {
            Keys::Range { first, .. } => self.arg(first.into()),
            _ => self.find_first_key(),
        }
    }

    /// The pattern of a KEYS command.
    pub fn key_pattern(&self) -> Option<&'a [u8]> {
        self.arg(1).filter(|_| self.spec.lists_keys())
    }

    /// For each BY and GET pattern of a SORT, the text that starts every key that it can read.
    pub fn sort_prefixes(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let command = *self;
        let from = if matches!(self.name(), "SORT" | "SORT_RO") { 2 } else { self.arg_count() };
        self.option_positions(from, SORT_OPTIONS)
            .filter(move |&at| command.is_any_option(at, &["BY", "GET"]))
            .filter_map(move |at| {
                let pattern = command.arg(at + 1)?;
                Some(&pattern[..memchr::memchr(b'*', pattern)?])
            })
    }

    /// The positions of the keys, in ascending order.
    #[inline]
    pub fn key_positions(&self) -> impl Iterator<Item = usize> + use<> {
        let count = self.arg_count();
        let (lone, run, step) = match self.spec.keys {
            Keys::None | Keys::Pattern => (None, 0..0, 1),
            Keys::Range { first, last, step } => {
                let base = if last < 0 { count } else { 0 };
                (None, first.into()..base.saturating_add_signed(isize::from(last) + 1), step)
            }
            Keys::Counted { count, step } => (None, self.counted_keys(count, step), step),
            Keys::StoreCounted => (Some(1), self.counted_keys(2, 1), 1),
            Keys::StoreOption { .. } => {
                (Some(1), self.store_position().map_or(0..0, |at| at..at + 1), 1)
            }
            Keys::Streams => {
                let first = self.stream_read_options().first_key.min(count);
                (None, first..first + (count - first) / 2, 1)
            }
            Keys::Migrate => (None, self.migrate_keys_position().map_or(3..4, |at| at..count), 1),
        };
        let run = (run.start..run.end.min(count)).step_by(step.into());
        lone.filter(|&index| index < count).into_iter().chain(run)
    }

    #[inline(never)]
    fn find_first_key(&self) -> Option<&'a [u8]> {
        match self.spec.keys {
            Keys::Counted { count, step } => self.arg(self.counted_keys(count, step).next()?),
            _ => self.keys().next(),
        }
    }

    /// The arguments that the count at position `at` covers, with `step` of them for each key.
    #[inline]
    fn counted_keys(&self, at: u8, step: u8) -> Range<usize> {
        let first = usize::from(at) + 1;
        let keys = self.integer(at.into()).and_then(|keys| usize::try_from(keys).ok());
        let end = keys.and_then(|keys| keys.checked_mul(step.into())?.checked_add(first));
        // A count that overruns is an error, and what follows it may be values.
        first..end.filter(|&end| end <= self.arg_count()).unwrap_or(0)
    }
}
