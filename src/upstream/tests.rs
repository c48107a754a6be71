//! Which connection carries what. A router is joined in memory to a server that only says OK.

use std::collections::BTreeMap;

use super::*;
use crate::{
    config::Source,
    guard::{DeferredCheck, FindingSink, Occurrence, Policy},
    resp::{Read, RequestLimits, RequestReader, encoded},
    session::{AuditLevel, Exchange, Limits, Observer, Session, Shared, WorkerState},
};

struct Network {
    router: Router,
    policy: Policy,
    shared: Shared,
    worker: WorkerState,
    now: Instant,
    /// The commands that each open connection has been sent.
    sent: BTreeMap<usize, Vec<String>>,
    /// What each client has been sent, by its position.
    received: BTreeMap<usize, String>,
    closed: Vec<usize>,
    lanes_answer: bool,
    /// A write that ends with this command gets no reply.
    ignored: Option<&'static str>,
}

impl Network {
    fn new(config: &str, connections: Option<usize>) -> Self {
        let (now, connect_timeout) = (Instant::now(), Duration::from_secs(5));
        let settings = Settings { connect_timeout, explains_outage: true };
        let (worker, sent, received, closed) = Default::default();
        Self {
            router: Router::new(settings, Arc::new(Capacity::new(connections, 1)), now),
            policy: Source::default().parse(config).unwrap().policy,
            shared: Shared::new(Limits::default(), AuditLevel::Off, None),
            lanes_answer: true,
            ignored: None,
            worker,
            now,
            sent,
            received,
            closed,
        }
    }

    /// Clients 0 and 1 have lanes for reads and for writes, as far as `config` allows.
    fn busy(config: &str) -> Self {
        let mut network = Self::new(config, None);
        (0..2).for_each(|_| _ = network.connect());
        for turn in 0..200 {
            network.call(turn % 2, ["GET k", "SET k v"][turn / 2 % 2]);
        }
        network
    }

    fn connect(&mut self) -> usize {
        let session = Session::new(Client::new(self.received.len() as u64, None), None);
        let client = self.run(|router, cx| router.add_client(session, false, cx));
        self.received.insert(client, String::new());
        client
    }

    /// Sends commands, separated by `;`, in one write. Returns what the client gets.
    fn call(&mut self, client: usize, commands: &str) -> String {
        let encode = |line: &str| encoded(&Vec::from_iter(line.split(' ').map(str::as_bytes)));
        let bytes: Vec<u8> = commands.split(';').flat_map(encode).collect();
        self.run(|router, cx| router.handle_input(Peer::Client(client), &bytes, cx));
        self.take_received(client)
    }

    fn take_received(&mut self, client: usize) -> String {
        std::mem::take(self.received.get_mut(&client).unwrap()).replace("\r\n", "¶")
    }

    fn takes_lane(&mut self, commands: &str) -> bool {
        let before = self.worker.counters.shared_commands;
        self.call(0, commands);
        self.worker.counters.shared_commands > before
    }

    /// The connection that was last sent this command.
    fn carrier_of(&self, command: &str) -> usize {
        *self.sent.iter().find(|(_, sent)| sent.last().is_some_and(|it| it == command)).unwrap().0
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.run(Router::handle_tick);
    }

    fn run<R>(&mut self, input: impl FnOnce(&mut Router, &mut Context) -> R) -> R {
        let Self { router, policy, shared, worker, now, .. } = self;
        let cx = &mut Context {
            now: *now,
            policy,
            shared,
            worker,
            observer: &mut Silent,
            audit_failed: false,
        };
        let result = input(router, cx);
        loop {
            router.flush_lanes();
            match router.poll_action(cx) {
                None if router.has_unflushed_lanes() => {}
                None => return result,
                Some(Action::Connect(connection)) => {
                    self.sent.insert(connection, Vec::new());
                    router.handle_connected(connection, true, cx);
                }
                Some(Action::Write(peer)) => {
                    let mut bytes = Vec::new();
                    router.transmit(peer, cx, |due| {
                        bytes = due.to_vec();
                        Some(due.len())
                    });
                    match peer {
                        Peer::Client(client) => {
                            let received = self.received.entry(client).or_default();
                            received.push_str(str::from_utf8(&bytes).unwrap());
                        }
                        Peer::Server(connection)
                            if let Some(sent) = self.sent.get_mut(&connection) =>
                        {
                            let replies = answer(&bytes, sent);
                            let is_lane = sent.iter().any(|line| line.ends_with("respguard-lane"));
                            let is_ignored = sent.last().map(String::as_str) == self.ignored;
                            if !(replies.is_empty() || is_ignored)
                                && (self.lanes_answer || !is_lane)
                            {
                                router.handle_input(peer, replies.as_bytes(), cx);
                            }
                        }
                        Peer::Server(_) => {}
                    }
                }
                Some(Action::Close(Peer::Server(connection))) => _ = self.sent.remove(&connection),
                Some(Action::Close(Peer::Client(client))) => self.closed.push(client),
                Some(_) => {}
            }
        }
    }
}

