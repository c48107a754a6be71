//! A port for each node of a cluster. Clients do the routing; the proxy only changes the addresses
//! that they are told.

mod discovery;
mod nodes;
mod ports;
mod rewrite;

use std::{fmt, net::IpAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinSet};

use self::{
    nodes::Table,
    rewrite::{Format, View},
};
use super::{error_reply, names_a_server};
use crate::{
    command::Spec,
    config::{Address, ClusterConfig, Upstream},
    guard::Client,
    proxy::{
        admission::Acceptor,
        backend::{Backend, PortKind, Target},
        endpoint::Endpoint,
        throttle::Throttle,
    },
    session::Addresses,
};

const LOOPBACK: &str = "127.0.0.1";

/// Returns the backend of the main port, which leads to some node that answers.
pub fn start(
    endpoint: &Arc<Endpoint>,
    config: &ClusterConfig,
    acceptor: &Arc<Acceptor>,
    main_port: &Address,
    intake: &mut JoinSet<()>,
) -> Arc<Backend> {
    let cluster = Arc::new(Cluster {
        endpoint: endpoint.clone(),
        config: config.clone(),
        acceptor: acceptor.clone(),
        main_port: main_port.clone(),
        runtime: Handle::current(),
        table: Mutex::default(),
        warnings: Throttle::default(),
    });
    let seed = cluster
        .backend(Target::Server(Arc::new(endpoint.config.upstream.clone())), PortKind::AnyNode);
    intake.spawn(cluster.keep_current(seed.clone()));
    seed
}

struct Cluster {
    endpoint: Arc<Endpoint>,
    config: ClusterConfig,
    acceptor: Arc<Acceptor>,
    main_port: Address,
    /// The main thread's, which accepts even on ports that a worker opened.
    runtime: Handle,
    table: Mutex<Table>,
    warnings: Throttle,
}

/// A node, by the address that a client without a proxy would dial.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Node {
    host: String,
    port: u16,
}

impl Cluster {
    fn backend(self: &Arc<Self>, target: Target, kind: PortKind) -> Arc<Backend> {
        let cluster = self.clone();
        Backend::new(
            self.endpoint.clone(),
            target,
            kind,
            move |reached: Option<IpAddr>, server: &Arc<Upstream>| {
                let host = cluster.config.announce.clone().or(reached.map(|ip| ip.to_string()));
                let host = host.unwrap_or_else(|| LOOPBACK.into());
                Arc::new(Translator { cluster: cluster.clone(), host, server: server.clone() })
            },
        )
    }

    fn upstream(&self, node: &Node) -> Upstream {
        Upstream { address: node.address(), tls: self.endpoint.config.upstream.tls }
    }

    fn view<'a>(&self, server: &'a Upstream, proxy_host: &'a str) -> View<'a> {
        View {
            server_host: host_of(&server.address),
            server_tls: server.tls,
            proxy_host,
            proxy_tls: self.endpoint.config.tls.identity.is_some(),
        }
    }
}

impl Node {
    fn address(&self) -> Address {
        Address::Tcp { host: self.host.clone(), port: self.port }
    }
}

fn host_of(address: &Address) -> &str {
    match address {
        Address::Tcp { host, .. } => host,
        Address::Unix(_) => LOOPBACK,
    }
}

/// One client's view of the cluster.
struct Translator {
    cluster: Arc<Cluster>,
    /// The host that this client is told.
    host: String,
    server: Arc<Upstream>,
}

impl Translator {
    fn rewrite(
        &self,
        client: &Client,
        format: Format,
        reply: &[u8],
    ) -> Result<Vec<u8>, &'static str> {
        const UNREADABLE: &str = "the addresses in the server's reply cannot be read";
        let view = self.cluster.view(&self.server, &self.host);
        let listing = view.read(format, reply).ok_or(UNREADABLE)?;
        let ports = self.cluster.learn(&listing, &self.server, client.credentials.as_ref()).ok_or(
            "a node has no port on the proxy. Widen `ports` under [cluster]; the log says more.",
        )?;
        view.rewrite(format, reply, &ports).ok_or(UNREADABLE)
    }
}

impl Addresses for Translator {
    fn translate(&self, client: &Client, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>> {
        let format = match command.map(|spec| spec.name) {
            None if !names_a_server(reply) => return None,
            None => Format::Redirection,
            Some("CLUSTER SLOTS") => Format::Slots,
            Some("CLUSTER SHARDS") => Format::Shards,
            Some("CLUSTER NODES") => Format::Nodes,
            Some(_) => Format::Replicas,
        };
        let failure = |reason| error_reply(&format!("ERR respguard[cluster]: {reason}"));
        Some(self.rewrite(client, format, reply).unwrap_or_else(failure))
    }
}

impl fmt::Debug for Translator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Translator").field("host", &self.host).finish_non_exhaustive()
    }
}
