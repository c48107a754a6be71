//! Finds the servers, opens a port for each, and keeps their real addresses from clients.

mod cluster;
mod sentinel;
mod standalone;

use std::{io, sync::Arc, time::Duration};

use bytes::BytesMut;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::task::JoinSet;

use super::{
    admission::Acceptor,
    backend::Backend,
    dialer::Dialer,
    endpoint::Endpoint,
    internal::{InternalConnection, field},
};
use crate::{
    config::{Address, ClusterConfig, EndpointConfig, Topology, Upstream},
    resp::{encode_error, parse_integer},
};

/// How often Sentinels and cluster nodes are asked where the servers are.
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Spawns the accepting tasks into `intake`. Returns the main port and what is behind it.
pub async fn start(
    endpoint: &Arc<Endpoint>,
    acceptor: &Arc<Acceptor>,
    intake: &mut JoinSet<()>,
) -> anyhow::Result<(Address, Arc<Backend>)> {
    let listener = acceptor.bind(&endpoint.config.listen)?;
    let address = listener.address.clone();
    let backend = match &endpoint.config.topology {
        Topology::Standalone => standalone::start(endpoint, intake).await,
        Topology::Sentinel(config) => sentinel::start(endpoint, config, address.clone(), intake),
        Topology::Cluster(config) => {
            let login = config.login.clone().or(endpoint.config.login.clone());
            let config = ClusterConfig { login, ..config.clone() };
            cluster::start(endpoint, &config, acceptor, &address, intake)
        }
    };
    intake.spawn(acceptor.clone().serve(listener, backend.clone()));
    Ok((address, backend))
}

/// The upstream in a few words, for the log and the dashboard.
pub fn describe(config: &EndpointConfig) -> String {
    match &config.topology {
        Topology::Standalone => config.upstream.address.to_string(),
        Topology::Sentinel(sentinel) => format!("{} (Sentinel)", sentinel.primary),
        Topology::Cluster(_) => format!("{} (cluster)", config.upstream.address),
    }
}

/// What a server answers to HELLO without a login.
enum HelloReply {
    Open {
        mode: String,
        is_primary: bool,
    },
    /// It is a Redis, and says no more without a password.
    NeedsLogin,
    /// Any other answer, as from a server that has no HELLO.
    Unclear,
}

async fn send_hello(dialer: &Dialer, upstream: &Upstream) -> io::Result<HelloReply> {
    let reply = InternalConnection::open(dialer, upstream, None).await?.ask(&[b"HELLO"]).await?;
    Ok(match (&reply, text(&reply, "mode")) {
        (_, Some(mode)) => HelloReply::Open {
            mode: mode.to_owned(),
            is_primary: text(&reply, "role") == Some("master"),
        },
        (OwnedFrame::Error(error), _) if error.starts_with("NOAUTH") => HelloReply::NeedsLogin,
        _ => HelloReply::Unclear,
    })
}

fn text<'a>(reply: &'a OwnedFrame, name: &str) -> Option<&'a str> {
    field(reply, name)?.as_str()
}

/// Whether an error ends in `host:port`. One that does not is a script's own, whatever its code.
fn names_a_server(error: &[u8]) -> bool {
    let mut parts = error.trim_ascii_end().rsplit(|&byte| byte == b':');
    parts.next().and_then(parse_integer).is_some()
}

fn error_reply(text: &str) -> Vec<u8> {
    let mut reply = BytesMut::new();
    encode_error(&mut reply, text.as_bytes());
    reply.into()
}

/// Logs a lasting fault once, and again only when it changes or comes back.
#[derive(Default)]
struct FaultLog(Option<String>);

impl FaultLog {
    fn update(&mut self, fault: Option<String>) {
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.0) {
            tracing::warn!("{fault}");
        }
        self.0 = fault;
    }
}
