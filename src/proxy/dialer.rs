//! Opens connections to servers.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::{TcpStream, UnixStream};

use super::{stream::Stream, tls::Tls};
use crate::config::{Address, Upstream};

/// Opens upstream connections. A name is looked up afresh each time.
#[derive(Clone)]
pub struct Dialer {
    tls: Arc<Tls>,
    pub timeout: Duration,
}

impl Dialer {
    pub fn new(tls: Arc<Tls>, timeout: Duration) -> Self {
        Self { tls, timeout }
    }

    /// Returns the connection and the server's address, which a Unix socket lacks.
    pub async fn dial(&self, upstream: &Upstream) -> io::Result<(Stream, Option<SocketAddr>)> {
        within(self.timeout, async {
            let (stream, peer, host) = match &upstream.address {
                Address::Unix(path) => {
                    (Stream::unix(UnixStream::connect(path).await?), None, "localhost")
                }
                Address::Tcp { host, port } => {
                    let stream = TcpStream::connect((host.as_str(), *port)).await?;
                    let peer = stream.peer_addr()?;
                    (Stream::tcp(stream)?, Some(peer), host.as_str())
                }
            };
            Ok((if upstream.tls { self.tls.connect(host, stream).await? } else { stream }, peer))
        })
        .await
    }
}

pub async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer in {}", humantime::format_duration(limit)),
        )
    };
    tokio::time::timeout(limit, work).await.map_err(late)?
}
