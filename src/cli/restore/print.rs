//! What `restore` prints. It never prints a value.

use std::{
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use humantime::{format_duration, format_rfc3339_seconds};

use crate::{
    admin::restore::{Chosen, Gaps, LaterWriters, Outcome, Prefer, Present},
    observe::{printable, rfc3339},
    report::style::{BAD, BOLD, CAUTION, DIM, GOOD, counted, grouped, quoted},
    undo::Record,
};

#[derive(Default)]
pub struct Totals {
    pub restored: u64,
    pub replaced: u64,
    existing: u64,
    expired: u64,
    created: u64,
    pub failed: u64,
    /// Does not count torn records, whose deletes never ran.
    pub damaged: u64,
    changed: u64,
    same: u64,
}

impl Totals {
    /// Returns how many keys have had this outcome.
    pub fn add(&mut self, outcome: &Outcome, present: Option<Present>) -> u64 {
        self.changed += u64::from(present == Some(Present::Changed));
        self.same += u64::from(present == Some(Present::Same));
        let count = match outcome {
            Outcome::Restored => &mut self.restored,
            Outcome::Replaced => &mut self.replaced,
            Outcome::Exists => &mut self.existing,
            Outcome::Expired => &mut self.expired,
            Outcome::Created => &mut self.created,
            Outcome::Failed(_) => &mut self.failed,
        };
        *count += 1;
        *count
    }

    pub fn write(&self, apply: bool, out: &mut dyn Write) -> io::Result<()> {
        if self.changed + self.same > 0 {
            let [missing, changed, same] = [self.restored, self.changed, self.same].map(grouped);
            writeln!(out, "Now missing: {missing}. Changed: {changed}. The same: {same}.")?;
        }
        let verb = if apply { "Restored" } else { "Would restore" };
        writeln!(out, "{BOLD}{verb} {}.{BOLD:#}", counted(self.restored + self.replaced, "key"))?;
        for (label, count, noun, advice) in [
            ("Would overwrite", self.replaced, "key", ""),
            ("Already there, and left alone:", self.existing, "key", " --replace overwrites."),
            ("Would have expired by now:", self.expired, "key", ""),
            (
                "Did not exist before, and not deleted:",
                self.created,
                "key",
                " --copy newest prefers a later copy.",
            ),
            ("Failed:", self.failed, "key", ""),
            ("Skipped in the files:", self.damaged, "damaged place", ""),
        ] {
            if count > 0 {
                writeln!(out, "{label} {}.{advice}", counted(count, noun))?;
            }
        }
        Ok(())
    }
}

pub fn write_notes(
    chosen: &Chosen,
    prefer: Prefer,
    db: Option<u32>,
    out: &mut dyn Write,
) -> io::Result<()> {
    if chosen.keys == 0 {
        writeln!(out, "No copy passes the filters.")?;
    }
    if let Some(db) = db {
        writeln!(out, "Only copies from database {db} were considered.")?;
    }
    if chosen.keys_with_several_copies > 0 {
        let keys = counted(chosen.keys_with_several_copies, "key");
        let copy = if prefer == Prefer::Oldest { "oldest" } else { "newest" };
        writeln!(out, "Written more than once: {keys}. The {copy} copy is used (see --copy).")?;
    }
    for (name, &records) in &chosen.other_endpoints {
        let (writes, name) = (counted(records, "write"), printable(name).to_string());
        match &*name {
            "" => writeln!(out, "Left out: {writes} on the unnamed endpoint. Omit --endpoint.")?,
            _ => writeln!(out, "Left out: {writes} on another endpoint. Use --endpoint {name}.")?,
        }
    }
    Ok(())
}

pub fn write_gaps(gaps: &Gaps, limit: u64, out: &mut dyn Write) -> io::Result<()> {
    if gaps.is_empty() {
        return Ok(());
    }
    writeln!(out, "{BAD}Not covered.{BAD:#} These writes have no copy, and cannot be undone:")?;
    for (group, extent) in gaps.groups.iter().take(limit as usize) {
        let keys = match (extent.is_prefix, quoted(&extent.key)) {
            (true, _) if extent.key.is_empty() => "any key".into(),
            (true, prefix) => format!("keys that start with {prefix}"),
            (false, key) => key,
        };
        let who = group.sender.as_ref().map_or("any sender".into(), |sender| {
            format!("{} by {sender}", quoted(&group.command))
        });
        let (first, last) = (show_time(extent.first), show_time(extent.last));
        let cause = String::from_utf8_lossy(&group.cause);
        writeln!(out, "  {BOLD}{keys}{BOLD:#}  {who}, {first} to {last}: {}", printable(&cause))?;
    }
    match (gaps.groups.len() as u64).saturating_sub(limit) + gaps.ungrouped {
        0 => Ok(()),
        more => writeln!(out, "  {DIM}and {} more (see --limit){DIM:#}", grouped(more)),
    }
}

/// Leaves the line open.
fn write_key(record: &Record, outcome: &Outcome, out: &mut dyn Write) -> io::Result<()> {
    let (style, verdict) = match outcome {
        Outcome::Restored => (GOOD, "restore"),
        Outcome::Replaced => (CAUTION, "replace"),
        Outcome::Exists => (DIM, "exists"),
        Outcome::Expired => (DIM, "expired"),
        Outcome::Created => (DIM, "created"),
        Outcome::Failed(_) => (BAD, "failed"),
    };
    let (key, db) = (quoted(record.key), record.db);
    write!(out, "{style}{verdict:7}{style:#}  {BOLD}{key}{BOLD:#}  db {db}  ")
}

pub fn write_failure(record: &Record, error: &str, out: &mut dyn Write) -> io::Result<()> {
    write_key(record, &Outcome::Failed(String::new()), out)?;
    writeln!(out, "{error}")
}

pub fn write_listed(
    record: &Record,
    (outcome, present): &(Outcome, Option<Present>),
    later: &LaterWriters,
    now: i64,
    out: &mut dyn Write,
) -> io::Result<()> {
    write_key(record, outcome, out)?;
    let age = Duration::from_secs(now.saturating_sub(record.time).max(0) as u64 / 1000);
    let (command, time) = (quoted(record.command), show_time(record.time));
    write!(out, "{command} at {time} ({} ago), {}", format_duration(age), later.sender)?;
    if let Some(at) = record.expires_at {
        write!(out, "  {DIM}expires {}{DIM:#}", show_time(at))?;
    }
    match present {
        Some(Present::Missing) => writeln!(out, "  now missing"),
        Some(Present::Changed) => writeln!(out, "  now changed"),
        Some(Present::Same) => writeln!(out, "  now the same"),
        Some(Present::Unread) => writeln!(out, "  not compared, for lack of DUMP or PTTL"),
        None => writeln!(out),
    }?;
    for (sender, &is_certain) in &later.writers {
        let verb = if is_certain { "written" } else { "perhaps written" };
        writeln!(out, "         {CAUTION}{verb} since{CAUTION:#} by {sender}")?;
    }
    if later.has_more { writeln!(out, "         and by others") } else { Ok(()) }
}

fn show_time(unix_millis: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_millis.max(0) as u64);
    format_rfc3339_seconds(rfc3339::clamp(time)).to_string()
}
