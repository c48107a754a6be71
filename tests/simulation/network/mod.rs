//! Proxies joined to their clients and to the model server in memory. Bytes arrive late and in
//! pieces, and nothing moves in a proxy that its router has not asked for.

mod agenda;
mod event_loop;
mod socket;
mod worker;

pub use worker::{CONNECT_TIMEOUT, LANE_NAME, PROTECTED, ProxyConfig, Worker};

use std::{collections::VecDeque, fmt, time::Duration};

use bytes::BytesMut;
use fastrand::Rng;

use self::{
    agenda::Agenda,
    socket::{Remote, Socket},
    worker::{ConnectionId, KeyCopy, Task},
};
use crate::{
    model::{Cause, Record, Server},
    trace::{Shown, Trace},
};

const SERVER_TICK: Duration = Duration::from_millis(100);

/// `A` is what the user of the network wants to be reminded of.
pub struct Network<A> {
    pub now: Duration,
    pub rng: Rng,
    pub server: Server,
    pub workers: Vec<Worker>,
    pub undo_store: Vec<KeyCopy>,
    pub refuses_connections: bool,
    pub is_disk_full: bool,
    quality: Quality,
    trace: Trace,
    agenda: Agenda<Event<A>>,
    happenings: VecDeque<Happening<A>>,
    loops: Vec<event_loop::EventLoop>,
    sockets: Vec<Socket>,
    /// The positions of the sockets, by client and by the server's connection.
    clients: Vec<usize>,
    connections: Vec<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct Quality {
    /// How many reads in a hundred get only a part of what is there.
    pub fragments: u8,
    /// How many deliveries in a thousand take many milliseconds.
    pub delays: u16,
    /// How many bytes a socket takes before its writer must wait.
    pub window: usize,
}

pub enum Happening<A> {
    /// No bytes mean that the proxy has closed the client.
    Received(usize, BytesMut),
    Recorded(Record),
    /// A worker has used a connection that the server has closed. With `is_end`, it has read the end.
    Lost {
        connection: usize,
        cause: Cause,
        is_end: bool,
    },
    /// This worker could not connect.
    Refused(usize),
    Alarm(A),
}

enum Event<A> {
    ProxyReads(usize),
    RemoteReads(usize),
    Dialed(usize, ConnectionId),
    TaskDone(usize, u64, Task),
    Flush(usize),
    Tick(usize),
    ServerTick,
    Alarm(A),
}

impl<A> Network<A> {
    pub fn new(
        server: Server,
        proxies: &[&ProxyConfig],
        quality: Quality,
        mut rng: Rng,
        trace: Trace,
    ) -> Self {
        let workers = Vec::from_iter(proxies.iter().flat_map(|it| Worker::of_proxy(it, &mut rng)));
        let mut network = Self {
            now: Duration::ZERO,
            undo_store: Vec::new(),
            refuses_connections: false,
            is_disk_full: false,
            agenda: Agenda::new(),
            happenings: VecDeque::new(),
            loops: workers.iter().map(|_| <_>::default()).collect(),
            sockets: Vec::new(),
            clients: Vec::new(),
            connections: Vec::new(),
            rng,
            server,
            workers,
            quality,
            trace,
        };
        network.agenda.add(SERVER_TICK, Event::ServerTick);
        (0..network.workers.len()).for_each(|worker| network.act(worker));
        network
    }

    /// Runs until there is something to tell.
    pub fn next(&mut self) -> Happening<A> {
        loop {
            if let Some(happening) = self.happenings.pop_front() {
                return happening;
            }
            let (now, event) = self.agenda.take_next().expect("the ticks never end");
            self.now = now;
            self.server.set_time(now);
            match event {
                Event::ProxyReads(socket) => self.read_in_proxy(socket),
                Event::RemoteReads(socket) => self.read_in_remote(socket),
                Event::Dialed(worker, connection) => self.finish_dial(worker, connection),
                Event::TaskDone(worker, client, task) => self.finish_task(worker, client, task),
                Event::Flush(worker) => self.flush(worker),
                Event::Tick(worker) => self.tick(worker),
                Event::ServerTick => {
                    self.agenda.add(now + SERVER_TICK, Event::ServerTick);
                    self.with_server(Server::tick);
                }
                Event::Alarm(alarm) => return Happening::Alarm(alarm),
            }
        }
    }

    pub fn set_alarm(&mut self, delay: Duration, alarm: A) {
        self.agenda.add(self.now + delay, Event::Alarm(alarm));
    }

    pub fn note(&self, line: fmt::Arguments) {
        self.trace.note(self.now, line);
    }

    /// Returns the new client's number.
    pub fn connect(&mut self, worker: usize) -> usize {
        let number = self.clients.len();
        self.note(format_args!("client {number} connects to worker {worker}"));
        let peer = self.workers[worker].add_client(number, self.now);
        let socket = self.add_socket(Socket::new(worker, peer, Remote::Client(number)));
        self.clients.push(socket);
        self.act(worker);
        number
    }

    pub fn send(&mut self, client: usize, bytes: &[u8]) {
        self.sockets[self.clients[client]].to_proxy.bytes.extend_from_slice(bytes);
        self.wake(self.clients[client]);
    }

