//! Finds the `[[service]]` that a client belongs to.

use std::sync::Arc;

use crate::guard::{Client, Matcher, Mode};

#[derive(Debug, Clone)]
pub struct Service {
    pub name: Arc<str>,
    pub matcher: Matcher,
    /// Replaces the policy's mode for this service's clients.
    pub mode: Option<Mode>,
    /// It holds for all entries with this name together.
    pub max_clients: Option<u32>,
    /// Who gets the alerts about all entries with this name.
    pub owner: Option<Arc<str>>,
}

impl Service {
    pub fn owner_of(name: &str, services: &[Self]) -> Option<Arc<str>> {
        services.iter().filter(|it| *it.name == *name).find_map(|it| it.owner.clone())
    }
}

pub(super) fn max_clients(services: &[Service], client: &Client) -> Option<u32> {
    let name = client.service.as_ref()?;
    services.iter().filter(|service| service.name == *name).find_map(|service| service.max_clients)
}

/// Gives the client the first service that matches it, and its mode.
pub(super) fn assign(services: &[Service], client: &mut Client) {
    let found = services.iter().find(|service| service.matcher.matches_client(client, false));
    let (name, mode) = (found.map(|service| service.name.clone()), mode_of(services, client));
    if (&name, mode) != (&client.service, client.mode) {
        (client.service, client.mode) = (name, mode);
        client.revision += 1;
    }
}

fn mode_of(services: &[Service], client: &Client) -> Option<Mode> {
    // A name alone must not lead a client past the service that would have set its mode.
    let mut deciding = services
        .iter()
        .filter(|service| service.mode.is_some() || service.matcher.clients.is_empty());
    // A client whose user is unknown may belong to a service that enforces.
    let matches = |service: &&Service| {
        service.matcher.matches_client(client, service.mode == Some(Mode::Enforce))
    };
    deciding.find(matches)?.mode
}
