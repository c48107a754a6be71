//! Starts a contender in front of a new server.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::contender::Contender;
use crate::process::{Process, free_address};
use crate::scenario::Work;
use crate::traffic::{KEY_PREFIX, PASSWORD};
use crate::wire::{Batch, Client};

#[derive(clap::Args)]
#[command(next_help_heading = "Programs")]
pub struct Programs {
    /// The Redis or Valkey server
    #[arg(long, value_name = "PATH", env = "TEST_SERVER", default_value = "redis-server")]
    pub server: PathBuf,
    /// The respguard to measure
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_respguard"))]
    pub respguard: PathBuf,
    /// twemproxy, under its program's name
    #[arg(long, value_name = "PATH", default_value = "nutcracker")]
    pub nutcracker: PathBuf,
    /// HAProxy, which relays TCP and reads no command
    #[arg(long, value_name = "PATH", default_value = "haproxy")]
    pub haproxy: PathBuf,
    /// A built predixy; without one it is left out
    #[arg(long, value_name = "PATH")]
    pub predixy: Option<PathBuf>,
}

/// A new server with a contender in front of it. Dropping it ends both.
pub struct Setup {
    pub proxy: Option<Process>,
    pub server: Process,
    /// A direct connection, for loading data and reading the server's statistics.
    pub admin: redis::Connection,
    /// The fleet's store, whose CPU is not counted.
    _store: Option<Process>,
    monitor: Option<JoinHandle<io::Result<u64>>>,
    folder: TempDir,
}

impl Setup {
    pub fn start(contender: Contender, work: Work, programs: &Programs) -> Result<Self> {
        // Under target/, since /tmp may be in memory, which would make the audit log look faster.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let server = start_server(&programs.server, work, folder.path())?;
        let login = if work.logs_in() { format!(":{PASSWORD}@") } else { String::new() };
        let url = format!("redis://{login}{}/{}", server.address, u8::from(work.logs_in()));
        let mut admin = redis::Client::open(url)?.get_connection()?;
        if matches!(contender, Contender::FewRights | Contender::Deployed) {
            let mut setup = redis::pipe();
            setup.cmd("ACL").arg(&["SETUSER", "operator", "on", "nopass", "~*", "+@all"]);
            setup.cmd("AUTH").arg(&["operator", "any"]);
            setup.cmd("ACL").arg(&["SETUSER", "default", "-@dangerous"]).exec(&mut admin)?;
        }
        let store = (contender == Contender::Deployed)
            .then(|| start_server(&programs.server, work, folder.path()))
            .transpose()?;
        let servers = (server.address, store.as_ref().map(|store| store.address));
        let proxy = start_proxy(contender, work, programs, servers, folder.path())?;
        let monitor = (contender == Contender::Monitor)
            .then(|| start_monitor(server.address, folder.path()))
            .transpose()?;
        Ok(Self { proxy, server, admin, _store: store, monitor, folder })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.proxy.as_ref().unwrap_or(&self.server).address
    }

    /// Fails if nothing was recorded, since the figures would then be too good.
    pub fn confirm_recording(&self, contender: Contender) -> Result<()> {
        ensure!(!self.monitor.as_ref().is_some_and(JoinHandle::is_finished), "MONITOR stopped");
        if matches!(contender, Contender::Monitor | Contender::Audit | Contender::Deployed) {
            let files = fs::read_dir(self.folder.path().join(RECORDS))?;
            let bytes = files.map(|file| Ok(file?.metadata()?.len())).sum::<io::Result<u64>>()?;
            ensure!(bytes > 0, "nothing was recorded");
        }
        Ok(())
    }
}

const RECORDS: &str = "records";

fn start_server(program: &Path, work: Work, folder: &Path) -> Result<Process> {
    let address = free_address()?;
    let mut command = Command::new(program);
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""]);
    if work.logs_in() {
        command.args(["--requirepass", PASSWORD]);
    }
    Process::start(
        command.arg("--dir").arg(folder),
        address,
        &work.greeting(),
        &folder.join("server.log"),
    )
}

