//! A client whose other writes take a lane runs its transactions on its own connection.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::process::Signal;

use super::{busy_pair, wait::replicated};
use crate::support::*;

#[test]
fn one_that_fails_gets_the_servers_replies_and_leaves_the_next_client_alone() {
    let server = Server::start(&["user app on >a ~* +@all"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    admin.call("SET text a");
    let cases: [(&str, &[&str]); 8] = [
        ("+@all", &["MULTI", "INCR text", "SET k v", "GET k", "EXEC"]),
        ("+@all", &["MULTI", "SET k", "SET k v", "EXEC"]),
        ("+@all", &["MULTI", "MULTI", "SET k v", "EXEC"]),
        ("+@all", &["MULTI", "SET k v", "EXEC now"]),
        ("+@all", &["MULTI now", "SET k v", "EXEC"]),
        ("-set", &["MULTI", "SET k v", "EXEC"]),
        ("-multi", &["MULTI", "SET k v", "EXEC"]),
        ("-exec", &["MULTI", "SET k v", "EXEC"]),
    ];
    for (rights, commands) in cases {
        admin.call("ACL SETUSER app +@all");
        let [mut client, mut other] = busy_pair(&proxy, &mut admin, "AUTH app a", "DEL none");
        admin.call(&format!("ACL SETUSER app {rights}"));
        let mut direct = server.connect();
        direct.call("AUTH app a");
        client.send(commands);
        assert_eq!(other.call("DEL none"), ":0¶", "{commands:?}");
        assert_eq!(client.replies(commands.len()), direct.pipeline(commands), "{rights}");
    }
}

#[test]
fn where_exec_is_disabled_a_transaction_stays_open_for_its_own_client_only() {
    let server = Server::start(&["rename-command EXEC ''"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let [mut client, mut other] = busy_pair(&proxy, &mut admin, "PING", "DEL none");
    assert!(client.pipeline(&["MULTI", "DEL none", "EXEC"])[2].starts_with("-ERR unknown command"));
    assert_eq!(other.call("INCR n"), ":1¶");
    assert_eq!([client.call("INCR n"), client.call("DISCARD")], ["+QUEUED¶", "+OK¶"]);
    assert_eq!(client.call("INCR n"), ":2¶");
}

#[test]
fn its_keys_get_their_policys_ttl() {
    let (server, proxy) = start("[[ttl]]\nprefix = 'c:'\nttl = '1h'");
    let mut admin = server.connect();
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "DEL none");
    let writes = ["MULTI", "SET c:s v", "HSET c:h f v", "SADD c:own m", "EXPIRE c:own 60", "EXEC"];
    assert_eq!(client.pipeline(&writes)[5], "*4¶+OK¶:1¶:1¶:1¶");
    let ttls = ["TTL c:s", "TTL c:h", "TTL c:own"].map(|line| client.integer(line));
    assert!(matches!(ttls, [3500..=3600, 3500..=3600, 1..=60]), "{ttls:?}");
}

#[test]
fn wait_counts_its_writes() {
    let (primary, replica, proxy) = replicated("");
    let mut admin = primary.connect();
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "DEL none");
    replica.signal(Signal::STOP);
    client.pipeline(&["MULTI", "INCR n", "EXEC"]);
    assert_eq!(client.call("WAIT 1 50"), ":0¶");
    replica.signal(Signal::CONT);
    assert_eq!(client.call("WAIT 1 0"), ":1¶");
}

#[test]
fn those_of_many_clients_stay_atomic_through_two_proxies() {
    let (server, first) = start_with_http("");
    let second = Proxy::start(&server, "", &["--http", "127.0.0.1:0"]);
    let over = AtomicBool::new(false);
    let transfer = |proxy: &Proxy| {
        let (mut client, mut transfers) = (proxy.connect(), 0);
        while !over.load(Relaxed) {
            let replies = client.pipeline(&["MULTI", "INCR to", "DECR from", "EXEC"]);
            let to = replies[3].split([':', '¶']).nth(2).unwrap();
            assert_eq!(replies.concat(), format!("+OK¶+QUEUED¶+QUEUED¶*2¶:{to}¶:-{to}¶"));
            assert_eq!(client.call("DEL none"), ":0¶");
            transfers += 1;
        }
        transfers
    };
    let transfers: i64 = thread::scope(|scope| {
        let stop = SetOnDrop(&over);
        let clients: Vec<_> = [&first, &second]
            .repeat(8)
            .into_iter()
            .map(|proxy| scope.spawn(move || transfer(proxy)))
            .collect();
        for proxy in [&first, &second] {
            counts_up_to(500, "lanes carry the other writes", || {
                proxy.metric("respguard_shared_commands_total") as u64
            });
        }
        drop(stop);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    assert_eq!(server.connect().integer("INCRBY to 0"), transfers);
}
