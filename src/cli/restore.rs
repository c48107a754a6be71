//! `respguard restore`: puts deleted keys back from undo folders.

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use humantime::format_rfc3339_seconds;
use ipnet::IpNet;

use super::{
    page::{KEY_PROGRESS, progress_bar},
    parse::{check_period, parse_time},
    servers::{LOGIN_HELP, ServerFlags},
};
use crate::{
    admin::restore::{Chosen, CopyFilter, Outcome, Prefer, RestoreMode, choose, restore},
    audit::unix_millis,
    config::parse_network,
    guard::Glob,
    observe::{printable, rfc3339},
    report::style::{BAD, BOLD, CAUTION, DIM, GOOD, counted, grouped, quoted},
    undo::{Damage, Record},
};

#[derive(clap::Args)]
#[command(after_help = LOGIN_HELP)]
pub struct RestoreFlags {
    /// The undo folder of each proxy, or single files from them
    #[arg(value_name = "FOLDER", required = true)]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    servers: ServerFlags,
    /// Restore the keys; without this, only list what would happen
    #[arg(long)]
    apply: bool,
    /// Overwrite keys that exist
    #[arg(long)]
    replace: bool,
    /// Which copy to use of a key that has several [default: oldest with --since, else newest]
    #[arg(long, value_enum)]
    copy: Option<Prefer>,
    /// The most keys, failures and damaged places to list
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: u64,
    /// Keys deleted from this time on: 10m (ago), '2027-01-02 14:30' (UTC) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    since: Option<SystemTime>,
    /// Keys deleted up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    until: Option<SystemTime>,
    /// Keys that match
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    key: Vec<OsString>,
    /// Keys deleted by this Redis user
    #[arg(long, help_heading = "Filters")]
    user: Vec<String>,
    /// Keys deleted by a client whose name matches
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    client: Vec<String>,
    /// Keys deleted from this address or network
    #[arg(long, visible_alias = "address", value_name = "IP[/BITS]", value_parser = parse_network)]
    #[arg(help_heading = "Filters")]
    addr: Vec<IpNet>,
    /// Keys deleted by this service
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    service: Vec<String>,
}

#[derive(Default)]
struct OutcomeCounts {
    restored: u64,
    replaced: u64,
    existing: u64,
    expired: u64,
    failed: u64,
    /// Does not count torn records, whose deletes never ran.
    damaged: u64,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: RestoreFlags) -> anyhow::Result<ExitCode> {
    let RestoreFlags { since, until, limit, apply, replace, .. } = flags;
    check_period(since, until)?;
    let mut choice = flags.servers.load()?;
    let filter = CopyFilter {
        endpoint: choice.endpoint.clone(),
        since: since.map(unix_millis),
        until: until.map(unix_millis),
        db: choice.db,
        keys: flags.key.iter().map(|pattern| Glob::new(pattern.as_bytes())).collect(),
        users: flags.user,
        clients: flags.client.iter().map(Glob::new).collect(),
        addresses: flags.addr,
        services: flags.service,
    };
    let prefer =
        flags.copy.unwrap_or(if since.is_some() { Prefer::Oldest } else { Prefer::Newest });
    let servers = choice.find_servers().await?;
    let addresses = servers.addresses().join(", ");

    let mut totals = OutcomeCounts::default();
    let progress = progress_bar("Reading {bar:40} {bytes} of {total_bytes}");
    let chosen =
        choose(&flags.folders, &filter, prefer, &progress, |path: &Path, damage: Damage| {
            totals.damaged += u64::from(!damage.is_torn);
            if damage.is_torn || totals.damaged <= limit {
                progress.suspend(|| anstream::eprintln!("warning: {}: {damage}", path.display()));
            }
        })?;
    drop(progress);

    let progress = progress_bar(KEY_PROGRESS);
    progress.set_length(chosen.keys);
    let (mut out, mut seen) = (anstream::stdout().lock(), 0);
    let result =
        restore(&chosen, servers, RestoreMode { apply, replace }, &progress, |record, outcome| {
            let count = totals.add(outcome);
            seen += 1;
            let is_failure = matches!(outcome, Outcome::Failed(_));
            if (is_failure && count <= limit) || (!apply && seen <= limit) {
                // A closed pipe must not stop a restore halfway.
                progress.suspend(|| _ = write_key(record, outcome, &mut out));
            }
        })
        .await;
    drop(progress);

    if !apply && seen > limit {
        writeln!(out, "{DIM}and {} more (see --limit){DIM:#}", grouped(seen - limit))?;
    }
    totals.write(apply, &mut out)?;
    writeln!(out, "{DIM}Target: {}{DIM:#}", printable(&addresses))?;
    write_notes(&chosen, prefer, filter.db, &mut out)?;
    result?;
    if !apply && totals.restored + totals.replaced > 0 {
        writeln!(out, "Nothing was changed. Add {BOLD}--apply{BOLD:#} to restore them.")?;
    }
    Ok(ExitCode::from(u8::from(totals.failed + totals.damaged > 0)))
}

