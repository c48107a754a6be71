//! The table of nodes, and the ports that are open for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::AbortHandle;

use super::{
    Cluster, Node, host_of, ports,
    rewrite::{Listing, Mention, Scope},
};
use crate::{
    config::{Address, Upstream},
    proxy::backend::{Backend, Target, WhenDown},
};

/// Redis advises at most 1,000 nodes.
const MAX_NODES: usize = 2048;
const MAX_RUMOURED: usize = 64;

/// Nodes learn of each other by gossip, so one listing that lacks a node proves little.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Table {
    members: BTreeMap<Node, Member>,
    doors: BTreeMap<u16, Door>,
    /// The proxy is draining: nodes still get numbers, for its successor to listen on.
    is_closed: bool,
}

#[derive(Default)]
struct Member {
    port: Option<u16>,
    /// Only a redirection has named it, and a script can forge one. Its clients wait for a check.
    is_rumoured: bool,
    unlisted_since: Option<Instant>,
}

/// An open port.
struct Door {
    backend: Arc<Backend>,
    accepting: AbortHandle,
}

impl Cluster {
    /// Takes in what `witness` said. Returns a port for each mention, all of them listening.
    pub fn learn(self: &Arc<Self>, listing: &Listing, witness: &Arc<Upstream>) -> Option<Vec<u16>> {
        let table = &mut *self.table.lock();
        let nodes: Vec<_> =
            listing.mentions.iter().map(|mention| table.identify(mention, witness.tls)).collect();
        if listing.scope == Scope::Cluster {
            for member in table.members.values_mut() {
                member.unlisted_since.get_or_insert_with(Instant::now);
            }
        }
        let (is_rumour, mut has_news) = (listing.scope == Scope::Rumour, false);
        for &node in &nodes {
            if !table.members.contains_key(node) && table.has_room(is_rumour) {
                table
                    .members
                    .insert(node.clone(), Member { is_rumoured: is_rumour, ..Member::default() });
                if is_rumour {
                    self.runtime.spawn(self.clone().check_rumour(node.clone(), witness.clone()));
                }
            }
            if let Some(member) = table.members.get_mut(node) {
                has_news |= member.port.is_none() || (member.is_rumoured && !is_rumour);
                member.is_rumoured &= is_rumour;
                member.unlisted_since = None;
            }
        }
        if has_news {
            self.arrange(table);
        }
        nodes.into_iter().map(|node| table.members.get(node)?.port).collect()
    }

    /// Ends the wait of a node that is still only rumoured.
    pub fn settle_rumour(self: &Arc<Self>, node: &Node, is_true: bool) {
        let table = &mut *self.table.lock();
        let Some(member) = table.members.get_mut(node).filter(|member| member.is_rumoured) else {
            return;
        };
        member.is_rumoured = false;
        if !is_true {
            table.members.remove(node);
            self.complaints.warn(format_args!(
                "a redirection named {:?}, which does not prove to be a node of the cluster",
                node.address().to_string()
            ));
        }
        self.arrange(table);
    }

    /// Closes the ports of nodes that the cluster no longer lists and that no client uses.
    pub fn forget_departed(self: &Arc<Self>) {
        let table = &mut *self.table.lock();
        let (count, doors) = (table.members.len(), &table.doors);
        table.members.retain(|node, member| {
            let stays = member.unlisted_since.is_none_or(|since| since.elapsed() < GRACE)
                || member
                    .port
                    .and_then(|port| doors.get(&port))
                    .is_some_and(|door| door.backend.has_clients());
            if !stays {
                tracing::info!("node {} has left the cluster", node.address());
            }
            stays
        });
        if table.members.len() < count {
            self.arrange(table);
        }
    }

    pub fn members(&self) -> Vec<Upstream> {
        let table = self.table.lock();
        let known = table.members.iter().filter(|(_, member)| !member.is_rumoured);
        known.map(|(node, _)| self.upstream(node)).collect()
    }

    /// Stops accepting. Connected clients stay.
    pub fn close_ports(&self) {
        let table = &mut *self.table.lock();
        table.is_closed = true;
        table.doors.clear();
    }

    /// Deals the ports afresh. The result depends on who the members are and not on the order in which
    /// they came, which is why proxies agree without talking.
    fn arrange(self: &Arc<Self>, Table { members, doors, is_closed }: &mut Table) {
        let (mut taken, mut unusable) = (BTreeMap::new(), BTreeSet::new());
        let mut is_usable = |port| {
            if matches!(self.main_port, Address::Tcp { port: main, .. } if main == port) {
                return false;
            } else if !(*is_closed || doors.contains_key(&port) || unusable.contains(&port)) {
                match self.open(port) {
                    Ok(door) => _ = doors.insert(port, door),
                    Err(error) => {
                        self.complaints.warn(format_args!("{error:#}"));
                        unusable.insert(port);
                    }
                }
            }
            !unusable.contains(&port)
        };
        for rumoured in [false, true] {
            let nodes = members.iter().filter(|(_, member)| member.is_rumoured == rumoured);
            ports::assign(
                nodes.map(|(node, _)| node),
                &self.config.ports,
                &mut taken,
                &mut is_usable,
            );
        }
        doors.retain(|port, door| {
            door.backend.switch(match taken.get(port) {
                Some(&node) if members[node].is_rumoured => Target::Awaited,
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
                    .complaints
                    .warn(format_args!("no port of `ports` is left for node {address}")),
                Some(port) if old != member.port => {
                    tracing::info!("port {port} leads to node {address}")
                }
                Some(_) => {}
            }
        }
    }

    fn open(self: &Arc<Self>, port: u16) -> anyhow::Result<Door> {
        let _main_thread = self.runtime.enter();
        let address = Address::Tcp { host: host_of(&self.main_port).into(), port };
        let listener = self.acceptor.bind(&address)?;
        let backend = self.backend(Target::Awaited, WhenDown::HangUp);
        let accepting = self.runtime.spawn(self.acceptor.clone().serve(listener, backend.clone()));
        Ok(Door { backend, accepting: accepting.abort_handle() })
    }
}

impl Table {
    /// CLUSTER NODES does not say whether a node prefers its address or its name. Other replies do,
    /// and failing those, a certificate is likelier to hold the name.
    fn identify<'a>(&self, Mention { node, by_name }: &'a Mention, tls: bool) -> &'a Node {
        let is_known = |node| self.members.contains_key(node);
        by_name.as_ref().filter(|named| is_known(named) || (tls && !is_known(node))).unwrap_or(node)
    }

    fn has_room(&self, for_rumour: bool) -> bool {
        let rumoured = || self.members.values().filter(|member| member.is_rumoured).count();
        self.members.len() < MAX_NODES && !(for_rumour && rumoured() >= MAX_RUMOURED)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}
