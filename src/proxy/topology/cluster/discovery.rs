//! Asks the cluster for its nodes, and keeps the main port pointed at one that answers.

use std::{io, sync::Arc};

use super::{
    Cluster, Node,
    rewrite::{Format, Scope},
};
use crate::{
    config::Upstream,
    proxy::{
        backend::{Backend, Target},
        internal::{InternalConnection, Refused},
        topology::{FaultLog, HelloReply, POLL_PERIOD, send_hello},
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

    /// The node that sent a redirection knows its target. Where it will not say so without a
    /// password, the target must at least answer like a node.
    pub async fn verify_node(self: Arc<Self>, node: Node, source: Arc<Upstream>) {
        let answers_as_node = self.list_nodes(&source).await.is_err()
            && match send_hello(&self.endpoint.dialer, &self.upstream(&node)).await {
                Ok(HelloReply::Open { mode, .. }) => mode == "cluster",
                Ok(HelloReply::NeedsLogin) => true,
                Ok(HelloReply::Unclear) | Err(_) => false,
            };
        self.finish_verification(&node, answers_as_node);
    }

    /// Asks the main port's node, or else the seed or any other, which then takes its place.
    async fn refresh(self: &Arc<Self>, main_port: &Backend) -> Result<(), String> {
        let (current, seed) = (main_port.upstream().await?, &self.endpoint.config.upstream);
        let others =
            [seed.clone()].into_iter().chain(self.members()).filter(|other| *other != *current);
        let mut first_fault = None;
        for candidate in [current.clone()].into_iter().chain(others.map(Arc::new)) {
            let address = &candidate.address;
            let outcome = match self.list_nodes(&candidate).await {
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
    async fn list_nodes(self: &Arc<Self>, server: &Arc<Upstream>) -> io::Result<Scope> {
        let login = self.config.login.as_deref();
        let mut connection = InternalConnection::open(&self.endpoint.dialer, server, login).await?;
        // SHARDS names nodes as redirections do. Redis 6.2 lacks it, and has no names either.
        let (format, reply) = match connection.require(&[b"CLUSTER", b"SHARDS"]).await {
            Err(error) if Refused::within(&error).is_some() => {
                (Format::Nodes, connection.require(&[b"CLUSTER", b"NODES"]).await?)
            }
            reply => (Format::Shards, reply?),
        };
        let listing = self.view(server, "").read(format, &reply);
        let listing =
            listing.ok_or_else(|| io::Error::other("its list of nodes cannot be read"))?;
        self.learn(&listing, server);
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
