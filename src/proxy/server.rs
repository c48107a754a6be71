//! Moves bytes between one server's router and the sockets of its clients and connections.

use std::{
    io::{self, ErrorKind},
    sync::atomic::Ordering::Relaxed,
};

use mio::{Registry, event::Event};

use super::{
    closing::ClosingClients,
    mailbox::{Arrival, ClientPermit},
    socket::Socket,
    stream::is_local,
    tasks::Tasks,
    throttle::Throttle,
    token::Source,
};
use crate::{
    guard::Client,
    observe::Sender,
    session::{Context, Session},
    upstream::{Action, ConnectionId, Notice, Peer, Router},
};

/// After this many reads in a row, the worker's other sockets get their turn.
const READS_PER_TURN: usize = 4;

pub struct Server {
    pub router: Router,
    pub tasks: Tasks,
    /// New clients go to another server.
    pub is_replaced: bool,
    /// By the ids that the router gives them.
    clients: Vec<Option<(Socket, ClientPermit)>>,
    connections: Vec<Option<Socket>>,
}

/// What the servers of a worker share.
pub struct Io {
    pub registry: Registry,
    /// Every read goes here first, so that an idle client holds no buffer.
    pub buffer: Box<[u8]>,
    #[cfg(target_os = "linux")]
    pub splicer: super::splice::Splicer,
    pub closing: ClosingClients,
    /// Sockets that have more to read, and for which no event will come.
    pub unread: Vec<Source>,
    /// The clients whose sessions have ended, for the audit log.
    pub ended: Vec<(Box<Client>, &'static str)>,
    /// The audit log's writer is behind, which slows clients down.
    pub waits_for_audit: bool,
    pub warnings: Throttle,
}

impl Server {
    pub fn new(router: Router, tasks: Tasks) -> Self {
        Self { router, tasks, is_replaced: false, clients: Vec::new(), connections: Vec::new() }
    }

    pub fn add_client(&mut self, client: Client, arrival: Arrival, io: &mut Io, cx: &mut Context) {
        let Arrival { socket, permit, peer, origin, local, .. } = arrival;
        let Tasks { backend, upstream, .. } = &self.tasks;
        let needs_password =
            backend.endpoint.config.protected_mode && !(is_local(peer) && is_local(origin));
        let session = Session::new(client, Some((backend.addresses)(local, upstream)));
        let id = self.router.add_client(session, needs_password, cx);
        *slot(&mut self.clients, id.0) = Some((socket, permit));
        self.register(Peer::Client(id), io, cx);
    }

    pub fn handle_dialed(
        &mut self,
        connection: ConnectionId,
        outcome: io::Result<(Socket, bool)>,
        io: &mut Io,
        cx: &mut Context,
    ) {
        match outcome {
            Ok((socket, is_local)) => {
                self.tasks
                    .env
                    .outputs
                    .telemetry
                    .health
                    .upstream_connections_opened
                    .fetch_add(1, Relaxed);
                *slot(&mut self.connections, connection.0) = Some(socket);
                self.router.handle_connected(connection, is_local, cx);
                self.register(Peer::Server(connection), io, cx);
            }
            Err(error) => {
                let cause = format!("cannot reach {}: {error}", self.tasks.upstream.address);
                let was_dropped = matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
                );
                self.router.handle_connect_failure(connection, cause, was_dropped, cx)
            }
        }
    }

    #[inline]
    pub fn handle_event(&mut self, peer: Peer, event: &Event, io: &mut Io, cx: &mut Context) {
        let Some(socket) = self.socket(peer) else { return };
        socket.handle_event(event);
        if event.is_writable() {
            self.write(peer, io, cx);
            self.act(io, cx);
        }
        self.read(peer, io, cx);
    }

    #[inline]
    pub fn read(&mut self, peer: Peer, io: &mut Io, cx: &mut Context) {
        let waits_for_audit = io.waits_for_audit && matches!(peer, Peer::Client(_));
        for reads in 0.. {
            let Some(socket) = socket(&mut self.clients, &mut self.connections, peer) else {
                return;
            };
            // What a departed client has left is little, and only its end shows that it has gone.
            let has_left = socket.has_hung_up && matches!(peer, Peer::Client(_));
            if !(socket.is_readable && (has_left || self.router.may_read(peer, cx.now))) {
                return;
            } else if reads == READS_PER_TURN || waits_for_audit {
                return self.read_later(peer, io);
            } else if reads > 0 {
                cx.now = std::time::Instant::now();
            }
            #[cfg(target_os = "linux")]
            if matches!(peer, Peer::Server(connection) if self.splice(connection, io, cx)) {
                continue;
            }
            let Some(bytes) = self.socket(peer).and_then(|it| it.read(&mut io.buffer)) else {
                return;
            };
            self.router.handle_input(peer, bytes, cx);
            self.act(io, cx);
        }
    }

