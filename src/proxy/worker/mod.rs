//! A thread that serves its share of the clients, in an event loop of its own and without locks.

mod accounting;
mod arrivals;

use std::{
    io::{self, ErrorKind},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, Cache};
use mio::{Events, Poll, event::Event};
use slab::Slab;

use super::{
    admission::Acceptor,
    backend::{PortKind, Target},
    environment::Environment,
    mailbox::{Mailbox, Message, Port},
    recorder::Recorder,
    server::{Io, Server},
    tasks::Tasks,
    token::Source,
};
use crate::{
    guard::Policy,
    session::{Context, TaskResult, WorkerState},
    upstream::Peer,
};

const TICK: Duration = Duration::from_millis(100);
const SHORTEST_TICK: Duration = Duration::from_millis(2);
const READ_BUFFER: usize = 128 * 1024;

/// With many busy clients, this many are answered at a time, while their sockets are in the cache.
const EVENTS_PER_ROUND: usize = 128;

/// A worker's buffers count towards the total in steps of this size.
const ACCOUNTING_STEP: usize = 64 * 1024;

type Work<'a> = dyn FnOnce(&mut Server, &mut Io, &mut Context) + 'a;

pub struct Worker {
    env: Arc<Environment>,
    acceptor: Arc<Acceptor>,
    mailbox: Arc<Mailbox>,
    /// Each with whether accepting has failed, and is to be tried again at the next tick.
    ports: Slab<(Weak<Port>, bool)>,
    servers: Slab<Server>,
    /// The servers that have had input in this turn of the loop.
    touched: Vec<usize>,
    io: Io,
    /// One for each endpoint.
    policies: Vec<Cache<Arc<ArcSwap<Policy>>, Arc<Policy>>>,
    state: WorkerState,
    recorder: Recorder,
    phase: Phase,
    /// What this worker has added to the gauges of buffered bytes, connections and lanes.
    published: [u64; 3],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// Delayed TTLs are attached by `ttls_by`, even if that cuts their grace period short.
    Draining {
        settle: bool,
        ttls_by: Instant,
    },
    Stopped,
}

impl Worker {
    pub fn new(
        env: Arc<Environment>,
        acceptor: Arc<Acceptor>,
        mailbox: Arc<Mailbox>,
        registry: mio::Registry,
    ) -> Self {
        let (closing, unread, ended, warnings) = Default::default();
        let buffer = vec![0; READ_BUFFER].into();
        Self {
            acceptor,
            mailbox,
            ports: Slab::new(),
            servers: Slab::new(),
            touched: Vec::new(),
            io: Io {
                registry,
                buffer,
                #[cfg(target_os = "linux")]
                splicer: Default::default(),
                closing,
                unread,
                ended,
                waits_for_audit: false,
                warnings,
            },
            policies: env
                .endpoints
                .iter()
                .map(|endpoint| Cache::new(endpoint.policy.clone()))
                .collect(),
            state: WorkerState::new(fastrand::u64(..)),
            recorder: env.outputs.recorder(),
            phase: Phase::Serving,
            published: [0; 3],
            env,
        }
    }

