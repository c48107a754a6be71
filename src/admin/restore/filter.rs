//! Selects the copies that a restore is about.

use ipnet::IpNet;

use super::sender::ip_of;
use crate::{
    guard::{Glob, any_of},
    undo::{ANY_DB, Kind, Record},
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
    /// A record passes if any of the writes that it stands for may.
    pub(super) fn passes_apart_from_endpoint(&self, record: &Record) -> bool {
        self.since.is_none_or(|since| record.last_time() >= since)
            && self.until.is_none_or(|until| record.time <= until)
            && (record.kind == Kind::Outage
                || (self.passes_key(record) && self.passes_sender(record)))
    }

    fn passes_key(&self, record: &Record) -> bool {
        let matches = |glob: &Glob| match record.kind {
            Kind::PrefixGap => glob.may_match_after(record.key),
            _ => glob.matches(record.key),
        };
        self.db.is_none_or(|db| record.db == db || record.db == ANY_DB)
            && any_of(&self.keys, matches)
    }

    fn passes_sender(&self, record: &Record) -> bool {
        any_of(&self.users, |user| user.as_bytes() == record.user)
            && any_of(&self.clients, |glob| glob.matches(record.name))
            && any_of(&self.addresses, |net| ip_of(record).is_some_and(|ip| net.contains(&ip)))
            && any_of(&self.services, |service| service.as_bytes() == record.service)
    }
}
