//! One server. Replies that would name other servers are replaced by errors.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;

use super::{HelloReply, error_reply, names_a_server, send_hello};
use crate::{
    command::Spec,
    guard::Client,
    proxy::{
        backend::{Backend, PortKind, Target},
        endpoint::Endpoint,
    },
    session::Addresses,
};

/// How long the check may hold up the start. It then goes on beside the clients.
const STARTUP_WAIT: Duration = Duration::from_millis(500);

const IS_CLUSTER_NODE: &str = "the upstream is a cluster node, and would let clients bypass the \
    proxy. Add a [cluster] section to respguard's configuration.";
const IS_SENTINEL: &str = "the upstream is a Sentinel, and would let clients bypass the proxy. Name \
    it in a [sentinel] section of respguard's configuration, and connect as to a plain server.";
const IS_REPLICA: &str =
    "the upstream is a replica, and its redirection would let clients bypass the proxy.";

pub async fn start(endpoint: &Arc<Endpoint>, intake: &mut JoinSet<()>) -> Arc<Backend> {
    let mut check = Box::pin(check(endpoint.clone()));
    if tokio::time::timeout(STARTUP_WAIT, &mut check).await.is_err() {
        intake.spawn(check);
    }
    let target = Target::Server(Arc::new(endpoint.config.upstream.clone()));
    Backend::new(endpoint.clone(), target, PortKind::Primary, |_, _| Arc::new(HiddenAddresses))
}

/// Runs once: polling would show in the server's MONITOR and statistics.
async fn check(endpoint: Arc<Endpoint>) {
    let upstream = &endpoint.config.upstream;
    match send_hello(&endpoint.dialer, upstream).await {
        Ok(HelloReply::Open { mode, .. }) if mode == "cluster" => {
            tracing::error!("{IS_CLUSTER_NODE}")
        }
        Ok(HelloReply::Open { mode, .. }) if mode == "sentinel" => tracing::error!("{IS_SENTINEL}"),
        Ok(_) => {}
        Err(error) => {
            tracing::warn!("the upstream {} does not answer yet: {error}", upstream.address)
        }
    }
}

/// Tells a client no server's address.
#[derive(Debug)]
pub struct HiddenAddresses;

impl Addresses for HiddenAddresses {
    fn translate(&self, _: &Client, command: Option<&Spec>, reply: &[u8]) -> Option<Vec<u8>> {
        let (code, reason) = match command {
            Some(spec) if spec.name == "SENTINEL" => ("ERR respguard[sentinel]", IS_SENTINEL),
            None if !names_a_server(reply) => return None,
            // Clients take READONLY as the sign to reconnect, which finds the new primary.
            None if reply.starts_with(b"-REDIRECT") => ("READONLY respguard[upstream]", IS_REPLICA),
            _ => ("ERR respguard[cluster]", IS_CLUSTER_NODE),
        };
        Some(error_reply(&format!("{code}: {reason}")))
    }
}
