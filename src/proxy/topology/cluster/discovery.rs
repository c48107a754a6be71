//! Asks the cluster for its nodes, and keeps the main port pointed at one that answers.

use std::{io, sync::Arc};

use super::{
    Cluster, Node,
    rewrite::{Format, Scope},
};
use crate::{
    config::Upstream,
    guard::Credentials,
    proxy::{
        backend::{Backend, Target},
        internal::{InternalConnection, Refused},
        topology::{FaultLog, POLL_PERIOD},
    },
};

impl Cluster {
    /// The nodes' ports stay open for as long as this future lives.
    pub fn keep_current(self: Arc<Self>, main_port: Arc<Backend>) -> impl Future<Output = ()> {
        let ports = PortsGuard(self);
        async move {
            let (PortsGuard(cluster), mut fault_log) = (&ports, FaultLog::default());
            loop {
                fault_log.update(cluster.refresh(&main_port).await.err());
                cluster.forget_departed();
                tokio::time::sleep(POLL_PERIOD).await;
            }
        }
    }

    /// Looks for a redirection's target in the list of the node that sent it. Where the proxy may
    /// not read that list itself, it asks with the login of the client that was redirected.
    pub async fn verify_node(
        self: Arc<Self>,
        node: Node,
        source: Arc<Upstream>,
        client_login: Option<Arc<Credentials>>,
    ) {
        let own = self.list_nodes(&source, self.config.login.as_deref()).await;
        if own.is_err_and(|error| Refused::within(&error).is_some()) {
            _ = self.list_nodes(&source, client_login.as_deref()).await;
        }
        self.drop_if_unverified(&node);
    }

    /// Asks the main port's node, or else the seed or any other, which then takes its place.
    async fn refresh(self: &Arc<Self>, main_port: &Backend) -> Result<(), String> {
        let (current, seed) = (main_port.upstream().await?, &self.endpoint.config.upstream);
        let others =
            [seed.clone()].into_iter().chain(self.members()).filter(|other| *other != *current);
        let mut first_fault = None;
        for candidate in [current.clone()].into_iter().chain(others.map(Arc::new)) {
            let address = &candidate.address;
            let outcome = match self.list_nodes(&candidate, self.config.login.as_deref()).await {
                Ok(Scope::Cluster) => Ok(()),
                Ok(_) => {
                    first_fault.get_or_insert(format!("{address} knows of no node that has slots"));
                    continue;
                }
                Err(error) => match Refused::within(&error) {
                    Some(refused) => Err(format!("{address} {}", explain(refused))),
                    None => {
                        first_fault.get_or_insert(format!("cannot reach {address}: {error}"));
                        continue;
                    }
                },
            };
            if main_port.switch(Target::Server(candidate.clone())) {
                tracing::info!("the main port now leads to node {address}");
            }
            return outcome;
        }
        first_fault.map_or(Ok(()), Err)
    }

    /// Learns the nodes that `server` knows.
    async fn list_nodes(
        self: &Arc<Self>,
        server: &Arc<Upstream>,
        login: Option<&Credentials>,
    ) -> io::Result<Scope> {
        let mut connection = InternalConnection::open(&self.endpoint.dialer, server, login).await?;
        // SHARDS names nodes as redirections do. Redis 6.2 lacks it, and has no names either.
        // An app's user may have only SLOTS, which leaves out the nodes that have none.
        let (mut format, mut reply) =
            (Format::Shards, connection.require(&[b"CLUSTER", b"SHARDS"]).await);
        for (next, subcommand) in [(Format::Nodes, b"NODES"), (Format::Slots, b"SLOTS")] {
            if reply.as_ref().is_err_and(|error| Refused::within(error).is_some()) {
                (format, reply) = (next, connection.require(&[b"CLUSTER", subcommand]).await);
            }
        }
        let listing = self.view(server, "").read(format, &reply?);
        let listing =
            listing.ok_or_else(|| io::Error::other("its list of nodes cannot be read"))?;
        self.learn(&listing, server, None);
        Ok(listing.scope)
    }
}

fn explain(refused: &Refused) -> String {
    let advice = match &*refused.code {
        "NOAUTH" => "Nodes are learned from clients' replies until [cluster] has a `password`.",
        "WRONGPASS" | "NOPERM" => "Check `user` and `password` under [cluster].",
        "ERR" => "[cluster] needs an upstream with cluster-enabled.",
        _ => "It is asked again each second.",
    };
    format!("does not list the cluster's nodes: {refused}. {advice}")
}

struct PortsGuard(Arc<Cluster>);

impl Drop for PortsGuard {
    fn drop(&mut self) {
        self.0.close_ports();
    }
}
