//! WAIT counts the replicas that have the client's writes, whichever connection carried them.

use rustix::process::Signal;

use super::{busy_pair, lanes};
use crate::support::*;

pub fn replicated(config: &str) -> (Server, Server, Proxy) {
    let primary = Server::start(&["repl-diskless-sync-delay 0"]);
    let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
    eventually("the replica follows", || {
        primary.connect().pipeline(&["SET k 0", "WAIT 1 100"])[1] == ":1¶"
    });
    let proxy = Proxy::start(&primary, config, &[]);
    (primary, replica, proxy)
}

/// Writes until one of the client's writes has taken a lane.
fn write_on_lane(client: &mut Wire, admin: &mut Wire, command: &str) {
    let carried = format!("cmd={}", command.split(' ').next().unwrap().to_lowercase());
    eventually("a lane has carried the write", || {
        client.call(command);
        lanes(admin).iter().any(|lane| lane.contains(&carried))
    });
}

#[test]
fn with_a_frozen_replica_it_gives_zero_and_after_the_thaw_one() {
    let (primary, replica, proxy) = replicated("");
    let mut admin = primary.connect();
    let [mut first, mut second] = busy_pair(&proxy, &mut admin, "PING", "SET k v");
    // The replica has all that the clients' own connections have carried.
    eventually("the replica has caught up", || {
        admin.pipeline(&["SET k 0", "WAIT 1 100"])[1] == ":1¶"
    });
    replica.signal(Signal::STOP);
    write_on_lane(&mut first, &mut admin, "INCR first");
    write_on_lane(&mut second, &mut admin, "DECR second");
    first.send(&["WAIT 1 0"]);
    // A write that changes nothing says nothing of those before it.
    assert_eq!(second.pipeline(&["WAIT 1 100", "DEL none", "WAIT 1 50"]), [":0¶"; 3]);
    assert_eq!(second.pipeline(&["MULTI", "WAIT 1 0", "EXEC"])[2], "*1¶:0¶");
    replica.signal(Signal::CONT);
    assert_eq!((first.reply(), second.call("WAIT 1 0")), (":1¶".into(), ":1¶".into()));

    first.call("SET k 1");
    second.call("SET k 2");
    eventually("no client needs the lane", || {
        (0..50)
            .for_each(|_| assert_eq!([first.call("SET k 1"), second.call("SET k 2")], ["+OK¶"; 2]));
        lanes(&mut admin).is_empty()
    });
}

#[test]
fn a_write_that_the_server_does_not_replicate_says_nothing_of_those_on_the_lane() {
    for idle_write in ["SETBIT bits 7 1", "SET gone 1 EXAT 1", "ZINCRBY ranks 0 a", "SADD set a"] {
        let (primary, replica, proxy) = replicated("");
        let mut admin = primary.connect();
        let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "SET k v");
        eventually("the replica has caught up", || {
            admin.pipeline(&[idle_write, "SET k 0", "WAIT 1 100"])[2] == ":1¶"
        });
        replica.signal(Signal::STOP);
        write_on_lane(&mut client, &mut admin, "INCR order");
        client.pipeline(&[idle_write, "GET k"]);
        assert_eq!(client.call("WAIT 1 50"), ":0¶", "{idle_write}");
    }
}

#[test]
fn waitaof_is_as_exact() {
    let server = Server::start(&["appendonly yes", "appendfsync no"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "DEL none");
    write_on_lane(&mut client, &mut admin, "INCR n");
    let direct = server.connect().pipeline(&["INCR n", "WAITAOF 1 0 100"]).pop().unwrap();
    assert_eq!(client.call("WAITAOF 1 0 100"), direct);
}

#[test]
fn an_answer_that_cannot_be_known_is_an_error_until_the_next_write() {
    let (primary, _replica, proxy) = replicated("");
    let mut admin = primary.connect();
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "SET k v");
    write_on_lane(&mut client, &mut admin, "INCR n");
    super::kill_lanes(&mut admin, "");
    eventually("the proxy has noticed", || {
        client.call("WAIT 1 1").starts_with("-ERR respguard[wait]")
    });
    assert_eq!(client.pipeline(&["SET k v", "WAIT 1 0"]), ["+OK¶", ":1¶"]);
}

#[test]
fn a_reclaimed_client_is_never_told_too_much() {
    let (_primary, replica, proxy) = replicated("[limits]\nupstream_connections = 1");
    let mut client = proxy.connect();
    replica.signal(Signal::STOP);
    client.call("SET k 1");
    assert!(proxy.call("CLIENT ID").starts_with(':'));
    assert!(client.call("WAIT 1 50").starts_with("-ERR respguard[wait]"));
    // From now on this user's connections are left alone between a write and its WAIT.
    assert_eq!(client.pipeline(&["SET k 2", "WAIT 1 50"]), ["+OK¶", ":0¶"]);
}
