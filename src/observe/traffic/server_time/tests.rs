use super::*;
use crate::{command::CommandBuf, guard::testing::start_of_time, resp::Reply};

/// One server that answers quickly until a test says otherwise.
struct Scene {
    time: ServerTime,
    now: Instant,
    check: Option<InfoCheck>,
}

impl Scene {
    fn new() -> Self {
        let time = ServerTime { is_shown: true, ..ServerTime::default() };
        let mut scene = Self { time, now: start_of_time(), check: None };
        scene.send("shop", "GET page", 100, 100);
        scene
    }

    fn send(&mut self, service: &str, line: &str, reply_bytes: usize, micros: u64) {
        let (client, mut buffer) = (client_of(service), CommandBuf::from_line(line));
        let reply = format!("${reply_bytes}\r\n{}\r\n", "x".repeat(reply_bytes));
        let exchange = Exchange {
            command: buffer.command(),
            script: None,
            client: &client,
            size: line.len(),
            verdict: None,
            exception: None,
            reply: Some(Reply::new(reply.as_bytes())),
            latency: Duration::from_micros(micros),
        };
        let check = self.time.add(&exchange, &Sender::from(&client), None, 1.0, self.now);
        self.check = self.check.take().or(check);
    }

    /// For two seconds, `search` keeps the server busy and `shop` waits as long for each reply.
    fn flood(&mut self, culprit: (&str, usize), victim: &str) {
        for _ in 0..100 {
            self.now += Duration::from_millis(20);
            self.send("search", culprit.0, culprit.1, 20_000);
            (0..20).for_each(|_| self.send("shop", victim, 100, 20_000));
        }
    }

    /// Answers INFO, and returns the first sender and its share.
    fn end(&mut self, info: OwnedFrame) -> (String, f64) {
        self.time.add_info(&self.check.take().unwrap(), Some(&info), self.now);
        let first = self.time.ranked().clients.remove(0);
        (first.item.to_string(), first.share)
    }
}

fn client_of(service: &str) -> Client {
    Client { service: Some(service.into()), ..Client::new(1, None) }
}

fn info(command: &str, calls: u64, micros: u64) -> OwnedFrame {
    let line = format!("cmdstat_{command}:calls={calls},usec={micros},usec_per_call=1.00");
    OwnedFrame::BulkString(format!("# Commandstats\r\n{line}\r\n").into())
}

#[test]
fn the_culprit_comes_first_though_its_victim_sends_more_and_waits_as_long() {
    for (culprit, victim, name, calls) in [
        (("SORT_RO big", 100), "GET page", "sort_ro", 100),
        (("HGETALL big", 1 << 20), "HGETALL small", "hgetall", 2100),
        (("EVALSHA slow 0", 1), "EVALSHA quick 0", "evalsha", 2100),
    ] {
        for (reply, is_rough) in
            [(info(name, calls, 1_900_000), false), (OwnedFrame::Error("NOPERM".into()), true)]
        {
            let mut scene = Scene::new();
            scene.send("shop", victim, 100, 130);
            scene.flood(culprit, victim);
            let (first, share) = scene.end(reply);
            assert!(first == "search" && share > 0.95, "{name}: {first} {share}");
            assert_eq!(scene.time.ranked().rough, is_rough);

            let mut buffer = CommandBuf::from_line(culprit.0);
            let command = buffer.command();
            assert!(scene.time.take_load(&client_of("shop"), &command).is_none());
            let load = scene.time.take_load(&client_of("search"), &command).unwrap();
            assert!((0.4..=1.0).contains(&load.part_of_time()), "{name}: {load:?}");
            assert_eq!((load.calls, load.others_wait.as_millis()), (100.0, 19));
        }
    }
}

#[test]
fn a_flood_through_another_proxy_is_not_blamed_on_those_who_use_the_same_command() {
    let mut scene = Scene::new();
    scene.flood(("PING", 1), "HGETALL small");
    scene.end(info("hgetall", 2040, 1_900_000));
    assert!(scene.time.by_service().values().sum::<f64>() < 0.05);
}

#[test]
fn info_finds_a_script_that_has_become_slow() {
    let mut scene = Scene::new();
    scene.send("search", "EVALSHA trim 0", 1, 130);
    scene.flood(("EVALSHA trim 0", 1), "GET page");
    let (first, share) = scene.end(info("evalsha", 101, 1_900_000));
    assert!(first == "search" && share > 0.95, "{first} {share}");
}

#[test]
fn keys_is_charged_for_the_scans_that_stand_in_for_it() {
    let mut scene = Scene::new();
    scene.flood(("KEYS user:*", 10), "GET page");
    let (first, share) = scene.end(info("scan", 2000, 1_900_000));
    assert!(first == "search" && share > 0.95, "{first} {share}");
}

#[test]
fn a_pipeline_of_scripts_takes_no_longer_than_its_replies() {
    let mut scene = Scene::new();
    scene.now += Duration::from_secs(1);
    (0..1000).for_each(|_| scene.send("jobs", "EVALSHA quick 0", 1, 10_000));
    scene.end(OwnedFrame::Null);
    assert!(scene.time.by_service()[&Some("jobs".into())] < 0.02);
}

#[test]
fn a_login_that_was_refused_is_not_asked_again() {
    let mut scene = Scene::new();
    scene.end(OwnedFrame::Error("NOPERM info".into()));
    scene.send("shop", "GET page", 100, 100);
    assert!(scene.check.is_none());
}