fn answer(mut bytes: &[u8], sent: &mut Vec<String>) -> String {
    let (mut reader, mut replies) = (RequestReader::default(), String::new());
    while let Ok(Read::Request(request, length)) = reader.read(bytes, &RequestLimits::NONE) {
        let line = Vec::from_iter(request.args().map(String::from_utf8_lossy)).join(" ");
        replies += &match &*line {
            "HELLO" => "*2\r\n$7\r\nversion\r\n$1\r\n8\r\n".into(),
            "RESET" => "+RESET\r\n".into(),
            "GET large" => format!("$99999\r\n{}\r\n", "v".repeat(99_999)),
            "CONFIG GET client-output-buffer-limit" => {
                "*2\r\n$26\r\nclient-output-buffer-limit\r\n$12\r\nnormal 0 0 0\r\n".into()
            }
            "CONFIG GET maxmemory-clients" => "*0\r\n".into(),
            "INFO server" => "$10\r\nrun_id:1\r\n\r\n".into(),
            "EXEC" => "*-1\r\n".into(),
            _ if line.starts_with("WAIT") => ":1\r\n".into(),
            _ => "+OK\r\n".to_owned(),
        };
        sent.push(line);
        bytes = &bytes[length..];
    }
    replies
}

struct Silent;

impl Observer for Silent {
    fn command(&mut self, _: &Exchange) {}
    fn waiting(&mut self, _: &Exchange) {}
    fn sample(&mut self, _: &Exchange, _: u32) {}
    fn login(&mut self, _: &Client, _: &[u8], _: bool) {}
    fn copy_failed(&mut self, _: &Client, _: &str) {}
}

impl FindingSink for Silent {
    fn occurrence(&mut self, _: &Occurrence) {}
    fn defer(&mut self, _: DeferredCheck) {}
}

#[test]
fn an_idle_client_and_its_connection_stay_small() {
    let sizes = (size_of::<Member>(), size_of::<Connection>());
    assert!(sizes.0 <= 896 && sizes.1 <= 224, "{sizes:?}");
}

#[test]
fn only_small_batches_of_reads_or_of_writes_take_a_lane() {
    let (many, large) = (["GET k"; 257].join(";"), format!("SET k {}", "v".repeat(40_000)));
    for commands in ["GET k", "GET k;EXISTS k", "SET k v;INCR n"] {
        assert!(Network::busy("").takes_lane(commands), "{commands}");
    }
    for commands in [&*many, &large, "SET k v;GET k", "BLPOP k 1", "GET k;CLIENT ID", "MULTI"] {
        assert!(!Network::busy("").takes_lane(commands), "{commands:.20}");
    }
}

#[test]
fn reads_join_the_lane_for_writes_only_while_such_pipelines_have_small_replies() {
    let mut network = Network::busy("");
    let first_shared =
        |network: &mut Network| (0..200).position(|_| network.takes_lane("SET k v;GET k"));
    assert_eq!(first_shared(&mut network), Some(17));
    network.call(0, "SET k v;GET large");
    assert_eq!(first_shared(&mut network), Some(81));
}

#[test]
fn only_a_whole_transaction_that_writes_takes_a_lane() {
    let whole = "MULTI;SET k v;EXEC";
    let proved_small = || {
        let mut network = Network::busy("");
        assert_eq!((0..200).position(|_| network.takes_lane(whole)), Some(17));
        network
    };
    assert!(proved_small().takes_lane("GET k;MULTI;INCR n;EXEC;MULTI;EXEC"));
    for commands in [
        "MULTI;GET k;EXEC",
        "MULTI;SET k v",
        "SET k v;EXEC",
        "MULTI;SET k v;EXEC;MULTI",
        "MULTI;SET k v;DISCARD",
        "WATCH k;MULTI;SET k v;EXEC",
        "MULTI;SET k v;FLUSHALL;EXEC",
        "MULTI;SET k v;SELECT 1;EXEC",
    ] {
        assert!(!proved_small().takes_lane(commands), "{commands}");
    }
}

