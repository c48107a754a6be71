//! A client's life outside its session: the handshakes before, and the goodbye after.

use std::{
    cell::RefCell,
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::BytesMut;
use socket2::Socket;
use tokio::{
    io::{AsyncWriteExt, sink},
    net::{TcpStream, UnixStream},
};

use super::{
    backend::{Backend, WhenDown},
    connection::Connection,
    dialer::within,
    endpoint::Endpoint,
    proxy_header,
    stream::{Stream, is_local},
    worker::Worker,
};
use crate::{guard::Client, observe::Health, resp::encode_error, session::Session};

/// How long a client may take over each part of its last replies.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing a socket with unread requests resets it, which can destroy replies on their way.
const LINGER: Duration = Duration::from_millis(500);

/// An accepted socket on its way to a worker.
pub struct Arrival {
    pub socket: Socket,
    pub peer: Option<SocketAddr>,
    pub backend: Arc<Backend>,
    pub seat: ClientPermit,
}

/// Counts as a connected client until it is dropped.
pub struct ClientPermit {
    number: u64,
    health: Arc<Health>,
}

impl ClientPermit {
    pub fn take(health: Arc<Health>) -> Self {
        health.clients.fetch_add(1, Relaxed);
        Self { number: health.connections_accepted.fetch_add(1, Relaxed) + 1, health }
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        self.health.clients.fetch_sub(1, Relaxed);
    }
}

/// The first and last steps are boxed, so that an idle client's task stays small.
pub async fn serve(worker: Rc<Worker>, arrival: Arrival, _load: Arc<()>) {
    let Some((connection, _seat)) = Box::pin(admit(&worker, arrival)).await else { return };
    let registration = worker.register(&connection);
    std::future::poll_fn(|task| connection.borrow_mut().poll(task, &worker, &connection)).await;
    worker.unregister(registration);
    let goodbye = Rc::into_inner(connection).map(|connection| {
        let (stream, last_words) = connection.into_inner().close(&worker);
        Box::pin(say_goodbye(stream, last_words))
    });
    if let Some(goodbye) = goodbye {
        _ = goodbye.await;
    }
}

async fn admit(
    worker: &Worker,
    Arrival { socket, peer, backend, seat }: Arrival,
) -> Option<(Rc<RefCell<Connection>>, ClientPermit)> {
    let (env, endpoint) = (&worker.env, backend.endpoint.clone());
    let local = socket
        .local_addr()
        .ok()
        .and_then(|local| local.as_socket())
        .map(|local| local.ip().to_canonical());
    let (stream, origin) =
        within(env.config.limits.connect_timeout, shake_hands(&endpoint, socket, peer))
            .await
            .inspect_err(|error| {
                worker.complaints.warn(format_args!("a client's handshake failed: {error}"))
            })
            .ok()?;
    let mut client = Client::new(seat.number, origin.or(peer));
    client.endpoint = endpoint.config.name.clone();
    endpoint.policy.load().identify(&mut client);
    worker.record(|recorder| recorder.connected(&client));

    let dial = async {
        let upstream = backend.upstream().await?;
        match endpoint.dialer.dial(&upstream).await {
            Ok(dialled) => Ok((dialled, upstream)),
            Err(error) => Err(format!("cannot reach {}: {error}", upstream.address)),
        }
    };
    match dial.await {
        Ok(((server, server_address), upstream)) => {
            let is_stranger = !is_local(peer) || !is_local(origin);
            let needs_password =
                endpoint.config.protected_mode && is_stranger && is_local(server_address);
            let addresses = (backend.addresses)(local, &upstream);
            let session = Session::new(client, addresses, needs_password, Instant::now());
            Some((
                Rc::new(RefCell::new(Connection::new(session, stream, server, backend, upstream))),
                seat,
            ))
        }
        Err(failure) => {
            env.outputs.telemetry.health.upstream_errors.fetch_add(1, Relaxed);
            worker.complaints.warn(&failure);
            worker.record(|recorder| recorder.disconnected(&client, "the server is unreachable"));
            let mut reply = BytesMut::new();
            if backend.when_down == WhenDown::Explain {
                encode_error(&mut reply, format!("ERR respguard[upstream]: {failure}").as_bytes());
            }
            _ = say_goodbye(stream, reply.into()).await;
            None
        }
    }
}

/// Returns the stream, and the client's address if a load balancer gave it.
async fn shake_hands(
    endpoint: &Endpoint,
    socket: Socket,
    peer: Option<SocketAddr>,
) -> io::Result<(Stream, Option<SocketAddr>)> {
    let mut stream = match peer {
        Some(_) => Stream::tcp(TcpStream::from_std(socket.into())?)?,
        None => Stream::unix(UnixStream::from_std(socket.into())?),
    };
    let origin =
        if endpoint.config.proxy_protocol { proxy_header::read(&mut stream).await? } else { None };
    Ok((endpoint.tls.accept(stream).await?, origin))
}

async fn say_goodbye(mut stream: Stream, last_words: Vec<u8>) -> io::Result<()> {
    for part in last_words.chunks(64 * 1024) {
        within(LAST_WRITE_TIMEOUT, stream.write_all(part)).await?;
    }
    within(LAST_WRITE_TIMEOUT, stream.shutdown()).await?;
    within(LINGER, tokio::io::copy(&mut stream, &mut sink())).await.map(drop)
}
