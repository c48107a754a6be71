//! `respguard run`: runs a command against the proxy, and reports what it did wrong.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::atomic::Ordering::Relaxed,
};

use clap::Args;
use tracing::Level;
use tracing_subscriber::filter::Targets;

use super::{
    child::supervise, flags::ServeFlags, log::Log, parse::parse_baseline, sandbox::Sandbox,
    signals::Signals,
};
use crate::{
    config::Address,
    proxy::{FINDINGS_TARGET, Proxy},
    report::{Baseline, FailOn, Report, ReportFormat, style::CAUTION},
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
    fail_on: FailOn,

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
    let endpoint = &mut config.server.endpoints[0];
    (endpoint.proxy_protocol, endpoint.tls.identity) = (false, None);
    // Findings go in the report at the end, and not in the middle of the command's output.
    let _log = Log::start(
        flags.serve.log_format,
        Targets::new().with_default(Level::WARN).with_target(FINDINGS_TARGET, Level::ERROR),
    );
    let mut signals = Signals::catch()?;
    let _sandbox = Sandbox::start_if(flags.serve.sandbox, &mut config.server).await?;

    let exception_uses = config.policy.exception_uses();
    let proxy = Proxy::start(config, None).await?;
    let telemetry = proxy.telemetry().clone();
    telemetry.findings.raise_limit(FINDINGS_PER_RULE);
    let status = supervise(&flags.command, proxy.address(), &login, &mut signals).await;
    proxy.stop(true, async { _ = signals.next().await }).await;
    let status = status?;

    let mut report = Report::from_findings(telemetry.findings.snapshot());
    report.fail_on = flags.fail_on;
    report.unused_exceptions = exception_uses.unused();
    if let Some(baseline) = flags.baseline {
        baseline.apply(&mut report);
    }
    if telemetry.health.connections_accepted.load(Relaxed) == 0 {
        anstream::eprintln!(
            "\n{CAUTION}WARNING: no client connected to respguard, so this run proves nothing.{CAUTION:#}\n\
             Have the command read REDIS_URL, or REDIS_HOST and REDIS_PORT."
        );
    } else {
        anstream::eprintln!();
        report.write(ReportFormat::Text, &mut anstream::stderr())?;
    }
    let mut fails = report.fails();
    if let Some((path, format)) = &flags.report
        && let Err(error) = save(&report, path, *format)
    {
        anstream::eprintln!("error: cannot write {}: {error}", path.display());
        fails = true;
    }
    Ok(match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => ExitCode::from(u8::from(fails)),
        code => ExitCode::from(code.unwrap_or(1) as u8),
    })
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
