//! A router joined to its clients and to the scripted server in memory. The fuzzer chooses what
//! moves next, and nothing moves that the router has not asked for.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use respguard::{
    guard::{Client, ScriptSource, Share},
    session::{Context, Session, Task, TaskResult},
    upstream::{Action, Capacity, Peer, Router, Settings},
};
use respguard_fuzz::canonical;

use crate::{
    CLIENTS,
    server::{self, Store},
};

/// A number is the most bytes that move.
#[derive(Debug, Arbitrary, Clone, Copy)]
pub enum Step {
    ClientWrites(u8),
    ClientReads(u8),
    ServerWrites(u8),
    ServerReads(u8),
    /// Opens a connection, finishes a task and writes the lanes.
    Chores,
    /// Each of the above, for every peer.
    Round(u8),
    Tick {
        millis: u8,
    },
    Replicate,
    HalfClose,
    /// These two happen only with a small number, or few conversations would be finished.
    Vanish(u8),
    Break(u8),
}

pub struct Network {
    pub store: Store,
    pub links: Vec<Link>,
    /// The server has closed a connection without being asked to.
    pub has_broken: bool,
    router: Router,
    connections: BTreeMap<usize, Connection>,
    dials: VecDeque<usize>,
    tasks: VecDeque<(u64, Task)>,
}

#[derive(Default)]
pub struct Link {
    pub unsent: Vec<u8>,
    pub received: Vec<u8>,
    pub has_vanished: bool,
    /// The commands that it sent to have the lanes opened.
    pub earlier_commands: usize,
    pub has_sent_eof: bool,
    /// `None` once the router has closed it.
    socket: Option<Socket>,
}

struct Connection {
    socket: Socket,
    server: server::Peer,
    is_half_closed: bool,
}

/// What a worker would remember of a socket.
#[derive(Clone, Copy)]
struct Socket {
    peer: Peer,
    has_output: bool,
    is_paused: bool,
}

impl Network {
    /// Connects the clients, which then take turns at pipelines of this depth until there are lanes.
    pub fn with_lanes(
        limit: Option<usize>,
        depth: usize,
        proves_small: bool,
        cx: &mut Context,
    ) -> Self {
        let connect_timeout = Duration::from_hours(1);
        let settings = Settings { connect_timeout, explains_outage: false };
        let mut router = Router::new(settings, Arc::new(Capacity::new(limit, 1)), cx.now);
        let connect = |id| {
            let position = router.add_client(Session::new(Client::new(id, None), None), false, cx);
            Link { socket: Some(Socket::new(Peer::Client(position))), ..Link::default() }
        };
        let links = (0..CLIENTS as u64).map(connect).collect();
        let (store, connections, dials, tasks) = Default::default();
        let mut network =
            Self { store, links, has_broken: false, router, connections, dials, tasks };
        network.act(cx);
        let key = Vec::from(format!("other:{CLIENTS}"));
        let [get, del] = ["GET", "DEL"].map(|name| canonical(&[name.into(), key.clone()]));
        (0..14).for_each(|_| _ = network.take_turns(&get.repeat(depth), depth, cx));
        (0..14).for_each(|_| _ = network.take_turns(&del.repeat(depth), depth, cx));
        if proves_small {
            let [multi, exec] = ["MULTI", "EXEC"].map(|name| canonical(&[name.into()]));
            let transaction = [multi, del, exec].concat();
            let shared: u64 = (0..20).map(|_| network.take_turns(&transaction, 3, cx)).sum();
            assert!(shared > 0 || limit.is_some() || cx.policy.share != Share::All);
        }
        assert!(limit.is_some() || network.router.lane_count() > 0);
        network.links.iter_mut().for_each(|link| link.received.clear());
        network
    }

    /// Has each client send these commands, and returns how many of them took a lane.
    fn take_turns(&mut self, requests: &[u8], commands: usize, cx: &mut Context) -> u64 {
        let before = cx.worker.counters.shared_commands;
        for link in &mut self.links {
            link.unsent = requests.into();
            link.earlier_commands += commands;
        }
        while self.step(0, Step::Round(u8::MAX), cx) {}
        cx.worker.counters.shared_commands - before
    }

    /// Lets each client say all that it has to say and leave, until the router has nothing left.
    pub fn finish(&mut self, cx: &mut Context) {
        for _ in 0..1000 {
            while self.step(0, Step::Round(u8::MAX), cx) {}
            if self.router.is_finished(true) {
                return assert_eq!((self.router.buffered(), cx.worker.job_bytes), (0, 0));
            }
            (0..CLIENTS).for_each(|client| _ = self.step(client, Step::HalfClose, cx));
            while self.step(0, Step::Round(u8::MAX), cx) {}
            self.step(0, Step::Tick { millis: 100 }, cx);
        }
        panic!("the conversation never ends");
    }

    /// Returns whether anything moved.
    pub fn step(&mut self, number: usize, step: Step, cx: &mut Context) -> bool {
        let has_moved = match step {
            Step::Round(most) => {
                use Step::*;
                let (clients, servers) = (CLIENTS, self.connections.len());
                let turns = [
                    (ClientWrites(most), clients),
                    (Chores, 1),
                    (ServerReads(most), servers),
                    (ServerWrites(most), servers),
                    (ClientReads(most), clients),
                ];
                let steps = turns.iter().flat_map(|&(step, peers)| (0..peers).zip([step; 64]));
                steps.filter(|&(peer, step)| self.step(peer, step, cx)).count() > 0
            }
            Step::Chores => self.do_chores(cx),
            Step::Tick { millis } => {
                cx.now += Duration::from_millis(millis.into());
                self.router.handle_tick(cx);
                false
            }
            Step::Replicate => {
                self.store.replicated = self.store.writes.len();
                false
            }
            Step::ServerReads(_) | Step::ServerWrites(_) | Step::Break(_) => {
                self.step_server(number, step, cx)
            }
            _ => self.step_client(number % CLIENTS, step, cx),
        };
        self.act(cx) || has_moved
    }

