//! Rules that delay, a rule's own mode, `max_clients` and drills.

mod delay;
mod drills;
mod max_clients;
mod modes;

use crate::support::*;

/// A connection with this name, which the server has confirmed.
fn named(proxy: &Proxy, name: &str) -> Wire {
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("CLIENT SETNAME {name}")), "+OK¶");
    client
}

/// The service `search`, for the clients of that name, with these further fields.
fn search_service(fields: &str) -> String {
    format!("[[service]]\nname = 'search'\nclient = 'search'\n{fields}\n")
}

/// The records of a stopped proxy's `audit.jsonl` that have this field.
fn audited(proxy: &Proxy, field: &str) -> Vec<serde_json::Value> {
    let log = std::fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
    let records = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    records.filter(|record| record.get(field).is_some()).collect()
}
