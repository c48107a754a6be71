//! One run: clients join, talk and leave while faults come and go.

mod blame;
mod faults;
mod ledger;
mod outcome;

use std::time::Duration;

use bytes::BytesMut;
use fastrand::Rng;

use self::ledger::Ledger;
use crate::{
    client::{Client, State},
    conditions::Conditions,
    model::{Pause, Server},
    network::{Happening, Network, Worker},
    scenario::{Fault, OUTPUT_LIMIT, Scenario, pick},
    script::Author,
    trace::Trace,
};

const WATCH_PERIOD: Duration = Duration::from_millis(200);

/// How long an impatient client lets a pause hold its commands.
const PATIENCE: Duration = Duration::from_millis(400);

/// How long a client waits for a reply when nothing holds it up.
const LONGEST_WAIT: Duration = Duration::from_millis(2500);

/// How long the proxies may take to close all after the last client has left.
const LONGEST_WIND_DOWN: Duration = Duration::from_secs(90);

/// How often the things happened that a run is meant to exercise.
pub type Tally = [(&'static str, u64); 8];

pub enum Alarm {
    Join,
    Wake(usize),
    Produce(String),
    BeginFault,
    EndFault(Fault),
    Watch,
}

struct World<'a> {
    scenario: &'a Scenario,
    network: Network<Alarm>,
    clients: Vec<Client>,
    conditions: Conditions,
    ledger: Ledger,
    /// Clients that have yet to join, and faults that have yet to begin.
    latecomers: usize,
    faults: Vec<Fault>,
    /// The next fault begins once clients have had this many more turns. `None` during a fault.
    turns_to_fault: Option<usize>,
    /// Joins, jobs and faults that are on the agenda.
    promised: usize,
    active_at: Duration,
}

pub fn run(seed: u64, trace: Trace) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let scenario = &Scenario::new(&mut rng);
    trace.note(Duration::ZERO, format_args!("{scenario:?}"));
    let (server, proxies) = (Server::new(scenario.setup), vec![&scenario.proxy; scenario.proxies]);
    let mut world = World {
        network: Network::new(server, &proxies, scenario.quality, rng, trace),
        clients: Vec::new(),
        conditions: Conditions::new(&scenario.proxy),
        ledger: Ledger::default(),
        latecomers: scenario.clients.0 + scenario.clients.1,
        faults: scenario.faults.clone(),
        turns_to_fault: None,
        promised: 0,
        active_at: Duration::ZERO,
        scenario,
    };
    world.begin();
    while world.step() {}
    world.check_outcome()
}

