//! Reusing and reclaiming server connections.

use std::{collections::BTreeSet, thread, time::Instant};

use rustix::process::Signal;

use crate::support::*;

/// Counts the connection that asks, too.
fn received(admin: &mut Wire) -> u64 {
    let info = admin.call("INFO stats");
    info.split('¶')
        .find_map(|line| line.strip_prefix("total_connections_received:"))
        .unwrap()
        .parse()
        .unwrap()
}

/// Returns once the proxy has closed the client, and so has its connection back.
fn visit(proxy: &Proxy, lines: &[&str]) -> String {
    proxy.connect().send(lines).half_close().rest()
}

#[test]
fn a_connection_for_each_request_costs_the_server_none() {
    let server = Server::start(&["requirepass pw"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    admin.call("AUTH pw");
    let start = Instant::now();
    for turn in 1..=300 {
        let end = if turn % 2 == 0 { "QUIT" } else { "SELECT 1" };
        let mut client = proxy.connect();
        assert_eq!(client.pipeline(&["AUTH pw", "SELECT 3", "INCR n"])[2], format!(":{turn}¶"));
        assert_eq!(client.send(&[end]).half_close().rest(), "+OK¶");
    }
    // The pool replaces its connections as they age.
    let opened = received(&mut admin);
    assert!(opened < 15 + start.elapsed().as_secs() / 3, "{opened} in {:?}", start.elapsed());
}

#[test]
fn the_next_client_finds_nothing_of_the_last() {
    let server = Server::start(&["user ann on >pw ~* +@all", "user narrow on >pw ~* +get +select"]);
    let proxy = Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]);
    let look = ["ACL WHOAMI", "CLIENT GETNAME", "GET k", "EXEC", "AUTH ann wrong", "ACL WHOAMI"];
    server.call("SET k 0");
    let expected = server.connect_as_app().send(&look[..4]).half_close().rest();
    for lines in [
        &["AUTH ann pw", "SELECT 1", "CLIENT SETNAME ann"][..],
        &["HELLO 3 AUTH ann pw SETNAME ann", "CLIENT SETINFO LIB-NAME anns-library"],
        &["AUTH narrow pw", "SELECT 1"],
        &["MULTI", "SET k 1"],
        &["WATCH k"],
        &["SUBSCRIBE news"],
        &["CLIENT REPLY OFF"],
        &["HELLO 3", "CLIENT TRACKING ON"],
    ] {
        visit(&proxy, lines);
        assert_eq!(visit(&proxy, &look[..4]), expected, "after {lines:?}");
        visit(&proxy, lines);
        let replies = visit(&proxy, &look[4..]);
        assert!(
            replies.starts_with("-WRONGPASS") && replies.ends_with("default¶"),
            "after {lines:?}"
        );
        visit(&proxy, lines);
        assert!(!visit(&proxy, &["CLIENT INFO"]).contains("ann"), "after {lines:?}");
    }
}

#[test]
fn replies_that_a_scripts_error_has_pushed_back_reach_no_later_client() {
    let server = Server::start(&["requirepass admin", "user ann on >pw ~* +@all"]);
    let proxy = Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]);
    server.connect().pipeline(&["AUTH admin", "SET secret anns"]);
    let raise = "EVAL \"error(ARGV[1])\" 0 \"x\\r\\n-y\\r\\n-z\"";
    for first in [raise, "FUNCTION LIST \"x\\r\\n+y\\r\\n+z\""] {
        for rest in [&["GET secret"][..], &["BLPOP none 0.2", "GET secret"]] {
            let mut ann = proxy.connect();
            ann.call("AUTH ann pw");
            ann.send(&[&[first], rest].concat()).replies(1 + rest.len());
            drop(ann);
            assert_eq!(visit(&proxy, &["AUTH ann pw", "PING"]), "+OK¶+PONG¶", "{first}");
            assert!(visit(&proxy, &["PING"]).starts_with("-NOAUTH"));
        }
    }
}

#[test]
fn an_ordinary_error_of_a_script_does_not_tie_its_client_to_a_connection() {
    let server = Server::start(&["requirepass pw", "user narrow on >pw ~* +evalsha +ping"]);
    let proxy = Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]);
    let unknown = format!("EVALSHA {} 0", "f".repeat(40));
    for login in ["AUTH pw", "AUTH narrow pw"] {
        let mut first = proxy.connect();
        assert!(first.call(&unknown).starts_with("-NOAUTH"));
        assert!(first.pipeline(&[login, &unknown])[1].starts_with("-NOSCRIPT"));
        assert_eq!(visit(&proxy, &["AUTH pw", "PING"]), "+OK¶+PONG¶");
        assert_eq!(first.call("PING"), "+PONG¶");
    }
}