    /// Returns when the worker has drained, or has been told to stop.
    pub fn run(mut self, mut poll: Poll) -> io::Result<()> {
        let (mut events, mut now) = (Events::with_capacity(1024), Instant::now());
        let (mut ticked_at, mut published_at) = (now, now);
        while !self.is_finished() {
            let deadlines = self.servers.iter().filter_map(|(_, it)| it.router.poll_deadline(now));
            let wanted = deadlines.chain(self.io.waits_for_audit.then_some(now)).min();
            let next_tick = wanted.map_or(ticked_at + TICK, |at| {
                at.clamp(ticked_at + SHORTEST_TICK, ticked_at + TICK)
            });
            let has_unread = !(self.io.unread.is_empty() || self.io.waits_for_audit);
            let timeout =
                if has_unread { Duration::ZERO } else { next_tick.saturating_duration_since(now) };
            match poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => events.clear(),
                polled => polled?,
            }
            self.turn(&events);
            now = Instant::now();
            if now >= next_tick {
                self.tick(now);
                ticked_at = now;
            }
            self.flush();
            if now >= published_at + TICK {
                self.publish();
                published_at = now;
            }
        }
        for server in self.server_positions() {
            self.with_server(server, |server, _, cx| {
                server.router.close_all("the proxy stopped", cx)
            });
            self.with_server(server, |server, _, cx| {
                server
                    .router
                    .take_procedures()
                    .into_iter()
                    .for_each(|procedure| procedure.abandon("the proxy stopped", cx))
            });
        }
        self.publish();
        Ok(())
    }

    #[inline]
    fn turn(&mut self, events: &Events) {
        self.io.waits_for_audit =
            self.env.outputs.audit.as_ref().is_some_and(|audit| audit.is_behind());
        let unread = std::mem::take(&mut self.io.unread);
        // Requests go out first, so that the server works on them while replies are relayed.
        // A connection that has closed must be known first, or requests would be lost on it.
        let is_reply = |event: &&Event| {
            matches!(Source::of(event.token()), Source::Peer(_, Peer::Server(_)))
                && !event.is_read_closed()
        };
        for (handled, event) in (1..).zip(events.iter().filter(|event| !is_reply(event))) {
            self.handle_event(event);
            if handled % EVENTS_PER_ROUND == 0 {
                self.flush();
                self.read_lanes();
            }
        }
        self.flush();
        events.iter().filter(is_reply).for_each(|event| self.handle_event(event));
        for source in unread {
            match source {
                Source::Peer(server, peer) => {
                    self.with_server(server, |server, io, cx| server.resume_reading(peer, io, cx))
                }
                Source::Port(port) => self.accept(port),
                Source::Closing(_) | Source::Mailbox => {}
            }
        }
    }

    #[inline]
    fn handle_event(&mut self, event: &Event) {
        match Source::of(event.token()) {
            Source::Peer(server, peer) => {
                self.with_server(server, |server, io, cx| server.handle_event(peer, event, io, cx))
            }
            Source::Port(port) => self.accept(port),
            Source::Closing(position) => self.io.closing.handle_event(
                position,
                event,
                &self.io.registry,
                &mut self.io.buffer,
            ),
            Source::Mailbox => {
                self.mailbox.take_all().into_iter().for_each(|message| self.handle_message(message))
            }
        }
    }

    /// The event for a lane's replies comes only after those of all the clients that are ready now.
    fn read_lanes(&mut self) {
        for position in self.server_positions() {
            self.with_server(position, Server::read_lanes);
        }
    }

    /// Writes each lane once, with all that has been put on it.
    #[inline]
    fn flush(&mut self) {
        while let Some(position) = self.touched.pop() {
            if self.servers.get(position).is_some_and(|server| server.router.has_unflushed_lanes())
            {
                self.with_server(position, |server, _, _| server.router.flush_lanes());
            }
        }
    }

    /// Lends a server its context, and then carries out what its router asks for.
    #[inline]
    fn with_server(
        &mut self,
        position: usize,
        work: impl FnOnce(&mut Server, &mut Io, &mut Context),
    ) {
        let Some(server) = self.servers.get_mut(position) else { return };
        let endpoint = &self.env.endpoints[server.tasks.backend.endpoint.index];
        let buffered = server.router.buffered();
        self.recorder.begin_batch();
        let cx = &mut Context {
            now: Instant::now(),
            policy: self.policies[endpoint.index].load(),
            shared: &endpoint.sessions,
            worker: &mut self.state,
            observer: &mut self.recorder,
            audit_failed: self
                .env
                .outputs
                .audit
                .as_ref()
                .is_some_and(|audit| audit.refuses_commands()),
        };
        work(server, &mut self.io, cx);
        server.act(&mut self.io, cx);
        let has_grown = server.router.buffered() / ACCOUNTING_STEP > buffered / ACCOUNTING_STEP;
        if self.touched.last() != Some(&position) {
            self.touched.push(position);
        }
        if has_grown || !(self.recorder.checks.is_empty() && self.io.ended.is_empty()) {
            self.handle_side_effects(position, has_grown);
        }
    }

    #[inline(never)]
    fn handle_side_effects(&mut self, position: usize, has_grown: bool) {
        self.io
            .ended
            .drain(..)
            .for_each(|(client, reason)| self.recorder.disconnected(&client, reason));
        let checks = std::mem::take(&mut self.recorder.checks);
        if !checks.is_empty() {
            let schedule = |server: &mut Server, _: &mut Io, cx: &mut Context| {
                checks.into_iter().for_each(|check| server.router.schedule(check, cx))
            };
            self.with_server_boxed(position, Box::new(schedule));
        }
        if has_grown {
            self.enforce_total_buffer();
        }
    }

    /// For calls from within [`with_server`](Self::with_server), which cannot be inlined into itself.
    fn with_server_boxed(&mut self, position: usize, work: Box<Work>) {
        self.with_server(position, work);
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Listen(port) => {
                let (open, position) = (port.upgrade(), self.ports.insert((port, false)));
                let registered = open.map(|port| {
                    port.listener.register(&self.io.registry, Source::Port(position).token())
                });
                registered.and_then(Result::err).inspect(|error| self.acceptor.warn(error));
            }
            Message::Serve(arrival) => self.serve(arrival),
            Message::Dialed { server, connection, outcome } => self
                .with_server(server, |server, io, cx| {
                    server.handle_dialed(connection, outcome, io, cx)
                }),
            Message::Analysed { server, client, script } => {
                self.finish_task(server, client, TaskResult::Analysed(script))
            }
            Message::Saved { server, client, outcome } => {
                self.finish_task(server, client, TaskResult::Saved(outcome))
            }
            Message::Drain { settle } => {
                let ttls_by = Instant::now() + self.env.config.limits.drain_timeout / 2;
                self.phase = Phase::Draining { settle, ttls_by };
                for server in self.server_positions() {
                    self.with_server(server, |server, _, cx| {
                        server.router.handle_drain(ttls_by, cx)
                    });
                }
            }
            Message::Stop => self.phase = Phase::Stopped,
        }
    }

    fn finish_task(&mut self, server: usize, client: u64, result: TaskResult) {
        self.with_server(server, |server, _, cx| {
            server.router.handle_task_result(client, result, cx)
        });
    }

    fn tick(&mut self, now: Instant) {
        for position in self.server_positions() {
            let Tasks { backend, upstream, .. } = &self.servers[position].tasks;
            if !backend.still_uses(upstream) || self.servers[position].is_replaced {
                match backend.kind {
                    PortKind::AnyNode => self.servers[position].is_replaced = true,
                    PortKind::Primary | PortKind::OneNode => self.replace_server(position),
                }
            }
            self.with_server(position, |server, _, cx| server.router.handle_tick(cx));
        }
        self.servers.retain(|_, server| !(server.is_replaced && server.router.is_unused()));
        self.ports.retain(|_, (port, _)| port.strong_count() > 0);
        let failed = self.ports.iter().filter(|(_, (_, has_failed))| *has_failed);
        self.io.unread.extend(failed.map(|(position, _)| Source::Port(position)));
        self.io.closing.expire(now);
        self.enforce_total_buffer();
    }

    /// Closes the clients of a server that is no longer the primary. Its successor gets their TTLs.
    fn replace_server(&mut self, position: usize) {
        if !std::mem::replace(&mut self.servers[position].is_replaced, true) {
            self.with_server(position, |server, _, cx| {
                server.router.close_all("the primary has changed", cx)
            });
        }
        let backend = self.servers[position].tasks.backend.clone();
        if let Target::Server(upstream) = backend.target() {
            let successor = self.server_for(&backend, &upstream);
            let procedures = self.servers[position].router.take_procedures();
            self.with_server(successor, |server, _, cx| {
                server.router.add_procedures(procedures, cx)
            });
        }
    }

    fn is_finished(&self) -> bool {
        match self.phase {
            Phase::Serving => false,
            Phase::Draining { settle, .. } => {
                self.mailbox.clients.load(Relaxed) == 0
                    && self
                        .servers
                        .iter()
                        .all(|(_, server)| server.router.is_finished(settle, Instant::now()))
            }
            Phase::Stopped => true,
        }
    }

    fn server_positions(&self) -> Vec<usize> {
        self.servers.iter().map(|(position, _)| position).collect()
    }
}
