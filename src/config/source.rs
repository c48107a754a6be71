//! Where a configuration comes from: a file, and the flags and variables that override it.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use super::{
    Config, ConfigError, EndpointConfig, Mistake, Overrides, endpoint, outline, policy, server,
    service,
    table::{self, Parsed},
    team,
};
use crate::guard::Policy;

#[derive(Debug, Default, Clone)]
pub struct Source {
    pub file: Option<PathBuf>,
    pub overrides: Overrides,
}

impl Source {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.parse(&self.read()?)
    }

    /// Loads the configuration as if the file held `text`.
    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let path = self.file.as_deref().unwrap_or(Path::new("configuration"));
        let folder = path.parent().unwrap_or(Path::new(""));
        let overrides = &self.overrides;
        let config = table::read_document(text, |top| {
            let endpoint::Endpoints { served, names } = endpoint::read(top, overrides, folder)?;
            let server = server::read(top, served, overrides, folder)?;
            let services = service::read(top, overrides, &names)?;
            let team_rules = team::read(top, overrides.drills, &names)?;
            let mut policy_of = |endpoint: &EndpointConfig| {
                let policy = policy::read(top, overrides.mode, &team_rules, &names, endpoint)?;
                let mut policy = policy.with_services(services.clone());
                // Sidecars that share a file share a hash, whatever their services are called.
                policy.hash = outline::hash(&policy);
                policy.drill_seed = overrides.drills.seed();
                set_clock(&policy);
                Ok(match &overrides.service {
                    Some(name) => policy.with_services(service::name_every_client(name, &services)),
                    None => policy,
                })
            };
            let policy = policy_of(&server.endpoints[0])?;
            let other_policies =
                server.endpoints[1..].iter().map(policy_of).collect::<Parsed<_>>()?;
            Ok(Config { server, policy, other_policies })
        });
        config.map_err(|mistake| mistake.in_file(path, text))
    }

    /// The file's text, which is empty if there is no file.
    pub fn read(&self) -> Result<String, ConfigError> {
        let Some(path) = &self.file else { return Ok(String::new()) };
        read_text(path).map_err(|error| {
            Mistake::new(format!("cannot read {}: {error}", path.display())).into()
        })
    }
}

/// Sets the policy's clock by the system's.
pub fn set_clock(policy: &Policy) {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    policy.clock.set(Instant::now(), since_epoch.as_millis() as i64);
}

fn read_text(path: &Path) -> io::Result<String> {
    const LARGEST: u64 = 16 << 20;
    let mut file = File::open(path)?.take(LARGEST + 1);
    let text = io::read_to_string(&mut file)?;
    if file.limit() == 0 { Err(io::Error::other("it is larger than 16mb")) } else { Ok(text) }
}
