//! `respguard run`: runs a command against the proxy, and reports what it did wrong.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::atomic::Ordering::Relaxed,
    time::SystemTime,
};

use clap::Args;
use tracing::Level;
use tracing_subscriber::filter::Targets;

use super::{
    child::supervise, drills::DrillCounts, flags::ServeFlags, log::Log, parse::parse_baseline,
    sandbox::Sandbox, signals::Signals,
};
use crate::{
    config::Address,
    guard::ExceptionUses,
    observe::Telemetry,
    proxy::{FINDINGS_TARGET, Proxy},
    report::{
        Baseline, FailOn, NamedCount, Period, Report, ReportFormat, Run, Totals, style::CAUTION,
    },
};

/// With a client name for each test, the usual limit would hide a new finding among "(others)".
const FINDINGS_PER_RULE: usize = 20_000;

#[derive(Args)]
#[command(mut_arg("listen", |listen| listen.help("Where to listen [default: a free port of 127.0.0.1]")))]
pub struct RunFlags {
    #[command(flatten)]
    serve: ServeFlags,

    /// The mildest finding that fails the run; a rewrite counts as a warning
    #[arg(long, value_name = "ACTION", default_value = "block", ignore_case = true)]
    #[arg(default_value_if("raise", "true", "warn"))]
    fail_on: FailOn,

    /// Answer each command that gives a new finding with an error, for a stack trace; implies
    /// --fail-on warn
    #[arg(long)]
    raise: bool,

    /// Also write the report here: .json, .xml (JUnit), .html or .txt
    #[arg(long, value_name = "FILE", value_parser = report_file)]
    report: Option<(PathBuf, ReportFormat)>,

    /// An earlier --report in JSON; only findings that it lacks fail the run
    #[arg(long, value_name = "FILE", value_parser = parse_baseline)]
    baseline: Option<Baseline>,

    /// What to run. It finds the proxy in REDIS_URL, REDIS_HOST and REDIS_PORT
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(mut flags: RunFlags) -> anyhow::Result<ExitCode> {
    let mut login = flags.serve.take_url_login();
    if flags.serve.sandbox {
        // It has no users, and would refuse the login that was meant for another server.
        (login.user, login.password) = (None, None);
    }
    flags.serve.listen.get_or_insert(Address::Tcp { host: "127.0.0.1".into(), port: 0 });
    let mut config = flags.serve.source().load()?;
    // The command is a plain local client, even if production uses TLS or the PROXY protocol.
    config.server.endpoints.truncate(1);
    config.server.fleet = None;
    let endpoint = &mut config.server.endpoints[0];
    (endpoint.proxy_protocol, endpoint.tls.identity) = (false, None);
    // Findings go in the report at the end, and not in the middle of the command's output.
    let _log = Log::start(
        flags.serve.log_format,
        Targets::new().with_default(Level::WARN).with_target(FINDINGS_TARGET, Level::ERROR),
    );
    let mut signals = Signals::catch()?;
    let _sandbox = Sandbox::start_if(flags.serve.sandbox, &mut config.server).await?;

    if flags.raise {
        let baseline = flags.baseline.clone().unwrap_or_default();
        config.policy.raise = Some(baseline.raise_new(FINDINGS_PER_RULE));
    }
    let started = SystemTime::now();
    let exception_uses = config.policy.exception_uses();
    let drills = DrillCounts::of(&config.policy);
    let proxy = Proxy::start(config, None).await?;
    let telemetry = proxy.telemetry().clone();
    telemetry.findings.raise_limit(FINDINGS_PER_RULE);
    let status = supervise(&flags.command, proxy.address(), &login, &mut signals).await;
    proxy.stop(true, async { _ = signals.next().await }).await;
    let status = status?;
    let exit_code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;

    let mut report = report_of(&telemetry, &exception_uses, started);
    report.run = Some(Run { command: start_of(&flags.command), exit_code });
    report.fail_on = flags.fail_on;
    if let Some(baseline) = flags.baseline {
        baseline.apply(&mut report);
    }
    anstream::eprintln!();
    if report.saw_no_client() {
        anstream::eprintln!("{CAUTION}WARNING: no client connected to respguard.{CAUTION:#}");
    }
    report.write(ReportFormat::Text, &mut anstream::stderr())?;
    drills.print();
    let mut fails = report.fails();
    if let Some((path, format)) = &flags.report
        && let Err(error) = save(&report, path, *format)
    {
        anstream::eprintln!("error: cannot write {}: {error}", path.display());
        fails = true;
    }
    Ok(ExitCode::from(if exit_code == 0 { u8::from(fails) } else { exit_code }))
}

fn report_of(telemetry: &Telemetry, exceptions: &ExceptionUses, started: SystemTime) -> Report {
    let counters = telemetry.traffic.totals();
    let (used, unused): (Vec<_>, Vec<_>) = exceptions.counts().partition(|&(_, count)| count > 0);
    let traffic = Totals {
        commands: counters.commands.iter().sum(),
        errors: counters.error_replies,
        connections: telemetry.health.connections_accepted.load(Relaxed),
        period: Some(Period { first: started, last: SystemTime::now() }),
        exceptions_used: used.into_iter().map(|(name, count)| NamedCount { name, count }).collect(),
        ..Totals::default()
    };
    Report {
        traffic: Some(traffic),
        unused_exceptions: unused.into_iter().map(|(name, _)| name).collect(),
        ..Report::from_findings(telemetry.findings.snapshot())
    }
}

/// The program and its script, module or subcommand. Later words may be passwords or values.
fn start_of(command: &[OsString]) -> String {
    let mut words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let is_name = |word: &str| {
        !word.starts_with('-') && word.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c))
    };
    let shown = match &words[..] {
        [_, flag, module, ..] if flag == "-m" && is_name(module) => 3,
        [_, name, ..] if is_name(name) => 2,
        _ => 1,
    };
    if words.len() > shown {
        words.splice(shown.., ["...".into()]);
    }
    words.join(" ")
}

fn save(report: &Report, path: &Path, format: ReportFormat) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    report.write(format, &mut anstream::StripStream::new(&mut file as &mut dyn Write))?;
    file.flush()
}

fn report_file(path: &str) -> Result<(PathBuf, ReportFormat), &'static str> {
    let format = ReportFormat::from_extension(path.as_ref())
        .ok_or("the name must end in .json, .xml, .html or .txt")?;
    Ok((path.into(), format))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_shows_no_argument_that_may_be_a_secret() {
        for (command, shown) in [
            ("npm test", "npm test"),
            ("python -m pytest -x", "python -m pytest ..."),
            ("redis-cli -a secret PING", "redis-cli ..."),
            ("env TOKEN=secret make", "env ..."),
            ("./check redis://app:secret@db", "./check ..."),
        ] {
            assert_eq!(start_of(&Vec::from_iter(command.split(' ').map(Into::into))), shown);
        }
    }
}
