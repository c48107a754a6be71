//! The command that `respguard run` runs: its environment, its signals and its end.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::CommandExt,
    process::{ExitStatus, Stdio},
};

use anyhow::{Context as _, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use secrecy::ExposeSecret;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::signals::Signals;
use crate::config::{Address, UrlLogin};

/// Runs the command to its end, passing signals on.
pub async fn supervise(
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
    // A process group lets us end all of the command's children, but would detach it from a
    // terminal.
    let group = (!io::stdin().is_terminal()).then(ProcessGroup::start).transpose()?;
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
            // The terminal has sent it Ctrl-C already, and a second one often means "skip the
            // clean-up".
            None if signal == Signal::INT => continue,
            None => kill_process(pid, signal),
        };
    }
}

/// A process group whose members are killed when this is dropped, or when this process dies.
struct ProcessGroup {
    leader: std::process::Child,
}

impl ProcessGroup {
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

impl Drop for ProcessGroup {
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
