//! The load generators. They share a core with what they measure, so requests are encoded in
//! advance and checking a reply is one comparison of bytes.

use std::io::{ErrorKind, Read, Write};
use std::iter::Cycle;
use std::net::SocketAddr;
use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::traffic::Traffic;
use crate::wire::{Batch, Client, TIMEOUT, array, bulk, check};

pub const WARM_UP: Duration = Duration::from_millis(100);

pub trait Load {
    /// Starts batches for this long, at least one, and awaits the replies to all of them.
    fn run(&mut self, duration: Duration) -> Result<Tally>;

    /// Twice, so that each of thousands of clients has sent more than one batch.
    fn warm_up(&mut self) -> Result<()> {
        (0..2).try_for_each(|_| self.run(WARM_UP).map(drop))
    }
}

#[derive(Default)]
pub struct Tally {
    pub commands: usize,
    /// For each batch, from its first byte sent to its last byte received.
    pub latencies: Vec<Duration>,
}

/// Many connections, each with one batch in flight.
pub struct Steady<'a> {
    poll: Poll,
    connections: Vec<Connection<'a>>,
    batches: Cycle<slice::Iter<'a, Batch>>,
    buffer: Vec<u8>,
    events: Option<Events>,
    in_flight: usize,
}

impl<'a> Steady<'a> {
    pub fn connect(address: SocketAddr, traffic: Traffic, batches: &'a [Batch]) -> Result<Self> {
        let poll = Poll::new()?;
        let mut connections = Vec::new();
        for index in 0..traffic.clients {
            let mut client = Client::connect(address)?;
            if traffic.resp3 {
                client.switch_to_resp3()?;
            }
            // Waiting for an answer keeps the listener's backlog from overflowing.
            client.exchange(&Batch::of(&["PING"], "+PONG\r\n"))?;
            let stream = client.into_stream();
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream);
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut stream, Token(index), interest)?;
            let started = Instant::now();
            connections.push(Connection { stream, unsent: &[], awaited: &[], started });
        }
        let (batches, buffer) = (batches.iter().cycle(), vec![0; 256 << 10]);
        Ok(Self { poll, connections, batches, buffer, events: None, in_flight: 0 })
    }

    fn start_batch(&mut self, index: usize, now: Instant, tally: &mut Tally) -> Result<()> {
        let batch = self.batches.next().expect("a scenario has at least one batch");
        tally.commands += batch.commands;
        self.in_flight += 1;
        let connection = &mut self.connections[index];
        connection.unsent = &batch.request;
        connection.awaited = &batch.reply;
        connection.started = now;
        connection.send()
    }

    /// Takes the replies that come within `wait`. Until `repeat_until`, each starts a new batch.
    fn receive(&mut self, wait: Duration, repeat_until: Instant, tally: &mut Tally) -> Result<()> {
        let capacity = self.connections.len();
        let mut events = self.events.take().unwrap_or_else(|| Events::with_capacity(capacity));
        self.poll.poll(&mut events, Some(wait))?;
        ensure!(wait < TIMEOUT || !events.is_empty(), "no reply for {TIMEOUT:?}");
        for event in &events {
            let Token(index) = event.token();
            let connection = &mut self.connections[index];
            connection.send()?;
            let finished = event.is_readable() && connection.receive(&mut self.buffer)?;
            ensure!(!event.is_read_closed(), "the connection closed");
            if finished {
                let now = Instant::now();
                tally.latencies.push(now - connection.started);
                self.in_flight -= 1;
                if now < repeat_until {
                    self.start_batch(index, now, tally)?;
                }
            }
        }
        self.events = Some(events);
        Ok(())
    }
}

impl Load for Steady<'_> {
    fn run(&mut self, duration: Duration) -> Result<Tally> {
        let deadline = Instant::now() + duration;
        let mut tally = Tally::default();
        for index in 0..self.connections.len() {
            self.start_batch(index, Instant::now(), &mut tally)?;
        }
        while self.in_flight > 0 {
            self.receive(TIMEOUT, deadline, &mut tally)?;
        }
        Ok(tally)
    }
}

/// Clients that take turns on a fixed schedule. Latency counts from when a batch was due, so one
/// that is held up by the one before is not left out.
pub struct Paced<'a> {
    pub clients: Steady<'a>,
    /// Batches a second for each client.
    pub rate: u32,
}

