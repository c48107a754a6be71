//! Plays traffic through a proxy, and collects its findings.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use respguard::observe::Finding;
use rustix::process::Signal;

use crate::support::*;

/// `respguard run` around a command that only waits. It finishes the deferred checks before it reports.
pub struct Gate {
    process: Process,
    address: String,
}

impl Gate {
    pub fn start(config: &str) -> (Server, Self) {
        let server = Server::start(&[]);
        let gate = Self::before(&server, config);
        (server, gate)
    }

    pub fn before(server: &Server, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("respguard.toml"), config).unwrap();
        let mut command = respguard();
        command.args(["run", "--config", "respguard.toml", "--report", "report.json"]);
        command.args(["--upstream", &server.address(), "--workers", "2", "--", "sh", "-c"]);
        command.arg("echo \"address=$REDIS_HOST:$REDIS_PORT\"; exec sleep 120");
        let process = Process::spawn(&mut command, folder);
        let address = process.logged("address=").replace("address=", "");
        Self { process, address }
    }

    pub fn connect(&self) -> Wire {
        Wire::connect(&self.address)
    }

    /// The shapes and details of one rule's findings.
    pub fn details(self, rule: &str) -> Vec<String> {
        let findings = self.findings().into_iter().filter(|it| *it.rule == *rule);
        findings.map(|it| format!("{}: {}", it.shape.unwrap_or_default(), it.detail)).collect()
    }

    pub fn findings(mut self) -> Vec<Finding> {
        self.process.stop(Signal::TERM);
        let report = fs::read(self.process.path("report.json")).unwrap();
        let mut report: serde_json::Value = serde_json::from_slice(&report).unwrap();
        serde_json::from_value(report["findings"].take()).unwrap()
    }
}

/// Sends commands in the notation of `Rule::bad`. No command may be malformed.
pub fn play(example: &str, server: &Server, gate: &Gate) {
    let Some(example) = example.strip_prefix("meanwhile: ") else {
        return play_in_order(example, server, gate);
    };
    let ((command, rest), done) = (example.split_once('\n').unwrap(), AtomicBool::new(false));
    let mut other = gate.connect();
    other.pipeline(&["CLIENT SETNAME other", command]);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                other.call(command);
                thread::sleep(Duration::from_millis(10));
            }
        });
        let _done = SetOnDrop(&done);
        play_in_order(rest, server, gate);
    });
}

fn play_in_order(example: &str, server: &Server, gate: &Gate) {
    let mut clients = vec![gate.connect()];
    for line in example.lines() {
        if let Some(duration) = line.strip_prefix("wait ") {
            thread::sleep(humantime::parse_duration(duration).unwrap());
            continue;
        }
        let (how, command) = line.split_once(": ").unwrap_or(("1 times", line));
        let send = |client: &mut Wire, repetitions: std::ops::RangeInclusive<usize>| {
            let commands: Vec<_> = repetitions.map(|n| expand(command, n)).collect();
            for reply in client.pipeline(&commands) {
                let is_expected = ["-OOM", "-NOGROUP", "-ERR max number of clients", "respguard["]
                    .iter()
                    .any(|text| reply.contains(text));
                assert!(!reply.starts_with('-') || is_expected, "{line}: {reply}");
            }
        };
        match how.split_once(' ').unwrap() {
            (count, "times") => send(&mut clients[0], 1..=count.parse().unwrap()),
            (count, "clients") => {
                clients.resize_with(count.parse().unwrap(), || gate.connect());
                (1..).zip(&mut clients).for_each(|(n, client)| send(client, n..=n));
            }
            (count, "connections") => {
                (1..=count.parse().unwrap()).for_each(|n| send(&mut gate.connect(), n..=n));
            }
            ("for", duration) => {
                let end = Instant::now() + humantime::parse_duration(duration).unwrap();
                while Instant::now() < end {
                    send(&mut clients[0], 1..=96);
                    thread::sleep(Duration::from_millis(10));
                }
            }
            ("on", "the server") => send(&mut server.connect(), 1..=1),
            _ => panic!("{how:?} is not part of the notation"),
        }
    }
}

fn expand(command: &str, n: usize) -> String {
    let Some((before, rest)) = command.split_once('{') else { return command.into() };
    let (placeholder, after) = rest.split_once('}').unwrap();
    let number = |text: &str| text.parse::<usize>().unwrap();
    let size = |unit, bytes| Some(number(placeholder.strip_suffix(unit)?) * bytes);
    let text = if let Some((low, high)) = placeholder.split_once("..") {
        (number(low) + n % (number(high) - number(low) + 1)).to_string()
    } else if let Some(size) = size("kb", 1 << 10).or_else(|| size("mb", 1 << 20)) {
        "x".repeat(size)
    } else {
        assert_eq!(placeholder, "n", "not part of the notation");
        n.to_string()
    };
    format!("{before}{text}{}", expand(after, n))
}
