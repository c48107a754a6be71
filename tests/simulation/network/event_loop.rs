//! What a worker's event loop does: it reads, writes and dials as its router asks.

use std::time::Duration;

use super::{
    Event, Happening, Network,
    socket::{Remote, Socket},
    worker::{Action, ConnectionId, Peer, Task},
};
use crate::{model::Cause, trace::Shown};

const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct EventLoop {
    /// Those that the router has not closed.
    pub sockets: Vec<usize>,
    ticked_at: Duration,
    next_tick: Option<Duration>,
    will_flush: bool,
}

impl<A> Network<A> {
    pub(super) fn add_socket(&mut self, socket: Socket) -> usize {
        let (worker, position) = (socket.worker, self.sockets.len());
        assert!(self.socket_of(worker, socket.peer.unwrap()).is_none(), "an id is in use twice");
        self.loops[worker].sockets.push(position);
        self.sockets.push(socket);
        position
    }

    /// Carries out what the router asks for, until it has nothing more.
    pub(super) fn act(&mut self, worker: usize) {
        while let Some(action) = self.workers[worker].poll_action(self.now) {
            match action {
                Action::Write(peer) => self.with_socket(worker, peer, Self::write_in_proxy),
                Action::Read(peer) => self.with_socket(worker, peer, |network, position| {
                    network.sockets[position].is_paused = false;
                }),
                Action::Connect(connection) => self.soon(Event::Dialed(worker, connection)),
                Action::HalfClose(connection) => {
                    self.with_socket(worker, Peer::Server(connection), |network, position| {
                        network.sockets[position].from_proxy.is_closed = true;
                    })
                }
                Action::Close(peer) => self.with_socket(worker, peer, Self::close_in_proxy),
                Action::Run(client, task) => self.soon(Event::TaskDone(worker, client, task)),
                Action::Ended(client, reason) => {
                    self.note(format_args!("client {} has ended: {reason}", client.id))
                }
                Action::Notice(notice) => self.note(format_args!("worker {worker}: {notice:?}")),
            }
        }
        let (state, router) = (&mut self.loops[worker], &self.workers[worker]);
        if router.has_unflushed_lanes() && !std::mem::replace(&mut state.will_flush, true) {
            self.agenda
                .add(self.now + Duration::from_micros(self.rng.u64(..80)), Event::Flush(worker));
        }
        // An event loop sleeps for whole milliseconds.
        let deadline =
            router.deadline(self.now).map(|at| at.max(state.ticked_at + Duration::from_millis(1)));
        let tick = deadline.unwrap_or(Duration::MAX).min(state.ticked_at + TICK).max(self.now);
        if state.next_tick.is_none_or(|planned| tick < planned) {
            state.next_tick = Some(tick);
            self.agenda.add(tick, Event::Tick(worker));
        }
    }

    pub(super) fn read_in_proxy(&mut self, position: usize) {
        let socket = &mut self.sockets[position];
        if self.now < socket.to_proxy.stalled_until {
            return self.agenda.add(socket.to_proxy.stalled_until, Event::ProxyReads(position));
        }
        socket.to_proxy.is_due = false;
        let (worker, remote) = (socket.worker, socket.remote);
        let Some(peer) = socket.peer.filter(|_| socket.to_proxy.is_readable()) else { return };
        // As in a real worker, a client that has hung up is read to its end.
        let has_left =
            socket.to_proxy.is_closed && !socket.has_failed && matches!(peer, Peer::Client(_));
        if !(has_left || self.workers[worker].may_read(peer, self.now)) {
            return socket.is_paused = true;
        }
        if self.splice(position) {
            return;
        }
        let socket = &mut self.sockets[position];
        // A full server's one short line is all that its connection ever carries, in one segment.
        let is_refusal = socket.to_proxy.bytes.starts_with(b"-ERR max number");
        let length = socket.to_proxy.bytes.len();
        let count = if is_refusal { length } else { self.quality.piece(length, &mut self.rng) };
        let bytes = socket.to_proxy.read(count);
        self.note(format_args!("worker {worker} reads from {remote}: {}", Shown(&bytes)));
        if let Remote::Server(connection) = remote {
            self.report_loss(connection, bytes.is_empty());
            self.write_in_server(connection);
        }
        self.workers[worker].handle_input(peer, &bytes, self.now);
        self.wake(position);
        self.act(worker);
    }

    /// The socket has room again, or a write to it would fail.
    pub(super) fn resume_writing(&mut self, position: usize) {
        if self.sockets[position].is_full {
            self.write_in_proxy(position);
            self.wake(position);
            self.act(self.sockets[position].worker);
        }
    }