impl Load for Paced<'_> {
    fn run(&mut self, duration: Duration) -> Result<Tally> {
        let (clients, started) = (&mut self.clients, Instant::now());
        let gap = Duration::from_secs(1) / (self.rate * clients.connections.len() as u32);
        let mut tally = Tally::default();
        let schedule = (0..).map(|turn| started + gap * turn);
        let turns = (0..clients.connections.len()).cycle().zip(schedule);
        for (index, due) in turns.take_while(|&(_, due)| due < started + duration) {
            while let Some(wait) = due.checked_duration_since(Instant::now()) {
                clients.receive(wait, started, &mut tally)?;
            }
            while !clients.connections[index].awaited.is_empty() {
                clients.receive(TIMEOUT, started, &mut tally)?;
            }
            clients.start_batch(index, due, &mut tally)?;
        }
        while clients.in_flight > 0 {
            clients.receive(TIMEOUT, started, &mut tally)?;
        }
        Ok(tally)
    }
}

/// Clients that have just connected, and each send a fixed number of batches.
pub struct Crowd<'a> {
    pub address: SocketAddr,
    pub traffic: Traffic,
    pub batches: &'a [Batch],
    pub each: usize,
}

impl Load for Crowd<'_> {
    fn run(&mut self, _: Duration) -> Result<Tally> {
        let mut clients = Steady::connect(self.address, self.traffic, self.batches)?;
        let mut tally = Tally::default();
        for _ in 0..self.each {
            let round = clients.run(Duration::ZERO)?;
            tally.commands += round.commands;
            tally.latencies.extend(round.latencies);
        }
        Ok(tally)
    }

    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A new connection for every batch.
pub struct Reconnect<'a> {
    pub address: SocketAddr,
    pub login: Vec<Batch>,
    pub batches: &'a [Batch],
}

impl Load for Reconnect<'_> {
    fn run(&mut self, duration: Duration) -> Result<Tally> {
        one_at_a_time(duration, |turn| {
            let batch = &self.batches[turn % self.batches.len()];
            Client::connect_with(self.address, &self.login)?.exchange(batch)?;
            Ok(batch.commands)
        })
    }
}

/// One publisher, which waits until every subscriber has its message.
pub struct FanOut {
    publisher: Client,
    subscribers: Vec<Client>,
}

impl FanOut {
    const CHANNEL: &str = "news";

    pub fn connect(address: SocketAddr, subscribers: usize) -> Result<Self> {
        let confirmation = format!("*3\r\n{}{}:1\r\n", bulk("subscribe"), bulk(Self::CHANNEL));
        let subscribe = Batch::of(&["SUBSCRIBE", Self::CHANNEL], &confirmation);
        let subscriber = |_| {
            let mut client = Client::connect(address)?;
            client.exchange(&subscribe)?;
            Ok(client)
        };
        let subscribers = (0..subscribers).map(subscriber).collect::<Result<_>>()?;
        Ok(Self { publisher: Client::connect(address)?, subscribers })
    }
}

impl Load for FanOut {
    fn run(&mut self, duration: Duration) -> Result<Tally> {
        let receivers = format!(":{}\r\n", self.subscribers.len());
        one_at_a_time(duration, |turn| {
            let text = format!("{turn:064}");
            self.publisher.exchange(&Batch::of(&["PUBLISH", Self::CHANNEL, &text], &receivers))?;
            let message = array(["message", Self::CHANNEL, &text].iter());
            for subscriber in &mut self.subscribers {
                subscriber.expect(message.as_bytes())?;
            }
            Ok(1)
        })
    }
}

struct Connection<'a> {
    stream: TcpStream,
    unsent: &'a [u8],
    awaited: &'a [u8],
    started: Instant,
}

impl Connection<'_> {
    fn send(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(self.unsent) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                written => self.unsent = &self.unsent[written?..],
            }
        }
        Ok(())
    }

    /// Reads what has arrived, and says whether that completes the batch.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<bool> {
        loop {
            let length = match self.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                length => length?,
            };
            self.awaited = check(&buffer[..length], self.awaited)?;
            // A short read means that the socket is empty, so another read is not needed.
            if self.awaited.is_empty() || length < buffer.len() {
                return Ok(self.awaited.is_empty());
            }
        }
    }
}

/// Repeats a step, which is given its turn and returns the number of commands that it sent.
fn one_at_a_time(
    duration: Duration,
    mut step: impl FnMut(usize) -> Result<usize>,
) -> Result<Tally> {
    let mut tally = Tally::default();
    let mut started = Instant::now();
    let deadline = started + duration;
    loop {
        tally.commands += step(tally.latencies.len())?;
        let now = Instant::now();
        tally.latencies.push(now - started);
        if now >= deadline {
            return Ok(tally);
        }
        started = now;
    }
}
