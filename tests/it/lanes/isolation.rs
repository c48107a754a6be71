//! No client on a lane suffers for another.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rustix::process::Signal;

use super::{busy_pair, lanes};
use crate::support::*;

/// Runs `strain` while other clients keep the lanes busy. None of them may be closed.
fn beside_others(server: &Server, proxy: &Proxy, strain: impl FnOnce()) {
    let (load, mut admin) = (Load::start(&proxy.address), server.connect());
    eventually("both lanes are open", || lanes(&mut admin).len() == 2);
    strain();
    load.goes_on();
    assert_eq!(load.finish().breaks, 0);
}

/// A client whose next batch takes a lane.
fn sharing_client(proxy: &Proxy) -> Wire {
    let mut client = proxy.connect();
    (0..5).for_each(|_| _ = client.call("GET none"));
    client
}

#[cfg(target_os = "linux")]
#[test]
fn large_replies_stay_in_the_server() {
    let (server, proxy) = start("");
    server.connect().pipeline(&["SETRANGE big 999999 x", "SETRANGE huge 7999999 x"]);
    beside_others(&server, &proxy, || {
        let mut readers: Vec<_> = (0..4).map(|_| sharing_client(&proxy)).collect();
        readers
            .iter_mut()
            .for_each(|reader| _ = reader.send(&[format!("MGET {}", "big ".repeat(20))]));
        let mut slow = sharing_client(&proxy);
        slow.send(&["GET huge"; 12]);
        eventually("the server has answered", || server.calls("mget") >= 4);
        assert!(readers.iter_mut().all(|reader| reader.frame().unwrap().len() > 20_000_000));
        assert!((0..12).all(|_| slow.frame().unwrap().len() > 8_000_000));
    });
    assert!(proxy.megabytes("VmHWM") < 48, "{} MB", proxy.megabytes("VmHWM"));
}

#[test]
fn the_servers_output_limit_closes_only_the_client_that_passes_it() {
    let server = Server::start(&["client-output-buffer-limit normal 16mb 0 0"]);
    let proxy = Proxy::start(&server, "", &[]);
    server.call("SETRANGE big 999999 x");
    beside_others(&server, &proxy, || {
        for _ in 0..5 {
            let mut greedy = sharing_client(&proxy);
            greedy.send(&["GET big"; 60]);
            // Valkey sends large values without counting them against the limit.
            let is_whole = (0..60).all(|_| greedy.frame().is_some());
            assert!(!is_whole || server.info("server_name") == "valkey");
        }
    });
}

#[test]
fn an_error_with_line_breaks_reaches_only_the_caller_of_its_script() {
    let script = "EVAL \"if ARGV[1] ~= 'ok' then error(ARGV[1]) end\" 0";
    let (server, proxy) = start("");
    beside_others(&server, &proxy, || {
        for _ in 0..5 {
            let mut caller = sharing_client(&proxy);
            (0..30).for_each(|_| assert_eq!(caller.call(&format!("{script} ok")), "$-1¶"));
            assert!(caller.call(&format!("{script} \"a\\nb\"")).starts_with('-'));
            assert_eq!(caller.call("ECHO next"), "$4¶next¶");
            assert!(caller.call(&format!("{script} \"a\\r\\n:1\\r\\n:2\"")).starts_with('-'));
        }
    });
}

#[test]
fn a_slow_read_runs_once() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    admin.call("RPUSH list 2 1");
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "LRANGE list 0 -1");
    let before = server.calls("lrange");
    server.signal(Signal::STOP);
    client.send(&["LRANGE list 0 -1"]);
    thread::sleep(Duration::from_secs(1));
    server.signal(Signal::CONT);
    assert_eq!(client.reply(), "*2¶$1¶2¶$1¶1¶");
    assert_eq!(server.calls("lrange"), before + 1);
}

#[test]
fn a_client_may_write_a_large_pipeline_before_it_reads_from_its_lane() {
    let (server, proxy) = start("");
    server.call("SETRANGE big 99999 x");
    let [mut client, _other] = busy_pair(&proxy, &mut server.connect(), "PING", "GET k");
    let before = server.calls("get");
    client.send(&["GET big"; 200]);
    eventually("the reads have run", || server.calls("get") >= before + 200);
    client.send(&vec![format!("SET k {}", "v".repeat(100_000)); 200]);
    assert!((0..400).all(|_| client.frame().is_some()));
    assert_eq!(server.calls("set"), 200);
}

