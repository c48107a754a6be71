use std::time::Duration;

use super::*;
use crate::{
    command::{self, CommandBuf},
    guard::{Action, Client, Mode, rules, testing::Harness},
    resp::Reply,
};

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_000_000 + second)
}

fn gets(count: u64) -> Counters {
    let mut counters = Counters::default();
    counters.commands[command::find("GET").unwrap().id] = count;
    counters
}

fn sample(traffic: &Traffic, line: &str, reply: &str, weight: u32) {
    let reply = format!("{reply}\r\n");
    let mut command = CommandBuf::from_line(line);
    let exchange = Exchange {
        exception: None,
        command: command.command(),
        client: &Client::new(1, None),
        size: line.len(),
        verdict: None,
        reply: Some(Reply::new(reply.as_bytes())),
        latency: Duration::ZERO,
    };
    traffic.sample(&exchange, weight);
}

#[test]
fn publishing_moves_a_tally_into_the_totals() {
    let traffic = Traffic::default();
    let mut counters = Counters { ttls_attached: 2, ..gets(5) };
    traffic.publish(&mut counters, at(0));
    traffic.publish(&mut counters, at(0));
    traffic.publish(&mut gets(1), at(0));
    let totals = traffic.totals();
    assert_eq!((totals.commands.iter().sum::<u64>(), totals.ttls_attached), (6, 2));
}

#[test]
fn the_history_has_each_finished_step_of_the_last_minutes() {
    let traffic = Traffic::default();
    let mut counters = gets(100);
    (counters.latencies[7], counters.latencies[10]) = (50, 50);
    traffic.publish(&mut counters, at(0));
    traffic.publish(&mut gets(20), at(1));
    traffic.publish(&mut gets(7), at(4));
    let history = |second| traffic.overview(&Policy::default(), at(second)).history;

    let [busy, idle] = &history(5)[..] else { panic!("{:?}", history(5)) };
    let micros = |seconds: Option<f64>| seconds.map(|seconds| (seconds * 1e6).round() as u64);
    assert_eq!(busy.commands_per_second, 60.0);
    assert_eq!((micros(busy.p50_seconds), micros(busy.p99_seconds)), (Some(128), Some(1014)));
    assert_eq!((idle.commands_per_second, idle.p50_seconds), (0.0, None));
    assert_eq!(history(100_000).len() as u64, SPAN / STEP);
}

#[test]
fn hot_keys_are_told_apart_but_never_named() {
    let traffic = Traffic::default();
    for _ in 0..10 {
        sample(&traffic, "GET session:9f86d081884c7d65", "$-1", 3);
        sample(&traffic, "SET session:2c26b46b68ffc68f v", "+OK", 1);
    }
    sample(&traffic, "GET session:fcde2b2edba56bf4", "$-1", 60);

    let overview = traffic.overview(&Policy::default(), at(0));
    let hot = overview.hot_keys.iter().map(|key| (&*key.item.shape, key.share));
    assert_eq!(hot.collect::<Vec<_>>(), [("session:{id}", 0.3), ("session:{id}", 0.1)]);
    let json = serde_json::to_string(&overview).unwrap();
    assert!(!json.contains("9f86d081") && !json.contains("2c26b46b"), "{json}");
}

#[test]
fn new_traffic_overtakes_old_and_the_old_is_forgotten() {
    let traffic = Traffic::default();
    let shapes = |second| -> Vec<_> {
        let overview = traffic.overview(&Policy::default(), at(second));
        overview.shapes.into_iter().map(|shape| shape.item.shape).collect()
    };
    sample(&traffic, "GET old", "$-1", 50);
    assert_eq!(shapes(0), ["old"]);
    assert_eq!(shapes(120), ["old"]);
    sample(&traffic, "GET new", "$-1", 10);
    assert_eq!(shapes(121), ["new", "old"]);
    assert_eq!(shapes(200), ["new"]);
}

#[test]
fn coverage_credits_options_later_expires_and_the_policy() {
    let mut policy = Harness::of(rules::MISSING_TTL, Action::Rewrite).policy;
    let coverage = |policy: &Policy, conversation: &str| {
        let traffic = Traffic::default();
        for (line, reply) in conversation.split("; ").filter_map(|line| line.split_once(" > ")) {
            sample(&traffic, line, reply, 1);
        }
        let ttl = traffic.overview(policy, at(0)).shapes[0].item.ttl;
        ttl.map(|ttl| [ttl.app, ttl.policy, ttl.none])
    };
    for (conversation, expected) in [
        ("SET k:1 v EX 5 > +OK", Some([1.0, 0.0, 0.0])),
        ("SET k:1 v EX 5 > +OK; SET k:2 v > +OK", Some([0.5, 0.0, 0.5])),
        ("MSET k:1 v k:2 v > +OK; EXPIRE k:1 5 > :1", Some([0.5, 0.0, 0.5])),
        ("INCR k:1 > :1; EXPIRE k:1 5 > :1; INCR k:1 > :2", Some([1.0, 0.0, 0.0])),
        ("HSET k:1 f v > :1; EXPIRE k:2 5 > :0; DEL k:1 > :1", Some([0.0, 0.0, 1.0])),
        ("HSET cache:1 f v > :1", Some([0.0, 1.0, 0.0])),
        ("SET cache:1 v > +OK; SETEX cache:2 5 v > +OK", Some([0.5, 0.5, 0.0])),
        ("GET k:1 > $-1; SET k:1 v NX > $-1; INCR k:1 > -WRONGTYPE", None),
        ("EVALSHA 0 1 k:1 > :1", None),
    ] {
        assert_eq!(coverage(&policy, conversation), expected, "{conversation}");
    }

    policy = Policy::new(Mode::Observe, policy.share, Vec::new(), policy.ttls);
    assert_eq!(coverage(&policy, "SET cache:1 v > +OK"), Some([0.0, 0.0, 1.0]));
}
