//! `respguard run`: runs a command against the proxy, and reports what it did wrong.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, IsTerminal, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{ExitCode, ExitStatus, Stdio},
    sync::atomic::Ordering::Relaxed,
};

use anyhow::{Context as _, bail};
use clap::{Args, ValueEnum};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use secrecy::ExposeSecret;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};
use tracing::Level;
use tracing_subscriber::filter::Targets;

use super::{flags::ServeFlags, sandbox::Sandbox, signals::Signals};
use crate::{
    config::{Address, UrlLogin},
    guard::Action,
    observe::{
        FINDINGS_TARGET,
        report::{Format, Report},
    },
    proxy::Proxy,
};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    flags: ServeFlags,

    /// The mildest finding that fails the run; a rewrite counts as a warning
    #[arg(long, value_name = "ACTION", default_value = "block", ignore_case = true)]
    fail_on: FailOn,

    /// Also write the report here: .json, .xml (JUnit), .html or .txt
    #[arg(long, value_name = "FILE", value_parser = report_file)]
    report: Option<(PathBuf, Format)>,

    /// What to run. It finds the proxy in REDIS_URL, REDIS_HOST and REDIS_PORT
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(ValueEnum, Clone, Copy)]
enum FailOn {
    Warn,
    Block,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(mut args: RunArgs) -> anyhow::Result<ExitCode> {
    let mut login = args.flags.take_url_login();
    if args.flags.sandbox {
        // It has no users, and would refuse the login that was meant for another server.
        (login.user, login.password) = (None, None);
    }
    args.flags.listen.get_or_insert(Address::Tcp { host: "127.0.0.1".into(), port: 0 });
    let mut config = args.flags.source().load()?;
    // The command is a plain local client, whatever stands in front of the proxy in production.
    (config.server.proxy_protocol, config.server.tls.identity) = (false, None);
    // The report at the end says it better than a log mixed into the command's output.
    args.flags.init_logging(
        Targets::new().with_default(Level::WARN).with_target(FINDINGS_TARGET, Level::ERROR),
    );
    let mut signals = Signals::catch()?;
    let _sandbox = Sandbox::start_if(args.flags.sandbox, &mut config.server).await?;

    let proxy = Proxy::start(config, None).await?;
    let observatory = proxy.observatory().clone();
    let status = supervise(&args.command, proxy.address(), &login, &mut signals).await;
    proxy.stop(true, async { _ = signals.next().await }).await;
    let status = status?;

    let mut report = Report::from_findings(observatory.findings.snapshot());
    report.fail_on = if let FailOn::Warn = args.fail_on { Action::Warn } else { Action::Block };
    if observatory.health.connections_accepted.load(Relaxed) == 0 {
        let loud = anstyle::AnsiColor::Yellow.on_default().bold();
        anstream::eprintln!(
            "\n{loud}WARNING: no client connected to respguard, so this run proves nothing.{loud:#}\n\
             Have the command read REDIS_URL, or REDIS_HOST and REDIS_PORT."
        );
    } else {
        eprintln!();
        report.write(Format::Text, &mut anstream::stderr())?;
    }
    let mut fails = report.fails();
    if let Some((path, format)) = &args.report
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

/// Runs the command to its end, passing signals on.
async fn supervise(
    words: &[OsString],
    proxy: &Address,
    login: &UrlLogin,
    signals: &mut Signals,
) -> anyhow::Result<ExitStatus> {
    let Address::Tcp { host, port } = proxy else {
        bail!("`run` needs a TCP address to listen on, not {proxy}")
    };
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("REDIS_HOST", host).env("REDIS_PORT", port.to_string());
    command.env("REDIS_URL", url(proxy, login));
    // A group of its own lets us end all that it starts, but would cut it off from a terminal.
    let group = (!io::stdin().is_terminal()).then(Group::start).transpose()?;
    if let Some(group) = &group {
        command.process_group(group.id().as_raw_pid());
    }
    let mut hangups = signal(SignalKind::hangup())?;
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    let pid = child
        .id()
        .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        .context("the command has no process id")?;
    loop {
        let signal = tokio::select! {
            status = child.wait() => return Ok(status?),
            signal = signals.next() => signal,
            _ = hangups.recv() => Signal::HUP,
        };
        _ = match &group {
            Some(group) => kill_process_group(group.id(), signal),
            // The terminal has sent it Ctrl-C already, and a second one often means "skip the clean-up".
            None if signal == Signal::INT => continue,
            None => kill_process(pid, signal),
        };
    }
}

/// A process group whose members are killed when this is dropped, or when this process dies.
struct Group {
    leader: std::process::Child,
}

impl Group {
    const LEADER: &str = "trap '' HUP INT TERM; read -r _; kill -9 0";

    fn start() -> anyhow::Result<Self> {
        let mut leader = std::process::Command::new("sh");
        leader.args(["-c", Self::LEADER]).stdin(Stdio::piped()).process_group(0);
        Ok(Self { leader: leader.spawn().context("cannot run sh")? })
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.leader)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        _ = kill_process_group(self.id(), Signal::KILL);
        _ = self.leader.wait();
    }
}

fn url(proxy: &Address, login: &UrlLogin) -> String {
    let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let user = login.user.as_deref().map(encode).unwrap_or_default();
    let who = match &login.password {
        Some(password) => format!("{user}:{}@", encode(password.expose_secret())),
        None if user.is_empty() => user,
        None => format!("{user}@"),
    };
    format!("redis://{who}{proxy}{}", login.db.map(|db| format!("/{db}")).unwrap_or_default())
}

fn save(report: &Report, path: &Path, format: Format) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    report.write(format, &mut anstream::StripStream::new(&mut file as &mut dyn Write))?;
    file.flush()
}

fn report_file(path: &str) -> Result<(PathBuf, Format), &'static str> {
    let format = Format::from_extension(path.as_ref())
        .ok_or("the name must end in .json, .xml, .html or .txt")?;
    Ok((path.into(), format))
}
