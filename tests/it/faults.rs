//! Servers that fail and clients that misbehave.

#![cfg(target_os = "linux")]

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Signal};

use crate::support::*;

/// Runs `strain`, after which memory and descriptors must be back where they were.
fn returns_to_its_level(proxy: &Proxy, strain: impl FnOnce()) {
    const SLACK_MEGABYTES: u64 = 8;
    let (descriptors, megabytes) = (proxy.descriptors(), proxy.megabytes("RssAnon"));
    strain();
    eventually("the descriptors are closed", || proxy.descriptors() <= descriptors);
    eventually("the memory is returned", || {
        proxy.megabytes("RssAnon") <= megabytes + SLACK_MEGABYTES
    });
}

#[test]
fn an_unreachable_server_is_named_and_then_found() {
    let port = free_port();
    let upstream = format!("127.0.0.1:{port}");
    let proxy = Proxy::launch("", &["--upstream", &upstream, "--http", "127.0.0.1:0"]);
    let complaint = format!("cannot reach {upstream}: ");
    let reply = proxy.connect().send(&["PING"]).rest();
    assert!(reply.starts_with(&format!("-ERR respguard[upstream]: {complaint}")), "{reply}");
    proxy.logged(&complaint);
    assert!(proxy.get("/readyz").contains(" 503 ") && proxy.get("/healthz").contains(" 200 "));

    let _server = Server::start_on(port, &[]);
    assert_eq!(proxy.call("PING"), "+PONG¶");
    proxy.wait_until_ready_is(" 200 ");
}

#[test]
fn a_command_whose_outcome_is_unknown_gets_no_reply_and_no_second_try() {
    let (mut server, proxy) = start("");
    let mut client = proxy.connect();
    client.send(&["INCR n", "BLPOP jobs 0", "INCR n"]);
    assert_eq!(client.reply(), ":1¶");
    server.stop(Signal::KILL);
    let server = Server::start_on(server.port, &[]);
    assert_eq!(client.rest(), "");
    assert_eq!((proxy.call("EXISTS n"), server.calls("blpop")), (":0¶".into(), 0));
}

#[test]
fn the_server_is_killed_frozen_and_restarted_under_load() {
    let (mut server, proxy) = start_with_http("[limits]\nconnect_timeout = '1s'");
    proxy.wait_until_ready_is(" 200 ");
    returns_to_its_level(&proxy, || {
        let load = Load::start(&proxy.address);
        for freezes_first in [false, true, false] {
            eventually("a lane is in use", || proxy.metric("respguard_lanes") > 0.0);
            if freezes_first {
                server.signal(Signal::STOP);
                proxy.wait_until_ready_is(" 503 ");
            }
            server.stop(Signal::KILL);
            proxy.wait_until_ready_is(" 503 ");
            server = Server::start_on(server.port, &[]);
            load.goes_on();
            proxy.wait_until_ready_is(" 200 ");
        }
        let outcome = load.finish();
        assert!(outcome.refusals == 0 && outcome.breaks > 0, "{outcome:?}");
    });
}

#[test]
fn a_server_that_thaws_finds_its_clients_waiting() {
    let (server, proxy) = start_with_http("[limits]\nconnect_timeout = '2s'");
    let load = Load::start(&proxy.address);
    proxy.wait_until_ready_is(" 200 ");
    server.signal(Signal::STOP);
    proxy.wait_until_ready_is(" 503 ");
    server.signal(Signal::CONT);
    load.goes_on();
    let outcome = load.finish();
    assert_eq!(outcome.breaks, 0);
    assert_eq!(server.connect().integer("INCRBY total 0") as u64, outcome.increments);
}

