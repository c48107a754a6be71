//! Accepts clients, and gives each to the router of its server.

use std::{
    io::ErrorKind,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use bytes::BytesMut;

use super::{Phase, Worker};
use crate::{
    config::Upstream,
    guard::{Client, fingerprint_of},
    proxy::{
        backend::{Backend, PortKind},
        mailbox::Arrival,
        server::Server,
        tasks::Tasks,
        token::Source,
    },
    resp::encode_error,
    upstream::{Router, Settings},
};

const ACCEPTS_PER_TURN: usize = 64;

impl Worker {
    pub(super) fn accept(&mut self, position: usize) {
        let Some(port) = self.ports.get(position).and_then(|(port, _)| port.upgrade()) else {
            return;
        };
        self.ports[position].1 = false;
        for _ in 0..ACCEPTS_PER_TURN {
            match port.listener.accept() {
                Ok(accepted) => self
                    .acceptor
                    .admit(accepted, &port.backend)
                    .into_iter()
                    .for_each(|arrival| self.serve(arrival)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.acceptor.warn(&error);
                    return self.ports[position].1 = true;
                }
            }
            if !port.listener.may_have_more() {
                return;
            }
        }
        self.io.unread.push(Source::Port(position));
    }

    pub(super) fn serve(&mut self, arrival: Arrival) {
        let backend = &arrival.permit.backend;
        let mut client = Client::new(arrival.permit.id, arrival.origin.or(arrival.peer));
        client.endpoint = backend.endpoint.config.name.clone();
        self.policies[backend.endpoint.index].load().identify(&mut client);
        self.recorder.begin_batch();
        self.recorder.connected(&client);
        match &arrival.upstream {
            Ok(upstream) => {
                client.node = fingerprint_of(&upstream.address);
                let (position, phase) = (self.server_for(backend, upstream), self.phase);
                self.with_server(position, |server, io, cx| {
                    server.add_client(client, arrival, io, cx);
                    if let Phase::Draining { ttls_by, .. } = phase {
                        server.router.handle_drain(ttls_by, cx);
                    }
                });
            }
            Err(cause) => self.turn_away(&client, &cause.clone(), arrival),
        }
    }

    fn turn_away(
        &mut self,
        client: &Client,
        cause: &str,
        Arrival { mut socket, permit, .. }: Arrival,
    ) {
        self.env.outputs.telemetry.health.upstream_errors.fetch_add(1, Relaxed);
        self.io.warnings.warn(cause);
        self.recorder.disconnected(client, "the server is unreachable");
        let (registry, mut error) = (&self.io.registry, BytesMut::new());
        if permit.backend.kind != PortKind::OneNode {
            encode_error(&mut error, format!("ERR respguard[upstream]: {cause}").as_bytes());
        }
        if socket.register(registry, Source::Closing(0).token()).is_ok() {
            socket.write(&error, registry);
            self.io.closing.add(socket, permit, registry, Instant::now());
        }
    }

    pub(super) fn server_for(&mut self, backend: &Arc<Backend>, upstream: &Arc<Upstream>) -> usize {
        let is_it = |tasks: &Tasks| {
            Arc::ptr_eq(&tasks.backend, backend) && Arc::ptr_eq(&tasks.upstream, upstream)
        };
        if let Some((position, _)) =
            self.servers.iter().find(|(_, server)| is_it(&server.tasks) && !server.is_replaced)
        {
            return position;
        }
        let settings = Settings {
            connect_timeout: self.env.config.limits.connect_timeout,
            explains_outage: backend.kind != PortKind::OneNode,
        };
        let router = Router::new(
            settings,
            backend.endpoint.capacity_of(upstream, &self.env.config),
            Instant::now(),
        );
        let (env, mailbox, server) =
            (self.env.clone(), self.mailbox.clone(), self.servers.vacant_key());
        self.servers.insert(Server::new(
            router,
            Tasks { env, backend: backend.clone(), upstream: upstream.clone(), mailbox, server },
        ))
    }
}
