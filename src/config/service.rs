//! Reads the `[[service]]` entries.

use super::{
    Mistake, Overrides, matcher,
    table::{Parsed, TomlTable},
    units::{self, MODES},
};
use crate::guard::{Matcher, Mode, Service};

pub fn read(
    top: &mut TomlTable,
    overrides: &Overrides,
    endpoints: &[String],
) -> Parsed<Vec<Service>> {
    let mut services = Vec::new();
    top.each("service", |table| {
        let service = service(table, endpoints)?;
        // `--observe` applies to every client.
        let mode = service.mode.filter(|_| overrides.mode.is_none());
        services.push(Service { mode, ..service });
        Ok(())
    })?;
    Ok(services)
}

/// Puts a service that matches every client first. It has the mode of the entry with its name.
pub fn name_every_client(name: &str, services: &[Service]) -> Vec<Service> {
    let mode = services.iter().find(|entry| *entry.name == *name).and_then(|entry| entry.mode);
    let everyone = Service { name: name.into(), matcher: Matcher::default(), mode };
    [everyone].into_iter().chain(services.iter().cloned()).collect()
}

fn service(table: &mut TomlTable, endpoints: &[String]) -> Parsed<Service> {
    let name = table.require("name", units::name)?.into();
    let matcher = matcher::read_sender(table, endpoints)?;
    let mode = table.get("mode", |text| MODES.parse(text))?;
    table.reject_unknown_fields()?;
    if matcher.conditions().is_empty() {
        let unconditional = Mistake::new("this service has no condition")
            .help("add user, addr, client or endpoint; --service names every client");
        return Err(table.locate("name", unconditional));
    }
    let is_verified = !matcher.users.is_empty() || !matcher.addresses.is_empty();
    if mode == Some(Mode::Observe) && !matcher.clients.is_empty() && !is_verified {
        let unverified = Mistake::new("any client could take this name and switch the rules off")
            .help("add `user` or `addr`, which a client cannot choose");
        return Err(table.locate("mode", unverified));
    }
    Ok(Service { name, matcher, mode })
}
