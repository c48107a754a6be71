//! Sums up the writes for which the folders have no copy.

use std::collections::BTreeMap;

use super::sender::RecordedSender;
use crate::undo::{Kind, Record};

const MAX_GROUPS: usize = 10_000;

/// The gaps that pass the filter, by sender, command and cause.
#[derive(Default)]
pub struct Gaps {
    pub groups: BTreeMap<GapGroup, GapExtent>,
    /// How many records found no room among the groups.
    pub ungrouped: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct GapGroup {
    /// `None` if it may be anyone.
    pub sender: Option<RecordedSender>,
    pub command: Vec<u8>,
    pub cause: Vec<u8>,
}

pub struct GapExtent {
    /// In Unix milliseconds.
    pub first: i64,
    pub last: i64,
    /// The one key, or else what all of the keys start with.
    pub key: Vec<u8>,
    pub is_prefix: bool,
}

impl Gaps {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn add(&mut self, gap: &Record) {
        let sender = (gap.kind != Kind::Outage).then(|| RecordedSender::of(gap));
        let group = GapGroup { sender, command: gap.command.into(), cause: gap.payload.into() };
        if self.groups.len() == MAX_GROUPS && !self.groups.contains_key(&group) {
            self.ungrouped += 1;
            return;
        }
        let new = || GapExtent { first: gap.time, last: 0, key: gap.key.into(), is_prefix: false };
        let extent = self.groups.entry(group).or_insert_with(new);
        (extent.first, extent.last) =
            (extent.first.min(gap.time), extent.last.max(gap.last_time()));
        extent.is_prefix |= gap.kind != Kind::KeyGap || extent.key != gap.key;
        let common = extent.key.iter().zip(gap.key).take_while(|(ours, its)| ours == its).count();
        extent.key.truncate(common);
    }
}