#[test]
fn state_that_a_lane_lacks_keeps_a_client_off_it() {
    for command in ["WATCH k", "MULTI", "CLIENT TRACKING ON", "SELECT 1", "GET large"] {
        let mut network = Network::busy("");
        network.call(0, command);
        assert!(!network.takes_lane("GET k"), "{command}");
    }
}

#[test]
fn the_policy_decides_what_is_shared() {
    let configs = ["", "share = 'reads'", "share = 'off'", "mode = 'observe'"];
    let shared = |config| ["GET k", "SET k v"].map(|it| Network::busy(config).takes_lane(it));
    assert_eq!(configs.map(shared), [[true, true], [true, false], [false; 2], [false; 2]]);
}

#[test]
fn a_new_client_takes_a_lane_once_the_server_has_accepted_it_and_named_itself() {
    let mut network = Network::busy("");
    let (client, before) = (network.connect(), network.worker.counters.shared_commands);
    (0..2).for_each(|_| _ = network.call(client, "GET k"));
    assert_eq!(network.worker.counters.shared_commands, before);
    network.call(client, "GET k");
    assert_eq!(network.worker.counters.shared_commands, before + 1);
}

#[test]
fn wait_is_asked_on_the_lane_that_carried_the_writes() {
    let mut network = Network::busy("");
    network.call(0, "SET durable v");
    let lane = network.carrier_of("SET durable v");
    assert_eq!(network.call(0, "WAIT 1 0"), ":1¶");
    assert_eq!(network.sent[&lane].last().unwrap(), "WAIT 1 1");
    assert!(!network.takes_lane("SET k v"));
}

#[test]
fn a_wait_whose_lane_breaks_is_refused_and_its_client_stays() {
    let mut network = Network::busy("");
    network.call(0, "SET durable v");
    let lane = Peer::Server(network.carrier_of("SET durable v"));
    network.lanes_answer = false;
    assert_eq!(network.call(0, "WAIT 1 0"), "");
    network.run(|router, cx| router.handle_input(lane, &[], cx));
    assert!(network.closed.is_empty());
    assert!(network.sent.values().flatten().any(|line| line.starts_with("respguard-refused")));
}

#[test]
fn a_command_without_a_reply_does_not_follow_wait_onto_the_lane() {
    let mut network = Network::busy("");
    network.call(0, "SET durable v");
    let lane = network.carrier_of("SET durable v");
    network.call(0, "CLIENT REPLY SKIP;SET silent v;WAIT 1 0");
    assert!(
        !network.sent[&lane].iter().any(|line| line.contains("SKIP") || line.contains("silent"))
    );
}

#[test]
fn a_broken_lane_has_its_reads_sent_again_and_never_its_writes() {
    let mut network = Network::busy("");
    network.lanes_answer = false;
    for (client, command) in ["GET lost", "SET lost v"].into_iter().enumerate() {
        assert_eq!(network.call(client, command), "");
        let lane = Peer::Server(network.carrier_of(command));
        network.run(|router, cx| router.handle_input(lane, &[], cx));
    }
    assert_eq!([0, 1].map(|client| network.take_received(client)), ["+OK¶", ""]);
    assert_eq!(network.closed, [1]);
    assert!(!network.sent.values().flatten().any(|line| line == "SET lost v"));
}

#[test]
fn a_stalled_lane_gives_its_reads_up() {
    let mut network = Network::busy("");
    network.lanes_answer = false;
    assert_eq!(network.call(0, "GET k"), "");
    network.wait(400);
    assert_eq!(network.take_received(0), "+OK¶");
}

#[test]
fn a_connection_is_reset_between_clients_and_given_each_ones_state() {
    let mut network = Network::new("", Some(1));
    let first = network.connect();
    network.call(first, "AUTH app secret");
    network.call(first, "SELECT 3");
    let second = network.connect();
    network.call(second, "GET theirs");
    network.call(first, "GET mine");
    let sent = network.sent.values().flatten().skip_while(|line| *line != "SELECT 3").skip(1);
    assert_eq!(
        Vec::from_iter(sent.filter(|line| !line.starts_with("INFO"))),
        ["RESET", "GET theirs", "RESET", "HELLO 2 AUTH app secret", "SELECT 3", "GET mine"]
    );
}

