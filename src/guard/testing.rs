//! Lets a rule's tests judge commands in memory.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use super::*;
use crate::{command::CommandBuf, resp::Reply};

/// An arbitrary instant to count from.
#[expect(clippy::disallowed_methods, reason = "there is no other way to get an Instant")]
pub fn start_of_time() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START
}

/// A different pronounceable word for each number below 2,500.
pub fn name(n: usize) -> String {
    let syllable = |n: usize| [b"klmnprstvz"[n % 10], b"aeiou"[n / 10 % 5]].map(char::from);
    syllable(n).into_iter().chain(syllable(n / 50)).collect()
}

/// The answer to SLOWLOG GET, from milliseconds and words separated by spaces.
pub fn slow_log(entries: &[(i64, &str)]) -> OwnedFrame {
    use OwnedFrame::{Array, BulkString, Integer};
    let text = |text: &str| BulkString(text.into());
    let entry = |&(millis, line): &(i64, &str)| {
        let args = Array(line.split(' ').map(text).collect());
        let numbers = [millis, 1_800_000_000, millis * 1000].map(Integer);
        Array([&numbers[..], &[args, text("127.0.0.1:50000"), text("")]].concat())
    };
    Array(entries.iter().map(entry).collect())
}

/// A policy, a client and a clock.
pub struct Harness {
    pub policy: Policy,
    pub client: Client,
    pub now: Instant,
    pub db_size: Option<u64>,
    /// How long each reply takes.
    pub latency: Duration,
    /// How many commands each answered one stands for as a sample.
    pub weight: u32,
    pub found: Found,
}

#[derive(Default)]
pub struct Found {
    /// Each as `rule action: detail`.
    pub findings: Vec<String>,
    pub checks: Vec<DeferredCheck>,
    pub load: Option<ServerLoad>,
}

impl Harness {
    /// Only this rule, with this action, and a one-minute TTL policy on `cache:`.
    pub fn of(rule: &Rule, action: Action) -> Self {
        Self::with(vec![ActiveRule::built_in(rule, action, Settings::default())])
    }

    pub fn with(rules: Vec<ActiveRule>) -> Self {
        let ttl = Some(Duration::from_secs(60));
        let cache = TtlPolicy {
            prefix: b"cache:"[..].into(),
            ttl,
            jitter: Duration::ZERO,
            grace: Duration::ZERO,
            db: None,
        };
        Self {
            policy: Policy::new(Mode::Enforce, Share::Reads, rules, TtlPolicies::new(vec![cache])),
            client: Client::new(1, None),
            now: start_of_time(),
            db_size: None,
            latency: Duration::ZERO,
            weight: 1,
            found: Found::default(),
        }
    }

    /// Judges words separated by spaces.
    pub fn send(&mut self, line: &str) -> Plan {
        self.judge(&line.split(' ').collect::<Vec<_>>(), None)
    }

    /// Judges a command and then its reply, in which `¶` is CRLF.
    pub fn exchange(&mut self, line: &str, reply: &str) -> Plan {
        let reply = reply.replace('¶', "\r\n");
        let answer = TimedReply { reply: Reply::new(reply.as_bytes()), latency: self.latency };
        self.judge(&line.split(' ').collect::<Vec<_>>(), Some(answer))
    }

    pub fn judge(&mut self, words: &[&str], answer: Option<TimedReply>) -> Plan {
        let mut buffer = CommandBuf::new(words);
        let command = buffer.command();
        let script = ScriptSource::of(&command)
            .map(|source| Scripts::default().resolve(&source, start_of_time));
        let Self { policy, client, now, db_size, weight, found, .. } = self;
        let input =
            RuleInput { command, client, now: *now, script: script.as_deref(), db_size: *db_size };
        let plan = policy.judge_request(&input, found);
        if let Some(answer) = answer {
            if plan.watch_reply || policy.concerns_reply(command.spec, &answer) {
                policy.judge_reply(&input, &answer, found);
            }
            policy.judge_sample(&input, &answer, *weight, found);
        }
        plan
    }

    pub fn connection(&mut self, id: u64, event: ConnectionEvent) {
        self.client.id = id;
        self.policy.judge_connection(&self.client, event, self.now, &mut self.found);
    }

    /// Whether the command alone causes a finding.
    pub fn flags(&mut self, line: &str) -> bool {
        self.found.findings.clear();
        self.send(line);
        !self.found.findings.is_empty()
    }

    /// Gives every waiting check this integer as its reply.
    pub fn answer_checks(&mut self, answer: i64) {
        self.answer_checks_with(&OwnedFrame::Integer(answer));
    }

    /// Gives each waiting check its own reply, or none.
    #[track_caller]
    pub fn answer_checks_in_turn(&mut self, replies: &[Option<OwnedFrame>]) {
        let checks = std::mem::take(&mut self.found.checks);
        assert!(checks.is_empty() || checks.len() == replies.len(), "{} checks", checks.len());
        for (check, reply) in checks.into_iter().zip(replies) {
            check.conclude(reply.as_ref(), &mut self.found);
        }
    }

    pub fn answer_checks_with(&mut self, answer: &OwnedFrame) {
        for check in std::mem::take(&mut self.found.checks) {
            check.conclude(Some(answer), &mut self.found);
        }
    }
}

impl FindingSink for Found {
    fn occurrence(&mut self, occurrence: &Occurrence) {
        self.findings
            .push(format!("{} {}: {}", occurrence.rule.id, occurrence.action, occurrence.detail));
    }

    fn defer(&mut self, check: DeferredCheck) {
        self.checks.push(check);
    }

    fn take_server_load(&mut self, _: &Client, _: &crate::command::Command) -> Option<ServerLoad> {
        self.load.take()
    }
}
