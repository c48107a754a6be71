//! `respguard restore`: puts deleted and changed keys back from undo folders.

mod print;

use std::{
    ffi::OsString,
    io::Write,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

use ipnet::IpNet;

use self::print::{Totals, write_failure, write_gaps, write_listed, write_notes};
use super::{
    page::{KEY_PROGRESS, progress_bar},
    parse::{check_period, parse_time},
    servers::{LOGIN_HELP, ServerFlags},
};
use crate::{
    admin::restore::{CopyFilter, LaterWriters, Outcome, Prefer, RestoreMode, choose, restore},
    audit::unix_millis,
    config::parse_network,
    guard::Glob,
    observe::printable,
    report::style::{BOLD, DIM, grouped},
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
    /// The most keys, failures, gaps and damaged places to list
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: u64,
    /// Keys written from this time on: 10m (ago), '2027-01-02 14:30' (UTC) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    since: Option<SystemTime>,
    /// Keys written up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    until: Option<SystemTime>,
    /// Keys that match
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    key: Vec<OsString>,
    /// Keys written by this Redis user
    #[arg(long, help_heading = "Filters")]
    user: Vec<String>,
    /// Keys written by a client whose name matches
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    client: Vec<String>,
    /// Keys written from this address or network
    #[arg(long, visible_alias = "address", value_name = "IP[/BITS]", value_parser = parse_network)]
    #[arg(help_heading = "Filters")]
    addr: Vec<IpNet>,
    /// Keys written by this service
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    service: Vec<String>,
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

    let mut totals = Totals::default();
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
    let (mut out, mut unlisted) = (anstream::stdout().lock(), 0);
    let (mut listed, mut outcomes) = (Vec::new(), Vec::new());
    let mode = RestoreMode { apply, replace };
    let result = restore(&chosen, servers, mode, &progress, |record, outcome, present| {
        let count = totals.add(outcome, present);
        match outcome {
            // A closed pipe must not stop a restore halfway.
            Outcome::Failed(error) if count <= limit => {
                progress.suspend(|| _ = write_failure(record, error, &mut out))
            }
            _ if apply => {}
            _ if outcomes.len() as u64 >= limit || matches!(outcome, Outcome::Failed(_)) => {
                unlisted += 1
            }
            _ => {
                Record { payload: b"", ..*record }.encode(&mut listed);
                outcomes.push((outcome.clone(), present));
            }
        }
    })
    .await;
    drop(progress);

    let listed: Vec<_> = Record::decode_batch(&listed).collect();
    let (later, now) = (LaterWriters::find(&listed, &chosen)?, unix_millis(SystemTime::now()));
    for ((record, outcome), later) in listed.iter().zip(&outcomes).zip(&later) {
        write_listed(record, outcome, later, now, &mut out)?;
    }
    if unlisted > 0 {
        writeln!(out, "{DIM}and {} more (see --limit){DIM:#}", grouped(unlisted))?;
    }
    totals.write(apply, &mut out)?;
    writeln!(out, "{DIM}Target: {}{DIM:#}", printable(&addresses))?;
    write_notes(&chosen, prefer, filter.db, &mut out)?;
    write_gaps(&chosen.gaps, limit, &mut out)?;
    result?;
    if !apply && totals.restored + totals.replaced > 0 {
        writeln!(out, "Nothing was changed. Add {BOLD}--apply{BOLD:#} to restore them.")?;
    }
    let is_whole = totals.failed + totals.damaged == 0 && chosen.gaps.is_empty();
    Ok(ExitCode::from(u8::from(!is_whole)))
}
