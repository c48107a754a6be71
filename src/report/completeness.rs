//! Finds the gaps in what a log covers, which come from its level, its time span or missing
//! records.

use std::{collections::BTreeMap, time::SystemTime};

use humantime::format_rfc3339_seconds as show_time;

use super::{
    Filter, Period, Totals,
    input::{AuditRecord, Event, Place, Sequence, SequenceStep},
    style::counted,
};
use crate::{config::units::AUDIT_LEVELS, session::AuditLevel};

/// Logs beyond this many are still read, but their numbers are not checked.
const MAX_LOGS: usize = 2_000;
const MAX_DOWNTIMES: usize = 1_000;
/// How many notices of one kind are shown.
const SHOWN: usize = 5;

#[derive(Default)]
pub struct Completeness {
    /// By id. All logs of release 0.1.0 count as one, since their records have none.
    logs: BTreeMap<String, LogExtent>,
    /// Of all records, whatever the filter.
    period: Option<Period>,
    downtimes: Vec<Downtime>,
    repeated: u64,
    has_shapes: bool,
    /// Some command's record lacks keys that no later record holds.
    lacks_keys: bool,
    /// How many commands may have used a wanted key that their record lacks, and the first one's
    /// place.
    undeclared: Option<(u64, String)>,
}

#[derive(Default)]
struct LogExtent {
    instance: Option<String>,
    sequence: Sequence,
    period: Option<Period>,
    level: Option<AuditLevel>,
    /// When the log had each level. `None` is the time before any record named one.
    levels: BTreeMap<Option<AuditLevel>, Period>,
    /// The lowest level that would have recorded every command that was seen.
    least_level: Option<AuditLevel>,
    /// The latest record's time, and whether it was a `stop`.
    latest: Option<(SystemTime, bool)>,
}

struct Downtime {
    period: Period,
    is_crash: bool,
}

impl Completeness {
    /// Sees every line that holds a record, before long records are joined.
    pub fn add_line(&mut self, record: &AuditRecord, place: Place) {
        let (id, time) = (record.log_id(), record.time());
        self.add_time(time);
        if !self.logs.contains_key(id) && self.logs.len() < MAX_LOGS {
            let instance = record.instance.as_deref().map(Into::into);
            self.logs.insert(id.into(), LogExtent { instance, ..LogExtent::default() });
        }
        let Some(log) = self.logs.get_mut(id) else { return };
        Period::extend(&mut log.period, time);
        let step = record.seq.map(|number| log.sequence.add(record, number, place));
        self.repeated += u64::from(step == Some(SequenceStep::Repeated) && !id.is_empty());
        if let (Event::Start, Some((first, stopped))) = (record.event, log.latest)
            && matches!(step, Some(SequenceStep::Next))
            && self.downtimes.len() < MAX_DOWNTIMES
        {
            self.downtimes
                .push(Downtime { period: Period { first, last: time }, is_crash: !stopped });
        }
        log.latest = Some((time, record.event == Event::Stop));
        log.add_level(record);
    }

    /// Sees every command once it is whole. `needs` is the lowest level that records it.
    pub fn add_command(&mut self, record: &AuditRecord, needs: AuditLevel) {
        self.has_shapes |= !record.shapes.is_empty();
        self.lacks_keys |= record.keys_omitted > 0;
        if let Some(log) = self.logs.get_mut(record.log_id()) {
            log.least_level = log.least_level.max(Some(needs));
        }
    }

    pub fn add_undeclared_use(&mut self, record: &AuditRecord, place: Place) {
        self.undeclared.get_or_insert_with(|| (0, format!("{} at {place}", record.command()))).0 +=
            1;
    }

    pub fn add_time(&mut self, time: SystemTime) {
        Period::extend(&mut self.period, time);
    }

    pub fn start(&self) -> Option<SystemTime> {
        Some(self.period?.first)
    }

    pub fn missing_records(&self) -> u64 {
        self.logs.values().fold(0, |sum, log| sum.saturating_add(log.sequence.missing()))
    }