    /// Unless the client `still_reads`, writes to it fail from now on.
    pub fn hang_up(&mut self, client: usize, still_reads: bool) {
        self.note(format_args!(
            "client {client} {}",
            if still_reads { "half-closes" } else { "closes" }
        ));
        let socket = &mut self.sockets[self.clients[client]];
        socket.has_crossed_end |= socket.is_paused && !socket.to_proxy.bytes.is_empty();
        (socket.to_proxy.is_closed, socket.is_paused) = (true, false);
        socket.from_proxy.is_over |= !still_reads;
        self.wake(self.clients[client]);
        self.resume_writing(self.clients[client]);
    }

    pub fn stall_client(&mut self, client: usize, time: Duration) {
        self.stall(self.clients[client], time);
    }

    pub fn stall_connection(&mut self, connection: usize, time: Duration) {
        self.stall(self.connections[connection], time);
    }

    pub fn delay_replies(&mut self, connection: usize, time: Duration) {
        self.note(format_args!("the replies on connection {connection} are held up for {time:?}"));
        self.sockets[self.connections[connection]].to_proxy.stalled_until = self.now + time;
    }

    pub fn operate(&mut self, command: &str) {
        self.note(format_args!("outside: {command}"));
        self.with_server(|server| server.operate(command));
    }

    /// Moves what the server has to say afterwards.
    pub fn with_server(&mut self, work: impl FnOnce(&mut Server)) {
        work(&mut self.server);
        self.happenings.extend(self.server.records.drain(..).map(Happening::Recorded));
        while let Some(connection) = self.server.changed.pop() {
            self.write_in_server(connection);
        }
    }

    /// Whether a failed write has kept the proxy from reading all that a departed client had sent.
    pub fn was_reset(&self, client: usize) -> bool {
        let socket = &self.sockets[self.clients[client]];
        socket.has_failed && !socket.to_proxy.bytes.is_empty()
    }

    /// Whether a client seemed active to the proxy after it had hung up.
    pub fn has_crossed_end(&self, client: usize) -> bool {
        self.sockets[self.clients[client]].has_crossed_end
    }

    pub fn worker_of(&self, connection: usize) -> usize {
        self.sockets[self.connections[connection]].worker
    }

    pub fn has_connections(&self, worker: usize) -> bool {
        let mut remotes = self.loops[worker].sockets.iter().map(|&at| self.sockets[at].remote);
        remotes.any(|remote| matches!(remote, Remote::Server(_)))
    }

    pub fn has_sockets(&self, worker: usize) -> bool {
        !self.loops[worker].sockets.is_empty()
    }

    pub fn is_lane(&self, connection: usize) -> bool {
        self.server.connections[connection].name.as_deref() == Some(LANE_NAME)
    }

    fn stall(&mut self, socket: usize, time: Duration) {
        self.note(format_args!("{} reads nothing for {time:?}", self.sockets[socket].remote));
        self.sockets[socket].from_proxy.stalled_until = self.now + time;
    }

    fn read_in_remote(&mut self, position: usize) {
        let socket = &mut self.sockets[position];
        if self.now < socket.from_proxy.stalled_until {
            return self.agenda.add(socket.from_proxy.stalled_until, Event::RemoteReads(position));
        }
        socket.from_proxy.is_due = false;
        if !socket.from_proxy.is_readable() {
            return;
        }
        let count = self.quality.piece(socket.from_proxy.bytes.len(), &mut self.rng);
        let (bytes, remote) = (socket.from_proxy.read(count), socket.remote);
        self.note(format_args!("{remote} reads {}", Shown(&bytes)));
        match remote {
            Remote::Client(client) => self.happenings.push_back(Happening::Received(client, bytes)),
            Remote::Server(at) if bytes.is_empty() => {
                self.with_server(|server| server.close(at, Cause::HungUp))
            }
            Remote::Server(at) => self.with_server(|server| server.receive(at, &bytes)),
        }
        self.wake(position);
        self.resume_writing(position);
    }

    fn write_in_server(&mut self, at: usize) {
        let (position, connection) = (self.connections[at], &mut self.server.connections[at]);
        let pipe = &mut self.sockets[position].to_proxy;
        let room = if pipe.is_over { usize::MAX } else { self.quality.window - pipe.bytes.len() };
        let written = connection.output.drain(..connection.output.len().min(room));
        if !pipe.is_over {
            pipe.bytes.extend_from_slice(written.as_slice());
        }
        drop(written);
        if let Some(cause) = connection.closed.filter(|_| connection.output.is_empty())
            && !std::mem::replace(&mut pipe.is_closed, true)
        {
            self.note(format_args!("the server closes connection {at}: {cause:?}"));
        }
        self.wake(position);
    }

    /// Has each end read what is there for it, after a while.
    fn wake(&mut self, position: usize) {
        let socket = &mut self.sockets[position];
        if !socket.is_paused && socket.to_proxy.becomes_due() {
            self.soon(Event::ProxyReads(position));
        }
        if self.sockets[position].from_proxy.becomes_due() {
            self.soon(Event::RemoteReads(position));
        }
    }

    fn soon(&mut self, event: Event<A>) {
        let longest = if self.rng.u16(..1000) < self.quality.delays { 30_000 } else { 150 };
        self.agenda.add(self.now + Duration::from_micros(self.rng.u64(10..longest)), event);
    }
}

impl Quality {
    pub const PERFECT: Self = Self { fragments: 0, delays: 0, window: 1 << 20 };

    fn piece(&self, length: usize, rng: &mut Rng) -> usize {
        if length > 1 && rng.u8(..100) < self.fragments { rng.usize(1..length) } else { length }
    }
}
