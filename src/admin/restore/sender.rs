//! Who a record says wrote a key.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use crate::{report::style::quoted, undo::Record};

/// The same for all connections that the filters cannot tell apart.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordedSender {
    service: Vec<u8>,
    user: Vec<u8>,
    name: Vec<u8>,
    ip: Option<IpAddr>,
}

impl RecordedSender {
    pub fn of(record: &Record) -> Self {
        let Record { service, user, name, .. } = *record;
        Self { service: service.into(), user: user.into(), name: name.into(), ip: ip_of(record) }
    }
}

/// Displays as `service shop, user app, client web-1, from 10.0.0.7`, without what is unknown.
impl fmt::Display for RecordedSender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names = [("service", &self.service), ("user", &self.user), ("client", &self.name)];
        let names = names.into_iter().filter(|(_, text)| !text.is_empty());
        let parts: Vec<_> = (names.map(|(label, text)| format!("{label} {}", quoted(text))))
            .chain(self.ip.map(|ip| format!("from {ip}")))
            .collect();
        f.write_str(&if parts.is_empty() { "an unknown sender".into() } else { parts.join(", ") })
    }
}

pub(super) fn ip_of(record: &Record) -> Option<IpAddr> {
    let address: SocketAddr = str::from_utf8(record.address).ok()?.parse().ok()?;
    Some(address.ip().to_canonical())
}
