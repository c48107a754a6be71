//! Examines every key of every database on every primary.

mod ttl_plan;
mod walk;

pub use ttl_plan::TtlPlan;
pub use walk::ScanOptions;

use anyhow::{Context, bail};
use indicatif::ProgressBar;

use self::walk::ServerScan;
use super::{Servers, connection::AdminConnection};
use crate::report::scan::{Gap, Tally};

/// How many databases a server has by default.
const USUAL_DATABASES: u32 = 16;

/// A database, with its number of keys if the server reports it.
type Database = (u32, Option<u64>);

/// A server that fails becomes a gap in the tally. The scan fails only if it has seen no key.
pub async fn scan(
    servers: &Servers,
    options: &ScanOptions<'_>,
    tally: &mut Tally,
    progress: &ProgressBar,
) -> anyhow::Result<()> {
    if let Some(db) = options.db {
        let notice =
            format!("Only database {db} was scanned. Add `db = {db}` to a suggested block.");
        tally.add_gap(Gap::Chosen, notice);
    }
    // All sizes are fetched first, so that the progress bar has its full length from the start.
    let mut nodes = Vec::new();
    for node in 0..servers.count() {
        let list = async { databases(&mut servers.connect(node).await?, options.db, tally).await };
        let databases = list.await;
        progress.inc_length(databases.iter().flatten().filter_map(|&(_, keys)| keys).sum());
        nodes.push(databases);
    }
    let mut first_error = None;
    for (node, databases) in nodes.into_iter().enumerate() {
        let result = async {
            let databases = databases?;
            let mut walk = ServerScan::new(servers.connect(node).await?, options);
            tally.begin_node(servers.address(node).to_string());
            for (db, _) in databases {
                walk.run(db, tally, progress).await?;
            }
            anyhow::Ok(())
        };
        let failed = || format!("the scan of {} failed", servers.address(node));
        if let Err(error) = result.await.with_context(failed) {
            tally.add_gap(Gap::Failure, format!("Incomplete: {error:#}."));
            first_error.get_or_insert(error);
        }
    }
    match first_error {
        Some(error) if tally.keys() == 0 => Err(error),
        _ => Ok(()),
    }
}

/// The databases that may hold keys.
async fn databases(
    connection: &mut AdminConnection,
    only: Option<u32>,
    tally: &mut Tally,
) -> anyhow::Result<Vec<Database>> {
    if let Some(db) = only {
        return match size_of_database(connection, db).await? {
            Ok(keys) => Ok(vec![(db, keys)]),
            Err(refusal) => bail!("cannot select database {db}: {refusal}"),
        };
    }
    if let Some(info) = connection.call(&[b"INFO", b"keyspace"]).await?.first().bulk() {
        return Ok(String::from_utf8_lossy(info).lines().filter_map(parse_keyspace_line).collect());
    }
    // Many users may not run INFO, so try each number in turn.
    let mut databases = Vec::new();
    for db in 0..=u16::MAX.into() {
        match size_of_database(connection, db).await? {
            Ok(Some(0)) => {}
            Ok(keys) => databases.push((db, keys)),
            Err(refusal) if !refusal.starts_with("NOPERM") => break,
            Err(_) if db >= USUAL_DATABASES => break,
            Err(refusal) => {
                tally.add_gap(Gap::Keys, format!("Other databases were not scanned: {refusal}."));
            }
        }
    }
    Ok(databases)
}

/// The inner error is the server's refusal of SELECT.
async fn size_of_database(
    connection: &mut AdminConnection,
    db: u32,
) -> anyhow::Result<Result<Option<u64>, String>> {
    if let Err(refusal) = connection.select(db).await? {
        return Ok(Err(refusal));
    }
    let size = connection.call(&[b"DBSIZE"]).await?.first().integer();
    Ok(Ok(size.map(|size| size as u64)))
}

/// Reads `db3:keys=12,expires=0,avg_ttl=0`.
fn parse_keyspace_line(line: &str) -> Option<Database> {
    let (db, figures) = line.strip_prefix("db")?.split_once(":keys=")?;
    Some((db.parse().ok()?, figures.split(',').next()?.parse().ok()))
}
