//! The table of nodes, and the ports that are open for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::AbortHandle;

use super::{
    Cluster, Node, host_of, ports,
    rewrite::{ListedNode, Listing, Scope},
};
use crate::{
    config::{Address, Upstream},
    guard::Credentials,
    proxy::backend::{Backend, PortKind, Target},
};

/// Redis advises at most 1,000 nodes.
const MAX_NODES: usize = 2048;
const MAX_UNVERIFIED: usize = 64;

/// Nodes learn of each other by gossip, so one listing that lacks a node proves little.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Table {
    members: BTreeMap<Node, Member>,
    /// For a node that prefers another endpoint, that endpoint by the IP address in CLUSTER NODES.
    by_ip: BTreeMap<Node, Node>,
    open_ports: BTreeMap<u16, OpenPort>,
    /// The proxy is draining: nodes still get numbers, for its successor to listen on.
    is_closed: bool,
}

#[derive(Default)]
struct Member {
    port: Option<u16>,
    /// Only a redirection has named it, and a script can forge one. Its clients wait for a check.
    is_unverified: bool,
    unlisted_since: Option<Instant>,
    /// Only its clients keep it here. Other proxies have forgotten it, so it displaces no node.
    has_departed: bool,
}

struct OpenPort {
    backend: Arc<Backend>,
    accepting: AbortHandle,
}

impl Cluster {
    /// Takes in what `source` said. Returns a port for each listed node, all of them listening.
    /// `client_login` is that of the client to which it was said.
    pub fn learn(
        self: &Arc<Self>,
        listing: &Listing,
        source: &Arc<Upstream>,
        client_login: Option<&Arc<Credentials>>,
    ) -> Option<Vec<u16>> {
        let table = &mut *self.table.lock();
        listing.nodes.iter().for_each(|listed| table.record_ip(listed));
        let nodes: Vec<_> =
            listing.nodes.iter().map(|listed| table.identify(listed, source.tls)).collect();
        if listing.scope == Scope::Cluster {
            for member in table.members.values_mut() {
                member.unlisted_since.get_or_insert_with(Instant::now);
            }
        }
        let (is_redirection, mut has_changed) = (listing.scope == Scope::Redirection, false);
        for node in &nodes {
            if !table.members.contains_key(node) && table.has_room(is_redirection) {
                table.members.insert(
                    node.clone(),
                    Member { is_unverified: is_redirection, ..Member::default() },
                );
                if is_redirection {
                    self.runtime.spawn(self.clone().verify_node(
                        node.clone(),
                        source.clone(),
                        client_login.cloned(),
                    ));
                }
            }
            if let Some(member) = table.members.get_mut(node) {
                has_changed |= member.port.is_none() || (member.is_unverified && !is_redirection);
                has_changed |= std::mem::take(&mut member.has_departed);
                member.is_unverified &= is_redirection;
                member.unlisted_since = None;
            }
        }
        // Clients may have been given a port for the IP address before the endpoint was known.
        for node in listing.nodes.iter().filter_map(|listed| listed.by_ip.as_ref()) {
            table.members.entry(node.clone()).and_modify(|member| member.unlisted_since = None);
        }
        if has_changed {
            self.assign_ports(table);
        }
        nodes.into_iter().map(|node| table.members.get(&node)?.port).collect()
    }

    /// Drops a node that only a redirection has named.
    pub fn drop_if_unverified(self: &Arc<Self>, node: &Node) {
        let table = &mut *self.table.lock();
        if table.members.get(node).is_some_and(|member| member.is_unverified) {
            table.members.remove(node);
            self.warnings.warn(format_args!(
                "a redirection named {:?}, which does not prove to be a node of the cluster",
                node.address().to_string()
            ));
            self.assign_ports(table);
        }
    }

    /// Closes the ports of nodes that the cluster no longer lists and that no client uses.
    pub fn forget_departed(self: &Arc<Self>) {
        let table = &mut *self.table.lock();
        let (open_ports, mut has_changed) = (&table.open_ports, false);
        table.members.retain(|node, member| {
            let has_departed = member.unlisted_since.is_some_and(|since| since.elapsed() >= GRACE);
            let open_port = member.port.and_then(|port| open_ports.get(&port));
            let stays = !has_departed || open_port.is_some_and(|it| it.backend.has_clients());
            if !stays {
                tracing::info!("node {} has left the cluster", node.address());
            }
            has_changed |= !stays || has_departed != member.has_departed;
            member.has_departed = has_departed;
            stays
        });
        if has_changed {
            self.assign_ports(table);
        }
    }

