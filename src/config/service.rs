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
    let mut services: Vec<Service> = Vec::new();
    top.each("service", |table| {
        let service = service(table, endpoints)?;
        let namesakes = services.iter().filter(|earlier| earlier.name == service.name);
        let mut limits =
            namesakes.filter_map(|earlier| earlier.max_clients.zip(service.max_clients));
        if limits.any(|(earlier, own)| earlier != own) {
            let conflict = Mistake::new("an earlier entry gives this service another max_clients");
            return Err(table.locate("max_clients", conflict.help("its entries share one limit")));
        }
        let owners = Service::owner_of(&service.name, &services).zip(service.owner.clone());
        if owners.is_some_and(|(earlier, own)| earlier != own) {
            let conflict = Mistake::new("an earlier entry gives this service another owner");
            return Err(table.locate("owner", conflict.help("its entries share one owner")));
        }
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
    let everyone = Service {
        name: name.into(),
        matcher: Matcher::default(),
        mode,
        max_clients: None,
        owner: None,
    };
    [everyone].into_iter().chain(services.iter().cloned()).collect()
}

fn service(table: &mut TomlTable, endpoints: &[String]) -> Parsed<Service> {
    let name = table.require("name", units::name)?.into();
    let matcher = matcher::read_sender(table, endpoints)?;
    let mode = table.get("mode", |text| MODES.parse(text))?;
    let max_clients = table.get("max_clients", |text| units::number(text, 1..=1_000_000))?;
    let owner = table.get("owner", units::line)?.map(Into::into);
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
    Ok(Service { name, matcher, mode, max_clients, owner })
}