impl OutcomeCounts {
    /// Returns how many keys have had this outcome.
    fn add(&mut self, outcome: &Outcome) -> u64 {
        let count = match outcome {
            Outcome::Restored => &mut self.restored,
            Outcome::Replaced => &mut self.replaced,
            Outcome::Exists => &mut self.existing,
            Outcome::Expired => &mut self.expired,
            Outcome::Failed(_) => &mut self.failed,
        };
        *count += 1;
        *count
    }

    fn write(&self, apply: bool, out: &mut dyn Write) -> io::Result<()> {
        let verb = if apply { "Restored" } else { "Would restore" };
        writeln!(out, "{BOLD}{verb} {}.{BOLD:#}", counted(self.restored + self.replaced, "key"))?;
        for (label, count, noun, advice) in [
            ("Would overwrite", self.replaced, "key", ""),
            ("Already there, and left alone:", self.existing, "key", " --replace overwrites."),
            ("Would have expired by now:", self.expired, "key", ""),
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

fn write_notes(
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
        writeln!(out, "Deleted more than once: {keys}. The {copy} copy is used (see --copy).")?;
    }
    for (name, &copies) in &chosen.other_endpoints {
        let (deletes, name) = (counted(copies, "delete"), printable(name).to_string());
        match &*name {
            "" => writeln!(out, "Left out: {deletes} on the unnamed endpoint. Omit --endpoint.")?,
            _ => writeln!(out, "Left out: {deletes} on another endpoint. Use --endpoint {name}.")?,
        }
    }
    Ok(())
}

fn write_key(record: &Record, outcome: &Outcome, out: &mut dyn Write) -> io::Result<()> {
    let (style, verdict) = match outcome {
        Outcome::Restored => (GOOD, "restore"),
        Outcome::Replaced => (CAUTION, "replace"),
        Outcome::Exists => (DIM, "exists"),
        Outcome::Expired => (DIM, "expired"),
        Outcome::Failed(_) => (BAD, "failed"),
    };
    let (key, db) = (quoted(record.key), record.db);
    write!(out, "{style}{verdict:7}{style:#}  {BOLD}{key}{BOLD:#}  db {db}  ")?;
    if let Outcome::Failed(error) = outcome {
        return writeln!(out, "{error}");
    }
    write!(out, "{} at {}", quoted(record.command), show_time(record.time))?;
    for (label, text) in [
        ("service", record.service),
        ("user", record.user),
        ("client", record.name),
        ("from", record.address),
    ] {
        if !text.is_empty() {
            write!(out, ", {label} {}", quoted(text))?;
        }
    }
    match record.expires_at {
        Some(at) => writeln!(out, "  {DIM}expires {}{DIM:#}", show_time(at)),
        None => writeln!(out),
    }
}

fn show_time(unix_millis: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_millis.max(0) as u64);
    format_rfc3339_seconds(rfc3339::clamp(time)).to_string()
}