#[test]
fn only_the_same_login_takes_a_connection_without_a_reset() {
    for (earlier, login, expected) in [
        ("SELECT 3", "AUTH app secret", &["AUTH app secret", "SELECT 0"][..]),
        ("GET k", "AUTH app secret", &["AUTH app secret"]),
        ("GET k", "AUTH app other", &["RESET", "AUTH app other"]),
        ("HELLO 3", "AUTH app secret", &["RESET", "AUTH app secret"]),
        ("GET k", "HELLO 2", &["RESET", "HELLO 2"]),
    ] {
        let mut network = Network::new("", Some(1));
        let first = network.connect();
        network.call(first, &format!("AUTH app secret;{earlier}"));
        network.run(|router, cx| router.handle_input(Peer::Client(first), &[], cx));
        network.sent.values_mut().for_each(Vec::clear);
        let second = network.connect();
        assert_eq!(network.call(second, login), "+OK¶");
        assert_eq!(network.sent[&0], expected);
    }
}

#[test]
fn a_client_that_has_sent_nothing_gives_its_connection_up() {
    let mut network = Network::new("", Some(1));
    let silent = network.connect();
    network.wait(2000);
    let other = network.connect();
    assert_eq!([other, silent].map(|client| network.call(client, "GET k")), ["+OK¶"; 2]);
}

#[test]
fn the_room_that_is_left_to_others_is_used_when_nothing_can_be_reclaimed() {
    let mut network = Network::new("", None);
    for _ in 0..20 {
        let watcher = network.connect();
        network.call(watcher, "WATCH k");
    }
    network.router.capacity.handle_full(network.now);
    network.wait(300);
    let late = network.connect();
    assert_eq!(network.call(late, "GET k"), "");
    network.wait(300);
    assert_eq!(network.take_received(late), "+OK¶");
}

#[test]
fn a_full_server_is_waited_for_though_another_proxy_has_just_taken_the_last_connection() {
    let (capacity, now) = (Capacity::new(None, 1), Instant::now());
    assert!(!capacity.handle_full(now));
    assert!(capacity.try_open(0, capacity::Need::Spare, now));
    capacity.handle_accepted();
    assert!(capacity.handle_full(now));
    capacity.handle_closed(true, false);
    assert!(capacity.handle_full(now + Duration::from_secs(1)));
    assert!(!capacity.handle_full(now + Duration::from_secs(60)));
}

#[test]
fn a_client_waits_for_a_connection_that_cannot_be_reclaimed_and_is_then_told() {
    let mut network = Network::new("", Some(1));
    let [watcher, other] = [network.connect(), network.connect()];
    network.call(watcher, "WATCH k");
    assert_eq!(network.call(other, "GET k"), "");
    network.wait(6000);
    assert!(network.take_received(other).starts_with("-ERR respguard[upstream]: no connection"));
    assert_eq!(network.closed, [other]);
}

#[test]
fn a_counter_that_comes_back_while_its_ttl_is_checked_still_gets_one() {
    let mut network = Network::new("[[ttl]]\nprefix = 'c:'\nttl = '1h'", None);
    let [first, second] = [network.connect(), network.connect()];
    network.call(first, "INCR c:k");
    network.ignored = Some("PTTL c:k");
    network.wait(600);
    let checker = Peer::Server(network.carrier_of("PTTL c:k"));
    network.ignored = None;
    network.call(second, "INCR c:k");
    network.run(|router, cx| router.handle_input(checker, b":-2\r\n", cx));
    (0..2).for_each(|_| network.wait(600));
    assert!(network.sent.values().flatten().any(|line| line == "PEXPIRE c:k 3600000 NX"));
}

/// Replies take the fast path only between samples, which become rare after a few hundred commands.
#[test]
fn the_fast_path_relays_and_counts_what_the_general_path_does() {
    let mut network = Network::new("", None);
    let (client, commands) = (network.connect(), ["GET k;SET k v"; 2000].join(";"));
    let inline = commands.replace(';', "\n") + "\n";
    network.run(|router, cx| router.handle_input(Peer::Client(client), inline.as_bytes(), cx));
    let (general, before) = (network.take_received(client), network.worker.counters.clone());
    assert_eq!(network.call(client, &commands), general);
    assert_eq!(general, "+OK¶".repeat(4000));
    let after = &network.worker.counters;
    assert_eq!(after.bytes_out, 2 * before.bytes_out);
    assert_eq!(after.commands, Vec::from_iter(before.commands.iter().map(|count| 2 * count)));
    assert_eq!(after.latencies.iter().sum::<u64>(), 8000);
    assert_eq!(network.router.buffered(), 0);
}