    pub(super) fn finish_dial(&mut self, worker: usize, id: ConnectionId) {
        if self.refuses_connections {
            self.note(format_args!("worker {worker} cannot connect"));
            self.happenings.push_back(Happening::Refused(worker));
            self.workers[worker].handle_refusal(id, self.now);
        } else {
            let at = self.server.connections.len();
            self.note(format_args!("worker {worker} opens connection {at}"));
            let socket = self.add_socket(Socket::new(worker, Peer::Server(id), Remote::Server(at)));
            self.connections.push(socket);
            self.with_server(|server| _ = server.accept());
            self.workers[worker].handle_connected(id, self.now);
        }
        self.act(worker);
    }

    pub(super) fn finish_task(&mut self, worker: usize, client: u64, task: Task) {
        self.note(format_args!("a task for client {client} is done"));
        let copies = self.workers[worker].run_task(client, task, !self.is_disk_full, self.now);
        self.undo_store.extend(copies);
        self.act(worker);
    }

    pub(super) fn flush(&mut self, worker: usize) {
        self.loops[worker].will_flush = false;
        self.workers[worker].flush_lanes();
        self.act(worker);
    }

    /// A tick that an earlier one has replaced is ignored.
    pub(super) fn tick(&mut self, worker: usize) {
        let state = &mut self.loops[worker];
        if state.next_tick.take_if(|planned| *planned == self.now).is_some() {
            state.ticked_at = self.now;
            self.workers[worker].handle_tick(self.now);
            self.act(worker);
        }
    }

    /// Moves bytes from a connection straight to its client, if the router allows that.
    fn splice(&mut self, position: usize) -> bool {
        let Socket { worker, peer: Some(Peer::Server(id)), remote: Remote::Server(at), .. } =
            self.sockets[position]
        else {
            return false;
        };
        let (sockets, mut target) = (&mut self.sockets, position);
        let moved = self.workers[worker].splice(id, self.now, |client, most| {
            let mut open = self.loops[worker].sockets.iter().copied();
            target = open.find(|&at| sockets[at].peer == Some(client)).unwrap();
            let [from, to] = sockets.get_disjoint_mut([position, target]).unwrap();
            let room = self.quality.window - to.from_proxy.bytes.len();
            let is_open = !(to.from_proxy.is_over || to.from_proxy.is_closed);
            let length = if is_open { most.min(room).min(from.to_proxy.bytes.len()) } else { 0 };
            to.from_proxy.bytes.unsplit(from.to_proxy.bytes.split_to(length));
            length
        });
        if moved > 0 {
            self.note(format_args!("worker {worker} splices {moved} bytes from connection {at}"));
            self.write_in_server(at);
            [position, target].into_iter().for_each(|socket| self.wake(socket));
        }
        moved > 0
    }

    fn write_in_proxy(&mut self, position: usize) {
        let socket = &mut self.sockets[position];
        socket.is_full = false;
        let Some(peer) = socket.peer else { return };
        // The first writes to a peer that has closed may still succeed.
        let is_reset = match socket.remote {
            Remote::Client(_) => socket.from_proxy.is_over,
            Remote::Server(at) => self.server.connections[at].closed.is_some(),
        };
        socket.has_crossed_end |= socket.to_proxy.is_closed && !socket.to_proxy.is_over;
        let (pipe, remote) = (&mut socket.from_proxy, socket.remote);
        let fails = pipe.is_closed || (is_reset && self.rng.bool());
        self.workers[socket.worker].transmit(peer, self.now, |bytes| {
            if fails || pipe.is_over {
                return (!fails).then_some(bytes.len());
            }
            let sent = bytes.len().min(self.quality.window - pipe.bytes.len());
            pipe.bytes.extend_from_slice(&bytes[..sent]);
            socket.is_full = sent < bytes.len();
            Some(sent)
        });
        socket.has_failed |= fails;
        if let (Remote::Server(connection), true) = (remote, fails) {
            self.report_loss(connection, false);
        }
    }

    fn close_in_proxy(&mut self, position: usize) {
        let socket = &mut self.sockets[position];
        (socket.peer, socket.from_proxy.is_closed, socket.to_proxy.is_over) = (None, true, true);
        let (worker, remote) = (socket.worker, socket.remote);
        self.loops[worker].sockets.retain(|&open| open != position);
        self.note(format_args!("worker {worker} closes {remote}"));
    }

    fn report_loss(&mut self, connection: usize, is_end: bool) {
        let cause = self.server.connections[connection].closed.filter(|&it| it != Cause::HungUp);
        self.happenings.extend(cause.map(|cause| Happening::Lost { connection, cause, is_end }));
    }

    fn with_socket(&mut self, worker: usize, peer: Peer, work: impl FnOnce(&mut Self, usize)) {
        if let Some(position) = self.socket_of(worker, peer) {
            work(self, position);
            self.wake(position);
        }
    }

    fn socket_of(&self, worker: usize, peer: Peer) -> Option<usize> {
        self.loops[worker].sockets.iter().copied().find(|&at| self.sockets[at].peer == Some(peer))
    }
}
