//! A client that follows its script, and holds every line that it gets against its twin.

use std::{collections::VecDeque, fmt::Write, time::Duration};

use bytes::BytesMut;
use fastrand::Rng;

use crate::{
    conditions::Conditions,
    model::encode,
    network::Network,
    script::Step,
    twin::{Claim, Twin},
    world::Alarm,
};

pub struct Client {
    pub number: usize,
    pub worker: usize,
    pub twin: Twin,
    pub state: State,

    /// It hung up because a pause held its commands for long.
    pub has_given_up: bool,
    pub hung_up_at: Option<Duration>,
    /// When it last sent anything, and when its last silence of a second or more ended.
    pub sent_at: Duration,
    pub woke_at: Option<Duration>,
    /// When it last sent or got anything.
    pub active_at: Duration,
    /// Until then it does not read, or waits for another app.
    pub is_delayed_until: Duration,
    steps: VecDeque<Step>,
    /// How many commands in a hundred it sends in a form that is not canonical.
    sloppiness: u8,
    unread: BytesMut,
    /// How much of it is known to hold no line end.
    searched: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Awaiting,
    Sleeping,
    /// It has half-closed, and reads to the end.
    Leaving,
    Gone,
}

impl Client {
    pub fn join(worker: usize, steps: VecDeque<Step>, network: &mut Network<Alarm>) -> Self {
        Self {
            number: network.connect(worker),
            twin: Twin::new(network.server.setup),
            state: State::Sleeping,

            has_given_up: false,
            hung_up_at: None,
            sent_at: network.now,
            woke_at: None,
            active_at: network.now,
            is_delayed_until: Duration::ZERO,
            sloppiness: if network.rng.u8(..4) == 0 { 30 } else { 0 },
            unread: BytesMut::new(),
            searched: 0,
            worker,
            steps,
        }
    }

    /// Follows the script until it has to wait.
    pub fn proceed(&mut self, network: &mut Network<Alarm>, conditions: &Conditions) {
        let mut pipeline = Vec::new();
        let pause = loop {
            match self.steps.pop_front().expect("a script ends by hanging up") {
                Step::Say(line) => {
                    spell(&line, self.sloppiness, &mut network.rng, &mut pipeline);
                    self.twin.add(line, network.now, conditions);
                }
                step @ (Step::Await | Step::Outlive(_)) if self.twin.expects_more() => {
                    self.steps.push_front(step);
                    break None;
                }
                Step::Await => {}
                Step::Sleep(time) => break Some(time),
                Step::Outlive(time) => {
                    self.twin.outlive(time);
                    break Some(time);
                }
                Step::StopReading(time) => {
                    network.stall_client(self.number, time);
                    self.is_delayed_until = self.is_delayed_until.max(network.now + time);
                }
                Step::Outside(command) => {
                    // A subscriber waits for its message only from now.
                    self.is_delayed_until = self.is_delayed_until.max(network.now);
                    network.operate(&command);
                    self.twin.operate(command);
                }
                Step::Produce(command) => {
                    let delay = Duration::from_micros(1 << network.rng.u8(5..22));
                    network.set_alarm(delay, Alarm::Produce(command.clone()));
                    self.is_delayed_until = self.is_delayed_until.max(network.now + delay);
                    self.twin.operate(command);
                }
                Step::ProduceLate(command) => {
                    network.set_alarm(Duration::from_secs(4), Alarm::Produce(command))
                }
                Step::HangUp { still_reads } => {
                    self.send(&pipeline, network);
                    return self.hang_up(still_reads, network);
                }
            }
        };
        self.send(&pipeline, network);
        self.state = pause.map_or(State::Awaiting, |_| State::Sleeping);
        pause.into_iter().for_each(|time| network.set_alarm(time, Alarm::Wake(self.number)));
    }

    pub fn hang_up(&mut self, still_reads: bool, network: &mut Network<Alarm>) {
        network.hang_up(self.number, still_reads);
        self.hung_up_at = Some(network.now);
        self.state = if still_reads { State::Leaving } else { State::Gone };
    }

    pub fn receive(&mut self, bytes: BytesMut, now: Duration) {
        self.active_at = now;
        self.unread.unsplit(bytes);
    }

    /// Checks the next whole line, if one has come.
    pub fn check_line(&mut self, conditions: &Conditions) -> Option<Option<Claim>> {
        let searched = std::mem::replace(&mut self.searched, self.unread.len());
        let end = searched + memchr::memchr(b'\n', &self.unread[searched..])?;
        let line = self.unread.split_to(end + 1);
        self.searched = 0;
        Some(self.twin.check(&line, conditions))
    }

    pub fn waits_since(&self) -> Duration {
        self.twin.unconfirmed().first().map_or(self.sent_at, |sent| sent.at)
    }

    pub fn has_partial_line(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Whether it has, or has had, state that keeps its connection from being reclaimed.
    pub fn may_keep_connection(&self) -> bool {
        let mut sent = self.twin.sent().iter().map(|sent| &sent.line);
        let mut unconfirmed = self.twin.unconfirmed().iter().map(|sent| sent.name());
        self.twin.connection().has_state()
            || self.twin.is_uncounted
            || unconfirmed.any(|name| matches!(name, "BLPOP" | "SUBSCRIBE" | "MULTI" | "WATCH"))
            || sent
                .any(|line| ["CLIENT I", "MODULE.", "WAIT"].iter().any(|it| line.starts_with(it)))
    }

    /// After the first line of an error that comes as several replies, the proxy closes the client.
    pub fn has_split_error(&self) -> bool {
        self.last_command_has("\r\n") && self.twin.is_mid_reply()
    }

    pub fn last_command_has(&self, text: &str) -> bool {
        self.twin.sent().last().is_some_and(|sent| sent.line.contains(text))
    }

    fn send(&mut self, pipeline: &[u8], network: &mut Network<Alarm>) {
        if !pipeline.is_empty() {
            network.send(self.number, pipeline);
            if network.now >= self.sent_at + Duration::from_secs(1) {
                self.woke_at = Some(network.now);
            }
            (self.sent_at, self.active_at) = (network.now, network.now);
        }
    }
}

fn spell(line: &str, sloppiness: u8, rng: &mut Rng, out: &mut Vec<u8>) {
    let is_sloppy = rng.u8(..100) < sloppiness && !line.is_empty() && line.len() < 1000;
    match is_sloppy.then(|| rng.u8(..3)) {
        None => encode(line, out),
        Some(0) => {
            let mut inline = String::new();
            for word in line.split(' ') {
                inline.push('"');
                word.bytes().for_each(|byte| write!(inline, "\\x{byte:02x}").unwrap());
                inline.push_str("\" ");
            }
            out.extend(inline.bytes().chain([b'\n']));
        }
        // An unknown command's error would quote the name as it was sent.
        Some(1) if !line.starts_with("HELLO") => {
            let (name, rest) = line.split_at(line.find(' ').unwrap_or(line.len()));
            encode(&(name.to_ascii_lowercase() + rest), out);
        }
        // Redis does not look at the two bytes after a payload.
        Some(_) => {
            encode(line, out);
            out.splice(out.len() - 2.., *b"*1");
        }
    }
}
