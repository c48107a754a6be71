//! Selects the copies that a restore is about.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::{
    guard::{Glob, any_of},
    undo::Record,
};

/// Passes a copy if every field that is set has a value that matches.
#[derive(Debug, Default, Clone)]
pub struct CopyFilter {
    /// Only this endpoint's copies belong on the servers. Empty is the unnamed endpoint.
    pub endpoint: String,
    /// In Unix milliseconds.
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub db: Option<u32>,
    pub keys: Vec<Glob>,
    pub users: Vec<String>,
    pub clients: Vec<Glob>,
    pub addresses: Vec<IpNet>,
    pub services: Vec<String>,
}

impl CopyFilter {
    pub(super) fn passes_apart_from_endpoint(&self, record: &Record) -> bool {
        self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time <= until)
            && self.db.is_none_or(|db| db == record.db)
            && any_of(&self.keys, |glob| glob.matches(record.key))
            && any_of(&self.users, |user| user.as_bytes() == record.user)
            && any_of(&self.clients, |glob| glob.matches(record.name))
            && any_of(&self.addresses, |net| {
                ip_of(record.address).is_some_and(|ip| net.contains(&ip))
            })
            && any_of(&self.services, |service| service.as_bytes() == record.service)
    }
}

fn ip_of(address: &[u8]) -> Option<IpAddr> {
    let address: SocketAddr = str::from_utf8(address).ok()?.parse().ok()?;
    Some(address.ip().to_canonical())
}
