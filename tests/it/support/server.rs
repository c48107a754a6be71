use std::{
    env, fs,
    ops::{Deref, DerefMut},
    path::PathBuf,
    process::Command,
};

use super::{Process, Rights, Wire, eventually, free_port};

/// On a busy machine any command can take long enough to be reported as slow.
const QUIET_SLOWLOG: &str = "slowlog-log-slower-than 30000000";

/// A real Redis or Valkey on loopback.
pub struct Server {
    process: Process,
    pub port: u16,
    rights: Rights,
}

impl Server {
    /// TEST_SERVER, or else the first server on PATH.
    pub fn binary() -> PathBuf {
        let folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap()).collect();
        let mut on_path = folders
            .iter()
            .flat_map(|folder| [folder.join("redis-server"), folder.join("valkey-server")]);
        let found = env::var_os("TEST_SERVER")
            .map(PathBuf::from)
            .or_else(|| on_path.find(|path| path.is_file()));
        std::path::absolute(
            found.expect("the tests need redis-server or valkey-server: run `make test`"),
        )
        .unwrap()
    }

    /// `config` holds lines of redis.conf.
    pub fn start(config: &[&str]) -> Self {
        Self::start_on(free_port(), config)
    }

    /// With a module that is compiled from this C source.
    pub fn with_module(source: &str, config: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("module.c"), source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-w", "module.c", "-o", "module.so"]);
        assert!(compiler.current_dir(&folder).status().unwrap().success());
        let load = format!("loadmodule {:?}", folder.path().join("module.so"));
        Self::start(&[&[&*load], config].concat())
    }

    pub fn start_on(port: u16, config: &[&str]) -> Self {
        Self::launch(port, config, &[])
    }

    /// `args` follow the configuration file on the command line.
    pub fn launch(port: u16, config: &[&str], args: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rights = Rights::of_this_test();
        let common = format!("port {port}\nbind 127.0.0.1\n{QUIET_SLOWLOG}\n{}", rights.settings());
        let config = format!("{common}{}\n", config.join("\n"));
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let mut command = Command::new(Self::binary());
        command.arg("./redis.conf").args(if args.is_empty() { &["--save", ""] } else { args });
        let mut process = Process::spawn(&mut command, folder);
        eventually("the server is ready", || {
            assert!(!process.has_exited(), "the server did not start");
            ["eady to accept", "Sentinel ID is"].iter().any(|sign| process.log().contains(sign))
        });
        let server = Self { process, port, rights };
        rights.apply_to_users(&server);
        server
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// An operator's connection, which may run any command.
    pub fn connect(&self) -> Wire {
        self.rights.connect_operator(&self.address())
    }

    /// What a client of the proxy would have without it.
    pub fn connect_as_app(&self) -> Wire {
        Wire::connect(&self.address())
    }

    /// Runs one command on a new connection of the operator's.
    pub fn call(&self, line: &str) -> String {
        self.connect().call(line)
    }

    /// A field of INFO, or nothing.
    pub fn info(&self, field: &str) -> String {
        let (info, prefix) = (self.call("INFO everything"), format!("{field}:"));
        info.split('¶').find_map(|line| line.strip_prefix(&prefix)).unwrap_or_default().to_owned()
    }

    /// How often the server has run a command, by its name in lower case.
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}"));
        stats.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse().unwrap())
    }

    /// Valkey reports 7.2.
    pub fn is_at_least(&self, major: u32, minor: u32) -> bool {
        let version: Vec<u32> =
            self.info("redis_version").split('.').map(|part| part.parse().unwrap()).collect();
        version[..2] >= [major, minor][..]
    }
}

impl Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