fn start_proxy(
    contender: Contender,
    work: Work,
    programs: &Programs,
    (server, store): (SocketAddr, Option<SocketAddr>),
    folder: &Path,
) -> Result<Option<Process>> {
    let (listen, config, log) = (free_address()?, folder.join("proxy"), folder.join("proxy.log"));
    let mut command;
    let settings = match contender {
        Contender::Direct | Contender::Monitor => return Ok(None),
        Contender::Twemproxy => {
            command = Command::new(&programs.nutcracker);
            command.args(["--stats-addr", "127.0.0.1", "--stats-port"]);
            command.arg(free_address()?.port().to_string());
            // Each message takes a whole buffer, and the wrong size doubles or triples the CPU.
            command.args(["--mbuf-size", if work.has_large_messages() { "16384" } else { "512" }]);
            command.arg("--output").arg(&log).arg("--conf-file");
            twemproxy_settings(listen, server)
        }
        Contender::Predixy => {
            command = Command::new(programs.predixy.as_ref().context("--predixy is not set")?);
            predixy_settings(listen, server, work.logs_in())
        }
        Contender::Haproxy => {
            command = Command::new(&programs.haproxy);
            command.args(["-db", "-f"]);
            haproxy_settings(listen, server)
        }
        _ => {
            command = Command::new(&programs.respguard);
            // A RESPGUARD_* variable of the caller's would override the file.
            for (name, _) in std::env::vars_os() {
                if name.as_encoded_bytes().starts_with(b"RESPGUARD_") {
                    command.env_remove(name);
                }
            }
            command.arg("--config");
            let common = format!("listen = '{listen}'\nupstream = '{server}'\nworkers = 1\n");
            common + &respguard_extras(contender, store, folder)?
        }
    };
    fs::write(&config, settings)?;
    Process::start(command.arg(&config), listen, &work.greeting(), &log).map(Some)
}

/// The thread ends when the server does.
fn start_monitor(server: SocketAddr, folder: &Path) -> Result<JoinHandle<io::Result<u64>>> {
    let mut client = Client::connect(server)?;
    client.exchange(&Batch::of(&["MONITOR"], "+OK\r\n"))?;
    let mut feed = io::BufReader::with_capacity(64 << 10, client.into_stream());
    let mut capture = File::create(record_path(folder)?)?;
    Ok(thread::spawn(move || io::copy(&mut feed, &mut capture)))
}

fn record_path(folder: &Path) -> Result<PathBuf> {
    let records = folder.join(RECORDS);
    fs::create_dir(&records)?;
    Ok(records.join("commands"))
}

fn respguard_extras(
    contender: Contender,
    store: Option<SocketAddr>,
    folder: &Path,
) -> Result<String> {
    let policy = |prefix: &str| format!("[[ttl]]\nprefix = '{prefix}'\nttl = '1h'\n");
    let rule = |number: usize| {
        let selector = format!("command = 'GET'\nkey = 'cache:item{number}:*'");
        format!("[[rule]]\nid = 'r{number}'\naction = 'block'\nmessage = 'No.'\n{selector}\n")
    };
    Ok(match contender {
        Contender::ShareOff => "share = 'off'\n".to_owned(),
        Contender::OneRule => rule(0),
        Contender::ThousandRules => (0..1000).map(rule).collect(),
        Contender::OnePolicy => policy(KEY_PREFIX),
        Contender::ThousandPolicies => {
            let others = (1..1000).map(|number| policy(&format!("cache:item{number}:")));
            others.chain([policy(KEY_PREFIX)]).collect()
        }
        Contender::OtherPolicy => policy("cache:other:"),
        Contender::Audit => {
            format!("[audit]\nlevel = 'all'\npath = '{}'\n", record_path(folder)?.display())
        }
        Contender::Deployed => format!(
            "{}[audit]\nlevel = 'writes'\npath = '{}'\n[http]\nlisten = '{}'\n[fleet]\nstore = 'redis://{}'\n",
            policy(KEY_PREFIX),
            record_path(folder)?.display(),
            free_address()?,
            store.context("there is no store")?,
        ),
        _ => String::new(),
    })
}

fn twemproxy_settings(listen: SocketAddr, server: SocketAddr) -> String {
    format!("bench:\n  listen: {listen}\n  redis: true\n  servers:\n    - {server}:1\n")
}

fn predixy_settings(listen: SocketAddr, server: SocketAddr, logs_in: bool) -> String {
    let if_login = |text: String| if logs_in { text } else { String::new() };
    let clients = if_login(format!("Authority {{\nAuth {PASSWORD} {{\nMode admin\n}}\n}}"));
    let pool = if_login(format!("Password {PASSWORD}\nDatabases 2"));
    format!(
        "Bind {listen}
        WorkerThreads 1
        LogVerbSample 0
        LogDebugSample 0
        LogInfoSample 0
        {clients}
        StandaloneServerPool {{
            {pool}
            RefreshMethod fixed
            Group bench {{
                + {server}
            }}
        }}\n"
    )
}

fn haproxy_settings(listen: SocketAddr, server: SocketAddr) -> String {
    format!(
        "global
            nbthread 1
            maxconn 5100
        listen bench
            mode tcp
            bind {listen}
            timeout connect 10s
            timeout client 1h
            timeout server 1h
            server redis {server}\n"
    )
}
