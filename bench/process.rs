//! Child processes, and what Linux says that a process has used.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::wire::{Batch, Client, TIMEOUT};

/// Pins this process to a core and lifts its limit on open files. Children inherit both.
pub fn prepare(core: usize) -> Result<()> {
    let (core, pid) = (core.to_string(), std::process::id().to_string());
    output(Command::new("taskset").args(["--cpu-list", "--pid", &core, &pid]))?;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

/// Runs a command to its end, and returns all that it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{program} failed: {text}");
    Ok(text)
}

/// A server or a proxy, killed when dropped.
pub struct Process {
    pub address: SocketAddr,
    child: Child,
}

impl Process {
    /// Returns once the server answers `greeting` at the address.
    pub fn start(
        command: &mut Command,
        address: SocketAddr,
        greeting: &[Batch],
        log: &Path,
    ) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let log_file = File::create(log)?;
        command.stdin(Stdio::null()).stdout(log_file.try_clone()?).stderr(log_file);
        let child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let mut process = Self { address, child };

        let deadline = Instant::now() + TIMEOUT;
        while let Err(error) = Client::connect_with(address, greeting) {
            if process.child.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("{program} did not start ({error:#}):\n{}", fs::read_to_string(log)?);
            }
            sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    pub fn usage(&self) -> Usage {
        Usage { pid: self.child.id() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only for a child that has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Clone, Copy)]
pub struct Usage {
    pid: u32,
}

impl Usage {
    pub fn own() -> Self {
        Self { pid: std::process::id() }
    }

    /// Time on a core, in user and kernel mode, summed over the living threads.
    pub fn cpu(self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for task in fs::read_dir(format!("/proc/{}/task", self.pid))? {
            let schedstat = fs::read_to_string(task?.path().join("schedstat"))?;
            nanoseconds += schedstat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    pub fn resident_kib(self) -> Result<f64> {
        self.status_kib("VmRSS:")
    }

    pub fn peak_kib(self) -> Result<f64> {
        self.status_kib("VmHWM:")
    }

    fn status_kib(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let amount = status.split_whitespace().skip_while(|word| *word != field).nth(1);
        Ok(amount.context("the process has ended")?.parse()?)
    }
}