    fn step_client(&mut self, client: usize, step: Step, cx: &mut Context) -> bool {
        let (link, router) = (&mut self.links[client], &mut self.router);
        let Some(socket) = &mut link.socket else { return false };
        let has_ended = link.unsent.is_empty() && !link.has_sent_eof;
        match step {
            Step::ClientWrites(most) if !link.unsent.is_empty() && socket.may_read(router) => {
                let bytes: Vec<_> = link.unsent.drain(..length(&link.unsent, most)).collect();
                router.handle_input(socket.peer, &bytes, cx);
            }
            Step::ClientReads(_) if socket.has_output && link.has_vanished => {
                socket.has_output = false;
                router.transmit(socket.peer, cx, |_| None);
            }
            Step::ClientReads(most) if socket.has_output => {
                socket.write(router, most, cx, |bytes| link.received.extend_from_slice(bytes))
            }
            Step::HalfClose if has_ended && socket.may_read(router) => {
                link.has_sent_eof = true;
                router.handle_input(socket.peer, &[], cx);
            }
            Step::Vanish(..32) => (link.has_vanished, link.unsent) = (true, Vec::new()),
            _ => return false,
        }
        true
    }

    fn step_server(&mut self, number: usize, step: Step, cx: &mut Context) -> bool {
        let (count, router) = (self.connections.len().max(1), &mut self.router);
        let Some(connection) = self.connections.values_mut().nth(number % count) else {
            return false;
        };
        let Connection { socket, server, is_half_closed } = connection;
        let has_output = *is_half_closed || !server.output.is_empty();
        match step {
            Step::ServerReads(most) if socket.has_output => {
                socket.write(router, most, cx, |bytes| server.receive(bytes, &mut self.store))
            }
            Step::ServerWrites(most) if has_output && socket.may_read(router) => {
                let bytes: Vec<_> = server.output.drain(..length(&server.output, most)).collect();
                router.handle_input(socket.peer, &bytes, cx);
            }
            Step::Break(..32) => {
                self.has_broken = true;
                router.handle_input(socket.peer, &[], cx);
            }
            _ => return false,
        }
        true
    }

    fn do_chores(&mut self, cx: &mut Context) -> bool {
        let has_any = !(self.dials.is_empty() && self.tasks.is_empty());
        if let Some(position) = self.dials.pop_front() {
            let (socket, server) = (Socket::new(Peer::Server(position)), server::Peer::default());
            self.connections.insert(position, Connection { socket, server, is_half_closed: false });
            self.router.handle_connected(position, true, cx);
            self.act(cx);
        }
        if let Some((client, task)) = self.tasks.pop_front() {
            let Task::AnalyseScript(text) = task else { panic!("no client asks for that task") };
            let script = cx.shared.scripts.resolve(&ScriptSource::Text(&text), Instant::now);
            self.router.handle_task_result(client, TaskResult::Analysed(Some(script)), cx);
            self.act(cx);
        }
        self.router.flush_lanes();
        has_any
    }

    /// Returns whether the router asked for anything.
    fn act(&mut self, cx: &mut Context) -> bool {
        let mut has_asked = false;
        while let Some(action) = self.router.poll_action(cx) {
            has_asked = true;
            match action {
                Action::Write(peer) => self.socket(peer).for_each(|it| it.has_output = true),
                Action::Read(peer) => self.socket(peer).for_each(|it| it.is_paused = false),
                Action::Connect(position) => self.dials.push_back(position),
                Action::HalfClose(position) => {
                    self.connections.entry(position).and_modify(|it| it.is_half_closed = true);
                }
                Action::Close(Peer::Server(position)) => _ = self.connections.remove(&position),
                Action::Close(peer) => {
                    self.links.iter_mut().for_each(|it| _ = it.socket.take_if(|it| it.peer == peer))
                }
                Action::Run(client, task) => self.tasks.push_back((client, task)),
                Action::Ended(..) | Action::Notice(_) => {}
            }
        }
        has_asked
    }

    fn socket(&mut self, peer: Peer) -> impl Iterator<Item = &mut Socket> {
        let clients = self.links.iter_mut().filter_map(|link| link.socket.as_mut());
        let servers = self.connections.values_mut().map(|connection| &mut connection.socket);
        clients.chain(servers).filter(move |socket| socket.peer == peer)
    }
}

impl Socket {
    fn new(peer: Peer) -> Self {
        Self { peer, has_output: false, is_paused: false }
    }

    fn may_read(&mut self, router: &mut Router) -> bool {
        self.is_paused = self.is_paused || !router.may_read(self.peer);
        !self.is_paused
    }

    fn write(&mut self, router: &mut Router, most: u8, cx: &mut Context, to: impl FnOnce(&[u8])) {
        self.has_output = false;
        router.transmit(self.peer, cx, |bytes| {
            let sent = length(bytes, most);
            self.has_output = sent < bytes.len();
            to(&bytes[..sent]);
            Some(sent)
        });
    }
}

fn length(bytes: &[u8], most: u8) -> usize {
    bytes.len().min(usize::from(most) + 1)
}