impl World<'_> {
    fn begin(&mut self) {
        if let Some(timeout) = self.scenario.timeout {
            self.network.operate(&format!("CONFIG SET timeout {}", timeout.as_secs()));
        }
        if self.scenario.has_output_limit {
            let limit = format!("\"normal {OUTPUT_LIMIT} 0 0\"");
            self.network.operate(&format!("CONFIG SET client-output-buffer-limit {limit}"));
        }
        (0..self.scenario.clients.0).for_each(|_| self.invite(Duration::from_millis(1)));
        self.plan_fault();
        self.network.set_alarm(WATCH_PERIOD, Alarm::Watch);
    }

    /// Returns whether the run goes on.
    fn step(&mut self) -> bool {
        match self.network.next() {
            Happening::Received(client, bytes) if bytes.is_empty() => self.handle_close(client),
            Happening::Received(client, bytes) => self.handle_replies(client, bytes),
            Happening::Recorded(record) => self.handle_record(record),
            Happening::Lost { connection, cause, is_end } => {
                self.blame_loss(connection, cause, is_end)
            }
            Happening::Refused(worker) => self.blame_refusal(worker),
            Happening::Alarm(Alarm::Join) => self.join(),
            Happening::Alarm(Alarm::Wake(client))
                if self.clients[client].state == State::Sleeping =>
            {
                self.give_turn(client)
            }
            Happening::Alarm(Alarm::Wake(_)) => {}
            Happening::Alarm(Alarm::Produce(command)) if self.is_held_up() => {
                self.network.set_alarm(WATCH_PERIOD, Alarm::Produce(command))
            }
            Happening::Alarm(Alarm::Produce(command)) => self.network.operate(&command),
            Happening::Alarm(Alarm::BeginFault) => self.begin_fault(),
            Happening::Alarm(Alarm::EndFault(fault)) => self.end_fault(fault),
            Happening::Alarm(Alarm::Watch) => return self.watch(),
        }
        true
    }

    /// Other apps wait out a pause too, and give the proxy time to pass a hang-up on after it.
    fn is_held_up(&self) -> bool {
        self.conditions.paused.reaches(self.network.now.saturating_sub(WATCH_PERIOD))
    }

    /// Has a client join within this time, if any is left.
    fn invite(&mut self, within: Duration) {
        if self.latecomers > 0 {
            (self.latecomers, self.promised) = (self.latecomers - 1, self.promised + 1);
            let delay = self.network.rng.u64(..=within.as_micros() as u64);
            self.network.set_alarm(Duration::from_micros(delay), Alarm::Join);
        }
    }

    fn join(&mut self) {
        self.promised -= 1;
        let Network { rng, server, workers, .. } = &mut self.network;
        let worker = if rng.u8(..3) == 0 { rng.usize(..workers.len()) } else { 0 };
        let (number, usual) = (self.clients.len(), self.scenario.pipelines);
        let is_first = number < self.scenario.clients.0;
        let pipelines =
            pick(rng, &if is_first { [usual / 4, usual, usual, usual] } else { [0, 1, 3, 10] });
        let steps = Author::new(self.scenario, number, server, rng).write(pipelines);
        self.clients.push(Client::join(worker, steps, &mut self.network));
        self.ledger.add_client();
        let delay = pick(&mut self.network.rng, &[0, 0, 0, 5]);
        self.network.set_alarm(Duration::from_millis(delay), Alarm::Wake(number));
    }

    fn give_turn(&mut self, number: usize) {
        self.clients[number].proceed(&mut self.network, &self.conditions);
        self.count_turn();
        if self.clients[number].hung_up_at.is_some() {
            self.replace_client();
        }
    }

    fn replace_client(&mut self) {
        let within = pick(&mut self.network.rng, &[1, 1, 20, 2500]);
        self.invite(Duration::from_millis(within));
    }

    fn handle_replies(&mut self, number: usize, bytes: BytesMut) {
        self.clients[number].receive(bytes, self.network.now);
        while let Some(claim) = self.clients[number].check_line(&self.conditions) {
            claim.into_iter().for_each(|claim| self.check_claim(number, claim));
        }
        self.note_progress(number);
        let client = &self.clients[number];
        if client.state == State::Awaiting && !client.twin.expects_more() {
            self.give_turn(number);
        }
    }

    fn handle_close(&mut self, number: usize) {
        self.check_close(number);
        if std::mem::replace(&mut self.clients[number].state, State::Gone) != State::Leaving {
            self.replace_client();
        }
    }

    /// Looks for clients that have waited too long. Returns whether the run goes on.
    fn watch(&mut self) -> bool {
        let now = self.network.now;
        self.network.set_alarm(WATCH_PERIOD, Alarm::Watch);
        self.note_crowding();
        for number in 0..self.clients.len() {
            if self.clients[number].state != State::Gone {
                self.watch_client(number);
                self.active_at = now;
            }
        }
        if self.active_at < now {
            self.invite(Duration::ZERO);
        }
        if self.promised > 0 {
            self.active_at = now;
        }
        assert!(now < self.active_at + LONGEST_WIND_DOWN, "a proxy still has work or connections");
        self.active_at == now || !self.network.workers.iter().all(Worker::is_unused)
    }

    fn watch_client(&mut self, number: usize) {
        let (now, client) = (self.network.now, &mut self.clients[number]);
        let since = match client.twin.unconfirmed().last() {
            _ if client.state == State::Sleeping => return,
            Some(sent) => sent.at,
            None => client.sent_at,
        };
        // A known limit: a delayed TTL that a pause holds on a client's connection holds its reads too.
        let own = self.ledger.accounts[number].own.map(|at| &self.network.server.connections[at]);
        let is_behind_ttl =
            self.scenario.has_ttl_policy && own.is_some_and(|it| it.blocked.is_some());
        // A known limit: WAIT is also asked on a lane, where a pause may hold another client's write.
        let is_behind_lane = client.last_command_has("WAIT");
        let is_held = match self.network.server.pause {
            Some(Pause::Write) => {
                client.twin.has_unconfirmed_write() || is_behind_ttl || is_behind_lane
            }
            pause => pause.is_some(),
        };
        let waits_for_job = client.last_command_has("BLPOP") && self.conditions.paused.reaches(now);
        let may_lack_connection = self.conditions.is_capped
            && (self.conditions.paused.reaches(now)
                || self.conditions.unreachable.reaches(now)
                || self.conditions.is_crowded_for(client, now));
        if is_held || waits_for_job || may_lack_connection {
            client.is_delayed_until = client.is_delayed_until.max(now);
        }
        let since = since.max(client.hung_up_at.unwrap_or_default());
        assert!(now < since.max(client.is_delayed_until) + LONGEST_WAIT, "client {number} hangs");
        let is_impatient = number * 53 % 100 < usize::from(self.scenario.impatience);
        if is_held
            && is_impatient
            && client.state == State::Awaiting
            && now > client.active_at + PATIENCE
        {
            client.has_given_up = true;
            client.hang_up(false, &mut self.network);
            self.replace_client();
        }
    }
}