#[test]
fn a_thousand_reloads_under_load() {
    let (server, proxy) = start("");
    let policies =
        ["share = 'all'\n", "mode = 'observe'\n", "[[ttl]]\nprefix = 'own:'\nttl = '1h'\n"];
    returns_to_its_level(&proxy, || {
        let load = Load::start(&proxy.address);
        let mut log = BufReader::new(File::open(proxy.path("output.log")).unwrap());
        for (done, policy) in policies.iter().cycle().take(1000).enumerate() {
            fs::write(proxy.path("respguard.toml"), policy).unwrap();
            proxy.signal(Signal::HUP);
            let (start, mut news) = (Instant::now(), String::new());
            while !news.contains("reloaded the policy") {
                assert!(start.elapsed() < PATIENCE, "reload {done} did not happen");
                if log.read_line(&mut news).unwrap() == 0 {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        }
        let outcome = load.finish();
        assert_eq!(outcome.breaks, 0);
        assert_eq!(server.connect().integer("INCRBY total 0") as u64, outcome.increments);
    });
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_exits() {
    let (_server, proxy) = start("");
    let mut early = proxy.connect();
    early.call("PING");
    proxy.limit(Resource::Nofile, 3);
    let mut late = proxy.connect();
    proxy.logged("cannot accept a connection: Too many open files");
    let ticks = proxy.cpu_ticks();
    thread::sleep(Duration::from_secs(2));
    assert!(proxy.cpu_ticks() - ticks < 20, "the proxy spins");
    assert_eq!(early.call("PING"), "+PONG¶");
    proxy.limit(Resource::Nofile, 256);
    assert_eq!(late.call("PING"), "+PONG¶");
}

#[test]
fn under_a_memory_cap_bad_clients_harm_nobody_else() {
    let limits = "[limits]\nargument = '64mb'\nclient_buffer = '8mb'\ntotal_buffer = '16mb'";
    let (server, proxy) = start(limits);
    server.call("SETRANGE big 999999 x");
    proxy.limit(Resource::Data, 256 << 20);
    // Writes `more` until the proxy hangs up, and reads nothing.
    let flood = |start: &[u8], more: &[u8]| {
        let mut client = proxy.connect();
        client.write(start);
        let more = more.repeat((1 << 16) / more.len());
        let failure = (0..16_384).find_map(|_| client.socket.write_all(&more).err());
        assert_ne!(failure.expect("a gigabyte was taken").kind(), std::io::ErrorKind::WouldBlock);
    };
    returns_to_its_level(&proxy, || {
        let load = Load::start(&proxy.address);
        thread::scope(|scope| {
            scope.spawn(|| flood(b"*2\r\n$4\r\nECHO\r\n$500000000\r\n", b"oversized"));
            scope.spawn(|| flood(b"*2\r\n$4\r\nECHO\r\n$60000000\r\n", b"over the buffer"));
            scope.spawn(|| flood(b"", b"a line without end "));
            scope.spawn(|| flood(b"*2000000000\r\n", b"$1\r\nx\r\n"));
            scope.spawn(|| flood(&encode(&["GET big"; 200]), b"*1\r\n$4\r\nPING\r\n"));
            scope.spawn(|| flood(b"PING\r\nBLPOP jobs 0\r\nKEYS *\r\n", b"PING\r\n"));
            scope.spawn(|| {
                let mut slow = proxy.connect();
                for byte in b"PING\n" {
                    slow.write(&[*byte]);
                    thread::sleep(Duration::from_secs(1));
                }
                assert_eq!(slow.reply(), "+PONG¶");
            });
            load.goes_on();
        });
        load.goes_on();
        assert_eq!(load.finish().breaks, 0);
    });
    // A container's cap counts resident memory, not the address space that the allocator keeps.
    let peak = proxy.megabytes("VmHWM");
    assert!(peak < 128, "{peak} MB");
}

#[test]
fn a_slow_reader_leaves_its_backlog_in_the_server_and_loses_nothing() {
    let (server, proxy) = start("");
    server.call("SETRANGE big 999999 x");
    let (peak, mut reader) = (proxy.megabytes("VmHWM"), proxy.connect());
    reader.send(&["GET big"; 100]);
    eventually("the server has answered", || server.calls("get") == 100);
    assert_eq!(proxy.call("PING"), "+PONG¶");
    assert!((0..100).all(|_| reader.frame().unwrap().len() == "$1000000\r\n".len() + 1_000_002));
    assert!(proxy.megabytes("VmHWM") < peak + 20);
}

#[test]
fn a_huge_request_is_freed_even_if_the_next_one_stalls() {
    let (_server, proxy) = start("");
    let mut client = proxy.connect();
    client.call("PING");
    returns_to_its_level(&proxy, || {
        let exists = |length: usize| {
            format!("*3\r\n$7\r\nHEXISTS\r\n$1\r\nk\r\n${length}\r\n{}\r\n", "f".repeat(length))
        };
        let requests = exists(40 << 20) + &exists(4000)[..3000];
        assert_eq!(client.write(requests.as_bytes()).reply(), ":0¶");
    });
}
