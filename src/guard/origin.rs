//! Groups connections by who sends on them.

use std::{fmt, net::IpAddr, sync::Arc};

use super::{client::Client, fingerprint_of};

/// A client's service if it has one, and otherwise its address and user.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Origin {
    Service(Arc<str>),
    /// A Unix socket has no address.
    Host(Option<IpAddr>, Option<Arc<str>>),
}

impl Origin {
    pub fn of(client: &Client) -> Self {
        client.service.clone().map_or_else(|| Self::host_of(client), Self::Service)
    }

    /// Tells the hosts of one service apart.
    pub fn host_of(client: &Client) -> Self {
        Self::Host(ip(client), client.user.clone())
    }

    /// The same for all clients of one origin. It is cheaper than [`of`](Self::of).
    #[inline]
    pub fn fingerprint(client: &Client) -> u64 {
        match &client.service {
            Some(service) => fingerprint_of(service),
            None => fingerprint_of((ip(client), &client.user)),
        }
    }
}

/// Displays as `service shop` or `10.0.0.7 as app`, with control characters escaped.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (ip, user) = match self {
            Self::Service(name) => return write!(f, "service {}", name.escape_debug()),
            Self::Host(ip, user) => (ip, user.as_deref().filter(|&user| user != "default")),
        };
        match ip {
            Some(ip) => write!(f, "{ip}")?,
            None => f.write_str("a Unix socket")?,
        }
        user.map_or(Ok(()), |user| write!(f, " as {}", user.escape_debug()))
    }
}

pub(super) fn ip(client: &Client) -> Option<IpAddr> {
    client.address.map(|address| address.ip().to_canonical())
}
