use std::{
    env, fs,
    io::{Read, Write},
    net::TcpStream,
    ops::{Deref, DerefMut},
    process::Command,
};

use rustix::process::Signal;

use super::{Process, Server, Wire, eventually};

/// The binary, free of the caller's settings, with the tests' server first on its PATH.
pub fn respguard() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_respguard"));
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("RESPGUARD_")) {
        command.env_remove(name);
    }
    let (server, path) = (Server::binary(), env::var_os("PATH").unwrap());
    let folders = server.parent().map(Into::into).into_iter().chain(env::split_paths(&path));
    command.env("PATH", env::join_paths(folders).unwrap());
    command
}

/// The serving binary, with one worker and a JSON log. Relative paths are in its own folder.
pub struct Proxy {
    process: Process,
    pub address: String,
}

impl Proxy {
    pub fn start(server: &Server, config: &str, args: &[&str]) -> Self {
        Self::launch(config, &[&["--upstream", &server.address()], args].concat())
    }

    /// It listens on a free port, unless `args` say otherwise.
    pub fn launch(config: &str, args: &[&str]) -> Self {
        Self::launch_with(respguard(), config, args)
    }

    pub fn launch_with(mut command: Command, config: &str, args: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("respguard.toml"), config).unwrap();
        command.args(["--config", "respguard.toml", "--log-format", "json"]).args(args);
        command.env("RESPGUARD_LISTEN", "127.0.0.1:0").env("RESPGUARD_WORKERS", "1");
        let mut process = Process::spawn(&mut command, folder);
        eventually("the proxy listens", || {
            assert!(!process.has_exited(), "the proxy did not start");
            process.log().contains("listening on ")
        });
        Self { address: address_after(&process, "listening on "), process }
    }

    pub fn connect(&self) -> Wire {
        Wire::connect(&self.address)
    }

    /// Runs one command on a new connection.
    pub fn call(&self, line: &str) -> String {
        self.connect().call(line)
    }

    /// Replaces the configuration file, and waits until the proxy has adopted it.
    pub fn reload(&self, config: &str) {
        let reloads = || self.log().matches("reloaded the policy").count();
        let before = reloads();
        fs::write(self.path("next.toml"), config).unwrap();
        fs::rename(self.path("next.toml"), self.path("respguard.toml")).unwrap();
        self.signal(Signal::HUP);
        eventually("the policy is reloaded", || reloads() > before);
    }

    /// The log's records of findings so far.
    pub fn findings(&self) -> Vec<serde_json::Value> {
        let log = self.log();
        let records =
            log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        records.filter(|record| record.get("rule").is_some()).collect()
    }

    /// Waits for a finding of this rule, and returns its line of the log.
    #[track_caller]
    pub fn finding(&self, rule: &str) -> String {
        self.logged(&format!("\"rule\":\"{rule}\""))
    }

    /// Needs `--http 127.0.0.1:0`.
    pub fn http_address(&self) -> String {
        address_after(&self.process, "metrics on http://")
    }

    /// The whole HTTP response, head and body.
    pub fn get(&self, path: &str) -> String {
        let (address, mut response) = (self.http_address(), String::new());
        let mut stream = TcpStream::connect(&address).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    pub fn wait_until_ready_is(&self, status: &str) {
        eventually(&format!("/readyz says {status}"), || self.get("/readyz").contains(status));
    }

    /// A series of `/metrics`, named with its labels. A missing one is NaN, which equals nothing.
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.get("/metrics");
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.map_or(f64::NAN, |value| value.parse().unwrap())
    }
}

fn address_after(process: &Process, lead: &str) -> String {
    process.logged(lead).split_once(lead).unwrap().1.split('"').next().unwrap().to_owned()
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Proxy {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