#[test]
fn wait_is_answered_behind_a_reply_that_another_client_does_not_read() {
    let (server, proxy) = start("");
    server.call("SETRANGE big 19999999 x");
    let [mut slow, mut waiter] = busy_pair(&proxy, &mut server.connect(), "PING", "SET k v");
    (0..20).for_each(|_| _ = (slow.call("SET k v"), waiter.call("SET k v")));
    slow.send(&["GETSET big 1"]);
    eventually("the reply is on its way", || server.calls("getset") == 1);
    assert_eq!(waiter.call("WAIT 0 100"), ":0¶");
}

/// Passes bytes on between the proxy and the server, but those of a lane only until `stalls` is set.
fn relay(server: &Server, stalls: &Arc<AtomicBool>) -> String {
    let (listener, port, stalls) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), server.port, stalls.clone());
    let address = listener.local_addr().unwrap().to_string();
    let pass_requests = move |mut from: TcpStream, mut to: TcpStream, stalls: Arc<AtomicBool>| {
        let (mut buffer, mut is_lane) = ([0; 4096], false);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            is_lane |= buffer[..length].windows(14).any(|word| word == b"respguard-lane");
            if !(is_lane && stalls.load(Relaxed)) {
                _ = to.write_all(&buffer[..length]);
            }
        }
        _ = to.shutdown(Shutdown::Both);
    };
    thread::spawn(move || {
        for mut proxy in listener.incoming().flatten() {
            let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else { return };
            let (from, to, stalls) =
                (proxy.try_clone().unwrap(), server.try_clone().unwrap(), stalls.clone());
            thread::spawn(move || pass_requests(from, to, stalls));
            thread::spawn(move || io::copy(&mut server, &mut proxy));
        }
    });
    address
}

#[test]
fn reads_on_a_stalled_lane_are_sent_again_and_new_clients_are_served() {
    let (server, stalls) = (Server::start(&[]), Arc::default());
    let proxy = Proxy::launch("", &["--upstream", &relay(&server, &stalls)]);
    server.call("SET k v");
    let mut pair = busy_pair(&proxy, &mut server.connect(), "PING", "GET k");
    stalls.store(true, Relaxed);
    pair.iter_mut().for_each(|client| _ = client.send(&["GET k", "EXISTS k"]));
    assert!(pair.iter_mut().all(|client| client.replies(2) == ["$1¶v¶", ":1¶"]));
    assert_eq!(sharing_client(&proxy).call("GET k"), "$1¶v¶");
}

#[test]
fn a_pause_of_writes_holds_up_no_read() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    let [mut writer, _] = busy_pair(&proxy, &mut admin, "PING", "SET k v");
    let [mut reader, _] = busy_pair(&proxy, &mut admin, "PING", "GET k");
    admin.call("CLIENT PAUSE 600000 WRITE");
    writer.send(&["SET k w"]);
    (0..200).for_each(|_| assert_eq!(reader.call("GET k"), "$1¶v¶"));
    admin.call("CLIENT UNPAUSE");
    assert_eq!(writer.reply(), "+OK¶");
}

#[test]
fn a_client_that_is_busy_on_a_lane_outlives_a_timeout_that_the_server_has_just_gained() {
    let server = Server::start(&[]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let mut pair = busy_pair(&proxy, &mut admin, "SELECT 1", "GET k");
    pair[0].call("SET k v");
    admin.call("CONFIG SET timeout 3");
    eventually("the server has closed the idle connection", || {
        (0..50).for_each(|turn| assert_eq!(pair[turn % 2].call("GET k"), "$1¶v¶"));
        !server.call("CLIENT LIST").contains("cmd=config")
    });
    assert!(pair.iter_mut().all(|client| client.call("GETSET k v") == "$1¶v¶"));
}

#[test]
fn a_client_that_is_busy_on_a_lane_is_closed_when_its_own_connection_is_killed() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    let mut pair = busy_pair(&proxy, &mut admin, "CLIENT SETNAME busy", "GET k");
    let list = admin.call("CLIENT LIST");
    let own = list.lines().find(|line| line.contains("name=busy")).unwrap();
    admin.call(&format!("CLIENT KILL ID {}", super::id_in(own)));
    eventually("its client is closed", || {
        pair.iter_mut().any(|client| client.try_call("GET k").is_none())
    });
}