#[test]
fn a_connection_that_others_can_refer_to_is_not_reused() {
    let (server, proxy) = start("[limits]\nupstream_connections = 1");
    for line in ["CLIENT ID", "CLIENT INFO", "CLIENT LIST", "HELLO", "HELLO 3"] {
        let id = id_of(&mut proxy.connect(), &server, line);
        assert_ne!(id_of(&mut proxy.connect(), &server, "PING"), id, "{line}");
    }
}

/// Runs `line` and leaves. Returns the id of the client's connection, as an operator sees it.
fn id_of(client: &mut Wire, server: &Server, line: &str) -> String {
    client.pipeline(&[line, "CLIENT SETNAME here"]);
    let list = server.call("CLIENT LIST");
    let row = payload(&list).lines().find(|row| row.contains("name=here")).unwrap();
    client.call("CLIENT SETNAME ''");
    client.half_close().rest();
    row.split(' ').next().unwrap().to_owned()
}

#[test]
fn without_a_cap_no_client_loses_its_connection() {
    let server = Server::start(&["maxclients 10"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let join = || {
        let mut client = proxy.connect();
        (client.call("CLIENT SETNAME kept") == "+OK¶").then_some(client)
    };
    let clients: Vec<_> = std::iter::from_fn(join).take(10).collect();
    assert!((5..10).contains(&clients.len()), "{}", clients.len());
    assert_eq!(admin.call("CLIENT LIST").matches("name=kept").count(), clients.len());
}

#[test]
fn a_departed_client_leaves_the_client_list_and_its_connection_soon_closes() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    visit(&proxy, &["CLIENT SETNAME worker-7"]);
    eventually("the name is gone", || !admin.call("CLIENT LIST").contains("worker-7"));
    eventually("the pool is empty", || {
        admin.call("CLIENT LIST").matches("id=").count()
            == admin.call("CLIENT INFO").matches("id=").count()
    });
}

#[test]
fn a_new_password_keeps_the_next_client_out() {
    let (server, proxy) = start("");
    assert_eq!(visit(&proxy, &["GET k"]), "$-1¶");
    server.call("CONFIG SET requirepass pw");
    (0..4).for_each(|_| assert!(proxy.call("GET k").starts_with("-NOAUTH")));
}

#[test]
fn the_same_login_again_is_checked_again_and_starts_in_database_zero() {
    let server = Server::start(&["requirepass admin", "user ann on >pw ~* +@all"]);
    let (proxy, mut admin) =
        (Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]), server.connect());
    admin.pipeline(&["AUTH admin", "SET k 0"]);
    for (change, expected) in
        [("on", "+OK¶$1¶0¶"), ("-select", "+OK¶$1¶0¶"), ("resetpass >new", "-WRONGPASS")]
    {
        admin.call("ACL SETUSER ann +select");
        visit(&proxy, &["AUTH ann pw", "SELECT 1", "SET k 1"]);
        admin.call(&format!("ACL SETUSER ann {change}"));
        let replies = visit(&proxy, &["AUTH ann pw", "GET k"]);
        assert!(replies.starts_with(expected), "{change}: {replies}");
        assert_eq!(replies.contains("-NOAUTH"), expected == "-WRONGPASS");
    }
}

#[test]
fn a_server_without_reset_gets_a_new_connection_for_each_client() {
    let server = Server::start(&["rename-command RESET \"\""]);
    let proxy = Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]);
    let mut first = proxy.connect();
    first.pipeline(&["SELECT 1", "SET k 1"]);
    assert_eq!((visit(&proxy, &["GET k"]), first.call("GET k")), ("$-1¶".into(), "$1¶1¶".into()));
}

/// Clients that each have a user, database, name and protocol of their own.
fn crowd_works(proxy: &Proxy, numbers: std::ops::Range<usize>) {
    let mut clients: Vec<_> = numbers.map(|number| (number, proxy.connect())).collect();
    for (number, client) in &mut clients {
        let (protocol, user) = (2 + *number % 2, *number % 10);
        client.send(&[
            format!("HELLO {protocol} AUTH user{user} pw SETNAME c{number}"),
            format!("SELECT {}", *number % 16),
            format!("SET k{number} {number}"),
        ]);
    }
    clients.iter_mut().for_each(|(_, client)| assert_eq!(client.replies(3)[1..], ["+OK¶"; 2]));
    for _ in 0..3 {
        for (number, client) in &mut clients {
            client.send(&["ACL WHOAMI", "CLIENT GETNAME", &format!("GET k{number}"), "GET none"]);
        }
        for (number, client) in &mut clients {
            let replies = client.replies(4);
            let expected =
                [format!("user{}", *number % 10), format!("c{number}"), number.to_string()];
            assert_eq!(
                replies[..3].iter().map(|reply| payload(reply)).collect::<Vec<_>>(),
                expected
            );
            assert_eq!(replies[3], ["$-1¶", "_¶"][*number % 2]);
        }
    }
}