    /// `found_nothing` is whether commands were sought and none matched.
    pub fn notices(&self, filter: &Filter, totals: &Totals, found_nothing: bool) -> Vec<String> {
        let logs = || self.logs.values();
        let mut notices = self.time_notices(filter, found_nothing);
        notices.extend(first_few(logs().flat_map(|log| log.level_notices(filter))));
        notices.extend(first_few(logs().flat_map(|log| log.sequence.describe_holes())));
        if filter.picks_commands() {
            notices.extend(first_few(logs().filter_map(|log| log.older_files_notice(filter))));
        }
        let matters =
            |down: &&Downtime| filter.overlaps(down.period) && (down.is_crash || found_nothing);
        notices.extend(first_few(self.downtimes.iter().filter(matters).map(Downtime::notice)));
        for (count, noun, rest) in [
            (totals.lost_records, "record", "lost while the log could not be written"),
            (totals.damaged_lines, "damaged line", "skipped"),
            (totals.unknown_records, "record", "of an unknown event skipped"),
            (self.repeated, "record", "with a number that was read before, and counted again"),
        ] {
            if count > 0 {
                notices.push(format!("{} {rest}.", counted(count, noun)));
            }
        }
        notices.extend(self.undeclared.as_ref().map(|(count, first)| {
            let commands = counted(*count, "other command");
            format!(
                "{commands} may have used such a key without declaring it. The first is {first}."
            )
        }));
        if !filter.matcher.keys.is_empty() {
            let shapes =
                "The log holds key shapes, so it cannot tell one key from others of its shape.";
            notices.extend(self.has_shapes.then(|| shapes.into()));
            notices.extend(
                self.lacks_keys.then(|| "Some keys of a long command are not in the log.".into()),
            );
        }
        notices
    }

    fn time_notices(&self, filter: &Filter, found_nothing: bool) -> Vec<String> {
        let Some(period) = self.period else {
            let notice = "The log cannot answer: it holds no records.";
            return if found_nothing { vec![notice.into()] } else { Vec::new() };
        };
        let (first, last) = (show_time(period.first), show_time(period.last));
        if !filter.overlaps(period) {
            return vec![format!(
                "The log cannot answer for that time: it runs from {first} to {last}."
            )];
        }
        let mut notices = Vec::new();
        if filter.since.is_some_and(|since| since < period.first) {
            notices.push(format!(
                "The log cannot answer for the time before {first}, when it begins."
            ));
        }
        if filter.until.is_some_and(|until| until > period.last) {
            notices.push(format!("The log cannot answer for the time after {last}, when it ends."));
        }
        if notices.is_empty() && found_nothing && (filter.since.is_none() || filter.until.is_none())
        {
            notices.push(format!(
                "The log runs from {first} to {last}, and cannot answer for other times."
            ));
        }
        notices
    }
}

impl LogExtent {
    fn add_level(&mut self, record: &AuditRecord) {
        let named =
            record.level.as_deref().or(record.seal.as_ref().map(|seal| seal.level.as_str()));
        let mut period = None;
        if let Some(level) = named.and_then(|name| AUDIT_LEVELS.parse(name).ok()) {
            self.level = Some(level);
            // A seal ends its batch, so it also gives the level of the records before it.
            period = (record.event != Event::Start).then(|| self.levels.remove(&None)).flatten();
        }
        let time = record.time();
        let known = self.levels.entry(self.level).or_insert(Period { first: time, last: time });
        *known = known.including(time).including(period.map_or(time, |period| period.first));
    }

    fn level_notices(&self, filter: &Filter) -> impl Iterator<Item = String> {
        self.levels.iter().filter(|(_, period)| filter.overlaps(**period)).filter_map(|(&named, period)| {
            let level = named.or(self.least_level).unwrap_or(AuditLevel::Findings);
            let lacks = match level {
                AuditLevel::Findings => "commands on which no rule acted",
                AuditLevel::Writes if filter.may_pass_reads() => "reads",
                _ => return None,
            };
            let (name, level) = (self.name(), AUDIT_LEVELS.name(level));
            let (first, last) = (show_time(period.first), show_time(period.last));
            let (can, has) = if named.is_some() { ("cannot", "has") } else { ("may not", "seems to have") };
            Some(format!("{name} {can} answer for {lacks}: it {has} level \"{level}\" from {first} to {last}."))
        })
    }

    fn older_files_notice(&self, filter: &Filter) -> Option<String> {
        let (number, time) =
            (self.sequence.first().filter(|&number| number > 1)?, self.period?.first);
        filter.since.is_none_or(|since| since < time).then(|| {
            let (name, time) = (self.name(), show_time(time));
            format!("{name} begins at record {number}, at {time}. Older files were deleted or not given.")
        })
    }

    fn name(&self) -> String {
        self.instance.as_ref().map_or("The log".into(), |instance| format!("The log of {instance}"))
    }
}

impl Downtime {
    fn notice(&self) -> String {
        let (first, last) = (show_time(self.period.first), show_time(self.period.last));
        match self.is_crash {
            true => format!(
                "The proxy crashed between {first} and {last}, so its last records may be lost."
            ),
            false => format!("The proxy was not running from {first} to {last}."),
        }
    }
}

fn first_few(mut notices: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = notices.by_ref().take(SHOWN).collect();
    let more = notices.count() as u64;
    shown.extend((more > 0).then(|| format!("The same holds in {}.", counted(more, "more place"))));
    shown
}
