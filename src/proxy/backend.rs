//! The server behind one listening port.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::watch;

use super::endpoint::Endpoint;
use crate::{config::Upstream, session::Addresses};

pub struct Backend {
    pub endpoint: Arc<Endpoint>,
    target: watch::Sender<Target>,
    pub addresses: Box<MakeAddresses>,
    pub kind: PortKind,
    /// How many clients are connected through this port.
    pub clients: AtomicUsize,
}

/// Makes a client's translator, from the address on which it reached the proxy and its server.
type MakeAddresses = dyn Fn(Option<IpAddr>, &Arc<Upstream>) -> Arc<dyn Addresses> + Send + Sync;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Server(Arc<Upstream>),
    /// Will be known in a moment, for which clients wait.
    Awaited,
    /// Clients are turned away with this reason.
    Missing(String),
}

/// What a port leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PortKind {
    /// The one server, or the primary of the moment.
    Primary,
    /// Whichever node of a cluster answers. A client stays with its node when new ones go to another.
    AnyNode,
    /// One node of a cluster. While that is down its clients are closed without an error, since only
    /// then do they look for its successor.
    OneNode,
}

impl Backend {
    pub fn new(
        endpoint: Arc<Endpoint>,
        target: Target,
        kind: PortKind,
        addresses: impl Fn(Option<IpAddr>, &Arc<Upstream>) -> Arc<dyn Addresses> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let backend = Arc::new(Self {
            endpoint,
            target: watch::Sender::new(Target::Awaited),
            addresses: Box::new(addresses),
            kind,
            clients: AtomicUsize::new(0),
        });
        backend.switch(target);
        backend
    }

    pub fn target(&self) -> Target {
        self.target.borrow().clone()
    }

    /// The server for a new client, or why there is none.
    pub async fn upstream(&self) -> Result<Arc<Upstream>, String> {
        let mut changes = self.target.subscribe();
        loop {
            match &*changes.borrow_and_update() {
                Target::Server(upstream) => return Ok(upstream.clone()),
                Target::Missing(reason) => return Err(reason.clone()),
                Target::Awaited => {}
            }
            _ = changes.changed().await;
        }
    }

    /// Sends new clients elsewhere, and returns whether that is a change. The workers notice that at
    /// their next tick.
    pub fn switch(&self, target: Target) -> bool {
        self.target.send_if_modified(|current| {
            let differs = *current != target;
            if differs {
                if let (Target::Server(server), Some(login)) = (&target, &self.endpoint.own_login) {
                    login.add_server(server);
                }
                *current = target;
            }
            differs
        })
    }

    pub fn has_clients(&self) -> bool {
        self.clients.load(Relaxed) > 0
    }

    pub fn still_uses(&self, upstream: &Arc<Upstream>) -> bool {
        matches!(&*self.target.borrow(), Target::Server(current) if Arc::ptr_eq(current, upstream))
    }
}
