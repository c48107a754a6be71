//! The rules that judge connections.

use super::gate::{Gate, play};
use crate::support::*;

#[test]
fn short_connections_are_counted_for_each_sender() {
    let (server, gate) = Gate::start("[rules.connection-churn]\nmax_short = \"50/h\"");
    server.call("ACL SETUSER cron on >secret");
    play("40 connections: AUTH cron secret\n80 connections: GET page:{n}", &server, &gate);
    let [finding] = &gate.findings()[..] else { panic!("one finding was expected") };
    assert_eq!(
        finding.detail,
        "the sender opened more than 50 short connections to this proxy in 1h"
    );
    assert_eq!(finding.sender.user.as_deref(), Some("default"));
}

#[test]
fn connections_that_only_ever_grow_are_reported() {
    let (_server, proxy) = start("[rules.connection-churn]\nmax_open = 20");
    let mut leaked = Vec::new();
    eventually("the leak is reported", || {
        leaked.push(proxy.connect());
        leaked.last_mut().unwrap().call("PING");
        std::thread::sleep(std::time::Duration::from_millis(50));
        !proxy.findings().is_empty()
    });
    assert!(
        proxy.finding("connection-churn").contains("open connections to this proxy have grown to")
    );
}

#[test]
fn a_server_that_refuses_connections_names_who_holds_the_most() {
    let server = Server::start(&["maxclients 12", "user jobs on >secret ~* +@all"]);
    let proxy = Proxy::start(&server, "", &[]);
    // A client that watches a key keeps its server connection.
    let hold = || {
        let mut client = proxy.connect();
        client.try_call("AUTH jobs secret").filter(|reply| reply == "+OK¶")?;
        client.try_call("WATCH k").map(|_| client)
    };
    let mut held: Vec<_> = (0..6).map(|_| hold().unwrap()).collect();
    // Connections count once they have been open for about a second.
    std::thread::sleep(std::time::Duration::from_secs(3));
    held.extend(std::iter::from_fn(hold).take(12));
    let finding = proxy.finding("server-full");
    assert!(finding.contains("refuses connections; 127.0.0.1 as jobs holds "), "{finding}");
}

#[test]
fn a_subscriber_that_falls_behind_is_reported_by_name() {
    let server = Server::start(&["client-output-buffer-limit pubsub 256kb 0 0"]);
    let proxy = Proxy::start(&server, "", &[]);
    let mut subscriber = proxy.connect();
    subscriber.pipeline(&["CLIENT SETNAME chat", "SUBSCRIBE news"]);
    // Valkey does not count one large message toward the limit.
    let publish = "for i = 1, 64 do redis.call('PUBLISH', 'news', string.rep('x', 8192)) end";
    server.call(&format!("EVAL \"{publish}\" 0"));
    let finding = proxy.finding("slow-subscriber");
    assert!(finding.contains("chat") && finding.contains("output limit"), "{finding}");
}

#[test]
fn an_app_that_reconnects_while_the_server_is_down_or_a_replica_is_not_blamed() {
    let config = "[rules.connection-churn]\nmax_short = \"20/h\"";
    for is_down in [true, false] {
        let primary = Server::start(&[]);
        let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
        let gate = Gate::before(&replica, config);
        if is_down {
            drop(replica);
        }
        for _ in 0..40 {
            let reply = gate.connect().try_call("SET page html");
            assert!(reply.is_none_or(|reply| reply.starts_with('-')));
        }
        assert_eq!(gate.details("connection-churn"), [""; 0]);
    }
}
