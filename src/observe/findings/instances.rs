//! How often each instance of a service has caused a finding.

use std::{net::IpAddr, sync::Arc, time::SystemTime};

use foldhash::HashMap;

use super::finding::{Finding, add_example};
use crate::{
    guard::{Client, fingerprint_of},
    observe::sender::ip,
};

/// Past these numbers, the half of the instances that was seen longest ago is forgotten.
const MAX_PER_FINDING: usize = 1000;
pub(super) const MAX_IN_TABLE: usize = 50_000;

/// By a fingerprint of the client name and the address.
#[derive(Debug, Default)]
pub(super) struct Instances(HashMap<u64, Instance>);

#[derive(Debug)]
struct Instance {
    name: Option<Arc<str>>,
    ip: Option<IpAddr>,
    count: u64,
    first: SystemTime,
    last: SystemTime,
}

impl Instances {
    /// Returns whether the instance is new.
    pub fn count(&mut self, client: &Client, time: SystemTime) -> bool {
        let id = fingerprint_of((&client.name, ip(client)));
        if let Some(known) = self.0.get_mut(&id) {
            (known.count, known.last) = (known.count + 1, time);
            return false;
        }
        if self.0.len() >= MAX_PER_FINDING {
            forget_older_half(vec![self]);
        }
        let name = client.name.clone();
        self.0.insert(id, Instance { name, ip: ip(client), count: 1, first: time, last: time });
        true
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn merge(&mut self, other: Self) {
        for (id, mut instance) in other.0 {
            if let Some(known) = self.0.remove(&id) {
                instance.count += known.count;
                instance.first = instance.first.min(known.first);
                instance.last = instance.last.max(known.last);
            }
            self.0.insert(id, instance);
        }
    }

    /// The name of each instance, or else its address, and when it was last seen.
    pub fn names(&self) -> impl Iterator<Item = (SystemTime, String)> {
        let name =
            |it: &Instance| it.name.as_deref().map(Into::into).or(it.ip.map(|ip| ip.to_string()));
        self.0.values().filter_map(move |it| Some((it.last, name(it)?)))
    }

    /// The part of `finding` that came from the instances with this name or address.
    pub fn narrow(&self, finding: &Finding, client: &str) -> Option<Finding> {
        let meant = || self.0.values().filter(|it| is_client(client, it.name.as_deref(), it.ip));
        let mut part = Finding {
            first: meant().map(|it| it.first).min()?,
            last: meant().map(|it| it.last).max()?,
            count: meant().map(|it| it.count).sum(),
            addresses: Vec::new(),
            client_names: Vec::new(),
            ..finding.clone()
        };
        for instance in meant() {
            instance.ip.iter().for_each(|ip| add_example(&mut part.addresses, ip));
            instance.name.iter().for_each(|name| add_example(&mut part.client_names, name));
        }
        Some(part)
    }
}

/// Whether `client`, as a filter gives it, is this name or this address.
pub fn is_client(client: &str, name: Option<&str>, ip: Option<IpAddr>) -> bool {
    name == Some(client) || client.parse().is_ok_and(|wanted| ip == Some(wanted))
}

pub(super) fn forget_older_half(all: Vec<&mut Instances>) {
    let mut times: Vec<_> = all.iter().flat_map(|it| it.0.values()).map(|it| it.last).collect();
    times.sort_unstable();
    let Some(&median) = times.get(times.len() / 2) else { return };
    all.into_iter().for_each(|instances| instances.0.retain(|_, it| it.last > median));
}
