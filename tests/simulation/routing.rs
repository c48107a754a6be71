//! Which connection carries what, in conversations that are written out by hand.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    model::{Access, Product, Server, Setup, encode},
    network::{Happening, Network, ProxyConfig, Quality},
    support::show,
    trace::Trace,
};

const TTL_POLICY: &str = "[[ttl]]\nprefix = 'c:'\nttl = '1h'";

/// One worker, on a network without faults.
struct Rig {
    network: Network<()>,
    received: Vec<Vec<u8>>,
    closed: Vec<usize>,
}

impl Rig {
    fn new(policy: &str, cap: Option<usize>) -> Self {
        Self::with(ProxyConfig { policy: policy.into(), workers: 1, cap, ..<_>::default() })
    }

    fn with(proxy: ProxyConfig) -> Self {
        let mut server = Server::new(Setup { product: Product::Redis8, access: Access::Open });
        server.log = Some(Vec::new());
        let network =
            Network::new(server, &[&proxy], Quality::PERFECT, Rng::with_seed(1), Trace::default());
        Self { network, received: Vec::new(), closed: Vec::new() }
    }

    /// Clients 0 and 1 have lanes for reads and for writes, as far as `policy` allows.
    fn busy(policy: &str) -> Self {
        let mut rig = Self::new(policy, None);
        (0..2).for_each(|_| _ = rig.connect());
        for turn in 0..100 {
            rig.call(turn % 2, ["GET k", "SET k 1"][turn / 2 % 2]);
        }
        rig
    }

    fn connect(&mut self) -> usize {
        self.received.push(Vec::new());
        self.network.connect(0)
    }

    /// Sends commands, separated by `;`, in one write. Returns what the client gets at once.
    fn call(&mut self, client: usize, commands: &str) -> String {
        let mut bytes = Vec::new();
        commands.split(';').for_each(|line| encode(line, &mut bytes));
        self.network.send(client, &bytes);
        self.wait(3);
        self.take_received(client)
    }

    fn take_received(&mut self, client: usize) -> String {
        show(&std::mem::take(&mut self.received[client]))
    }

    fn wait(&mut self, millis: u64) {
        self.network.set_alarm(Duration::from_millis(millis), ());
        loop {
            match self.network.next() {
                Happening::Received(client, bytes) if bytes.is_empty() => self.closed.push(client),
                Happening::Received(client, bytes) => self.received[client].extend(bytes),
                Happening::Alarm(()) => return,
                _ => {}
            }
        }
    }

    fn takes_lane(&mut self, client: usize, commands: &str) -> bool {
        let before = self.network.workers[0].counters().shared_commands;
        self.call(client, commands);
        self.network.workers[0].counters().shared_commands > before
    }

    /// The connections that have carried this command, in order.
    fn carriers_of(&self, command: &str) -> Vec<usize> {
        let log = self.network.server.log.iter().flatten();
        log.filter(|(_, line)| line == command).map(|&(connection, _)| connection).collect()
    }

    fn last_carrier_of(&self, command: &str) -> usize {
        self.carriers_of(command).pop().unwrap()
    }

    /// Takes the commands that the server has had since the last call.
    fn take_log(&mut self) -> Vec<String> {
        self.network
            .server
            .log
            .iter_mut()
            .flat_map(|log| log.drain(..))
            .map(|(_, line)| line)
            .collect()
    }

    fn has_ttl(&self, key: &str) -> bool {
        self.network.server.keyspace.databases[0][key].expiry.is_some()
    }

    fn stall(&mut self, connection: usize) {
        self.network.stall_connection(connection, Duration::from_mins(1));
    }

    fn kill(&mut self, connection: usize) {
        self.network
            .operate(&format!("CLIENT KILL ID {}", self.network.server.first_id + connection));
        self.wait(3);
    }
}

