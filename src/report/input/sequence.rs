//! Finds the sequence numbers that are missing from a log, in whatever order its records come.

use super::{AuditRecord, Event, Place};
use crate::report::style::counted;

/// Past this many separate ranges, further holes are only counted.
const MAX_RANGES: usize = 1_000;

#[derive(Debug, Default)]
pub struct Sequence {
    /// Sorted, and never adjacent.
    ranges: Vec<NumberRange>,
    unlisted_missing: u64,
}

#[derive(Debug)]
struct NumberRange {
    first: u64,
    last: u64,
    /// Where the record numbered `first` is.
    place: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SequenceStep {
    First,
    Next,
    /// Higher than any number so far, with a hole before it.
    AfterHole,
    /// Lower than an earlier record's number.
    Late,
    Repeated,
}

/// Numbers that no record has, though there are lower and higher ones.
#[derive(Debug)]
pub struct Hole<'a> {
    pub first: u64,
    pub last: u64,
    /// Where the record after the hole is.
    pub before: &'a str,
}

impl Sequence {
    /// A `gap` record also accounts for the numbers of the records that it declares lost.
    pub fn add(&mut self, record: &AuditRecord, number: u64, place: Place) -> SequenceStep {
        let lost = if record.event == Event::Gap { record.lost } else { 0 };
        self.add_range(number.saturating_sub(lost), number, place)
    }

    pub fn add_range(&mut self, first: u64, last: u64, place: Place) -> SequenceStep {
        let (at, count) =
            (self.ranges.partition_point(|range| range.first <= last), self.ranges.len());
        let step = match at.checked_sub(1).map(|before| &mut self.ranges[before]) {
            Some(before) if last <= before.last => return SequenceStep::Repeated,
            Some(before) if first <= before.last + 1 || count >= MAX_RANGES => {
                let skipped = first.saturating_sub(before.last + 1);
                self.unlisted_missing = self.unlisted_missing.saturating_add(skipped);
                before.last = last;
                self.join_with_next(at - 1);
                if skipped == 0 { SequenceStep::Next } else { SequenceStep::AfterHole }
            }
            None if count > MAX_RANGES => return SequenceStep::Late,
            _ => {
                self.ranges.insert(at, NumberRange { first, last, place: place.to_string() });
                self.join_with_next(at);
                if count == 0 { SequenceStep::First } else { SequenceStep::AfterHole }
            }
        };
        if at < count { SequenceStep::Late } else { step }
    }

    pub fn first(&self) -> Option<u64> {
        Some(self.ranges.first()?.first)
    }

    pub fn last(&self) -> Option<u64> {
        Some(self.ranges.last()?.last)
    }

    /// A sentence for each hole.
    pub fn describe_holes(&self) -> impl Iterator<Item = String> {
        let holes = self.holes().map(|Hole { first, last, before }| match first == last {
            true => format!("Record {first} is missing before {before}."),
            false => format!(
                "{} are missing before {before}: numbers {first} to {last}.",
                counted(last - first + 1, "record")
            ),
        });
        let unlisted = Some(self.unlisted_missing).filter(|&count| count > 0);
        holes.chain(
            unlisted.map(|count| format!("{} missing elsewhere.", counted(count, "more record"))),
        )
    }

    pub fn missing(&self) -> u64 {
        self.holes()
            .fold(self.unlisted_missing, |sum, hole| sum.saturating_add(hole.last - hole.first + 1))
    }

    fn holes(&self) -> impl Iterator<Item = Hole<'_>> {
        self.ranges.array_windows().map(|[a, b]| Hole {
            first: a.last + 1,
            last: b.first - 1,
            before: &b.place,
        })
    }

    fn join_with_next(&mut self, at: usize) {
        if self.ranges.get(at + 1).is_some_and(|next| next.first - 1 <= self.ranges[at].last) {
            self.ranges[at].last = self.ranges.remove(at + 1).last;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_numbers_are_missing_in_any_order() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut numbers: Vec<u64> = (1..60).filter(|_| random.u8(..4) > 0).collect();
            let missing = numbers[numbers.len() - 1] - numbers[0] + 1 - numbers.len() as u64;
            random.shuffle(&mut numbers);
            let (mut sequence, place) = (Sequence::default(), Place { file: "log", line: 1 });
            for &number in &numbers {
                assert_ne!(sequence.add_range(number, number, place), SequenceStep::Repeated);
            }
            assert_eq!(sequence.add_range(numbers[0], numbers[0], place), SequenceStep::Repeated);
            assert_eq!(sequence.missing(), missing);
            assert!(sequence.holes().all(|hole| !numbers.contains(&hole.first)));
        }
    }
}