fn server_with_users(more: &str) -> Server {
    let users: Vec<_> = (0..10).map(|user| format!("user user{user} on >pw ~* +@all")).collect();
    Server::start(&[&users.join("\n"), more])
}

#[test]
fn with_a_cap_many_clients_of_two_proxies_work_in_front_of_a_small_maxclients() {
    // The server can count a closed connection and its successor at once, so it needs twice the caps.
    let server = server_with_users("maxclients 40");
    let config = "[limits]\nupstream_connections = 10\nconnect_timeout = '30s'";
    let proxies = [(); 2].map(|()| Proxy::start(&server, config, &["--workers", "2"]));
    proxies.iter().for_each(|proxy| crowd_works(proxy, 0..4));
    thread::scope(|scope| {
        scope.spawn(|| crowd_works(&proxies[0], 0..200));
        scope.spawn(|| crowd_works(&proxies[1], 200..400));
    });
}

fn client_ids(admin: &mut Wire) -> BTreeSet<String> {
    let list = admin.call("CLIENT LIST");
    payload(&list).lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_configured_limit_holds_across_workers() {
    for limit in [1, 5] {
        let server = server_with_users("");
        let config = format!("[limits]\nupstream_connections = {limit}\nconnect_timeout = '30s'");
        let (proxy, mut admin) =
            (Proxy::start(&server, &config, &["--workers", "2"]), server.connect());
        thread::scope(|scope| {
            let crowd = scope.spawn(|| crowd_works(&proxy, 0..60));
            while !crowd.is_finished() {
                // The server may accept a connection before it notices that another has closed.
                // It has noticed two replies later. One connection is this test's.
                let [before, _, after] = [(); 3].map(|()| client_ids(&mut admin));
                assert!(before.intersection(&after).count() <= limit + 1, "{before:?} {after:?}");
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
    }
}

#[test]
fn a_client_with_state_keeps_its_connection_and_others_wait_until_a_deadline() {
    let (_server, proxy) = start("[limits]\nupstream_connections = 1\nconnect_timeout = '3s'");
    let mut holder = proxy.connect();
    holder.pipeline(&["WATCH k", "MULTI", "INCR k"]);
    let refusal = proxy.connect().send(&["INCR k"]).rest();
    assert!(refusal.starts_with("-ERR respguard[upstream]: no connection to the server came free"));
    assert_eq!(holder.call("EXEC"), "*1¶:1¶");
    assert_eq!(proxy.call("INCR k"), ":2¶");
}

#[test]
fn a_client_whose_state_cannot_be_replayed_is_closed_before_its_command_runs() {
    let server = server_with_users("");
    let proxy = Proxy::start(&server, "[limits]\nupstream_connections = 1", &[]);
    let (mut rotated, mut anonymous, mut admin) =
        (proxy.connect(), proxy.connect(), server.connect());
    anonymous.call("GET k");
    rotated.pipeline(&["AUTH user1 pw", "GET k"]);
    proxy.connect().pipeline(&["AUTH user2 pw", "GET k"]);
    admin.pipeline(&["ACL SETUSER user1 resetpass >new", "CONFIG SET requirepass pw"]);
    assert_eq!((rotated.try_call("INCR k"), anonymous.try_call("INCR k")), (None, None));
    assert_eq!(admin.call("GET k"), "$-1¶");
}

#[test]
fn a_restart_of_the_server_closes_reclaimed_clients_too() {
    let (mut server, proxy) = start("[limits]\nupstream_connections = 1");
    let (mut reclaimed, mut holder) = (proxy.connect(), proxy.connect());
    reclaimed.call("PING");
    holder.call("PING");
    server.stop(Signal::KILL);
    assert_eq!(holder.rest(), "");
    let _server = Server::start_on(server.port, &[]);
    assert_eq!((reclaimed.try_call("PING"), proxy.call("PING")), (None, "+PONG¶".into()));
}

#[test]
fn a_client_that_meets_a_replica_gets_a_new_connection_next() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    visit(&proxy, &["GET k"]);
    admin.call(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    let mut client = proxy.connect();
    assert!(client.call("SET k 1").starts_with("-READONLY"));
    let id = id_of(&mut client, &server, "PING");
    assert_ne!(id_of(&mut proxy.connect(), &server, "PING"), id);
}

#[test]
fn no_client_is_invited_to_leave_the_proxy() {
    let (server, proxy) = start("");
    let reply = proxy.call("CLIENT MAINT_NOTIFICATIONS ON moving-endpoint-type external-ip");
    assert_eq!(reply, "-ERR unknown subcommand 'MAINT_NOTIFICATIONS'. Try CLIENT HELP.¶");
    assert_eq!(server.calls("client"), 0);
}
