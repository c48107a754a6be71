//! SIGTERM, and handing the port to a new process.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::process::Signal;

use crate::support::*;

/// Longer than a test's patience, so a drain that ends did not just run out of time.
const NO_DEADLINE: &str = "[limits]\ndrain_timeout = '10m'\n";

fn block(server: &Server, proxy: &Proxy) -> Wire {
    let mut client = proxy.connect();
    client.send(&["BLPOP jobs 0"]);
    eventually("the client is blocked", || server.info("blocked_clients") == "1");
    client
}

#[test]
fn work_in_flight_finishes_while_newcomers_are_refused() {
    let (server, mut proxy) = start_with_http(NO_DEADLINE);
    let [mut idle, mut subscriber, mut in_transaction, mut half_sent] =
        [(); 4].map(|()| proxy.connect());
    idle.call("PING");
    subscriber.call("SUBSCRIBE news");
    in_transaction.pipeline(&["MULTI", "INCR n"]);
    half_sent.write(b"PING\r\n*2\r\n$4\r\nECHO\r\n$2\r\nh").reply();
    let mut blocked = block(&server, &proxy);

    proxy.signal(Signal::TERM);
    assert_eq!([idle.rest(), subscriber.rest(), blocked.rest()], [""; 3]);
    assert!(proxy.get("/readyz").contains(" 503 ") && proxy.get("/healthz").contains(" 200 "));
    assert!(Wire::try_connect(&proxy.address).is_err());

    assert_eq!(in_transaction.call("INCR n"), "+QUEUED¶");
    assert_eq!(in_transaction.send(&["EXEC"]).rest(), "*2¶:1¶:2¶");
    assert_eq!(half_sent.write(b"i\r\n").rest(), "$2¶hi¶");
    assert!(proxy.wait().success());
    assert_eq!(server.connect().pipeline(&["RPUSH jobs a", "LLEN jobs"]), [":1¶"; 2]);
}

#[test]
fn a_stop_loses_no_job() {
    let server = Server::start(&[]);
    for consumers in [4, 40] {
        let (mut proxy, over) = (Proxy::start(&server, NO_DEADLINE, &[]), AtomicBool::new(false));
        let consume =
            |mut wire: Wire| std::iter::from_fn(|| wire.try_call("BLPOP jobs 0")).count() as i64;
        let (pushed, taken) = thread::scope(|scope| {
            let _stop = SetOnDrop(&over);
            let consumers: Vec<_> = (0..consumers)
                .map(|_| proxy.connect())
                .map(|wire| scope.spawn(move || consume(wire)))
                .collect();
            let producer = scope.spawn(|| {
                let mut wire = server.connect();
                (0..).take_while(|_| !over.load(Relaxed)).map(|_| wire.call("RPUSH jobs j")).count()
                    as i64
            });
            let before = server.calls("blpop");
            eventually("jobs flow", || server.calls("blpop") > before + 500);
            assert!(proxy.stop(Signal::TERM).success());
            over.store(true, Relaxed);
            (
                producer.join().unwrap(),
                consumers.into_iter().map(|consumer| consumer.join().unwrap()).sum::<i64>(),
            )
        });
        assert_eq!(taken + server.connect().integer("LLEN jobs"), pushed);
        server.call("DEL jobs");
    }
}

#[test]
fn a_long_reply_is_delivered_whole() {
    let (server, mut proxy) = start(NO_DEADLINE);
    server.call("SETRANGE big 19999999 x");
    let (mut reader, mut idle) = (proxy.connect(), proxy.connect());
    reader.send(&["GET big"]);
    eventually("the server has answered", || server.calls("get") == 1);
    proxy.signal(Signal::TERM);
    idle.rest();
    assert_eq!(reader.frame().unwrap().len(), "$20000000\r\n".len() + 20_000_002);
    assert!(proxy.wait().success());
}

#[test]
fn the_deadline_ends_the_rest_and_the_audit_log_is_complete() {
    let server = Server::start(&[]);
    let mut proxy =
        Proxy::start(&server, "[limits]\ndrain_timeout = '300ms'", &["--audit", "audit.jsonl"]);
    let (mut blocked, mut writer) = (block(&server, &proxy), proxy.connect());
    writer.pipeline(&["INCR n"; 1000]);
    writer.pipeline(&["MULTI", "DEL n"]);
    assert!(proxy.stop(Signal::TERM).success());
    assert_eq!((blocked.rest(), writer.rest()), ("".into(), "".into()));
    assert_eq!(server.call("GET n"), "$4¶1000¶");

    let audit = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
    let count = |command: &str, outcome: &str| {
        let records =
            audit.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        records
            .filter(|record| record["event"] == "command" && record["cmd"] == command)
            .filter(|record| record["outcome"] == outcome)
            .count()
    };
    assert_eq!(
        [count("INCR", "ok"), count("BLPOP", "unknown"), count("DEL", "unknown")],
        [1000, 1, 1]
    );
}

#[test]
fn a_second_signal_stops_at_once() {
    let (_server, mut proxy) = start(NO_DEADLINE);
    let mut in_transaction = proxy.connect();
    in_transaction.call("MULTI");
    proxy.signal(Signal::INT);
    proxy.logged("draining");
    assert!(proxy.stop(Signal::INT).success());
    assert_eq!(in_transaction.rest(), "");
}

#[test]
fn a_frozen_server_does_not_hold_up_the_exit() {
    let (server, mut proxy) = start("[limits]\ndrain_timeout = '300ms'");
    let mut client = proxy.connect();
    client.call("PING");
    server.signal(Signal::STOP);
    client.send(&["GET a"]);
    assert!(proxy.stop(Signal::TERM).success());
    assert_eq!(client.rest(), "");
}

/// A client that is closed without a reply can send its command again: it has not run.
#[test]
fn a_new_process_takes_the_port_over_under_load() {
    let (server, address) = (Server::start(&[]), format!("127.0.0.1:{}", free_port()));
    let launch = || Proxy::start(&server, NO_DEADLINE, &["--listen", &address, "--reuse-port"]);
    let mut serving = launch();
    let load = Load::start(&address);
    for _ in 0..3 {
        let mut old = std::mem::replace(&mut serving, launch());
        assert!(old.stop(Signal::TERM).success());
        load.goes_on();
    }
    let outcome = load.finish();
    assert!(outcome.refusals == 0 && outcome.breaks > 0, "{outcome:?}");
    assert_eq!(server.connect().integer("INCRBY total 0") as u64, outcome.increments);
}

#[test]
fn a_port_is_not_shared_unless_both_ask() {
    let (server, proxy) = start("");
    let mut second = respguard();
    second.args(["--listen", &proxy.address, "--upstream", &server.address(), "--reuse-port"]);
    let mut second = Process::spawn(&mut second, tempfile::tempdir().unwrap());
    assert_eq!(second.wait().code(), Some(1));
    second.logged(&format!("cannot listen on {}", proxy.address));
}

#[test]
fn a_socket_file_is_replaced_after_a_kill_and_removed_after_a_stop() {
    let server = Server::start(&[]);
    let socket = server.path("proxy.sock");
    let launch =
        || Proxy::start(&server, "", &["--listen", &format!("unix://{}", socket.display())]);
    launch().stop(Signal::KILL);
    assert!(socket.exists());
    let mut proxy = launch();
    assert_eq!(proxy.call("PING"), "+PONG¶");
    assert!(proxy.stop(Signal::TERM).success() && !socket.exists());
}