    pub fn members(&self) -> Vec<Upstream> {
        let table = self.table.lock();
        let known = table.members.iter().filter(|(_, member)| !member.is_unverified);
        known.map(|(node, _)| self.upstream(node)).collect()
    }

    /// Stops accepting. Connected clients stay.
    pub fn close_ports(&self) {
        let table = &mut *self.table.lock();
        table.is_closed = true;
        table.open_ports.clear();
    }

    /// Assigns all ports again. The result depends on the set of nodes and not on the order in which
    /// they were found, so that all proxies arrive at the same ports.
    fn assign_ports(self: &Arc<Self>, Table { members, open_ports, is_closed, .. }: &mut Table) {
        let (mut taken, mut unusable) = (BTreeMap::new(), BTreeSet::new());
        let mut is_usable = |port| {
            if matches!(self.main_port, Address::Tcp { port: main, .. } if main == port) {
                return false;
            } else if !(*is_closed || open_ports.contains_key(&port) || unusable.contains(&port)) {
                match self.open(port) {
                    Ok(open_port) => _ = open_ports.insert(port, open_port),
                    Err(error) => {
                        self.warnings.warn(format_args!("{error:#}"));
                        unusable.insert(port);
                    }
                }
            }
            !unusable.contains(&port)
        };
        for goes_last in [false, true] {
            let nodes = members.iter().filter(|(_, member)| member.goes_last() == goes_last);
            ports::assign(
                nodes.map(|(node, _)| node),
                &self.config.ports,
                &mut taken,
                &mut is_usable,
            );
        }
        open_ports.retain(|port, open_port| {
            open_port.backend.switch(match taken.get(port) {
                Some(&node) if members[node].is_unverified => Target::Awaited,
                Some(node) => Target::Server(Arc::new(self.upstream(node))),
                None => Target::Missing("this port no longer leads to a node".into()),
            });
            taken.contains_key(port)
        });
        let ports: BTreeMap<_, _> =
            taken.into_iter().map(|(port, node)| (node.clone(), port)).collect();
        for (node, member) in members {
            let (old, address) = (member.port, node.address());
            member.port = ports.get(node).copied();
            match member.port {
                None => self
                    .warnings
                    .warn(format_args!("no port of `ports` is left for node {address}")),
                Some(port) if old != member.port => {
                    tracing::info!("port {port} leads to node {address}")
                }
                Some(_) => {}
            }
        }
    }

    fn open(self: &Arc<Self>, port: u16) -> anyhow::Result<OpenPort> {
        let _main_thread = self.runtime.enter();
        let address = Address::Tcp { host: host_of(&self.main_port).into(), port };
        let listener = self.acceptor.bind(&address)?;
        let backend = self.backend(Target::Awaited, PortKind::OneNode);
        let accepting = self.runtime.spawn(self.acceptor.clone().serve(listener, backend.clone()));
        Ok(OpenPort { backend, accepting: accepting.abort_handle() })
    }
}

impl Member {
    /// Whether other proxies may not know the node, so that it gets only a port that is left over.
    fn goes_last(&self) -> bool {
        self.is_unverified || self.has_departed
    }
}

impl Table {
    /// CLUSTER NODES does not say whether a node prefers its address or its name. Other replies do,
    /// and failing those, a certificate is likelier to hold the name.
    fn identify(&self, ListedNode { node, by_name, .. }: &ListedNode, tls: bool) -> Node {
        let is_known = |node| self.members.contains_key(node);
        let named = by_name.as_ref().filter(|named| is_known(named) || (tls && !is_known(node)));
        self.by_ip.get(node).or(named).unwrap_or(node).clone()
    }

    fn record_ip(&mut self, ListedNode { node, by_ip, .. }: &ListedNode) {
        let Some(ip) = by_ip else { return };
        if self.by_ip.len() >= 2 * MAX_NODES {
            self.by_ip.clear();
        }
        self.by_ip.insert(ip.clone(), node.clone());
    }

    fn has_room(&self, for_redirection: bool) -> bool {
        let unverified = || self.members.values().filter(|member| member.is_unverified).count();
        self.members.len() < MAX_NODES && !(for_redirection && unverified() >= MAX_UNVERIFIED)
    }
}

impl Drop for OpenPort {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}
