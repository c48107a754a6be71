//! What is known about the client that sent a command.

use std::{net::SocketAddr, sync::Arc};

use secrecy::{ExposeSecret, SecretSlice};

#[derive(Debug, Clone)]
pub struct Client {
    /// The connection's number within this process.
    pub id: u64,
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// As Redis confirmed it; `None` where a reply that would tell was never seen.
    pub user: Option<Arc<str>>,
    /// As Redis confirmed it; `None` likewise, and after a SELECT that waits in a transaction.
    pub db: Option<u32>,
    /// Set by the client with CLIENT SETNAME, and not verified.
    pub name: Option<Arc<str>>,
    /// Set by the client with CLIENT SETINFO, and not verified.
    pub library: Option<Arc<str>>,
    /// The `[[endpoint]]` that it connected to, if that has a name.
    pub endpoint: Option<Arc<str>>,
    /// Tells the nodes of a cluster apart. It is 0 where there is one server.
    pub node: u64,
    /// The `[[service]]` that it belongs to.
    pub service: Option<Arc<str>>,
    /// Its service's mode, if that has one.
    pub mode: Option<Mode>,
    /// Goes up whenever one of the fields above changes.
    pub revision: u32,
    /// The policy and the revision for which `service` and `mode` were last worked out.
    pub identified: (u32, u32),
    /// A `[[rule]]` may match its commands.
    pub has_team_rules: bool,
    /// Its service has `max_clients`, and does not count it yet.
    pub awaits_admission: bool,
    pub credentials: Option<Arc<Credentials>>,
    /// It has sent RESET and no login since, and so has lost any that a certificate gave it.
    pub was_reset: bool,
    /// The server has answered NOAUTH, or may: no reply has shown yet that the client is let in.
    pub may_lack_login: bool,
    pub in_transaction: bool,
    pub watching: bool,
    pub replies: Replies,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Enforce,
    /// Change nothing; report what would have happened.
    Observe,
}

/// A login that Redis accepted, kept so that the proxy never acts with other rights than the client's.
#[derive(Debug)]
pub struct Credentials {
    pub user: Box<[u8]>,
    pub password: SecretSlice<u8>,
    /// Some servers take AUTH only with a password alone.
    pub names_user: bool,
}

impl Credentials {
    pub fn auth_command(&self) -> Vec<&[u8]> {
        let user = self.names_user.then_some(&*self.user);
        [&b"AUTH"[..]].into_iter().chain(user).chain([self.password.expose_secret()]).collect()
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.user == other.user && self.password.expose_secret() == other.password.expose_secret()
    }
}

/// Whether the proxy will see, and recognise, the reply to the command at hand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replies {
    Counted,
    /// After MONITOR and the like, replies are relayed as they come.
    Uncounted,
}

impl Client {
    pub fn new(id: u64, address: Option<SocketAddr>) -> Self {
        Self {
            id,
            address,
            user: Some("default".into()),
            db: Some(0),
            name: None,
            library: None,
            endpoint: None,
            node: 0,
            service: None,
            mode: None,
            may_lack_login: false,
            revision: 0,
            identified: (0, 0),
            has_team_rules: true,
            awaits_admission: false,
            credentials: None,
            was_reset: false,
            in_transaction: false,
            watching: false,
            replies: Replies::Counted,
        }
    }
}
