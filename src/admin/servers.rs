//! Finds an endpoint's servers and logs in to them: one server, the primary that the Sentinels
//! name, or every primary of a cluster.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use redis_protocol::{redis_keyslot, resp2::types::Resp2Frame};

use super::connection::AdminConnection;
use crate::{
    config::{Address, EndpointConfig, Topology, Upstream},
    guard::Credentials,
    proxy::{Dialer, InternalConnection, Refused, Tls, field},
    resp::Reply,
};

/// Long enough for a large RESTORE, or for a server that is busy during an incident.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const SLOTS: usize = 16384;

pub struct Servers {
    dialer: Dialer,
    login: Option<Credentials>,
    /// Other methods name a server by its index here.
    nodes: Vec<Upstream>,
    /// The node of each slot. Empty unless the servers are a cluster.
    slots: Vec<usize>,
}

/// Where a cluster node has sent a command.
pub struct Redirection {
    pub node: usize,
    /// The slot is being migrated, so the command needs ASKING before it.
    pub is_ask: bool,
}

impl Servers {
    /// A cluster is recognised without a `[cluster]` section.
    pub async fn find(
        endpoint: &EndpointConfig,
        connect_timeout: Duration,
        login: Option<Credentials>,
    ) -> anyhow::Result<Self> {
        // The certificate that the proxy shows its clients is not needed, and may be unreadable.
        let mut endpoint = endpoint.clone();
        (endpoint.tls.identity, endpoint.tls.client_ca) = (None, None);
        let dialer = Dialer::new(Arc::new(Tls::load(&endpoint)?), connect_timeout);
        let seed = match &endpoint.topology {
            Topology::Sentinel(config) => dialer
                .sentinel_primary(config, endpoint.upstream.tls)
                .await
                .with_context(|| format!("cannot find the primary {:?}", config.primary))?,
            _ => endpoint.upstream.clone(),
        };
        let mut servers = Self { dialer, login, nodes: vec![seed.clone()], slots: Vec::new() };
        let mut connection = servers.connect_as(&seed, servers.login.as_ref()).await?;
        let address = &seed.address;
        let hello =
            connection.ask(&[b"HELLO"]).await.map_err(|error| connection_error(error, address))?;
        ensure!(
            !hello.as_str().is_some_and(|error| error.starts_with("NOAUTH")),
            "{address} needs a login; set RESPGUARD_PASSWORD, and RESPGUARD_USER if need be"
        );
        match field(&hello, "mode").and_then(Resp2Frame::as_str) {
            Some("sentinel") => {
                bail!("{address} is a Sentinel; give --config a file with a [sentinel] section")
            }
            Some("cluster") => {}
            None if matches!(endpoint.topology, Topology::Cluster(_)) => {}
            _ => return Ok(servers),
        }
        if let Topology::Cluster(config) = &endpoint.topology
            && let Some(login) = &config.login
        {
            connection = servers.connect_as(&seed, Some(login)).await?;
        }
        let listing = connection.require(&[b"CLUSTER", b"SLOTS"]).await.map_err(Into::into);
        listing
            .and_then(|listing| servers.learn_slots(Reply::new(&listing)))
            .with_context(|| format!("CLUSTER SLOTS does not list the nodes of {address}"))?;
        Ok(servers)
    }

    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.to_string()).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn address(&self, node: usize) -> &Address {
        &self.nodes[node].address
    }

    pub(super) async fn connect(&self, node: usize) -> anyhow::Result<AdminConnection> {
        self.connect_with(node, self.login()).await
    }

    pub(super) async fn connect_with(
        &self,
        node: usize,
        login: Option<&Credentials>,
    ) -> anyhow::Result<AdminConnection> {
        self.connect_as(&self.nodes[node], login).await.map(AdminConnection::new)
    }

    pub(super) fn login(&self) -> Option<&Credentials> {
        self.login.as_ref()
    }

    pub(super) fn is_cluster(&self) -> bool {
        !self.slots.is_empty()
    }

    pub(super) fn node_of(&self, key: &[u8]) -> usize {
        if self.slots.is_empty() { 0 } else { self.slots[usize::from(redis_keyslot(key))] }
    }

    /// Reads a MOVED or ASK error that `node` gave, and remembers a slot that has moved.
    pub(super) fn follow(&mut self, node: usize, error: Reply) -> Option<Redirection> {
        let mut words = str::from_utf8(error.bytes()).ok()?.split_ascii_whitespace();
        let is_ask = match words.next()? {
            "-ASK" => true,
            "-MOVED" => false,
            _ => return None,
        };
        let slot = words.next()?.parse().ok().filter(|&slot: &usize| slot < self.slots.len())?;
        let (host, port) = words.next()?.rsplit_once(':')?;
        let node = self.add_node(&self.nodes[node].clone(), host, port.parse().ok()?);
        if !is_ask {
            self.slots[slot] = node;
        }
        Some(Redirection { node, is_ask })
    }

    async fn connect_as(
        &self,
        server: &Upstream,
        login: Option<&Credentials>,
    ) -> anyhow::Result<InternalConnection> {
        let connection = InternalConnection::open(&self.dialer, server, login).await;
        Ok(connection
            .map_err(|error| connection_error(error, &server.address))?
            .with_timeout(REPLY_TIMEOUT))
    }

    /// Replaces the seed, which may be a replica, with the primaries.
    fn learn_slots(&mut self, listing: Reply) -> anyhow::Result<()> {
        let seed = self.nodes.remove(0);
        self.slots = vec![0; SLOTS];
        let mut learn = |range: Reply| {
            let mut range = range.elements();
            let mut slot = || usize::try_from(range.next()?.integer()?).ok();
            let slots = slot()?..=slot()?;
            let mut primary = range.next()?.elements();
            let host = str::from_utf8(primary.next()?.bulk().unwrap_or_default()).ok()?;
            let node = self.add_node(&seed, host, primary.next()?.integer()?.try_into().ok()?);
            self.slots.get_mut(slots).map(|slots| slots.fill(node))
        };
        listing.elements().try_for_each(&mut learn).context("the reply cannot be read")?;
        ensure!(!self.nodes.is_empty(), "no node has slots");
        Ok(())
    }

    /// A node that is named without a host is on the host of the node that named it.
    fn add_node(&mut self, named_by: &Upstream, host: &str, port: u16) -> usize {
        let host = match (host, &named_by.address) {
            ("" | "?", Address::Tcp { host, .. }) => host.clone(),
            ("" | "?", Address::Unix(_)) => "localhost".into(),
            _ => host.into(),
        };
        let node = Upstream { address: Address::Tcp { host, port }, tls: named_by.tls };
        self.nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }
}

fn connection_error(error: io::Error, address: &Address) -> anyhow::Error {
    match Refused::within(&error) {
        Some(refused) => anyhow!("cannot log in to {address}: {refused}"),
        None => anyhow!("cannot reach {address}: {error}"),
    }
}
