//! The proxy's own login, which serves only for read-only checks. No reply to it reaches a client.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::{
    dialer::Dialer,
    internal::{InternalConnection, Refused},
};
use crate::{
    config::Upstream,
    guard::{Client, Credentials, fingerprint_of},
    observe::needs::{Refusal, Refusals, table::FUNCTION_LIST},
};

/// Without it, each call of a function would try a refused login again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub struct OwnLogin {
    credentials: Arc<Credentials>,
    dialer: Dialer,
    /// The servers that the endpoint's ports lead to.
    servers: Mutex<Vec<Weak<Upstream>>>,
    is_failing: AtomicBool,
    /// A client that needs the functions before this time is served by the latest reading.
    functions_read: Arc<AsyncMutex<Option<Instant>>>,
}

/// The reply to FUNCTION LIST WITHCODE. Other clients that need it wait until this is dropped.
pub struct Functions {
    pub list: BytesMut,
    _turn: OwnedMutexGuard<Option<Instant>>,
}

impl OwnLogin {
    pub fn new(credentials: Arc<Credentials>, dialer: Dialer) -> Self {
        let (servers, is_failing, functions_read) = Default::default();
        Self { credentials, dialer, servers, is_failing, functions_read }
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

    /// Returns `None` if the reading failed, or if another client's has made it needless.
    pub async fn read_functions(
        &self,
        server: &Upstream,
        refusals: &Refusals,
    ) -> Option<Functions> {
        let needed = Instant::now();
        let mut turn = self.functions_read.clone().lock_owned().await;
        if turn.is_some_and(|read| needed < read) {
            return None;
        }
        *turn = Some(Instant::now());
        let user = String::from_utf8_lossy(&self.credentials.user).into();
        match self.ask(server, &[b"FUNCTION", b"LIST", b"WITHCODE"]).await {
            Ok(list) => {
                refusals.record(&user, FUNCTION_LIST.name, None);
                return Some(Functions { list, _turn: turn });
            }
            Err(error) => match Refused::within(&error).map(|refused| &*refused.code) {
                Some("NOPERM" | "WRONGPASS") => {
                    refusals.add(&user, FUNCTION_LIST.name, Refusal::NotAllowed);
                }
                // The server is busy or away, which passes.
                Some("BUSY" | "LOADING") | None => return None,
                Some(_) => {}
            },
        }
        *turn = Some(Instant::now() + RETRY_PAUSE);
        None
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