#[test]
fn only_small_batches_of_reads_or_of_writes_take_a_lane() {
    let (many, large) = (["GET k"; 257].join(";"), format!("SET k {}", "v".repeat(40_000)));
    for commands in ["GET k", "GET k;EXISTS k", "SET k 1;INCRBY n 1", "SET k 1;EXISTS k"] {
        assert!(Rig::busy("").takes_lane(0, commands), "{commands}");
    }
    let script = format!("EVAL {} 1 k 1", crate::model::scripts::COUNT);
    for commands in [
        &*many,
        &large,
        &script,
        "SET k 1;GET k",
        "GETDEL k",
        "LPOP list",
        "PFCOUNT none",
        "BLPOP list 0",
        "GET k;CLIENT ID",
        "MULTI;SET k 1;EXEC",
    ] {
        assert!(!Rig::busy("").takes_lane(0, commands), "{commands:.20}");
    }
}

#[test]
fn state_that_a_lane_lacks_keeps_a_client_off_it() {
    for command in ["WATCH k", "MULTI", "SUBSCRIBE news", "SELECT 1", "MODULE.KEEP k"] {
        let mut rig = Rig::busy("");
        rig.call(0, command);
        assert!(!rig.takes_lane(0, "GET k"), "{command}");
    }
}

#[test]
fn a_client_with_large_replies_keeps_off_the_lane() {
    let mut rig = Rig::busy("");
    rig.call(0, &format!("SET large {};GET large", "v".repeat(99_999)));
    assert_eq!([0, 1].map(|client| rig.takes_lane(client, "GET k")), [false, true]);
}

#[test]
fn the_policy_decides_what_is_shared() {
    let policies = ["", "share = 'reads'", "share = 'off'", "mode = 'observe'"];
    let shared = |policy| ["GET k", "SET k 1"].map(|it| Rig::busy(policy).takes_lane(0, it));
    assert_eq!(policies.map(shared), [[true, true], [true, false], [false; 2], [false; 2]]);
}

#[test]
fn a_new_client_takes_a_lane_once_the_server_has_accepted_it_and_named_itself() {
    let mut rig = Rig::busy("");
    let client = rig.connect();
    assert_eq!([(); 3].map(|()| rig.takes_lane(client, "GET k")), [false, false, true]);
}

#[test]
fn wait_is_asked_on_the_lane_that_carried_the_writes() {
    let mut rig = Rig::busy("");
    rig.network.server.lags_at = Some(rig.network.server.keyspace.offset);
    assert!(rig.takes_lane(0, "SET durable 1"));
    rig.call(0, "WAIT 1 50");
    rig.wait(400);
    assert_eq!(rig.take_received(0), ":0¶");
    rig.network.server.lags_at = None;
    assert_eq!(rig.call(0, "WAIT 1 0"), ":1¶");
    assert!(!rig.takes_lane(0, "SET k 1"));
}

#[test]
fn a_wait_whose_lane_breaks_is_refused_and_its_client_stays() {
    let mut rig = Rig::busy("");
    rig.call(0, "SET durable 1");
    let lane = rig.last_carrier_of("SET durable 1");
    rig.stall(lane);
    assert_eq!(rig.call(0, "WAIT 1 0"), "");
    rig.kill(lane);
    assert!(rig.take_received(0).starts_with("-ERR respguard[wait]"));
    assert_eq!(rig.call(0, "SET k 1;WAIT 1 0"), "+OK¶:1¶");
}

#[test]
fn wait_needs_no_lane_once_a_later_write_has_taken_the_clients_own_connection() {
    let mut rig = Rig::busy("");
    assert!(rig.takes_lane(0, "SET durable 1"));
    assert!(!rig.takes_lane(0, "SET k 1;GET k"));
    rig.kill(rig.last_carrier_of("SET durable 1"));
    assert_eq!(rig.call(0, "WAIT 1 0"), ":1¶");
}

