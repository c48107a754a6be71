//! Holds the model against a real server. Both get the same commands, and must send the same lines,
//! apart from the wording of errors and what describes the server.

use std::{io::ErrorKind, time::Duration};

use fastrand::Rng;
use respguard::resp::ReplyScanner;

use crate::{
    model::{self, Access, Cause, Product, Setup, User, encode, is_forbidden, scripts},
    scenario::Scenario,
    script::{Author, Step, Topic},
    support::{self, Wire, eventually, show},
};

/// A real server and the model, with the same connections.
struct Pair {
    real: support::Server,
    operator: Wire,
    wires: Vec<Wire>,
    model: model::Server,
}

/// Why the real server sent no further line.
#[derive(Debug, PartialEq)]
enum End {
    Closed,
    Silent,
}

impl Pair {
    fn new(access: Access) -> Self {
        let real = support::Server::start(&["databases 2", "lua-time-limit 10"]);
        let product = match real.info("valkey_version").is_empty() {
            false => Product::Valkey,
            true if real.is_at_least(8, 0) => Product::Redis8,
            true if real.is_at_least(7, 0) => Product::Redis7,
            true => Product::Redis6,
        };
        // Distributions patch this without changing the version.
        let raise = format!("EVAL {} 0 encode_keep_buffer \"x\\r\\n-y\"", scripts::RAISE);
        let splits_errors = real.connect().call(&raise).ends_with("'x¶");
        let mut operator = real.connect();
        for user in User::ALL {
            let rights = match user {
                User::Default if access == Access::Open => continue,
                User::App => "+@all -@dangerous ~cache:* ~plain:* ~jobs:* &*",
                User::Few => "+@read +@write ~* &*",
                User::Tenant if product == Product::Valkey => "+@all ~* &* db=1",
                _ => "+@all ~* &*",
            };
            let (name, password) = (user.name(), user.first_password());
            assert_eq!(
                operator.call(&format!("ACL SETUSER {name} on >{password} {rights}")),
                "+OK¶"
            );
        }
        let mut model = model::Server::new(Setup { product, access });
        model.splits_errors = splits_errors;
        Self { real, operator, wires: Vec::new(), model }
    }

    fn connect(&mut self) -> usize {
        self.wires.push(self.real.connect());
        self.model.accept()
    }

    /// Sends the commands, which `;` separates, in one write, and compares what comes at once.
    #[track_caller]
    fn send(&mut self, at: usize, commands: &str) -> String {
        let mut bytes = Vec::new();
        commands.split(';').for_each(|line| encode(line, &mut bytes));
        self.wires[at].write(&bytes);
        self.model.receive(at, &bytes);
        self.compare(at, commands)
    }

    fn operate(&mut self, command: &str) {
        let is_write = command.starts_with("SET") || command.starts_with("RPUSH");
        let in_both = ["SELECT 1", command, "SELECT 0", command];
        let replies = self.operator.pipeline(&in_both[if is_write { 0 } else { 3 }..]);
        assert!(!replies.concat().contains("-ERR"), "{command}: {replies:?}");
        self.model.operate(command);
    }

    /// Reads as many lines from the real server as the model has sent.
    #[track_caller]
    fn compare(&mut self, at: usize, context: &str) -> String {
        let expected = std::mem::take(&mut self.model.connections[at].output);
        let lines = Vec::from_iter(expected.split_inclusive(|&byte| byte == b'\n').map(show));
        let mut got = Vec::new();
        while got.len() < lines.len() {
            match self.line(at) {
                Ok(line) => got.push(line),
                Err(end) => panic!("{context:.300}: {end:?} after {got:?}, instead of {lines:?}"),
            }
            if got.last().unwrap() == "modules¶" {
                self.skip_frame(at);
                got.push("*0¶".into());
            }
        }
        assert_eq!(essence(&lines), essence(&got), "{context:.300}");
        show(&expected)
    }

    fn skip_frame(&mut self, at: usize) {
        let mut scanner = ReplyScanner::default();
        while scanner
            .scan(self.line(at).unwrap().replace('¶', "\r\n").as_bytes())
            .unwrap()
            .is_none()
        {}
    }

