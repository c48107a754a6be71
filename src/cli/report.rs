//! `respguard report`: sums up, searches and verifies audit logs and MONITOR captures.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, Write},
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::PathBuf,
    process::ExitCode,
    time::SystemTime,
};

use anyhow::Context;
use indicatif::ProgressBar;
use ipnet::IpNet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    page::progress_bar,
    parse::{bad_usage, check_period, parse_baseline, parse_time},
};
use crate::{
    audit::SealKey,
    command,
    config::{Source, is_stdio, parse_network},
    guard::{CommandPattern, Glob, Matcher},
    report::{
        Baseline, DamagedLine, Digest, FailOn, Filter, LogReader, ReportFormat, Verifier,
        sort_oldest_first, write_json,
    },
};

/// A file's damaged lines beyond this number are counted, but not listed.
const MAX_DAMAGE_WARNINGS: u64 = 20;
const DEFAULT_LIMIT: usize = 50;

#[derive(clap::Args)]
pub struct ReportFlags {
    /// Audit logs or captures of `redis-cli MONITOR`, gzipped or not; `-` or none reads stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "text")]
    format: ReportFormat,
    /// Show what this policy would change in a log, or judge a MONITOR capture with it
    #[arg(short, long, env = "RESPGUARD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The mildest finding that gives exit code 1
    #[arg(long, value_enum, value_name = "ACTION", default_value = "warn", ignore_case = true)]
    fail_on: FailOn,
    /// An earlier report in JSON; only findings that it lacks give exit code 1
    #[arg(long, value_name = "FILE", value_parser = parse_baseline)]
    baseline: Option<Baseline>,
    /// Check the log's seals instead, and give exit code 1 if it was edited
    #[arg(long, conflicts_with_all = ["FilterFlags", "baseline"])]
    verify: bool,
    /// The key that sealed the log [default: the configuration's]; repeat it for earlier keys
    #[arg(long, value_name = "FILE", requires = "verify")]
    key_file: Vec<PathBuf>,
    #[command(flatten)]
    filter: FilterFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct FilterFlags {
    /// From this time on: 2h (ago), 2027-01-02, '2027-01-02 14:30' (UTC) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Commands of this service
    #[arg(long, value_name = "NAME")]
    service: Vec<String>,
    /// Commands that came through this endpoint
    #[arg(long, value_name = "NAME")]
    endpoint: Vec<String>,
    /// Commands of this Redis user
    #[arg(long)]
    user: Vec<String>,
    /// Commands of clients whose name matches
    #[arg(long, value_name = "GLOB")]
    client: Vec<OsString>,
    /// Commands from this address or network
    #[arg(long, visible_alias = "address", value_name = "IP[/BITS]", value_parser = parse_network)]
    addr: Vec<IpNet>,
    /// Commands in this database, and those that reach every database
    #[arg(long, value_name = "N", value_delimiter = ',')]
    db: Vec<u32>,
    /// Commands on which this rule acted, or for which an exception to it was used
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    rule: Vec<String>,
    /// These commands, or @read (can return a value), @write or @delete (can remove a key)
    #[arg(long, value_delimiter = ',', value_parser = parse_command)]
    command: Vec<CommandPattern>,
    /// Commands on keys that match, and flushes
    #[arg(long, value_name = "GLOB")]
    key: Vec<OsString>,
    /// The most matching commands to list [default: 50, or none with only a time filter]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

pub fn run(mut flags: ReportFlags) -> anyhow::Result<ExitCode> {
    check_period(flags.filter.since, flags.filter.until)?;
    if flags.files.is_empty() && io::stdin().is_terminal() {
        return Err(bad_usage("name an audit log or a MONITOR capture, or pipe one in"));
    } else if flags.files.is_empty() {
        flags.files.push("-".into());
    }
    let source = Source { file: flags.config.take(), ..Source::default() };
    if flags.verify { verify(flags, &source) } else { summarise(flags, &source) }
}

fn summarise(flags: ReportFlags, source: &Source) -> anyhow::Result<ExitCode> {
    let (limit, filter) = (flags.filter.limit, Filter::from(flags.filter));
    let limit = limit.or(filter.picks_commands().then_some(DEFAULT_LIMIT));
    // The file may be a pipe, which can be read only once.
    let text = source.read()?;
    let mut digest = Digest::new(source.parse(&text)?.policy, filter, limit);
    if source.file.is_some() {
        let config = source.parse(&text)?;
        let names =
            config.server.endpoints.iter().map(|endpoint| endpoint.name.as_deref().map(Into::into));
        digest.judge_under(
            names.zip([config.policy].into_iter().chain(config.other_policies)).collect(),
        );
    }
    read_all(&flags.files, &mut digest).map_err(|error| bad_usage(format!("{error:#}")))?;

    let mut report = digest.finish();
    report.fail_on = flags.fail_on;
    if let Some(baseline) = flags.baseline {
        baseline.apply(&mut report);
    }
    let mut out = anstream::stdout().lock();
    report.write(flags.format, &mut out)?;
    out.flush()?;
    Ok(ExitCode::from(u8::from(report.fails())))
}

fn verify(mut flags: ReportFlags, source: &Source) -> anyhow::Result<ExitCode> {
    if !matches!(flags.format, ReportFormat::Text | ReportFormat::Json) {
        return Err(bad_usage("--verify prints text or JSON"));
    } else if flags.key_file.is_empty() {
        flags.key_file.extend(source.load()?.server.audit.and_then(|audit| audit.key_file));
    }
    let read = || {
        let keys = flags.key_file.iter().map(|path| SealKey::read(path));
        let mut verifier = Verifier::new(keys.collect::<Result<_, _>>()?);
        read_all(&flags.files, &mut verifier).map(|()| verifier.finish())
    };
    let verification = read().map_err(|error| bad_usage(format!("{error:#}")))?;
    let mut out = anstream::stdout().lock();
    match flags.format {
        ReportFormat::Json => write_json(&verification, &mut out)?,
        _ => verification.write_text(&mut out)?,
    }
    out.flush()?;
    Ok(ExitCode::from(u8::from(!verification.intact)))
}

impl From<FilterFlags> for Filter {
    fn from(flags: FilterFlags) -> Self {
        let globs =
            |texts: Vec<OsString>| texts.iter().map(|it| Glob::new(it.as_bytes())).collect();
        let matcher = Matcher {
            services: flags.service,
            endpoints: flags.endpoint,
            users: flags.user,
            clients: globs(flags.client),
            addresses: flags.addr,
            dbs: flags.db,
            commands: flags.command,
            keys: globs(flags.key),
            ..Matcher::default()
        };
        Self { since: flags.since, until: flags.until, rules: flags.rule, matcher }
    }
}

/// Takes any name, since a log may hold commands that the table lacks.
fn parse_command(text: &str) -> Result<CommandPattern, &'static str> {
    Ok(match text.trim().to_ascii_uppercase().as_str() {
        "@READ" => CommandPattern::Reads,
        "@WRITE" => CommandPattern::Writes,
        "@DELETE" => CommandPattern::Deletes,
        group if group.starts_with('@') => return Err("the groups are @read, @write and @delete"),
        name => {
            command::find(name).map_or(CommandPattern::Other(name.into()), CommandPattern::Known)
        }
    })
}

/// Opens every file before reading any, since a running proxy renames them when it rotates.
fn open_all(paths: &[PathBuf]) -> anyhow::Result<Vec<(String, File)>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for path in paths {
        let (name, file) = match is_stdio(path) {
            true => ("stdin".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
            false => (path.display().to_string(), File::open(path)),
        };
        let file = file.with_context(|| format!("cannot read {name}"))?;
        // `audit.jsonl audit.jsonl*` names one file twice, which must not count twice.
        let metadata = file.metadata()?;
        if !metadata.is_file() || seen.insert((metadata.dev(), metadata.ino())) {
            files.push((name, file));
        }
    }
    Ok(sort_oldest_first(files))
}

fn read_all(paths: &[PathBuf], reader: &mut impl LogReader) -> anyhow::Result<()> {
    let progress = reading_progress(paths);
    let warn = |message: String| progress.suspend(|| anstream::eprintln!("warning: {message}"));
    for (name, input) in open_all(paths)? {
        let mut damaged = 0;
        let records =
            reader.read(&name, progress.wrap_read(input), |DamagedLine { place, cause }| {
                damaged += 1;
                if damaged <= MAX_DAMAGE_WARNINGS {
                    warn(format!("{place}: {cause}"));
                }
            });
        if damaged > MAX_DAMAGE_WARNINGS {
            warn(format!("{name}: {} more damaged lines", damaged - MAX_DAMAGE_WARNINGS));
        }
        if records.with_context(|| format!("cannot read {name}"))? == 0 {
            warn(format!("{name} holds no records"));
        }
    }
    Ok(())
}

fn reading_progress(paths: &[PathBuf]) -> ProgressBar {
    let size = |path: &PathBuf| Some(path.metadata().ok().filter(|file| file.is_file())?.len());
    let Some(total) = paths.iter().map(size).sum() else {
        return progress_bar("{spinner} {bytes} read");
    };
    let progress = progress_bar("{bar:40} {bytes} of {total_bytes}, {eta} left");
    progress.set_length(total);
    progress
}