#[test]
fn a_broken_lane_has_its_reads_sent_again_and_never_its_writes() {
    let mut rig = Rig::busy("");
    for (client, (earlier, command)) in
        [("GET k", "GET lost"), ("SET k 1", "SET lost 1")].into_iter().enumerate()
    {
        let lane = rig.last_carrier_of(earlier);
        rig.stall(lane);
        assert_eq!(rig.call(client, command), "");
        rig.kill(lane);
    }
    assert_eq!([0, 1].map(|client| rig.take_received(client)), ["$-1¶", ""]);
    assert_eq!(rig.closed, [1]);
    assert!(rig.carriers_of("SET lost 1").is_empty());
}

#[test]
fn a_stalled_lane_gives_its_reads_up() {
    let mut rig = Rig::busy("");
    rig.stall(rig.last_carrier_of("GET k"));
    assert_eq!(rig.call(0, "GET k"), "");
    rig.wait(400);
    assert_eq!(rig.take_received(0), "$1¶1¶");
}

#[test]
fn a_connection_is_reset_between_clients_and_given_each_ones_state() {
    let mut rig = Rig::new("", Some(1));
    let [first, second] = [rig.connect(), rig.connect()];
    // The first connection was opened before it was known to be needed again.
    rig.call(second, "PING");
    rig.call(first, "AUTH app app-word;SELECT 1");
    rig.take_log();
    rig.call(second, "GET theirs");
    rig.call(first, "GET mine");
    assert_eq!(rig.carriers_of("GET theirs"), rig.carriers_of("GET mine"));
    let mut log = rig.take_log();
    log.retain(|line| !matches!(&**line, "CLIENT INFO" | "PING"));
    log.dedup();
    assert_eq!(log, ["RESET", "GET theirs", "RESET", "AUTH app app-word", "SELECT 1", "GET mine"]);
}

#[test]
fn a_connection_whose_id_a_client_has_seen_goes_to_no_other() {
    for (command, is_reused) in [("PING", true), ("HELLO 2", false), ("CLIENT ID", false)] {
        let mut rig = Rig::new("", None);
        for commands in ["PING", &format!("{command};GET earlier"), "GET later"] {
            let client = rig.connect();
            rig.call(client, commands);
            rig.network.hang_up(client, false);
            rig.wait(3);
        }
        assert_eq!(
            rig.carriers_of("GET earlier") == rig.carriers_of("GET later"),
            is_reused,
            "{command}"
        );
    }
}

#[test]
fn a_client_that_has_sent_nothing_keeps_no_connection_from_another() {
    let mut rig = Rig::new("", Some(1));
    let silent = rig.connect();
    rig.wait(2000);
    let other = rig.connect();
    assert_eq!([other, silent].map(|client| rig.call(client, "GET k")), ["$-1¶"; 2]);
}

#[test]
fn a_client_waits_for_a_connection_that_cannot_be_reclaimed_and_is_then_told() {
    let mut rig = Rig::new("", Some(1));
    let [watcher, other] = [rig.connect(), rig.connect()];
    rig.call(watcher, "WATCH k");
    assert_eq!(rig.call(other, "GET k"), "");
    rig.wait(6000);
    assert!(rig.take_received(other).starts_with("-ERR respguard[upstream]: no connection"));
    assert_eq!(rig.closed, [other]);
}

#[test]
fn subscribers_never_take_the_last_connection() {
    let mut rig = Rig::new("", Some(4));
    for _ in 0..4 {
        let subscriber = rig.connect();
        rig.call(subscriber, "SUBSCRIBE news");
    }
    let other = rig.connect();
    assert_eq!(rig.call(other, "GET k"), "$-1¶");
}

#[test]
fn a_counter_that_comes_back_while_its_ttl_is_checked_still_gets_one() {
    let mut rig = Rig::new(TTL_POLICY, None);
    let [first, second] = [rig.connect(), rig.connect()];
    rig.call(first, "INCRBY c:k 1");
    rig.network.operate("DEL c:k");
    rig.network.delay_replies(rig.last_carrier_of("INCRBY c:k 1"), Duration::from_millis(700));
    rig.wait(600);
    assert_eq!(rig.carriers_of("PTTL c:k").len(), 1);
    assert_eq!(rig.call(second, "INCRBY c:k 1"), ":1¶");
    rig.wait(2000);
    assert!(rig.has_ttl("c:k"));
}

