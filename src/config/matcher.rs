//! Reads the fields that `[[allow]]` and `[[rule]]` share.

use std::net::IpAddr;

use hex::FromHex;
use ipnet::IpNet;

use super::{
    Mistake,
    table::{Parsed, Table},
    units,
};
use crate::{
    command::{self, COMMANDS},
    guard::{CommandPattern, Glob, Matcher, Sha},
};

/// `endpoints` are the names that the file defines.
pub fn read(entry: &mut Table, endpoints: &[String]) -> Parsed<Matcher> {
    Ok(Matcher {
        commands: entry.list("command", command)?,
        keys: entry.list("key", glob)?,
        dbs: entry.list("db", units::database)?,
        scripts: entry.list("script", sha)?,
        services: entry.list("service", units::name)?,
        ..read_sender(entry, endpoints)?
    })
}

/// Reads the fields that describe a connection, which are all that a `[[service]]` may use.
pub fn read_sender(entry: &mut Table, endpoints: &[String]) -> Parsed<Matcher> {
    Ok(Matcher {
        users: entry.list("user", units::line)?,
        clients: entry.list("client", glob)?,
        addresses: entry.list("addr", network)?,
        endpoints: entry.list("endpoint", |text| units::defined("endpoint", text, endpoints))?,
        ..Matcher::default()
    })
}

impl Matcher {
    /// Each field that is set, as in `command FLUSHDB or FLUSHALL`.
    pub fn conditions(&self) -> Vec<String> {
        fn field(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Option<String> {
            let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
            (!values.is_empty()).then(|| format!("{name} {}", values.join(" or ")))
        }
        let fields = [
            field("command", &self.commands),
            field("key", &self.keys),
            field("db", &self.dbs),
            field("user", &self.users),
            field("client", &self.clients),
            field("addr", &self.addresses),
            field("service", &self.services),
            field("endpoint", &self.endpoints),
            field("script", self.scripts.iter().map(hex::encode)),
        ];
        fields.into_iter().flatten().collect()
    }
}

pub fn glob(text: &str) -> Parsed<Glob> {
    Ok(Glob::new(text))
}

/// Only a dotted name may be missing from the table, or a misspelt one would silently match nothing.
fn command(text: &str) -> Parsed<CommandPattern> {
    let name = text.trim();
    if name.starts_with('@') {
        let writes = units::choose("class", name, &[("@read", false), ("@write", true)])?;
        return Ok(if writes { CommandPattern::Writes } else { CommandPattern::Reads });
    }
    let is_in_module =
        name.contains('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    match command::find(name) {
        Some(spec) => Ok(CommandPattern::Known(spec)),
        None if is_in_module => Ok(CommandPattern::Other(name.to_ascii_uppercase())),
        None if name.contains([',', '*']) => Err(Mistake::new("expected the name of one command")
            .help(r#"write several as a list, such as ["DEL", "UNLINK"]"#)),
        None => Err(Mistake::unknown("command", name, COMMANDS[1..].iter().map(|spec| spec.name))
            .or_help("name a Redis command, a module's such as JSON.SET, @read or @write")),
    }
}

fn network(text: &str) -> Parsed<IpNet> {
    let text = text.trim();
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network
        .map_err(|_| Mistake::new(r#"expected an IP address or a network, such as "10.0.0.0/8""#))
}

fn sha(text: &str) -> Parsed<Sha> {
    Sha::from_hex(text.trim()).map_err(|_| Mistake::new("expected a script's SHA: 40 hex digits"))
}
