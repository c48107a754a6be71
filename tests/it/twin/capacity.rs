//! Many clients, a full server, and `limits.upstream_connections`.

use std::{collections::BTreeSet, thread, time::Duration};

use rustix::process::Signal;

use super::harness::*;
use crate::support::*;

#[test]
fn bursts_of_new_clients_after_a_change_of_password_close_no_old_one() {
    let closed = on_both_routes(|route| {
        let server = Server::start(&["user app on >old ~* +@all"]);
        let app = route.to(&server.address(), "", &["--workers", "2"]);
        let old = [(); 30].map(|()| app.client(&["AUTH app old", "GET k"]));
        server.call("ACL SETUSER app resetpass >new");
        // While the server stands still, clients of both workers wait for their connections.
        server.signal(Signal::STOP);
        let mut new = Vec::new();
        for _ in 0..6 {
            for _ in 0..8 {
                new.push(app.connect());
                new.last_mut().unwrap().send(&["AUTH app new"]);
            }
            thread::sleep(Duration::from_millis(60));
        }
        server.signal(Signal::CONT);
        assert!(new.iter_mut().all(|client| client.reply() == "+OK¶"));
        old.map(|mut client| client.try_call("PING")).iter().filter(|pong| pong.is_none()).count()
    });
    assert_eq!(closed, 0);
}

#[test]
fn a_full_server_refuses_newcomers_and_its_clients_go_on() {
    let (newcomers, replies) = twin(&["maxclients 16"], "", |_, app| {
        let connected = [(); 5].map(|()| app.client(&["GET k"]));
        let mut consumers = [(); 20].map(|()| app.connect());
        consumers.iter_mut().for_each(|client| _ = client.send(&["PING", "BLPOP jobs 0"]));
        let newcomers: BTreeSet<_> = consumers.iter_mut().map(Wire::reply).collect();
        (Vec::from_iter(newcomers), connected.map(|mut client| client.call("SET k v")))
    });
    assert_eq!(replies, ["+OK¶"; 5]);
    assert_eq!(newcomers, ["+PONG¶", "-ERR max number of clients reached¶"]);
}

#[test]
fn under_a_cap_blocked_clients_and_subscribers_leave_room_for_brief_commands() {
    for line in ["BLPOP jobs 0", "SUBSCRIBE news"] {
        let replies = twin(&[], "[limits]\nupstream_connections = 8", |server, app| {
            let mut earlier = app.client(&["SELECT 1"]);
            let mut holders = [(); 12].map(|()| app.connect());
            holders.iter_mut().for_each(|client| _ = client.send(&[line]));
            eventually("they hold connections", || {
                let subscribers = server.call("CLIENT LIST").matches(" sub=1 ").count();
                blocked(server) + subscribers >= 4
            });
            // This gives the others time to take what they can.
            thread::sleep(Duration::from_millis(300));
            [earlier.call("INCR n"), app.connect().call("INCR n")]
        });
        assert_eq!(replies, [":1¶"; 2], "{line}");
    }
}

#[test]
fn under_a_cap_watches_and_open_transactions_leave_room_for_brief_commands() {
    for line in ["WATCH k", "MULTI"] {
        let reply = twin(&[], "[limits]\nupstream_connections = 8", |_, app| {
            let mut holders = [(); 12].map(|()| app.connect());
            holders.iter_mut().for_each(|client| _ = client.send(&[line]));
            // This gives them time to take what they can.
            thread::sleep(Duration::from_millis(300));
            app.connect().call("INCR n")
        });
        assert_eq!(reply, ":1¶", "{line}");
    }
}

const ONE_CONNECTION: &str = "[limits]\nupstream_connections = 1";

#[test]
fn under_a_cap_resp2_clients_take_turns_on_a_server_without_hello() {
    let settings = ["rename-command HELLO ''", "user app on >pw ~* +@all"];
    let replies = twin(&settings, ONE_CONNECTION, |_, app| {
        let first = app.client(&["AUTH app pw", "SELECT 1", "CLIENT SETNAME one", "SET k 1"]);
        let second = app.client(&["SET k 0"]);
        let look = ["ACL WHOAMI", "CLIENT GETNAME", "GET k"];
        [first, second].map(|mut client| client.pipeline(&look).concat())
    });
    assert_eq!(replies, ["$3¶app¶$3¶one¶$1¶1¶", "$7¶default¶$-1¶$1¶0¶"]);
}

#[test]
fn a_user_who_is_limited_to_another_database_never_needs_select_0() {
    for config in ["", ONE_CONNECTION] {
        let outcome =
            twin(&["user app on >pw ~* +@all -select +select|1"], config, |server, app| {
                let lines = ["AUTH app pw", "SELECT 1", "INCR n"];
                let mut staying = app.client(&lines);
                (0..4).for_each(|_| _ = app.visit(&lines));
                [staying.call("INCR n"), server.call("ACL LOG")]
            });
        assert_eq!(outcome, [":6¶", "*0¶"], "{config}");
    }
}
