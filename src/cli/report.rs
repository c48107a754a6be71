//! `respguard report`: sums up audit logs and MONITOR captures.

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
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::BAD_USAGE;
use crate::{
    config::{Source, is_stdio},
    guard::Action,
    report::{CommandFilter, Damage, Digest, Filter, Format, KeyFilter},
};

/// More damaged lines of one file than this are only counted.
const NAMED_DAMAGE: u64 = 20;

#[derive(clap::Args)]
pub struct ReportFlags {
    /// Audit logs or captures of `redis-cli MONITOR`, gzipped or not; `-` or none reads stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The rules that judge a MONITOR capture
    #[arg(short, long, env = "RESPGUARD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The mildest finding that gives exit code 1
    #[arg(long, value_enum, value_name = "ACTION", default_value = "warn")]
    fail_on: FailOn,
    /// From this time on: 2h (ago), 2027-01-02, '2027-01-02 14:30' (UTC) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    since: Option<SystemTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = "Filters")]
    until: Option<SystemTime>,
    /// Commands of this Redis user
    #[arg(long, help_heading = "Filters")]
    user: Vec<String>,
    /// These commands, or @read, @write or @delete (whatever can make a key go away)
    #[arg(long, value_delimiter = ',', help_heading = "Filters")]
    command: Vec<CommandFilter>,
    /// Commands on keys that match, and flushes
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    key: Vec<OsString>,
    /// The most matching commands to list
    #[arg(long, value_name = "N", default_value_t = 50, help_heading = "Filters")]
    limit: usize,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum FailOn {
    Warn,
    Block,
    Never,
}

pub fn main(flags: ReportFlags) -> anyhow::Result<ExitCode> {
    let ReportFlags { mut files, since, until, .. } = flags;
    if since.zip(until).is_some_and(|(since, until)| since > until) {
        return Ok(bad_usage("--since is later than --until"));
    } else if files.is_empty() && io::stdin().is_terminal() {
        return Ok(bad_usage("name an audit log or a MONITOR capture, or pipe one in"));
    } else if files.is_empty() {
        files.push("-".into());
    }
    let policy = Source { file: flags.config, ..Source::default() }.load()?.policy;
    let keys = flags.key.iter().map(|pattern| KeyFilter::new(pattern.as_bytes())).collect();
    let filter = Filter { since, until, users: flags.user, commands: flags.command, keys };
    let mut digest = Digest::new(policy, filter, flags.limit);
    if let Err(error) = read_all(&files, &mut digest) {
        return Ok(bad_usage(&format!("{error:#}")));
    }

    let mut report = digest.finish();
    report.fail_on = if flags.fail_on == FailOn::Warn { Action::Warn } else { Action::Block };
    let mut out = anstream::stdout().lock();
    report.write(flags.format, &mut out)?;
    out.flush()?;
    Ok(ExitCode::from(u8::from(flags.fail_on != FailOn::Never && report.fails())))
}

fn read_all(paths: &[PathBuf], digest: &mut Digest) -> anyhow::Result<()> {
    let progress = progress_bar(paths);
    let warn = |message: String| progress.suspend(|| anstream::eprintln!("warning: {message}"));
    let mut seen = HashSet::new();
    for path in paths {
        let name = if is_stdio(path) { "stdin".into() } else { path.display().to_string() };
        let cannot_read = || format!("cannot read {name}");
        let input = if is_stdio(path) {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let input = input.with_context(cannot_read)?;
        // `audit.jsonl audit.jsonl*` names one file twice, which must not count twice.
        let metadata = input.metadata().with_context(cannot_read)?;
        if metadata.is_file() && !seen.insert((metadata.dev(), metadata.ino())) {
            continue;
        }
        let mut damaged = 0;
        let records = digest.read(&name, progress.wrap_read(input), |Damage { place, cause }| {
            damaged += 1;
            if damaged <= NAMED_DAMAGE {
                warn(format!("{place}: {cause}"));
            }
        });
        if damaged > NAMED_DAMAGE {
            warn(format!("{name}: {} more damaged lines", damaged - NAMED_DAMAGE));
        }
        if records.with_context(cannot_read)? == 0 {
            warn(format!("{name} holds no records"));
        }
    }
    Ok(())
}

/// Shows only on a terminal.
fn progress_bar(paths: &[PathBuf]) -> ProgressBar {
    let size = |path: &PathBuf| Some(path.metadata().ok().filter(|file| file.is_file())?.len());
    let (bar, template) = match paths.iter().map(size).sum() {
        Some(total) => (ProgressBar::new(total), "{bar:40} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub(super) fn bad_usage(message: &str) -> ExitCode {
    anstream::eprintln!("error: {message}");
    ExitCode::from(BAD_USAGE)
}

pub(super) fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago =
        humantime::parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let completed = ["", "Z", ":00Z", "T00:00:00Z"]
        .iter()
        .find_map(|missing| chrono::DateTime::parse_from_rfc3339(&format!("{text}{missing}")).ok());
    ago.or(completed.map(Into::into))
        .ok_or("write a time as 2h, 2027-01-02, '2027-01-02 14:30' or 2027-01-02T14:30:00+01:00")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_a_zone_is_utc() {
        let midnight = humantime::parse_rfc3339("2027-01-02T00:00:00Z").unwrap();
        for text in
            ["2027-01-02", "2027-01-02 00:00", "2027-01-02T00:00:00", "2027-01-02T01:00:00+01:00"]
        {
            assert_eq!(parse_time(text), Ok(midnight), "{text}");
        }
        assert!(parse_time("01/02/2027").is_err());
    }
}
