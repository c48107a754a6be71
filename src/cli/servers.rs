//! What `doctor`, `scan` and `restore` share: the flags that name the servers, and the login.

use std::{env, path::PathBuf};

use super::flags::{PolicyFlags, secret_variable};
use crate::{
    admin::Servers,
    config::{self, Config, ConfigError, Mistake, Topology},
    guard::Credentials,
};

pub const LOGIN_HELP: &str = "The login comes from the URL, or from RESPGUARD_USER and \
    RESPGUARD_PASSWORD, which other users of the machine cannot see.";

/// Not `Debug`, since `upstream` may hold a password.
#[derive(clap::Args)]
pub struct ServerFlags {
    /// Where Redis is, or any node of a cluster: host:port, redis://, rediss:// or unix://
    /// [default: the configuration's, or 127.0.0.1:6379]
    // Parsed later, because clap would print a bad value, password and all.
    #[arg(long, env = "RESPGUARD_UPSTREAM", value_name = "URL", hide_env_values = true)]
    upstream: Option<String>,
    /// The proxy's configuration file, for its upstream, [tls], [sentinel], [cluster] and [[ttl]]
    #[arg(short, long, env = "RESPGUARD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The [[endpoint]] whose servers are meant
    #[arg(long, env = "RESPGUARD_ENDPOINT", value_name = "NAME")]
    endpoint: Option<String>,
    /// Only this database [default: the URL's, or all]
    #[arg(long, value_name = "N")]
    db: Option<u32>,
}

/// The validated flags.
pub struct ServerChoice {
    /// Its first endpoint and policy are the chosen ones.
    pub config: Config,
    /// Empty for the unnamed endpoint.
    pub endpoint: String,
    pub db: Option<u32>,
    login: Option<Credentials>,
}

impl ServerFlags {
    pub fn load(self) -> Result<ServerChoice, ConfigError> {
        let (upstream, url_login) = self.upstream.as_deref().map(config::split_login).unzip();
        let (has_upstream, url_login) = (upstream.is_some(), url_login.unwrap_or_default());
        // Without a file there is no endpoint to look up, and the name only selects undo records.
        let endpoint = self.endpoint.clone().filter(|_| self.config.is_some());
        let flags = PolicyFlags { config: self.config, endpoint, observe: None, service: None };
        let mut source = flags.source();
        source.overrides.upstream = upstream.map(Into::into);
        // Nothing listens, so the upstream may be at any address.
        source.overrides.listen = config::parse_listen("127.0.0.1:0").ok();
        let mut config = source.load()?;

        let has_several = config.server.endpoints.len() > 1;
        let first = &mut config.server.endpoints[0];
        if has_several && first.name.is_some() {
            let mistake = Mistake::new("the configuration has several endpoints");
            return Err(mistake.help("choose one with --endpoint").into());
        } else if has_upstream && matches!(first.topology, Topology::Sentinel(_)) {
            first.topology = Topology::Standalone;
        }
        let endpoint = self.endpoint.or(first.name.as_deref().map(Into::into)).unwrap_or_default();

        // A password that completes the URL's user is not that of the proxy's own login.
        if url_login.user.is_some() && url_login.password.is_none() {
            first.login = None;
        }
        let user = (url_login.user)
            .or_else(|| env::var("RESPGUARD_USER").ok().filter(|user| !user.is_empty()));
        let password = url_login.password.or_else(|| secret_variable("RESPGUARD_PASSWORD"));
        let login = (user.is_some() || password.is_some())
            .then(|| config::credentials(user.as_deref(), &password.unwrap_or_default()));
        Ok(ServerChoice { config, endpoint, db: self.db.or(url_login.db), login })
    }
}

impl ServerChoice {
    pub async fn find_servers(&mut self) -> anyhow::Result<Servers> {
        let server = &self.config.server;
        Servers::find(&server.endpoints[0], server.limits.connect_timeout, self.login.take()).await
    }
}
