//! The settings from flags and variables, which override those of the file.

use std::{net::SocketAddr, path::PathBuf};

use secrecy::SecretString;

use super::Address;
use crate::guard::Mode;

/// What becomes of the drills in the file.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Drills {
    /// They are valid and inject nothing, as for a subcommand that serves no client.
    #[default]
    Idle,
    Refused,
    Injected {
        seed: u64,
    },
}

impl Drills {
    pub fn seed(self) -> Option<u64> {
        if let Self::Injected { seed } = self { Some(seed) } else { None }
    }
}

#[derive(Debug, Default, Clone)]
pub struct Overrides {
    /// The one `[[endpoint]]` to use.
    pub endpoint: Option<String>,
    /// The service that every client belongs to.
    pub service: Option<String>,
    pub listen: Option<Address>,
    /// As it was typed, which may be with a password.
    pub upstream: Option<SecretString>,
    /// A throwaway server will take the upstream's place.
    pub sandbox: bool,
    pub mode: Option<Mode>,
    pub drills: Drills,
    pub workers: Option<usize>,
    pub protected_mode: Option<bool>,
    pub reuse_port: Option<bool>,
    pub audit: Option<PathBuf>,
    pub http: Option<SocketAddr>,
    pub http_token: Option<SecretString>,
    /// The variables that hold passwords, or the user of the proxy's own login, by name.
    pub passwords: Vec<(String, SecretString)>,
    /// The most memory that the process may use, from which the default buffer limits follow.
    pub memory_limit: Option<u64>,
}
