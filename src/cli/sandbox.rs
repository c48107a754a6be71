//! A throwaway server on a private socket.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, ensure};
use tempfile::TempDir;
use tokio::net::UnixStream;

use crate::config::{Address, ServerConfig, Topology, Upstream};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs the server until its own input closes, which happens however this process ends.
const SUPERVISOR: &str = r#""$@" & read -r _; kill -9 $!; wait; rm -rf "$0""#;

pub struct Sandbox {
    supervisor: Child,
    _folder: TempDir,
}

impl Sandbox {
    /// Starts one if `wanted`, and makes it the only server in `config`.
    pub async fn start_if(wanted: bool, config: &mut ServerConfig) -> anyhow::Result<Option<Self>> {
        if !wanted {
            return Ok(None);
        }
        let server =
            find_server().context("--sandbox needs redis-server or valkey-server on PATH")?;
        let private = fs::Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix("respguard-").permissions(private).tempdir()?;
        let (socket, log) = (folder.path().join("redis.sock"), folder.path().join("log"));
        let supervisor = Command::new("sh")
            .args(["-c", SUPERVISOR])
            .args([folder.path(), &server])
            .args(["--port", "0", "--save", "", "--unixsocket"])
            .arg(&socket)
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(fs::File::create(&log)?)
            .stderr(Stdio::null())
            // Ctrl-C must not take the server away while clients drain.
            .process_group(0)
            .spawn()?;
        for endpoint in &mut config.endpoints {
            endpoint.upstream = Upstream { address: Address::Unix(socket.clone()), tls: false };
            endpoint.topology = Topology::Standalone;
            endpoint.login = None;
        }
        let (sandbox, start) = (Self { supervisor, _folder: folder }, Instant::now());
        while UnixStream::connect(&socket).await.is_err() {
            ensure!(
                start.elapsed() < STARTUP_TIMEOUT,
                "{} did not start:\n{}",
                server.display(),
                fs::read_to_string(&log)?
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(Some(sandbox))
    }
}

impl Drop for Sandbox {
    /// Waiting closes the supervisor's input first.
    fn drop(&mut self) {
        _ = self.supervisor.wait();
    }
}

fn find_server() -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let candidates = env::split_paths(&path)
        .flat_map(|folder| [folder.join("redis-server"), folder.join("valkey-server")]);
    candidates.filter(|server| server.is_file()).find_map(|server| std::path::absolute(server).ok())
}
