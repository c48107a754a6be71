//! Who sent a command.

use std::{fmt, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::printable;
use crate::guard::{Client, fingerprint_of};

/// What an app's connections have in common.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sender {
    #[serde(default)]
    pub service: Option<Arc<str>>,
    #[serde(default)]
    pub endpoint: Option<Arc<str>>,
    pub user: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    pub library: Option<Arc<str>>,
    /// `None` on a Unix socket.
    pub ip: Option<IpAddr>,
}

impl Sender {
    /// Drops what differs between the instances of one service, so that they count as one sender.
    pub fn grouped(self) -> Self {
        match self.service {
            Some(_) => Self { name: None, library: None, ip: None, ..self },
            None => self,
        }
    }

    /// Equal for two clients exactly if their grouped senders are, and made without cloning.
    pub(super) fn group_of(client: &Client) -> impl std::hash::Hash {
        let instance = || (&client.name, &client.library, ip(client));
        (&client.service, &client.endpoint, &client.user, client.service.is_none().then(instance))
    }

    /// The same for all senders of one app: on any endpoint, and for a service under any user.
    pub fn app_id(&self) -> u64 {
        let client = || (&self.user, &self.name, &self.library, self.ip);
        fingerprint_of((&self.service, self.service.is_none().then(client)))
    }

    /// Drops the endpoint and the user where they differ from those of another sender of the app.
    pub fn keep_common(&mut self, other: &Self) {
        self.endpoint.take_if(|endpoint| other.endpoint.as_ref() != Some(endpoint));
        self.user.take_if(|user| other.user.as_ref() != Some(user));
    }

    /// The user, unless it is `default`.
    pub fn named_user(&self) -> Option<&str> {
        self.user.as_deref().filter(|&user| user != "default")
    }
}

impl From<&Client> for Sender {
    fn from(client: &Client) -> Self {
        Self {
            service: client.service.clone(),
            endpoint: client.endpoint.clone(),
            user: client.user.clone(),
            name: client.name.clone(),
            library: client.library.clone(),
            ip: ip(client),
        }
    }
}

/// Displays as `checkout/web-1 (redis-py) as app from 10.0.0.7 on cache`, which is the service, the
/// client's name, its library, user, address and endpoint. Control characters are escaped.
impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.service, &self.name) {
            (Some(service), Some(name)) => write!(f, "{}/{}", printable(service), printable(name))?,
            (Some(name), None) | (None, Some(name)) => write!(f, "{}", printable(name))?,
            (None, None) => f.write_str("a client")?,
        }
        if let Some(library) = &self.library {
            write!(f, " ({})", printable(library))?;
        }
        if let Some(user) = self.named_user() {
            write!(f, " as {}", printable(user))?;
        }
        if let Some(ip) = self.ip {
            write!(f, " from {ip}")?;
        }
        self.endpoint.iter().try_for_each(|endpoint| write!(f, " on {}", printable(endpoint)))
    }
}

pub(super) fn ip(client: &Client) -> Option<IpAddr> {
    client.address.map(|address| address.ip().to_canonical())
}