    fn line(&mut self, at: usize) -> Result<String, End> {
        let (mut line, mut socket) = (Vec::new(), &self.wires[at].socket);
        while !line.ends_with(b"\n") {
            let mut byte = [0];
            match std::io::Read::read(&mut socket, &mut byte) {
                Ok(1) => line.push(byte[0]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(End::Silent),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return Err(End::Closed),
            }
        }
        Ok(show(&line))
    }

    #[track_caller]
    fn assert_closed(&mut self, at: usize, cause: Cause) {
        self.compare(at, "before the close");
        assert_eq!(
            (self.model.connections[at].closed, self.line(at)),
            (Some(cause), Err(End::Closed))
        );
    }

    fn hang_up(&mut self, at: usize) {
        self.wires[at].half_close();
        self.model.close(at, Cause::HungUp);
        self.assert_closed(at, Cause::HungUp);
    }

    fn await_blocked(&mut self, count: usize) {
        let field = format!("blocked_clients:{count}¶");
        eventually("clients are blocked", || self.operator.call("INFO clients").contains(&field));
    }

    fn pass(&mut self, time: Duration) {
        self.model.set_time(self.model.now() + time);
        self.model.tick();
    }
}

/// Reduces errors to their codes, and blanks HELLO's version and id.
fn essence(lines: &[String]) -> Vec<&str> {
    let follows = |at: usize, back, field| at >= back && lines[at - back] == field;
    let describes_server =
        |at| follows(at, 1, "id¶") || follows(at, 1, "version¶") || follows(at, 2, "version¶");
    let essence = lines.iter().enumerate().map(|(at, line)| match line {
        _ if describes_server(at) => "",
        _ if line.starts_with('-') => {
            line.split([' ', '¶', '\'']).next().unwrap().trim_end_matches(char::is_numeric)
        }
        _ => line.as_str(),
    });
    essence.collect()
}

#[test]
fn the_clients_conversations_go_as_on_a_real_server() {
    for access in [Access::Open, Access::Password] {
        let mut pair = Pair::new(access);
        for owner in 0..40 {
            let rng = &mut Rng::with_seed(owner as u64);
            // These replies name the connection or the replicas, or have no fixed order.
            let has_one_reply =
                |it: &Topic| !matches!(it, Topic::Ids | Topic::Keys | Topic::Wait | Topic::Module);
            let scenario = Scenario {
                setup: pair.model.setup,
                topics: Topic::ALL.into_iter().filter(has_one_reply).collect(),
                variety: 70,
                large_value: 100,
                ..Scenario::new(rng)
            };
            let steps = Author::new(&scenario, owner, &pair.model, rng).write(25);
            let (at, mut said) = (pair.connect(), String::new());
            for step in steps {
                match step {
                    Step::Say(line) if is_comparable(&line, &pair.model.connections[at]) => {
                        said = format!("{line};{said:.200}");
                        let mut bytes = Vec::new();
                        encode(&line, &mut bytes);
                        pair.wires[at].write(&bytes);
                        pair.model.receive(at, &bytes);
                    }
                    Step::Outside(command) | Step::Produce(command) => pair.operate(&command),
                    Step::Outlive(time) => {
                        std::thread::sleep(time);
                        pair.pass(time);
                    }
                    _ => {}
                }
                pair.compare(at, &format!("last first: {said}"));
            }
            pair.hang_up(at);
        }
    }
}

fn is_comparable(line: &str, connection: &model::Connection) -> bool {
    // A real server does not close after a silent QUIT, and has no order for UNSUBSCRIBE.
    let is_vague = match line {
        "UNSUBSCRIBE" => connection.channels.len() > 1 || connection.transaction.is_some(),
        "CLIENT INFO" | "WAIT 1 50" => true,
        _ => {
            line.starts_with("EVALSHA")
                || (line.starts_with("AUTH app wrong") && connection.transaction.is_some())
        }
    };
    !(is_vague || is_forbidden(&Vec::from_iter(line.split(' '))))
}

#[test]
fn the_proxys_own_commands_go_as_on_a_real_server() {
    let mut pair = Pair::new(Access::Open);
    let at = pair.connect();
    let sha = scripts::sha(scripts::COUNT);
    for user in User::ALL {
        pair.send(
            at,
            &format!("RESET;AUTH {} {};SELECT 1;HELLO", user.name(), user.first_password()),
        );
        pair.send(
            at,
            "SET cache:a:1 1;PTTL cache:a:1;PEXPIRE cache:a:1 90000 NX;PERSIST cache:a:1",
        );
        pair.send(at, "DUMP cache:b:1;MEMORY USAGE cache:b:1;PTTL cache:b:1;DBSIZE;KEYS *:1");
        pair.send(at, "SCAN 0 MATCH *:1 COUNT 1000;ECHO x;PING;ACL WHOAMI;COMMAND INFO absent");
        pair.send(
            at,
            &format!("SCRIPT EXISTS {sha};SCRIPT LOAD {};SCRIPT SHOW {sha}", scripts::COUNT),
        );
        pair.send(at, "MULTI;KEYS *:1;DISCARD;MULTI;respguard-x;EXEC;MULTI;EXEC respguard;EXEC");
        pair.send(at, "MULTI;GET;PING;EXEC;WAIT 0 0 0");
    }
}

#[test]
fn pauses_and_hang_ups_go_as_on_a_real_server() {
    let mut pair = Pair::new(Access::Open);
    let [reader, patient, counter, leaver, consumer] = [(); 5].map(|()| pair.connect());
    assert_eq!(pair.send(consumer, "BLPOP jobs:1 0;SET plain:b:1 1"), "");
    pair.await_blocked(1);
    pair.hang_up(consumer);
    pair.operate("RPUSH jobs:1 job");
    pair.operate("CLIENT PAUSE 60000 WRITE");
    assert_eq!(pair.send(patient, "MULTI;INCRBY plain:a:1 1;EXEC;PING"), "+OK¶");
    assert_eq!(pair.send(counter, "PFCOUNT plain:none:1"), "");
    assert_eq!(pair.send(leaver, "GET plain:a:1;INCRBY plain:a:1 10"), "$-1¶");
    pair.await_blocked(3);
    pair.hang_up(leaver);
    assert_eq!(pair.send(reader, "LLEN jobs:1;EXISTS plain:b:1"), ":1¶:0¶");
    pair.operate("CLIENT UNPAUSE");
    assert_eq!(pair.compare(patient, "after the pause"), "+QUEUED¶*1¶:1¶+PONG¶");
    assert_eq!(pair.compare(counter, "after the pause"), ":0¶");
    assert_eq!(pair.send(reader, "GET plain:a:1"), "$1¶1¶");
}

#[test]
fn a_busy_server_refuses_what_a_real_one_does() {
    let mut pair = Pair::new(Access::Open);
    let (at, mut script) = (pair.connect(), pair.real.connect());
    script.send(&["EVAL 'while true do end' 0"]);
    eventually("the server is busy", || pair.operator.call("PING").starts_with("-BUSY"));
    pair.model.is_busy = true;
    pair.send(at, "GET k:1;PING;SELECT 1;HELLO 2;AUTH app app-word;CLIENT SETNAME n;respguard-x");
    pair.send(at, "WATCH plain:1;UNWATCH;MULTI;GET plain:1;DISCARD;MULTI;EXEC;DISCARD;RESET");
}

#[test]
fn connections_are_closed_and_refused_as_on_a_real_server() {
    let mut pair = Pair::new(Access::Open);
    let [app, old, greedy, idle, subscriber] = [(); 5].map(|()| pair.connect());
    pair.send(app, "AUTH few few-word");
    pair.send(greedy, "PING");
    pair.send(old, "AUTH app app-word");
    pair.operate("CLIENT KILL USER few");
    pair.assert_closed(app, Cause::Killed);
    pair.operate("ACL SETUSER app resetpass >new");
    assert!(pair.send(old, "AUTH app app-word;GET plain:1;AUTH app new").ends_with("$-1¶+OK¶"));

    pair.operate("CONFIG SET requirepass root-word");
    let stranger = pair.connect();
    assert!(pair.send(stranger, "PING").starts_with("-NOAUTH"));

    pair.send(greedy, &format!("SET plain:1 {}", "v".repeat(12_000)));
    pair.send(idle, "PING");
    pair.send(subscriber, "SUBSCRIBE news:1");
    pair.operate("CONFIG SET client-output-buffer-limit \"normal 32768 0 0\"");
    pair.send(greedy, "GET plain:1;GET plain:1");
    // Valkey sends a large value from where it is stored, which its limit does not count.
    if pair.model.setup.product != Product::Valkey {
        pair.send(greedy, &["GET plain:1"; 8].join(";"));
        pair.assert_closed(greedy, Cause::OutputLimit);
    }

    pair.operate("CONFIG SET maxclients 2");
    let late = pair.connect();
    pair.assert_closed(late, Cause::Full);
    pair.operate("CONFIG SET timeout 1");
    pair.pass(Duration::from_secs(2));
    pair.assert_closed(idle, Cause::Timeout);
    pair.send(subscriber, "PING");
}