#[test]
fn a_counter_whose_client_leaves_before_the_reply_gets_its_ttl_on_that_connection() {
    let mut rig = Rig::new(TTL_POLICY, None);
    let client = rig.connect();
    rig.call(client, "AUTH app app-word");
    rig.network.operate("ACL SETUSER app resetpass >other");
    rig.network.send(client, b"INCRBY c:k 1\n");
    rig.network.hang_up(client, true);
    rig.wait(2000);
    assert!(rig.has_ttl("c:k"));
}

#[test]
fn a_write_that_a_lane_runs_after_its_client_has_left_gets_its_ttl() {
    let mut rig = Rig::busy(TTL_POLICY);
    rig.network.operate("CLIENT PAUSE 5000 WRITE");
    rig.call(1, "SET k 2");
    assert!(rig.takes_lane(0, "INCRBY c:k 1"));
    rig.call(0, "SET later 1");
    rig.wait(400);
    rig.network.hang_up(0, false);
    rig.wait(3000);
    rig.network.operate("CLIENT UNPAUSE");
    rig.wait(3000);
    assert!(rig.has_ttl("c:k") && rig.carriers_of("SET later 1").is_empty());
}

#[test]
fn an_idle_client_is_not_closed_because_its_ttl_waits_for_a_connection() {
    let mut rig = Rig::new(TTL_POLICY, Some(1));
    let [counter, watcher] = [rig.connect(), rig.connect()];
    rig.call(counter, "INCRBY c:k 1");
    rig.call(watcher, "WATCH k");
    rig.wait(8000);
    rig.call(watcher, "UNWATCH");
    rig.wait(2000);
    assert!(rig.has_ttl("c:k") && rig.closed.is_empty());
}

#[test]
fn a_client_that_has_quit_may_take_its_time_over_its_last_replies() {
    let mut rig = Rig::new("", None);
    let client = rig.connect();
    rig.call(client, &format!("SET large {}", "v".repeat(1_150_000)));
    rig.network.stall_client(client, Duration::from_secs(30));
    rig.call(client, "GET large;QUIT");
    rig.wait(31_000);
    assert!(rig.take_received(client).ends_with("v¶+OK¶"));
}

#[test]
fn a_delete_whose_copy_a_pause_holds_is_dropped_with_its_client() {
    let mut rig = Rig::with(ProxyConfig { workers: 1, has_undo: true, ..<_>::default() });
    let client = rig.connect();
    rig.call(client, "SET plain:b:0 1;MULTI");
    rig.network.operate("CLIENT PAUSE 1000 ALL");
    rig.call(client, "DEL plain:b:0;EXEC");
    rig.wait(400);
    rig.network.hang_up(client, false);
    rig.wait(400);
    rig.network.operate("CLIENT UNPAUSE");
    rig.wait(400);
    assert!(rig.carriers_of("DEL plain:b:0").is_empty());
}

/// Replies take the fast path only between samples, which become rare after a few hundred commands.
#[test]
fn the_fast_path_relays_and_counts_what_the_general_path_does() {
    let mut rig = Rig::new("", None);
    let (client, commands) = (rig.connect(), ["SET k 1;GET k"; 2000].join(";"));
    rig.network.send(client, (commands.replace(';', "\n") + "\n").as_bytes());
    rig.wait(3);
    let (general, before) = (rig.take_received(client), rig.network.workers[0].counters().clone());
    assert_eq!(rig.call(client, &commands), general);
    assert_eq!(general, "+OK¶$1¶1¶".repeat(2000));
    let after = rig.network.workers[0].counters();
    assert_eq!(after.bytes_out, 2 * before.bytes_out);
    assert_eq!(after.commands, Vec::from_iter(before.commands.iter().map(|count| 2 * count)));
    assert_eq!(after.latencies.iter().sum::<u64>(), 8000);
    assert_eq!(rig.network.workers[0].buffered(), 0);
}