    /// Returns whether any bytes were taken from the connection.
    #[cfg(target_os = "linux")]
    #[inline]
    fn splice(&mut self, connection: ConnectionId, io: &mut Io, cx: &mut Context) -> bool {
        let splice = |client: crate::upstream::ClientId, most| match (
            &self.connections[connection.0],
            &self.clients[client.0],
        ) {
            (Some(from), Some((to, _))) => io.splicer.splice(from, to, most),
            _ => 0,
        };
        let moved = self.router.splice(connection, cx, splice);
        let Some(rest) = io.splicer.take_rest() else { return moved > 0 };
        self.router.handle_input(Peer::Server(connection), &rest, cx);
        self.act(io, cx);
        true
    }

    /// Takes the replies that have come on lanes, without waiting for an event.
    pub fn read_lanes(&mut self, io: &mut Io, cx: &mut Context) {
        for lane in self.router.busy_lanes() {
            self.socket(lane).into_iter().for_each(|socket| socket.is_readable = !socket.is_at_eof);
            self.read(lane, io, cx);
        }
    }

    /// Carries out what the router asks for, until it has nothing more.
    #[inline]
    pub fn act(&mut self, io: &mut Io, cx: &mut Context) {
        while let Some(action) = self.router.poll_action(cx) {
            match action {
                Action::Write(peer) => self.write(peer, io, cx),
                Action::Read(peer) => self.read_later(peer, io),
                Action::Connect(connection) => self.tasks.dial(connection),
                Action::HalfClose(connection) => {
                    self.socket(Peer::Server(connection))
                        .map(|socket| socket.shut_down(&io.registry));
                }
                Action::Close(Peer::Server(connection)) => {
                    *slot(&mut self.connections, connection.0) = None
                }
                Action::Close(Peer::Client(id)) => {
                    if let Some((socket, permit)) = slot(&mut self.clients, id.0).take() {
                        io.closing.add(socket, permit, &io.registry, cx.now);
                    }
                }
                Action::Run(client, task) => self.tasks.run(client, task),
                Action::Ended(client, reason) => io.ended.push((client, reason)),
                Action::Notice(notice) => self.report(notice, io),
            }
        }
    }

    #[inline]
    fn write(&mut self, peer: Peer, io: &Io, cx: &mut Context) {
        if let Some(socket) = socket(&mut self.clients, &mut self.connections, peer) {
            self.router.transmit(peer, cx, |bytes| socket.write(bytes, &io.registry));
        }
    }

    fn read_later(&mut self, peer: Peer, io: &mut Io) {
        let source = Source::Peer(self.tasks.server, peer);
        if self.socket(peer).is_some_and(|socket| !std::mem::replace(&mut socket.is_listed, true)) {
            io.unread.push(source);
        }
    }

    /// For a socket that [`Io::unread`] lists.
    pub fn resume_reading(&mut self, peer: Peer, io: &mut Io, cx: &mut Context) {
        self.socket(peer).into_iter().for_each(|socket| socket.is_listed = false);
        self.read(peer, io, cx);
    }

    fn register(&mut self, peer: Peer, io: &mut Io, cx: &mut Context) {
        let token = Source::Peer(self.tasks.server, peer).token();
        let Some(socket) = self.socket(peer) else { return };
        match socket.register(&io.registry, token) {
            Ok(()) if socket.is_readable => self.read_later(peer, io),
            Ok(()) => {}
            Err(error) => {
                io.warnings.warn(format_args!("cannot watch a connection: {error}"));
                self.router.handle_input(peer, &[], cx);
            }
        }
    }

    #[inline]
    fn socket(&mut self, peer: Peer) -> Option<&mut Socket> {
        socket(&mut self.clients, &mut self.connections, peer)
    }

    #[cold]
    fn report(&self, notice: Notice, io: &Io) {
        let health = &self.tasks.env.outputs.telemetry.health;
        match notice {
            Notice::ConnectionBroke => _ = health.upstream_errors.fetch_add(1, Relaxed),
            Notice::NoConnection(cause) => {
                health.upstream_errors.fetch_add(1, Relaxed);
                io.warnings.warn(cause);
            }
            Notice::NoLane { user, cause } => {
                tracing::info!(
                    "no shared lane for user {user:?}, whose clients keep to their own connections: {cause}"
                )
            }
            Notice::OverLimit { client, bytes, limit } => {
                health.connections_refused.fetch_add(1, Relaxed);
                let sender = Sender::from(&*client);
                io.warnings.warn(format_args!(
                    "closing {sender}: {bytes} buffered bytes are over {limit}"
                ));
            }
        }
    }
}

#[inline]
fn socket<'a>(
    clients: &'a mut [Option<(Socket, ClientPermit)>],
    connections: &'a mut [Option<Socket>],
    peer: Peer,
) -> Option<&'a mut Socket> {
    match peer {
        Peer::Client(id) => clients.get_mut(id.0)?.as_mut().map(|(socket, _)| socket),
        Peer::Server(id) => connections.get_mut(id.0)?.as_mut(),
    }
}

fn slot<T>(slots: &mut Vec<Option<T>>, position: usize) -> &mut Option<T> {
    if slots.len() <= position {
        slots.resize_with(position + 1, || None);
    }
    &mut slots[position]
}
