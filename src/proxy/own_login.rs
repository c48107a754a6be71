//! The proxy's own login, which serves only for read-only checks. No reply to it reaches a client.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::BytesMut;
use parking_lot::Mutex;

use super::{dialer::Dialer, internal::InternalConnection};
use crate::{
    config::Upstream,
    guard::{Client, Credentials, fingerprint_of},
};

pub struct OwnLogin {
    credentials: Arc<Credentials>,
    dialer: Dialer,
    /// The servers that the endpoint's ports lead to.
    servers: Mutex<Vec<Weak<Upstream>>>,
    is_failing: AtomicBool,
}

impl OwnLogin {
    pub fn new(credentials: Arc<Credentials>, dialer: Dialer) -> Self {
        Self { credentials, dialer, servers: Mutex::default(), is_failing: AtomicBool::new(false) }
    }

    pub fn add_server(&self, server: &Arc<Upstream>) {
        let mut servers = self.servers.lock();
        servers.retain(|known| known.strong_count() > 0);
        servers.push(Arc::downgrade(server));
    }

    /// The server that `client` is connected to, if a port still leads there.
    pub fn server_of(&self, client: &Client) -> Option<Arc<Upstream>> {
        let servers = self.servers.lock();
        let mut servers = servers.iter().filter_map(Weak::upgrade);
        servers.find(|server| fingerprint_of(&server.address) == client.node)
    }

    /// Sends one command on a new connection. An error reply is a failure, and the first of a
    /// series of failures is logged.
    pub async fn ask(&self, server: &Upstream, words: &[&[u8]]) -> io::Result<BytesMut> {
        let login = Some(&*self.credentials);
        let open = InternalConnection::open(&self.dialer, server, login);
        let reply = async { open.await?.require(words).await }.await;
        let was_failing = self.is_failing.swap(reply.is_err(), Relaxed);
        if let (Err(error), false) = (&reply, was_failing) {
            tracing::warn!(
                "a check with the proxy's own login failed on {}: {error}. See `respguard doctor`.",
                server.address
            );
        }
        reply
    }
}
