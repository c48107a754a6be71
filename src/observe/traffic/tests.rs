use std::time::Duration;

use super::*;
use crate::{
    command::{self, CommandBuf},
    guard::{Action, Client, Mode, Share, TtlPolicies, TtlPolicy, Verdict, testing::start_of_time},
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

fn sample(traffic: &Traffic, line: &str, reply: &str, weight: u32) -> Vec<Check> {
    sample_from(traffic, &Client::new(1, None), line, reply, weight)
}

/// A policy is applied to the keys under `cache:`.
fn sample_from(
    traffic: &Traffic,
    client: &Client,
    line: &str,
    reply: &str,
    weight: u32,
) -> Vec<Check> {
    let reply = format!("{reply}\r\n");
    let mut command = CommandBuf::from_line(line);
    let verdict = Verdict { rule: "missing-ttl".into(), action: Action::Rewrite, enforced: true };
    let exchange = Exchange {
        exception: None,
        script: None,
        command: command.command(),
        client,
        size: line.len(),
        verdict: Some(&verdict).filter(|_| line.contains("cache:")),
        reply: Some(Reply::new(reply.as_bytes())),
        latency: Duration::ZERO,
    };
    let mut checks = traffic.sample(&exchange, weight, start_of_time());
    checks.retain(|check| matches!(check, Check::Ttl(_)));
    checks
}

fn answer(traffic: &Traffic, check: Check, pttl: i64) {
    traffic.add_check(check, Some(&OwnedFrame::Integer(pttl)), start_of_time());
}

fn checking() -> Traffic {
    fastrand::seed(1);
    let traffic = Traffic::default();
    let (ttl, grace) = (Some(Duration::from_secs(60)), Duration::from_secs(30));
    let prefix = b"cache:slow:"[..].into();
    let slow = TtlPolicy { prefix, ttl, jitter: Duration::ZERO, grace, db: None };
    let policy = Policy::new(Mode::Enforce, Share::Off, Vec::new(), TtlPolicies::new(vec![slow]));
    traffic.enable_checks(vec![Arc::new(ArcSwap::from_pointee(policy))]);
    traffic
}

fn coverage_of(traffic: &Traffic) -> Option<[f64; 3]> {
    traffic.overview(at(0)).shapes[0].item.ttl.map(|ttl| [ttl.app, ttl.policy, ttl.none])
}

#[test]
fn publishing_moves_the_counters_into_the_totals() {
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
    let history = |second| traffic.overview(at(second)).history;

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

    let overview = traffic.overview(at(0));
    let hot = overview.hot_keys.iter().map(|key| (&*key.item.shape.shape, key.share));
    assert_eq!(hot.collect::<Vec<_>>(), [("session:{id}", 0.3), ("session:{id}", 0.1)]);
    let json = serde_json::to_string(&overview).unwrap();
    assert!(!json.contains("9f86d081") && !json.contains("2c26b46b"), "{json}");
}

#[test]
fn traffic_counts_for_a_minute() {
    let traffic = Traffic::default();
    let shapes = |second| -> Vec<_> {
        let overview = traffic.overview(at(second));
        overview.shapes.into_iter().map(|shape| shape.item.shape.shape).collect()
    };
    sample(&traffic, "GET old", "$-1", 50);
    assert_eq!(shapes(0), ["old"]);
    assert_eq!(shapes(50), ["old"]);
    sample(&traffic, "GET new", "$-1", 10);
    assert_eq!(shapes(60), ["old", "new"]);
    assert_eq!(shapes(61), ["new"]);
}

#[test]
fn without_checks_coverage_takes_each_write_to_need_its_own_expire() {
    for (conversation, expected) in [
        ("SET k:1 v EX 5 > +OK", Some([1.0, 0.0, 0.0])),
        ("SET k:1 v EX 5 > +OK; SET k:2 v > +OK", Some([0.5, 0.0, 0.5])),
        ("MSET k:1 v k:2 v > +OK; EXPIRE k:1 5 > :1", Some([0.5, 0.0, 0.5])),
        ("INCR k:1 > :1; EXPIRE k:1 5 > :1; INCR k:2 > :1", Some([0.5, 0.0, 0.5])),
        ("HSET k:1 f v > :1; EXPIRE k:2 5 > :0; DEL k:1 > :1", Some([0.0, 0.0, 1.0])),
        ("EXPIRE k:1 5 > :1", Some([1.0, 0.0, 0.0])),
        ("HSET cache:1 f v > :1", Some([0.0, 1.0, 0.0])),
        ("HSET cache:1 f v > :1; EXPIRE cache:1 5 > :1", Some([1.0, 0.0, 0.0])),
        ("SET cache:1 v > +OK; SETEX cache:2 5 v > +OK", Some([0.5, 0.5, 0.0])),
        ("GET k:1 > $-1; SET k:1 v NX > $-1; INCR k:1 > -WRONGTYPE", None),
    ] {
        let traffic = Traffic::default();
        for (line, reply) in conversation.split("; ").filter_map(|line| line.split_once(" > ")) {
            assert!(sample(&traffic, line, reply, 1).is_empty());
        }
        assert_eq!(coverage_of(&traffic), expected, "{conversation}");
    }
}

#[test]
fn coverage_follows_what_the_server_says() {
    for (line, pttl, expected) in [
        ("INCR k:1", 5000, Some([1.0, 0.0, 0.0])),
        ("EVALSHA 0 1 k:1", -1, Some([0.0, 0.0, 1.0])),
        ("INCR cache:1", 5000, Some([0.0, 1.0, 0.0])),
        ("INCR cache:1", -1, Some([0.0, 0.0, 1.0])),
        ("SETNX lock:1 v", -2, None),
    ] {
        let traffic = checking();
        answer(&traffic, sample(&traffic, line, ":1", 1).remove(0), pttl);
        assert_eq!(coverage_of(&traffic), expected, "{line} {pttl}");
    }
}

#[test]
fn a_key_that_waits_for_its_policy_is_not_taken_to_lack_a_ttl() {
    let traffic = checking();
    assert!(sample(&traffic, "INCR cache:slow:1", ":1", 1).is_empty());
    assert_eq!(coverage_of(&traffic), Some([0.0, 1.0, 0.0]));
}

#[test]
fn a_burst_is_checked_from_start_to_end_and_at_a_bounded_pace() {
    let traffic = checking();
    let write = |line: String| sample(&traffic, &line, ":1", 1);
    for check in Vec::from_iter((0..340).flat_map(|n| write(format!("HSET k:{n:03} f v")))) {
        let pttl = if check.command()[1] < b"k:004".to_vec() { 5000 } else { -1 };
        answer(&traffic, check, pttl);
    }
    assert!((0.97..1.0).contains(&coverage_of(&traffic).unwrap()[2]));

    let shape = |n: usize| "ab:".repeat(n % 20) + &"cu/".repeat(n / 20 % 15);
    let checks = Vec::from_iter((0..3000).flat_map(|n| write(format!("HSET {}1 f v", shape(n)))));
    assert!((100..=400).contains(&checks.len()), "{}", checks.len());
    assert!(checks.is_sorted_by(|a, b| b.due() - a.due() >= Duration::from_millis(50)));
}

#[test]
fn every_shape_of_a_batch_is_checked_and_none_counts_before_that() {
    let traffic = checking();
    let prefix = |shape: usize| "ab:".repeat(shape + 1);
    let keys = (0..30).flat_map(|shape| (0..50).map(move |n| format!("{}{n}", prefix(shape))));
    let checks: Vec<_> =
        keys.flat_map(|key| sample(&traffic, &format!("SET {key} v"), "+OK", 1)).collect();
    let counts = || {
        let overview = traffic.overview(at(0));
        (overview.shapes_without_expiry, overview.shapes_unchecked)
    };
    assert_eq!(counts(), (0, 30));
    for check in checks {
        let pttl = if check.command()[1].starts_with(prefix(20).as_bytes()) { -1 } else { 5000 };
        answer(&traffic, check, pttl);
    }
    assert_eq!(counts(), (10, 0));
}

#[test]
fn a_service_has_one_total_across_endpoints_and_proxies() {
    let overview = |endpoints: &[&str]| {
        let traffic = Traffic::default();
        traffic.overview(at(0));
        let write = |service: &str, endpoint: &str, weight| {
            let (service, endpoint) = (Some(service.into()), Some(endpoint.into()));
            let client = Client { service, endpoint, ..Client::new(1, None) };
            sample_from(&traffic, &client, "SET k:1 vv", "+OK", weight);
        };
        endpoints.iter().for_each(|endpoint| write("shop", endpoint, 20));
        write("mail", "queue", 10);
        let json = serde_json::to_string(&traffic.overview(at(720))).unwrap();
        serde_json::from_str::<Overview>(&json).unwrap()
    };
    let writers = |overview: Overview| -> Vec<_> {
        let clients = overview.bytes_written.clients.into_iter();
        clients.map(|it| format!("{} {} {:.2}", it.item, it.total, it.share)).collect()
    };
    assert_eq!(writers(overview(&["cache", "queue"])), ["shop 400 0.80", "mail on queue 100 0.20"]);
    let merged = Overview::merge([overview(&["cache"]), overview(&["queue"])]);
    assert_eq!(writers(merged), ["shop 400 0.67", "mail on queue 200 0.33"]);
}

#[test]
fn a_refusal_stops_the_checks_for_that_login_only() {
    let traffic = checking();
    let checks = |user: &str| {
        let client = Client { user: Some(user.into()), ..Client::new(1, None) };
        sample_from(&traffic, &client, "INCR k:1", ":1", 1)
    };
    let refusal = OwnedFrame::Error("NOPERM pttl".into());
    traffic.add_check(checks("writer").remove(0), Some(&refusal), start_of_time());
    assert_eq!([checks("writer").len(), checks("admin").len()], [0, 1]);
    assert_eq!(traffic.overview(at(0)).shapes[0].item.ttl.unwrap().checked, 0);
}

#[test]
fn shapes_without_expiry_come_first_and_outlast_their_traffic() {
    let traffic = Traffic::default();
    traffic.overview(at(0));
    sample(&traffic, "SET leak:1 v", "+OK", 500);
    for busy in 1..=20 {
        sample(&traffic, &format!("SET {}1 v EX 5", "busy:".repeat(busy)), "+OK", 9000);
    }
    for second in [0, 590] {
        let overview = traffic.overview(at(second));
        assert_eq!(overview.shapes[0].item.shape.shape, "leak:{id}");
        assert_eq!((overview.shapes.len(), overview.shapes_unchecked), (11, 1));
    }
}

#[test]
fn senders_and_shapes_are_ranked_by_the_bytes_that_they_store_and_fetch() {
    let traffic = Traffic::default();
    let blob = "x".repeat(1000);
    for (service, line, reply, weight) in [
        ("export", format!("SET dump:1 {blob}"), "+OK".into(), 2),
        ("export", format!("SET refused:1 {blob}"), "-OOM".into(), 50),
        ("web", "MSET a:1 v b:1 v".into(), "+OK".into(), 10),
        ("web", "GET dump:1".into(), format!("$1000\r\n{blob}"), 3),
        ("web", "DEL dump:1".into(), String::from(":1"), 1000),
    ] {
        let client = Client { service: Some(service.into()), ..Client::new(1, None) };
        sample_from(&traffic, &client, &line, &reply, weight);
    }
    let listed = |ranked: ByBytes| {
        let clients = ranked.clients.iter().map(|it| format!("{} {}", it.item, it.total));
        let shapes = ranked.shapes.iter().map(|it| format!("{} {}", it.item.shape, it.total));
        clients.chain(shapes.take(1)).collect::<Vec<_>>()
    };
    let overview = traffic.overview(at(0));
    assert_eq!(overview.bytes_written.shapes[1].total, 80);
    assert_eq!(listed(overview.bytes_written), ["export 2022", "web 160", "dump:{id} 2022"]);
    assert_eq!(listed(overview.bytes_read), ["web 3027", "dump:{id} 3027"]);
}

#[test]
fn names_in_keys_fold_into_one_shape_with_all_their_counts() {
    let traffic = Traffic::default();
    for name in crate::observe::test_names() {
        sample(&traffic, &format!("SET user:{name} v"), "+OK", 1);
    }
    let overview = traffic.overview(at(0));
    let [row] = &overview.shapes[..] else { panic!("{:?}", overview.shapes) };
    assert_eq!((&*row.item.shape.shape, row.total, row.item.writes), ("user:{id}", 100, 100));
    assert_eq!(overview.bytes_written.shapes.len(), 1);
}
