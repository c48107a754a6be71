//! The flags and variables that override the configuration file.

use std::{net::SocketAddr, path::PathBuf};

use clap::{Args, builder::BoolishValueParser};
use secrecy::SecretString;

use super::log::LogFormat;
use crate::{
    config::{self, Address, Drills, Overrides, Source, UrlLogin},
    guard::Mode,
};

/// Not `Debug`, since `upstream` may hold a password.
#[derive(Args, Clone)]
pub struct ServeFlags {
    #[command(flatten)]
    pub policy: PolicyFlags,

    /// Where apps connect: host:port or unix:///path [default: 127.0.0.1:6380]
    #[arg(long, env = "RESPGUARD_LISTEN", value_name = "ADDR", value_parser = config::parse_listen)]
    pub listen: Option<Address>,

    /// Where Redis is: host:port, redis://, rediss:// or unix:// [default: 127.0.0.1:6379]
    // Parsed later, because clap would print a bad value, password and all.
    #[arg(long, env = "RESPGUARD_UPSTREAM", value_name = "URL", hide_env_values = true)]
    pub upstream: Option<String>,

    /// Start a throwaway Redis or Valkey from PATH as the upstream, and stop it on exit
    #[arg(long, env = "RESPGUARD_SANDBOX", value_parser = BoolishValueParser::new())]
    pub sandbox: bool,

    /// Accept the configuration's drills, which inject faults; not for production
    #[arg(long, env = "RESPGUARD_DRILLS", value_parser = BoolishValueParser::new())]
    pub drills: bool,

    /// Decides which commands a drill's `chance` picks [default: random]
    #[arg(long, env = "RESPGUARD_SEED", value_name = "N")]
    pub seed: Option<u32>,

    /// Threads that serve clients [default: one for each core, at most 4]
    #[arg(long, env = "RESPGUARD_WORKERS", value_name = "N", value_parser = config::units::workers)]
    pub workers: Option<usize>,

    /// Record commands in this file as JSON lines; `-` is stdout
    #[arg(long, env = "RESPGUARD_AUDIT", value_name = "FILE")]
    pub audit: Option<PathBuf>,

    /// Serve the dashboard, metrics and health checks here; off loopback, set RESPGUARD_HTTP_TOKEN
    #[arg(long, env = "RESPGUARD_HTTP", value_name = "ADDR", value_parser = config::parse_http)]
    pub http: Option<SocketAddr>,

    /// Refuse other hosts while a local upstream needs no password [default: true]
    #[arg(long, env = "RESPGUARD_PROTECTED_MODE", value_name = "BOOL")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub protected_mode: Option<bool>,

    /// Share the port with another respguard, so that one can take over from the other
    #[arg(long, env = "RESPGUARD_REUSE_PORT", value_name = "BOOL")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub reuse_port: Option<bool>,

    /// How the log on stderr is written
    #[arg(long, env = "RESPGUARD_LOG_FORMAT", value_name = "FORMAT", ignore_case = true)]
    #[arg(default_value = "text")]
    pub log_format: LogFormat,
}

/// The flags that decide verdicts.
#[derive(Args, Debug, Clone)]
pub struct PolicyFlags {
    /// The configuration file; without one the default rules apply
    #[arg(short, long, env = "RESPGUARD_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Change and refuse nothing; report what would have happened
    #[arg(long, env = "RESPGUARD_OBSERVE", value_name = "BOOL")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub observe: Option<bool>,

    /// Count every client as this service, as in a sidecar
    #[arg(long, env = "RESPGUARD_SERVICE", value_name = "NAME", value_parser = config::units::name)]
    pub service: Option<String>,

    /// Use only this [[endpoint]] of the configuration file
    #[arg(long, env = "RESPGUARD_ENDPOINT", value_name = "NAME")]
    pub endpoint: Option<String>,
}

impl ServeFlags {
    pub fn source(&self) -> Source {
        let Source { file, overrides } = self.policy.source();
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..)).into();
        let overrides = Overrides {
            drills: if self.drills { Drills::Injected { seed } } else { Drills::Refused },
            listen: self.listen.clone(),
            upstream: self.upstream.clone().map(Into::into),
            sandbox: self.sandbox,
            workers: self.workers,
            protected_mode: self.protected_mode,
            reuse_port: self.reuse_port,
            audit: self.audit.clone(),
            http: self.http,
            memory_limit: config::memory_limit(),
            ..overrides
        };
        Source { file, overrides }
    }

    /// Takes the user, password and database out of `--upstream`, to be given to a client.
    pub fn take_url_login(&mut self) -> UrlLogin {
        let (server, login) = self.upstream.as_deref().map(config::split_login).unzip();
        self.upstream = server;
        login.unwrap_or_default()
    }
}

impl PolicyFlags {
    pub fn source(&self) -> Source {
        let overrides = Overrides {
            mode: self.observe.map(|observe| if observe { Mode::Observe } else { Mode::Enforce }),
            service: self.service.clone(),
            endpoint: self.endpoint.clone(),
            http_token: secret_variable("RESPGUARD_HTTP_TOKEN"),
            passwords: password_variables(),
            ..Overrides::default()
        };
        Source { file: self.config.clone(), overrides }
    }
}

/// Secrets have no flag, since every user of the machine can read a command line.
pub(super) fn secret_variable(name: &str) -> Option<SecretString> {
    std::env::var(name).ok().filter(|value| !value.is_empty()).map(Into::into)
}

fn password_variables() -> Vec<(String, SecretString)> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| name.starts_with("RESPGUARD_"))
        .filter(|name| name.contains("_PASSWORD") || name.starts_with("RESPGUARD_USER"))
        .filter_map(|name| secret_variable(&name).map(|password| (name, password)))
        .collect()
}
